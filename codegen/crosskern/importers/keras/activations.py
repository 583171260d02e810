"""Keras' activations, by name and as layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from crosskern.importers.keras.promotion import floating
from crosskern.importers.keras.weights import Weights, expect
from crosskern.importers.model import Converter, choice
from crosskern.ir.dtypes import convert
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops import functions as fn
from crosskern.ops.basic import apply
from crosskern.ops.reductions import softmax

Activation: TypeAlias = Callable[[Node], Node]

_SCALAR: dict[str, str | Callable[[Expr], Expr]] = {
    **dict.fromkeys(("hard_silu", "hard_swish"), fn.hard_swish),
    **dict.fromkeys(("silu", "swish"), lambda x: x * fn.sigmoid(x)),
    "celu": fn.elu,
    "elu": fn.elu,
    "exponential": "exp",
    "gelu": fn.gelu,
    "hard_tanh": lambda x: fn.clip(x, -1, 1),
    "leaky_relu": lambda x: fn.leaky_relu(x, 0.2),
    "linear": lambda x: x,
    "log_sigmoid": lambda x: -fn.softplus(-x),
    "mish": lambda x: x * call("tanh", fn.softplus(x)),
    "relu": fn.relu,
    "relu6": fn.relu6,
    "selu": fn.selu,
    "sigmoid": fn.sigmoid,
    "softplus": fn.softplus,
    "softsign": fn.softsign,
    "tanh": "tanh",
    "tanh_shrink": lambda x: x - call("tanh", x),
}
_KEEP_INTEGERS = ("linear", "relu", "relu6")
_LIBRARIES = ("keras.ops", "keras.src.ops.", "tensorflow.python.ops.")


def plain(described: Any) -> Any:
    """Replaces a saved function of Keras or TensorFlow, such as `tf.nn.relu`, with the name of the same activation."""
    match described:
        case {"class_name": "function", "module": str(module), "config": str(function)} if module.startswith(
            _LIBRARIES
        ):
            name = function.removesuffix("_v2")
            is_approximate = name == "gelu" and module.startswith("keras")  # unlike the activation of that name
            if name in (*_SCALAR, "log_softmax", "softmax") and not is_approximate:
                return name
    return described


def named(name: str, major: int) -> Activation:
    """Looks up an activation by name. It needs the version, since Keras 3 changed the slope of `hard_sigmoid`."""
    options: dict[str, Activation] = {
        **{key: partial(apply, body) for key, body in _SCALAR.items()},
        "hard_sigmoid": partial(apply, lambda x: fn.hard_sigmoid(x, 0.2 if major == 2 else 1 / 6, 0.5)),
        "log_softmax": lambda x: softmax(x, [-1], log=True),
        "softmax": lambda x: softmax(x, [-1]),
    }
    found: Activation = choice("activation", name, options)
    return found if name in _KEEP_INTEGERS else lambda x: found(floating(x, major))


def listed(axes: int | Sequence[int] | None) -> list[int]:
    return [] if axes is None else [axes] if isinstance(axes, int) else list(axes)


def _relu(
    x: Node, *, major: int, max_value: float | None = None, negative_slope: float = 0.0, threshold: float = 0.0
) -> Node:
    def body(v: Expr) -> Expr:
        above = fn.clip(select(v <= threshold, 0, v) if threshold else fn.relu(v), None, ceiling)
        return above - negative_slope * fn.relu(threshold - v) if negative_slope else above

    negative_slope, threshold = float(negative_slope), float(threshold)
    ceiling = None if max_value is None else convert(np.array(float(max_value)), x.dtype).item()  # as Keras casts it
    is_leaky = negative_slope and max_value is None and not threshold
    return apply(body, floating(x, major) if is_leaky else x)


def _leaky_relu(x: Node, *, major: int, alpha: float = 0.3, negative_slope: float | None = None) -> Node:
    return apply(fn.leaky_relu, floating(x, major), float(alpha if negative_slope is None else negative_slope))


def _prelu(x: Node, *, weights: Weights, shared_axes: Sequence[int] | None = None) -> Node:
    shape = [1 if axis in (shared_axes or ()) else x.shape[axis] for axis in range(1, x.rank)]
    return apply(fn.leaky_relu, x, *expect(weights, shape))


def _softmax(x: Node, *, major: int, axis: int | Sequence[int] | None = -1) -> Node:
    return softmax(floating(x, major), range(x.rank) if axis is None else listed(axis))


CONVERTERS: dict[str, Converter] = {
    "Activation": lambda x, activation: activation(x),
    "ELU": lambda x, alpha=1.0: apply(lambda v: fn.elu(v, float(alpha)), x),
    "LeakyReLU": _leaky_relu,
    "PReLU": _prelu,
    "ReLU": _relu,
    "Softmax": _softmax,
    "ThresholdedReLU": lambda x, major, theta=1.0: _relu(x, major=major, threshold=theta),
}
