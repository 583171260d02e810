"""Wrong arrays that a check might pass."""

import math
from collections.abc import Iterator

import numpy as np

from crosskern.compare.blocks import Array, at, boxes, sample
from crosskern.compare.methods import SingleBenchmark, root_mean_square
from crosskern.compare.ranking import as_rows
from crosskern.compare.tolerance import Tolerance

_SAMPLE = 1 << 14
_SKETCH = 32


def constants(rule: Tolerance, expected: Array) -> Iterator[float]:
    """Those that are worth trying in place of every value, with 0 first."""
    if not expected.size:
        yield 0.0
        return
    values = at(expected, sample(expected.size, _SAMPLE))
    finite = values[np.isfinite(values)]
    if (
        rule.kind != "close"
        or not len(finite)
        or _is_plausible(rule, np.count_nonzero(np.abs(finite) * (1 - rule.rtol) > rule.atol * 1.001), values, expected)
    ):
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
    """The point that lies in most of these intervals, and how many it misses."""
    starts, ends = np.sort(centres - radii), np.sort(centres + radii)
    closed = np.searchsorted(ends, starts)
    best = int((np.arange(len(starts)) - closed).argmax())
    return float(starts[best] / 2 + ends[closed[best]] / 2), len(starts) - (best + 1 - int(closed[best]))


def sketch(rule: Tolerance, expected: Array) -> Array:
    """A few finite numbers, which are near those of any array of this shape that would pass."""
    if not expected.size:
        return np.zeros(0)
    if rule.kind == "top-k":
        rows = as_rows(expected)
        first = rows[next(boxes(rows.shape))].astype(np.float64)
        leaders = np.argsort(-first.reshape(-1, first.shape[-1])[:_SKETCH], kind="stable")[:, : rule.top_k]
        return np.asarray(np.sin(leaders.ravel()[:_SKETCH] * 1e3))  # so that two orders of them lie far apart
    values = at(expected, sample(expected.size, _SKETCH))
    if expected.size > _SKETCH:  # a sample would miss the one peak of a softmax, so sums of runs join it
        many = np.nan_to_num(at(expected, sample(expected.size, _SAMPLE)), posinf=0, neginf=0).clip(-1e30, 1e30)
        values = np.append(values, np.add.reduceat(many, np.arange(_SKETCH) * len(many) // _SKETCH))
    return np.asarray(np.fmin(np.fmax(values, -1e30), 1e30))
