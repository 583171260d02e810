"""Integer networks take no more steps and no narrower vectors than they need. tests/kernels checks their values."""

import pytest

from crosskern.ir.dtypes import FLOAT32, INT8, INT32
from crosskern.lowering import lower
from crosskern.ops import functions as fn
from crosskern.ops import linear, quantised
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, cast, constant
from crosskern.ops.rescale import fixed_point, requantise
from crosskern.passes import optimise
from crosskern.targets import TARGETS
from tests.support.graphs import Batch


def codes(sums):
    return requantise(sums, fixed_point(0.004), -128, (-128, 127), INT8, 2**24)


def layer(b, x, channels=16, size=1, groups=1):
    w = b.constant((size, size, x.shape[-1] // groups, channels), "int8")
    return codes(quantised.conv(x, 3, w, linear.window([size] * 2), [(0, 0)] * 2, groups))


def steps(b, target):
    return lower(optimise(b.graph), TARGETS[target]).steps


@pytest.mark.parametrize("target", ["x86-avx2", "x86-avx512"])
def test_only_the_input_is_converted_to_the_multipliers_type(target):
    b = Batch()
    x = layer(b, b.input((1, 8, 8, 16), "int8"))
    summed = codes(apply("add", cast(x, INT32), cast(layer(b, x), INT32)))
    pooled = linear.pool("max", mv.concat([x, summed], -1), linear.window([2, 2]), [(0, 0)] * 2)
    b.output(layer(b, pooled), "y")
    assert [step.name for step in steps(b, target)] == ["elementwise", *["integer_dot"] * 2, "pool", "integer_dot"]


@pytest.mark.parametrize("target", ["x86-avx2", "x86-avx512", "aarch64-neon"])
def test_a_quantised_silu_is_one_vector_lookup(target):
    b = Batch()
    x = quantised.dequantize(b.input((4, 100), "int8"), constant(0.05, FLOAT32), constant(7, INT8))
    b.output(quantised.quantize(apply("multiply", x, apply(fn.sigmoid, x)), 0.03, -100, INT8), "y")
    (step,) = steps(b, target)
    assert step.name == "lookup" and step.nests[0].table is not None


def test_a_quantiser_that_undoes_its_dequantiser_is_dropped():
    b = Batch()
    x = quantised.dequantize(given := b.input((4, 100), "int8"), constant(0.05, FLOAT32), constant(7, INT8))
    b.output(quantised.quantize(x, 0.05, 7, INT8), "y")
    assert optimise(b.graph).outputs[0].node is given


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (8, 8)])
def test_eight_channels_fill_sixteen_lanes(channels, groups):
    b = Batch()
    b.output(layer(b, b.input((1, 10, 10, channels), "int8"), 8, 3, groups), "y")
    assert steps(b, "x86-avx512")[-1].nests[0].lane.extent == 16


@pytest.mark.parametrize(("depth", "kernel"), [(500, "dot"), (520, "matmul")])
def test_two_tensors_of_codes_are_multiplied_as_floats_only_while_that_is_exact(depth, kernel):
    b = Batch()
    b.output(linear.matmul(b.input((4, depth), "int8"), b.input((depth, 9), "uint8"), INT32), "y")
    assert steps(b, "x86-avx2")[-1].name == kernel
