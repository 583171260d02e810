"""Qualcomm's HTP back end, through ONNX Runtime's QNN provider. No layer may fall back to the CPU."""

import platform
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar

import onnxruntime
import onnxruntime_qnn

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.runtimes.onnxruntime import OnnxRuntime

_PROVIDER = "QNNExecutionProvider"
_HOST_BUILD = {"htp_arch": "75", "soc_model": "57"}  # it has no chip to ask, so it is told of Snapdragon 8 Gen 3
# The provider passes over a key or a value that it does not know, so they are checked here.
_VALUES = {
    "htp_arch": "68|69|73|75|79|81",
    "soc_model": "[0-9]+",
    "vtcm_mb": "[0-9]+",
    "htp_graph_finalization_optimization_mode": "0|1|2|3",
    "enable_htp_fp16_precision": "0|1",
}


@cache
def _devices() -> list[Any]:
    onnxruntime.register_execution_provider_library(_PROVIDER, onnxruntime_qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == _PROVIDER]


class QnnHtp(OnnxRuntime):
    options: ClassVar[Mapping[str, str] | None] = dict.fromkeys(_VALUES, "")
    takes_open_axes = False
    is_emulated = platform.machine() == "x86_64"
    title = f"onnxruntime-qnn {onnxruntime_qnn.__version__}, HTP back end" + (", host build" if is_emulated else "")

    def _configure(self, settings: Any) -> None:
        chosen = {key: value for key, value in self.request.options.items() if value}
        if wrong := [key for key, value in chosen.items() if not re.fullmatch(_VALUES[key], value)]:
            raise InputError(f"its option {wrong[0]} cannot be {chosen[wrong[0]]!r}; it must match {_VALUES[wrong[0]]}")
        if self.is_emulated and not chosen.keys() & _HOST_BUILD.keys():
            chosen |= _HOST_BUILD
        self.title = ", ".join([self.title, *map("=".join, chosen.items())])
        if not _devices():
            raise EnvironmentFailure("onnxruntime-qnn finds no device on this machine")
        options = {
            "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
            "offload_graph_io_quantization": "0",  # or the first and last layers would be the CPU's
            **chosen,
        }
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        settings.add_provider_for_devices(_devices()[:1], options)
