"""Builds ONNX graphs of sequences, `[batch, steps, channels]`, whose steps and perhaps batch are open dimensions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count as numbers
from typing import Any

import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper

from crosskern.fuzzing.draw import Draw, RandomModel
from crosskern.fuzzing.onnx_builder import Builder, QdqBuilder, Value
from crosskern.ir.dtypes import Array
from crosskern.options.sizing import Sizing

FLOAT, BOOL, INT64 = TensorProto.FLOAT, TensorProto.BOOL, TensorProto.INT64


class SequenceBuilder(Builder):
    """It infers no shapes. A sequence's shape has, in place of its steps, a label that equally long ones share."""

    def __init__(self, draw: Draw) -> None:
        super().__init__(draw)
        most = draw.pick(2, 3, 7, 16, 17, 33, 40, 70, 130)
        self.steps, self.batch = draw.pick(1, most, *[draw.between(1, most)] * 3), draw.pick(1, 1, 1, 2, 3)
        self._dims = {"steps": (draw.pick(1, 1, draw.between(1, self.steps)), most)} if draw.chance(0.85) else {}
        self._dims |= {"batch": (1, self.batch + draw.between(0, 2))} if draw.chance(0.25) else {}
        self._numbers, self.depth = numbers(1), 0  # of bodies

    def label(self) -> int:
        """A new one. That of the inputs is 0."""
        return next(self._numbers)

    def sequence(self, channels: int) -> Value:
        return replace(self.input((self.batch, self.steps, channels)), shape=(self.batch, 0, channels))

    def _feed(self, array: Array) -> Value:
        x = super()._feed(array)
        for axis, name in zip(self._types[x.name].tensor_type.shape.dim, ("batch", "steps"), strict=False):
            if name in self._dims:
                axis.dim_param = name
        return x

    def nodes(self, op: str, *operands: Value | ArrayLike | None, count: int, **attributes: Any) -> list[Value]:
        """The results take the shape of the first operand."""
        inputs = [x if x is None or isinstance(x, Value) else self.constant(x) for x in operands]
        name = f"{op.lower()}{self.label()}"
        outputs = [f"{name}_{n}" for n in range(count)]
        self._nodes.append(helper.make_node(op, [x.name if x else "" for x in inputs], outputs, name, **attributes))
        self._types |= dict.fromkeys(outputs, helper.make_tensor_type_proto(FLOAT, None))
        return [Value(y, inputs[0].shape if inputs[0] else ()) for y in outputs]

    def body(self, inputs: Mapping[Value, int], make: Callable[..., Mapping[Value, int]]) -> onnx.GraphProto:
        """A subgraph. Its inputs are like these, and `make` gives its outputs. Each goes with its ONNX type."""
        outer, self._nodes, self.depth = (self._nodes, self.tensors), [], self.depth + 1
        own = [replace(x, name=f"inner{self.label()}") for x in inputs]
        self.tensors = [*self.tensors]
        outputs = {self.node("Identity", y): kind for y, kind in make(*own).items()}
        graph = helper.make_graph(
            self._nodes, "body", _infos(own, [*inputs.values()]), _infos([*outputs], [*outputs.values()])
        )
        (self._nodes, self.tensors), self.depth = outer, self.depth - 1
        return graph

    def finish(self, outputs: list[Value]) -> RandomModel:
        return replace(super().finish(outputs), sizing=Sizing(self._dims))


class QdqSequenceBuilder(SequenceBuilder, QdqBuilder):
    pass


def _infos(values: Sequence[Value], types: Sequence[int]) -> list[onnx.ValueInfoProto]:
    """ONNX Runtime wants their ranks."""
    pairs = zip(values, types, strict=True)
    return [helper.make_tensor_value_info(x.name, kind, [None] * x.rank if kind == FLOAT else ()) for x, kind in pairs]
