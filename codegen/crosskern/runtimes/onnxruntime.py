"""ONNX Runtime on the CPU."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import onnx
import onnxruntime

from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.runtimes.base import Runtime, RuntimeRequest, chosen_option, counted_option
from crosskern.runtimes.onnx_products import make_products_unsigned

_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}


class OnnxRuntime(Runtime):
    options: ClassVar[Mapping[str, str] | None] = {"optimization": "none", "threads": "1"}
    title = f"ONNX Runtime {onnxruntime.__version__}"

    def __init__(self, request: RuntimeRequest) -> None:
        super().__init__(request)
        self._names = [x.name for x in request.inputs]
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = settings.inter_op_num_threads = 1
        settings.log_severity_level = 3
        # `onnx.load` leaves the data of sparse tensors in their files, which would be sought in the working folder.
        folder = str(request.model.parent.absolute())
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        providers = self._configure(settings)
        self._session = onnxruntime.InferenceSession(_cut(request), settings, providers, enable_fallback=False)

    def _configure(self, settings: Any) -> list[str] | None:
        """Applies the options. Returns the providers, or None if it has added them to the settings."""
        settings.intra_op_num_threads = counted_option(self.request, "threads")
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # between runs
        level = chosen_option(self.request, "optimization", _LEVELS)
        settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
        return ["CPUExecutionProvider"]

    def run(self, *arrays: Array) -> list[Array]:
        outputs: list[Array] = self._session.run(self.request.outputs, dict(zip(self._names, arrays, strict=True)))
        return outputs


def _cut(request: RuntimeRequest) -> bytes:
    """Cuts and pins the model as requested. Weights are dropped from its inputs, where they prevent optimisation."""
    model, given = onnx.load(request.model), {x.name for x in request.inputs}
    graph, needed, nodes = model.graph, set(request.outputs), []
    for node in reversed(graph.node):
        if any(name and name in needed and name not in given for name in node.output):
            needed.update(_reads(node))
            nodes.append(node)
    if any(map(_holds_code, [*nodes, *(node for function in model.functions for node in function.node)])):
        raise InputError(
            "it has an EPContext node, whose compiled code is never run; use the model that it was made from"
        )
    inputs = [
        onnx.helper.make_tensor_value_info(x.name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for x in request.inputs
    ]
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(request.outputs)]
    weights = [tensor for tensor in graph.initializer if tensor.name in needed and tensor.name not in given]
    sparse = graph.sparse_initializer
    graph.CopyFrom(onnx.helper.make_graph(nodes[::-1], "cut", inputs, outputs, weights, sparse_initializer=sparse))
    model.ir_version = max(model.ir_version, 4)  # the first in which weights need not be inputs
    if request.options.get("optimization") == "none":  # at the other levels it is what users run, faults included
        make_products_unsigned(model)
    return bytes(model.SerializeToString())


def _holds_code(node: onnx.NodeProto) -> bool:
    inner = (inner for attribute in node.attribute for inner in attribute.g.node)
    return node.op_type == "EPContext" or any(map(_holds_code, inner))


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yields the tensors that a node reads, including those that its branches or loop body read."""
    yield from node.input
    for body in (attribute.g for attribute in node.attribute):
        yield from (output.name for output in body.output)
        yield from (name for inner in body.node for name in _reads(inner))
