"""Sorts, scatters, Fourier transforms and suppression, against plain Python and NumPy."""

import math

import numpy as np

from crosskern.network import one_target
from crosskern.ops import indexing as ix
from crosskern.ops.basic import apply
from crosskern.ops.fourier import dft
from crosskern.ops.sorting import top_k
from crosskern.ops.suppression import suppress_each
from tests.support.graphs import Batch

TYPES = "float32", "float64", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"


def top_positions(row, k, largest):
    def key(i):
        is_nan, value = row[i] != row[i], row[i] if row[i] == row[i] else 0
        return (-is_nan, -value) if largest else (is_nan, value)

    return sorted(range(len(row)), key=key)[:k]


def add_sorts(batch):
    cases = [(dtype, 150, k) for dtype in TYPES for k in (3, 150)]
    cases += [("float32", 1, 1), ("float32", 9, 9), ("float32", 700, 1), ("float32", 700, 40), ("float32", 700, 200)]
    cases += [("float32", 3000, 50), ("float32", 3000, 51), ("int64", 3000, 70), ("uint8", 3000, 100)]
    for n, (dtype, extent, k) in enumerate(cases):
        x, largest = batch.values((4, extent), dtype), batch.pick(True, False) if extent == 150 else n % 2 > 0
        x[1] = batch.random.choice(x[1, :4], extent)
        x[2].sort()
        x[3, ::17] = x[3].max() if largest else x[3].min()  # which misleads a sample
        if x.dtype.kind == "f":
            x[3, 1::3] = math.nan
            x[0, ::5] = batch.random.choice([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0], len(x[0, ::5]))
        expected = np.array([top_positions(row, k, largest) for row in x.tolist()], np.int64)
        values, indices = top_k(batch.feed(x.T.copy()), k, 0, largest)
        batch.output(indices, f"top {k} of {extent} {dtype}", expected.T)
        batch.output(values, "its values", np.take_along_axis(x, expected, 1).T)


def add_scatters(batch):
    rules = {None: lambda _, b: b, "add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}
    for op, rule in rules.items():
        for dtype, width in ("float32", 19), ("int32", 19), (batch.pick(*TYPES), 1):
            x, updates = batch.values((70, width), dtype), batch.values((90, width), dtype)
            targets, expected = np.array(batch.between(-2, 71, 90)), x.copy()
            for target, row in zip(targets, updates, strict=True):
                if 0 <= target < 70:
                    expected[target] = rule(expected[target], row)
            batch.output(ix.scatter(batch.feed(x), batch.feed(targets), batch.feed(updates), op), op, expected)


def add_transforms(batch):
    """The expected values are sums over the whole matrix."""
    cases = [
        (1, 1, 3),
        (2, 1, 2),
        (64, 1, 19),
        (30, 1, 5),
        (45, 1, 2),
        (56, 2, 17),
        (1024, 2, 1),
        (67, 1, 3),
        (134, 2, 2),
    ]
    for length, parts, rows in cases:
        samples, dtype = max(length + batch.between(-3, 3), 1), "float64" if length == 30 else "float32"
        x, inverse, onesided = batch.values((rows, samples, parts), dtype), batch.pick(True, False), length % 4 == 0
        x[1:2] *= 1e4  # which must not disturb its neighbours
        turns = np.outer(np.arange(min(samples, length)), np.arange(length // 2 + 1 if onesided else length))
        z = (x[:, :length] @ [1, 1j][:parts]) @ np.exp((2j if inverse else -2j) * np.pi * turns / length)
        scale = np.abs(z).max(1)[:, None, None].astype(dtype) / (length if inverse else 1)
        expected = np.stack([z.real, z.imag], -1) / (length if inverse else 1) / scale
        found = apply("divide", dft(batch.feed(x), length, onesided, inverse), batch.feed(scale))
        batch.output(found, f"{length} of {parts} parts", expected.astype(dtype))


def picked(boxes, scores, most, least, limit):
    def area(top, left, bottom, right):
        return max(bottom - top, 0) * max(right - left, 0)

    def overlaps(a, b):
        shared = area(*np.maximum(a, b)[:2], *np.minimum(a, b)[2:])
        return shared > 0 and shared / (area(*a) + area(*b) - shared) > limit

    kept = []
    for n in top_positions(scores.tolist(), len(scores), True):
        if len(kept) < most and scores[n] > least and not any(overlaps(boxes[n], boxes[m]) for m in kept):
            kept.append(n)
    return kept + [-1] * (min(most, len(scores)) - len(kept))


def add_suppressions(batch):
    for count, most, kinds, least in (150, 200, 1, 3.0), (150, 40, 3, -1.0), (5, 2, 1, 100.0):
        corner, size = (batch.random.integers(0, top, (2, kinds, count, 2)) for top in (12, 7))
        boxes = np.concatenate([corner, corner + size], -1).astype("f4")
        scores = batch.random.integers(0, 9, (2, 3, count)).astype("f4")
        scores[:, 0, 64:128], scores[0, 0, 1] = -5, math.nan
        expected = [[picked(boxes[i, c % kinds], scores[i, c], most, least, 0.25) for c in range(3)] for i in range(2)]
        limits = (batch.feed(limit, "f4") for limit in (least, 0.25))
        picks = suppress_each(ix.columns(batch.feed(boxes)), batch.feed(scores), most, *limits)
        batch.output(picks, f"{most} of {count} boxes", np.array(expected, "i4"))


def test_routines_on_every_target(target):
    batch = Batch()
    add_sorts(batch)
    add_scatters(batch)
    add_transforms(batch)
    add_suppressions(batch)
    batch.check(None, 0, 5e-7)
    batch.check(target, 0, 5e-7)


def test_a_scatter_into_more_than_the_caches_hold():
    batch = Batch()
    x, updates = batch.values((2**23 + 77, 1), "int8"), batch.values((2, 1), "int8")
    expected = np.concatenate([updates[1:], x[1:-1], updates[:1]])
    batch.output(ix.scatter(batch.feed(x), batch.feed([len(x) - 1, 0]), batch.feed(updates)), "large", expected)
    batch.check(one_target("native"), 0, 0)
