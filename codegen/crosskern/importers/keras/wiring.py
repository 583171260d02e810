"""Flattens a model's configuration into a list of layers: one for each call, with nested models inlined."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.keras import arithmetic, states
from crosskern.importers.keras.augmentation import saves_default_training
from crosskern.importers.keras.calls import Call, Reference, decoded, named, names, substituted, tensors
from crosskern.importers.keras.catalogue import Entry
from crosskern.importers.keras.files import Saved, Step
from crosskern.importers.keras.masks import Masks
from crosskern.importers.keras.networks import Network, is_model
from crosskern.importers.keras.operands import leaves
from crosskern.importers.keras.recurrent import sequence_and_states
from crosskern.importers.keras.wrappers import frames, sequence_like
from crosskern.importers.model import Converter, Declared, Layer, refuse_setting
from crosskern.ir.dtypes import C_TYPES, FLOAT32, DType
from crosskern.ir.graph import Node
from crosskern.ops.basic import cast


def tensor_name(layer: str, call: int, output: int) -> str:
    return f"{layer}{f'#{call}' if call else ''}{f':{output}' if output else ''}"


class Wiring:
    def __init__(self, saved: Saved) -> None:
        if not is_model(saved.config):
            raise InputError(
                f"{saved.config['class_name']} is a custom model, whose code is never run; "
                "export it as a SavedModel with model.export()"
            )
        self._saved, self._major = saved, saved.version[0]
        self._entries: dict[tuple[Step, ...], Entry] = {}
        self.layers: list[Layer] = []
        self.outermost: dict[str, int] = {}  # the tensors that Keras itself can be asked for
        self.states: dict[str, str] = {}  # for each, its value after the calls that have been added
        self._kept: dict[object, list[str]] = {}  # the states of each stateful layer
        self._masks = Masks(saved.version, self._add_layer)
        self._recorded: dict[str, Reference] = {}  # by tensor
        network = Network(saved.config, self._major)
        self.inputs = [x.layer for x in network.inputs]
        self.declared = {name: _declared(network.layers[name]["config"]) for name in self.inputs}
        self.outputs = self._add(network, (), "", self.inputs)
        made = Counter([*self.inputs, *(name for layer in self.layers for name in layer.outputs)])
        if twice := [name for name, count in made.items() if count > 1]:
            raise InputError(f"two of its tensors would be called {twice[0]!r}; rename a layer")

    def infer_results(self, layer: Layer, operands: Sequence[Node | None]) -> dict[str, Declared]:
        """The types that the file records for a layer's results, with the batch of its first operand."""
        first = next(iter(operands), None)
        return {name: _recorded_type(self._recorded[name], first) for name in layer.outputs if name in self._recorded}

    def _add(self, network: Network, place: tuple[Step, ...], prefix: str, given: Sequence[str]) -> list[str]:
        """Adds a network's layers, and returns the names of its outputs."""
        inputs = {x.layer: name for x, name in zip(network.inputs, given, strict=True)}

        def name_of(x: Reference) -> str:
            return inputs.get(x.layer) or prefix + tensor_name(x.layer, x.call, x.output)

        widths = Counter[str]()
        for x in tensors([network.calls, network.outputs]):
            widths[x.layer] = min(max(widths[x.layer], x.output), 10_000)
            self._recorded.setdefault(name_of(x), x)

        def results(name: str, number: int) -> tuple[str, ...]:
            return tuple(name_of(Reference(name, number, n)) for n in range(widths[name] + 1))

        steps = network.steps()
        for name, number in network.order():
            call = network.calls[name][number]
            call = substituted(call, {x: named(name_of(x)) for x in tensors(call)})
            self._add_call(network.layers[name], (*place, steps[name]), call, results(name, number))
        if not place:
            made = (x for name, calls in network.calls.items() for n in range(len(calls)) for x in results(name, n))
            self.outermost = {name: position for position, name in enumerate(made)}
        return list(map(name_of, network.outputs))

    def _add_layer(self, name: str, op: str, inputs: Sequence[str], converter: Converter) -> str:
        """Adds a step that is not one of Keras' layers, and returns the name of its result."""
        self.layers.append(Layer(name, op, tuple(inputs), (name,), converter))
        return name

    def _add_call(self, described: Any, place: tuple[Step, ...], call: Call, outputs: tuple[str, ...]) -> None:
        keywords = {key: x for key, x in call[1].items() if x is not None and (key != "mask" or leaves(x))}
        if not keywords.get("training") or saves_default_training(described["class_name"], self._saved.version):
            keywords.pop("training", None)
        call = call[0], keywords
        if is_model(described):
            self._add_model(described, place, call, outputs)
        elif described["class_name"] == "TimeDistributed" and is_model(described["config"]["layer"]):
            self._add_distributed(described["config"]["layer"], place, call, outputs[0])
        else:
            self._add_plain(described, place, call, outputs)

    def _add_model(self, described: Any, place: tuple[Step, ...], call: Call, outputs: tuple[str, ...]) -> None:
        """Inlines a nested model, which casts its arguments to the types of its inputs."""
        name, inner, given = outputs[0], Network(described, self._major), []
        if unknown := [key for key, value in call[1].items() if value is not False and key != "mask"]:
            raise InputError(f"the model {name!r} is called with {unknown[0]}, which is not supported; call it without")
        for x, source, mask in zip(inner.inputs, names(call[0]), self._masks.of(call), strict=True):
            converter = partial(cast, dtype=_input_type(inner.layers[x.layer]["config"]))
            given.append(self._add_layer(f"{name}/{x.layer}", "InputLayer", [source], converter))
            self._masks[given[-1]] = mask
        results = self._add(inner, place, f"{name}/", given)
        self._masks.update(zip(outputs, map(self._masks.get, results), strict=False))
        self.layers.append(Layer(name, described["class_name"], tuple(results), outputs, lambda *ys: ys))

    def _add_distributed(self, model: Any, place: tuple[Step, ...], call: Call, name: str) -> None:
        """Adds a TimeDistributed model, which takes the steps of the sequence as a larger batch."""
        if any(self._masks.of(call)):
            raise InputError(f"the model in {name!r} is given a mask, which is not supported")
        (x,), step = names(call[0]), Step(model["config"]["name"], model["class_name"], 0, 0, is_wrapped=True)
        batch = self._add_layer(f"{name}.frames", "TimeDistributed", [x], frames)
        result = f"{name}/{step.name}"
        self._add_model(model, (*place, step), ([named(batch)], call[1]), (result,))
        self._add_layer(name, "TimeDistributed", [x, result], sequence_like)

    def _add_plain(self, described: Any, place: tuple[Step, ...], call: Call, outputs: tuple[str, ...]) -> None:
        name, is_distributed = outputs[0], any(step.is_wrapped for step in place)
        cells = [] if is_distributed else states.kept_states(described)
        if place not in self._entries:
            arrays = partial(self._saved.weights, place, described["config"])
            own = states.stateless(described) if cells else described
            self._entries[place] = Entry(own, self._saved.version, arrays)
        entry = self._entries[place]
        call = self._masks.follow(entry.op, described["config"], call, outputs)
        kept = self._add_states(described.get("shared_object_id", place), cells, name, names(call[0]))
        updates = [f"{name}.next{n}" for n in range(len(kept))]
        inputs = (*names(call), *(self.states[state] for state in kept))
        converter = entry.converter and partial(_convert, entry, call, is_distributed, len(outputs))
        self.layers.append(Layer(name, entry.op, inputs, (*outputs, *updates), converter))
        self.states.update(zip(kept, updates, strict=True))

    def _add_states(self, owner: object, cells: Sequence[Any], name: str, operands: Sequence[str]) -> list[str]:
        """Returns the states of a layer, and adds them at its first call."""
        if owner not in self._kept:
            self._kept[owner] = [
                self._add_layer(f"{name}.state{n}", "State", operands[:1], partial(states.first_state, cell))
                for n, cell in enumerate(cells)
            ]
            self.states |= {state: state for state in self._kept[owner]}
        return self._kept[owner]


def _convert(entry: Entry, call: Call, is_distributed: bool, width: int, *operands: Node) -> Sequence[Node]:
    """Converts a call. The operands beyond its own are states, whose updates follow its `width` results."""
    if "training" in call[1]:
        refuse_setting("it is called with training=True, and only inference is supported; call it without that")
    # Keras 3 runs the steps one at a time, so an operation must not reach from one member of the batch to another.
    if is_distributed and entry.op.startswith("ops.") and entry.op[4:] not in (*arithmetic.CONVERTERS, "GetItem"):
        refuse_setting("only elementwise operations and subscripts are supported inside TimeDistributed")
    references = list(tensors(call))
    positional, keywords = substituted(call, dict(zip(references, operands, strict=False)))
    keywords.pop("training", None)
    if not (kept := operands[len(references) :]):
        return entry(*positional, **keywords)
    x, given = sequence_and_states(positional, keywords.pop("initial_state", None))
    results = entry(x, states.starting_states(entry.described, kept, given, entry.version[0]), **keywords)
    return [*results[:width], *results[-len(kept) :]]


def _recorded_type(x: Reference, operand: Node | None) -> Declared:
    dtype = next((dtype for dtype in C_TYPES if dtype.name == x.dtype), None)
    if x.dtype is None and operand and operand.dtype == FLOAT32:
        dtype = FLOAT32
    if not isinstance(x.shape, list) or not all(n is None or isinstance(n, int) for n in x.shape):
        return Declared(dtype, None)
    shape: list[int | str] = ["?" if n is None else n for n in x.shape]
    if shape[:1] == ["?"] and operand and operand.rank:
        shape[0] = operand.shape[0]
    return Declared(dtype, tuple(shape))


def _input_type(config: Any) -> DType:
    name = config.get("dtype") or "float32"
    return np.dtype(object if name in ("string", "bfloat16") else name)


def _declared(config: Any) -> Declared:
    """Returns an input's declared type and shape. Unless it is pinned, the batch is 1."""
    if kind := next((kind for kind in ("sparse", "ragged") if config.get(kind)), None):
        return Declared(np.dtype(object), None, obstacle=kind)
    dtype = _input_type(config)
    if not (shape := decoded(config.get("batch_shape") or config.get("batch_input_shape"))):
        return Declared(dtype, None)
    default = None if None in shape[1:] else (shape[0] or 1, *shape[1:])
    return Declared(dtype, tuple("?" if extent is None else extent for extent in shape), default)
