"""LiteRT, with its reference kernels, its optimised ones or XNNPACK."""

from collections.abc import Mapping
from importlib import metadata
from typing import ClassVar

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from crosskern.errors import InputError
from crosskern.importers import read_model
from crosskern.importers.tflite.schema import POST_PROCESS, TRANSPOSE_BIAS, parse
from crosskern.ir.dtypes import Array
from crosskern.runtimes.base import Runtime, RuntimeRequest, chosen_option, counted_option

_KERNELS = {
    "reference": ("BUILTIN_REF", "reference kernels"),
    "builtin": ("BUILTIN_WITHOUT_DEFAULT_DELEGATES", "built-in kernels"),
    "xnnpack": ("AUTO", "XNNPACK"),
}


class LiteRt(Runtime):
    options: ClassVar[Mapping[str, str] | None] = {"kernels": "reference", "threads": "1"}

    def __init__(self, request: RuntimeRequest) -> None:
        super().__init__(request)
        resolver, kernels = chosen_option(request, "kernels", _KERNELS)
        self.title = f"LiteRT {metadata.version('ai-edge-litert')}, {kernels}"
        model = read_model(request.model)
        is_inner = not set(request.outputs) <= set(model.outputs)
        if {x.name for x in request.inputs} != set(model.inputs):
            raise InputError("it needs the model's own inputs, all of them; leave `inputs` out")
        # LiteRT hands these to any TensorFlow that it finds in the process, which has operators that write files.
        operators = (op.name for graph in parse(request.model.read_bytes()) for op in graph.operators)
        if flex := [name for name in operators if name.startswith("CUSTOM Flex")]:
            raise InputError(f"{flex[0]} is an operator of TensorFlow, and is never run; convert the model without it")
        if resolver != "AUTO" and any(layer.op == TRANSPOSE_BIAS for layer in model.layers):
            raise InputError(f"only XNNPACK has {TRANSPOSE_BIAS}; add --runner-option litert:kernels=xnnpack")
        if is_inner and resolver == "AUTO":
            raise InputError("XNNPACK keeps no inner tensors; use the model's own outputs, or kernels=reference")
        # It leaves some slots of these unwritten, so they get memory of their own, which starts each run as zeros.
        detections = [y for layer in model.layers if layer.op == POST_PROCESS for y in layer.outputs]
        self._cleared = [model.positions[y] for y in detections if resolver != "AUTO"]
        self._interpreter = Interpreter(
            str(request.model),
            num_threads=counted_option(request, "threads"),
            experimental_op_resolver_type=OpResolverType[resolver],
            experimental_preserve_all_tensors=is_inner or bool(self._cleared),
        )
        self._given = [model.positions[x.name] for x in request.inputs]
        self._wanted = [model.positions[name] for name in request.outputs]
        for position, tensor in zip(self._given, request.inputs, strict=True):
            self._interpreter.resize_tensor_input(position, tensor.shape)
        self._interpreter.allocate_tensors()

    def run(self, *arrays: Array) -> list[Array]:
        for position, array in zip(self._given, arrays, strict=True):
            self._interpreter.set_tensor(position, array)
        for position in self._cleared:
            self._interpreter.tensor(position)().fill(0)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(position) for position in self._wanted]
