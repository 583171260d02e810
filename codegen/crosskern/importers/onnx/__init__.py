"""The ONNX reader."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from crosskern.errors import InputError
from crosskern.importers.model import Converter, Declared, Layer, Model
from crosskern.importers.onnx import arithmetic, networks, quantised, tensors
from crosskern.importers.onnx.schema import ModelProto
from crosskern.importers.onnx.values import array, attribute, element_type
from crosskern.importers.protobuf import parse
from crosskern.ir.dtypes import Array
from crosskern.ops.basic import constant

CONVERTERS: dict[str, Converter] = (
    arithmetic.CONVERTERS | tensors.CONVERTERS | networks.CONVERTERS | quantised.CONVERTERS
)
# Older operators differ from today's only in attributes, which are refused, except for these.
_CHANGED_IN_7 = ("BatchNormalization", "Dropout", "PRelu", "Upsample")


def read(path: Path) -> Model | None:
    proto = parse(ModelProto, path.read_bytes())
    if not (proto and proto.ir_version and proto.HasField("graph") and proto.opset_import):
        return None
    opsets = {entry.domain or "ai.onnx": entry.version for entry in proto.opset_import}
    graph = proto.graph
    stored = [
        Layer(t.name, "Constant", (), (t.name,), constant, partial(_stored, t, path.parent)) for t in graph.initializer
    ]
    # Old exporters list the weights among the inputs too.
    weights = {layer.name for layer in stored}
    inputs = [value for value in graph.input if value.name not in weights]
    if others := [value.name for value in inputs if not value.type.HasField("tensor_type")]:
        raise InputError(f"{path}: the input {others[0]!r} is not a tensor, which is not supported")
    return Model(
        path,
        layers=[*stored, *(_layer(node, opsets, path.parent) for node in graph.node if node.output)],
        inputs=[value.name for value in inputs],
        outputs=[value.name for value in graph.output],
        declared={value.name: _declared(value.type) for value in (*graph.value_info, *graph.output, *inputs)},
    )


def _layer(node: Any, opsets: Mapping[str, int], folder: Path) -> Layer:
    domain = node.domain or "ai.onnx"
    op = node.op_type if domain == "ai.onnx" else f"{domain}.{node.op_type}"
    if op in _CHANGED_IN_7 and opsets.get(domain, 0) < 7:
        op = f"{op} before opset 7"
    return Layer(
        node.name or node.output[0],
        op,
        tuple(node.input),
        tuple(node.output),
        CONVERTERS.get(op),
        lambda: {entry.name: attribute(entry, folder) for entry in node.attribute},
        {"opset": opsets.get(domain), "output_count": len(node.output)},
    )


def _stored(tensor: Any, folder: Path) -> dict[str, Array]:
    return {"value": array(tensor, folder)}


def _declared(proto: Any) -> Declared:
    tensor = proto.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    )
    dtype = element_type(tensor.elem_type) if tensor.elem_type else None
    return Declared(dtype, shape if tensor.HasField("shape") else None)
