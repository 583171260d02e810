"""OpenVINO on the CPU, computing in float32."""

import importlib
import re
import sys
from collections.abc import Mapping
from importlib import metadata
from types import ModuleType
from typing import Any, ClassVar

from crosskern.errors import InputError
from crosskern.importers import read_model
from crosskern.ir.dtypes import Array
from crosskern.runtimes.base import Runtime, RuntimeRequest, counted_option
from crosskern.runtimes.onnx_cut import cut_model

_CONVERTER = "openvino.tools.ovc"
_SOURCE_LINE = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:")  # its messages begin with several


def _import_without_converter() -> ModuleType:
    """Imports OpenVINO, but not its model converter, whose import sends usage statistics and writes to ~/intel."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]  # its import then fails, which OpenVINO allows
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]


openvino = _import_without_converter()


class OpenVino(Runtime):
    options: ClassVar[Mapping[str, str] | None] = {"threads": "1"}
    title = f"OpenVINO {metadata.version('openvino')}"

    def __init__(self, request: RuntimeRequest) -> None:
        super().__init__(request)
        settings = {
            "INFERENCE_NUM_THREADS": counted_option(request, "threads"),
            "INFERENCE_PRECISION_HINT": "f32",  # the default is 16 bits on a processor that has them
            "PERFORMANCE_HINT": "LATENCY",
        }
        core, read = openvino.Core(), _read_onnx if request.model.suffix.lower() == ".onnx" else _read_tflite
        try:
            compiled = core.compile_model(read(core, request), "CPU", settings)
        except RuntimeError as error:
            raise InputError(_SOURCE_LINE.sub("", str(error)).strip()) from None
        self._inference = compiled.create_infer_request()
        # Writing into its own buffers saves about 60 microseconds of Python in `infer(inputs)`.
        self._buffers = [self._inference.get_tensor(x.name).data for x in request.inputs]
        self._wanted = [compiled.outputs.index(compiled.output(name)) for name in request.outputs]

    def run(self, *arrays: Array) -> list[Array]:
        for buffer, array in zip(self._buffers, arrays, strict=True):
            buffer[...] = array
        outputs = self._inference.infer().to_tuple()
        return [outputs[position] for position in self._wanted]


def _read_onnx(core: Any, request: RuntimeRequest) -> Any:
    return core.read_model(cut_model(request).SerializeToString())


def _read_tflite(core: Any, request: RuntimeRequest) -> Any:
    whole = read_model(request.model)
    if {x.name for x in request.inputs} != set(whole.inputs) or not set(request.outputs) <= set(whole.outputs):
        raise InputError("it cannot cut a TFLite model; use the model's own inputs, all of them, and its own outputs")
    model = core.read_model(request.model)
    model.reshape({x.name: list(x.shape) for x in request.inputs})
    return model
