"""Selects the part of a model that lies between the chosen inputs and outputs."""

import difflib
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from crosskern.errors import InputError
from crosskern.importers.model import Layer, Model
from crosskern.ir.dtypes import Array
from crosskern.ir.traversal import postorder
from crosskern.options.sizing import FIXED, Dims, Sizing

# Tensor names, each with a shape to pin or None. An extent that is text names an open dimension.
Inputs: TypeAlias = Mapping[str, Sequence[int | str] | None]


@dataclass(frozen=True)
class Selection:
    model: Model
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: tuple[Layer, ...]  # operands first
    bound: Mapping[str, Array] = field(default_factory=dict, compare=False)  # inputs that are fixed to a value
    dims: Dims = field(default_factory=dict)
    state: Mapping[str, str] = field(default_factory=dict)  # the output that each of these inputs gets at the next run
    shapes: Inputs = field(default_factory=dict)  # in place of those that the model declares

    @cached_property
    def loop_bounds(self) -> dict[Layer, str]:
        """The dimensions that bound a loop's trips. Each is the name of its layer, or of an extent of its results."""
        found = {}
        for layer in self.layers if self.dims else ():
            declared = (self.model.declared.get(name) for name in layer.outputs)
            names = [layer.name, *(x.shape[0] for x in declared if x and x.shape)]
            if re.search("loop|while", layer.op, re.IGNORECASE) and (own := [x for x in names if x in self.dims]):
                found[layer] = str(own[0])
        return found

    @cached_property
    def length_bounds(self) -> dict[Layer, str]:
        """The dimensions that bound an integer which the model computes. Each is the name of its layer."""
        shapes = (*self.shapes.values(), *(x.shape for x in self.model.declared.values()))
        names = self.dims.keys() - {extent for shape in shapes for extent in shape or ()}
        return {layer: layer.name for layer in self.layers if layer.name in names and layer not in self.loop_bounds}

    @cached_property
    def updates(self) -> dict[str, str]:
        """For each state that its layers read, the model's own or tied by the user, the tensor that it becomes."""
        kept = (name for layer in self.layers for name in layer.outputs if name in self.model.states)
        return {name: self.model.states[name] for name in kept} | dict(self.state)

    @property
    def bound_positions(self) -> list[int]:
        return [n for n, name in enumerate(self.inputs) if name in self.bound]


def select(model: Model, inputs: Iterable[str] = (), outputs: Iterable[str] = (), sizing: Sizing = FIXED) -> Selection:
    """Selects the layers that the outputs need. Naming a tensor inside the model cuts it there.

    The model's own inputs come first, in its order, and then the inner ones in the order given. A cut
    drops the model's own inputs that are neither named nor needed any more, and the assertions on what it removes.
    """
    named = [_tensor(model, name) for name in inputs]
    outputs = [_tensor(model, name) for name in outputs]
    wanted = outputs or list(model.outputs)
    if len(set(named)) < len(named):
        raise InputError(f"{model.path}: an input is named twice in {named}")
    if not wanted:
        raise InputError(f"{model.path} has no outputs; name one with --output NAME")
    given = {*named, *model.inputs, ""}
    state = _tied(model, sizing.state or {}, [*model.inputs, *named])
    returned = [name for name in wanted if name not in state.values() or outputs]
    is_cut_short = set(wanted) != set(model.outputs)
    wanted = [*wanted, *(name for name in state.values() if name not in wanted)]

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
    is_cut = bool(inner) or is_cut_short
    kept = [name for name in model.inputs if not is_cut or name in used or name in named] + inner
    if model.assertions:
        layers = needed_for(wanted, _surviving(model, layers, {*kept, ""}) if is_cut else model.assertions)
    if not returned:
        raise InputError(f"{model.path}: every output is a state; name a tensor to return with --output NAME")
    pins = inputs.items() if isinstance(inputs, Mapping) else ()
    stated = {**(sizing.shapes or {}), **{name: shape for name, shape in pins if str in map(type, shape or ())}}
    shapes = {_tensor(model, name): shape for name, shape in stated.items()}
    interface = tuple(name for name in kept if name not in state), tuple(returned)
    return Selection(model, *interface, layers, {}, sizing.dims or {}, state, shapes)


def _tied(model: Model, patterns: Mapping[str, str], inputs: Sequence[str]) -> dict[str, str]:
    """Pairs inputs with outputs. A `*` stands for the same text on both sides."""
    state: dict[str, str] = {}
    for source, result in patterns.items():
        before, star, after = source.partition("*")
        if star and source not in inputs:
            if source.count("*") != 1 or result.count("*") != 1:
                raise InputError(f"the state {source!r} = {result!r} needs one * on each side, or none")
            matches = (re.fullmatch(f"{re.escape(before)}(.*){re.escape(after)}", x, re.DOTALL) for x in inputs)
            pairs = {match[0]: result.replace("*", match[1]) for match in matches if match}
        else:
            pairs = {model.full_name(source): result}
        if not pairs or not pairs.keys() <= set(inputs):
            raise InputError(
                f"{model.path} has no input {source!r} to keep as state; its inputs are {list(model.inputs)}"
            )
        for name, output in pairs.items():
            if state.setdefault(name, output := _tensor(model, output)) != output:
                raise InputError(f"the input {name!r} is tied to both {state[name]!r} and {output!r}; keep one")
    return state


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
