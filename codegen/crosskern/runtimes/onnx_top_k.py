"""Makes the order of ONNX Runtime's top values predictable when it serves as the reference."""

import onnx


def sort_top_values(graph: onnx.GraphProto | onnx.FunctionProto) -> None:
    """Any order is right for a TopK with `sorted=0`, so each gets the sorted one, which generated code gives."""
    for node in graph.node:
        for entry in node.attribute:
            if entry.HasField("g"):
                sort_top_values(entry.g)
            elif (node.op_type, entry.name) == ("TopK", "sorted") and node.domain in ("", "ai.onnx"):
                entry.CopyFrom(onnx.helper.make_attribute("sorted", 1))
