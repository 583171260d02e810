"""Generates random GraphDefs with 1-bit weights and activations of a few bits, using Blueoil's quantisers.

Every step is a power of two, so sums are exact, and offsets keep each value away from the middle of two codes.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from crosskern.fuzzing.draw import MAX_SIZE, Draw, RandomModel
from crosskern.fuzzing.writers.graphdef import TYPES, add_placeholder, fill_node
from crosskern.importers.tensorflow.schema import GraphDef
from crosskern.ir.dtypes import FLOAT32, INT32, Shape

_ACTIVATIONS = "LinearMidTreadHalfQuantizer"
_WEIGHTS = {"BinaryMeanScalingQuantizer": [0, 1, 2, 3], "BinaryChannelWiseMeanScalingQuantizer": [0, 1, 2]}
_RESULTS = {"Mul": "z", "RealDiv": "z", "Sub": "z", "Pow": "z", "Minimum": "z", "Maximum": "z", "Mean": "output"}
_STEP = 0.5  # between two codes


@dataclass(frozen=True, eq=False)
class _Value:
    name: str
    shape: Shape


class _Nodes:
    """Adds nodes to a graph or to a function, which name their tensors differently."""

    def __init__(self, stored: Any, is_function: bool = False) -> None:
        self._stored, self._is_function = stored, is_function

    def add(self, op: str, *operands: str | ArrayLike, **attributes: Any) -> str:
        inputs = [x if isinstance(x, str) else self._constant(np.asarray(x)) for x in operands]
        is_typed = op not in ("Const", _ACTIVATIONS, *_WEIGHTS)
        name = f"{op.lower()}{len(self._stored)}"
        fill_node(self._stored.add(), name, op, inputs, **{"T": FLOAT32} if is_typed else {}, **attributes)
        return f"{name}:{'output' if op == 'Const' else _RESULTS.get(op, 'y')}:0" if self._is_function else name

    def _constant(self, array: Any) -> str:
        array = array.astype(FLOAT32 if array.dtype.kind == "f" else INT32)
        return self.add("Const", dtype=array.dtype, value=array)


def _define_quantisers(library: Any) -> None:
    def define(name: str, *arguments: str) -> tuple[_Nodes, Any]:
        function = library.function.add()
        function.signature.name = name
        for argument in arguments:
            function.signature.input_arg.add(name=argument, type=TYPES["float32"])
        function.signature.output_arg.add(name="out", type=TYPES["float32"])
        return _Nodes(function.node_def, is_function=True), function.ret.add(key="out")

    for name, axes in _WEIGHTS.items():
        f, result = define(name, "w")
        result.value = f.add("Mul", f.add("Sign", "w"), f.add("Mean", f.add("Abs", "w"), axes, Tidx=INT32))
    f, result = define(_ACTIVATIONS, "x", "bit", "top")
    steps = f.add("Sub", f.add("Pow", 2.0, "bit"), 1.0)
    share = f.add("RealDiv", f.add("Minimum", f.add("Maximum", "x", 0.0), "top"), "top")
    result.value = f.add("Mul", f.add("RealDiv", f.add("Round", f.add("Mul", share, steps)), steps), "top")


class _Builder:
    def __init__(self, draw: Draw) -> None:
        self.draw, self.graph, self.tensors = draw, GraphDef(), list[_Value]()
        self.graph.versions.producer = 27
        _define_quantisers(self.graph.library)
        self.add, self.bits = _Nodes(self.graph.node).add, draw.pick(2, 2, 2, 2, 1, 3, 4)
        self.sums = list[_Value]()  # those that are outputs as they are

    def quantised(self, x: str, shape: Shape) -> _Value:
        return _Value(self.add(_ACTIVATIONS, x, float(self.bits), _STEP * (2**self.bits - 1)), shape)

    def conv(self, x: _Value) -> _Value | None:
        d, channels = self.draw, x.shape[3]
        if channels > 1024:
            return None
        is_same = not (window := d.window(2)).fits(x.shape[1:3]) or d.chance(0.7)
        pixels, depth = (x.shape[0], *window.over(x.shape[1:3], is_same)), channels * math.prod(window.size)
        count, size = d.outputs(math.prod(pixels), depth), 2.0 ** -round(math.log2(depth) / 2)
        w = d.random.choice([-size, size], (*window.size, channels, count)) * d.random.choice([1, 0.5], count)
        quantiser = d.pick(*_WEIGHTS)
        w = w if len(_WEIGHTS[quantiser]) == 3 else np.sign(w) * size
        attributes = {"strides": [1, *window.strides, 1], "dilations": [1, *window.dilations, 1]}
        y = self.add("Conv2D", x.name, self.add(quantiser, w), padding="SAME" if is_same else "VALID", **attributes)
        if d.chance(0.25):
            self.sums.append(_Value(y, ()))
        # The scaled sums are multiples of twice this, and so are the middles between codes.
        unit = size * _STEP / 16
        scale = d.random.choice([-1.5, -1, -0.5, 0.5, 1, 1, 1.5, 0], count)
        offset = (2 * np.rint(d.random.uniform(0, _STEP * 2**self.bits, count) / unit / 2) + 1) * unit
        y = self.add(d.pick("AddV2", "BiasAdd"), self.add("Mul", y, scale), offset)
        return self.quantised(self.add("Relu", y) if d.chance(0.3) else y, (*pixels, count))

    def pool(self, x: _Value) -> _Value:
        window = self.draw.window(2)
        attributes = {"ksize": [1, *window.size, 1], "strides": [1, *window.strides, 1], "padding": "SAME"}
        shape = x.shape[0], *window.over(x.shape[1:3], is_same=True), x.shape[3]
        return _Value(self.add("MaxPool", x.name, **attributes), shape)

    def concat(self, x: _Value) -> _Value | None:
        other = self.draw.pick(*(y for y in self.tensors if y.shape[:3] == x.shape[:3]))
        if math.prod(shape := (*x.shape[:3], x.shape[3] + other.shape[3])) > MAX_SIZE:
            return None
        return _Value(self.add("ConcatV2", x.name, other.name, 3, N=2, Tidx=INT32), shape)

    def move(self, x: _Value) -> _Value | None:
        d, op, (batch, height, width, channels) = self.draw, self.draw.pick("Blocks", "Blocks", "Pad", "Slice"), x.shape
        if op == "Pad":
            pads = [[0, 0], *([d.between(0, 2), d.between(0, 2)] for _ in range(2)), [0, 0]]
            shape = tuple(n + sum(ends) for n, ends in zip(x.shape, pads, strict=True))
            return _Value(self.add(op, x.name, pads, Tpaddings=INT32), shape)
        if op == "Slice":
            shape = batch, height, width, channels - (start := d.between(0, channels // 2))
            return _Value(self.add(op, x.name, [0, 0, 0, start], shape, Index=INT32), shape)
        if height % 2 == width % 2 == 0:
            return _Value(
                self.add("SpaceToDepth", x.name, block_size=2), (batch, height // 2, width // 2, channels * 4)
            )
        if channels % 4 == 0:
            return _Value(self.add("DepthToSpace", x.name, block_size=2), (batch, height * 2, width * 2, channels // 4))
        return None


def low_bit_graph(draw: Draw) -> RandomModel:
    b, shape = _Builder(draw), draw.image()
    codes = draw.random.integers(-1, 2**b.bits + 1, shape) + draw.random.uniform(-0.4, 0.4, shape)
    add_placeholder(b.graph, "x", x := np.where(draw.region(shape), 0, codes * _STEP).astype(FLOAT32))
    b.tensors.append(b.quantised("x", shape))
    ends = draw.grow(b.tensors, {b.conv: 10, b.pool: 1, b.concat: 1, b.move: 2})
    return RandomModel(b.graph.SerializeToString(), [x], [f"{y.name}:0" for y in (*ends, *b.sums)])
