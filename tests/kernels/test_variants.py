"""The forms that kernels take only for some sizes: each test checks that its form is chosen, and then the values."""

import numpy as np
import pytest

from crosskern.ir import expr
from crosskern.ir.dtypes import INT8, INT32
from crosskern.lowering import kernels, lower
from crosskern.ops import functions as fn
from crosskern.ops import linear, reductions
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, constant, reshape
from crosskern.options.switches import Options
from crosskern.passes import optimise
from tests.support.graphs import Batch

on_x86 = pytest.mark.parametrize("target", ["x86-avx2", "x86-avx512"], indirect=True)
on_avx512 = pytest.mark.parametrize("target", ["x86-avx512"], indirect=True)
DIRECT = Options(winograd=False)


def nests(b, target):
    return [nest for step in lower(optimise(b.graph), target, DIRECT).steps for nest in step.nests if nest.kernel]


@on_x86
def test_channels_that_end_in_half_a_vector_take_two_taps_at_once(target):
    """An infinity stays one: the zero weight that fills an odd run never meets data."""
    b, half = Batch(), target.lanes // 2
    for channels, size, depth in (half, 3, 5), (3 * half, 5, 3), (3 * half - 1, 1, 64), (half, 1, 2500):
        x = b.values((1, 6, 31, depth))
        x[0, 2, 9, -1], x[0, 4, 20, 0] = np.inf, -np.inf
        w = constant(b.values((size, size, depth, channels)) / np.float32(np.sqrt(depth)))
        y = linear.conv(b.feed(x), w, linear.window([size] * 2), [(0, 0)] * 2)
        b.output(apply("add", y, b.constant((channels,))), f"{channels} channels of {size}x{size}x{depth}")
    assert [nest.kernel.parameters[0] for nest in nests(b, target)] == ["Paired"] * 4
    b.check(target, options=DIRECT)


@on_avx512
def test_windows_go_down_a_wide_image(target, monkeypatch):
    monkeypatch.setattr(kernels, "_MAX_COVERED", 0)
    b, window = Batch(), linear.window([3, 5], [2, 1])
    x = b.input((2, 9, 29, 40))
    b.output(linear.conv(x, b.constant((3, 5, 1, 40)), window, [(1, 1), (2, 2)], 40), "depthwise")
    b.output(linear.pool("max", x, window, [(0, 0)] * 2), "pool")
    assert [nest.loops[-1].axis.extent for nest in nests(b, target)] == [5, 4]
    b.check(target)


def test_a_long_epilogue_runs_in_a_loop(target):
    b = Batch()
    b.output(apply(fn.gelu, linear.matmul(b.input((23, 9)), b.constant((9, 35)))), "floats")
    sums = linear.matmul(b.input((23, 9), "uint8"), b.constant((9, 16), "int8"), INT32)
    for _ in range(4):
        sums = apply("high_multiply", sums, constant(2**31 - 1 - np.arange(16) * 2**24, INT32))
    b.output(apply(lambda v: expr.narrow(fn.clip(v & 511, 5, 100), INT8), sums), "codes")
    assert target.has_hvx or target.is_microcontroller or all(nest.kernel.rows_at_once for nest in nests(b, target))
    b.check(target)


def test_near_elements_are_gathered_and_scattered(target):
    b = Batch()
    for stride in 2, 3, 4:
        parts = [apply("tanh", mv.take(b.input((37 * stride,)), {0: slice(n, None, stride)})) for n in range(stride)]
        b.output(mv.stack(parts, -1), f"stride {stride}")
    b.check(target)


@pytest.mark.parametrize("op", ["max", "min"])
def test_an_extreme_of_a_view_is_one_run_through_memory(op, target):
    b = Batch()
    for dtype in "float32", "int32":
        heads = reshape(mv.transpose(b.input((3, 7, 20), dtype), (1, 0, 2)), (7, 60))
        b.output(reductions.reduce(op, heads, [0, 1]), dtype)
    *_, last = lower(optimise(b.graph), target).steps
    (run,) = (e.args[1] for e in expr.walk(last.nests[0].value) if e.op == "reduce")
    assert run.extent == 420 and (last.nests[0].lane is run or target.lanes == 1)
    b.check(target)


@on_avx512
def test_a_single_row_reads_its_weights_in_streams(target):
    b = Batch()
    for weights in b.constant((132, 150)), b.input((2, 64, 40)):
        b.output(linear.matmul(b.input((1, weights.shape[-2])), weights), f"{weights.shape}")
    assert all(nest.kernel.parameters[-1].startswith("Tap<4,") for nest in nests(b, target))
    b.check(target)


@on_avx512
def test_depthwise_bytes_are_interleaved_two_vectors_at_a_time(target):
    b = Batch()
    for height, channels in (2, 17), (3, 32), (4, 56), (5, 63), (7, 72):
        x, w = b.input((1, height + 1, 12, channels), "uint8"), b.constant((height, 3, 1, channels), "int8")
        b.output(linear.conv(x, w, linear.window([height, 3]), [(0, 0)] * 2, channels, INT32), f"{height} rows")
    assert [nest.loops[-1].tile for nest in nests(b, target)] == [32] * 5
    b.check(target)
