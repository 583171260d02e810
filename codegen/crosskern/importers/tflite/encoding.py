"""The quantisation parameters of a tensor, and the activations that operators fuse."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import choice
from crosskern.ir import expr
from crosskern.ir.dtypes import INT16, INT32, Array, DType, limits
from crosskern.ir.expr import Expr
from crosskern.ops.rounding import Span, rounded, to_code

Bounds: TypeAlias = tuple[int | None, int | None]

ACTIVATIONS: dict[str, Bounds] = {"NONE": (None, None), "RELU": (0, None), "RELU_N1_TO_1": (-1, 1), "RELU6": (0, 6)}


@dataclass(frozen=True, eq=False)
class Encoding:
    """A code stands for `(code - zero point) * scale`. There are none, one, or one of each along `axis`."""

    dtype: DType
    scales: Array
    zero_points: Array
    axis: int

    @property
    def is_8_bit(self) -> bool:
        return self.dtype.kind in "iu" and self.dtype.itemsize == 1

    @property
    def is_code(self) -> bool:
        return self.is_8_bit or (self.dtype == INT16 and self.scales.size > 0)

    @property
    def scale(self) -> np.float32:
        """The tensor's one scale, in float32, so that arithmetic on it rounds where LiteRT's does."""
        return np.float32(self._per_tensor()[0])

    @property
    def exponent(self) -> int | None:
        """The base-2 logarithm of the scale, if that is so near a power of two that LiteRT takes it for one."""
        exponent = float(np.log2(self.scale))
        return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None

    def ratio(self, out: "Encoding", times: float | np.float32 = 1.0) -> float:
        """The factor from this scale, `times` another, to that of `out`. Float32 would give other last bits."""
        return float(self.scale) * float(times) / float(out.scale)

    @property
    def zero_point(self) -> int:
        return int(self._per_tensor()[1])

    def per_channel(self, shape: Sequence[int], axis: int) -> tuple[Array, Array]:
        """The scales and zero points of a tensor whose channels lie along `axis`: one of each, or one per channel."""
        self._check()
        if self.scales.size > 1 and (self.axis, self.scales.size) != (axis % len(shape), shape[axis]):
            raise InputError(f"{self.scales.size} scales along axis {self.axis} do not fit channels of {list(shape)}")
        return self.scales, self.zero_points

    def span(self, bounds: Bounds = (None, None)) -> Span:
        """Returns the range of codes for a range of real values."""
        lowest, highest = limits(self.dtype)
        low, high = (
            end if bound is None else np.clip(rounded(bound / self.scale) + self.zero_point, lowest, highest)
            for bound, end in zip(bounds, (lowest, highest), strict=True)
        )
        return int(low), int(high)

    def centred(self, code: Expr) -> Expr:
        """Subtracts the zero point from a code, as int32."""
        return expr.cast(code, INT32) - self.zero_point if self.zero_point else expr.cast(code, INT32)

    def code(self, centred: Expr, bounds: Bounds = (None, None)) -> Expr:
        """The inverse of `centred`, saturated."""
        return to_code(centred, self.zero_point, self.span(bounds), self.dtype)

    def _per_tensor(self) -> tuple[float, int]:
        self._check()
        if self.scales.size > 1 or self.scales[0] == 0:
            raise NotSupported(f"it needs one positive scale for a whole {self.dtype} tensor, not {self.scales[:4]}")
        return self.scales[0], self.zero_points[0]

    def _check(self) -> None:
        low, high = limits(self.dtype)
        if not self.scales.size:
            raise NotSupported(f"it is not supported for a {self.dtype} tensor that has no scale")
        if not (np.isfinite(self.scales) & (self.scales >= 0)).all():
            raise InputError("a scale is negative or not finite")
        if (
            self.zero_points.size not in (1, self.scales.size)
            or not low <= min(self.zero_points) <= max(self.zero_points) <= high
        ):
            raise InputError(
                f"its zero points {self.zero_points[:4]} do not fit {self.scales.size} {self.dtype} scale(s)"
            )


Encodings: TypeAlias = Sequence[Encoding]


def activation_bounds(name: str) -> Bounds:
    bounds: Bounds = choice("fused_activation_function", name, ACTIVATIONS)
    return bounds
