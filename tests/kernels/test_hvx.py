"""What the shared families do not reach on 128-byte vectors, against the NumPy evaluator."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from crosskern.ir import expr
from crosskern.ir.dtypes import INT8, INT16, INT32, UINT8
from crosskern.lowering import lower
from crosskern.ops import linear, quantised, rescale
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, cast, constant
from crosskern.passes import optimise
from tests.support.graphs import Batch

pytestmark = pytest.mark.parametrize("target", ["hexagon-hvx"], indirect=True)


@pytest.fixture(autouse=True)
def _small_stack_frames(monkeypatch):
    """A thread on a DSP has little stack."""
    monkeypatch.setenv("CXXFLAGS", "-Werror -Wframe-larger-than=4096")


def check(b, target, *kernels):
    """These kernels are used, all arithmetic is on HVX, and none of it reads the caller's memory."""
    steps = lower(optimise(b.graph), target).steps
    offloaded = [step for step in steps if step.unit == target]
    assert {step.name for step in offloaded} >= set(kernels)
    assert {step.name for step in steps if step.unit != target} <= {"copy", "pad", "concat"}
    assert {x.space for step in offloaded for x in step.buffers if not step.writes(x)} <= {"arena", "weights"}
    b.check(target)


def test_windows_around_the_width_of_a_vector(target):
    b = Batch()
    for channels, stride, dtype in (
        (40, 1, INT8),
        (42, 2, UINT8),
        (64, 1, UINT8),
        (65, 1, INT8),
        (128, 2, INT8),
        (129, 1, UINT8),
        (300, 1, INT8),
    ):
        x, window, pads = b.input((1, 2, 7, channels), dtype), linear.window([2, 3], [1, stride]), [(0, 0), (1, 1)]
        b.output(quantised.conv(x, 3, b.constant((2, 3, 1, channels), INT16), window, pads, channels), "depthwise")
        b.output(linear.pool("max", x, window, pads), "max")
        b.output(linear.pool("add", cast(x, INT32), window, pads), "sum")
    check(b, target, "byte_depthwise", "byte_pool")


def test_a_register_that_only_the_next_trip_of_a_loop_reads(target, monkeypatch):
    """Each tile's sums start from one pair of zero vectors. LLVM's RDF passes let the first tile overwrite it."""
    monkeypatch.setenv("CXXFLAGS", "-Werror")  # the long form of requantisation spills more
    b, window = Batch(), linear.window([3, 3])
    sums = quantised.conv(
        b.input((1, 24, 24, 192), INT8), -128, b.constant((3, 3, 1, 192), INT8), window, [(1, 1)] * 2, 192
    )
    factors = np.append(b.random.uniform(0.001, 0.004, 191), 0.6)
    codes = rescale.requantise(sums, rescale.fixed_point(factors), -128, (-128, 127), INT8, 2**20)
    b.output(linear.matmul(codes, b.constant((192, 32), INT8), INT32), "projected")
    check(b, target, "byte_depthwise")


def test_products_that_are_not_of_bytes(target):
    b, window = Batch(), linear.window([3])
    b.output(linear.matmul(b.input((3, 37), INT16), b.constant((37, 45), INT8), INT32), "16-bit data")
    for dtype in (INT8, UINT8):
        x = b.input((1, 6, 35), dtype)
        for low, high in ((-128, 128), (-256, 0), (0, 256), (-(2**15), 2**15 - 1)):  # one more than a byte holds
            weights = b.random.choice([low, high, 1], (3, 35, 33))
            b.output(quantised.conv(x, 0, constant(weights, INT16), window, [(0, 0)]), f"{low} to {high}")
        b.output(linear.matmul(x, b.input((1, 35, 40), dtype), INT32), "weights from an input")
    check(b, target, "integer_dot", "matmul")


def test_data_at_every_alignment(target):
    b = Batch()
    for start in range(4):
        x = mv.take(b.input((3, 24), INT8), {1: slice(start, start + 17 + start)})
        b.output(quantised.matmul(x, 0, b.constant((x.shape[1], 1 + start), INT8)), f"from {start}")
    check(b, target, "byte_dot")


def test_binary_convolutions_of_several_vectors(target):
    b = Batch()
    for outputs in (128, 129, 300):
        x, signs = b.feed(b.between(0, 3, (1, 5, 90)), UINT8), b.random.choice([-1, 1], (2, 90, outputs))
        sums = linear.conv(x, constant(signs, INT8), linear.window([2]), [(0, 0)], 1, INT32)
        b.output(replace(sums, kind=replace(sums.kind, span=(0, 3))), f"{outputs} channels")
    check(b, target, "binary")


def test_a_store_leaves_its_neighbours_alone(target):
    """Rows of an odd length start at every place in a vector, between values that were written before them."""
    b = Batch()
    for dtype in (INT8, INT16, INT32):
        for width in (4, 31, 32, 36):
            before = b.input((130, 1 + width % 2), dtype)  # the scalar core copies it first
            inner = apply("max", b.input((130, width), dtype), b.constant([width], dtype))
            b.output(mv.concat([before, inner], 1), f"{width} of {dtype}")
    check(b, target, "concat")


def test_the_rounding_multiply(target):
    b = Batch()
    edges = [0, 1, -1, 2**15, 2**16 - 1, -(2**16), 2**30, -(2**30), 2**31 - 1, 1 - 2**31, *b.values([54], INT32)]
    x, y = (b.feed(grid, INT32) for grid in np.meshgrid([-(2**31), *edges], edges))
    b.output(apply("high_multiply", x, y), "product")
    b.output(apply(lambda p, q: expr.call("shift_right", p, q) + expr.call("leading_zeros", p), x, y), "bits")
    check(b, target, "elementwise")


def test_a_product_wraps_before_it_is_shifted(target):
    """LLVM's HexagonVectorCombine took these for fixed-point products, which keep their high bits."""
    b = Batch()
    for dtype, factor, bits in product((UINT8, INT16, INT32), (-861084160, 40503), (15, 16, 31)):
        x = cast(b.input((70,), dtype), INT32)
        b.output(apply(lambda v, m=factor, n=bits: expr.call("shift_right", (v & 65535) * m, n) + v, x), "shifted")
    check(b, target)
