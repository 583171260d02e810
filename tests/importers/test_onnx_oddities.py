"""ONNX files that exporters write beside the standard, and damaged ones."""

import numpy as np
import onnx
import pytest

from crosskern.errors import InputError
from crosskern.importers import load_graph, read_model, select
from crosskern.ir.evaluate import evaluate
from crosskern.sensitivity.probe import Probe
from tests.support.graphs import assert_matches
from tests.support.models import crosskern, node, normal, run_onnxruntime, save_onnx

GRAMS = {"mode": "TF", "ngram_counts": [0, 1], "ngram_indexes": [0, 1], "pool_int64s": [1, 1, 2], "max_gram_length": 2}
MATRIX, POSITIONS, CODES = normal(2, 2), np.int64([[0, 1], [1, 0]]), np.ones((1, 1, 2, 2), "u1")


def one_layer(folder, op, operands, **attributes):
    """The first operand is the input, and the others are constants."""
    (domain, _, op), names = op.rpartition("."), [f"x{n}" for n in range(len(operands))]
    layer = node(op, names, ["y"], domain=domain, **attributes)
    path = save_onnx(
        folder / "m.onnx", [layer], {"x0": operands[0]}, ["y"], dict(zip(names[1:], operands[1:], strict=True))
    )
    if domain:
        (model := onnx.load(path)).opset_import.add(domain=domain, version=1)
        onnx.save(model, path)
    return path


def test_pytorchs_stft_has_no_axis_of_parts(tmp_path):
    path = one_layer(tmp_path, "STFT", [x := normal(2, 40), np.int64(4), normal(8), np.int64(8)])
    assert_matches(evaluate(load_graph(path, {}), [x])[0], run_onnxruntime(path, {"x0": x})[0], "y")


def test_a_skip_count_beyond_the_row_costs_nothing(tmp_path):
    x = np.int64([1, 2, 0, 2])
    path = one_layer(tmp_path, "TfIdfVectorizer", [x], **GRAMS, min_gram_length=1, max_skip_count=2**31)
    assert evaluate(load_graph(path, {}), [x])[0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "reason"),
    [
        ("ScatterElements", [MATRIX, POSITIONS, MATRIX.astype("f8")], {"reduction": "add"}, "updates of float64"),
        ("ScatterElements", [MATRIX, POSITIONS, MATRIX.ravel()], {}, "ranks 2, 2 and 1"),
        ("TopK", [MATRIX, np.int64([1])], {"largest": 2}, "largest=2"),
        ("DFT", [normal(1, 4, 2)], {"axis": 2}, "its axis is the last"),
        ("RoiAlign", [normal(1, 1, 4, 4), normal(1, 4), np.int64([0])], {"sampling_ratio": 2**31}, "sampling_ratio"),
        ("TfIdfVectorizer", [POSITIONS], GRAMS | {"min_gram_length": 3, "max_skip_count": 0}, "3 to 2 words"),
        ("ConvInteger", [CODES, normal(1, 1, 1, 1)], {}, "the type of its codes"),
        ("com.microsoft.DynamicQuantizeMatMul", [MATRIX, MATRIX, np.float32(1)], {}, "the type of its codes"),
        ("com.microsoft.MultiHeadAttention", [normal(1, 2, 2)] * 3, {"num_heads": 1, "unidirectional": 2}, "=2"),
        (
            "ai.onnx.ml.LinearRegressor",
            [MATRIX],
            {"coefficients": [1.0] * 4, "intercepts": [1.0], "targets": 2},
            "1 intercepts for 2 targets",
        ),
    ],
)
def test_a_damaged_layer_is_refused(op, operands, attributes, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        load_graph(one_layer(tmp_path, op, operands, **attributes), {})


def test_a_recorded_suite_allows_for_any_right_order(tmp_path):
    """The scores differ by little more than rounding, and one power is so near its limit that rounding may drop it."""
    layers = [
        node("Sigmoid", ["x"], ["chances"]),
        node("ReduceMax", ["chances", "last"], ["best"], keepdims=0),
        node("ArgMax", ["chances"], ["classes"], axis=-1),
        node("Unsqueeze", ["best", "first"], ["scores"]),
        node("NonMaxSuppression", ["boxes", "scores", "count", "overlap"], ["picks"]),
        node("TopK", ["x", "count"], ["top", "places"], axis=1, sorted=0),
        node("Exp", ["z"], ["powers"]),
        node("Greater", ["powers", "one"], ["is_kept"]),
        node("NonZero", ["is_kept"], ["kept"]),
    ]
    constants = {"last": [-1], "first": [0], "count": [60], "overlap": np.float32(0.5), "one": np.float32(1)}
    inputs = {"x": normal(1, 200, 2) / 100 + np.float32([8, 0]), "z": np.float32([2, -1, 4e-7])}
    outputs = "picks", "classes", "top", "kept"
    path = save_onnx(tmp_path / "m.onnx", layers, inputs, outputs, constants | {"boxes": normal(1, 200, 4)})
    np.savez(tmp_path / "inputs.npz", **inputs)
    crosskern("record", path, tmp_path / "inputs.npz", "-o", tmp_path / "suite")
    assert "put back" in crosskern("verify", tmp_path / "suite", "-v")


def test_no_ties_follow_a_suppression_that_the_reference_ends_elsewhere(tmp_path):
    """They would hold the probe's own values, which `verify` would then put in the place of right ones."""
    layers = [
        node("Sigmoid", ["x"], ["scores"]),
        node("NonMaxSuppression", ["boxes", "scores", "count", "overlap"], ["picks"]),
        node("Cast", ["picks"], ["y"], to=onnx.TensorProto.FLOAT),
    ]
    x, constants = 8 + normal(1, 1, 50) / 1000, {"boxes": normal(1, 50, 4), "count": [50], "overlap": np.float32(0.5)}
    path = save_onnx(tmp_path / "m.onnx", layers, {"x": x}, ["y", "picks", "scores"], constants)
    _, picks, scores = run_onnxruntime(path, {"x": x})
    found = Probe(select(read_model(path)), {}).measure([x], {"picks": picks[:1], "scores": scores}, False)
    assert list(found.ties) == ["scores"]
