"""Finds the converter for a saved layer, and gives it the layer's settings and weights."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from crosskern.errors import NotSupported
from crosskern.importers.keras import (
    activations,
    arithmetic,
    attention,
    augmentation,
    images,
    layers,
    masks,
    network_operations,
    node_defs,
    operations,
    products,
    recurrent,
    tf_calls,
    tf_images,
    wrappers,
)
from crosskern.importers.keras.calls import decoded
from crosskern.importers.keras.files import Version
from crosskern.importers.keras.operands import type_of
from crosskern.importers.keras.promotion import autocast
from crosskern.importers.model import Converter, as_results, refuse_setting, require
from crosskern.ir.dtypes import FLOAT32, Array
from crosskern.ir.graph import Node
from crosskern.ops.basic import constant

# Settings that only bear on training, or on how Keras builds and runs the layer.
_NO_EFFECT = re.compile(
    r".*_(initializer|regularizer|constraint)|name|trainable|dtype|batch_input_shape|input_length|seed|autocast"
    r"|(renorm_)?momentum|renorm_clipping|synchronized|(recurrent_)?dropout|unroll|implementation|unit_forget_bias"
    r"|zero_output_for_mask|rng_type|(query|key|value)_shape"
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
    **{name: {"rate"} for name in augmentation.NOISE if "Dropout" in name},
    **{name: {"factor", "seed", "value_range"} for name in augmentation.DISTORTIONS},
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


def is_operation(described: Any, major: int) -> bool:
    """Whether it is one of `keras.ops`. An .h5 file tells those from layers of the same name only by their settings."""
    kind, config = described["class_name"], described["config"]
    if "module" in described:
        return "ops" in described["module"].split(".")
    return major == 3 and "trainable" not in config and ("dtype" not in config or kind not in CONVERTERS)


@dataclass(frozen=True)
class Entry:
    """A layer, which may be called many times."""

    described: Any
    version: Version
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
        if kind in ("SlicingOpLambda", "TFOpLambda"):  # despite their names, they hold no code
            return f"tf.{config['function']}"
        return f"ops.{kind}" if is_operation(self.described, self.version[0]) else kind

    @property
    def converter(self) -> Converter | None:
        return CONVERTERS.get(self.op)

    @cached_property
    def _weights(self) -> list[Node]:
        return [constant(array, FLOAT32) for array in self.arrays()]

    def __call__(self, *operands: Any, **keywords: Any) -> Sequence[Node]:
        """Converts one call. A setting that the converter does not name is refused, unless it is None or False.

        A converter with `**` in its signature is one whose settings all bear only on training.
        """
        if not self.converter:
            refuse_setting(f"{self.op} is not supported")  # as the setting of a layer that wraps it
            return operands
        accepted = inspect.signature(self.converter).parameters
        config = {} if self.op.startswith("tf.") else decoded(self.described["config"])
        operands = tuple(self._cast(operands, config))
        is_lenient = any(p.kind == p.VAR_KEYWORD for p in accepted.values())
        settings = {
            key: x for key, x in config.items() if key in accepted or not (is_lenient or _NO_EFFECT.fullmatch(key))
        }
        settings = {key: value for key, value in (settings | keywords).items() if key != "name"}
        for key, value in settings.items():
            if key not in accepted and value is not None and value is not False:
                is_masked = key.endswith("mask") and type_of(value) is not None
                refuse_setting(f"its {key if is_masked else f'setting {key}={value!r}'} is not supported")
        settings |= {"major": self.version[0], "version": self.version, "wrapped": self._wrapped}
        if "weights" in accepted:
            settings["weights"] = self._weights
        for key in {"activation", "recurrent_activation"} & settings.keys():
            settings[key] = self._activation(settings[key])
        if lacking := [key for key in _required(self.converter) if key not in settings]:
            raise NotSupported(
                f"it lacks the setting {lacking[0]} of Keras' own {self.op}, so it may be a custom layer"
            )
        return as_results(self.converter(*operands, **{key: x for key, x in settings.items() if key in accepted}))

    def _cast(self, operands: Sequence[Any], config: Any) -> list[Any]:
        """Gives the operands the types in which Keras hands them to the layer or the operation."""
        if self.op.startswith(("ops.", "tf.", "TensorFlowOpLayer")):
            return list(operands)
        policy = config.get("dtype") or "float32"
        require("dtype", policy["config"].get("name") if isinstance(policy, dict) else policy, "float32")
        return list(operands if self.op == "Embedding" else map(autocast, operands))  # its floats are indices

    def _wrapped(self, described: Any, part: slice = slice(None)) -> "Entry":
        return Entry(described, self.version, lambda: self.arrays()[part])

    def _activation(self, described: Any) -> activations.Activation:
        if not isinstance(described := activations.plain(described), dict):
            return activations.named(described or "linear", self.version[0])
        if described["class_name"] == "function":
            refuse_setting(f"its activation {described['config']!r} is a custom object, whose code is never run")
            return lambda x: x
        return lambda x: Entry(described, self.version, list)(x)[0]


def _required(converter: Converter) -> list[str]:
    parameters = inspect.signature(converter).parameters.values()
    return [p.name for p in parameters if p.kind == p.KEYWORD_ONLY and p.default is p.empty]


_LAYERS = (activations, attention, augmentation, images, layers, masks, node_defs, products, recurrent, wrappers)
_OPERATIONS = (arithmetic, network_operations, operations)
CONVERTERS: dict[str, Converter] = {
    **{name: x for module in _LAYERS for name, x in module.CONVERTERS.items()},
    **{f"ops.{name}": x for module in _OPERATIONS for name, x in module.CONVERTERS.items()},
    **{f"tf.{name}": x for name, x in (tf_calls.CONVERTERS | tf_images.CONVERTERS).items()},
}
