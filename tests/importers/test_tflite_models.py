"""Whole TFLite models: state, ports, shapes, cuts, refusals and damage."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import crosskern
from crosskern.errors import InputError
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from tests.support.graphs import assert_matches
from tests.support.models import ROOT, save_case
from tests.support.slow import slow_unless_native
from tests.support.tflite_cases import Draw, lstm
from tests.support.tflite_models import Op, Tensor, fixed, given, inputs_of, run_reference, serialise

EXAMPLE = ROOT / "examples/digits_int8/model.tflite"


def save(folder, *ops, **more):
    (folder / "model.tflite").write_bytes(serialise(ops, **more))
    return folder / "model.tflite"


def recurrent(kind):
    return [lstm("UNIDIRECTIONAL_SEQUENCE_LSTM", Draw(2, kind))], {}


def streaming():
    """A resource variable that keeps the last three frames. The output does not need the update."""

    def handle():
        return Op("VAR_HANDLE", [], [Tensor("resource")], ("VarHandle", {"container": "", "sharedName": "frames"}))

    def codes(*shape):
        return Tensor("int8", shape, 0.5, 3)

    first, second, kept, joined, latest = handle(), handle(), codes(3, 5), codes(4, 5), codes(3, 5)
    frame = given(np.zeros((1, 5), "int8"), scale=0.5, zero_point=3)
    ops = [
        Op("CALL_ONCE", [], [], ("CallOnce", {"initSubgraphIndex": 1})),
        second,
        Op("READ_VARIABLE", second.outputs, [kept]),
        Op("CONCATENATION", [kept, frame], [joined], ("Concatenation", {"axis": 0})),
        Op("SLICE", [joined, fixed([1, 0]), fixed([3, 5])], [latest]),
        Op("ASSIGN_VARIABLE", [*second.outputs, latest], []),
    ]
    start = fixed(np.arange(15).reshape(3, 5), "int8", scale=0.5, zero_point=3)
    return ops, {"outputs": [joined], "setup": [first, Op("ASSIGN_VARIABLE", [*first.outputs, start], [])]}


@pytest.fixture(params=["float32", "int8", "variable"])
def stateful(request, tmp_path):
    """A model, the inputs of three runs, and the reference's outputs for them in turn."""
    ops, more = streaming() if request.param == "variable" else recurrent(request.param)
    path, d = save(tmp_path, *ops, **more), Draw(0, "float32")
    runs = [[d.values(x.shape, x.dtype) for x in inputs_of(ops)] for _ in range(3)]
    expected = run_reference(path.read_bytes(), *runs)
    assert not np.allclose(expected[1], run_reference(path.read_bytes(), runs[1])[0], atol=0.01), (
        "the state must matter"
    )
    return path, runs, expected


def test_state_carries_until_a_reset(stateful, target, request):
    if request.node.callspec.params["stateful"] != "int8":
        slow_unless_native(target)
    path, runs, expected = stateful
    with crosskern.compile(path, target.name) as net:
        for _ in range(2):
            for arrays, (wanted,) in zip(runs, expected, strict=True):
                assert_matches(net.run(*arrays)[0], wanted)
            net.reset()


def test_each_case_starts_afresh(stateful):
    path, runs, _ = stateful
    for n, arrays in enumerate(runs):
        save_case(path.parent / f"case{n}", arrays, run_reference(path.read_bytes(), arrays)[0])
    results = crosskern.verify(path.parent)
    assert [result.passed for result in results] == [True] * 3


def chain(folder):
    x = given(np.zeros((1, 4), "float32"), name="x", signature=(-1, 4))
    codes, kept = Tensor("int8", (1, 4), 0.5, -3, name="codes"), Tensor("uint8", (1, 4), 0.5, 7, name="kept")
    return save(folder, Op("QUANTIZE", [x], [codes]), Op("QUANTIZE", [codes], [kept]))


def test_ports_have_their_scale_and_zero_point(tmp_path):
    graph = load_graph(chain(tmp_path), {}, ["kept", "codes"])
    ports = [(port.name, port.scale, port.zero_point) for port in (*graph.inputs, *graph.outputs)]
    assert ports == [("x", 0, 0), ("kept", 0.5, 7), ("codes", 0.5, -3)]


def test_only_dynamic_dimensions_can_be_pinned(tmp_path):
    assert load_graph(chain(tmp_path), {}).outputs[0].node.shape == (1, 4)
    assert load_graph(chain(tmp_path), {"x": (6, 4)}).outputs[0].node.shape == (6, 4)
    with pytest.raises(InputError, match=r"has shape \[\?, 4\], so \[1, 5\] does not fit"):
        load_graph(chain(tmp_path), {"x": (1, 5)})


def test_a_cut_input_keeps_its_encoding(tmp_path):
    graph = load_graph(chain(tmp_path), {"codes": None})
    assert [(port.name, port.scale, port.zero_point) for port in graph.inputs] == [("codes", 0.5, -3)]
    assert evaluate(graph, [np.int8([[-128, -3, 0, 127]])])[0].tolist() == [[0, 7, 10, 137]]


def test_a_cut_goes_around_a_custom_operator(tmp_path):
    x, y = given(np.float32([-1, 2])), Tensor("float32", (2,), name="scores")
    path = save(tmp_path, Op("RELU", [x], [y]), Op("Detect", [y], [Tensor("float32", name="boxes")]))
    with pytest.raises(InputError, match="CUSTOM Detect: 'boxes'"):
        load_graph(path, {})
    assert evaluate(load_graph(path, {}, ["scores"]), [x.data])[0].tolist() == [0, 2]


@pytest.mark.parametrize("count", [512, 600, 4096, 9000])
def test_softmax_over_more_equals_than_the_reference_can_take(count, tmp_path):
    x = given(np.zeros((1, count), "int8"), scale=0.1)
    path = save(tmp_path, Op("SOFTMAX", [x], [Tensor("int8", (), 1 / 256, -128)], ("Softmax", {"beta": 1.0})))
    assert (evaluate(load_graph(path, {}), [x.data])[0] == -128).all()  # no share is over half a step


_X = given(np.ones((2, 4), "int8"), scale=0.1)
_W, _Y = replace(_X, is_input=False), Tensor("int8", (), 0.1)
_FLOATS = given(np.ones((2, 2, 1, 2), "float32"))


def _dense(x=_X, w=_W, y=_Y, **options):
    return Op("FULLY_CONNECTED", [x, w], [y], ("FullyConnected", options))


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (_dense(w=replace(_W, sparse=True)), "FULLY_CONNECTED on sparse tensors"),
        (_dense(w=replace(_W, dtype="int4")), "FULLY_CONNECTED on int4 tensors"),
        (_dense(w=replace(_W, dtype="uint8")), "weights for int8 data='uint8' is not supported"),
        (_dense(w=replace(_W, shape=(3, 4))), r"8 bytes for int8\[3x4\]"),
        (_dense(w=replace(_W, scale=[1] * 4, axis=1)), "4 scales along axis 1 do not fit"),
        (_dense(w=replace(_W, scale=[1, 2], zero_point=1)), "must have a zero point of 0"),
        (_dense(x=replace(_X, scale=None)), "int8 tensor that has no scale"),
        (_dense(x=replace(_X, scale=np.nan)), "not finite"),
        (_dense(x=replace(_X, zero_point=200)), "zero points .* do not fit"),
        (_dense(weightsFormat=1), "weights_format='SHUFFLED4x16INT8' is not supported"),
        (_dense(fusedActivationFunction=4), "fused_activation_function='TANH' is not supported"),
        (_dense(y=Tensor("int32", (), 0.1)), "not supported"),
        (_dense(y=Tensor("float32")), "not supported"),
        (Op("SOFTMAX", [_X], [Tensor("int16", (), 2**-16)]), "SOFTMAX on int16 activations"),
        (Op("TRANSPOSE", [_X, fixed([1, 0])], [Tensor("uint8")]), "not supported from int8, int32 to uint8"),
        (Op("BATCH_MATMUL", [_FLOATS, _W], [Tensor("float32")]), "one batch axis"),
        (Op("READ_VARIABLE", [Tensor("resource")], [_Y]), "no constant initial value"),
        (Op("SVDF", [_X], [_Y]), "SVDF"),
    ],
)
def test_refusals(op, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_graph(save(tmp_path, op), {})


def test_a_renamed_or_truncated_file(tmp_path):
    (tmp_path / "model.onnx").write_bytes(EXAMPLE.read_bytes())
    with pytest.raises(InputError, match=r"is a TFLite model; rename it to end in \.tflite"):
        load_graph(tmp_path / "model.onnx", {})
    for size in (8, 100, EXAMPLE.stat().st_size // 2, EXAMPLE.stat().st_size - 8):
        (tmp_path / "model.tflite").write_bytes(EXAMPLE.read_bytes()[:size])
        with pytest.raises(InputError, match="truncated, damaged"):
            load_graph(tmp_path / "model.tflite", {})


@pytest.mark.parametrize("model", ["example", "lstm", "variable"])
def test_damage_gives_nothing_but_an_input_error(model, tmp_path):
    ops, more = recurrent("int8") if model == "lstm" else streaming()
    content = np.frombuffer(EXAMPLE.read_bytes() if model == "example" else serialise(ops, **more), np.uint8)
    random = np.random.default_rng(0)
    for _ in range(200):
        damaged = content.copy()
        damaged[random.integers(8, content.size, 3)] = random.choice([0, 1, 2, 9, 127, 255], 3)
        (tmp_path / "model.tflite").write_bytes(damaged.tobytes())
        with suppress(InputError):
            load_graph(tmp_path / "model.tflite", {})
