"""LiteRT, with XNNPACK or with its reference kernels."""

from importlib import metadata
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from crosskern.ir.dtypes import Array
from crosskern.runners.peer import Peer


class LiteRt(Peer):
    module, extra = "ai_edge_litert.interpreter", "references"
    _resolver, _kernels = "AUTO", "XNNPACK"

    def _load(self, runtime: Any, path: Path) -> None:
        self.title = f"LiteRT {metadata.version('ai-edge-litert')}, {self._kernels}"
        resolver = runtime.OpResolverType[self._resolver]
        self._interpreter = runtime.Interpreter(str(path), num_threads=1, experimental_op_resolver_type=resolver)
        given, wanted = self._interpreter.get_input_details(), self._interpreter.get_output_details()
        if (len(given), len(wanted)) != (len(self.inputs), len(self.outputs)):
            raise ValueError("it cannot cut a graph")
        self._given, self._wanted = _positions(given, self.inputs), _positions(wanted, self.outputs)
        for position, tensor in zip(self._given, self.inputs, strict=True):
            self._interpreter.resize_tensor_input(position, tensor.shape)
        self._interpreter.allocate_tensors()

    def run(self, *arrays: ArrayLike) -> list[Array]:
        for position, array in zip(self._given, arrays, strict=True):
            self._interpreter.set_tensor(position, array)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(position) for position in self._wanted]

    def reset(self) -> None:
        self._interpreter.reset_all_variables()


class LiteRtReference(LiteRt):
    _resolver, _kernels = "BUILTIN_REF", "reference kernels"


def _positions(details: list[dict[str, Any]], tensors: Any) -> list[int]:
    """By name; where the file's names are not unique, in its own order."""
    by_name = {detail["name"]: detail["index"] for detail in details}
    if len(by_name) == len(details):
        return [by_name[tensor.name] for tensor in tensors]
    return [detail["index"] for detail in details]
