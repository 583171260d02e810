"""Runs a `.pt2` model eagerly in PyTorch, on one thread of the CPU or on another device."""

import importlib
import os
import re
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import numpy as np

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.importers.torch import FINAL, as_model
from crosskern.importers.torch.archive import load
from crosskern.importers.torch.program import parse
from crosskern.ir.dtypes import Array
from crosskern.runtimes.base import Runtime, RuntimeRequest
from crosskern.runtimes.registry import RuntimeTarget

if find_spec("torch_npu"):  # PyTorch would import it unasked, and fail with it where there is no CANN
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")

import torch

from crosskern.runtimes.torch_fallbacks import watching_copies
from crosskern.runtimes.torch_graph import ExportedGraph, stored_tensors

# By what importing torch_npu says: what is missing, and the mend.
_ASCEND_FAULTS = {
    "libascend_hal": ("the Ascend driver", "install it, or in a container mount it"),
    "libhccl|libascend|libacl|set_env.sh": ("CANN", "install it and source its set_env.sh"),
}


class PyTorch(Runtime):
    def __init__(self, request: RuntimeRequest) -> None:
        super().__init__(request)
        self._device = open_device(request.options["device"])
        self.title = f"PyTorch {torch.__version__} on {self._device}"
        torch.set_num_threads(1)
        use_full_precision(self._device)
        if not (archive := load(request.model)):
            raise InputError("it is not a PyTorch export")
        model = as_model(request.model, described := parse(archive))
        self._constraints, self._names = described.constraints, [x.name for x in request.inputs]
        self._fixed = stored_tensors(archive, self._device)
        self._graph = ExportedGraph(archive.program["graph_module"]["graph"], self._device)
        self._updates, self._has_state = described.updates, bool(model.states)
        self._results = [name or f"output.{n}" for n, name in enumerate(self._graph.outputs)]
        self._numbers = {self._results[n]: value for n, value in self._graph.constant_outputs().items()}
        # What is left are tokens, which only put effects in order.
        self._fixed |= {x: None for x in self._graph.inputs if x and x not in self._fixed and x not in described.inputs}
        self._is_whole = self._names == described.inputs and {*request.outputs} <= {*model.outputs}
        names = {*self._results, *self._graph.names}
        if inner := [name for name in (*self._names, *request.outputs) if name.removesuffix(FINAL) not in names]:
            raise InputError(f"PyTorch does not give {inner[0]!r}, which is no tensor of the outermost graph")

    def run(self, *arrays: Array) -> list[Array]:
        shapes = {name: array.shape for name, array in zip(self._names, arrays, strict=True)}
        if (dynamic := self._constraints.dynamic) and shapes.keys() >= set(dynamic):
            try:
                self._constraints.check({name: shapes[name] for name in dynamic})
            except InputError as error:  # as PyTorch's own guards would fail
                raise ValueError(error) from None
        given = {name: to_tensor(array).to(self._device) for name, array in zip(self._names, arrays, strict=True)}
        with torch.no_grad(), nullcontext() if self._device.type == "cpu" else watching_copies:
            values = self._whole(self._fixed | given) if self._is_whole else self._stepped(self._fixed | given)
            outputs = [to_array(values[name]) for name in self.request.outputs]
            self._fixed |= {name: values[update].clone() for name, update in self._updates.items() if update in values}
        return outputs

    def _whole(self, given: Mapping[str, Any]) -> dict[str, Any]:
        results = zip(self._results, self._graph(*(name and given[name] for name in self._graph.inputs)), strict=True)
        return {name + ending: value for name, value in results for ending in ("", FINAL)}

    def _stepped(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Runs each node whose operands are known. It copies the wanted tensors, as later nodes may overwrite them."""
        found, wanted = dict(self._numbers), {*self.request.outputs, *self._updates.values()}
        finals = {}
        for name, value in self._graph.walk(given):
            finals[name + FINAL] = value
            if name in wanted:
                found[name] = value.clone() if isinstance(value, torch.Tensor) else value
            if wanted <= found.keys() and not self._has_state:
                break
        return found | finals


def _import_torch_npu() -> None:
    if "torch_npu" not in sys.modules and (lack := RuntimeTarget("torch:npu").missing_package):
        raise EnvironmentFailure(lack)
    try:
        importlib.import_module("torch_npu")
    except Exception as error:
        for signs, (part, mend) in _ASCEND_FAULTS.items():
            if re.search(signs, f"{error} {error.__context__}"):
                raise EnvironmentFailure(f"torch_npu is installed, but {part} is missing ({error}); {mend}") from None
        raise EnvironmentFailure(f"torch_npu cannot be imported ({error}); install one that fits PyTorch") from None


def open_device(name: str) -> Any:
    kind = name.partition(":")[0]
    if kind == "npu":
        _import_torch_npu()
    try:
        device = torch.device(name)
        backend = torch.get_device_module(device)
    except RuntimeError:
        raise EnvironmentFailure(f"PyTorch {torch.__version__} has no back end for a device {kind!r}") from None
    count = backend.device_count() if backend.is_available() else 0
    if (device.index or 0) >= count:
        mend = "; torch_npu and CANN are installed, so check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES"
        found = f"PyTorch {torch.__version__} finds {count} of type {kind}"
        raise EnvironmentFailure(f"there is no device {name}: {found}{mend if kind == 'npu' else ''}")
    return device


def use_full_precision(device: Any) -> None:
    """Turns TF32 and HF32 off for the whole process. With them, convolutions keep about 11 bits of a float32."""
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    elif device.type == "npu":
        for unit in ("conv", "matmul"):
            if hasattr(torch.npu, unit):  # another back end of that name may lack it
                getattr(torch.npu, unit).allow_hf32 = False


def to_tensor(array: Array) -> Any:
    """Copies an array to a tensor, which a program may overwrite. Types that NumPy lacks are passed as bits."""
    if array.dtype.kind == "c":
        return torch.from_numpy(np.array(array, order="C"))
    bits = np.array(array, order="C").view(f"int{8 * array.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def to_array(value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.array(value)
    host = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if host.is_complex():
        return np.array(host.numpy())
    bits = host.view(getattr(torch, f"int{8 * host.element_size()}"))
    return np.array(bits.numpy()).view(str(value.dtype).removeprefix("torch."))
