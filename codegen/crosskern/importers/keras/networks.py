"""The layers of one Sequential or Functional model, with their calls."""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from crosskern.importers.keras.calls import Call, Reference, arguments, references, substituted, tensors
from crosskern.importers.keras.catalogue import is_built_in
from crosskern.importers.keras.files import Step
from crosskern.ir.traversal import postorder

_CHAINS = ("Pipeline", "Sequential")


def is_model(described: Any) -> bool:
    return described["class_name"] in ("Functional", "Model", *_CHAINS) and is_built_in(described)


class CallOf(NamedTuple):
    layer: str
    number: int


class Network:
    """One Sequential or Functional model, with each layer's calls counted from 0."""

    def __init__(self, described: Any, major: int) -> None:
        config = described["config"]
        listed = config if isinstance(config, list) else config["layers"]
        self.calls: dict[str, list[Call]]
        if described["class_name"] in _CHAINS:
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

    def steps(self) -> dict[str, Step]:
        """How each layer is reached from this model."""
        seen, totals, found = Counter[str](), Counter(layer["class_name"] for layer in self.layers.values()), {}
        for name, described in self.layers.items():
            kind = described["class_name"]
            found[name] = Step(name, kind, seen[kind], totals[kind] - 1)
            seen[kind] += 1
        return found

    def order(self) -> list[CallOf]:
        """The calls that the outputs need, in the order in which Keras makes them.

        That decides which call of a shared stateful layer continues from which. Keras starts with those that are
        furthest from the outputs, and counts a layer's call as no nearer than those of it that it has met before.
        """

        def makers(values: Any) -> list[CallOf]:
            return [CallOf(x.layer, x.call) for x in tensors(values) if x.call < len(self.calls.get(x.layer, ()))]

        def sources(call: CallOf) -> list[CallOf]:
            return makers(self.calls[call.layer][call.number])

        depths, of_layers = dict[CallOf, int](), dict[str, int]()
        for call in reversed(list(postorder(makers(self.outputs), sources))):
            depth = depths[call] = of_layers[call.layer] = max(depths.get(call, 0), of_layers.get(call.layer, 0))
            depths |= {source: max(depths.get(source, 0), depth + 1) for source in sources(call)}
        return sorted(depths, key=lambda call: -depths[call])
