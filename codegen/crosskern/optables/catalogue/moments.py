"""What the normalisations share: means and variances over axes, and the gradients through them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from crosskern.errors import InputError
from crosskern.optables.catalogue.entries import Declared, Function, Tensor, fused, require
from crosskern.optables.rows import PLAIN
from crosskern.optables.tensors import torch

Axes = Sequence[int]
CHANNELS_LAST = ("NHWC", "NDHWC", "NLC")


@dataclass(frozen=True)
class Channels:
    """The axis of an input's channels."""

    shape: Sequence[int]
    axis: int

    @property
    def spatial(self) -> list[int]:
        return [axis for axis in range(1, len(self.shape)) if axis != self.axis]

    @property
    def others(self) -> list[int]:
        return [0, *self.spatial]

    @property
    def count(self) -> int:
        """The number of values in a channel."""
        return math.prod(self.shape[axis] for axis in self.others)

    def each(self, values: Tensor, per_sample: bool = False) -> Tensor:
        """Shapes values, one for each channel, to broadcast over the input. None stays None."""
        if values is None:
            return None
        kept = (0, self.axis) if per_sample else (self.axis,)
        shape = [extent if axis in kept else 1 for axis, extent in enumerate(self.shape)]
        if values.numel() != math.prod(shape):
            raise InputError(
                f"an input of shape {list(self.shape)}, with channels on axis {self.axis}, needs {math.prod(shape)}"
                f" weights or statistics, not {values.numel()}; check the shapes and the format"
            )
        return values.reshape(shape)

    def sums(self, *values: Tensor) -> list[Tensor]:
        return [x.sum(self.others) for x in values]


def channels_of(x: Tensor, data_format: str) -> Channels:
    require(data_format in PLAIN + CHANNELS_LAST, f"with the format {data_format}")
    if x.ndim < 2:
        raise InputError(f"the input needs an axis of samples and one of channels, but has the shape {list(x.shape)}")
    return Channels(x.shape, x.ndim - 1 if data_format in CHANNELS_LAST else 1)


def with_statistics(*outputs: int) -> Callable[[Function], Function]:
    """`fused`, for an operator that gives these outputs in float32 whatever its input is."""
    return partial(fused, statistics=outputs)


def axes_of(x: Tensor, axes: int | Iterable[int]) -> list[int]:
    """The axes in order, each once and counted from the front. A scalar has an axis 0."""
    listed, rank = [axes] if isinstance(axes, int) else list(axes), max(x.ndim, 1)
    if not all(-rank <= axis < rank for axis in listed):
        raise InputError(f"the axes {listed} do not fit an input of rank {x.ndim}")
    return sorted({axis % rank for axis in listed})


def total(x: Tensor, axes: Axes) -> Tensor:
    """Keeps the axes. With none it sums nothing, where PyTorch would sum everything."""
    return x.sum(list(axes), keepdim=True) if axes else x


def average(x: Tensor, axes: Axes) -> Tensor:
    return x.mean(list(axes), keepdim=True) if axes else x


def standardised(x: Tensor, axes: Axes, epsilon: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The standardised values, then the mean, the biased variance and the inverse of the standard deviation."""
    mean = average(x, axes)
    centred = x - mean
    variance = average(centred.square(), axes)
    rstd = torch.rsqrt(variance + epsilon)
    return centred * rstd, mean, variance, rstd


def standardised_grad(upstream: Tensor, x_hat: Tensor, rstd: Tensor, axes: Axes) -> Tensor:
    """The gradient through `standardised`. Operators take the statistics as given, so autograd cannot serve."""
    return (upstream - average(upstream, axes) - x_hat * average(upstream * x_hat, axes)) * rstd


def affine(x: Tensor, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
    scaled = x if gamma is None else x * gamma
    return scaled if beta is None else scaled + beta


def masked(outputs: Sequence[Tensor], mask: Sequence[bool]) -> list[Tensor | None]:
    if len(mask) != len(outputs):
        raise InputError(f"output_mask must have {len(outputs)} flags, not {len(mask)}")
    return [y if is_wanted else None for y, is_wanted in zip(outputs, mask, strict=True)]


def shaped(y: Tensor, declared: Declared, output: int, other: Sequence[int]) -> Tensor:
    """Gives an output its other usual shape, if the row declares that."""
    return y.reshape(other) if declared.shape(output) == tuple(other) else y
