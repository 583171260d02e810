"""PyTorch, eagerly, on one thread of the CPU or on another device. `torch.export.load` trusts the file."""

import importlib
import os
import re
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.importers.torch import FINAL, as_model, read_program
from crosskern.ir.dtypes import Array
from crosskern.runners.runtimes.base import Runtime, RuntimeRequest
from crosskern.runners.runtimes.registry import RuntimeTarget

if find_spec("torch_npu"):  # PyTorch would import it unasked, and fail with it where there is no CANN
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")

import torch
from torch.export.passes import move_to_device_pass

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
        described = read_program(request.model)
        if not described:
            raise InputError("it is not a PyTorch export")
        model = as_model(request.model, described)
        self._constraints, self._names = described.constraints, [x.name for x in request.inputs]
        with request.model.open("rb") as file:
            program = move_to_device_pass(torch.export.load(file), self._device)
        self._module, signature = program.graph_module, program.graph_signature
        stored = {**program.state_dict, **program.constants}
        self._placeholders = [spec.arg.name for spec in signature.input_specs]
        self._fixed = {
            spec.arg.name: stored[spec.target] if spec.target else getattr(spec.arg, "value", None)
            for spec in signature.input_specs
            if spec.arg.name not in described.inputs
        }
        self._updates, self._has_state = described.updates, bool(model.states)
        self._results = [spec.arg.name or f"output.{n}" for n, spec in enumerate(signature.output_specs)]
        self._numbers = {
            name: spec.arg.value
            for name, spec in zip(self._results, signature.output_specs, strict=True)
            if not spec.arg.name
        }
        self._is_whole = self._names == described.inputs and {*request.outputs} <= {*model.outputs}
        names = {*self._results, *(node.name for node in self._module.graph.nodes)}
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
        with torch.no_grad():
            values = self._whole(self._fixed | given) if self._is_whole else self._stepped(self._fixed | given)
            outputs = [to_array(values[name]) for name in self.request.outputs]
            self._fixed |= {name: values[update].clone() for name, update in self._updates.items() if update in values}
        return outputs

    def _whole(self, given: Mapping[str, Any]) -> dict[str, Any]:
        results = zip(self._results, self._module(*(given[name] for name in self._placeholders)), strict=True)
        return {name + ending: value for name, value in results for ending in ("", FINAL)}

    def _stepped(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Runs the nodes whose operands can be had. A later one may overwrite a tensor, so those wanted are copied."""
        steps, wanted = torch.fx.Interpreter(self._module), {*self.request.outputs, *self._updates.values()}
        found = dict(self._numbers)
        for node in self._module.graph.nodes:
            if node.name in given:
                steps.env[node] = given[node.name]
            elif node.op not in ("placeholder", "output") and all(x in steps.env for x in node.all_input_nodes):
                steps.env[node] = steps.run_node(node)
            if node.name in wanted and node in steps.env:
                value = steps.env[node]
                found[node.name] = value.clone() if isinstance(value, torch.Tensor) else value
            if wanted <= found.keys() and not self._has_state:
                break
        return found | {node.name + FINAL: value for node, value in steps.env.items()}


def _import_torch_npu() -> None:
    if "torch_npu" not in sys.modules and (lack := RuntimeTarget("torch:npu").lack):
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
        found = f"PyTorch {torch.__version__} finds {count} of type {kind}{mend * (kind == 'npu')}"
        raise EnvironmentFailure(f"there is no device {name}: {found}")
    return device


def use_full_precision(device: Any) -> None:
    """For the whole process. By default, convolutions keep about 11 bits of each float32 on a GPU and on Ascend."""
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    elif device.type == "npu":
        for unit in ("conv", "matmul"):
            if hasattr(torch.npu, unit):  # another back end of that name may lack it
                getattr(torch.npu, unit).allow_hf32 = False


def to_tensor(array: Array) -> Any:
    """A copy, since a program may overwrite its input. PyTorch takes the types that NumPy lacks only as bits."""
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
