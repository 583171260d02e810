"""Builds ONNX graphs node by node, in floats or with every tensor quantised and dequantised."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from crosskern.fuzzing.draw import OUTLIER, Draw, RandomModel
from crosskern.ir.dtypes import FLOAT32, Array, DType, Shape

_OPSET, _IR_VERSION = 19, 9
_CONTRIB = "com.microsoft"


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    shape: Shape
    coding: tuple[Array, Array] | None = None  # its scale and zero point

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Builder:
    """Builds a float graph. Values stay near 1, apart from the inputs' outliers, so one tolerance suits every layer."""

    def __init__(self, draw: Draw, has_outliers: bool = False) -> None:
        self.draw, self.has_outliers, self.tensors = draw, has_outliers, list[Value]()
        self._nodes, self._inputs = list[onnx.NodeProto](), dict[str, Array]()
        self._constants, self._types = dict[str, onnx.TensorProto](), dict[str, onnx.TypeProto]()

    def _declared(self, name: str, array: Array) -> Value:
        self._types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        return Value(name, array.shape)

    def _feed(self, array: Array) -> Value:
        self._inputs[name := f"x{len(self._inputs)}"] = array
        return self._declared(name, array)

    def constant(self, values: ArrayLike) -> Value:
        array, name = np.asarray(values), f"c{len(self._constants)}"
        array = array.astype(FLOAT32) if array.dtype.kind == "f" else array
        self._constants[name] = numpy_helper.from_array(array, name)
        return self._declared(name, array)

    def _added(self, op: str, operands: Sequence[Any], count: int, attributes: dict[str, Any]) -> onnx.NodeProto:
        inputs = ["" if x is None else (x if isinstance(x, Value) else self.constant(x)).name for x in operands]
        name = f"{op.lower()}{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [f"{name}_{n}" for n in range(count)], name, **attributes))
        return self._nodes[-1]

    def contrib(
        self, op: str, shape: Shape, dtype: DType, *operands: Value | ArrayLike | None, **attributes: Any
    ) -> Value:
        """Adds one of ONNX Runtime's own operators. onnx cannot infer the shape and the type of its result."""
        node = self._added(op, operands, 1, attributes | {"domain": _CONTRIB})
        return self._declared(node.output[0], np.empty(shape, dtype))

    def nodes(self, op: str, *operands: Value | ArrayLike | None, count: int, **attributes: Any) -> list[Value]:
        """Adds a node and returns its `count` outputs. An operand that is not a `Value` becomes a constant."""
        node = self._added(op, operands, count, attributes)
        known = {x: self._constants[x] for x in node.input if x in self._constants}
        types = {x: self._types[x] for x in node.input if x} | {"": onnx.TypeProto()}
        self._types |= onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(op, _OPSET), node, types, known)
        return [Value(y, tuple(d.dim_value for d in self._types[y].tensor_type.shape.dim)) for y in node.output]

    def node(self, op: str, *operands: Value | ArrayLike | None, **attributes: Any) -> Value:
        return self.nodes(op, *operands, count=1, **attributes)[0]

    def normal(self, shape: Shape) -> Array:
        return np.asarray(self.draw.random.standard_normal(shape), FLOAT32)

    def data(self, shape: Shape) -> Array:
        d, values = self.draw, self.normal(shape)
        values[d.region(shape)] = 0
        for _ in range(d.between(1, 3) if self.has_outliers and not self._inputs else 0):
            values.flat[d.between(0, values.size - 1)] = d.pick(-1, 1) * OUTLIER * d.pick(1, 10, 1e5)
        return values

    def input(self, shape: Shape) -> Value:
        return self._feed(self.data(shape))

    def parameter(self, shape: Shape) -> Value:
        """Adds a random constant operand for an elementwise layer."""
        return self.constant(self.normal(shape))

    def weights(self, x: Value, shape: Shape, axis: int, depth: int) -> tuple[Value, Value]:
        """Adds weights and a bias. `axis` has the outputs, each of which sums `depth` products with `x`."""
        return self.constant(self.normal(shape) / math.sqrt(depth)), self.parameter((shape[axis],))

    def requantise(self, y: Value, like: Value | None = None) -> Value:
        """Quantises a layer's result in a QDQ graph, with the scale of `like` if given. Floats pass unchanged."""
        return y

    def finish(self, outputs: list[Value]) -> RandomModel:
        inputs, ends = (
            [helper.make_value_info(name, self._types[name]) for name in names]
            for names in (self._inputs, (y.name for y in outputs))
        )
        graph = helper.make_graph(self._nodes, "fuzz", inputs, ends, [*self._constants.values()])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        if any(node.domain == _CONTRIB for node in self._nodes):
            model.opset_import.add(domain=_CONTRIB, version=1)
        return RandomModel(model.SerializeToString(), [*self._inputs.values()])


class QdqBuilder(Builder):
    """Builds a QDQ graph. Scales are 2**n or 3 * 2**n, so floats hold every sum exactly and no code may differ."""

    def _coding(self) -> tuple[Array, Array]:
        d = self.draw
        zero_point = d.pick(0, 0, -128, d.between(-60, 60))
        scale = np.array(2.0 ** d.between(-6, -4), FLOAT32)
        return scale, np.array(zero_point, np.int8) if d.chance() else np.array(zero_point + 128, np.uint8)

    def input(self, shape: Shape) -> Value:
        coding = self._coding()
        return self.requantise(self._feed(np.rint(self.data(shape) / coding[0]) * coding[0]), Value("", (), coding))

    def parameter(self, shape: Shape) -> Value:
        coding = self._coding()
        codes = self.draw.random.integers(0, 256, shape, np.uint8).view(coding[1].dtype)
        return replace(self.node("DequantizeLinear", codes, *coding), coding=coding)

    def weights(self, x: Value, shape: Shape, axis: int, depth: int) -> tuple[Value, Value]:
        assert x.coding
        d, count = self.draw, shape[axis]
        each = d.pick((), (count,))
        scale = d.random.choice([0.5, 0.75, 1.0], each) * 2.0 ** -round(math.log2(48 * math.sqrt(depth)))
        codes = d.random.integers(d.pick(-127, -128), 128, shape, np.int8)
        if d.chance(0.25):  # less their zero point, these exceed int8
            codes, zero_point = codes.view(np.uint8), np.asarray(d.random.integers(100, 156, each, np.uint8))
        else:
            zero_point = np.zeros(each, np.int8)
        bias = d.random.integers(-9000, 9000, count, np.int32)
        return (
            self.node("DequantizeLinear", codes, scale, zero_point, axis=axis),
            self.node("DequantizeLinear", bias, scale * x.coding[0], axis=0),
        )

    def requantise(self, y: Value, like: Value | None = None) -> Value:
        coding = like.coding if like and like.coding else self._coding()
        return replace(self.node("DequantizeLinear", self.node("QuantizeLinear", y, *coding), *coding), coding=coding)
