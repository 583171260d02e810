"""Turns the arguments of an operation, which may be numbers, lists, arrays or tensors, into tensors and integers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from crosskern.errors import NotSupported
from crosskern.ir.dtypes import C_TYPES, FLOAT32, INT32, DType
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops.basic import cast, constant, known_ints


def leaves(value: Any) -> list[Any]:
    """Flattens nested lists. None is an empty one."""
    if isinstance(value, list | tuple):
        return [x for item in value for x in leaves(item)]
    return [] if value is None else [value]


def type_of(*values: Any) -> DType | None:
    """The type of the first tensor among these values."""
    return next((x.dtype for x in leaves(values) if isinstance(x, Node)), None)


def tensor(value: Any, dtype: DType | None = None) -> Node:
    """Converts a value as TensorFlow does, where Python's numbers have 32 bits unless a type is given."""
    if isinstance(value, Node):
        return value if dtype is None else cast(value, dtype)
    if (own := type_of(value)) is not None:
        return mv.stack([tensor(item, own if dtype is None else dtype) for item in value], 0)
    array = np.asarray(value)
    if dtype is None and not isinstance(value, np.ndarray):
        dtype = {"f": FLOAT32, "i": INT32 if np.array_equal(array, array.astype(INT32)) else None}.get(array.dtype.kind)
    return constant(array.astype(array.dtype if dtype is None else dtype))


def alike(*values: Any) -> list[Node]:
    """The operands of a TensorFlow function, where a constant takes the type of the tensors."""
    dtype = type_of(*values)
    return [x if isinstance(x, Node) else tensor(x, dtype) for x in values]


def parts_of(value: Node | Sequence[Any]) -> Sequence[Any]:
    """A list of operands. Keras 2 saves a list of one tensor as that tensor."""
    return [value] if isinstance(value, Node) else value


def ints(value: Any, role: str = "settings") -> list[int]:
    """The integers in a value, in order. Tensors among them must be constant, or follow from shapes."""
    parts = (known_ints(x, role) if isinstance(x, Node) else np.ravel(x).tolist() for x in leaves(value))
    return [n for part in parts for n in part]


def for_each_axis(value: Any, count: int) -> list[int]:
    """A setting that may be one number for all the axes."""
    return ints(value) * count if isinstance(value, int) else ints(value)


def axes_of(x: Node, axis: Any) -> list[int]:
    """The axes that a reduction names, where None means all."""
    return list(range(x.rank)) if axis is None else ints(axis, "axes")


def named_type(name: Any) -> DType:
    if (dtype := next((dtype for dtype in C_TYPES if dtype.name == name), None)) is None:
        raise NotSupported(f"tensors of type {name} are not supported")
    return dtype
