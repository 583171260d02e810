"""Arithmetic between layers, as in `x + 3`: operations of `keras.ops`, and Keras 2's calls of TensorFlow."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from crosskern.errors import NotSupported
from crosskern.importers.keras.activations import listed, named
from crosskern.importers.model import Converter
from crosskern.ir.dtypes import FLOAT32
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, constant, reshape
from crosskern.ops.reductions import reduce


def _arithmetic(op: str, *operands: Any) -> Node:
    """Converts an arithmetic operation. It is supported only in float32, where no rule of promotion matters."""
    if other := next((x for x in operands if isinstance(x, Node) and x.dtype != FLOAT32), None):
        raise NotSupported(f"it is supported for float32, not {other.dtype}")
    return apply(op, *(x if isinstance(x, Node) else constant(x, FLOAT32) for x in operands))


def _reduction(op: str, x: Node, *, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Node:
    return reduce(op, _arithmetic("multiply", x, 1), range(x.rank) if axis is None else listed(axis), keepdims)


def _activation(name: str) -> Converter:
    return lambda x: named(name, 3)(x)


def _binary(op: str) -> Callable[[Any, Any], Node]:
    return lambda x, y: _arithmetic(op, x, y)


_BINARY = {
    "add": ("ops.Add", "tf.__operators__.add", "tf.math.add"),
    "divide": ("ops.Divide", "ops.TrueDivide", "tf.math.divide", "tf.math.truediv"),
    "max": ("ops.Maximum", "tf.math.maximum"),
    "min": ("ops.Minimum", "tf.math.minimum"),
    "multiply": ("ops.Multiply", "tf.math.multiply"),
    "subtract": ("ops.Subtract", "tf.math.subtract"),
}
_ACTIVATIONS = {
    "hard_sigmoid": ("ops.HardSigmoid",),
    "hard_silu": ("ops.HardSilu",),
    "relu": ("ops.Relu", "tf.nn.relu"),
    "relu6": ("ops.Relu6", "tf.nn.relu6"),
    "sigmoid": ("ops.Sigmoid", "tf.math.sigmoid"),
    "silu": ("ops.Silu",),
    "tanh": ("ops.Tanh", "tf.math.tanh"),
}
CONVERTERS: dict[str, Converter] = {
    **{name: _binary(op) for op, names in _BINARY.items() for name in names},
    **{name: _activation(function) for function, names in _ACTIVATIONS.items() for name in names},
    **dict.fromkeys(("ops.Concatenate", "tf.concat"), lambda parts, axis=0: mv.concat(parts, axis)),
    **dict.fromkeys(("ops.ExpandDims", "tf.expand_dims"), lambda x, axis: mv.unsqueeze(x, listed(axis))),
    **dict.fromkeys(("ops.Mean", "tf.math.reduce_mean"), partial(_reduction, "mean")),
    **dict.fromkeys(("ops.Sum", "tf.math.reduce_sum"), partial(_reduction, "add")),
    "ops.Reshape": lambda x, newshape: reshape(x, listed(newshape)),
    "ops.Transpose": lambda x, axes=None: mv.transpose(x, axes or reversed(range(x.rank))),
    "tf.reshape": lambda x, shape: reshape(x, shape),
}
