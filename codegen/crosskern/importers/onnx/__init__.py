"""The ONNX reader."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from crosskern.errors import InputError
from crosskern.importers.model import Converter, Declared, Layer, Model
from crosskern.importers.onnx import arithmetic, networks, tensors
from crosskern.ir.dtypes import Array
from crosskern.ops.basic import constant

CONVERTERS: dict[str, Converter] = {**arithmetic.CONVERTERS, **tensors.CONVERTERS, **networks.CONVERTERS}


def read(path: Path) -> Model | None:
    try:
        proto = onnx.ModelProto.FromString(path.read_bytes())
    except (DecodeError, UnicodeDecodeError):
        return None
    opsets = {entry.domain or "ai.onnx": entry.version for entry in proto.opset_import}
    if not (proto.ir_version and proto.HasField("graph") and opsets):
        return None
    graph = proto.graph
    stored = [
        Layer(t.name, "Constant", (), (t.name,), constant, partial(_stored, t, path.parent)) for t in graph.initializer
    ]
    # Old exporters list the weights among the inputs too.
    inputs = [value for value in graph.input if value.name not in {layer.name for layer in stored}]
    if others := [value.name for value in inputs if not value.type.HasField("tensor_type")]:
        raise InputError(f"{path}: the input {others[0]!r} is not a tensor, which is not supported")
    return Model(
        path,
        layers=[*stored, *(_layer(node, opsets, path.parent) for node in graph.node if node.output)],
        inputs=[value.name for value in inputs],
        outputs=[value.name for value in graph.output],
        declared={value.name: _declared(value.type) for value in (*graph.value_info, *graph.output, *inputs)},
    )


def _layer(node: onnx.NodeProto, opsets: Mapping[str, int], folder: Path) -> Layer:
    domain = node.domain or "ai.onnx"
    op = node.op_type if domain == "ai.onnx" else f"{domain}.{node.op_type}"
    return Layer(
        node.name or node.output[0],
        op,
        tuple(node.input),
        tuple(node.output),
        CONVERTERS.get(op),
        lambda: {attribute.name: _attribute(attribute, folder) for attribute in node.attribute},
        {"opset": opsets.get(domain), "output_count": len(node.output)},
    )


def _stored(tensor: onnx.TensorProto, folder: Path) -> dict[str, Array]:
    return {"value": _array(tensor, folder)}


def _array(tensor: onnx.TensorProto, folder: Path) -> Array:
    try:
        return numpy_helper.to_array(tensor, str(folder))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"its data cannot be read ({error}); copy the model with its data files") from None


def _attribute(attribute: onnx.AttributeProto, folder: Path) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(value, folder)
    return value.decode() if isinstance(value, bytes) else value


def _declared(proto: onnx.TypeProto) -> Declared:
    tensor = proto.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    )
    dtype = tensors.element_type(tensor.elem_type) if tensor.elem_type else None
    return Declared(dtype, shape if tensor.HasField("shape") else None)
