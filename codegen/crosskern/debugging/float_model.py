"""Recognises the files of the float model in a quantised model's suite. No kernel can give those values."""

from collections.abc import Mapping

import numpy as np

from crosskern.compiler.layer_map import LayerMap
from crosskern.ir import kinds
from crosskern.ir.dtypes import Array
from crosskern.ir.graph import Graph, Node

ADVICE = "To find where quantisation loses accuracy, run: crosskern evaluate MODEL DATA --against FLOAT_MODEL"
_MANY = 0.1  # a share of a tensor's values. Rounding one code the other way changes fewer.


def is_quantised(graph: Graph) -> bool:
    """Whether it has weights of 16 bits or fewer."""
    return any(isinstance(x.kind, kinds.Const | kinds.Coded) and x.rank > 1 and _is_narrow(x) for x in graph.nodes)


def are_float_files(layers: LayerMap, inputs: list[Array], values: Mapping[str, Array]) -> bool:
    """Whether the files of a quantised model hold no codes, and part from it in a layer's values at large.

    The later steps of a sequence do not tell, since the files' state may not be the build's.
    """
    if (
        layers.is_resumed
        or not is_quantised(layers.graph)
        or any(is_code(layers.tensors[name].node) for name in values)
    ):
        return False
    own = layers.completed(inputs, {}, values)
    for name in (name for name in layers.tensors if name in values and own[name].shape == values[name].shape):
        if (differs := ~np.isclose(own[name], values[name], rtol=1e-4, atol=1e-5, equal_nan=True)).any():
            return bool(differs.mean() > _MANY)
    return False


def _is_narrow(node: Node) -> bool:
    return isinstance(node.kind, kinds.Coded) or (node.dtype.itemsize <= 2 and node.dtype.kind != "b")


def is_code(node: Node) -> bool:
    return node.dtype.kind in "iu" and node.dtype.itemsize <= 2
