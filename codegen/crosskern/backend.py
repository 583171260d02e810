"""crosskern as an `onnx.backend`. A model is built at its first run, and again for other shapes or bound values."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from crosskern.arrays import check_count
from crosskern.errors import InputError
from crosskern.importers import Binder, Selection, read_model, select
from crosskern.importers.convert import refuse_unsupported
from crosskern.network import Network, build, one_generated_target
from crosskern.system.scratch import Scratch
from crosskern.targets import Target

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _selection(model: onnx.ModelProto) -> Selection:
    with Scratch() as folder:
        (path := folder / "model.onnx").write_bytes(model.SerializeToString())
        return select(read_model(path))


class _Prepared(base.BackendRep):
    def __init__(self, selection: Selection, target: Target) -> None:
        self._selection, self._binder, self._target = selection, Binder(selection), target
        self._outputs = base.namedtupledict("Outputs", selection.outputs)
        self._current: tuple[Hashable, Network] | None = None
        self._turn = threading.Lock()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a dictionary by name, or the one array."""
        names = self._selection.inputs
        if isinstance(inputs, Mapping):
            if set(inputs) != set(names):
                raise InputError(f"the model's inputs are {list(names)}, but got {list(inputs)}")
            inputs = [inputs[name] for name in names]
        arrays = [np.asarray(x) for x in (inputs if isinstance(inputs, list | tuple) else [inputs])]
        check_count("input", names, len(arrays))
        with self._turn:
            if not self._current or self._current[0] != self._binder.key(arrays):
                self.close()
                network = build(self._binder.convert(arrays), self._target).open()
                self._current = self._binder.key(arrays), network
            return self._outputs(*self._current[1].run(*arrays))

    def close(self) -> None:
        current, self._current = self._current, None
        if current:
            current[1].close()

    __del__ = close


class Backend(base.Backend):
    """`target` is a keyword of `prepare`, `run_model` and `run_node`, and names a generated target."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether it has only supported operators. An attribute or a shape may still be refused at the first run."""
        try:
            return cls.supports_device(device) and all(layer.converter for layer in _selection(model).layers)
        except InputError:
            return False

    @classmethod
    def prepare(
        cls, model: onnx.ModelProto, device: str = "CPU", *, target: str = "native", **kwargs: Any
    ) -> _Prepared:
        if not cls.supports_device(device):
            raise InputError(f"there is no device {device!r}; use CPU, and choose a processor with target=")
        chosen = one_generated_target(target)
        refuse_unsupported(selection := _selection(model))
        return _Prepared(selection, chosen)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`opset_version` is the latest unless it is given."""
        helper, names = onnx.helper, [name for name in node.input if name]
        given: Sequence[Any] = [inputs[name] for name in names] if isinstance(inputs, Mapping) else inputs
        check_count("input", names, len(given))
        arrays = dict(zip(names, map(np.asarray, given), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, declared, results), opset_imports=[opset])
        return cls.run_model(model, arrays, device, **kwargs)


is_compatible, prepare, run_model = Backend.is_compatible, Backend.prepare, Backend.run_model
run_node, supports_device = Backend.run_node, Backend.supports_device
