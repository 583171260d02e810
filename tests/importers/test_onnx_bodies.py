"""Recurrent layers, control flow and functions, against ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from crosskern.compiler import compile_graph
from crosskern.importers import convert, load_graph, read_model, select
from crosskern.ir.evaluate import evaluate
from crosskern.ir.graph import Source
from crosskern.options.sizing import Sizing
from crosskern.targets import TARGETS
from tests.importers.test_onnx import check
from tests.importers.test_refusals import refusal
from tests.support.graphs import Batch, assert_matches
from tests.support.models import node, run_onnxruntime, save_onnx
from tests.support.sequences import parsed

X = np.float32([[1, -2, 3], [0.5, 4, -1]])
SCALARS = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "again": TensorProto.BOOL}
SCALARS |= {"j": TensorProto.INT64, "on": TensorProto.BOOL}


def body(nodes, inputs, outputs, **constants):
    def declare(name):
        return helper.make_tensor_value_info(
            name, SCALARS.get(name, TensorProto.FLOAT), [] if name in SCALARS else None
        )

    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    return helper.make_graph(nodes, "body", [*map(declare, inputs)], [*map(declare, outputs)], stored)


def recurrent(b, path, op):
    gates, usual = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[op]
    direction = b.pick("forward", "reverse", "bidirectional")
    count, (steps, batch, depth, hidden) = 1 + (direction == "bidirectional"), b.between(1, 5, 4)
    attributes = {"direction": direction, "hidden_size": hidden} | b.pick({}, {"clip": 0.7})
    attributes |= {"GRU": {"linear_before_reset": b.between(0, 1)}, "LSTM": {"input_forget": b.between(0, 1)}}.get(
        op, {}
    )
    if op == "RNN":
        attributes |= b.pick({}, {"activations": ["Relu"] * count})
    elif b.between(0, 1):
        names = ["HardSigmoid", "ScaledTanh", "Softsign"][:usual] * count
        values = {"activation_alpha": [0.3, 0.9, 0.1, 1.2], "activation_beta": [0.4, 0.8, 0.6, 0.5]}
        attributes |= {"activations": names} | {name: v[: 2 * count] for name, v in values.items()}
    given = {
        "x": b.values((steps, batch, depth)),
        "w": b.values((count, gates * hidden, depth)),
        "r": b.values((count, gates * hidden, hidden)),
        "b": b.values((count, 2 * gates * hidden)),
        "lengths": np.int32(b.between(0, steps, batch)),
        "h": b.values((count, batch, hidden)),
    } | ({"c": b.values((count, batch, hidden)), "p": b.values((count, 3 * hidden))} if op == "LSTM" else {})
    names = [name if name in "xwr" or b.between(0, 2) else "" for name in given]
    feeds = {name: given[name] for name in names if name == "x" or (name and b.between(0, 1))}
    constants = {name: given[name] for name in names if name and name not in feeds}
    outputs = ["y", "last_h", "last_c"][: 2 + (op == "LSTM")]
    return save_onnx(path, [node(op, names, outputs, **attributes)], feeds, outputs, constants), feeds, str(attributes)


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers(op, tmp_path):
    b = Batch()
    for _ in range(40):
        check(*recurrent(b, tmp_path / "m.onnx", op))


@pytest.mark.parametrize("target", ["x86-avx2"], indirect=True)
def test_recurrent_layers_compiled(target, tmp_path):
    b = Batch(1)
    for op in ("RNN", "GRU", "LSTM"):
        path, feeds, label = recurrent(b, tmp_path / "m.onnx", op)
        b.include(load_graph(path, {}), list(feeds.values()), run_onnxruntime(path, feeds), label)
    b.check(target)


def lstm(path, steps, **attributes):
    weights = {name: Batch(n).values((1, 64, 16)) for n, name in enumerate("wr")}
    return save_onnx(path, [node("LSTM", ["x", "w", "r"], ["y"], **attributes)], {"x": [steps, 1, 16]}, ["y"], weights)


def test_a_layer_without_its_first_output(tmp_path):
    path, b = tmp_path / "m.onnx", Batch()
    weights = {"w": b.values((1, 6, 3)), "r": b.values((1, 6, 2))}
    save_onnx(path, [node("GRU", ["x", "w", "r"], ["", "h"], hidden_size=2)], {"x": X[:, None]}, ["h"], weights)
    check(path, {"x": X[:, None]})
    assert load_graph(path, {}).outputs[0].node.sources == (Source("h", "GRU", "h"),)


def test_a_longer_sequence_adds_no_functions_and_no_weights(tmp_path):
    def sizes(steps):
        files = compile_graph(load_graph(lstm(tmp_path / "m.onnx", steps), {}), [TARGETS["generic"]], name="net").files
        weights = json.loads(files["manifest.json"])["targets"]["generic"]["weight_bytes"]
        return files["src/generic/model.cpp"].count(b"CROSSKERN_STEP"), weights

    assert sizes(100) == sizes(100_000)


@pytest.mark.parametrize(
    ("steps", "attributes", "words"),
    [
        (2, {"direction": "up"}, "direction='up' is not supported"),
        (2, {"activations": ["Tanh", "Tanh", "Gelu"]}, "activations='gelu' is not supported"),
        (2, {"activations": ["Tanh", "Tanh", "Affine"]}, "Affine lacks a value"),
        (2, {"activations": ["Tanh"]}, "needs 3 activations"),
        (2, {"hidden_size": 8}, "its W must be [1, 32, 16]"),
    ],
)
def test_recurrent_refusals(steps, attributes, words, tmp_path):
    assert words in refusal(lstm(tmp_path / "m.onnx", steps, **attributes))


def branching(path, otherwise):
    """The branches read `a`, which nothing else does."""
    branches = {
        "then_branch": body([node("Neg", ["a"], ["t"])], [], ["t"]),
        "else_branch": body([otherwise], [], ["e"]),
    }
    nodes = [node("Exp", ["x"], ["a"]), node("If", ["c"], ["y"], "choose", **branches)]
    return save_onnx(path, nodes, {"x": X, "c": np.array(True)}, ["y"])


def test_an_if_that_the_input_decides(tmp_path):
    path = branching(tmp_path / "m.onnx", node("Mul", ["a", "x"], ["e"]))
    for truth in (True, False):
        check(path, {"x": X, "c": np.array(truth)})
    assert [port.name for port in load_graph(path, {"a": None}).inputs] == ["x", "c", "a"]
    check(branching(path, node("Transpose", ["a"], ["e"])), {"x": X, "c": np.array(False)})
    assert "the model's input decides whether" in refusal(
        branching(path, node("Einsum", ["a"], ["e"], equation="ij->i"))
    )
    assert "\n  Frobnicate: 'f' in 'choose' (1 layer)\n" in refusal(
        branching(path, node("Frobnicate", ["a"], ["e"], "f"))
    )


def looping(path, trips, stop, outputs=("y", "all"), condition="true"):
    nodes = [
        node("Cast", ["i"], ["f"], to=TensorProto.FLOAT),
        node("Sum", ["v", "x", "f"], ["next"]),
        node("ReduceMax", ["next"], ["peak"], keepdims=0),
        node("Less", [stop, "bound"], ["again"]),
        node("Neg", ["next"], ["row"]),
    ]
    inner = body(nodes, ["i", "go", "v"], ["again", "next", "row"][: 1 + len(outputs)], bound=np.float32(15))
    layer = node("Loop", ["" if trips is None else "trips", condition, "x"], outputs, body=inner)
    return save_onnx(path, [layer], {"x": X}, outputs, {"trips": np.int64(trips or 0), "true": True})


@pytest.mark.parametrize("trips", [1, 4, 2**63 - 1, None])
def test_loops_of_a_known_length(trips, tmp_path):
    check(looping(tmp_path / "m.onnx", trips, "f"), {"x": X})


def test_a_loop_that_the_input_stops(tmp_path):
    path = looping(tmp_path / "m.onnx", 5, "peak", ["y"])
    for x in (X, X * 9, X * 0):
        check(path, {"x": x})
        check(looping(tmp_path / "rows.onnx", 5, "peak"), {"x": x})
        check(looping(tmp_path / "while.onnx", None, "peak", ["y"]), {"x": x})
    assert "its results grow with its trips, which have no bound" in refusal(looping(path, None, "peak"))
    assert "disagree" in refusal(looping(path, 30, "f", condition=""))


def test_nested_loops_stay_loops(tmp_path):
    inner = body([node("Identity", ["go"], ["again"]), node("Neg", ["u"], ["w"])], ["i", "go", "u"], ["again", "w"])
    outer = body([node("Loop", ["n", "", "v"], ["z"], body=inner)], ["j", "on", "v"], ["on", "z"])
    path = save_onnx(tmp_path / "m.onnx", [node("Loop", ["n", "", "x"], ["y"], body=outer)], {"x": X}, ["y"], {"n": 51})
    check(path, {"x": X})
    assert len(load_graph(path, {}).nodes) < 20


@pytest.mark.parametrize(("axis", "backwards"), [(0, 0), (1, 1), (-1, 0)])
def test_scan(axis, backwards, tmp_path):
    nodes = [node("Mul", ["s", "k"], ["p"]), node("Add", ["p", "item"], ["next"]), node("Neg", ["next"], ["row"])]
    layer = node(
        "Scan",
        ["start", "x"],
        ["y", "all"],
        body=body(nodes, ["s", "item"], ["next", "row"]),
        num_scan_inputs=1,
        scan_input_axes=[axis],
        scan_input_directions=[backwards],
        scan_output_axes=[axis],
        scan_output_directions=[1 - backwards],
    )
    feeds = {"x": X, "start": X.sum(axis)}
    check(save_onnx(tmp_path / "m.onnx", [layer], feeds, ["y", "all"], {"k": np.float32(0.5)}), feeds)


def with_functions(path, innermost):
    def referring(layer, name, to):
        layer.attribute.append(onnx.AttributeProto(name=name, ref_attr_name=to, type=onnx.AttributeProto.FLOAT))
        return layer

    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("own", 1)]
    leak = [referring(node("LeakyRelu", ["a"], ["l"]), "alpha", "slope"), innermost]
    twice = [referring(node("Leak", ["a"], ["m"], domain="own"), "slope", "s"), node("Neg", ["m"], ["b"])]
    calls = [node("Twice", ["x"], ["y"], "call", domain="own", s=0.5), node("Leak", ["x", "y"], ["z"], domain="own")]
    model = onnx.load(save_onnx(path, calls, {"x": X}, ["y", "z"]))
    model.opset_import.append(opsets[1])
    default = [helper.make_attribute("slope", 0.25)]
    model.functions.append(helper.make_function("own", "Leak", ["a", "low"], ["b"], leak, opsets, [], default))
    model.functions.append(helper.make_function("own", "Twice", ["a"], ["b"], twice, opsets, ["s"]))
    onnx.save(model, path)
    return path


def test_local_functions(tmp_path):
    path = tmp_path / "m.onnx"
    graph = load_graph(with_functions(path, node("Clip", ["l", "low"], ["b"])), {}, ["y"])
    b = Batch()
    b.include(graph, [X], [-np.where(X < 0, X / 2, X)], "an absent input")
    b.check(None)
    check(with_functions(path, node("Add", ["l", "a"], ["b"])), {"x": X})
    assert "Frobnicate: 'b' in 'call'" in refusal(with_functions(path, node("Frobnicate", ["l"], ["b"])))
    assert "own.Twice: 'b' in 'call'" in refusal(with_functions(path, node("Twice", ["l"], ["b"], domain="own")))


@pytest.mark.parametrize(
    ("layer", "opset", "words"),
    [
        (node("Shrink", ["x"], ["y"], slope=1.0), 19, "its attribute 'slope' is not supported"),
        (node("RMSNormalization", ["x", "x"], ["y"]), 19, "does not define it in opset 19"),
        (node("NegativeLogLikelihoodLoss", ["x", "x"], ["y"], reduction="max"), 19, "reduction='max'"),
    ],
)
def test_function_refusals(layer, opset, words, tmp_path):
    assert words in refusal(save_onnx(tmp_path / "m.onnx", [layer], {"x": X}, ["y"], opset=opset))


def test_a_loop_that_reads_one_sequence_and_fills_another(tmp_path):
    text = """net (float[N, 2, 3] x) => (float[?, ?, ?] stacked, float[?, ?] joined) {
        rows = SplitToSequence<keepdims=0>(x) count = SequenceLength(rows) none = SequenceEmpty()
        all = Loop(count, yes, none) <body = step (int64 i, bool go, seq(float[2, 3]) some)
            => (bool again, seq(float[2, 3]) more) {
            again = Identity(go) row = SequenceAt(rows, i) new = Sin(row) more = SequenceInsert(some, new)
        }>
        stacked = ConcatFromSequence<axis=-1, new_axis=1>(all) joined = ConcatFromSequence<axis=1>(all)
    }"""
    path = parsed(tmp_path / "m.onnx", text, yes=True)
    for steps, dims in (1, (1, 5000)), (7, (1, 5000)), (7, (7, 7)):
        graph, x = convert(select(read_model(path), sizing=Sizing({"N": dims})), {}), Batch().values((steps, 2, 3))
        for actual, expected in zip(evaluate(graph, [x]), run_onnxruntime(path, {"x": x}), strict=True):
            assert_matches(actual, expected)
    returning = text.replace("float[?, ?] joined", "seq(float[2, 3]) all").replace("[N", "[4")
    assert "the output 'all' is not a tensor" in refusal(parsed(path, returning, yes=True))
