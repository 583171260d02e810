"""Builds ONNX graphs in which every tensor goes through one of QONNX's quantisers."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper

from crosskern.fuzzing.draw import Draw, RandomModel
from crosskern.fuzzing.onnx_builder import Builder, Value
from crosskern.importers.onnx.qonnx import DOMAINS
from crosskern.ir.dtypes import FLOAT32, Shape

_MODES = ("CEIL", "FLOOR", "UP", "DOWN", "HALF_UP", "HALF_DOWN", "DPU", *["ROUND"] * 9)


class QonnxBuilder(Builder):
    """Scales are 2**n or 3 * 2**n, so floats hold every sum exactly and no level may differ."""

    def __init__(self, draw: Draw) -> None:
        super().__init__(draw)
        self._domain, self._quantisers = draw.pick(*DOMAINS), dict[Value, Callable[[Value], Value]]()
        self._weight_bits, self._bits = draw.pick((1, 1), (1, 2), (1, 2), (1, 2), (2, 2), (2, 3), (4, 4), (8, 8))

    def _own(self, op: str, x: Value, *parameters: ArrayLike, **attributes: Any) -> Value:
        inputs = [x.name, *(self.constant(np.asarray(values, FLOAT32)).name for values in parameters)]
        name = f"{op.lower()}{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [name], name, domain=self._domain, **attributes))
        return self._declared(name, np.empty(x.shape, FLOAT32))

    def _quantiser(self) -> Callable[[Value], Value]:
        d, bits = self.draw, self._bits
        step, op = 2.0 ** (d.between(1, 2) - bits), d.pick("Quant", "Quant", "IntQuant", "Trunc")
        is_signed = bits > 1 and d.chance()
        zero = d.pick(0, 0, 0, 1, 2 ** (bits - 1) - 1)
        attributes = {"signed": is_signed, "narrow": bits > 1 and d.chance(0.3), "rounding_mode": d.pick(*_MODES)}
        parameters = (step / 8, 8 * zero, 16, step, bits) if op == "Trunc" else (step, zero, bits)
        if bits == 1 and d.chance(0.7):
            op, parameters, attributes = "BipolarQuant", (step,), {}  # type: ignore[assignment]
        return lambda x: replace(self._own(op, x, *parameters, **attributes), coding=(np.array(step), np.array(zero)))

    def input(self, shape: Shape) -> Value:
        return self.requantise(self._feed(self.data(shape)))

    def parameter(self, shape: Shape) -> Value:
        return self._quantiser()(self.constant(self.normal(shape)))

    def weights(self, x: Value, shape: Shape, axis: int, depth: int) -> tuple[Value, Value]:
        assert x.coding
        d, bits, count = self.draw, self._weight_bits, shape[axis]
        each = d.pick((), tuple(count if a == axis else 1 for a in range(len(shape))))
        scale = d.random.choice([0.5, 0.75, 1.0], each) * 2.0 ** (2 - bits - round(math.log2(depth) / 2))
        w = self.constant(d.random.uniform(-1, 1, shape) * scale * 2 ** (bits - 1))
        quantise = partial(self._own, "Quant", signed=1, narrow=d.between(0, 1))
        return (
            self._own("BipolarQuant", w, scale) if bits == 1 and d.chance(0.8) else quantise(w, scale, 0, bits),
            quantise(self.constant(self.normal((count,))), scale.ravel() * x.coding[0], 0, 32),
        )

    def requantise(self, y: Value, like: Value | None = None) -> Value:
        d, quantiser = self.draw, (like and self._quantisers.get(like)) or self._quantiser()
        # These give no codes, so they come before a quantiser that does.
        if d.chance(0.05):
            y = self._own("Trunc", y, 2.0**-6, 0, 8, d.between(5, 8), rounding_mode=d.pick(*_MODES))
        elif d.chance(0.05):
            y = self._own("FloatQuant", y, 0.25, 3, d.between(1, 3), 3, 28, rounding_mode=d.pick(*_MODES))
        self._quantisers[result := quantiser(y)] = quantiser
        return result

    def finish(self, outputs: list[Value]) -> RandomModel:
        drawn = super().finish(outputs)
        model = onnx.load_from_string(drawn.content)
        model.opset_import.add(domain=self._domain, version=2)
        return replace(drawn, content=model.SerializeToString())
