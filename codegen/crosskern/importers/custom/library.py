"""The first parameter of an operator with a C file: each call through it becomes a routine."""

import hashlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.custom.blocks import as_node
from crosskern.importers.custom.tensors import Tensor
from crosskern.ir.c_calls import Argument, CCall, Extent, Read, Written
from crosskern.ir.dtypes import C_TYPES, CARRIERS, UINT8, UINT64, Array, DType, Shape
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Routine
from crosskern.ir.sizes import Size, bounds, highest, is_open
from crosskern.ops.routines import routine
from crosskern.plugins import CSource

_HEADER = "unpack.h"


class Library:
    """`library.name(*arguments)` calls that function of the C file, which fills the tensors from `empty_like`."""

    def __init__(self, source: CSource) -> None:
        self.__source = source

    def __getattr__(self, function: str) -> Callable[..., None]:
        if not re.fullmatch(r"(?!__)[A-Za-z_]\w*", function, re.ASCII):
            raise AttributeError(f"{function!r} is not the name of a C function")
        return partial(_call, self.__source, function)


def _call(source: CSource, function: str, *values: Any, twin: Callable[..., object] | None = None) -> None:
    empty = [x for x in values if isinstance(x, Tensor) and not x.filled]
    if not empty or len(set(map(id, empty))) < len(empty):
        raise InputError(f"{function} needs tensors from empty_like to write to, each given once")
    for y in empty:
        _check_type(y.dtype)
    # Even an empty tensor gets a word, so that every pointer lies in the result.
    lengths = (-(-math.prod(bounds(y.shape)) * y.dtype.itemsize // 8) or 1 for y in empty)
    *offsets, words = accumulate(lengths, initial=0)
    sizes, operands, places = list[int](), list[Node](), iter(offsets)

    def argument(value: Any) -> Argument:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, Size):
            sizes.append(value)
            return Extent(len(sizes) - 1, highest(value))
        if isinstance(value, int) and not -(2**63) <= value < 2**64:
            raise InputError(f"{value} does not fit an integer of C")
        if isinstance(value, int | float | str | None):
            return value
        if isinstance(value, Tensor) and not value.filled:
            return Written(value.dtype, next(places))
        operands.append(_operand(value))
        return Read(len(operands) - 1)

    arguments = tuple(map(argument, values))
    sizes += [extent for y in empty for extent in y.shape if is_open(extent)]  # for the twin
    identity = source.digest, arguments, len(sizes), [x.dtype.name for x in operands]
    name = f"{function}_{hashlib.sha256(ascii(identity).encode()).hexdigest()[:12]}"
    numpy = _Twin(function, twin, arguments, tuple(sizes), tuple(y.shape for y in empty), words)
    fields: dict[str, Any] = {"source": source, "function": function, "arguments": arguments, "has_twin": bool(twin)}
    if len(empty) == 1:
        (y,) = empty
        y.filled = routine(CCall(name, _HEADER, (*sizes,), numpy, **fields), operands, y.shape, y.dtype)
        return
    packed = routine(CCall(name, _HEADER, (*sizes,), numpy, **fields), operands, [words], UINT64)
    for y, offset in zip(empty, offsets, strict=True):
        kind = Routine(f"unpack<{C_TYPES[y.dtype]}>", _HEADER, (offset, y.size), partial(_unpacked, y.dtype))
        y.filled = routine(kind, [packed], y.shape, y.dtype)


def _operand(value: Any) -> Node:
    if isinstance(value, bytes):
        value = np.frombuffer(value, UINT8)
    if not isinstance(value, Tensor | np.ndarray | list | tuple):
        raise InputError(f"a C function takes tensors, numbers, lists of numbers, text and None, not {value!r:.60}")
    if isinstance(value, Tensor):
        node = value.node
    else:  # an array keeps its type, even float64
        node = as_node(value, value.dtype if isinstance(value, np.ndarray) else None)
    _check_type(node.dtype)
    return node


def _check_type(dtype: DType) -> None:
    if dtype not in C_TYPES or dtype in CARRIERS:
        raise InputError(f"C has no type for {dtype}; give the function float32 or integers")


@dataclass(frozen=True)
class _Twin:
    """A routine's value, from the Python function that takes the same arguments as the C function."""

    name: str
    function: Callable[..., object] | None
    arguments: Sequence[Argument]
    sizes: Shape
    shapes: Sequence[Shape]  # of what it writes
    words: int

    def __call__(self, *values: Any) -> Array:
        if not self.function:
            raise InputError(
                f"NumPy cannot compute the C function {self.name}; "
                "give its call a twin=FUNCTION, or debug --against a runtime or another target"
            )
        sizes, operands = values[: len(self.sizes)], values[len(self.sizes) :]
        known, shapes, results = dict(zip(self.sizes, sizes, strict=True)), iter(self.shapes), dict[int, Array]()

        def given(argument: Argument) -> Any:
            match argument:
                case Extent(position):
                    return sizes[position]
                case Read(position):
                    return np.array(operands[position], order="C")
                case Written(dtype, offset):
                    return results.setdefault(offset, np.zeros([known.get(n, n) for n in next(shapes)], dtype))
            return argument

        try:
            returned = self.function(*map(given, self.arguments))
        except Exception as error:
            raise InputError(f"the twin of the C function {self.name} raised {error!r}") from error
        if returned is not None:
            raise InputError(f"the twin of the C function {self.name} must fill its arrays, and return None")
        if len(results) == 1:
            return results[0]
        packed = np.zeros(self.words, UINT64)
        for offset, y in results.items():
            packed[offset:].view(y.dtype)[: y.size] = y.ravel()
        return packed


def _unpacked(dtype: DType, offset: int, count: int, packed: Array) -> Array:
    return np.ascontiguousarray(packed)[offset:].view(dtype)[:count]
