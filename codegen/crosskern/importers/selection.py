"""Selects the part of a model that lies between the chosen inputs and outputs."""

import difflib
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from crosskern.errors import InputError
from crosskern.importers.model import Layer, Model
from crosskern.ir.dtypes import Array
from crosskern.ir.traversal import postorder

# Tensor names, each with a shape to pin or None.
Inputs: TypeAlias = Mapping[str, Sequence[int] | None]


@dataclass(frozen=True)
class Selection:
    model: Model
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: tuple[Layer, ...]  # operands first
    bound: Mapping[str, Array] = field(default_factory=dict, compare=False)  # inputs that are fixed to a value

    @property
    def bound_positions(self) -> list[int]:
        return [n for n, name in enumerate(self.inputs) if name in self.bound]


def select(model: Model, inputs: Iterable[str] = (), outputs: Iterable[str] = ()) -> Selection:
    """Selects the layers that the outputs need. Naming a tensor inside the model cuts it there.

    The model's own inputs come first, in its order, and then the inner ones in the order given. A cut
    drops the model's own inputs that are neither named nor needed any more, and the assertions on what it removes.
    """
    named = [_tensor(model, name) for name in inputs]
    wanted = [_tensor(model, name) for name in outputs] or list(model.outputs)
    if len(set(named)) < len(named):
        raise InputError(f"{model.path}: an input is named twice in {named}")
    if not wanted:
        raise InputError(f"{model.path} has no outputs; name one with --output NAME")
    given = {*named, *model.inputs, ""}

    def producers(names: Iterable[str]) -> list[Layer]:
        needed = [name for name in names if name not in given]
        if missing := [name for name in needed if name not in model.producers]:
            raise InputError(f"{model.path} is damaged: nothing produces the tensor {missing[0]!r}; export it again")
        return [model.producers[name] for name in needed]

    def needed_for(names: list[str], assertions: Sequence[Layer] = ()) -> tuple[Layer, ...]:
        """Returns the layers that compute these tensors, and those that update the states that they read."""
        found = tuple(postorder([*producers(names), *assertions], lambda layer: producers(layer.inputs)))
        updates = [model.states[name] for layer in found for name in layer.outputs if name in model.states]
        return found if set(updates) <= set(names) else needed_for([*names, *updates], assertions)

    layers = needed_for(wanted)
    used = {*wanted, *(name for layer in layers for name in layer.inputs)}
    inner = [name for name in named if name not in model.inputs]
    if idle := [name for name in inner if name not in used]:
        raise InputError(f"{model.path}: no output depends on the input {idle[0]!r}; check --input and --output")
    is_cut = bool(inner) or set(wanted) != set(model.outputs)
    kept = [name for name in model.inputs if not is_cut or name in used or name in named] + inner
    if model.assertions:
        layers = needed_for(wanted, _surviving(model, layers, {*kept, ""}) if is_cut else model.assertions)
    return Selection(model, tuple(kept), tuple(wanted), layers)


def _surviving(model: Model, kept: Sequence[Layer], given: Container[str]) -> list[Layer]:
    """Returns the assertions that read nothing that a cut has removed, and need no unsupported layer."""

    def producers(names: Iterable[str]) -> list[Layer]:
        return [model.producers[name] for name in names if name in model.producers]

    removed = set(postorder(producers([*model.outputs, *model.states]), lambda layer: producers(layer.inputs)))
    removed.difference_update(kept)
    intact: set[Layer] = set()
    for layer in postorder(model.assertions, lambda layer: producers(layer.inputs)):
        has_operands = all(name in given or model.producers.get(name) in intact for name in layer.inputs)
        if has_operands and layer not in removed and not layer.unsupported:
            intact.add(layer)
    return [layer for layer in model.assertions if layer in intact]


def _tensor(model: Model, name: str) -> str:
    full = model.full_name(name)
    if full in model.inputs or full in model.producers:
        return full
    close = difflib.get_close_matches(full, [*model.inputs, *model.producers])
    hint = f"did you mean {' or '.join(map(repr, close))}?" if close else f"its inputs are {list(model.inputs)}."
    raise InputError(f"{model.path} has no tensor {name!r}; {hint} Its outputs are {list(model.outputs)}")
