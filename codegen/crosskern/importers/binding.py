"""Binding fixes an input to one value when the code is generated, for inputs whose values decide a shape."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from crosskern.arrays import TensorInfo, as_inputs, check_count, with_bound
from crosskern.errors import InputError
from crosskern.importers.convert import convert
from crosskern.importers.refusals import NeedsBinding
from crosskern.importers.selection import Inputs, Selection
from crosskern.ir.dtypes import Array
from crosskern.ir.graph import Graph
from crosskern.ir.sizes import is_open

_T = TypeVar("_T")


def bind(selection: Selection, values: Mapping[str, ArrayLike]) -> Selection:
    model = selection.model
    bound = {model.full_name(name): np.asarray(value) for name, value in values.items()}
    if strangers := [name for name in bound if name not in selection.inputs]:
        raise InputError(f"{model.path} has no input {strangers[0]!r} to bind; its inputs are {list(selection.inputs)}")
    return replace(selection, bound={**selection.bound, **bound})


def bound_values(selection: Selection, pins: Inputs) -> dict[str, Array]:
    """Returns the bound values in their inputs' own types and shapes. The model's layers need not be supported."""
    names = tuple(name for name in selection.inputs if name in selection.bound)
    graph = convert(
        replace(selection, inputs=names, layers=(), outputs=(), dims={}, state={}),
        {name: pins.get(name) for name in names},
    )
    return {names[n]: value for n, value in graph.bound.items()}


def completed(selection: Selection, arrays: Sequence[Array], pins: Inputs) -> list[Array]:
    """Returns one array for each input, adding the bound ones if they were left out. If given, they must agree."""
    values = bound_values(selection, pins)
    by_position = dict(zip(selection.bound_positions, values.values(), strict=True))
    arrays = list(with_bound(len(selection.inputs), arrays, by_position))
    check_count("input", selection.inputs, len(arrays))
    infos = [TensorInfo(name, value.dtype, value.shape) for name, value in values.items()]
    as_inputs(infos, [arrays[n] for n in by_position], dict(enumerate(values.values())))
    return arrays


@dataclass
class Binder:
    """Converts a selection for the arrays of a case.

    It binds the inputs that turn out to decide a shape, and no others.
    """

    selection: Selection
    deciding: set[str] = field(default_factory=set)
    open_axes: set[tuple[int, int]] = field(default_factory=set)  # by input and axis

    def key(self, arrays: Sequence[Array]) -> Hashable:
        """Returns a cache key that is equal for arrays that give the same graph, as far as is known so far."""
        values = ((name, x.dtype, x.tobytes()) for name, x in self._values(arrays).items())
        shapes = (
            tuple(None if (n, a) in self.open_axes else e for a, e in enumerate(x.shape)) for n, x in enumerate(arrays)
        )
        return (*shapes, *values)

    def bound(self, arrays: Sequence[Array]) -> Selection:
        return bind(self.selection, self._values(arrays))

    def shapes(self, arrays: Sequence[Array]) -> dict[str, tuple[int, ...]]:
        return {name: x.shape for name, x in zip(self.selection.inputs, arrays, strict=True)}

    def convert(self, arrays: Sequence[Array], pins: Inputs | None = None) -> Graph:
        pinned = {name: shape for name, shape in (pins or {}).items() if shape is not None}
        graph = self.attempt(arrays, lambda selection: convert(selection, {**self.shapes(arrays), **pinned}))
        self.note_open_axes(graph)
        return graph

    def note_open_axes(self, graph: Graph) -> None:
        self.open_axes = {(n, a) for n, x in enumerate(graph.inputs) for a, e in enumerate(x.node.shape) if is_open(e)}

    def attempt(self, arrays: Sequence[Array], conversion: Callable[[Selection], _T]) -> _T:
        while True:
            try:
                return conversion(self.bound(arrays))
            except NeedsBinding as error:
                self.deciding.update(error.inputs)

    def _values(self, arrays: Sequence[Array]) -> dict[str, Array]:
        return {name: x for name, x in zip(self.selection.inputs, arrays, strict=True) if name in self.deciding}
