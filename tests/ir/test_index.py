import numpy as np
import pytest

from crosskern.ir.dtypes import FLOAT32
from crosskern.ir.evaluate import static_value
from crosskern.ir.index import affine, axes, axis, dense_strides, reshaped
from crosskern.ops.basic import compute, placeholder


def formula(seed, variables):
    """The same random arithmetic, on indices or on arrays."""
    random, values = np.random.default_rng(seed), list(variables)
    for _ in range(8):
        a, b = (values[i] for i in random.integers(len(values), size=2))
        n, m = random.choice([1, 2, 3, 4, 6, 12], 2).tolist()
        values.append([a * n + b, a - b * n + m, a // n, a % n, a // n * n * m + a % n * m][random.integers(5)])
    return values[-1]


def test_simplifying_keeps_values_and_bounds():
    shape = (5, 6, 12)
    for seed in range(600):
        expected = formula(seed, np.indices(shape))
        np.testing.assert_array_equal(static_value(compute(shape, lambda *i, seed=seed: formula(seed, i))), expected)
        index = formula(seed, axes(shape))
        assert index.low <= expected.min() and expected.max() <= index.high


def test_a_reshape_there_and_back_leaves_no_division():
    i = axis(120)
    flat = affine(zip(reshaped([i], (120,), (2, 3, 4, 5)), dense_strides((2, 3, 4, 5)), strict=True))
    assert flat is i


def test_a_load_that_may_leave_its_tensor_cannot_be_written():
    with pytest.raises(IndexError):
        compute([4], lambda i: placeholder([4], FLOAT32).at(i + 1))
