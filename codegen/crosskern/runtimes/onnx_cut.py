"""Cuts an ONNX model down to the inputs and outputs that a runtime is asked for."""

from collections.abc import Iterable, Iterator

import onnx

from crosskern.errors import InputError
from crosskern.ir.traversal import postorder
from crosskern.runtimes.base import RuntimeRequest


def cut_model(request: RuntimeRequest) -> onnx.ModelProto:
    """Cuts and pins the model as requested. Weights are dropped from its inputs, where they prevent optimisation."""
    model, given = onnx.load(request.model), {x.name for x in request.inputs}
    graph = model.graph
    places = {name: n for n, node in enumerate(graph.node) for name in node.output if name and name not in given}

    def producers(names: Iterable[str]) -> list[int]:
        return [places[name] for name in names if name in places]

    # The file's order will not do: ONNX Runtime's quantiser may put a branch before a tensor that it reads.
    kept = [graph.node[n] for n in postorder(producers(request.outputs), lambda n: producers(_reads(graph.node[n])))]
    needed, nodes = {*request.outputs, *(name for node in kept for name in _reads(node))}, [*map(_unzipped, kept)]
    if any(map(_holds_code, [*nodes, *(node for function in model.functions for node in function.node)])):
        raise InputError(
            "it has an EPContext node, whose compiled code is never run; use the model that it was made from"
        )
    inputs = [
        onnx.helper.make_tensor_value_info(x.name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for x in request.inputs
    ]
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(request.outputs)]
    for n in reversed(range(len(graph.initializer))):  # in place, since a copy would double the memory
        if graph.initializer[n].name not in needed or graph.initializer[n].name in given:
            del graph.initializer[n]
    cut = onnx.helper.make_graph(nodes, "cut", inputs, outputs)
    for field in "node", "input", "output", "value_info", "quantization_annotation":
        graph.ClearField(field)
    graph.MergeFrom(cut)
    model.ir_version = max(model.ir_version, 4)  # the first in which weights need not be inputs
    return model


def _unzipped(node: onnx.NodeProto) -> onnx.NodeProto:
    """A ZipMap gives the tensor before it, as in generated code."""
    is_map = (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap")
    return onnx.helper.make_node("Identity", node.input, node.output, node.name) if is_map else node


def _holds_code(node: onnx.NodeProto) -> bool:
    inner = (inner for attribute in node.attribute for inner in attribute.g.node)
    return node.op_type == "EPContext" or any(map(_holds_code, inner))


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yields the tensors that a node reads, including those that its branches or loop body read."""
    yield from node.input
    for body in (attribute.g for attribute in node.attribute):
        yield from (output.name for output in body.output)
        yield from (name for inner in body.node for name in _reads(inner))
