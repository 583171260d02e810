"""Adds `-t onnx-reference`: the evaluator that comes with the onnx package."""

from typing import Any, ClassVar

import onnx
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

import crosskern


class Reference(crosskern.Runtime):
    formats = (".onnx",)
    options: ClassVar[dict[str, str]] = {"verbose": "0"}
    title = f"onnx.reference {onnx.__version__}"

    def __init__(self, request: crosskern.RuntimeRequest) -> None:
        super().__init__(request)
        self.evaluator = ReferenceEvaluator(str(request.model), verbose=int(request.options["verbose"]))

    def run(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        feeds = {tensor.name: array for tensor, array in zip(self.request.inputs, arrays, strict=True)}
        return self.evaluator.run(list(self.request.outputs), feeds)
