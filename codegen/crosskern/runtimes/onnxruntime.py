"""ONNX Runtime on the CPU."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import onnxruntime

from crosskern.ir.dtypes import Array
from crosskern.runtimes.base import Runtime, RuntimeRequest, chosen_option, counted_option
from crosskern.runtimes.onnx_cut import cut_model
from crosskern.runtimes.onnx_fourier import widen_transforms
from crosskern.runtimes.onnx_products import make_products_unsigned
from crosskern.runtimes.onnx_qonnx import spell_out
from crosskern.runtimes.onnx_top_k import sort_top_values

_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}


class OnnxRuntime(Runtime):
    options: ClassVar[Mapping[str, str] | None] = {"optimization": "none", "threads": "1", "custom_ops": ""}
    title = f"ONNX Runtime {onnxruntime.__version__}"
    takes_open_axes = True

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
        self._session = onnxruntime.InferenceSession(self._content(), settings, providers, enable_fallback=False)

    def _content(self) -> bytes:
        """The model as ONNX Runtime is to run it. Only its bytes are kept, since the session makes two more copies."""
        model = cut_model(self.request)
        graphs: list[Any] = [model.graph, *model.functions]
        if sum(map(spell_out, graphs)):
            self.title += " with QONNX's quantisers spelt out in standard operators"
        if self.request.options.get("optimization") == "none":  # the other levels are as users run it, faults included
            make_products_unsigned(model)
            for graph in graphs:
                widen_transforms(graph)
                sort_top_values(graph)
        return bytes(model.SerializeToString())

    def _configure(self, settings: Any) -> list[str] | None:
        """Applies the options. Returns the providers, or None if it has added them to the settings."""
        settings.intra_op_num_threads = counted_option(self.request, "threads")
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # between runs
        level = chosen_option(self.request, "optimization", _LEVELS)
        settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
        settings.enable_mem_pattern = level != "DISABLE_ALL"  # it would set aside room for all the layers at once
        if library := self.request.options["custom_ops"]:
            settings.register_custom_ops_library(str(Path(library).absolute()))
        return ["CPUExecutionProvider"]

    def run(self, *arrays: Array) -> list[Array]:
        outputs: list[Array] = self._session.run(self.request.outputs, dict(zip(self._names, arrays, strict=True)))
        return outputs
