"""Implements the comparison methods: close, exact, ulp, cosine and single-benchmark."""

import math
from decimal import ROUND_CEILING, Context
from typing import Any

import numpy as np

from crosskern.compare.blocks import Array, boxes
from crosskern.compare.defaults import NEAR_MISS
from crosskern.compare.distances import absolute_errors, bits_differ, is_float, ulps
from crosskern.compare.metrics import Block, Metrics
from crosskern.compare.tolerance import ROUNDING, Tolerance

_NONE = np.zeros(0, np.intp)
_SLACK = 1e-6  # more than what float32 loses in an error or a limit
# Powers of 1/2: the largest error at high and at normal precision, and the error balance.
_BENCHMARK_LIMITS = {"float16": (11, 7, 10), "bfloat16": (8, 6, 7)}
_WIDE_LIMITS = (14, 11, 14)
_LAST_BITS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}  # relative, at most


def rounded_up(value: float) -> float:
    """Rounds up to two significant digits."""
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(repr(value)))


class Method:
    """The base class of the methods. An instance holds the state of one comparison."""

    def __init__(self, tolerance: Tolerance, expected: Array) -> None:
        self.tolerance = tolerance
        self.gross = 0  # incorrect values that are no near misses, where the default share asks

    def wrong(self, block: Block) -> Array:
        """Returns the positions of the incorrect values in a block."""
        raise NotImplementedError

    def faults(self, metrics: Metrics) -> list[str]:
        return []

    def would_pass(self, metrics: Metrics) -> dict[str, Any] | None:
        """Returns the tightest parameters that would pass, or None. It is called only if all errors are finite."""
        return None

    def fields(self) -> dict[str, Any]:
        """Returns the fields that this method adds to a `Comparison`."""
        return {}


class Close(Method):
    """A value is incorrect if |actual - expected| > atol + rtol * |expected|."""

    def __init__(self, tolerance: Tolerance, expected: Array) -> None:
        super().__init__(tolerance, expected)
        self._rtol, self._atol = tolerance.rtol, tolerance.atol
        self._needed = 0.0  # the atol at which no value is incorrect

    def wrong(self, block: Block) -> Array:
        if block.max_error <= min(self._needed, self._atol * (1 - _SLACK)):
            return _NONE
        errors, magnitudes, suspects = block.errors, block.magnitudes, None
        if errors.dtype != np.float64 and 1e-30 < self._rtol + self._atol < 1e30:  # rounded: good enough to sift by
            excess = magnitudes * (-self._rtol * (1 - _SLACK))
            excess += errors
            self._needed = max(self._needed, (most := float(excess.max())) * (1 + _SLACK))
            if most < (bar := self._atol * (1 - _SLACK)):
                return _NONE
            suspects = np.flatnonzero(excess >= bar)
        elif errors.dtype != np.float64:
            suspects = np.flatnonzero(errors)
        if suspects is not None:
            errors = absolute_errors(block.actual[suspects], block.expected[suspects])
            magnitudes = magnitudes[suspects].astype(np.float64)
        relative = np.minimum(self._rtol * magnitudes, 1e308)  # finite, so that an infinite error is never allowed
        self._needed = max(self._needed, float((errors - relative).max(initial=0)))
        wrong = np.flatnonzero((errors > self._atol + relative) | (errors == np.inf))
        if len(wrong) and self.tolerance.has_default_share:
            self.gross += int(np.count_nonzero(~self._is_near(errors[wrong], magnitudes[wrong], block)))
        return wrong if suspects is None else suspects[wrong]

    def _is_near(self, errors: Array, magnitudes: Array, block: Block) -> Array:
        """Marks the near misses. A quantised or 16-bit float value gets one step more; other integers get none."""
        allowed, dtype = self._atol + self._rtol * magnitudes, block.expected.dtype
        step = np.maximum(self.tolerance.step, _LAST_BITS.get(dtype.type.__name__, 0) * magnitudes)
        is_continuous = is_float(dtype) and self.tolerance.max_steps is None
        beyond = np.maximum(allowed * (NEAR_MISS - 1) if is_continuous else 0, step * (1 + ROUNDING))
        return np.asarray(errors - allowed <= np.minimum(beyond, 1e308))

    def would_pass(self, metrics: Metrics) -> dict[str, Any] | None:
        if (steps := self.tolerance.max_steps) is not None:
            return {"max_steps": math.ceil(metrics.largest[0] / self._atol * (steps + ROUNDING) - ROUNDING)}
        return {"rtol": self._rtol, "atol": rounded_up(self._needed * (1 + _SLACK if self._rtol else 1))}


class Exact(Method):
    def wrong(self, block: Block) -> Array:
        return np.flatnonzero(bits_differ(block.actual, block.expected))


class Ulp(Method):
    _most = 0.0

    def wrong(self, block: Block) -> Array:
        if not block.max_error:
            return _NONE
        steps = ulps(block.actual, block.expected)
        self._most = max(self._most, float(steps.max()))
        allowed = self.tolerance.max_ulps
        near = NEAR_MISS * allowed if is_float(block.expected.dtype) else allowed + self.tolerance.step
        self.gross += int(np.count_nonzero(steps > near))
        return np.flatnonzero(steps > allowed)

    def would_pass(self, metrics: Metrics) -> dict[str, Any] | None:
        return {"max_ulps": int(self._most)}


class Cosine(Close):
    """The verdict is on the whole. To show where errors lie, a value counts as incorrect if it is off by more than
    the relative error that `min_cosine` allows the whole, of its own magnitude plus the root mean square."""

    def __init__(self, tolerance: Tolerance, expected: Array) -> None:
        super().__init__(tolerance, expected)
        self._rtol = max(math.sqrt(2 * (1 - tolerance.min_cosine)), 1e-4)
        self._atol = self._rtol * root_mean_square(expected)

    def faults(self, metrics: Metrics) -> list[str]:
        rule, faults = self.tolerance, []
        if not metrics.cosine >= rule.min_cosine:
            faults.append(f"the cosine is {metrics.cosine:.9g}, below {rule.min_cosine:.9g}")
        if not abs(metrics.norm_ratio - 1) <= rule.max_norm_error:
            faults.append(
                f"the ratio of the norms is {metrics.norm_ratio:.6g}, not within {rule.max_norm_error:g} of 1"
            )
        return faults

    def would_pass(self, metrics: Metrics) -> dict[str, Any] | None:
        if not math.isfinite(metrics.norm_ratio):
            return None
        cosine = min(round(1 - rounded_up(1 - metrics.cosine), 16), metrics.cosine)
        return {"min_cosine": cosine, "max_norm_error": rounded_up(abs(metrics.norm_ratio - 1))}


class SingleBenchmark(Method):
    """An error is absolute where the expected magnitude is below 1, and relative elsewhere."""

    def __init__(self, tolerance: Tolerance, expected: Array) -> None:
        super().__init__(tolerance, expected)
        powers = _BENCHMARK_LIMITS.get(expected.dtype.type.__name__, _WIDE_LIMITS)
        high, normal, self._balance_limit = (2.0**-power if is_float(expected.dtype) else 0.0 for power in powers)
        self._limit = high if tolerance.precision == "high" else normal
        self._sum, self._count = 0.0, 0

    def wrong(self, block: Block) -> Array:
        errors = absolute_errors(block.actual, block.expected) / np.maximum(block.magnitudes, 1)
        finite = np.isfinite(block.actual) & np.isfinite(block.expected)
        self._sum += float(np.where(block.actual < block.expected, -errors, errors).sum(where=finite))
        self._count += int(np.count_nonzero(finite))
        return np.flatnonzero(errors > self._limit)

    def faults(self, metrics: Metrics) -> list[str]:
        if abs(balance := self.fields()["balance"]) <= self._balance_limit:
            return []
        return [f"the error balance is {balance:.3g}, beyond {self._balance_limit:.3g} either way"]

    def fields(self) -> dict[str, Any]:
        balance = self._sum / max(self._count, 1)
        return {"error_limit": self._limit, "balance": balance, "balance_limit": self._balance_limit}


class NoElementCheck(Method):
    """Marks no value as incorrect, for a method that does not judge single values."""

    def wrong(self, block: Block) -> Array:
        return _NONE


def root_mean_square(array: Array) -> float:
    """Computes the root mean square without overflow, counting NaNs and infinities as zeros."""
    norm = 0.0
    for box in boxes(array.shape, np.isfortran(array)):
        values = np.asarray(array[box]).astype(np.float64).ravel("K")
        values[~np.isfinite(values)] = 0
        if unit := float(np.abs(values).max()):
            norm = math.hypot(norm, unit * math.sqrt(np.square(values / unit).sum() / array.size))
    return norm
