"""ONNX Runtime, with all its optimisations."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from crosskern.arrays import TensorInfo
from crosskern.ir.dtypes import Array
from crosskern.runners.peer import Peer


class OnnxRuntime(Peer):
    module, extra = "onnxruntime", "references"

    def _load(self, runtime: Any, path: Path) -> None:
        self.title = f"ONNX Runtime {runtime.__version__}"
        self._input_names, self._output_names = [x.name for x in self.inputs], [y.name for y in self.outputs]
        options = runtime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        self._session = runtime.InferenceSession(self._model(path), options, ["CPUExecutionProvider"])

    def _model(self, path: Path) -> bytes:
        """Cut and pinned as ours is. Weights leave the list of inputs, where they would keep it from optimising."""
        import onnx

        def declare(name: str, info: TensorInfo, shape: Sequence[int] | None) -> onnx.ValueInfoProto:
            return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(info.dtype), shape)

        model = onnx.load(path)
        graph, needed, nodes = model.graph, set(self._output_names), []
        for node in reversed(graph.node):
            if needed.difference(self._input_names).intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        inputs = [declare(x.name, x, x.shape) for x in self.inputs]
        outputs = [declare(y.name, y, None) for y in self.outputs]
        graph.CopyFrom(onnx.helper.make_graph(nodes[::-1], graph.name, inputs, outputs, graph.initializer))
        model.ir_version = max(model.ir_version, 4)  # the first in which weights need not be inputs
        return bytes(model.SerializeToString())

    def run(self, *arrays: ArrayLike) -> list[Array]:
        outputs: list[Array] = self._session.run(self._output_names, dict(zip(self._input_names, arrays, strict=True)))
        return outputs
