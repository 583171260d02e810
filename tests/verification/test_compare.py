import math

import numpy as np
import pytest

from crosskern.verification.compare import Tolerance, compare

NAN, INF = math.nan, math.inf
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
