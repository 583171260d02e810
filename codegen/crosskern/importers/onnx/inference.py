"""Asks the onnx package for the types of the results of a node that crosskern cannot convert."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from crosskern.importers.isolation import isolated
from crosskern.importers.model import Declared, Layer
from crosskern.importers.onnx.values import declared_type
from crosskern.ir.dtypes import C_TYPES, DType, Shape
from crosskern.ir.graph import Node

_SECONDS = 5  # of computing, for one node


def infer_results(
    nodes: Mapping[str, Any], opsets: Mapping[str, int], layer: Layer, operands: Sequence[Node | None]
) -> dict[str, Declared]:
    """Returns the types of a layer's results, where onnx knows them. `nodes` is keyed by the names of results."""
    if not (node := nodes.get(layer.source.tensor)) or layer.inner():
        return {}
    if not all(x and x.dtype in C_TYPES for name, x in zip(node.input, operands, strict=False) if name):
        return {}
    # Without its names, one answer serves all the nodes that are alike.
    nameless = type(node)(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
    nameless.input.extend(f"x{n}" if name else "" for n, name in enumerate(node.input))
    nameless.output.extend(f"y{n}" if name else "" for n, name in enumerate(node.output))
    types = tuple((f"x{n}", x.dtype, x.shape) for n, x in enumerate(operands) if x)
    found = _inferred(nameless.SerializeToString(), opsets.get(node.domain or "ai.onnx", 0), types)
    return {name: found[f"y{n}"] for n, name in enumerate(node.output) if f"y{n}" in found}


@lru_cache(maxsize=256)
def _inferred(encoded: bytes, opset: int, operands: Sequence[tuple[str, DType, Shape]]) -> dict[str, Declared]:
    import onnx

    try:
        node = onnx.NodeProto.FromString(encoded)
        schema = onnx.defs.get_schema(node.op_type, opset, node.domain.removesuffix("ai.onnx"))
        types = {
            name: onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, dtype, shape in operands
        }
        # Its C++ can crash on a node that is not valid.
        results = isolated(partial(_encoded_results, schema, node, types), _SECONDS) or {}
        return {name: declared_type(onnx.TypeProto.FromString(result)) for name, result in results.items()}
    except Exception:  # onnx's errors have no base class of their own
        return {}


def _encoded_results(schema: Any, node: Any, types: dict[str, Any]) -> dict[str, bytes]:
    from onnx.shape_inference import infer_node_outputs

    return {name: x.SerializeToString() for name, x in infer_node_outputs(schema, node, types).items()}
