"""The narrow types against ml_dtypes, which shares no code with the generated codec."""

import ml_dtypes
import numpy as np
import pytest

from crosskern.ir.dtypes import CARRIERS, E8M0, FLOAT16, FLOAT32, FLOAT64, INT32
from crosskern.ir.evaluate import evaluate
from crosskern.ops.basic import cast
from crosskern.ops.movement import pad, transpose
from crosskern.passes import optimise
from tests.support.graphs import Batch


def every_value(dtype):
    width = (ml_dtypes.finfo if CARRIERS[dtype] == FLOAT32 else ml_dtypes.iinfo)(dtype).bits
    return np.arange(1 << width).astype(f"uint{8 * dtype.itemsize}").view(dtype)


def hard_values(dtype):
    """Each value, each tie and the floats beside them; and beyond both ends."""
    values = np.unique(every_value(dtype).astype(FLOAT32).astype(FLOAT64))
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [np.inf, np.nan, 1e-44, 3.4e38]]).astype(FLOAT32)
    points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return points[points >= 2.0**-126] if dtype == E8M0 else np.concatenate([points, -points])


@pytest.fixture(scope="module")
def casts():
    b = Batch()
    with np.errstate(all="ignore"):
        for dtype, carrier in CARRIERS.items():
            b.output(cast(b.feed(every_value(dtype)), carrier), f"from {dtype}", every_value(dtype).astype(carrier))
            x = hard_values(dtype) if carrier == FLOAT32 else np.arange(-40, 41, dtype=INT32)
            for part in np.array_split(x, -(-len(x) // 2**16)):  # each fits a microcontroller
                b.output(cast(b.feed(part), dtype), f"to {dtype}", part.astype(dtype))
        ties = hard_values(FLOAT16)[::7].astype(FLOAT64)
        wide = np.concatenate([ties * (1 + 1e-12), ties * (1 - 1e-12), [1e300]])
        b.output(cast(b.feed(wide), FLOAT16), "rounded once", wide.astype(FLOAT16))
    x = b.values((3, 5), FLOAT16)
    b.output(
        pad(transpose(b.feed(x), (1, 0)), [(1, 0), (0, 2)], 1.5),
        "moved",
        np.pad(x.T, [(1, 0), (0, 2)], constant_values=1.5),
    )
    return b


def assert_same_bits(b, results):
    """But for those of a NaN."""
    for port, actual, expected in zip(b.outputs, results, b.expected.values(), strict=True):
        assert actual.dtype == expected.dtype, port.name
        with np.errstate(all="ignore"):
            is_nan = np.isnan(expected.astype(FLOAT32))
            assert np.array_equal(np.isnan(actual.astype(FLOAT32)), is_nan), port.name
        bits = f"uint{8 * actual.itemsize}"
        np.testing.assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan], port.name)


def test_in_the_evaluator(casts):
    for graph in (casts.graph, optimise(casts.graph)):
        assert_same_bits(casts, evaluate(graph, casts.arrays))


def test_compiled(casts, target):
    assert_same_bits(casts, casts.run(target))
