"""Winograd's convolution against the evaluator's plain sums, and the choice of the layers that get it."""

import math

import numpy as np
import pytest

from crosskern.ir.dtypes import INT32
from crosskern.lowering import lower, winograd
from crosskern.ops import linear
from crosskern.ops.basic import constant
from crosskern.passes import Options, optimise
from crosskern.targets import TARGETS
from tests.kernels.cases import dense_window, integer_dense_window
from tests.kernels.test_properties import SEEDS
from tests.support.graphs import Batch
from tests.support.slow import is_native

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
    has_better = target.has_hvx or (target.has_byte_dot and family is integer_dense_window)
    chosen = kernels(b, target).count("winograd")
    assert chosen == 0 if has_better else chosen >= count / 2  # extreme integer weights are not exact
    b.check(target)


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
