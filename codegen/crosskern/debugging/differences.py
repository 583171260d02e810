"""Measures how far a layer's values are from the reference's.

A single wrong value counts here, since one flipped code can change a case's verdict.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from crosskern.ir.dtypes import BOOL, FLOAT64, UINT64, Array, DType

_PART = 16384  # values


@dataclass(frozen=True)
class Allowance:
    """The tolerance of a layer."""

    rtol: float = 0.0
    atol: float = 0.0
    steps: float = 0.0  # for integers

    def exceeded(self, actual: Array, expected: Array, more: Array | float = 0.0) -> Array:
        """Returns a mask of the values whose error is above this tolerance plus `more`."""

        def in_part(actual: Array, expected: Array, more: Array) -> Array:
            is_float = expected.dtype.kind == "f"
            allowed = self.atol + self.rtol * np.abs(expected.astype(FLOAT64)) if is_float else np.float64(self.steps)
            return np.asarray(
                _errors(actual, expected) > more + (allowed if np.isfinite(allowed).all() else np.nan_to_num(allowed))
            )

        return _in_parts(in_part, BOOL, actual, expected, np.asarray(more))


def _in_parts(function: Callable[..., Array], dtype: DType, *arrays: Array) -> Array:
    """Applies an elementwise function to parts that are small enough to stay in the cache."""
    modes: Any = [*[["readonly"]] * len(arrays), ["writeonly", "allocate"]]
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    parts = np.nditer([*arrays, None], flags, modes, [*(x.dtype for x in arrays), dtype], buffersize=_PART)
    with parts, np.errstate(all="ignore"):
        for *operands, result in parts:
            result[...] = function(*operands)
        return parts.operands[-1]


def errors(actual: Array, expected: Array) -> Array:
    """Returns the absolute errors. NaN matches only NaN, and an infinity only itself."""
    return _in_parts(_errors, FLOAT64, actual, expected)


def _errors(actual: Array, expected: Array) -> Array:
    if expected.dtype.kind != "f":
        high, low = np.maximum(actual, expected), np.minimum(actual, expected)
        return np.asarray(high.astype(UINT64) - low.astype(UINT64), FLOAT64)
    if not np.isnan(distance := np.abs(actual.astype(FLOAT64) - expected)).any():
        return np.asarray(distance)
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(is_same, 0, np.where(np.isnan(distance), np.inf, distance))


def cosine(actual: Array, expected: Array) -> float | None:
    if np.array_equal(actual, expected):
        return 1.0
    a, e = actual.astype(FLOAT64).ravel(), expected.astype(FLOAT64).ravel()
    with np.errstate(all="ignore"):
        value = float(np.clip(a @ e / np.sqrt((a @ a) * (e @ e)), -1, 1))
    return None if np.isnan(value) else value


def worst(actual: Array, expected: Array, is_wrong: Array, count: int = 1) -> list[tuple[int, ...]]:
    """Returns the indices of the largest errors among the wrong values."""
    order = np.argsort(-errors(actual, expected)[is_wrong], kind="stable")[:count]
    return [tuple(index) for index in np.argwhere(is_wrong)[order].tolist()]


def describe(actual: Array, expected: Array, is_wrong: Array) -> str:
    """Returns two sentences, each on its own line: how many values are wrong, and which is the worst."""
    (index,) = worst(actual, expected, is_wrong)
    return (
        f"It gets {np.count_nonzero(is_wrong)} of {is_wrong.size} values wrong.\n"
        f"At {list(index)} it gives {actual[index].item():.7g} instead of {expected[index].item():.7g}."
    )
