"""Weights that stay narrow. The evaluator, on the graph from before any pass, is the oracle."""

import numpy as np
import pytest

from crosskern.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT64
from crosskern.lowering import lower
from crosskern.ops import linear, quantised
from crosskern.ops import movement as mv
from crosskern.ops.basic import constant, reshape
from crosskern.options.switches import Options
from crosskern.passes import optimise
from crosskern.targets import TARGETS
from tests.kernels.cases import epilogue
from tests.support.graphs import Batch

SMALL = Options(optimize="size")
# The bits of a code, the block (0 for a whole channel), and whether each has a zero point of its own.
FORMS = {
    "int4": (4, 32, False),
    "int4 with zero points": (4, 16, True),
    "int2": (2, 48, True),
    "int8 by channel": (8, 0, True),
    "int8": (8, 20, False),
    "float16": FLOAT16,
    "bfloat16": BFLOAT16,
}


def rows_of(b, form, channels, depth):
    """A constant `[channels, depth]`, as a model would have it."""
    if not isinstance(FORMS[form], tuple):
        return constant((b.values((channels, depth)) / 8).astype(FORMS[form]).astype(FLOAT32))
    bits, block, has_zeros = FORMS[form]
    shape = channels, -(-depth // (block or depth)), 1
    codes = b.random.integers(0, 2**bits, (*shape[:2], block or depth), np.uint8)
    zeros = b.random.integers(0, 2**bits, shape, np.uint8) if has_zeros else np.uint8(2 ** (bits - 1))
    real = quantised.dequantize(constant(codes), constant(b.values(shape) / 2 ** (bits + 2)), constant(zeros))
    return mv.take(reshape(real, (channels, -1)), {1: slice(depth)})


def product(b, form, rows):
    depth, channels = b.pick((64, 70), (99, 48), (530, 9), (131, 33))
    x = mv.matrix_transpose(b.input((depth, rows))) if b.between(0, 3) == 0 else b.input((rows, depth))
    return epilogue(b, linear.matmul(x, mv.matrix_transpose(rows_of(b, form, channels, depth))))


def convolution(b, form):
    w = reshape(mv.matrix_transpose(rows_of(b, form, 35, 3 * 2 * 21)), (3, 2, 21, 35))
    return epilogue(b, linear.conv(b.input((1, 6, 7, 21)), w, linear.window((3, 2), (2, 1), (1, 1)), [(1, 1), (0, 1)]))


def looked_up(b, table):
    return mv.gather(table, b.feed([[0, table.shape[0] - 1, 17], [5, -2, 5]], INT64), 0)


def kernels(b, target, options):
    return [step.name for step in lower(optimise(b.graph, options), target, options).steps]


def test_each_form_in_each_kind_of_layer(target):
    b = Batch(list(target.name.encode()))
    for form in FORMS:
        b.output(product(b, form, b.pick(1, 1, 2, 5, 8)), form)
        b.output(product(b, form, b.pick(9, 20)) if b.between(0, 2) else convolution(b, form), form)
        b.output(looked_up(b, rows_of(b, form, 70, 67)), form)
    names = kernels(b, target, SMALL)
    assert names.count("coded_dot") >= len(FORMS)
    assert target.is_microcontroller or names.count("coded_panels") == len(FORMS)
    b.check(target, options=SMALL)


def test_every_finite_float16_is_unpacked_exactly(target):
    values = np.arange(2**16, dtype=np.uint16).view(FLOAT16).astype(FLOAT32)
    weights, b = values[np.isfinite(values)].reshape(2, -1), Batch()
    for rows in (2, 10):
        picks = np.eye(2, dtype=FLOAT32)[np.arange(rows) % 2]
        b.output(linear.matmul(b.feed(picks), constant(weights)), "product", weights[np.arange(rows) % 2])
    assert "dot" not in kernels(b, target, Options())
    b.check(target, rtol=0, atol=0)


@pytest.mark.parametrize("target", ["generic"], indirect=True)
def test_threads_and_chains_change_no_bit(target):
    b = Batch()
    for rows in (1, 30):
        hidden = linear.matmul(b.input((rows, 384)), mv.matrix_transpose(rows_of(b, "int4", 260, 384)))
        b.output(linear.matmul(hidden, mv.matrix_transpose(rows_of(b, "float16", 70, 260))), "layers")
    plain = b.run(target)
    assert any(step.thread is not None for step in lower(optimise(b.graph), target, Options(threads=2)).steps)
    for actual, expected in zip(b.run(target, Options(threads=2, banding="on")), plain, strict=True):
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("name", ["x86-avx2", "aarch64-neon", "hexagon-hvx", "cortex-m4"])
@pytest.mark.parametrize(
    ("form", "size"), [("int4", 0.5 + 4 / 32), ("int8 by channel", 1 + 5 / 128), ("bfloat16", 2), ("float32", 4)]
)
def test_tied_weights_are_stored_once_and_at_their_width(form, size, name):
    b = Batch()
    table = b.constant((320, 128)) if form == "float32" else rows_of(b, form, 320, 128)
    b.output(linear.matmul(looked_up(b, table), mv.matrix_transpose(table)), "logits")
    b.output(linear.matmul(b.input((40, 128)), mv.matrix_transpose(table)), "prompt")
    assert 0 <= len(lower(optimise(b.graph), TARGETS[name]).weights) - size * table.size <= 1024


@pytest.mark.parametrize("target", ["generic"], indirect=True)
def test_tied_floats_and_what_cannot_stay_narrow(target):
    b = Batch()
    table = b.constant((150, 120))
    b.output(linear.matmul(looked_up(b, table), mv.matrix_transpose(table)), "tied")
    b.output(linear.matmul(b.input((11, 120)), mv.matrix_transpose(table)), "tied, with many rows")
    b.output(linear.matmul(b.input((1, 150)), rows_of(b, "int8 by channel", 150, 120)), "a scale for each tap")
    b.output(linear.matmul(b.input((1, 5000)), mv.matrix_transpose(rows_of(b, "int4", 1, 5000))), "one channel")
    infinite = np.ones((120, 150), FLOAT32) + 2**-10
    infinite[7, 3] = np.inf
    b.output(linear.matmul(b.input((1, 120)), constant(infinite)), "an infinite float16")
    b.check(target)
