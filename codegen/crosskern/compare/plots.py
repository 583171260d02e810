"""Summarises the errors as a histogram and a heat map that are small enough for every report."""

import math

import numpy as np

from crosskern.compare.blocks import BLOCK, Array, pieces
from crosskern.compare.distances import absolute_errors
from crosskern.compare.records import Comparison, HeatMap, Histogram

_CELLS = 48
_BINS = 16  # two to a decade


def error_plots(actual: Array, expected: Array, comparison: Comparison) -> tuple[Histogram, HeatMap]:
    shape, largest = expected.shape, comparison.max_error
    if not (is_finite := math.isfinite(largest)):
        blocks = (absolute_errors(a.ravel(), e.ravel()) for _, a, e in pieces(actual, expected))
        largest = max(float(errors.max(initial=0, where=errors < np.inf)) for errors in blocks)
    top = math.ceil(2 * min(max(math.log10(largest), -300), 308)) if largest else 0
    edges = [0.0, *(10 ** ((top - n) / 2) for n in range(_BINS - 1, 0, -1)), max(10 ** (top / 2), largest)]
    reaching = [expected.size] + [0] * _BINS  # how many errors reach each lower edge, and infinity
    axes = _axes(comparison)
    cuts = [np.linspace(0, shape[axis], min(shape[axis], _CELLS) + 1).astype(np.int64) for axis in axes]
    cells = np.zeros([len(cut) - 1 for cut in cuts])
    may_round = is_finite and expected.size > BLOCK and expected.dtype.type is np.float32 and 1e-25 < largest < 1e38
    may_round &= not (comparison.expected_nans or comparison.expected_infinities)
    for box, a, e in pieces(actual, expected):
        errors = np.abs(a - e) if may_round else absolute_errors(a.ravel(), e.ravel()).reshape(e.shape)
        peaks = np.asarray(
            errors.max(axis=tuple(n for n in range(len(shape)) if n not in axes)) if len(axes) < len(shape) else errors
        )
        spans: list[slice] = []
        for n, (axis, cut) in reversed(list(enumerate(zip(axes, cuts, strict=True)))):
            first, last = np.searchsorted(cut, [box[axis].start, box[axis].stop - 1], "right") - 1
            peaks = np.maximum.reduceat(peaks, np.maximum(cut[first : last + 1] - box[axis].start, 0), n)
            spans.insert(0, slice(first, last + 1))
        cells[tuple(spans)] = np.maximum(cells[tuple(spans)], peaks)
        peak = float(peaks.max())
        for n, edge in enumerate([*edges[1:-1], math.inf], 1):
            if edge > peak:
                break
            reaching[n] += int(np.count_nonzero(errors >= edge))
    histogram = Histogram(tuple(edges), tuple((-np.diff(reaching)).tolist()), reaching[-1])
    grid = tuple(tuple(float(f"{value:.3g}") for value in row) for row in np.atleast_2d(cells).tolist())
    return histogram, HeatMap(axes, tuple(tuple(cut.tolist()) for cut in cuts), grid)


def _axes(comparison: Comparison) -> tuple[int, ...]:
    """Chooses up to two axes for the heat map: those that a pattern names, and then the longest."""
    named, shape = {axis for pattern in comparison.patterns for axis in pattern.axes}, comparison.shape
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    return tuple(sorted(sorted(axes, key=lambda axis: (axis not in named, -shape[axis]))[:2]))
