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
from crosskern.ir.sizes import Size, bounds, is_open, resolved, symbols_of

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
        check_size([n for n in shapes.get(name, ()) if isinstance(n, int)])
        if name in shapes and not slot.takes(shapes[name]):
            raise InputError(f"{model.path}: input {slot} does not take the shape {list(shapes[name])}")
        slots.append(slot)
    named = named_extents({slot.name: slot.shape for slot in slots}, shapes)
    return [replace(slot, shape=shapes[slot.name]) if slot.name in shapes else _narrowed(slot, named) for slot in slots]


class OpenShapes:
    """Chooses sizes for the dimensions that the user has left open."""

    def __init__(self, selection: Selection, pins: Inputs) -> None:
        self._selection = selection
        self._given: dict[str, Any] = {
            selection.model.full_name(name): (*shape,) for name, shape in pins.items() if shape is not None
        }
        self._nodes = attempt(selection, pins).conversion.inputs if selection.dims or selection.shapes else {}
        self._growing = symbols_of(n for x in selection.state if x in self._nodes for n in self._nodes[x].shape)

    @property
    def is_fixed(self) -> bool:
        """Whether the state keeps its shape."""
        return not self._growing

    def of(self, case: int, known: Mapping[str, Shape] | None = None, chosen: Inputs | None = None) -> Shapes:
        """The pinned shapes, and those with open dimensions. Case 0 is modest, case 1 least, and the rest random.

        They agree with the `known` shapes of inputs and states. Once a state has grown, the sizes are the least,
        as for the tokens that follow a prompt. The `chosen` shapes give the extents that are not open.
        """
        nodes, random, given = self._nodes, np.random.default_rng(case), self._given | dict(known or {})
        pairs = (pair for name in given.keys() & nodes for pair in zip(nodes[name].shape, given[name], strict=False))
        stated = {a.symbol: b for a, b in pairs if isinstance(a, Size) and a.symbol and isinstance(b, int)}
        sizes = dict.fromkeys(self._growing, 0)
        for x in sorted(symbols_of(n for x in nodes.values() for n in x.shape) - sizes.keys(), key=lambda x: x.name):
            least, modest = max(x.low, 1), min(max(_SAMPLE, x.low), x.high)
            sizes[x] = (modest, least)[case] if case < 2 else int(random.integers(least, modest + 1))
            if any(map(stated.get, self._growing)):
                sizes[x] = least
        shapes = dict(self._given)
        for name in (x for x in self._selection.inputs if x in nodes and nodes[x].symbols):
            axes = zip(nodes[name].shape, (chosen or {}).get(name) or nodes[name].shape, strict=True)
            shapes[name] = tuple(resolved(own, sizes | stated) if is_open(own) else other for own, other in axes)
        return shapes

    def outgrown(self, state: Mapping[str, Shape]) -> str:
        """Says which dimension these shapes of the states exceed, if any."""
        for name in state.keys() & self._nodes:
            for size, extent in zip(self._nodes[name].shape, state[name], strict=False):
                if isinstance(size, Size) and extent > size.high:
                    return f"makes the state's dimension {str(size)!r} {extent}, which is above its bound"
        return ""


def state_shapes(selection: Selection, pins: Inputs) -> Shapes:
    """Shapes for the tied states that need one, since no input's shape decides it: the pinned, or else likely ones."""
    given = {selection.model.full_name(name): shape for name, shape in pins.items() if shape}
    if not selection.state:
        return {}
    nodes = attempt(selection, given).conversion.inputs
    others = {name: bounds(nodes[name].shape) for name in selection.inputs if name in nodes}
    needy = attempt(selection, others, with_examples=False).dynamic.keys() & selection.state.keys() & nodes.keys()
    shapes = {name: nodes[name].shape for name in selection.state if name in needy and not nodes[name].symbols}
    return shapes if shapes and try_convert(selection, others | shapes) else {}


def sample_shapes(selection: Selection, pins: Inputs) -> Shapes:
    return OpenShapes(selection, pins).of(0)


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
    return [
        {**given, **shapes}
        for shapes in example_shapes({slot.name: slot.shape or () for slot in slots}, given.values())
    ]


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
