"""Lists the runtimes that -t can name, without importing any."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.options.running import RunnerOptions
from crosskern.runtimes.acl.installation import find_cann
from crosskern.runtimes.base import Runtime
from crosskern.targets import NAMED

GROUP = "crosskern.runners"


@dataclass(frozen=True)
class _BuiltIn:
    place: str  # of the class, in this package
    package: str
    extra: str
    formats: tuple[str, ...]


_BUILT_IN = {
    "onnxruntime": _BuiltIn("onnxruntime:OnnxRuntime", "onnxruntime", "references", (".onnx",)),
    "litert": _BuiltIn("litert:LiteRt", "ai_edge_litert", "references", (".tflite",)),
    "openvino": _BuiltIn("openvino:OpenVino", "openvino", "openvino", (".onnx", ".tflite")),
    "tensorflow": _BuiltIn("tensorflow:TensorFlow", "tensorflow", "tensorflow", (".pb", ".h5", ".keras")),
    "qnn-htp": _BuiltIn("qnn:QnnHtp", "onnxruntime_qnn", "qnn", (".onnx",)),
    "tosa-ref": _BuiltIn("tosa:TosaReference", "tosa_tools", "tosa", (".tosa",)),
    **dict.fromkeys(("torch:cpu", "torch:cuda", "torch:npu"), _BuiltIn("torch:PyTorch", "torch", "torch", (".pt2",))),
}
_TORCH = re.compile(r"torch:([a-z][a-z_]*(:\d+)?)")
_ACLNN = re.compile(r"aclnn(:\d+)?")  # it runs only tables of operators, so it has no class, and is not listed


def _registered_name(name: str) -> str:
    """The name under which a runtime is registered. One entry serves every PyTorch device."""
    return "torch:cpu" if _TORCH.fullmatch(name) else name


class _Runtimes(dict[str, EntryPoint]):
    """Lists only the usual PyTorch devices, but contains the name of any."""

    def __contains__(self, name: object) -> bool:
        return bool(_ACLNN.fullmatch(str(name))) or super().__contains__(_registered_name(str(name)))


@cache
def runtimes() -> dict[str, EntryPoint]:
    """The built-in and plug-in runtimes by name. A plug-in cannot take a built-in name."""
    own = {name: EntryPoint(name, f"{__package__}.{entry.place}", GROUP) for name, entry in _BUILT_IN.items()}
    taken = {*own, *NAMED, "all", "native", "aclnn"}
    return _Runtimes(own | {p.name: p for p in entry_points(group=GROUP) if _registered_name(p.name) not in taken})


@dataclass(frozen=True)
class RuntimeTarget:
    name: str
    options: tuple[tuple[str, str], ...] = ()

    @property
    def is_aclnn(self) -> bool:
        return bool(_ACLNN.fullmatch(self.name))

    @property
    def implied(self) -> dict[str, str]:
        """The options that its name gives."""
        if self.is_aclnn:
            return {"device": self.name.replace("aclnn", "npu")}
        return {"device": match[1]} if (match := _TORCH.fullmatch(self.name)) else {}

    @property
    def missing_package(self) -> str:
        """Says what is missing and how to install it. It is empty if nothing is."""
        if self.name not in runtimes():
            return f"no installed package provides {self.name}"
        if self.is_aclnn:
            try:
                find_cann()
            except EnvironmentFailure as error:
                return str(error)
        if self.name.split(":")[:2] == ["torch", "npu"] and not find_spec("torch_npu"):
            return f"{self.name} needs the package torch_npu; install CANN, then run: pip install 'crosskern[ascend]'"
        if (own := _BUILT_IN.get(_registered_name(self.name))) and not find_spec(own.package):
            return f"{self.name} needs the package {own.package}; run: pip install 'crosskern[{own.extra}]'"
        return ""

    def check_format(self, model: Path, formats: Sequence[str] = ()) -> None:
        """Refuses a model in another format. `formats` are a plug-in's; built-in ones are known without an import."""
        self._check_takes_models()
        formats = own.formats if (own := _BUILT_IN.get(_registered_name(self.name))) else formats
        if formats and model.suffix.lower() not in formats:
            raise InputError(f"{self.name} takes {' and '.join(formats)} models, not {model}; choose another target")

    def _check_takes_models(self) -> None:
        if self.is_aclnn:
            raise InputError(f"{self.name} runs tables of operators, and not models; use it with crosskern ops")

    def load(self) -> type[Runtime]:
        self._check_takes_models()
        if self.missing_package:
            raise EnvironmentFailure(self.missing_package)
        point = runtimes()[_registered_name(self.name)]
        try:
            found = point.load()
        except Exception as error:
            raise EnvironmentFailure(f"cannot import {point.value} for {self.name} ({error}); reinstall it") from error
        if not (isinstance(found, type) and issubclass(found, Runtime)):
            raise EnvironmentFailure(f"{point.value}, which provides {self.name}, is no subclass of crosskern.Runtime")
        return found


_REFERENCES = {
    **dict.fromkeys((".pb", ".h5", ".keras"), "tensorflow"),
    ".onnx": "onnxruntime",
    ".tflite": "litert",
    ".pt2": "torch:cpu",
    ".tosa": "tosa-ref",
}
# The runtimes and settings that may be the fastest, where the reference is not the only one. The first is the reference
# runtime with its fast kernels.
_PEERS: dict[str, list[tuple[str, dict[str, str]]]] = {
    ".onnx": [("onnxruntime", {"optimization": "all"}), ("openvino", {})],
    ".tflite": [("litert", {"kernels": "xnnpack"}), ("litert", {"kernels": "builtin"}), ("openvino", {})],
}


def reference_for(model: Path) -> RuntimeTarget:
    """The runtime that gives a model's expected values."""
    return RuntimeTarget(_REFERENCES[model.suffix.lower()])


def peers_for(model: Path, threads: int) -> list[RuntimeTarget]:
    """Each runtime that may be the fastest for a model, once for each such setting. Some may not be installed."""
    listed = _PEERS.get(model.suffix.lower(), [])
    peers = [RuntimeTarget(name, (*options.items(), ("threads", str(threads)))) for name, options in listed]
    return peers or [reference_for(model)]


def choose_runtimes(names: Iterable[str], options: RunnerOptions) -> dict[str, RuntimeTarget]:
    """Picks the runtimes among the target names, each with its options."""
    chosen = [name for name in names if name in runtimes()]
    if idle := [name for name in options if name not in chosen]:
        raise InputError(f"there is a runner option for {idle[0]}, which is no runtime of this run; name it with -t")
    return {name: RuntimeTarget(name, tuple((k, str(v)) for k, v in options.get(name, {}).items())) for name in chosen}
