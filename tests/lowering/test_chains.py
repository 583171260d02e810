"""Chains of steps that run a row at a time, and the memory that they save."""

import numpy as np
import pytest

from crosskern.lowering import lower, schedule
from crosskern.ops import linear, reductions
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply
from crosskern.options.switches import Options
from crosskern.passes import optimise
from crosskern.targets import TARGETS
from tests.kernels.test_properties import SEEDS
from tests.support.chains import chains_of_at_most
from tests.support.graphs import Batch

BANDED = Options(banding="on", winograd=False)


def conv(b, x, outputs, size=3, stride=1, groups=1, dilation=1, pads=None):
    window = linear.window([size] * 2, [stride] * 2, [dilation] * 2)
    weights = apply("multiply", b.constant((size, size, x.shape[-1] // groups, outputs)), 0.2)
    pads = pads or [(size // 2 * dilation,) * 2] * 2
    return apply("max", linear.conv(x, weights, window, pads, groups), -0.5)


def network(b):
    """Windows, branches that meet again, and tensors that are joined along each axis."""
    x = b.input((b.pick(1, 1, 1, 3), b.between(9, 26), b.between(3, 7), b.pick(1, 3, 4)))
    layers = (
        lambda: conv(b, x, b.between(1, 6), b.pick(1, 2, 3, 5), b.pick(1, 1, 2, 3)),
        lambda: conv(b, x, x.shape[-1], groups=x.shape[-1], dilation=b.pick(1, 2)),
        lambda: conv(b, x, 3, pads=[tuple(b.between(0, 4, 2)), (1, 1)]) if x.shape[1] > 2 else x,
        lambda: apply("add", x, conv(b, conv(b, x, 2), x.shape[-1])),
        lambda: apply("add", conv(b, x, 4, 1, 2), conv(b, x, 4, 3, 2)),
        lambda: mv.concat([x, conv(b, x, x.shape[-1], b.pick(1, 3))], b.pick(1, 2, 3, 3)),
        lambda: linear.pool("max", x, linear.window([2, 2], [b.pick(1, 2), 1]), [(0, 1)] * 2),
        lambda: apply("subtract", x, reductions.reduce("max", x, [b.pick(1, 2, 3)])),
        lambda: mv.take(x, {1: b.pick(slice(None, None, -1), slice(x.shape[1] // 3, None), slice(None, None, 2))}),
    )
    for _ in range(b.between(3, 6)):
        x = b.pick(*layers)()
        if not b.between(0, 7):
            b.output(x, "a link")
    b.output(conv(b, x, 2, 1), "the end")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("longest", [3, 40])
def test_chains_match_the_evaluator(longest, seed, monkeypatch):
    b, target = Batch([seed, longest]), TARGETS["generic"]
    for _ in range(8):
        network(b)
    monkeypatch.setattr(schedule, "with_chains", chains_of_at_most(longest))
    chains = lower(optimise(b.graph), target, BANDED).chains
    assert sum(bool(chain.windows) for chain in chains) > 3 and (longest > 3 or any(x.overlap for x in chains))
    b.check(target, options=BANDED)


def stack(b, shape, depth):
    x = b.input(shape)
    for _ in range(depth):
        x = conv(b, conv(b, x, shape[-1], groups=shape[-1]), shape[-1], 1)
    b.output(reductions.reduce("add", x, [1, 2]), "sums")
    return optimise(b.graph)


def test_layers_run_in_place_without_stored_padding():
    b = Batch()
    graph, tensor, row = stack(b, (1, 40, 6, 4), 14), 40 * 6 * 4 * 4, 8 * 4 * 4
    whole, banded = (lower(graph, TARGETS["cortex-m4"], Options(banding=x)) for x in ("off", "auto"))
    assert whole.arena_size > 2 * tensor and not whole.chains
    assert banded.live_size <= banded.arena_size < tensor + 8 * row
    b.check(TARGETS["generic"], options=Options(banding="on", threads=2))


def test_only_the_steps_at_the_peak_are_chained():
    b = Batch()
    x = conv(b, conv(b, b.input((1, 64, 16, 3)), 16), 2, stride=2)
    for _ in range(3):
        x = conv(b, x, 1, stride=2)
    b.output(x, "small")
    plan = lower(optimise(b.graph), TARGETS["cortex-m0"])
    assert plan.arena_size < 64 * 16 * 16 * 4 / 8 and not plan.steps[-1].band


@pytest.mark.parametrize("name", TARGETS)
def test_only_microcontrollers_have_chains_by_default(name):
    assert bool(lower(stack(Batch(), (1, 20, 6, 4), 2), TARGETS[name]).chains) == name.startswith("cortex-m")


def test_every_row_of_every_tensor_can_be_found_once():
    plan = lower(stack(Batch(), (1, 20, 6, 4), 2), TARGETS["cortex-m4"])
    for store in plan.stores:
        pieces = plan.pieces(store)
        assert np.concatenate([piece.elements for piece in pieces]).tolist() == [*range(store.view.buffer.size)]
        assert all(piece.start + len(piece.elements) <= piece.buffer.size for piece in pieces)
