"""What Arm's generator does not make: state, loops, operands from a run, edge cases of rounding, and bad files."""

import json
from itertools import product

import numpy as np
import pytest

import crosskern
from crosskern import InputError
from crosskern.compiler import compile_graph
from crosskern.importers import load_graph
from crosskern.importers.tosa import InvalidGraph
from crosskern.ir.evaluate import evaluate_from
from crosskern.targets import TARGETS
from tests.support.graphs import Batch
from tests.support.slow import slow_when_emulated
from tests.support.tosa_graphs import (  # noqa: F401
    _arms_tools,
    arm_file,
    block,
    operator,
    run_reference,
    save_test,
    save_tosa,
    tensor,
)

X = np.float32([[1, -2, 3], [4, 5, -6]])
RANDOM = np.random.default_rng(0)


def codes(shape, dtype="int8"):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def one(op, kind, inputs, constants, result, order=None, **attributes):
    node = operator(op, kind, order or " ".join([*inputs, *constants]), "y", **attributes)
    return inputs, block([node], inputs, {"y": result}, constants)


def rescales():
    """Every shift, with factors that make ties."""
    shifts = np.arange(2, 63).repeat(2)
    limits = 2 ** np.minimum(shifts - 1, 31)
    x = np.int32([*RANDOM.integers(-limits, limits, (20, shifts.size)), -limits, limits - 1, -limits // 2, limits // 2])
    factors = {"m": np.int32(np.resize([2**30, 2**31 - 129], shifts.size)), "s": np.int8(shifts)}
    points = {"a": np.int32([0]), "b": np.int32([0])}
    for mode, is_fed in product(("SINGLE_ROUND", "DOUBLE_ROUND", "INEXACT_ROUND"), (False, True)):
        inputs, constants = ({"x": x} | factors, points) if is_fed else ({"x": x}, factors | points)
        yield one("RESCALE", "Rescale", inputs, constants, x, scale32=True, per_channel=True, rounding_mode=mode)


def convolution(fed=""):
    operands = {"x": codes((1, 5, 5, 8)), "w": codes((8, 3, 3, 8)), "bias": np.int32(codes(8, "int16"))}
    operands |= {"a": np.int8([-7]), "b": np.int8([0 if not fed else 9])}
    inputs = {name: x for name, x in operands.items() if name in ("x", *fed.split())}
    constants = {name: x for name, x in operands.items() if name not in inputs}
    window = {"pad": [1, 1, 1, 1], "stride": [2, 2], "dilation": [1, 1], "acc_type": "INT32"}
    return one("CONV2D", "Conv2d", inputs, constants, np.zeros((1, 3, 3, 8), "int32"), "x w bias a b", **window)


def matmul():
    constants = {"w": codes((1, 16, 8)), "a": np.int8([3]), "b": np.int8([-5])}
    return one("MATMUL", "MatMul", {"x": codes((1, 4, 16))}, constants, np.zeros((1, 4, 8), "int32"))


def nans():
    x = np.float32([[np.nan, np.nan, np.nan], [np.nan, -np.inf, np.nan], [1, np.nan, 2], [3, 3, 1]])
    for mode in ("PROPAGATE", "IGNORE"):
        yield one("ARGMAX", "ArgMax", {"x": x}, {}, np.zeros(4, "int32"), axis=1, nan_mode=mode)
        yield one("REDUCE_MIN", "ReduceMin", {"x": x}, {}, x[:, :1], axis=1, nan_mode=mode)
        image, window = x.reshape(1, 4, 3, 1), {"kernel": [2, 2], "stride": [1, 1], "pad": [1, 0, 1, 0]}
        yield one("MAX_POOL2D", "MaxPool2d", {"x": image}, {}, image, nan_mode=mode, **window)


def control():
    n, truth = np.int32(3), np.bool_(True)
    test = [operator("GREATER", "Greater", "n zero", "go")]
    step = [operator("SUB", "Sub", "n one", "m"), operator("ADD", "Add", "x x", "y")]
    loop = operator("WHILE_LOOP", "WhileLoop", "n x", "m y", cond_graph="test", body_graph="step")
    yield (
        {"x": X},
        block([loop], {"x": X}, {"y": X}, {"n": n}, [tensor("m", n)]),
        block(test, {"n": n, "x": X}, {"go": truth}, {"zero": np.int32(0)}, name="test"),
        block(step, {"n": n, "x": X}, {"m": n, "y": X}, {"one": np.int32(1)}, name="step"),
    )
    branch = operator("COND_IF", "CondIf", "c x", "y", then_graph="Abs", else_graph="Exp")
    branches = [block([operator(op.upper(), op, "x", "y")], {"x": X}, {"y": X}, name=op) for op in ("Abs", "Exp")]
    for inputs in ({"c": truth, "x": X}, {"c": ~truth, "x": X}):
        yield inputs, block([branch], inputs, {"y": X}), *branches


def transforms():
    real, imaginary = RANDOM.standard_normal((2, 2, 4, 8), np.float32)
    for inverse in (False, True):
        parts = {"a": real, "b": imaginary}
        yield parts, block([operator("FFT2D", "FFT2d", "a b", "c d", inverse=inverse)], parts, {"c": real, "d": real})
    halves = dict.fromkeys("cd", real[..., :5])
    yield {"a": real}, block([operator("RFFT2D", "RFFT2d", "a", "c d")], {"a": real}, halves)


def products():
    a, b = (np.int32([-(2**31), *codes(9, "int32")]) for _ in range(2))
    for shift in (0, 32, 62):
        yield one("MUL", "Mul", {"a": a, "b": b, "s": np.int8([shift])}, {}, a)


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    made = Batch()
    cases = *rescales(), convolution(), convolution("w a b"), matmul(), *nans(), *control(), *transforms(), *products()
    for inputs, *blocks in cases:
        folder = save_test(tmp_path_factory.mktemp(blocks[0]["operators"][-1]["op"]), inputs, *blocks)
        made.include(load_graph(folder / "test.tosa", {}), [*inputs.values()], run_reference(folder), folder.name)
    return made


def test_the_evaluator_agrees_with_the_reference_model(batch):
    batch.check(None)


def test_generated_code_agrees_with_the_reference_model(batch, target):
    slow_when_emulated(target)
    batch.check(target)


@pytest.mark.parametrize("make", [convolution, matmul])
def test_int8_layers_reach_the_integer_kernels(tmp_path, make):
    graph = load_graph(save_tosa(tmp_path / "model.tosa", make()[1]), {})
    for name, header in {"x86-avx2": "integer_dot.h", "hexagon-hvx": "hvx_dot.h"}.items():
        assert any(file.endswith(header) for file in compile_graph(graph, [TARGETS[name]]).files)


def test_variables_keep_their_values_between_runs(tmp_path):
    steps = [
        operator("IDENTITY", "Identity", "v", "before"),
        operator("ADD", "Add", "before x", "y"),
        operator("IDENTITY", "Identity", "y", "v"),
    ]
    inner = [tensor("v", X, True, variable=True), tensor("before", X)]
    path = save_tosa(tmp_path / "m.tosa", block(steps, {"x": X}, {"y": X}, {}, inner))
    for target in "native", "tosa-ref":
        with crosskern.compile(path, target) as network:
            np.testing.assert_array_equal([network.run(X)[0] for _ in range(2)], [2 * X, 3 * X])


def test_a_variable_is_read_as_last_written(tmp_path):
    steps = [
        operator("VARIABLE_READ", "VariableRead", "v", "before"),
        operator("ADD", "Add", "before x", "sum"),
        operator("VARIABLE_WRITE", "VariableWrite", "sum", "v"),
        operator("VARIABLE_READ", "VariableRead", "v", "after"),
    ]
    inner = [tensor("v", X, True, variable=True), tensor("sum", X)]
    graph = load_graph(save_tosa(tmp_path / "m.tosa", block(steps, {"x": X}, {"before": X, "after": X}, {}, inner)), {})
    (state,) = graph.states
    results = evaluate_from({graph.inputs[0].node: 2 * X, state.node: state.initial}, graph.results)
    np.testing.assert_array_equal(results, [X, 3 * X, 3 * X])


def test_what_is_not_supported_is_not_called_invalid(tmp_path):
    half, plain = X.astype("float16"), one("ABS", "Abs", {"x": X}, {}, X)[1]
    dynamic = json.loads(json.dumps(plain).replace("[2, 3]", "[-1, 3]"))
    refusals = [
        ([plain], (1, 1, 0), "is TOSA 1.1.0, and only 1.0 is supported"),
        ([plain], (0, 80, 0), "is TOSA 0.80.0"),
        ([one("ABS", "Abs", {"x": half}, {}, half)[1]], (1, 0, 1), "ABS of fp16: 'y'"),
        ([one("CUSTOM", "Custom", {"x": X}, {}, X, operator_name="mine")[1]], (1, 0, 1), "CUSTOM mine: 'y'"),
        ([dynamic], (1, 0, 1), "dynamic shapes"),
    ]
    for blocks, version, message in refusals:
        with pytest.raises(InputError, match=message) as caught:
            load_graph(save_tosa(tmp_path / "model.tosa", *blocks, version=version), {})
        assert not isinstance(caught.value, InvalidGraph)


def test_cycles_are_invalid(tmp_path):
    circle = [operator("ABS", "Abs", "y", "z"), operator("ABS", "Abs", "z", "y")]
    again = [operator("COND_IF", "CondIf", "c", "y", then_graph="main", else_graph="main")]
    for main in block(circle, {}, {"y": X, "z": X}), block(again, {}, {"y": X}, {"c": np.bool_(True)}):
        with pytest.raises(InvalidGraph, match="depends on itself"):
            load_graph(save_tosa(tmp_path / "model.tosa", main), {})


def test_a_damaged_file_is_refused_or_read_but_never_crashes(tmp_path):
    refused = 0
    for _, *blocks in convolution(), next(control()):
        content = (path := save_tosa(tmp_path / "model.tosa", *blocks)).read_bytes()
        for place in RANDOM.integers(8, len(content), 150):
            path.write_bytes(content[:place] + bytes([RANDOM.choice([0, 1, 8, 255])]) + content[place + 1 :])
            try:
                load_graph(path, {})
            except InputError:
                refused += 1
    assert refused > 50
