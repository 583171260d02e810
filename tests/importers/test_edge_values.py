"""Ties, infinities, zeros of either sign and extreme integers, against each format's own runtime."""

import numpy as np
import pytest

from crosskern.build.host import resolve_targets
from crosskern.fuzzing.writers.tflite import packed
from crosskern.importers import load_graph
from crosskern.ir import kinds
from crosskern.ir.evaluate import evaluate
from crosskern.lowering import lower
from crosskern.passes import optimise
from crosskern.targets import TARGETS
from tests.support import tflite_cases, tflite_rare_cases
from tests.support.edges import assert_agrees, edges, pairs
from tests.support.graphs import Batch, assert_matches
from tests.support.models import node, run_onnxruntime, save_onnx
from tests.support.tflite_models import Op, Tensor, fixed, given, inputs_of, run_reference, serialise

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
FLOATS = edges()
LARGEST = np.finfo("float32").max


def tflite(ops, folder, outputs=None):
    """A graph, its inputs, and what LiteRT's reference kernels make of them."""
    content, arrays = serialise(ops, outputs), [tensor.data for tensor in inputs_of(ops)]
    (folder / "model.tflite").write_bytes(content)
    return load_graph(folder / "model.tflite", {}), arrays, run_reference(content, arrays)[0]


def float_op(name, *inputs, **options):
    return Op(name, inputs, [Tensor("float32")], (options.pop("table", name.title()), options) if options else ())


def tflite_operators():
    a, b = map(given, pairs(FLOATS, FLOATS))
    for name in ("ADD", "SUB", "MUL", "DIV"):
        yield float_op(name, a, b, fusedActivationFunction=0)
    yield float_op("ADD", *map(given, pairs(FLOATS, FLOATS[1:9])), fusedActivationFunction=1)
    yield float_op("ADD_N", a, b, given(np.flip(b.data).copy()))
    yield float_op("FLOOR_DIV", *map(given, pairs(FLOATS, FLOATS[FLOATS != 0])))
    yield from (float_op(name, given(FLOATS)) for name in ("ROUND", "SIGN"))
    ends = given(np.float32([[-np.inf, -np.inf], [np.inf, np.inf], [1, -np.inf]]))
    for name in ("REDUCE_MAX", "REDUCE_MIN"):
        yield float_op(name, ends, fixed([1]), table="Reducer")
        yield float_op(name, given(np.full((2, 2), np.inf, "float32")), fixed([0, 1]), table="Reducer")
    yield float_op("SOFTMAX", given(np.float32([[1e6, 1e6 + 1, 1e6 + 3], [3e38, 3e38, 0]])), beta=1.3)
    yield float_op("RANGE", *(fixed(value, "float32") for value in (0.6, 1.2, 0.2)))
    with_nans = given(np.float32([[1, np.nan, 2], [3, np.nan, np.nan], [np.nan] * 3]))
    for name, table in (("ARG_MAX", "ArgMax"), ("ARG_MIN", "ArgMin")):
        yield Op(name, [with_nans, fixed([1])], [Tensor("int32")], (table, {"outputType": 2}))


def test_tflite_operators(tmp_path):
    batch = Batch()
    for op in tflite_operators():
        batch.include(*tflite([op], tmp_path), op.name)
    for results in (evaluate(batch.graph, batch.arrays), batch.run(*resolve_targets(["native"]))):
        for n, actual in enumerate(results):
            assert_agrees(actual, batch.expected[n], batch.outputs[n].name)


@pytest.mark.parametrize(
    "name",
    ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "AVERAGE_POOL_2D", "MAX_POOL_2D", "CONV_3D", "L2_POOL_2D"],
)
def test_a_tflite_layer_gives_the_largest_float_for_infinity(name, tmp_path):
    case, clamped = (tflite_cases.CASES | tflite_rare_cases.CASES)[name][0], 0
    for seed in range(8):
        op = case(name, tflite_cases.Draw(seed, "float32"))
        op.inputs[0].data.flat[op.inputs[0].data.size // 3] = np.inf
        graph, arrays, (expected,) = tflite([op], tmp_path)
        assert_matches(*evaluate(optimise(graph), arrays), expected, f"seed {seed}")
        clamped += np.count_nonzero(abs(expected) == LARGEST)
    assert clamped


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("activation", [0, 1])
@pytest.mark.parametrize("scales", [[0.5, -0.25, 3, 1e-30], [0.5, 0, 3, 1]])
def test_clamps_cost_no_step_and_let_scales_fold(scales, activation, is_shared, tmp_path):
    b = Batch()
    x = b.values((4, 8))
    x[0, 0], x[1, 0], x[2, 0] = np.inf, -np.inf, np.nan
    weights, bias, shift = (fixed(b.values(shape), "float32") for shape in ((4, 8), 4, 4))
    dense = float_op(
        "FULLY_CONNECTED", given(x), weights, bias, table="FullyConnected", fusedActivationFunction=activation
    )
    scaled = float_op("MUL", dense.outputs[0], fixed(scales, "float32"))
    shifted = float_op("ADD", shift, scaled.outputs[0])
    outputs = [*shifted.outputs, *dense.outputs] if is_shared else shifted.outputs
    graph, arrays, expected = tflite([dense, scaled, shifted], tmp_path, outputs)
    graph = optimise(graph)
    for actual, wanted in zip(evaluate(graph, arrays), expected, strict=True):
        assert_matches(actual, wanted)
    assert len(lower(graph, TARGETS["generic"]).steps) == len(outputs)
    (product,) = (x for x in graph.nodes if isinstance(x.kind, kinds.MatMul))
    folded = np.float32(scales) if all(scales) and not is_shared else 1
    np.testing.assert_array_equal(product.operands[1].kind.value, weights.data.T * folded)


def test_a_tflite_operator_that_has_only_the_new_field_for_its_number(tmp_path):
    from ai_edge_litert.schema_py_generated import ModelT

    x = np.float32([2, 3])
    model = ModelT.InitFromPackedBuf(serialise([float_op("MUL", given(x), fixed(x, "float32"))]))
    model.operatorCodes[0].deprecatedBuiltinCode = 0  # which is ADD
    (path := tmp_path / "model.tflite").write_bytes(content := packed(model))
    assert_agrees(*evaluate(load_graph(path, {}), [x]), *run_reference(content, [x])[0])


def onnx(folder, op, *arrays, opset=19, constant=None, outputs=("y",), **attributes):
    """Our outputs, and a function that gives ONNX Runtime's. `constant` is a further operand."""
    feeds = {f"x{n}": array for n, array in enumerate(arrays)}
    constants = {} if constant is None else {"c": constant}
    nodes = [node(op, [*feeds, *constants], outputs, **attributes)]
    path = save_onnx(folder / "model.onnx", nodes, feeds, outputs, constants, opset)
    return evaluate(optimise(load_graph(path, {})), arrays), lambda: run_onnxruntime(path, feeds)


@pytest.mark.parametrize(
    ("op", "arrays", "settings"),
    [
        ("Clip", [FLOATS], {"opset": 6}),
        ("Clip", [FLOATS], {"opset": 6, "min": -1.0}),
        ("Clip", [FLOATS], {"opset": 6, "min": -np.inf, "max": np.inf}),
        ("Clip", [FLOATS[1:9]], {"opset": 6, "min": np.inf, "max": np.inf}),
        *(("Clip", [edges(dtype)], {"opset": 13}) for dtype in ("float16", "float32", "float64", "int64")),
        ("Clip", [FLOATS], {"opset": 11, "constant": np.float32(-1)}),
        ("Sign", [FLOATS], {}),
        ("Asinh", [FLOATS], {}),
        ("Pow", pairs(np.float32([-1, -2, 0.5]), np.int64([3, -3, 2**24 + 1, 2**24 + 2])), {}),
        ("Pow", pairs(np.int32([-3, -1, 1, 2]), np.int64([-3, -2, 0, 1, 5, 18])), {}),
        *(("Shrink", [np.array([0, 1, 2, 3, 9], dtype)], {"bias": 1.5, "lambd": 1.5}) for dtype in ("uint8", "int32")),
    ],
)
def test_onnx_operators(op, arrays, settings, tmp_path):
    (actual,), reference = onnx(tmp_path, op, *arrays, **settings)
    assert_agrees(actual, *reference())


def test_onnx_raises_integers_to_a_power_exactly(tmp_path):
    """ONNX Runtime goes through float64."""
    (actual,), _ = onnx(tmp_path, "Pow", np.int64([3, -3, 2**53 + 1]), np.int64([39, 39, 1]))
    assert actual.tolist() == [3**39, -(3**39), 2**53 + 1]


def test_an_old_dropout_has_a_mask_of_floats(tmp_path):
    (_, mask), _ = onnx(tmp_path, "Dropout", FLOATS, opset=7, outputs=("y", "mask"))
    assert_agrees(mask, np.ones_like(FLOATS))


def test_interpolation_keeps_an_infinity(tmp_path):
    feeds, scales = {"x": np.float32([-np.inf, -np.inf, 1, 3])}, {"scales": np.float32([2])}
    path = save_onnx(
        tmp_path / "m.onnx", [node("Resize", ["x", "", "scales"], ["y"], mode="linear")], feeds, ["y"], scales
    )
    assert_agrees(*evaluate(load_graph(path, {}), [feeds["x"]]), np.float32([*[-np.inf] * 5, 1.5, 2.5, 3]))


def test_tensorflow_operators(tmp_path):
    import tensorflow as tf

    from tests.importers.test_tensorflow import check

    with_nans = np.float32([[1, np.nan, 2], [np.nan, 3, 2], [np.nan] * 3])
    layers = [(lambda x: [tf.argmax(x, 1), tf.argmin(x, 1)], with_nans), (lambda x: 1 / tf.sign(x), FLOATS)]
    for dtype in ("int8", "int32", "int64"):
        values = edges(dtype)
        layers += [(tf.pow, *pairs(values, values[values >= 0])), (lambda x: [x**1, x**39], values)]
    check(tf, tmp_path, layers)


def test_pytorch_operators():
    torch = pytest.importorskip("torch")
    from crosskern.importers.torch.tracing import trace

    def single(x, a, b, rows, image):
        inside = x[4:16]
        wrapped = [(inside * -3.5).byte(), (inside * 9).char(), (inside * 1e3).short(), x[16:19].byte()]
        shrunk = torch.nn.functional.interpolate(image, (3, 3), mode="bilinear", antialias=True)
        return [x.sign(), a // b, rows.std(1), shrunk, *wrapped]

    def half(x, i, scalar):
        exact = [x + 0.3, 0.3 - x, x % 0.3, x.fmod(0.3), x - scalar, x * 0.3, x / scalar, scalar / x, i % x, x * i]
        return [
            *exact,
            x.div(0.3, rounding_mode="trunc"),
            x.div(x.flip(0), rounding_mode="trunc"),
            x.hardshrink(0.3),
            0.3**x,
        ]

    b = Batch()
    image = b.values((1, 1, 8, 8))
    image[0, 0, 3, 3], image[0, 0, 7, 7] = np.nan, np.inf
    rows = b.values((4, 5)) * np.float32([[1e25], [1e-25], [1], [0]])
    halves = np.float16([0.3, -0.3, *np.linspace(-40, 40, 500)])
    for function, arrays in [
        (single, [FLOATS, *pairs(FLOATS, FLOATS), rows, image]),
        (half, [halves, np.int64(b.between(-5000, 5000, halves.size)), np.array(0.3, "float32")]),
    ]:
        tensors = list(map(torch.from_numpy, arrays))
        results = evaluate(trace("f", function, tensors, arrays), arrays)
        for n, (actual, expected) in enumerate(zip(results, function(*tensors), strict=True)):
            assert_agrees(actual, expected.numpy(), f"{function.__name__} {n}")
