"""Describes a model's inputs, and chooses shapes for the dynamic ones."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from crosskern.errors import InputError
from crosskern.importers import Inputs, Selection, convert, try_convert
from crosskern.importers.attempts import attempt
from crosskern.importers.limits import check_size
from crosskern.importers.model import Declared
from crosskern.importers.shapes import example_shapes, named_extents, with_extents
from crosskern.ir.dtypes import FLOAT32, DType, Shape, carrier
from crosskern.ir.fixing import fixed_shape
from crosskern.ir.sizes import Size, symbols_of

Shapes: TypeAlias = dict[str, Shape]
_SAMPLE = 64


@dataclass(frozen=True)
class Slot:
    """A model's input. An extent that is not a number is dynamic, and a shape of None has an unknown rank."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None
    scale: float = 0.0
    zero_point: int = 0

    @property
    def kind(self) -> str:
        """NumPy's kind code, also for the narrow types to which NumPy gives none."""
        return carrier(self.dtype).kind

    @property
    def is_open(self) -> bool:
        return self.shape is None or any(isinstance(extent, str) for extent in self.shape)

    def takes(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(isinstance(own, str) or own == given for own, given in pairs)

    def __str__(self) -> str:
        return f"{self.name!r} {self.dtype}[{'...' if self.shape is None else ', '.join(map(str, self.shape))}]"


def slots_of(selection: Selection, pins: Mapping[str, Shape]) -> list[Slot]:
    """Describes the selected inputs, with pinned shapes applied. The model's layers need not be supported."""
    model, slots = selection.model, []
    shapes = {model.full_name(name): shape for name, shape in pins.items()}
    for name in selection.inputs:
        declared = model.declared.get(name, Declared(None, None))
        dtype = FLOAT32 if declared.dtype is None else declared.dtype
        slot = Slot(name, dtype, declared.shape, declared.scale, declared.zero_point)
        if name not in model.inputs:
            with suppress(InputError):  # the layers before the cut may know better
                alone = replace(selection, inputs=(name,), layers=(), outputs=(), dims={}, state={})
                node = convert(alone, shapes).inputs[0].node
                slot = replace(slot, dtype=node.dtype, shape=node.shape)
        if slot.kind not in "biuf":
            raise InputError(f"{model.path}: input {slot} does not hold real numbers; {_cut_advice(selection)}")
        check_size(shapes.get(name, ()))
        if name in shapes and not slot.takes(shapes[name]):
            raise InputError(f"{model.path}: input {slot} does not take the shape {list(shapes[name])}")
        slots.append(slot)
    named = named_extents({slot.name: slot.shape for slot in slots}, shapes)
    return [replace(slot, shape=shapes[slot.name]) if slot.name in shapes else _narrowed(slot, named) for slot in slots]


def sample_shapes(selection: Selection, pins: Inputs, case: int = 0) -> Shapes:
    """The pinned shapes, and those with open dimensions. Case 0 is modest, case 1 least, and the rest random."""
    given = {selection.model.full_name(name): (*shape,) for name, shape in pins.items() if shape is not None}
    shapes: dict[str, Any] = dict(given)
    if selection.dims or selection.shapes:
        nodes, random = attempt(selection, pins).conversion.inputs, np.random.default_rng(case)
        sizes = dict.fromkeys(symbols_of(n for x in selection.state if x in nodes for n in nodes[x].shape), 0)
        extents = (n for name, x in nodes.items() if name not in selection.state for n in x.shape)
        for x in sorted(symbols_of(extents) - sizes.keys(), key=lambda symbol: symbol.name):
            least, modest = max(x.low, 1), min(max(_SAMPLE, x.low), x.high)
            sizes[x] = (modest, least)[case] if case < 2 else int(random.integers(least, modest + 1))
        pairs = (pair for name in given.keys() & nodes for pair in zip(nodes[name].shape, given[name], strict=True))
        sizes |= {a.symbol: b for a, b in pairs if isinstance(a, Size) and a.symbol and isinstance(b, int)}
        shapes |= {x: fixed_shape(nodes[x].shape, sizes) for x in selection.inputs if x in nodes and nodes[x].symbols}
    return shapes


def _cut_advice(selection: Selection) -> str:
    """Advises a cut at the first tensor that goes from an unsupported layer to a supported one."""
    foreign = {name for layer in selection.layers if layer.converter is None for name in layer.outputs}
    crossings = (name for layer in selection.layers if layer.converter for name in layer.inputs if name in foreign)
    return f"cut the graph further on, with --input {shlex.quote(next(crossings, 'NAME'))}"


def candidate_shapes(slots: Sequence[Slot], given: Mapping[str, Shape]) -> list[Shapes]:
    """Lists shapes for the inputs not `given`, likeliest first: a batch of 1, and one size for other dynamic axes."""
    named = named_extents({slot.name: slot.shape for slot in slots}, given)
    slots = [_narrowed(slot, named) for slot in slots if slot.name not in given]
    if unranked := [slot.name for slot in slots if slot.shape is None]:
        pin = shlex.quote(f"{unranked[0]}=SHAPE")
        raise InputError(f"the model does not say what shape {unranked[0]!r} has; give it with --input {pin}")
    return [{**given, **shapes} for shapes in example_shapes({slot.name: slot.shape or () for slot in slots})]


def first_that_converts(selection: Selection, candidates: Sequence[Shapes]) -> Shapes:
    """Returns the first shapes that convert, preferring non-empty outputs. If none do, the model is refused."""
    empty = []
    for shapes in candidates:
        if graph := try_convert(selection, shapes):
            if all(port.node.size for port in graph.outputs):
                return shapes
            empty.append(shapes)
    if not empty:
        convert(selection, candidates[0])
    return (empty or candidates)[0]


def describe_choice(slots: Sequence[Slot], shapes: Mapping[str, Shape]) -> list[str]:
    pins = {slot: shlex.quote(f"{slot.name}={'x'.join(map(str, shapes[slot.name]))}") for slot in slots if slot.is_open}
    return [f"{slot} is dynamic: chose --input {pin}" for slot, pin in pins.items()]


def _narrowed(slot: Slot, named: Mapping[str, int]) -> Slot:
    return replace(slot, shape=slot.shape and with_extents(slot.shape, named))
