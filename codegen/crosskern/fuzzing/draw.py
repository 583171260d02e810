"""Draws random shapes and layers. Sizes straddle the multiples of vectors, tiles and threads, or are real networks'."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from crosskern.ir.dtypes import Array, Shape
from crosskern.options.sizing import FIXED, Sizing

T = TypeVar("T")

MAX_SIZE = 400_000  # values in a tensor
OUTLIER = 1e3  # the least magnitude of one, among inputs near 1
_MAX_PRODUCTS = 40_000_000  # in a layer
_CHANNELS = (1, 2, 3, 3, 4, 5, 7, 8, 8, 9, 12, 15, 16, 16, 17, 24, 31, 32, 33, 40, 48, 64, 65)
_WIDE = (96, 127, 128, 129, 200, 256, 300, 513)
_REAL_CHANNELS = (16, 24, 32, 40, 48, 64, 80, 96, 112, 128, 160, 192, 256, 320)
_REAL_SIDES = (6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 96, 112)


@dataclass(frozen=True)
class RandomModel:
    content: bytes  # a model file
    inputs: Sequence[Array]
    outputs: Sequence[str] = ()  # if the format does not list them
    sizing: Sizing = FIXED


@dataclass(frozen=True)
class Window:
    size: list[int]
    strides: list[int]
    dilations: list[int]

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.size, self.dilations, strict=True)]

    def fits(self, extents: Sequence[int]) -> bool:
        return all(span <= n for span, n in zip(self.spans, extents, strict=True))

    def over(self, extents: Sequence[int], is_same: bool) -> list[int]:
        """Returns the output extents, with TensorFlow's SAME or VALID padding."""
        axes = zip(extents, self.spans, self.strides, strict=True)
        return [-(-(n if is_same else n - span + 1) // stride) for n, span, stride in axes]


@dataclass(frozen=True)
class Convolution:
    """One convolution of a network block, with SAME padding."""

    size: int
    outputs: int | None  # None if it is depthwise
    stride: int = 1
    is_rectified: bool = True

    @property
    def window(self) -> Window:
        return Window([self.size] * 2, [self.stride] * 2, [1, 1])


class Draw:
    """A seeded source of the random choices that make up one model."""

    def __init__(self, *seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self._is_dense = self.chance(0.25)  # many channels under dense windows, as Winograd's convolution needs
        self.is_network = self.chance(0.3)  # a chain of the blocks that real networks have, at their sizes

    def pick(self, *options: T) -> T:
        return options[self.random.integers(len(options))]

    def between(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def chance(self, share: float = 0.5) -> bool:
        return bool(self.random.random() < share)

    def order(self, count: int) -> list[int]:
        return list(map(int, self.random.permutation(count)))

    def channels(self) -> int:
        if self.is_network:
            return self.pick(*_REAL_CHANNELS)
        if self.chance(0.08):
            return self.pick(*_WIDE)
        return self.pick(*(n for n in _CHANNELS if n > 14 or not self._is_dense))

    def outputs(self, positions: int, depth: int) -> int:
        """Draws the number of output channels for a layer that sums `depth` products at each of `positions`."""
        return max(min(self.channels(), _MAX_PRODUCTS // (positions * depth), MAX_SIZE // positions), 1)

    def image(self, axes: int = 2) -> Shape:
        """Draws the shape of an image, with the channels last."""
        batch, channels = self.pick(1, 1, 1, 2, 3), self.channels()
        if self.is_network:
            return 1, *[self.pick(*(n for n in _REAL_SIDES if 4 * n**axes * channels <= MAX_SIZE))] * axes, channels
        sides = (9, 20, 20, 70) if self._is_dense else (4, 9, 9, 20, 20, 70)
        side = min(self.pick(*sides), int((MAX_SIZE / 2 / batch / channels) ** (1 / axes)))
        return batch, *(self.between(1 if self.chance(0.2) else side // 2, side) for _ in range(axes)), channels

    def matrix(self) -> Shape:
        batch = [self.between(1, 3) for _ in range(self.pick(0, 0, 1, 2))]
        return *batch, self.pick(1, 1, 2, 2, 3, 5, 8, 13, 33, 70), self.pick(self.channels(), self.pick(*_WIDE))

    def window(self, axes: int) -> Window:
        """Draws a convolution window. It is often small and dense, since those have the fastest kernels."""
        if self._is_dense and axes < 3:
            return Window([self.pick(1, 2, 3, 3, 3, 3, 4, 5) for _ in range(axes)], [1] * axes, [1] * axes)
        if self.chance(0.5):
            return Window([self.pick(1, 1, 3, 3, 3, 5)] * min(axes, 2) + [1] * (axes - 2), [1] * axes, [1] * axes)
        sizes = (1, 2, 3, 3, 4, 5, 7, 9) if axes < 3 else (1, 2, 3, 3, 4, 5)
        size = [self.pick(*sizes) for _ in range(axes)]
        steps, ones = [self.pick(1, 1, 2, 3) for _ in range(axes)], [1] * axes
        return Window(size, *self.pick((ones, ones), (steps, ones), (steps, ones), (ones, steps)))

    def block(self, pixels: int, channels: int) -> list[Convolution] | None:
        """Draws an inverted residual, a separable convolution, a basic block or a bottleneck; None if too large."""
        size, stride, outputs = self.pick(3, 3, 3, 5), self.pick(1, 1, 1, 2), self.pick(channels, self.channels())
        depthwise, projection = Convolution(size, None, stride), Convolution(1, outputs, is_rectified=False)
        inverted = [Convolution(1, channels * self.pick(2, 3, 4, 6, 6)), depthwise, projection]
        separable = [depthwise, Convolution(1, outputs)]
        basic = [Convolution(3, outputs, stride), Convolution(3, outputs, is_rectified=False)]
        bottleneck = [Convolution(1, narrow := -(-outputs // 4)), Convolution(3, narrow, stride), projection]
        for layer in (layers := self.pick(inverted, inverted, inverted, separable, separable, basic, bottleneck)):
            pixels, depth = pixels // layer.stride**2, layer.size**2 * (channels if layer.outputs else 1)
            channels = layer.outputs or channels
            if pixels * channels > MAX_SIZE or pixels * channels * depth > _MAX_PRODUCTS:
                return None
        return layers

    def region(self, shape: Shape) -> NDArray[np.bool_]:
        """Draws a mask of the input values to zero, like letterboxing or silence. Half of all masks are empty."""
        mask = np.zeros(shape, bool)
        for _ in range(self.pick(0, 0, 1, 3) if shape else 0):
            axis = self.between(0, len(shape) - 1)
            start = self.between(0, shape[axis] - 1)
            mask.swapaxes(0, axis)[start : start + shape[axis] // 2] = True
        return mask

    def groups(self, channels: int) -> int:
        return self.pick(*(n for n in (2, 3, 4, channels) if channels % n == 0)) if self.chance(0.2) else 1

    def broadcasting(self, shape: Shape) -> Shape:
        """Draws a shape that broadcasts to `shape`."""
        kept = self.pick(*(shape, (), shape[-1:]), tuple(self.pick(1, n) for n in shape))
        return kept[self.between(0, len(kept)) :] if self.chance(0.2) else kept

    def reshaped(self, shape: Shape) -> Shape:
        """Draws a new shape, with two axes joined, one divided, or all but one flattened."""
        a = self.between(0, len(shape) - 1)
        factor = self.pick(*(n for n in range(1, 9) if shape[a] % n == 0))
        joined = *shape[:a], math.prod(shape[a : a + 2]), *shape[a + 2 :]
        divided = (*shape[:a], factor, shape[a] // factor, *shape[a + 1 :]) if len(shape) < 5 else joined
        return self.pick(joined, divided, (shape[0], math.prod(shape[1:])), (math.prod(shape[:-1]), shape[-1]))

    def grow(self, tensors: list[T], layers: Mapping[Callable[[T], T | None], int], most: int = 12) -> list[T]:
        """Adds layers, chosen by weight, and returns the outputs. A layer returns None if it does not fit its input."""
        choices, ends = [layer for layer, weight in layers.items() for _ in range(weight)], list[T]()
        for _ in range(min(self.pick(1, 2, 3, 4, 5, 6, 8, 12), most)):
            x, y = tensors[-1] if self.chance(0.8) else self.pick(*tensors), None
            while y is None:
                y = self.pick(*choices)(x)
            ends = [end for end in ends if end is not x or self.chance(0.1)] + [y]
            tensors.append(y)
        return ends
