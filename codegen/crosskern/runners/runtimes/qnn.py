"""Qualcomm's HTP back end, through ONNX Runtime's QNN provider. No layer may fall back to the CPU."""

import platform
from functools import cache
from typing import Any

import onnxruntime
import onnxruntime_qnn

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.runners.runtimes.onnxruntime import OnnxRuntime

_PROVIDER = "QNNExecutionProvider"
_HOST_BUILD = {"htp_arch": "75", "soc_model": "57"}  # it has no chip to ask, so it is told of Snapdragon 8 Gen 3
_BACK_END = ("backend_path", "backend_type")


@cache
def _devices() -> list[Any]:
    onnxruntime.register_execution_provider_library(_PROVIDER, onnxruntime_qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == _PROVIDER]


class QnnHtp(OnnxRuntime):
    options = None  # the provider's own
    is_emulated = platform.machine() == "x86_64"
    title = f"onnxruntime-qnn {onnxruntime_qnn.__version__}, HTP back end" + ", host build" * is_emulated

    def _configure(self, settings: Any) -> None:
        if any(key in self.request.options for key in _BACK_END):
            raise InputError("its back end is always HTP; leave backend_path and backend_type out")
        if not _devices():
            raise EnvironmentFailure("onnxruntime-qnn finds no device on this machine")
        options = {
            "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
            "offload_graph_io_quantization": "0",  # or the first and last layers would be the CPU's
            **(_HOST_BUILD if self.is_emulated else {}),
            **self.request.options,
        }
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        settings.add_provider_for_devices(_devices()[:1], options)
