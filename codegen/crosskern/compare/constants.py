"""Chooses the constants that are most likely to pass in place of an output, to detect a weak check."""

import math
from collections.abc import Iterator

import numpy as np

from crosskern.compare.blocks import Array, at, sample
from crosskern.compare.methods import SingleBenchmark, root_mean_square
from crosskern.compare.tolerance import Tolerance

_SAMPLE = 1 << 14


def candidate_constants(rule: Tolerance, expected: Array) -> Iterator[float]:
    """Yields the constants that are worth a full comparison, with 0 first."""
    if not expected.size:
        yield 0.0
        return
    values = at(expected, sample(expected.size, _SAMPLE))
    finite = values[np.isfinite(values)]
    missed_by_zero = np.count_nonzero(np.abs(finite) * (1 - rule.rtol) > rule.atol * 1.001)
    if rule.kind != "close" or not len(finite) or _is_plausible(rule, missed_by_zero, values, expected):
        yield 0.0
    if expected.size == 1:
        return
    if len(finite) < len(values) / 2:
        yield from np.unique(values[~np.isfinite(values)]).tolist()
    if not len(finite):
        return
    if rule.kind == "close":
        constant, missed = _most_covered(finite, rule.atol + rule.rtol * np.abs(finite))
        if not _is_plausible(rule, missed, values, expected):
            return
        yield constant
    elif rule.kind == "single-benchmark":
        limit = SingleBenchmark(rule, expected).fields()["error_limit"]
        yield from (float(finite.mean()), _most_covered(finite, limit * np.maximum(np.abs(finite), 1))[0])
    elif rule.kind == "cosine":
        yield math.copysign(root_mean_square(expected), finite.sum())
    yield from (float(np.median(finite)), float(finite.min() / 2 + finite.max() / 2))


def _is_plausible(rule: Tolerance, missed: int | np.integer, values: Array, expected: Array) -> bool:
    """Whether a constant that misses so many of the sampled `values` is worth a full comparison."""
    slack = 0 if len(values) == expected.size else 4 * math.sqrt(missed) + 4
    return rule.admits(max(int(missed - slack), 0), len(values))


def _most_covered(centres: Array, radii: Array) -> tuple[float, int]:
    """Returns the point that lies in the most intervals, and the number of intervals that it misses."""
    starts, ends = np.sort(centres - radii), np.sort(centres + radii)
    closed = np.searchsorted(ends, starts)
    best = int((np.arange(len(starts)) - closed).argmax())
    return float(starts[best] / 2 + ends[closed[best]] / 2), len(starts) - (best + 1 - int(closed[best]))
