import math
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from ml_dtypes import bfloat16

from crosskern import InputError
from crosskern.compare import Tolerance, compare
from crosskern.compare.overrides import Overrides, overrides, tolerances
from crosskern.compare.standalone import compare_nested
from tests.support.models import normal

NAN, INF = math.nan, math.inf
METHODS = ["close", "exact", "ulp", "cosine", "single-benchmark", "top-k"]
EXACT = Tolerance(0, 0)


@pytest.mark.parametrize(
    ("actual", "expected", "incorrect"),
    [
        (9.0, 8.0, 0),  # the limit is 0.5 + 8 / 16, and on it is correct
        (9.001, 8.0, 1),
        (7.0, 8.0, 0),
        (8.0, 7.0, 1),  # the expected value sets the limit
        (NAN, NAN, 0),
        (INF, INF, 0),
        (-INF, INF, 1),
        (1e308, INF, 1),
        (INF, NAN, 1),
        (NAN, INF, 1),
        (0.0, NAN, 1),
        (NAN, 0.0, 1),
        (1.7e308, -1.7e308, 1),
    ],
)
def test_one_value(actual, expected, incorrect):
    comparison = compare(np.array(actual), np.array(expected), Tolerance(1 / 16, 0.5))
    assert (comparison.incorrect, comparison.passed) == (incorrect, not incorrect)


@pytest.mark.parametrize(("size", "limit", "passed"), [(1000, 0.1, False), (1001, 0.1, True), (10**6, 0, False)])
def test_the_share_must_be_strictly_below_the_limit(size, limit, passed):
    assert compare(np.eye(1, size), np.zeros((1, size)), Tolerance(max_incorrect_percent=limit)).passed == passed


def test_no_incorrect_value_passes_at_any_limit():
    assert all(compare(np.ones(n), np.ones(n), Tolerance(max_incorrect_percent=0)).passed for n in (0, 5))


@pytest.mark.parametrize("value", [NAN, INF])
def test_one_non_finite_value_always_fails(value):
    assert not compare(np.append(np.zeros(9999), value), np.zeros(10000), Tolerance(1e300, 1e300, 100)).passed


def test_shapes_and_types_must_agree():
    expected = np.ones((1, 4), np.float32)
    for actual in (expected[0], expected.T, expected.astype(np.float64), expected[:0]):
        assert not compare(actual, expected, Tolerance(1, 1, 100)).passed


@pytest.mark.parametrize(
    ("dtype", "actual", "expected", "error"),
    [("int64", 2**60 + 1, 2**60, 1), ("int8", -128, 127, 255), ("uint8", 0, 1, 1), ("bool", True, False, 1)],
)
def test_integers_are_compared_exactly(dtype, actual, expected, error):
    comparison = compare(np.array([actual], dtype), np.array([expected], dtype), EXACT)
    assert (comparison.passed, comparison.max_error) == (False, error)


def test_names_the_worst_values_of_a_large_array_in_any_order():
    actual = np.zeros((3, 2**20), order="F")
    actual[2, 5], actual[0, 7], actual[1, :9] = 9, -8, 1
    comparison = compare(actual, np.zeros(actual.shape), EXACT)
    assert comparison.incorrect == 11
    assert [(wrong.index, wrong.actual) for wrong in comparison.worst[:3]] == [((2, 5), 9), ((0, 7), -8), ((1, 0), 1)]


def judged(actual, expected, **given):
    return compare(actual, expected, *tolerances([expected.dtype], [], [None], overrides(**given)))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16, ">f8"])
def test_no_method_passes_a_degenerate_output(method, dtype):
    expected = normal(4, 50, dtype=dtype)
    assert judged(expected.copy(), expected, method=method).passed
    for wrong in (
        np.full_like(expected, NAN),
        np.ones_like(expected),
        np.zeros_like(expected),
        expected.reshape(50, 4),
    ):
        assert not judged(wrong, expected, method=method).passed
    assert judged(expected + expected, expected, method=method).passed == (method == "top-k")


@pytest.mark.parametrize("method", METHODS)
def test_an_expected_nan_matches_itself_and_excuses_nothing(method):
    expected = np.float32([1, 5, NAN, 2, -INF])
    assert judged(expected, expected, method=method).passed
    for wrong in ([5, 1, NAN, 2, -INF], [1, 5, 0, 2, -INF], [1, 5, NAN, 2, 0]):
        assert not judged(np.float32(wrong), expected, method=method).passed


def test_exact_tells_the_zeros_apart_and_allows_no_share():
    assert not judged(np.float32([-0.0]), np.float32([0.0]), method="exact").passed
    assert judged(-np.float32([NAN]), np.float32([NAN]), method="exact").passed
    assert not judged(np.eye(1, 10**4), np.zeros((1, 10**4)), method="exact").passed


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("start", [1.0, -3.0, 0.0])
def test_ulps_are_counted_across_binades_and_zero(dtype, start):
    low = high = np.array([start], dtype)
    for _ in range(3):
        low, high = np.nextafter(low, np.array([-9], dtype)), np.nextafter(high, np.array([9], dtype))
    assert [judged(low, high, method="ulp", max_ulps=n).passed for n in (5, 6)] == [False, True]


def test_the_largest_number_is_no_neighbour_of_infinity():
    assert not judged(np.float16([65504]), np.float16([INF]), method="ulp").passed


@pytest.mark.parametrize(
    ("dtype", "precision", "error", "passed"),
    [
        (np.float32, "normal", 2**-11, True),
        (np.float32, "normal", 2**-10, False),
        (np.float32, "high", 2**-14, True),
        (np.float32, "high", 2**-13, False),
        (np.float16, "normal", 2**-7, True),
        (np.float16, "high", 2**-10, False),
        (bfloat16, "normal", 2**-6, True),
        (bfloat16, "normal", 2**-5, False),
    ],
)
def test_single_benchmark_is_absolute_below_one_and_relative_above(dtype, precision, error, passed):
    for expected, scale in ((0.5, 1), (64.0, 64)):
        actual = np.array([expected + error * scale, expected - error * scale], dtype)
        result = judged(actual, np.full(2, expected, dtype), method="single-benchmark", precision=precision)
        assert (result.passed, result.balance) == (passed, 0)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_error_balance_of_either_sign_fails(sign):
    result = judged(np.float32([0.5, -0.5]) + sign * 2**-12, np.float32([0.5, -0.5]), method="single-benchmark")
    assert (result.passed, result.incorrect, result.balance) == (False, 0, sign * 2**-12)


@pytest.mark.parametrize(
    ("actual", "expected", "k", "passed"),
    [
        ([1, 9, 3], [2, 7, 0], 1, True),
        ([1, 9, 3], [2, 7, 0], 2, False),
        ([8, 9, 0], [7, 7, 0], 2, True),
        ([9, 9, 0], [7, 6, 0], 1, False),
        ([9, 9, 0], [6, 7, 0], 1, False),
        ([3, 2, 1], [9, 5, 0], 8, True),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_top_k(actual, expected, k, passed, dtype):
    for shape in ((3,), (1, 3, 1, 1)):
        sides = (np.array(side, dtype).reshape(shape) for side in (actual, expected))
        assert judged(*sides, method="top-k", top_k=k).passed == passed


def test_top_k_follows_a_row_across_blocks():
    expected = normal(2, 2**17 + 2)
    actual, order = expected + 1, np.argsort(-expected[1])
    actual[1, order[[2, 3]]] = actual[1, order[[3, 2]]]
    assert [judged(actual, expected, method="top-k", top_k=k).incorrect for k in (2, 3)] == [0, 1]


@pytest.mark.parametrize("method", ["close", "ulp", "cosine", "top-k"])
def test_the_cap_fails_what_the_method_lets_through(method):
    actual = (expected := normal(100, 100)).copy()
    actual[3, expected[3].argmin()] -= 1
    given = {"method": method} | ({"max_incorrect_percent": 0.1} if method in ("close", "ulp") else {})
    assert [judged(actual, expected, **given, max_error=cap).passed for cap in (1.1, 0.9)] == [True, False]


@pytest.mark.parametrize("shape", [(7, 9), (3, 301, 211)])
@pytest.mark.parametrize(("order", "dtype"), [("C", "f4"), ("F", ">f4"), ("F", "f2"), ("C", "f8")])
def test_the_figures_agree_with_plain_numpy(shape, order, dtype):
    expected = np.asarray(normal(*shape), dtype, order)
    actual = np.asarray(expected + normal(*shape, seed=1) / 100, dtype, order)
    a, e = actual.astype(float), expected.astype(float)
    errors, result = abs(a - e), judged(actual, expected, atol=0.01, rtol=0.001)
    assert result.incorrect == np.count_nonzero(errors > 0.01 + 0.001 * abs(e))
    assert result.max_error == errors.max() == errors[result.max_error_index]
    assert result.max_relative_error_index == np.unravel_index((errors / abs(e)).argmax(), shape)
    assert result.max_relative_error == pytest.approx((errors / abs(e)).max())
    assert result.cosine == pytest.approx((a * e).sum() / np.linalg.norm(a) / np.linalg.norm(e), abs=1e-7)
    assert result.bias == pytest.approx((a - e).mean(), abs=1e-8)
    assert result.histogram.counts == pytest.approx(np.histogram(errors, result.histogram.edges)[0], abs=1)
    (rows, columns), cells = result.heat_map.edges, np.array(result.heat_map.cells)
    plane = errors.reshape(-1, *shape[-2:]).max(axis=0)
    peaks = [[plane[t:b, left:r].max() for left, r in pairwise(columns)] for t, b in pairwise(rows)]
    assert max(cells.shape) <= 48 and cells == pytest.approx(np.array(peaks), rel=0.01)


def test_counts_nans_and_infinities_on_each_side():
    result = judged(np.float32([NAN, NAN, INF, 1, 3]), np.float32([NAN, 1, INF, -INF, 2]))
    assert (result.actual_nans, result.actual_infinities, result.expected_nans, result.expected_infinities) == (
        2,
        1,
        1,
        2,
    )
    assert (result.bias, result.would_pass, result.histogram.infinite) == (1, None, 2)


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_the_cosine_of_extreme_values(scale):
    assert judged(np.array([3, 4.0]) * scale, np.array([4, 3.0]) * scale).cosine == pytest.approx(24 / 25)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.int8])
@pytest.mark.parametrize("shape", [(), (40, 5), (300, 300)])
def test_the_tolerance_that_would_have_passed_does(method, dtype, shape):
    expected = (20 * normal(*shape) + 1).astype(dtype)
    actual = np.asarray(expected + 9 * normal(*shape, seed=2)).astype(dtype)
    given = {"method": method, "max_error": 0.5}
    first = judged(actual, expected, **given)
    assert not first.passed and judged(actual, expected, **given | first.would_pass).passed


def test_the_tolerance_that_would_have_passed_is_tight():
    assert judged(np.float32([1.5, 20]), np.float32([1, 20]), rtol=0.25).would_pass["atol"] == pytest.approx(0.25, 0.05)
    assert judged(np.int8([9, 99]), np.int8([2, 99]), max_steps=1).would_pass == {"max_steps": 7}


@pytest.mark.parametrize(
    ("shape", "where", "words"),
    [
        ((1, 40, 40, 200), np.s_[..., 17], "one channel: index 17 of axis 3"),
        ((1, 200, 40, 40), np.s_[:, 17], "one channel: index 17 of axis 1"),
        ((1, 200, 150, 3), np.s_[:, 9], "one row: index 9 of axis 1"),
        ((1, 3, 200, 150), np.s_[..., 9], "one column: index 9 of axis 3"),
        ((200, 30), np.s_[199], "one row: index 199, the last"),
        ((20, 403), np.s_[:, -3:], "last 3 lane(s) of axis 1"),
        ((10001,), np.s_[-1], "last 1 lane(s)"),
        ((2**20 + 70,), np.s_[-6:], "last 6 lane(s)"),
        ((1, 333, 7), np.s_[0, -1, -3:], "last 3 lane(s) of the whole array"),
    ],
)
def test_a_small_share_does_not_hide_a_structured_fault(shape, where, words):
    actual = (expected := normal(*shape)).copy()
    actual[where] = 0 if len(shape) > 1 else 7
    for given in ({"max_incorrect_percent": 1}, {"method": "cosine"}):
        result = judged(actual, expected, **given)
        assert result.passed and result.heat_map and (words in result.warnings[0] or "method" in given)
        assert result.warnings


def test_a_wrong_channel_stands_out_from_scattered_errors():
    actual = (expected := normal(1, 32, 32, 400)).copy()
    actual[..., 5] += 1
    actual[normal(*actual.shape, seed=1) > 2.8] += 1
    assert "one channel: index 5" in judged(actual, expected).patterns[0].description


@pytest.mark.parametrize("inside", [np.s_[:, 1:-1, 1:-1], np.s_[:, :-1, :-1], np.s_[:, 2:-2, 2:-2]])
def test_the_border(inside):
    actual = (expected := normal(1, 30, 40, 8)) + 1
    actual[inside] = expected[inside]
    assert [(p.kind, p.axes) for p in judged(actual, expected).patterns] == [("border", (1, 2))]


def test_transpositions_factors_and_offsets():
    e = normal(1, 5, 6, 7)
    for actual, words in [
        (e.transpose(0, 3, 1, 2), "transposed, with the axes in the order [0, 3, 1, 2]"),
        (e.transpose(0, 3, 1, 2).reshape(e.shape), "transposed, with the axes in the order [0, 3, 1, 2]"),
        (e.reshape(1, 7, 5, 6).transpose(0, 2, 3, 1), "with the axes in the order [0, 3, 1, 2], they are"),
        (e / 255, "constant factor, 0.00392157"),
        (e + 0.5, "constant offset, 0.5"),
        (0 * e, "zeros"),
    ]:
        assert words in judged(actual, e).patterns[0].description
    assert "factor, 1.03" in judged(e * 1.03, e, method="cosine").warnings[0]


@pytest.mark.parametrize("shape", [(1, 10), (1, 1001), (500, 4), (1, 7, 7, 64), (1, 3, 20, 20), (4420, 2)])
def test_scattered_errors_have_no_pattern(shape):
    for seed in range(30):
        random, expected = np.random.default_rng(seed), normal(*shape, seed=seed)
        wrong = random.random(shape) < [0.0005, 0.005, 1][seed % 3]
        assert not judged(expected + wrong * normal(*shape, seed=seed + 99), expected).patterns


@pytest.mark.parametrize("method", METHODS)
def test_memory_does_not_grow_with_the_arrays(method, tmp_path):
    expected = np.tile(normal(64, 1024), (64, 1))  # 16 MB
    np.save(tmp_path / "e.npy", np.asfortranarray(expected, ">f4"))
    expected[::9] *= -1
    np.save(tmp_path / "a.npy", np.asfortranarray(expected))
    tracemalloc.start()
    try:
        verdicts = [
            compare_nested(tmp_path / x, tmp_path / "e.npy", overrides(method=method), None) for x in ("a.npy", "e.npy")
        ]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [verdict.passed for verdict in verdicts] == [False, True] and peak < 10e6


def test_a_parameter_that_no_method_reads_is_refused():
    floats, none = [np.dtype("f4")] * 2, Overrides()
    for general, own, flags in [
        (Overrides(method="cosine", rtol=0.1), None, none),
        (Overrides(method="cosine"), None, Overrides(atol=0.1)),
        (none, Overrides(method="exact", max_incorrect_percent=1), none),
        (none, None, Overrides(top_k=5)),
    ]:
        with pytest.raises(InputError, match="ignores it"):
            tolerances(floats, [general], [own, None], flags)
    rules = tolerances(floats, [Overrides(rtol=0.5, top_k=3)], [Overrides(method="top-k"), None], none)
    assert rules == [Tolerance(method="top-k", top_k=3), Tolerance(rtol=0.5)]
    assert tolerances(floats[:1], [Overrides(rtol=0.5)], [None], Overrides(method="ulp")) == [Tolerance(method="ulp")]


def test_a_method_for_the_scores_does_not_loosen_the_labels():
    rules = tolerances([np.dtype("f4"), np.dtype("i8")], [], [None, None], overrides(method="cosine", min_cosine=0.5))
    assert rules == [Tolerance(method="cosine", min_cosine=0.5), Tolerance(0, 0)]
