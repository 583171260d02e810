"""The figures, against scikit-learn, SciPy, the formats' own runtimes and arithmetic."""

import json

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.datasets import load_digits

import crosskern
from crosskern.evaluation import statistics
from crosskern.evaluation.plan import Request, plan_evaluation
from crosskern.verification.run_options import run_options
from tests.support.models import ROOT, node, normal, run_onnxruntime, save_onnx
from tests.support.recording import command
from tests.support.scores import echo_model, giving
from tests.support.slow import slow

DIGITS = load_digits()
PIXELS = (DIGITS.images / 16).astype(np.float32)


def onnx_scores(path):
    return PIXELS[:, None], run_onnxruntime(path, {"image": PIXELS[:, None]})[0]


def litert_scores(path):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    (given,), (wanted,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero_point = given["quantization"]
    interpreter.resize_tensor_input(given["index"], (*PIXELS.shape, 1))
    interpreter.allocate_tensors()
    interpreter.set_tensor(given["index"], np.rint(PIXELS[..., None] / scale + zero_point).astype(np.int8))
    interpreter.invoke()
    return PIXELS[..., None], interpreter.get_tensor(wanted["index"])


def tensorflow_scores(path):
    import tensorflow as tf

    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
        (x,) = (op.outputs[0] for op in session.graph.get_operations() if op.type == "Placeholder")
        samples = PIXELS.reshape(-1, *x.shape[1:])
        run = session.make_callable("probabilities:0", [x])
        return samples, np.concatenate([run(one[None]) for one in samples])


@pytest.mark.parametrize(
    ("model", "reference"),
    [
        ("digits_cnn/model.onnx", onnx_scores),
        ("digits_qdq/model.onnx", onnx_scores),
        ("digits_int8/model.tflite", litert_scores),
        ("digits_mlp/model.pb", tensorflow_scores),
        pytest.param("digits_binary/model.pb", tensorflow_scores, marks=slow),
    ],
)
def test_the_digits_get_scikit_learns_figures(model, reference, tmp_path):
    samples, scores = reference(path := ROOT / "examples" / model)
    np.save(tmp_path / "x.npy", samples)
    np.save(tmp_path / "y.npy", DIGITS.target)
    command("evaluate", path, tmp_path / "x.npy", "--labels", tmp_path / "y.npy", "--json", tmp_path / "r.json")
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    is_right = scores.argmax(axis=1) == DIGITS.target
    assert result["top_1"] == metrics.accuracy_score(DIGITS.target, scores.argmax(axis=1))
    assert result["top_5"] == metrics.top_k_accuracy_score(DIGITS.target, scores, k=5)
    assert result["wrong"] == np.flatnonzero(~is_right).tolist()
    interval = stats.binomtest(is_right.sum(), len(is_right)).proportion_ci(method="wilson")
    assert result["intervals"]["top_1"] == pytest.approx(interval)


def test_the_answers_that_quantisation_changed():
    small, large = ROOT / "examples/digits_qdq/model.onnx", ROOT / "examples/digits_cnn/model.onnx"
    samples = ((PIXELS + np.roll(PIXELS, 1, axis=0)) / 2)[:, None]  # two digits in each, which makes close calls
    codes, logits = (run_onnxruntime(path, {"image": samples})[0] for path in (small, large))
    found = crosskern.evaluate(small, samples, "onnxruntime", labels=DIGITS.target, against=large)
    (result,), now, before = found.results, codes.argmax(axis=1), logits.argmax(axis=1)
    assert found.baseline.model == str(large) and found.baseline.top_1 == np.mean(before == DIGITS.target)
    changed = [(n, DIGITS.target[n], before[n], now[n]) for n in np.flatnonzero(now != before)]
    assert sorted((x.index, x.label, x.baseline, x.answer) for x in result.changed) == changed
    assert result.agreement == np.mean(now == before)
    was_right = [x.baseline == x.label for x in result.changed]
    assert was_right == sorted(was_right, reverse=True) and was_right[0] and not was_right[-1]
    expected = 10 * np.log10(np.sum(logits**2) / np.sum((codes - logits) ** 2))
    assert result.baseline_snr == pytest.approx(expected, abs=0.01)


def test_a_float_model_gets_the_real_values_of_codes_in_its_own_layout():
    small, large = ROOT / "examples/digits_int8/model.tflite", ROOT / "examples/digits_cnn/model.onnx"
    codes = np.rint(PIXELS[:9, ..., None] * 255 - 128).astype(np.int8)
    plan = plan_evaluation(Request(small, codes, against=large), run_options(), {})
    other = plan.baseline.subject
    given = np.concatenate([x for (x,) in plan.dataset.runs(other.slots)])
    assert given == pytest.approx(PIXELS[:9, None], abs=0.51 / 255) and other.selection.outputs == ("probabilities",)
    assert plan.subject.real(np.int8([-128, 0])).tolist() == [0, 0.5]


def test_ties_and_nan_pass_no_threshold(tmp_path):
    nan, inf = np.nan, np.inf
    scores = [
        [9, 1, 2, 3, 4, 5, 6],  # right
        [0, -inf, -inf, -inf, -inf, -inf, -inf],  # right, with the others masked
        [9, 9, 0, 0, 0, 0, 0],  # right by the order of equal scores
        [1, 1, 1, 1, 1, 1, 1],
        [nan, 1, 2, 3, 4, 5, 6],  # argmax would pick the NaN
        [9, 1, 2, 3, 4, 5, nan],
        [inf, 1, 2, 3, 4, 5, 6],
        [9, 0, 0, 0, 0, 0, 0],  # in the top five only by that order
    ]
    model, labels = echo_model(tmp_path / "m.onnx", 7), [0, 0, 0, 0, 0, 0, 0, 6]
    found = crosskern.evaluate(model, giving(scores), labels=labels, min_top_1=3 / 8, min_top_5=3 / 8)
    (result,) = found.results
    assert (result.top_1, result.top_5, result.unanswered) == (3 / 8, 4 / 8, 4)
    assert result.lucky == {"top_1": 1, "top_5": 1}
    assert [(x.value, x.passed) for x in result.thresholds] == [(2 / 8, False), (3 / 8, True)]
    assert not found and found.exit_status == 1
    (result,) = crosskern.evaluate(model, giving(scores)).results
    assert result.agreement == 4 / 8 and result.baseline_snr == -inf


@pytest.mark.parametrize("size", [1, 2])
def test_auc(size, tmp_path):
    labels = np.arange(300) % 3 == 0
    scores = np.round(normal(300, size) + labels[:, None] * np.arange(2 - size, 2), 1).astype(np.float32)
    model = echo_model(tmp_path / "m.onnx", size)
    (result,) = crosskern.evaluate(model, giving(scores), "onnxruntime", labels=labels).results
    margins = scores.astype(float) @ [-1, 1][-size:]
    assert result.auc == pytest.approx(metrics.roc_auc_score(labels, margins), abs=1e-12)
    assert (result.top_1 is None, result.top_5) == (size == 1, None)


def test_an_autoencoders_error_is_its_anomaly_score(tmp_path):
    model = save_onnx(tmp_path / "m.onnx", [node("Tanh", ["x"], ["y"])], {"x": (1, 6)}, ["y"])
    labels = np.arange(200) % 2
    samples = (normal(200, 6) * (1 + labels[:, None])).astype(np.float32)
    (result,) = crosskern.evaluate(model, samples, "onnxruntime", labels=labels).results
    errors = np.square(np.tanh(samples) - samples).mean(axis=1)
    assert result.auc == pytest.approx(metrics.roc_auc_score(labels, errors), abs=2e-4)


def test_a_nan_score_loses_to_every_other():
    scores, labels = np.array([np.nan, 5, 6, np.nan, 0, 1]), np.array([1, 1, 1, 0, 0, 0], bool)
    assert statistics.auc(scores, labels).value == pytest.approx(4 / 9)
    assert statistics.auc(np.full(6, np.nan), labels).value == 0


def test_regression(tmp_path):
    wanted = normal(2100, 7)
    outputs = wanted + normal(2100, 7, seed=1) / 10
    model, other = echo_model(tmp_path / "m.onnx", 7), echo_model(tmp_path / "other.onnx", 7, factor=0.5)
    found = crosskern.evaluate(model, giving(outputs), labels=wanted, against=other, min_snr=19, max_drop=0)
    power = np.mean(wanted.astype(float) ** 2)
    for row, values in zip(found.rows, (outputs / 2, outputs), strict=True):
        assert row.snr == pytest.approx(10 * np.log10(power / metrics.mean_squared_error(wanted, values)), abs=1e-4)
    assert found and found.metric == "snr" and found.results[0].baseline_snr == pytest.approx(0)
    assert len(found.results[0].changed) == 2100


def test_the_intervals_hold_the_truth_95_times_in_100():
    random, labels, hits = np.random.default_rng(0), np.arange(200) < 60, np.zeros(2)
    for _ in range(2000):
        area = statistics.auc(random.normal(size=200) + 1.5 * labels, labels)
        ratio = statistics.snr(random.chisquare(4, 200), random.chisquare(4, 200) / 100)
        hits += area.low < stats.norm.cdf(1.5 / 2**0.5) < area.high, ratio.low < 20 < ratio.high
    assert hits / 2000 == pytest.approx([0.95, 0.95], abs=0.015)


def test_few_samples_prove_little():
    assert statistics.auc(np.arange(6.0), np.arange(6) > 2).low < 0.5
    assert statistics.snr(np.ones(1), np.ones(1)) == (0, -np.inf, np.inf)
