"""Computes elementwise distances between arrays. NaN matches only NaN, and an infinity only itself."""

from typing import Any

import numpy as np

from crosskern.compare.blocks import Array


def is_float(dtype: np.dtype[Any]) -> bool:
    """NumPy does not count the bfloat16 of ml_dtypes among its floats."""
    return dtype.kind == "f" or dtype.type.__name__ == "bfloat16"


def absolute_errors(actual: Array, expected: Array) -> Array:
    """Returns the absolute errors of flat arrays as float64. None of them is NaN."""
    if not is_float(expected.dtype):
        return _integer_distances(actual, expected)
    a, e = actual.astype(np.float64), expected.astype(np.float64)
    errors: Array = np.abs(a - e)
    if (odd := np.isnan(errors)).any():
        errors[odd] = np.where((a[odd] == e[odd]) | (np.isnan(a[odd]) & np.isnan(e[odd])), 0, np.inf)
    return errors


def ulps(actual: Array, expected: Array) -> Array:
    """Returns the distances in units in the last place. The two zeros count as one value."""
    if not is_float(expected.dtype):
        return _integer_distances(actual, expected)
    steps = _integer_distances(_ordinal(actual), _ordinal(expected))
    return np.where(np.isfinite(actual) & np.isfinite(expected), steps, absolute_errors(actual, expected))


def bits_differ(actual: Array, expected: Array) -> Array:
    """Marks the values whose bits differ. Any two NaNs count as equal."""
    if not is_float(expected.dtype):
        return np.asarray(actual != expected)
    return np.asarray(
        ((actual != expected) | (np.signbit(actual) != np.signbit(expected))) & ~(np.isnan(actual) & np.isnan(expected))
    )


def _ordinal(values: Array) -> Array:
    bits = values.view(f"i{values.itemsize}")
    return np.where(bits < 0, np.iinfo(bits.dtype).min - bits, bits)


def _integer_distances(actual: Array, expected: Array) -> Array:
    """Subtracts in uint64, since float64 cannot tell large integers apart."""
    high, low = np.maximum(actual, expected), np.minimum(actual, expected)
    return np.asarray(high.astype(np.uint64) - low.astype(np.uint64), np.float64)
