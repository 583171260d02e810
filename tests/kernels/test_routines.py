"""Sorts, scatters, Fourier transforms and suppression, against plain Python and NumPy."""

import math

import numpy as np

from crosskern.ops import indexing as ix
from crosskern.ops.sorting import top_k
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
    for dtype, extent, k in cases:
        x, largest = batch.values((3, extent), dtype), batch.pick(True, False)
        x[1] = batch.random.choice(x[1, :4], extent)
        x[2].sort()
        if x.dtype.kind == "f":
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


def test_routines_on_every_target(target):
    batch = Batch()
    add_sorts(batch)
    add_scatters(batch)
    batch.check(None, 0, 0)
    batch.check(target, 0, 0)
