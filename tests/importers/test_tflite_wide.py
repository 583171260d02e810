"""Models with int16 activations against LiteRT's reference kernels. Every code must be identical."""

import os
import zlib
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from crosskern.errors import InputError
from crosskern.importers import load_graph
from crosskern.importers.tflite import tensors
from crosskern.ir import kinds
from crosskern.ir.dtypes import INT32
from crosskern.ir.evaluate import evaluate
from crosskern.network import build
from tests.support import tflite_wide_cases as cases
from tests.support.graphs import Batch, assert_matches
from tests.support.slow import slow, slow_unless_native
from tests.support.tflite_cases import same
from tests.support.tflite_models import Op, Tensor, fixed, given, inputs_of, run_reference, serialise
from tests.support.tflite_wide_cases import WITHOUT_KERNELS, WideDraw, deep, uneven

SEEDS = int(os.environ.get("CROSSKERN_SEEDS", 1))
LAYERS = ("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")

# By the operator's name, and what is special about the case.
CASES = {name: case for name, case in cases.CASES.items() if name not in WITHOUT_KERNELS} | {
    **{f"{name} just within 32 bits": partial(deep, depth=510) for name in LAYERS},
    **{f"{name} just beyond 32 bits": partial(deep, depth=516) for name in LAYERS},
    **{f"{name} in padded runs": partial(deep, depth=6 * 211) for name in LAYERS},
    **{f"{name} that wraps": partial(deep, depth=1200, sums=cases.INT32) for name in ("CONV_2D", "FULLY_CONNECTED")},
    "CONV_2D with tiny factors": partial(uneven, exponents=(-32, -2)),
    "CONV_2D with large factors": partial(uneven, exponents=(-10, 3)),
}


def load(op, folder):
    (folder / "model.tflite").write_bytes(serialise([op]))
    return load_graph(folder / "model.tflite", {})


def arrays_of(op):
    return [tensor.data for tensor in inputs_of([op])]


def draw(label, seed, folder):
    """A graph, its inputs, and what the reference makes of them."""
    op = CASES[label](label.split()[0], WideDraw([seed, zlib.crc32(label.encode())]))
    return load(op, folder), arrays_of(op), run_reference(serialise([op]), arrays_of(op))[0]


@pytest.mark.parametrize("label", CASES)
def test_the_evaluator(label, tmp_path):
    for seed in range((1 if label in tensors.CONVERTERS or " " in label else 4) * SEEDS):
        graph, arrays, expected = draw(label, seed, tmp_path)
        for actual, wanted in zip(evaluate(graph, arrays), expected, strict=True):
            assert_matches(actual, wanted, f"seed {seed}", 0, 0)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_generated_code(seed, target, tmp_path):
    slow_unless_native(target)
    batch = Batch()
    for label in (label for label in CASES if label not in tensors.CONVERTERS):
        batch.include(*draw(label, seed, tmp_path), label)
    batch.check(target, 0, 0)


@pytest.mark.parametrize("name", cases.MICRO)
def test_an_operator_that_only_tflite_micro_has(name, tmp_path):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    for seed in range(6 * SEEDS):
        op = cases.MICRO[name](name, WideDraw(seed))
        interpreter = runtime.Interpreter.from_bytes(serialise([op]), arena_size=2**20)
        for n, array in enumerate(arrays_of(op)):
            interpreter.set_input(array, n)
        interpreter.invoke()
        assert_matches(*evaluate(load(op, tmp_path), arrays_of(op)), interpreter.get_output(0), f"seed {seed}")


@slow
@pytest.mark.parametrize("name", cases.MICRO)
def test_generated_code_for_what_only_tflite_micro_has(name, target, tmp_path):
    op = cases.MICRO[name](name, WideDraw(0))
    graph = load(op, tmp_path)
    with build(graph, target).start() as runner:
        assert_matches(*runner.run(*arrays_of(op)), *evaluate(graph, arrays_of(op)))


@pytest.mark.parametrize("name", WITHOUT_KERNELS)
def test_an_operator_without_a_kernel_does_what_it_does_in_floats(name, tmp_path):
    op = cases.CASES[name](name, WideDraw(0))
    for x in op.inputs:
        x.data //= 16 if x.dtype == "int16" else 1  # so that SCATTER_ND's sums fit
    (actual,) = evaluate(load(op, tmp_path), arrays_of(op))
    for x in (x for x in (*op.inputs, *op.outputs) if x.dtype == "int16"):
        x.dtype, x.scale, x.data = "float32", None, None if x.data is None else x.data.astype("float32")
    np.testing.assert_array_equal(actual, *run_reference(serialise([op]), arrays_of(op))[0])


def test_a_depthwise_layer_widens_an_int32_bias(tmp_path):
    op = deep("DEPTHWISE_CONV_2D", WideDraw(0), 516)
    expected = run_reference(serialise([op]), arrays_of(op))[0]
    op.inputs[2] = fixed(op.inputs[2].data, "int32", scale=op.inputs[2].scale)
    assert_matches(*evaluate(load(op, tmp_path), arrays_of(op)), *expected)


@pytest.mark.parametrize("name", ["BATCH_MATMUL", "CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"])
def test_long_sums_are_multiplied_in_32_bits(name, tmp_path):
    nodes = load(deep(name, WideDraw(0), 6 * 211), tmp_path).nodes
    assert {node.dtype for node in nodes if isinstance(node.kind, kinds.Conv | kinds.MatMul)} == {INT32}


_X = given(np.ones((1, 4), "int16"), scale=0.5)
_SHIFTING = "Add", {"potScaleInt16": True}
REFUSALS = {
    "LOG_SOFTMAX on int16 activations": Op("LOG_SOFTMAX", [_X], [same(_X)]),
    "whose zero point is not 0": Op("ADD", [_X, replace(_X, zero_point=3)], [same(_X)]),
    "the larger of its operands' must be its output's": Op("ADD", [_X, _X], [Tensor("int16", (), 1.0)], _SHIFTING),
    "must be 1/32768": Op("TANH", [_X], [same(_X)]),
    "with a float32 fill value": Op("PADV2", [_X, fixed([[0, 0], [1, 1]]), fixed(2.5, "float32")], [same(_X)]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(REFUSALS[message], tmp_path)
