"""Bounds that are taken a block of rows at a time, against NumPy on the whole."""

import numpy as np

from crosskern.ops.basic import apply, placeholder
from crosskern.ops.linear import matmul
from crosskern.ops.movement import matrix_transpose
from crosskern.ops.reductions import reduce
from crosskern.sensitivity import blocks
from crosskern.sensitivity.bounds import Bounds, exactly
from tests.support.models import normal


def test_blocks_give_the_bounds_of_the_whole(monkeypatch):
    values = normal(2, 37, 8) / 2
    x = placeholder(values.shape, values.dtype)
    terms = apply("exp", matmul(x, matrix_transpose(x)))
    read = matmul(apply("divide", terms, reduce("add", terms, [2])), x)
    result = apply("subtract", read, reduce("max", x, [1]))
    whole = Bounds(result, {x: exactly(values)}, True).range
    monkeypatch.setattr(blocks, "_MOST", 100)
    assert len(blocks.in_blocks(result, {x}, True).operands) > 3
    parts = Bounds(result, {x: exactly(values)}, True).range
    np.testing.assert_allclose([parts.low, parts.high], [whole.low, whole.high], rtol=1e-6, atol=1e-7)
    weights = np.exp(values @ values.swapaxes(1, 2).astype(float))
    exact = weights / weights.sum(2, keepdims=True) @ values - values.max(1, keepdims=True)
    assert (parts.low <= exact).all() and (exact <= parts.high).all() and parts.width.max() < 1e-3
