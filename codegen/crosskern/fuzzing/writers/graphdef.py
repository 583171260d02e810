"""Writes the nodes of a GraphDef without TensorFlow."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import Array

TYPES = {"float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "int64": 9, "bool": 10}


def fill_node(node: Any, name: str, op: str, inputs: Sequence[str] = (), **attributes: Any) -> None:
    """Fills in a node. Among the attributes a tuple is a shape, a list holds integers, and an array is a tensor."""
    node.name, node.op, node.input[:] = name, op, inputs
    for key, given in attributes.items():
        value = node.attr.add(key=key).value
        match given:
            case np.dtype():
                value.type = _type(given)
            case np.ndarray():
                value.tensor.dtype, value.tensor.tensor_content = _type(given.dtype), given.tobytes()
                _fill_shape(value.tensor.tensor_shape, given.shape)
            case tuple():
                _fill_shape(value.shape, given)
            case list():
                value.list.i[:] = given
            case str():
                value.s = given.encode()
            case _:
                setattr(value, {bool: "b", int: "i", float: "f"}[type(given)], given)


def add_placeholder(graph: Any, name: str, like: Array) -> None:
    fill_node(graph.node.add(), name, "Placeholder", dtype=like.dtype, shape=like.shape)


def _type(dtype: np.dtype[Any]) -> int:
    if dtype.name not in TYPES:
        raise InputError(f"cannot write a tensor of {dtype} into a GraphDef")
    return TYPES[dtype.name]


def _fill_shape(stored: Any, shape: Sequence[int]) -> None:
    stored.SetInParent()
    for extent in shape:
        stored.dim.add(size=extent)
