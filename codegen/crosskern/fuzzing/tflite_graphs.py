"""Generates random TFLite graphs in int8, uint8 or 16x8. Their arithmetic is integer, so any scales will do."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from crosskern.fuzzing.draw import MAX_SIZE, Draw, RandomModel, Window
from crosskern.fuzzing.writers.tflite import Op, Tensor, fixed, inputs_of, serialise
from crosskern.ir.dtypes import Shape

_SPREAD = 74  # of random bytes
_RELU, _RELU6 = 1, 3  # fused activations
_INT32 = 2  # the schema's number for that type


class _Builder:
    def __init__(self, draw: Draw, dtype: str) -> None:
        self.draw, self.ops, self.tensors = draw, list[Op](), list[Tensor]()
        self.dtype, self._is_signed, self._is_wide = dtype, dtype != "uint8", dtype == "int16"
        self._middle = 0 if self._is_signed else 128
        self.fineness = 256 if self._is_wide else 1  # codes for each of 8 bits

    def quantised(self, scale: float) -> Tensor:
        """Draws a zero point, and a scale near this one so that few values saturate."""
        d = self.draw
        exponent = min(max(math.log2(scale * self.fineness), -9), -1) + d.random.uniform(-0.7, 0.7)
        zero_point = 0 if self._is_wide else self._middle + d.pick(0, -128, d.between(-40, 40), d.between(-40, 40))
        step = 2.0 ** d.pick(exponent, exponent, round(exponent)) / self.fineness
        return Tensor(self.dtype, (), np.float32(step), zero_point)

    def random(self, shape: Shape, like: Tensor, is_input: bool) -> Tensor:
        data = self.draw.random.integers(0, 256 * self.fineness, shape, f"u{np.dtype(self.dtype).itemsize}")
        data = data.view(self.dtype)
        data[self.draw.region(shape)] = like.zero_point
        if self._is_wide:
            data[self.draw.region(shape)] = self.draw.pick(-(2**15), 2**15 - 1)
        return replace(like, shape=shape, data=data, is_input=is_input, name="")

    def add(
        self, name: str, operands: Sequence[Tensor | None], like: Tensor, shape: Sequence[int], *options: Any
    ) -> Tensor:
        y = Tensor(self.dtype, tuple(shape), like.scale, like.zero_point, name=f"{name.lower()}{len(self.ops)}")
        if self._is_wide and name in ("ADD", "SUB"):
            options = options[0], options[1] | {"potScaleInt16": False}  # as the converter has it
        if self._is_wide and name in ("CONV_2D", "FULLY_CONNECTED") and self.draw.chance(0.2):
            bias = operands[2] and fixed(
                np.clip(np.asarray(operands[2].data), -(2**30), 2**30), scale=operands[2].scale
            )
            operands, options = [*operands[:2], bias], (options[0], options[1] | {"quantizedBiasType": _INT32})
        self.ops.append(Op(name, operands, [y], options))
        return y

    def _activation(self) -> dict[str, int]:
        return {"fusedActivationFunction": self.draw.pick(0, 0, 0, 1, 1, 2, 3)}

    def _weights(self, x: Tensor, shape: Shape, axis: int, may_vary: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """Draws the weights, the bias, and the quantisation of the result."""
        d, count = self.draw, shape[axis]
        step = 1 / (_SPREAD * math.sqrt(math.prod(shape) / count))
        is_per_channel = self._is_signed and (d.chance(0.7) or not may_vary)
        scale = np.array(step * d.random.uniform(0.5, 1, count if is_per_channel else None), "float32")
        codes, bias = d.random.integers(-127, 128, shape), d.random.integers(-9000, 9000, count)
        like = self.quantised(x.scale)
        if is_per_channel and d.chance():
            # Folded batch normalisation leaves scales far apart. One channel at either extreme makes the whole layer
            # take the long form of requantisation.
            scale *= 2 ** d.random.uniform(-3, 1, count)
            if d.chance():
                loud = d.between(0, count - 1)
                scale[loud], bias[loud] = like.scale / x.scale * d.random.uniform(0.5, 2), d.between(-50, 50)
                codes.swapaxes(0, axis)[loud] //= 100
            if d.chance(0.3):
                dead = d.between(0, count - 1)
                scale[dead], bias[dead] = like.scale / x.scale * 2 ** d.random.uniform(-32, -24), d.pick(-1, 1) << 30
        if self._is_signed:
            w = fixed(codes, "int8", scale=scale, axis=axis)
        else:
            w = fixed(d.random.integers(0, 256, shape), "uint8", scale=scale, zero_point=d.between(100, 156))
        return w, fixed(bias * self.fineness, "int64" if self._is_wide else "int32", scale=x.scale * scale), like

    def _window_options(self, x: Tensor, window: Window) -> tuple[list[int], dict[str, int]]:
        is_same = self.draw.chance(0.7) or not window.fits(x.shape[1:3])
        options = {"padding": int(not is_same), "strideH": window.strides[0], "strideW": window.strides[1]}
        return [x.shape[0], *window.over(x.shape[1:3], is_same)], options | self._activation()

    def conv(self, x: Tensor) -> Tensor | None:
        if len(x.shape) != 4 or (channels := x.shape[3]) > 1024:
            return None
        d = self.draw
        pixels, options = self._window_options(x, window := d.window(2))
        options |= {"dilationHFactor": window.dilations[0], "dilationWFactor": window.dilations[1]}
        if d.chance(0.25):
            return self._depthwise(x, window, pixels, options, d.pick(1, 1, 1, 2))
        groups = d.groups(channels) if self._is_signed else 1
        count = groups * -(-d.outputs(math.prod(pixels), channels * math.prod(window.size)) // groups)
        return self._conv(x, window, (*pixels, count), options, groups)

    def _depthwise(
        self, x: Tensor, window: Window, pixels: list[int], options: dict[str, int], multiplier: int = 1
    ) -> Tensor:
        w, bias, like = self._weights(x, (1, *window.size, count := x.shape[3] * multiplier), 3)
        options = options | {"depthMultiplier": multiplier}
        return self.add("DEPTHWISE_CONV_2D", [x, w, bias], like, (*pixels, count), "DepthwiseConv2D", options)

    def _conv(self, x: Tensor, window: Window, shape: Shape, options: dict[str, int], groups: int = 1) -> Tensor:
        w, bias, like = self._weights(x, (shape[3], *window.size, x.shape[3] // groups), 0, may_vary=groups == 1)
        return self.add("CONV_2D", [x, w, bias], like, shape, "Conv2D", options)

    def block(self, x: Tensor) -> Tensor | None:
        if len(x.shape) != 4 or not (layers := self.draw.block(math.prod(x.shape[:3]), x.shape[3])):
            return None
        y, rectifier = x, self.draw.pick(_RELU, _RELU6)
        for layer in layers:
            pixels = [x.shape[0], *layer.window.over(y.shape[1:3], is_same=True)]
            activation = rectifier if layer.is_rectified else 0
            options = {"strideH": layer.stride, "strideW": layer.stride, "fusedActivationFunction": activation}
            if layer.outputs:
                y = self._conv(y, layer.window, (*pixels, layer.outputs), options)
            else:
                y = self._depthwise(y, layer.window, pixels, options)
        if y.shape != x.shape:
            return y
        return self.add("ADD", [x, y], self.quantised(x.scale + y.scale), x.shape, "Add", {})

    def dense(self, x: Tensor) -> Tensor | None:
        if (depth := x.shape[-1]) > 20_000:
            return None
        w, bias, like = self._weights(x, (count := self.draw.outputs(math.prod(x.shape[:-1]), depth), depth), 0)
        operands, options = [x, w, self.draw.pick(bias, bias, None)], {"keepNumDims": True, **self._activation()}
        return self.add("FULLY_CONNECTED", operands, like, (*x.shape[:-1], count), "FullyConnected", options)

    def product(self, x: Tensor) -> Tensor | None:
        if not self._is_signed or len(x.shape) < 2 or (depth := x.shape[-1]) > 1024:
            return None
        count, is_adjoint = self.draw.outputs(math.prod(x.shape[:-1]), depth), self.draw.chance()
        shape = (count, depth) if is_adjoint else (depth, count)
        other = self.random(shape, self.quantised(2**-8 / self.fineness), self.draw.chance())
        like = self.quantised(x.scale * other.scale * _SPREAD * self.fineness * math.sqrt(depth) * 2)
        return self.add("BATCH_MATMUL", [x, other], like, (*x.shape[:-1], count), "BatchMatMul", {"adjY": is_adjoint})

    def pool(self, x: Tensor) -> Tensor | None:
        if len(x.shape) != 4:
            return None
        pixels, options = self._window_options(x, window := replace(self.draw.window(2), dilations=[1, 1]))
        options |= {"filterHeight": window.size[0], "filterWidth": window.size[1]}
        name = self.draw.pick("MAX_POOL_2D", "AVERAGE_POOL_2D")
        return self.add(name, [x], x, (*pixels, x.shape[3]), "Pool2D", options)

    def binary(self, x: Tensor) -> Tensor:
        d, name = self.draw, self.draw.pick("ADD", "ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM")
        if name.endswith("IMUM"):
            return self.add(name, [x, self.random(d.broadcasting(x.shape), x, d.chance())], x, x.shape)
        other = d.pick(x, *(y for y in self.tensors if y.shape == x.shape))
        other = other if d.chance(0.6) else self.random(d.broadcasting(x.shape), self.quantised(x.scale), d.chance())
        like = self.quantised(x.scale * other.scale * 100 * self.fineness if name == "MUL" else x.scale + other.scale)
        return self.add(name, d.pick([x, other], [other, x]), like, x.shape, name.title(), self._activation())

    def unary(self, x: Tensor) -> Tensor:
        own = ("ABS", "LOG") if self._is_wide else ("HARD_SWISH",)
        name = self.draw.pick("LOGISTIC", "TANH", "SOFTMAX", *own, "LEAKY_RELU", "RELU", "RELU6", "QUANTIZE")
        signed = Tensor(self.dtype, (), 1 / 128 / self.fineness, self._middle)
        share = signed if self._is_wide else Tensor(self.dtype, (), 1 / 256, self._middle - 128)
        like = {"LOGISTIC": share, "SOFTMAX": share, "TANH": signed}
        if name == "SOFTMAX" and x.shape[-1] > 256:  # the reference gives up on a sum above 512
            name = "LOGISTIC"
        options = {"SOFTMAX": ("Softmax", {"beta": 1.0}), "LEAKY_RELU": ("LeakyRelu", {"alpha": 0.2})}
        return self.add(name, [x], like.get(name) or self.quantised(x.scale), x.shape, *options.get(name, ()))

    def reduction(self, x: Tensor) -> Tensor:
        d, name, rank = self.draw, self.draw.pick("MEAN", "MEAN", "REDUCE_MAX"), len(x.shape)
        axes = [1, 2] if rank == 4 and d.chance() else sorted(d.order(rank)[: d.between(1, rank)])
        shape = [1 if a in axes else n for a, n in enumerate(x.shape)]
        like = self.quantised(x.scale / 2) if name == "MEAN" and d.chance() else x
        return self.add(name, [x, fixed(axes)], like, shape, "Reducer", {"keepDims": True})

    def concat(self, x: Tensor) -> Tensor | None:
        d, shape = self.draw, [*x.shape]
        if math.prod(shape) > MAX_SIZE // 3:
            return None
        a = d.pick(len(shape) - 1, d.between(0, len(shape) - 1))
        other = d.pick(x, *(y for y in self.tensors if y.shape == x.shape))
        if (other.scale, other.zero_point) != (x.scale, x.zero_point):
            other = self.add("QUANTIZE", [other], x, other.shape)
        parts = [x, other, self.random((*shape[:a], d.between(1, 3), *shape[a + 1 :]), x, True)][: d.between(2, 3)]
        shape[a] = sum(y.shape[a] for y in parts)
        return self.add(
            "CONCATENATION", [parts[n] for n in d.order(len(parts))], x, shape, "Concatenation", {"axis": a}
        )

    def move(self, x: Tensor) -> Tensor | None:
        d, name = self.draw, self.draw.pick("TRANSPOSE", "RESHAPE", "STRIDED_SLICE", "PAD", "RESIZE", "DEPTH_TO_SPACE")
        shape, is_small = x.shape, math.prod(x.shape) <= MAX_SIZE // 4
        if name == "TRANSPOSE":
            return self.add(name, [x, fixed(order := d.order(len(shape)))], x, [shape[a] for a in order])
        if name == "RESHAPE" and len(new := d.reshaped(shape)) <= 4:
            return self.add(name, [x, fixed(new)], x, new)
        if name == "STRIDED_SLICE":
            spans = [range(d.pick(0, d.between(0, n // 3)), n, d.pick(1, 1, 1, 2)) for n in shape]
            bounds = [fixed([getattr(span, part) for span in spans]) for part in ("start", "stop", "step")]
            return self.add(name, [x, *bounds], x, [*map(len, spans)], "StridedSlice", {})
        if name == "PAD" and is_small:
            pads = [[d.pick(0, 0, 1, 2), d.pick(0, 0, 1)] for _ in shape]
            return self.add(name, [x, fixed(pads)], x, [n + sum(ends) for n, ends in zip(shape, pads, strict=True)])
        if name == "RESIZE" and len(shape) == 4 and is_small:
            size, mode = [d.between(n, 2 * n) for n in shape[1:3]], d.pick("BILINEAR", "NEAREST_NEIGHBOR")
            options = f"Resize{mode.title().replace('_', '')}", {"halfPixelCenters": d.chance()}
            return self.add(f"RESIZE_{mode}", [x, fixed(size)], x, (shape[0], *size, shape[3]), *options)
        if name == "DEPTH_TO_SPACE" and len(shape) == 4 and shape[3] % 4 == 0 and not self._is_wide:
            new = shape[0], shape[1] * 2, shape[2] * 2, shape[3] // 4
            return self.add(name, [x], x, new, "DepthToSpace", {"blockSize": 2})
        return None


def int8_graph(draw: Draw) -> RandomModel:
    return _graph(draw, draw.pick("int8", "int8", "int8", "uint8"))


def int16_graph(draw: Draw) -> RandomModel:
    return _graph(draw, "int16")


def _graph(draw: Draw, dtype: str) -> RandomModel:
    b, is_image = _Builder(draw, dtype), draw.is_network or draw.chance(0.7)
    shape = draw.image() if is_image else draw.matrix()
    b.tensors.append(b.random(shape, b.quantised(2**-5 / b.fineness), is_input=True))
    layers = {b.conv: 16 if is_image else 1, b.dense: 2 if is_image else 16, b.product: 1, b.pool: 3, b.binary: 6}
    layers |= {b.block: 150 if draw.is_network else 0}
    outputs = draw.grow(b.tensors, layers | {b.unary: 3, b.reduction: 1, b.concat: 2, b.move: 5})
    return RandomModel(serialise(b.ops, outputs), [np.asarray(x.data) for x in inputs_of(b.ops)])
