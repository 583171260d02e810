"""The rule by which an array is right."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_WORST = 5  # how many incorrect values are named
_CHUNK = 1 << 20  # elements: bounds the memory that a comparison takes


@dataclass(frozen=True)
class Tolerance:
    rtol: float = 1e-4
    atol: float = 1e-4
    max_incorrect_percent: float = 0.1
    method: str = "close"
    max_steps: int | None = None  # in quantisation steps; `rtol` and `atol` then follow from it


@dataclass(frozen=True)
class Mismatch:
    index: tuple[int, ...]
    actual: float
    expected: float
    error: float


@dataclass(frozen=True)
class Comparison:
    """One output against its expected values. Arrays that cannot be compared count as wholly incorrect."""

    name: str
    tolerance: Tolerance
    size: int
    incorrect: int
    max_error: float  # absolute; infinite where only one side is finite
    non_finite: int = 0  # NaNs and infinities where a finite value is expected
    worst: tuple[Mismatch, ...] = ()
    problem: str = ""  # a difference of shape or type

    @property
    def percent_incorrect(self) -> float:
        return 100.0 if self.problem else 100 * self.incorrect / max(self.size, 1)

    @property
    def passed(self) -> bool:
        if self.problem or self.non_finite:
            return False
        return not self.incorrect or self.percent_incorrect < self.tolerance.max_incorrect_percent


def compare(actual: NDArray[Any], expected: NDArray[Any], tolerance: Tolerance, name: str = "") -> Comparison:
    """Incorrect is |actual - expected| > atol + rtol * |expected|. NaN and infinities match only themselves."""
    for what, got, wanted in (
        ("shape", list(actual.shape), list(expected.shape)),
        ("type", actual.dtype, expected.dtype),
    ):
        if got != wanted:
            problem = f"its {what} is {got}, but {wanted} is expected"
            return Comparison(name, tolerance, expected.size, expected.size, math.inf, problem=problem)
    incorrect, non_finite, max_error = 0, 0, 0.0
    worst: list[Mismatch] = []
    flat_actual, flat_expected = actual.reshape(-1), expected.reshape(-1)
    for start in range(0, expected.size, _CHUNK):
        a, e = flat_actual[start : start + _CHUNK], flat_expected[start : start + _CHUNK]
        errors, allowed = _errors(a, e), _allowed(e, tolerance)
        wrong = np.flatnonzero(errors > allowed)
        incorrect += len(wrong)
        non_finite += int(np.count_nonzero(np.isfinite(e[wrong]) & ~np.isfinite(a[wrong])))
        max_error = max(max_error, float(errors.max()))
        for i in wrong[np.argsort(-errors[wrong], kind="stable")[:_WORST]]:
            index = tuple(int(n) for n in np.unravel_index(start + i, expected.shape))
            worst.append(Mismatch(index, a[i].item(), e[i].item(), float(errors[i])))
    worst.sort(key=lambda mismatch: -mismatch.error)
    return Comparison(name, tolerance, expected.size, incorrect, max_error, non_finite, tuple(worst[:_WORST]))


def _errors(actual: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.float64]:
    if expected.dtype.kind != "f":  # in uint64, since float64 cannot tell large integers apart
        high, low = np.maximum(actual, expected), np.minimum(actual, expected)
        return np.asarray(high.astype(np.uint64) - low.astype(np.uint64), np.float64)
    with np.errstate(all="ignore"):
        errors: NDArray[np.float64] = np.abs(actual.astype(np.float64) - expected)
    odd = np.flatnonzero(np.isnan(errors))
    same = (actual[odd] == expected[odd]) | (np.isnan(actual[odd]) & np.isnan(expected[odd]))
    errors[odd] = np.where(same, 0, np.inf)
    return errors


def _allowed(expected: NDArray[Any], tolerance: Tolerance) -> NDArray[np.float64]:
    """Always finite, so that an infinite error is never allowed."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(tolerance.atol + tolerance.rtol * np.abs(expected.astype(np.float64)))
