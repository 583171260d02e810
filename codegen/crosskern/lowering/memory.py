"""Buffers, and strided views of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from crosskern.ir.dtypes import Array, DType, Shape
from crosskern.ir.expr import Expr, load
from crosskern.ir.fixing import fixed_shape
from crosskern.ir.index import Index, affine, axes, dense_strides, reshaped
from crosskern.ir.sizes import Symbol, bounds, resolved


@dataclass(frozen=True, eq=False)
class Buffer:
    space: Literal["inputs", "outputs", "arena", "state", "weights"]
    dtype: DType
    size: int  # elements
    port: int = 0  # which input or output
    # Gives the weights, or a state's first value. They are made only when needed, so few forms take memory at once.
    make: Callable[[], Array] | None = None
    is_scratch: bool = False  # it holds no tensor of the graph, and serves one step

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def data(self) -> Array:
        """The contents, as a flat array."""
        assert self.make
        return np.ascontiguousarray(self.make()).ravel()

    def at(self, address: Index) -> Expr:
        # Intervals do not show that open sizes fit, as the shapes do.
        if not address.symbols and (address.low < 0 or address.high >= self.size):
            raise IndexError(f"addresses {address.low} to {address.high} leave a buffer of {self.size}")
        return load(self, self.dtype, [address])


def address(element: Expr) -> Index:
    """Where in its buffer a load reads."""
    (position,) = element.args
    assert isinstance(position, Index)
    return position


@dataclass(frozen=True)
class View:
    buffer: Buffer
    offset: int  # it and the shape may be open, and so may the strides of a caller's tensor
    shape: Shape
    strides: Shape

    def at(self, index: Sequence[Index]) -> Expr:
        return self.buffer.at(affine(zip(index, self.strides, strict=True)) + self.offset)

    @property
    def values(self) -> Array:
        """The contents of a view of constant weights."""
        data = self.buffer.data
        steps = [stride * data.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(data[self.offset :], self.shape, steps, writeable=False)

    def fixed(self, sizes: Mapping[Symbol, int]) -> View:
        shape, strides = (fixed_shape(x, sizes) for x in (self.shape, self.strides))
        return View(self.buffer, resolved(self.offset, sizes), shape, strides)

    def part(self, starts: Shape, shape: Shape) -> View:
        return View(self.buffer, self.offset + sum(map(operator.mul, starts, self.strides)), shape, self.strides)

    def reshaped(self, shape: Shape) -> View | None:
        index = axes(shape)
        return as_view(self.at(reshaped(index, shape, self.shape)), index)


def as_view(element: Expr, index: Sequence[Index]) -> View | None:
    """The view that has this element at `index`, if the element is a load with constant strides."""
    if element.op != "load" or any(atom not in index and atom.op != "open" for atom in address(element).terms):
        return None
    where, shape = address(element), tuple(i.length for i in index)
    return View(element.value, where.fixed_part, shape, tuple(where.terms.get(i, 0) for i in index))


def dense(buffer: Buffer, shape: Shape) -> View:
    return View(buffer, 0, shape, dense_strides(shape))


def scratch(shape: Shape, dtype: DType) -> View:
    """Its strides are those of the shape's bounds, so they are numbers."""
    return replace(dense(Buffer("arena", dtype, math.prod(bounds(shape))), bounds(shape)), shape=shape)


def stored(array: Array, space: Literal["state", "weights"] = "weights") -> View:
    return dense(Buffer(space, array.dtype, array.size, make=lambda: array), array.shape)


def deferred(shape: Shape, dtype: DType, make: Callable[[], Array]) -> View:
    """Weights that are computed each time that they are read."""
    return dense(Buffer("weights", dtype, math.prod(shape), make=make), shape)
