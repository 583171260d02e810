"""Inlines functions: a model's own, and those by which ONNX defines some of its operators."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from crosskern.errors import InputError, NotSupported
from crosskern.importers.bodies import Body
from crosskern.importers.model import Converter, refuse_setting, require
from crosskern.importers.onnx.schema import ModelProto
from crosskern.ir.graph import Node
from crosskern.ops.basic import constant

# Listed, so that a model without them needs no import of the onnx package, which holds their definitions.
_DEFINED = (
    "AffineGrid",
    "BlackmanWindow",
    "CausalConvWithState",
    "CenterCropPad",
    "GeGLU",
    "GroupedMatMul",
    "HammingWindow",
    "HannWindow",
    "LinearAttention",
    "LogCumSumExp",
    "MeanVarianceNormalization",
    "NegativeLogLikelihoodLoss",
    "Pack",
    "RMSNormalization",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
    "SwiGLU",
    "Unpack",
)


# The definitions would take any other value for one of these.
_CHOICES = {
    "activation": ("none", "silu", "swish"),
    "approximate": ("none", "tanh"),
    "reduction": ("none", "sum", "mean"),
    "update_rule": ("linear", "gated", "delta", "gated_delta"),
}


def bound_nodes(function: Any, call: Any) -> Sequence[Any]:
    """Returns a function's nodes, with each reference to an attribute replaced by the call's value or the default."""
    values = {entry.name: entry for entry in (*function.attribute_proto, *call.attribute)}
    copy = type(function).FromString(function.SerializeToString())
    _bind(copy.node, values)
    return list(copy.node)


def _bind(nodes: Iterable[Any], values: Mapping[str, Any]) -> None:
    for node in nodes:
        for position, entry in reversed(list(enumerate(node.attribute))):
            name, reference = entry.name, entry.ref_attr_name
            if not reference:
                _bind(entry.g.node, values)
            elif reference in values:
                entry.CopyFrom(values[reference])
                entry.name = name
            else:
                del node.attribute[position]


def inline(*operands: Node | None, node: Any, body: Body) -> list[Node]:
    """Converts a call of a function. `body` gives only the outputs that the node names."""
    results = iter(body([*operands, *[None] * (len(body.inputs) - len(operands))]))
    return [next(results) if name else constant(()) for name in node.output]


def _defined(*operands: Node | None, node: Any, opset: int, body_of: Callable[[Any, Any], Body]) -> list[Node]:
    body = body_of(_definition(node, opset, operands), node)
    if lacking := sorted({layer.op for outer in body.layers for layer in outer.unsupported}):
        raise NotSupported(f"ONNX defines it by {', '.join(lacking)}, which is not supported")
    return inline(*operands, node=node, body=body)


def _definition(node: Any, opset: int, operands: Sequence[Node | None]) -> Any:
    import onnx

    if opset > onnx.defs.onnx_opset_version() or not onnx.defs.has(node.op_type, opset):
        raise NotSupported(f"onnx {onnx.__version__} does not define it in opset {opset}; upgrade the onnx package")
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    for entry in node.attribute:
        if entry.name not in schema.attributes or entry.type != int(schema.attributes[entry.name].type):
            refuse_setting(f"its attribute {entry.name!r} is not supported")
        if entry.name in _CHOICES:
            require(entry.name, entry.s.decode(), *_CHOICES[entry.name])
    if not (versions := [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]):
        raise NotSupported(f"onnx {onnx.__version__} has no function for it in opset {opset}; export to a later opset")
    version = max((v for v in versions if v <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        encoded = schema.get_function_with_opset_version(version)
    else:
        helper = onnx.helper
        types = [
            helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) if x else onnx.TypeProto()
            for x in operands
        ]
        encoded = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [entry.SerializeToString() for entry in types]
        )
    function = ModelProto().functions.add()
    function.ParseFromString(encoded)
    if not function.node:
        raise InputError("ONNX's function for it does not take these operands and attributes")
    for entry in schema.attributes.values():
        if entry.default_value.type:
            function.attribute_proto.add().ParseFromString(entry.default_value.SerializeToString())
    return function


CONVERTERS: dict[str, Converter] = dict.fromkeys(_DEFINED, _defined)
