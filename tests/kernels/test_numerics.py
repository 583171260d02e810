"""Values at the edges, against arithmetic done by hand."""

import math

import numpy as np

from crosskern.ir.dtypes import FLOAT32, INT32, UINT8
from crosskern.ir.expr import select
from crosskern.network import one_target
from crosskern.ops import functions as fn
from crosskern.ops import linear
from crosskern.ops.basic import apply, cast, constant
from crosskern.ops.reductions import reduce
from tests.support.graphs import Batch

NAN, INF = math.nan, math.inf


def floats(values):
    return np.array(values, FLOAT32)


def edge_cases(longest=2**22):
    b = Batch()
    odd = [-1, 256, 3e9, INF, -INF, NAN, -3e9, 2.9, -2.9]
    low, high = -(2**31), 2**31 - 1
    for source in ("float32", "float64"):  # by vector, and one at a time
        x = b.feed(odd, source)
        b.output(cast(x, UINT8), "to uint8", np.uint8([0, 255, 255, 255, 0, 0, 0, 2, 0]))
        b.output(cast(x, INT32), "to int32", np.int32([-1, 256, high, high, low, 0, low, 2, -2]))
        b.output(cast(x, np.dtype(bool)), "to bool", [True] * 9)
    halves = b.feed([0.5, -0.5, 0.7, -0.7, 1.5, -1.5, 2.5, -2.5, 8388609], FLOAT32)
    b.output(apply("rint", halves), "ties to even", floats([0, 0, 1, -1, 2, -2, 2, -2, 8388609]))
    b.output(apply("floor", halves), "floor", floats([0, -1, 0, -1, 1, -2, 2, -3, 8388609]))
    k, d = (grid.astype(FLOAT32) for grid in np.mgrid[1:60, 1:60])
    b.output(apply(fn.floor_divide, b.feed(k * d), b.feed(d)), "division is exact", k)
    # (1 + 2^-12)^2 needs 25 bits, and a fused multiply-add would keep the last.
    near_one = b.feed([1 + 2**-12] * 9, FLOAT32)
    b.output(apply(lambda v: v * v - (1 + 2**-11), near_one), "nothing is fused", floats([0] * 9))
    for value in (INF, -INF, NAN, -0.0, 1e-45):
        picked = apply(lambda c, v, value=value: select(c, value, v), b.feed([True] * 5), b.input([5]))
        b.output(picked, f"literal {value}", floats([value] * 5))
    # One NaN in each position.
    nans = np.where(np.eye(9), NAN, 1).astype(FLOAT32)
    x = b.feed(nans)
    for dtype in ("float32", "float64"):  # a compiler must not take this for an instruction that ignores NaN
        picked = apply(lambda p, q: select(p < q, q, p), b.feed([NAN, 1] * 5, dtype), b.feed([2, NAN] * 5, dtype))
        b.output(picked, f"larger {dtype}", np.array([NAN, 1] * 5, dtype))
    for op in ("max", "min"):
        b.output(apply(op, x, b.feed(np.ones(9, FLOAT32))), op, nans)
        b.output(apply(op, b.feed(np.ones(9, FLOAT32)), x), f"{op}, swapped", nans)
        for axis in (0, 1):
            b.output(reduce(op, x, [axis], keep=False), f"reduce {op}", floats([NAN] * 9))
    b.output(linear.pool("max", b.feed(nans[None]), linear.window([9]), [(0, 0)]), "pool", floats([[[NAN] * 9]]))
    b.output(reduce("mean", b.feed(np.full(longest, 0.75 + 2**-12, FLOAT32)), [0]), "long sum", floats([0.75 + 2**-12]))
    b.output(apply("add", b.feed(2, FLOAT32), constant(3, FLOAT32)), "rank 0", floats(5))
    b.output(reduce("mean", b.feed([2**30] * 300, INT32), [0]), "integer mean", np.int32([2**30]))
    return b


def test_edge_cases(target):
    edge_cases(2**19 if target.is_microcontroller else 2**22).check(target, rtol=0, atol=0)


def test_edge_cases_in_the_evaluator():
    edge_cases().check(None, rtol=0, atol=0)


def test_a_reduction_along_a_long_row_sees_each_element_once(target):
    b = Batch()
    for length in 64, 77, 128, 157:  # whole groups of vectors, and some vectors and lanes over
        ones = np.eye(length, dtype=FLOAT32)
        b.output(reduce("add", b.feed(ones, FLOAT32), [1]), f"sum of {length}", np.ones((length, 1), FLOAT32))
        b.output(reduce("max", b.feed(ones - 2, FLOAT32), [1]), f"max of {length}", np.full((length, 1), -1, FLOAT32))
    b.check(target)


def test_a_long_product_keeps_its_accuracy(target):
    b, tenths = Batch(), np.full((3, 200_003), 0.1, FLOAT32)
    b.output(linear.matmul(b.feed(tenths), constant(tenths.T)), "product", np.full((3, 3), 2000.03, FLOAT32))
    b.check(target, rtol=2e-5)


def test_functions_are_within_their_bounds_and_the_same_on_every_target(target):
    sweep = np.concatenate([np.linspace(-87, 88, 40001), np.linspace(-5, 5, 40001), np.geomspace(1e-15, 1, 2001)])
    x = floats([*sweep, 89, 1e30, -110, INF, -INF, NAN])
    bounds = {"exp": (np.exp, 2), "tanh": (np.tanh, 2), "erf": (np.vectorize(math.erf), 3)}
    b = Batch()
    for name in bounds:
        b.output(apply(name, b.feed(x)), name)
    results = b.run(target)
    for (exact, ulps), actual in zip(bounds.values(), results, strict=True):
        with np.errstate(over="ignore"):
            expected = exact(x.astype(np.float64))
            np.testing.assert_array_equal(actual[-6:], expected[-6:].astype(FLOAT32))
        assert (abs(actual[:-6] - expected[:-6]) / np.spacing(abs(floats(expected[:-6])))).max() <= ulps
    np.testing.assert_array_equal(results, b.run(one_target("generic")))
