"""Keeps ONNX Runtime's Fourier transforms accurate when it serves as the reference.

Unless the length is a power of two, it computes large angles in the signal's type. In float32 that makes a transform of
400 values wrong in the fourth digit, a thousand times more than its sums would be.
"""

import onnx
from onnx import TensorProto, helper

_SIGNALS = {"DFT": (0,), "STFT": (0, 2)}  # the positions of the float operands


def widen_transforms(graph: onnx.GraphProto | onnx.FunctionProto) -> None:
    """Has them computed in float64, in the subgraphs too."""
    for position, node in reversed([*enumerate(graph.node)]):
        for entry in node.attribute:
            if entry.HasField("g"):
                widen_transforms(entry.g)
        if node.op_type not in _SIGNALS or node.domain not in ("", "ai.onnx"):
            continue
        result, wide = node.output[0], f"crosskern/{node.output[0]}/float64"
        graph.node.insert(position + 1, helper.make_node("CastLike", [wide, node.input[0]], [result]))
        node.output[0] = wide
        for n, name in enumerate(node.input):
            if name and n in _SIGNALS[node.op_type]:
                node.input[n] = f"{wide}/{n}"
                graph.node.insert(position, helper.make_node("Cast", [name], [f"{wide}/{n}"], to=TensorProto.DOUBLE))
