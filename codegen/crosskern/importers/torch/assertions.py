"""PyTorch's run-time assertions, and the arithmetic on numbers that their conditions are made of."""

from functools import partial

from crosskern.importers.model import Converter
from crosskern.importers.torch.arithmetic import CONVERTERS as ARITHMETIC
from crosskern.importers.torch.arithmetic import truth
from crosskern.importers.torch.promotion import is_float, pointwise, tensor
from crosskern.ir.dtypes import BOOL, FLOAT64, INT64
from crosskern.ir.graph import Node
from crosskern.ops.basic import Operand, apply, cast, constant
from crosskern.ops.checks import reject


def _assert(x: Operand, assert_msg: str = "an assertion failed") -> list[Node]:
    reject(apply(lambda holds: ~holds, truth(x if isinstance(x, Node) else constant(x))), assert_msg)
    return []


def _constrain(size: Operand, min: int | None = None, max: int | None = None) -> list[Node]:
    value = tensor(size, INT64)
    if min is not None:
        reject(apply("less", value, min), f"a number is below {min}")
    if max is not None:
        reject(apply("less", max, value), f"a number is above {max}")
    return []


CONVERTERS: dict[str, Converter] = {
    "_assert_async _assert_scalar": _assert,
    "sym_constrain_range": _constrain,
    "sym_constrain_range_for_size": lambda size, min=None, max=None: _constrain(size, min or 0, max),
}
NAMES = {name for names in CONVERTERS for name in names.split()}

_OF_TENSORS = {name: converter for names, converter in ARITHMETIC.items() for name in names.split()}
_AS_IN_ATEN = ("abs", "add", "ceil", "eq", "floor", "ge", "gt", "le", "lt", "mul", "ne", "neg", "sub", "trunc")
# Python's operators and functions, by their names in a graph.
ON_NUMBERS: dict[str, Converter] = {
    **{name: _OF_TENSORS[name] for name in _AS_IN_ATEN},
    "and_": _OF_TENSORS["bitwise_and"],
    "floordiv": _OF_TENSORS["floor_divide"],
    "mod": _OF_TENSORS["remainder"],
    "or_": _OF_TENSORS["bitwise_or"],
    "sym_float": partial(cast, dtype=FLOAT64),
    "sym_max": partial(pointwise, "max"),
    "sym_min": partial(pointwise, "min"),
    "sym_not": _OF_TENSORS["logical_not"],
    "truediv": lambda a, b: apply("divide", cast(a, FLOAT64), cast(b, FLOAT64)),
}


def as_number(x: Operand) -> Node:
    """Widens to the type that Python computes with: `item()` of a uint8 is an int, which does not wrap at 256."""
    node = x if isinstance(x, Node) else constant(x)
    return node if node.dtype == BOOL else cast(node, FLOAT64 if is_float(node.dtype) else INT64)
