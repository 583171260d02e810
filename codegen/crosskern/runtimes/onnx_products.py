"""Keeps ONNX Runtime's integer products exact when it serves as the reference.

On x86 processors without VNNI it multiplies uint8 by int8 with an instruction that saturates at 16 bits, even with its
optimisations off. It is exact for uint8 by uint8, and adding 128 to codes and to their zero point changes no result.
"""

import onnx
from onnx import TensorProto, helper

# The positions of each operand and of its zero point.
_OPERANDS: dict[str, tuple[tuple[int, int], ...]] = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), ((0, 2), (1, 3))),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), ((0, 2), (3, 5))),
    "MatMulIntegerToFloat": ((0, 4), (1, 5)),
    "QAttention": ((0, 6), (1, 7)),
    "DynamicQuantizeMatMul": ((1, 3),),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
}


def make_products_unsigned(model: onnx.ModelProto) -> None:
    graph = model.graph
    if not any(node.op_type in _OPERANDS for node in graph.node):
        return
    inferred = onnx.shape_inference.infer_shapes(model).graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*inferred.input, *inferred.value_info, *inferred.output)}
    types |= {x.name: x.data_type for x in graph.initializer}
    nodes: list[onnx.NodeProto] = []

    def unsigned(name: str) -> str:
        """Adds nodes that shift int8 codes to uint8, and names the result. An absent zero point is 0."""
        offset, wide, moved, result = (f"crosskern/{len(nodes)}/{part}" for part in ("offset", "wide", "sum", "codes"))
        nodes.append(
            helper.make_node("Constant", [], [offset], value=helper.make_tensor("", TensorProto.INT32, [], [128]))
        )
        if name:
            nodes.append(helper.make_node("Cast", [name], [wide], to=TensorProto.INT32))
            nodes.append(helper.make_node("Add", [wide, offset], [moved]))
        nodes.append(helper.make_node("Cast", [moved if name else offset], [result], to=TensorProto.UINT8))
        return result

    for node in graph.node:
        names = dict(enumerate(node.input))
        # onnx cannot infer the types that ONNX Runtime's own operators give, but a zero point has that of its codes.
        found = {
            (codes, zero): types.get(node.input[codes]) or types.get(names.get(zero, ""))
            for codes, zero in _OPERANDS.get(node.op_type, ())
        }
        if TensorProto.UINT8 in found.values() or node.op_type.startswith("DynamicQuantize"):  # those make uint8
            for position in (n for places, kind in found.items() if kind == TensorProto.INT8 for n in places):
                node.input.extend([""] * (position + 1 - len(node.input)))
                node.input[position] = unsigned(node.input[position])
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
