"""Measures how far a layer's values are from the reference's.

A single wrong value counts here, since one flipped code can change a case's verdict.
"""

from dataclasses import dataclass

import numpy as np

from crosskern.ir.dtypes import FLOAT64, UINT64, Array


@dataclass(frozen=True)
class Allowance:
    """The tolerance of a layer."""

    rtol: float = 0.0
    atol: float = 0.0
    steps: float = 0.0  # for integers

    def exceeded(self, actual: Array, expected: Array, more: Array | float = 0.0) -> Array:
        """Returns a mask of the values whose error is above this tolerance plus `more`."""
        with np.errstate(all="ignore"):
            is_float = expected.dtype.kind == "f"
            allowed = (
                np.nan_to_num(self.atol + self.rtol * np.abs(expected.astype(FLOAT64))) if is_float else self.steps
            )
            return np.asarray(errors(actual, expected) > allowed + more)


def errors(actual: Array, expected: Array) -> Array:
    """Returns the absolute errors. NaN matches only NaN, and an infinity only itself."""
    with np.errstate(all="ignore"):
        if expected.dtype.kind != "f":
            high, low = np.maximum(actual, expected), np.minimum(actual, expected)
            return np.asarray(high.astype(UINT64) - low.astype(UINT64), FLOAT64)
        distance = np.abs(actual.astype(FLOAT64) - expected)
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(is_same, 0, np.where(np.isnan(distance), np.inf, distance))


def cosine(actual: Array, expected: Array) -> float | None:
    a, e = actual.astype(FLOAT64).ravel(), expected.astype(FLOAT64).ravel()
    with np.errstate(all="ignore"):
        value = 1.0 if np.array_equal(a, e) else float(np.clip(a @ e / np.sqrt((a @ a) * (e @ e)), -1, 1))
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
