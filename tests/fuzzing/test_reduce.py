from contextlib import closing
from itertools import pairwise

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from crosskern import verify
from crosskern.cli import app
from crosskern.fuzzing.reducing.formats import split_model
from crosskern.fuzzing.reducing.model_case import RuntimePool
from crosskern.fuzzing.reducing.parts import ModelParts
from crosskern.fuzzing.reducing.session import minimise
from crosskern.importers import read_model, select
from crosskern.suites.model import select_model
from crosskern.suites.suite import read_suite
from tests.support.models import ROOT, crosskern, doubling_suite, node, run_onnxruntime, save_case, save_onnx
from tests.support.planted import plant
from tests.support.slow import slow
from tests.support.tflite_models import Op, Tensor, fixed, given, run_reference, serialise

WIDTHS = [8] * 15 + [9] + [8] * 10  # of 25 products, each with an activation; only one sums 9 values
WRONG, CRASH = "if (Last::kExtent == 9) return;", "if (Last::kExtent == 9) __builtin_trap();"


def matrices(random, widths):
    return [np.linalg.qr(random.standard_normal((9, 9)))[0][:m, :n] for m, n in pairwise(widths)]


def onnx_chain(folder, widths=WIDTHS):
    random, nodes = np.random.default_rng(0), []
    weights = {f"w{n}": w.astype(np.float32) for n, w in enumerate(matrices(random, widths))}
    for n, w in enumerate(weights):
        nodes += node("MatMul", [f"x{n}", w], [f"y{n}"]), node("LeakyRelu", [f"y{n}"], [f"x{n + 1}"], alpha=0.9)
    x = random.standard_normal((5, widths[0]), np.float32)
    model = save_onnx(folder / "model.onnx", nodes, {"x0": ("rows", widths[0])}, nodes[-1].output, weights)
    save_case(folder / "case0", [x], run_onnxruntime(model, {"x0": x}))
    return folder


def tflite_chain(folder):
    random, ops = np.random.default_rng(0), []
    first = x = given(random.integers(-100, 100, (5, 8)), "int8", scale=0.05)
    for w in matrices(random, WIDTHS):
        y, z = (Tensor("int8", (5, w.shape[1]), 0.05) for _ in range(2))
        weights = fixed(np.rint(w.T * 127), "int8", scale=1 / 127)
        ops += (
            Op("FULLY_CONNECTED", [x, weights, None], [y], ("FullyConnected", {})),
            Op("LEAKY_RELU", [y], [z], ("LeakyRelu", {"alpha": 0.9})),
        )
        x = z
    save_case(folder / "case0", [first.data], run_reference(content := serialise(ops), [first.data])[0])
    (folder / "model.tflite").write_bytes(content)
    return folder


def reduce(*arguments):
    """In this process, which has the planted fault."""
    done = CliRunner().invoke(app, ["reduce", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def layers(folder):
    return [layer.op for layer in read_model(read_suite(folder).model).layers if layer.inputs]


@pytest.mark.parametrize(("chain", "culprit"), [(onnx_chain, "MatMul"), (tflite_chain, "FULLY_CONNECTED")])
def test_fifty_layers_come_down_to_the_faulty_one(chain, culprit, tmp_path, monkeypatch):
    suite, out = chain(tmp_path / "suite"), tmp_path / "small"
    assert len(layers(suite)) == 50
    with monkeypatch.context() as patch:
        plant(patch, WRONG)
        assert f"crosskern verify {out} -t" in reduce(suite, "-o", out)
        assert verify(out).exit_status == 1
    assert layers(out) == [culprit] and np.load(out / "case0/input_0.npy").shape == (5, 9)
    assert read_suite(out).model.stat().st_size < read_suite(suite).model.stat().st_size / 8
    assert verify(out), "once the fault is mended, it is a test that passes"


@slow
def test_a_crash_is_not_traded_for_another_failure_and_settings_are_kept(tmp_path, monkeypatch):
    suite, out = onnx_chain(tmp_path / "suite", [9, 8, 8]), tmp_path / "small"
    (suite / "suite.toml").write_text('optimize = "size"\n[expected_failure]\nall = "known"')
    plant(monkeypatch, f"{CRASH} else return;")
    assert "crashed" in reduce(suite, "-o", out, "--threads", 2, "--atol", 0.01)
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    settings = read_suite(out).settings
    assert layers(out) == ["MatMul"] and np.load(out / "case0/input_0.npy").shape == (5, 9)
    assert (settings.optimize, settings.threads, settings.tolerance.outputs["0"].atol) == ("size", 2, 0.01)


@pytest.mark.parametrize("needed", [{0}, {31}, {49}, {24, 25}, {3, 17, 40}])
def test_the_search_ends_with_just_what_the_failure_needs(needed):
    trials = []
    assert set(minimise(range(50), lambda kept: trials.append(kept) or needed <= set(kept))) == needed
    assert len(trials) <= 14 * len(needed)


def check_halves(folder, tmp_path):
    """Each half of the layers, as a file of its own, gives the tensors that it gives within the whole."""
    suite = read_suite(folder)
    parts, write = split_model((selection := select_model(suite)).model)
    whole = ModelParts(parts, selection.inputs, selection.outputs)
    arrays = suite.inputs(suite.cases[0], selection.inputs)
    middle, values = len(whole.layers) // 2, dict(zip(selection.inputs, arrays, strict=True))
    with closing(RuntimePool(300)) as runtimes:
        for n, cut in enumerate(map(whole.cut, (whole.layers[:middle], whole.layers[middle:]))):
            inputs, path = {name: values[name] for name in cut.inputs}, tmp_path / f"{n}{suite.model.suffix}"
            path.write_bytes(write(cut.parts, inputs, cut.outputs))
            part = select(read_model(path), (), cut.outputs if path.suffix == ".pb" else ())
            values |= zip(cut.outputs, runtimes.expected(part, [*inputs.values()])[0], strict=True)
    for name, expected in zip(selection.outputs, suite.outputs(suite.cases[0], selection.outputs), strict=True):
        np.testing.assert_allclose(values[name], expected, 1e-4, 1e-4)


@pytest.mark.parametrize("name", ["digits_cnn", "digits_int8", pytest.param("digits_binary", marks=slow)])
def test_a_cut_changes_no_value(name, tmp_path):
    check_halves(ROOT / "examples" / name, tmp_path)


def test_a_cut_changes_no_value_of_a_stateful_model(corpus, tmp_path):
    check_halves(min(corpus.glob("tflite_*lstm*")), tmp_path)


def test_it_says_why_there_is_nothing_to_reduce(tmp_path):
    def refusal(suite, *more):
        return crosskern("reduce", suite, *more, status=2, cwd=tmp_path)

    good, stale = doubling_suite(tmp_path / "good"), doubling_suite(tmp_path / "stale", error=1)
    assert "does not fail" in refusal(good)
    assert "record them again" in refusal(stale)
    assert "no such case" in refusal(stale, "--case", "other")
    assert "not an empty folder" in refusal(stale, "-o", good)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["good", "stale"]


def test_a_refusal_comes_down_to_the_unsupported_layer(tmp_path):
    ops = ["Relu", "Neg", "Abs", "Inverse", "Tanh", "Neg"]
    nodes = [node(op, [f"x{n}"], [f"x{n + 1}"], domain="com.microsoft" * (n == 3)) for n, op in enumerate(ops)]
    x, suite = np.eye(2, dtype=np.float32), tmp_path / "my suite"
    proto = onnx.load(model := save_onnx(suite / "model.onnx", nodes, {"x0": x}, ["x6"]))
    proto.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(proto, model)
    save_case(suite / "case0", [x], run_onnxruntime(model, {"x0": x}))
    assert "1 layer (Inverse)" in crosskern("reduce", suite, cwd=tmp_path)
    assert "Inverse" in crosskern("verify", tmp_path / "my suite-reduced", status=2)
