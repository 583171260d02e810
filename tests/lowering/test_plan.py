from itertools import combinations

import numpy as np

from crosskern.lowering import lower
from crosskern.ops import linear
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, reshape
from crosskern.passes import optimise
from crosskern.targets import TARGETS
from tests.kernels.cases import loops
from tests.support.graphs import Batch


def plan_of(b):
    return lower(optimise(b.graph), TARGETS["x86-avx2"])


def test_buffers_that_are_alive_together_do_not_overlap():
    b = Batch()
    b.output(mv.concat([reshape(apply("abs", loops(b)), [-1]) for _ in range(60)], 0), "all")
    plan, lives = plan_of(b), {}
    for time, step in enumerate(plan.steps):
        for buffer in step.buffers:
            if buffer.space == "arena":
                lives.setdefault(buffer, []).append(time)
    assert len(lives) > 30
    for x, y in combinations(lives, 2):
        if lives[x][0] <= lives[y][-1] and lives[y][0] <= lives[x][-1]:
            assert plan.offsets[x] + x.nbytes <= plan.offsets[y] or plan.offsets[y] + y.nbytes <= plan.offsets[x]
    assert max(plan.offsets[x] + x.nbytes for x in lives) <= plan.arena_size


def test_a_chain_needs_two_buffers_and_its_shared_weights_once():
    b = Batch()
    x, w = b.input((16, 16)), b.constant((16, 16))
    for _ in range(10):
        x = linear.matmul(x, w)
    b.output(x, "chain")
    plan = plan_of(b)
    assert (plan.arena_size, len(plan.weights)) == (2 * 1024, 1024)


def test_concat_and_channel_shuffle_copy_nothing():
    b = Batch()
    x = b.input((1, 5, 5, 8))
    halves = [linear.conv(x, b.constant((1, 1, 8, 8)), linear.window([1, 1]), [(0, 0)] * 2) for _ in range(2)]
    even = mv.take(mv.transpose(reshape(mv.concat(halves, 3), (25, 8, 2)), (2, 0, 1)), {0: slice(1)})
    b.output(linear.matmul(even, b.constant((8, 4))), "shuffled")
    assert [step.name for step in plan_of(b).steps] == ["dot"] * 3


def test_outputs_that_nothing_computes(target):
    b = Batch()
    x, empty = b.input((2, 3)), b.input((0, 3))
    twice = apply("add", x, x)
    for label, node in (
        ("input", x),
        ("constant", b.constant(4)),
        ("twice", twice),
        ("again", twice),
        ("empty", empty),
    ):
        b.output(node, label)
    b.output(mv.concat([empty, twice], 0), "joined", 2 * b.arrays[0])
    b.input(5)  # unused
    b.check(target)


def test_a_long_chain_does_not_overflow_the_stack():
    b = Batch()
    x = b.feed(np.arange(4), "float32")
    for _ in range(1501):
        x = apply("add", mv.take(x, {0: slice(None, None, -1)}), 1)
    b.output(x, "chain", np.float32([1504, 1503, 1502, 1501]))
    b.check(TARGETS["generic"])
