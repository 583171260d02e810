"""Winograd's convolution against the evaluator's plain sums, and the choice of the layers that get it."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from crosskern.ir.dtypes import INT32
from crosskern.ir.evaluate import evaluate
from crosskern.lowering import lower, winograd
from crosskern.network import one_target
from crosskern.ops import linear
from crosskern.ops.basic import apply, constant
from crosskern.options.switches import Options
from crosskern.passes import optimise
from crosskern.targets import TARGETS
from tests.kernels.cases import dense_window, integer_dense_window
from tests.kernels.test_properties import SEEDS
from tests.support.graphs import Batch
from tests.support.slow import is_native, slow_unless_native

X86 = TARGETS["x86-avx2"]


def kernels(b, target=X86, **options):
    return [step.name for step in lower(optimise(b.graph), target, Options(**options)).steps if step.name != "pad"]


def conv(b, x, w):
    dtype = None if x.dtype.kind == "f" else INT32
    return linear.conv(x, w, linear.window(w.shape[:-2]), [(1, 1)] * (w.rank - 2), 1, dtype)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", [dense_window, integer_dense_window])
def test_matches_the_evaluator(family, seed, target, monkeypatch):
    b, count = Batch([seed, *target.name.encode()]), 8 if is_native(target) else 3
    monkeypatch.setattr(winograd, "_WORTHWHILE", math.inf)
    monkeypatch.setattr(winograd, "CACHE", 8192)  # so that small layers have several bands
    for _ in range(count):
        b.output(family(b), family.__name__)
    for values in b.arrays:  # in floats, the tiles on this edge get plain sums
        if values.ndim > 2:
            values[:, :, : values.shape[2] // 2] = 0
    has_better = target.has_hvx or target.is_microcontroller or (target.has_byte_dot and family is integer_dense_window)
    chosen = kernels(b, target).count("winograd")
    assert chosen == 0 if has_better else chosen >= count / 2  # extreme integer weights are not exact
    b.check(target)


@pytest.mark.parametrize("threads", [1, 3])
def test_no_value_reaches_an_output_whose_window_never_held_it(threads, target, monkeypatch):
    slow_unless_native(target)
    monkeypatch.setattr(winograd, "_WORTHWHILE", math.inf)
    monkeypatch.setattr(winograd, "CACHE", 8192)
    b, intruders = Batch(), [np.nan, np.inf, -3e38, 1e8, 9999, 300]
    # The last has so many weights that threads divide its channels.
    for space, window, depth, outputs in ((19, 22), (3, 3), 13, 21), ((45,), (5,), 16, 8), ((7, 7), (3, 3), 96, 104):
        x = b.values((len(intruders) + 1, *space, depth))
        for image, intruder in zip(x, intruders, strict=False):
            image[(*(b.between(0, n - 1) for n in space), b.between(0, depth - 1))] = intruder
        x[-1, : space[0] - 2] = 0
        w = b.values((*window, depth, outputs)) / np.float32(np.sqrt(math.prod(window) * depth))
        b.output(conv(b, b.feed(x), constant(w)), f"{window}")
    assert kernels(b, target).count("winograd") == (0 if target.has_hvx else 3)
    for actual, expected in zip(b.run(target, Options(threads=threads)), evaluate(b.graph, b.arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=5e-5)
        assert (expected[-1] == 0).mean() > 0.3 and np.array_equal(actual[-1] == 0, expected[-1] == 0)


@pytest.mark.parametrize("target", ["x86-avx512"], indirect=True)
def test_threads_do_not_divide_the_channels_of_one_vector(target):
    b = Batch()
    b.output(conv(b, b.input((1, 4, 4, 768)), constant(b.values((3, 3, 768, 9)) / 83)), "y")
    assert kernels(b, target, threads=8) == ["winograd"]
    b.check(target, options=Options(threads=8))


def test_an_outlier_counts_by_what_its_channel_adds_to_the_results():
    """Beside channels that are a million times larger, and have weights to match, it hardly shows in the data."""
    b, scales = Batch(), np.float32([1e6, 1] * 16)
    x = b.values((1, 28, 28, 32)) * scales
    x[0, 13, 13, 1] = 1e5
    b.output(conv(b, b.feed(x), constant(b.values((3, 3, 32, 32)) / scales[:, None] / 17)), "y")
    assert kernels(b) == ["winograd"]
    b.check(one_target("native"), atol=5e-5)


def test_designed_filters_keep_what_their_plain_sums_guarantee():
    b, shape = Batch(), (3, 3, 32, 32)
    mask, sparse = b.random.random((1, 28, 28, 32)) < 0.99, b.values((1, 28, 28, 32))
    sparse[:, 9:19, 9:19, :16] = 0
    counts = sliding_window_view(np.pad(mask, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    signs, halves = b.random.choice([-1, 1], shape), b.values(shape)
    halves[:, :, 16:, :16] = halves[:, :, :16, 16:] = 0
    blur = b.random.random(shape, np.float32) ** 20
    b.output(conv(b, b.feed(mask, "f"), constant(np.ones(shape, "f"))), "a count")
    b.output(conv(b, b.feed(mask, "f"), constant(signs.astype("f"))), "a count with signs")
    b.output(conv(b, b.feed(sparse), constant(halves)), "two layers side by side")
    b.output(apply("sqrt", conv(b, b.feed(sparse**2 * (abs(sparse) > 2.5)), constant(blur))), "a blur of squares")
    count, signed, side_by_side, root = b.run(one_target("native"))
    assert (count == counts.sum((3, 4, 5))[..., None]).all()
    assert np.array_equal(signed, np.einsum("nyxcij,ijco->nyxo", counts.astype(int), signs))
    assert not side_by_side[:, 10:18, 10:18, :16].any()
    np.testing.assert_allclose(root, evaluate(b.graph, b.arrays)[3], rtol=1e-5)


@pytest.mark.parametrize("target", ["x86-avx2", "aarch64-neon"], indirect=True)
def test_integers_are_exact_at_their_extremes(target):
    """Wherever the scaled sums or weights would not fit, a layer gets fewer points or none."""
    b = Batch()
    for channels, weight in [(16, -128), (16, 127), (32, 255), (112, 127), (128, -128)]:
        for pattern in np.ones((3, 3)), np.outer([1, -1, 1], [1, -1, 1]):
            w = constant(np.broadcast_to(weight * pattern[..., None, None], (3, 3, channels, 16)), np.dtype("int16"))
            codes = np.full((1, 16, 16, channels), 255)
            codes[:, 8:] *= np.arange(16)[:, None] % 2
            b.output(conv(b, b.feed(codes, "uint8"), w), f"{channels} of {weight}")
    assert "winograd" in kernels(b)
    b.check(target)


def test_it_is_chosen_by_its_gain_and_can_be_turned_off():
    b = Batch()
    b.output(conv(b, b.input((1, 28, 28, 32)), b.constant((3, 3, 32, 32))), "gains")
    b.output(conv(b, b.input((1, 1, 1, 32)), b.constant((3, 3, 32, 32))), "has one pixel")
    b.output(conv(b, b.input((1, 28, 28, 32)), constant(np.full((3, 3, 32, 32), np.inf, "f"))), "is not finite")
    assert kernels(b) == ["winograd", "dot", "dot"]
    assert kernels(b, winograd=False) == kernels(b, optimize="size") == ["dot"] * 3


@pytest.mark.parametrize(
    ("extents", "room", "points"),
    [((48,), 6, [0]), ((24, 48, 24), 7, [0, 16, 0]), ((48, 48, 48), 27, [16, 16, 16]), ((48, 48), 54, [36, 36])],
)
def test_the_weights_grow_by_no_more_than_the_limit(extents, room, points, monkeypatch):
    """`room` is in points beyond the window's nine. Layers that gain alike share it."""
    b = Batch()
    for extent in extents:
        b.output(conv(b, b.input((1, extent, extent, 64)), b.constant((3, 3, 64, 64))), f"{extent}")
    monkeypatch.setattr(winograd, "_MAX_GROWTH", 4 * room * 64 * 64)
    graph = optimise(b.graph)
    chosen = winograd.choose(graph, X86)
    taken = [math.prod(chosen[o.node].points) if o.node in chosen else 0 for o in graph.outputs]
    assert taken == points
