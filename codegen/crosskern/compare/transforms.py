"""Detects, from a sample of values, a wrong array that is the expected one transposed, scaled or shifted."""

from itertools import permutations

import numpy as np

from crosskern.compare.blocks import Array, at, sample
from crosskern.compare.records import Pattern

_SAMPLE = 512
_MAX_RANK = 5  # without the axes of extent 1; each order of them is tried
_FEWEST = 3  # values that must bear a pattern out


def scaling(actual: Array, expected: Array, suspects: Array) -> Pattern | None:
    """Detects a constant factor or offset. `suspects` are the flat positions of some incorrect values."""
    positions = np.union1d(sample(expected.size, _SAMPLE), suspects)
    a, e = at(actual, positions), at(expected, positions)
    finite = np.isfinite(a) & np.isfinite(e)
    a, e = a[finite], e[finite]
    if len(np.unique(e[e != 0])) < _FEWEST:
        return None
    factor = float(np.median(a[e != 0] / e[e != 0]))
    if abs(factor - 1) > 1e-5 and np.mean(np.abs(a - factor * e) <= 0.02 * np.abs((factor - 1) * e)) >= 0.95:
        if not a.any():
            return Pattern("factor", "the values are zeros")
        if np.mean(np.abs(a - factor * e) <= 0.02 * np.abs(a)) >= 0.95:
            return Pattern("factor", f"the values are the expected ones times a constant factor, {factor:.6g}")
    offset = float(np.median(a - e))
    if offset and np.mean(np.abs(a - e - offset) <= 0.02 * abs(offset)) >= 0.95 and abs(offset) < 10 * np.ptp(e):
        return Pattern("offset", f"the values are the expected ones plus a constant offset, {offset:.6g}")
    return None


def transposition(actual: Array, expected: Array, suspects: Array) -> Pattern | None:
    """Detects permuted axes. The arrays must have the same size, but may differ in shape."""
    axes = [axis for axis, extent in enumerate(expected.shape) if extent > 1]
    if not 2 <= len(axes) <= _MAX_RANK:
        return None
    positions = np.union1d(sample(expected.size, _SAMPLE), suspects)
    a, e, shape = at(actual, positions), at(expected, positions), [expected.shape[axis] for axis in axes]
    if _agree(a, e):
        return None
    where = np.unravel_index(positions, shape)
    for order in list(permutations(range(len(axes))))[1:]:
        moved = np.asarray(np.ravel_multi_index([where[n] for n in order], [shape[n] for n in order]))
        full = list(range(expected.ndim))
        for axis, n in zip(axes, order, strict=True):
            full[axis] = axes[n]
        if _agree(at(actual, moved), e):
            text = f"the values are the expected ones transposed, with the axes in the order {full}"
        elif _agree(a, at(expected, moved)):
            text = f"the values are transposed: with the axes in the order {full}, they are in the expected order"
        else:
            continue
        return Pattern("transposition", text, tuple(axis for axis in axes if full[axis] != axis))
    return None


def _agree(a: Array, e: Array) -> bool:
    sizes = np.abs(e[np.isfinite(e) & (e != 0)])
    return len(sizes) > 1 and bool(np.isclose(a, e, 1e-3, 1e-3 * sizes.mean(), equal_nan=True).all())
