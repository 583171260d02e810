"""The open dimensions of a network's interface, as a runner gives and gets them."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crosskern.arrays import TensorInfo, as_inputs, check_count, with_bound
from crosskern.errors import GeneratedCodeError, InputError
from crosskern.ir.dtypes import Shape
from crosskern.ir.graph import Graph
from crosskern.ir.sizes import Size, Symbol, highest, resolved, size_of
from crosskern.runners.base import tensor_infos


class Call(NamedTuple):
    """What the shapes of a run's inputs decide."""

    inputs: list[TensorInfo]
    dims: list[int]  # -1 for those that the run will write
    room: list[Shape]  # the largest shapes that the outputs can have


class Dims:
    """They are in the order of their first use, as in the C interface."""

    def __init__(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self._inputs, self._outputs = inputs, outputs
        self.sizes = [*dict.fromkeys(n for x in (*inputs, *outputs) for n in x.shape if isinstance(n, Size))]
        self._call = lru_cache(1024)(self._call_for)  # that takes longer than a small network

    def fitted(
        self, arrays: Sequence[ArrayLike], bound: Mapping[int, NDArray[Any]] | None
    ) -> tuple[list[NDArray[Any]], Call]:
        """Returns the inputs as `as_inputs` does."""
        if len(arrays) != len(self._inputs):
            arrays = with_bound(len(self._inputs), arrays, bound or {})
            check_count("input", self._inputs, len(arrays))
        given = [np.asarray(x) for x in arrays]
        call = self._call(*[x.shape for x in given])
        return as_inputs(call.inputs, given, bound), call

    def _call_for(self, *shapes: Shape) -> Call:
        values: dict[int, int] = {}
        infos = []
        for info, shape in zip(self._inputs, shapes, strict=True):
            if len(shape) == len(info.shape):
                for size, extent in zip(info.shape, shape, strict=True):
                    if isinstance(size, Size):
                        _check(info, size, extent, values.setdefault(size, extent))
                info = info._replace(shape=tuple(values.get(size, size) for size in info.shape))
            infos.append(info)
        symbols = {size.symbol: values[size] for size in self.sizes if size.symbol and size in values}
        room = [tuple(max(values.get(n, highest(resolved(n, symbols))), 0) for n in x.shape) for x in self._outputs]
        return Call(infos, [values.get(size, -1) for size in self.sizes], room)

    def shapes(self, dims: Sequence[int]) -> list[Shape]:
        """Those of the outputs, after a run."""
        for size, value in zip(self.sizes, dims, strict=True):
            if not size.low <= value <= size.high:
                raise GeneratedCodeError(f"the code gave {value} for {size}, which is {size.low} to {size.high}")
        values: dict[int, int] = dict(zip(self.sizes, dims, strict=True))
        return [tuple(values.get(n, n) for n in x.shape) for x in self._outputs]


def inputs_for(graph: Graph, arrays: Sequence[ArrayLike]) -> list[NDArray[Any]]:
    """The arrays in the types of a graph's inputs, whose shapes they must fit."""
    return Dims(tensor_infos(graph.inputs), ()).fitted(arrays, graph.bound)[0]


def _check(info: TensorInfo, size: Size, extent: int, earlier: int) -> None:
    if not size.low <= extent <= size.high:
        raise InputError(
            f"input {info} got {extent} for the dimension {str(size)!r}, which is {size.low} to {size.high}; "
            "generate the code with wider bounds"
        )
    if extent != earlier:
        raise InputError(f"input {info} got {extent} for the dimension {str(size)!r}, but another axis has {earlier}")


def extent_text(extent: int, sizes: Sequence[Size]) -> int | str:
    """An extent for a description: an open one is its number, its bounds and its name, with spaces between them."""
    return f"{sizes.index(extent)} {extent.low} {extent.high} {extent}" if isinstance(extent, Size) else extent


def extent_from(text: int | str, dims: dict[str, int]) -> int:
    """The inverse of `extent_text`. `dims` collects the sizes of one description."""
    if isinstance(text, int) or " " not in text:
        return int(text)
    number, low, high, name = text.split(" ", 3)
    return dims.setdefault(number, size_of(Symbol(name, int(low), int(high))))
