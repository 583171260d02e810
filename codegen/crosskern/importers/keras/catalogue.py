"""Finds the converter for a saved layer, and gives it the layer's settings and weights."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from crosskern.errors import NotSupported
from crosskern.importers.keras import activations, images, layers, operations, sequences
from crosskern.importers.keras.calls import decoded
from crosskern.importers.keras.promotion import autocast
from crosskern.importers.model import Converter, as_results, choice, refuse_setting, require
from crosskern.ir.dtypes import FLOAT32, Array
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, constant, reshape

# Settings that only bear on training, or on how Keras builds and runs the layer.
_NO_EFFECT = re.compile(
    r".*_(initializer|regularizer|constraint)|name|trainable|dtype|batch_input_shape|input_length|seed|autocast"
    r"|(renorm_)?momentum|renorm_clipping|synchronized|(recurrent_)?dropout|unroll|implementation|unit_forget_bias"
    r"|zero_output_for_mask|(query|key|value)_shape"
)
# Every Keras writes one of these for its own layer. The converters of other layers with settings require them.
_TELLTALES = {
    "ActivityRegularization": {"l1"},
    "Concatenate": {"axis"},
    "ELU": {"alpha"},
    "GaussianNoise": {"stddev"},
    "LeakyReLU": {"alpha", "negative_slope"},
    "PReLU": {"shared_axes"},
    "ReLU": {"max_value"},
    "Softmax": {"axis"},
    "ThresholdedReLU": {"theta"},
    **{name: {"rate"} for name in layers.CONVERTERS if "Dropout" in name},
    **{f"Global{kind}Pooling{n}D": {"data_format"} for kind in ("Average", "Max") for n in (2, 3)},
}


def is_built_in(described: Any) -> bool:
    """Whether a layer is Keras' own.

    An .h5 file names no modules, so there a custom one shows by its name or settings.
    """
    module, kind = described.get("module", "keras") or "", described["class_name"]
    if "module" not in described and kind in _TELLTALES and _TELLTALES[kind].isdisjoint(described["config"]):
        return False
    return module.partition(".")[0] in ("keras", "tf_keras") and ">" not in kind


@dataclass(frozen=True)
class Entry:
    """A layer, which may be called many times."""

    described: Any
    major: int
    arrays: Callable[[], Sequence[Array]]

    @cached_property
    def op(self) -> str:
        kind, config = str(self.described["class_name"]), self.described["config"]
        if not is_built_in(self.described):
            return f"{kind} (a custom object)"
        if self.described.get("module", "").startswith(
            ("keras.src.applications.", "keras.applications.", "tf_keras.src.applications.")
        ):
            return f"applications.{kind}"
        if kind == "TFOpLambda":  # despite its name, it holds no code
            return f"tf.{config['function']}"
        is_operation = self.major == 3 and "trainable" not in config and "dtype" not in config
        return f"ops.{kind}" if is_operation or ".ops." in self.described.get("module", "") else kind

    @property
    def converter(self) -> Converter | None:
        return CONVERTERS.get(self.op)

    @cached_property
    def _weights(self) -> list[Node]:
        return [constant(array, FLOAT32) for array in self.arrays()]

    def __call__(self, *operands: Any, **keywords: Any) -> Sequence[Node]:
        """Converts one call. A setting that the converter does not name is refused, unless it is None or False."""
        if not self.converter:
            refuse_setting(f"{self.op} is not supported")  # as the setting of a layer that wraps it
            return operands
        config, accepted = decoded(self.described["config"]), inspect.signature(self.converter).parameters
        if not self.op.startswith(("ops.", "tf.")):
            policy = config.get("dtype") or "float32"
            require("dtype", policy["config"].get("name") if isinstance(policy, dict) else policy, "float32")
            if self.op != "Embedding":  # its floats are indices
                operands = tuple(map(autocast, operands))
        settings = {key: value for key, value in config.items() if key in accepted or not _NO_EFFECT.fullmatch(key)}
        settings = {key: value for key, value in (settings | keywords).items() if key not in ("function", "name")}
        for key, value in settings.items():
            if key not in accepted and value is not None and value is not False:
                refuse_setting(f"its setting {key}={value!r} is not supported")
        settings["major"] = self.major
        if "weights" in accepted:
            settings["weights"] = self._weights
        if "wrapped" in accepted:
            settings["wrapped"] = self._wrapped
        for key in {"activation", "recurrent_activation"} & settings.keys():
            settings[key] = self._activation(settings[key])
        if lacking := [key for key in _required(self.converter) if key not in settings]:
            raise NotSupported(
                f"it lacks the setting {lacking[0]} of Keras' own {self.op}, so it may be a custom layer"
            )
        return as_results(self.converter(*operands, **{key: x for key, x in settings.items() if key in accepted}))

    def _wrapped(self, described: Any, part: int = 0, parts: int = 1) -> "Entry":
        arrays = self.arrays()
        return Entry(described, self.major, lambda: arrays[len(arrays) * part // parts :][: -(-len(arrays) // parts)])

    def _activation(self, described: Any) -> activations.Activation:
        if not isinstance(described, dict):
            return activations.named(described or "linear", self.major)
        if described["class_name"] == "function":
            refuse_setting(f"its activation {described['config']!r} is a custom object, whose code is never run")
        return lambda x: Entry(described, self.major, list)(x)[0]


def _required(converter: Converter) -> list[str]:
    parameters = inspect.signature(converter).parameters.values()
    return [p.name for p in parameters if p.kind == p.KEYWORD_ONLY and p.default is p.empty]


def _time_distributed(x: Node, *, layer: Any, wrapped: Callable[..., Entry]) -> Node:
    (y,) = wrapped(layer)(reshape(x, (-1, *x.shape[2:])))
    return reshape(y, (*x.shape[:2], *y.shape[1:]))


def _bidirectional(
    x: Node,
    *,
    layer: Any,
    wrapped: Callable[..., Entry],
    backward_layer: Any = None,
    merge_mode: str | None = "concat",
    initial_state: Sequence[Node] = (),
) -> list[Node]:
    config, half = layer["config"], len(initial_state) // 2
    backward_layer = backward_layer or layer | {"config": config | {"go_backwards": not config["go_backwards"]}}
    require("trainable of its backward layer", backward_layer["config"].get("trainable"), config.get("trainable"))
    a, *states = wrapped(layer, 0, 2)(x, initial_state=initial_state[:half])
    b, *others = wrapped(backward_layer, 1, 2)(x, initial_state=initial_state[half:])
    b = mv.take(b, {1: slice(None, None, -1)}) if config["return_sequences"] else b
    merges: dict[str | None, Callable[[], list[Node]]] = {
        "concat": lambda: [mv.concat([a, b], -1)],
        "sum": lambda: [apply("add", a, b)],
        "mul": lambda: [apply("multiply", a, b)],
        "ave": lambda: [apply(lambda p, q: (p + q) / 2, a, b)],
        None: lambda: [a, b],
    }
    return [*choice("merge_mode", merge_mode, merges)(), *states, *others]


CONVERTERS: dict[str, Converter] = {
    **activations.CONVERTERS,
    **images.CONVERTERS,
    **layers.CONVERTERS,
    **operations.CONVERTERS,
    **sequences.CONVERTERS,
    "Bidirectional": _bidirectional,
    "TimeDistributed": _time_distributed,
}
