"""Flattens a model's configuration into a list of layers: one for each call, with nested models inlined."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.keras.calls import Reference, arguments, decoded, references, substituted, tensors
from crosskern.importers.keras.catalogue import Entry, is_built_in
from crosskern.importers.keras.files import Saved, Step
from crosskern.importers.model import Declared, Layer
from crosskern.ir.dtypes import C_TYPES, FLOAT32, DType
from crosskern.ir.graph import Node
from crosskern.ops.basic import cast

_MODELS = ("Functional", "Model", "Sequential")
_Call = tuple[list[Any], dict[str, Any]]


def tensor_name(layer: str, call: int, output: int) -> str:
    return f"{layer}{f'#{call}' if call else ''}{f':{output}' if output else ''}"


class _Network:
    """One Sequential or Functional model, with each layer's calls counted from 0."""

    def __init__(self, described: Any, major: int) -> None:
        config = described["config"]
        listed = config if isinstance(config, list) else config["layers"]
        if described["class_name"] == "Sequential":
            self._chain(listed, {} if isinstance(config, list) else config)
            return
        self.layers = {layer["name"]: layer for layer in listed}
        self.calls = {name: list(map(arguments, layer["inbound_nodes"])) for name, layer in self.layers.items()}
        self.inputs, self.outputs = (list(tensors(references(config[f"{end}put_layers"]))) for end in ("in", "out"))
        if major == 3:  # only here does it count the call that built a nested model
            self.outputs = [self._earlier(y, self.layers[y.layer]["class_name"] == "Functional") for y in self.outputs]
            return
        # Keras 2 does so everywhere, for some nested models. Every call that is saved is also used.
        used = [*tensors(list(self.calls.values())), *self.outputs]
        from_zero = {x.layer for x in used if x.call == 0}
        renumbered = {x: self._earlier(x, x.layer not in from_zero) for x in used}
        self.calls, self.outputs = substituted([self.calls, self.outputs], renumbered)

    @staticmethod
    def _earlier(x: Reference, is_counted_from_one: bool) -> Reference:
        return replace(x, call=max(x.call - 1, 0)) if is_counted_from_one else x

    def _chain(self, listed: list[Any], config: Any) -> None:
        first = listed[0]["config"]
        if listed[0]["class_name"] != "InputLayer":
            shape = first.get("batch_input_shape") or config.get("build_input_shape")
            own = {"name": f"{first['name']}_input", "batch_shape": shape}
            listed = [{"class_name": "InputLayer", "config": own}, *listed]
        self.layers = {layer["config"]["name"]: layer for layer in listed}
        self.calls = {name: [] for name in self.layers}
        last = Reference(listed[0]["config"]["name"], 0, 0)
        self.inputs = [last]
        for layer in listed[1:]:
            calls = self.calls[name := layer["config"]["name"]]
            calls.append(([replace(last, shape=(layer.get("build_config") or {}).get("input_shape"))], {}))
            last = Reference(name, len(calls) - 1, 0)
        self.outputs = [last]


class Wiring:
    def __init__(self, saved: Saved) -> None:
        if not _is_model(saved.config):
            raise InputError(
                f"{saved.config['class_name']} is a custom model, whose code is never run; "
                "export it as a SavedModel with model.export()"
            )
        self._saved = saved
        self._entries: dict[tuple[Step, ...], Entry] = {}
        self.layers: list[Layer] = []
        self.outermost: dict[str, int] = {}  # the tensors that Keras itself can be asked for
        self._recorded: dict[str, Reference] = {}  # by tensor
        network = _Network(saved.config, saved.major)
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

    def _add(self, network: _Network, place: tuple[Step, ...], prefix: str, given: Sequence[str]) -> list[str]:
        """Adds a network's layers, and returns the names of its outputs."""
        inputs = {x.layer: name for x, name in zip(network.inputs, given, strict=True)}

        def name_of(x: Reference) -> str:
            return inputs.get(x.layer) or prefix + tensor_name(x.layer, x.call, x.output)

        widths = Counter[str]()
        for x in tensors([network.calls, network.outputs]):
            widths[x.layer] = min(max(widths[x.layer], x.output), 10_000)
            self._recorded.setdefault(name_of(x), x)
        kinds, totals = Counter[str](), Counter(layer["class_name"] for layer in network.layers.values())
        for name, described in network.layers.items():
            kind = described["class_name"]
            here = (*place, Step(name, kind, kinds[kind], totals[kind] - 1))
            kinds[kind] += 1
            for number, call in enumerate(network.calls[name]):
                outputs = tuple(name_of(Reference(name, number, n)) for n in range(widths[name] + 1))
                self._add_call(described, here, call, tuple(map(name_of, tensors(call))), outputs)
                if not place:
                    self.outermost |= {output: len(self.outermost) + n for n, output in enumerate(outputs)}
        return list(map(name_of, network.outputs))

    def _add_inputs(self, network: _Network, prefix: str, given: Sequence[str]) -> list[str]:
        """Adds the casts by which a nested model takes its inputs, and returns the names of their results."""
        for x, source in zip(network.inputs, given, strict=True):
            converter = partial(cast, dtype=_input_type(network.layers[x.layer]["config"]))
            self.layers.append(Layer(prefix + x.layer, "InputLayer", (source,), (prefix + x.layer,), converter))
        return [prefix + x.layer for x in network.inputs]

    def _add_call(
        self, described: Any, place: tuple[Step, ...], call: _Call, inputs: tuple[str, ...], outputs: tuple[str, ...]
    ) -> None:
        name = outputs[0]
        if _is_model(described):
            if unknown := [key for key, value in call[1].items() if _is_set(value)]:
                raise InputError(f"the model {name!r} is called with {unknown[0]}, which is not supported")
            inner = _Network(described, self._saved.major)
            results = self._add(inner, place, f"{name}/", self._add_inputs(inner, f"{name}/", inputs))
            self.layers.append(Layer(name, described["class_name"], tuple(results), outputs, lambda *ys: ys))
            return
        if place not in self._entries:
            self._entries[place] = Entry(described, self._saved.major, partial(self._saved.weights, place))
        entry = self._entries[place]
        self.layers.append(Layer(name, entry.op, inputs, outputs, entry.converter and partial(_convert, entry, call)))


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


def _is_set(value: Any) -> bool:
    return any(map(_is_set, value)) if isinstance(value, list) else value is not None and value is not False


def _convert(entry: Entry, call: _Call, *operands: Node) -> Sequence[Node]:
    positional, keywords = substituted(call, dict(zip(tensors(call), operands, strict=True)))
    idle = [key for key in ("training", "mask") if not _is_set(keywords.get(key))]
    return entry(*positional, **{key: x for key, x in keywords.items() if key not in idle and x is not None})


def _is_model(described: Any) -> bool:
    return described["class_name"] in _MODELS and is_built_in(described)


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
