"""`crosskern debug`, on real builds. Each fault is made by the test, so the test knows where it is."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.faults import FAULTS, InStep, sites
from benchmarks.mutations import Subject
from crosskern import InputError
from crosskern.debugging.findings import FAULTS as BLAMES
from crosskern.debugging.session import Request, debug
from crosskern.emit import emit_project
from crosskern.importers import read_model
from crosskern.network import one_target
from crosskern.reports.debugging import explanation
from crosskern.verification.plan import model_job
from crosskern.verification.run_options import RunOptions
from tests.support.models import ROOT, crosskern, node, run_onnxruntime, save_case, save_onnx
from tests.support.tflite_cases import CASES, Draw
from tests.support.tflite_models import inputs_of, run_reference, serialise

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((1, 5, 6, 6), np.float32)
WEIGHTS = {name: RANDOM.standard_normal((5, 5, 3, 3), np.float32) for name in ("w1", "w2")}
WEIGHTS["scale"] = RANDOM.standard_normal((5, 1, 1), np.float32)
LAYERS = [
    node("Conv", ["x", "w1"], ["a/1:0"], "=first()", pads=[1] * 4),
    node("Mul", ["a/1:0", "scale"], ["b"], "scaled"),
    node("Relu", ["b"], ["c"], "relu"),
    node("Conv", ["c", "w2"], ["y"], "second", pads=[1] * 4),
]
TENSORS = ["a/1:0", "b", "c", "y"]


def diagnose(folder, target="native", **request):
    job = model_job(folder, one_target(target), RunOptions(timeout=60))
    return list(debug(job, Request(**request)))


def verdicts(diagnosis):
    return {layer.name: layer.verdict for layer in diagnosis.layers}


def recorded(folder, kept=TENSORS, **other_weights):
    """A suite whose files are of a model with the other weights."""
    save_onnx(folder / "model.onnx", LAYERS, {"x": X}, ["y"], WEIGHTS)
    other = save_onnx(folder.parent / "other.onnx", LAYERS, {"x": X}, TENSORS, WEIGHTS | other_weights)
    values = dict(zip(TENSORS, run_onnxruntime(other, {"x": X}), strict=True))
    save_case(folder / "case0", [X], [values["y"]])
    (folder / "case0/layers").mkdir()
    for n, name in enumerate(kept):
        np.save(folder / f"case0/layers/{n:03}_{name.replace('/', '_').replace(':', '_')}.npy", values[name])
    return folder, values


@pytest.mark.parametrize("against", [None, "runtime", "numpy", "generic"])
def test_a_sound_build_agrees_with_every_kind_of_reference(against, tmp_path):
    (found,) = diagnose(recorded(tmp_path / "s")[0], against=against)
    assert verdicts(found) == {"=first()": "fused", "scaled": "fused", "relu": "agrees", "second": "agrees"}
    assert found.layers[2].fused_with == ("=first()", "scaled")
    assert (found.verdict, found.exit_status) == ("agrees", 0)


@pytest.mark.parametrize(("weights", "layer"), [("w1", "=first()"), ("scale", "scaled"), ("w2", "second")])
def test_other_weights_are_found_even_in_a_fused_layer(weights, layer, tmp_path):
    (found,) = diagnose(recorded(tmp_path / "s", **{weights: WEIGHTS[weights] * np.float32(1.01)})[0])
    assert [name for name, verdict in verdicts(found).items() if verdict in BLAMES] == [layer]
    assert (found.culprit.name, found.first_divergent.name, found.exit_status) == (layer, layer, 1)


def test_no_layer_is_blamed_for_inputs_that_the_reference_lacks(tmp_path):
    (found,) = diagnose(recorded(tmp_path / "s", ["y"], w1=-WEIGHTS["w1"])[0], against="files")
    assert not set(verdicts(found).values()) & set(BLAMES)
    assert (verdicts(found)["second"], found.exit_status) == ("undecided", 1)


def test_a_wrong_expected_output_is_told_from_a_wrong_build(tmp_path):
    (found,) = diagnose(recorded(tmp_path / "s", [], w1=-WEIGHTS["w1"])[0])
    assert (found.verdict, found.culprit, found.exit_status) == ("expected differs", None, 1)
    assert explanation(found)[0] == "The suite's expected values differ from the reference."
    assert "Every layer agrees with the reference." in explanation(found)


def test_a_layer_that_drifts_is_not_said_to_agree(tmp_path):
    (found,) = diagnose(recorded(tmp_path / "s")[0])
    assert explanation(found)[0] == "Every layer agrees with the reference."
    drifting = replace(found.layers[0], verdict="drift"), *found.layers[1:]
    assert explanation(replace(found, layers=drifting))[0] == "No layer is at fault."


def test_the_command_writes_tensors_and_a_table(tmp_path):
    suite, values = recorded(tmp_path / "s", w2=-WEIGHTS["w2"])
    dump, table = tmp_path / "dump", tmp_path / "layers.csv"

    def dumped(part):
        folder = dump / "case0" / part
        names = json.loads((folder / "names.json").read_text())
        assert len(list(folder.glob("*.npy"))) == len(names)
        return {name: np.load(folder / file) for file, name in names.items()}

    output = crosskern("debug", suite, "--csv", table, "--dump", dump, status=1)
    assert output.splitlines()[-1] == "FAILED: Wrong kernel in 'second' (Conv)."
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["layer"] for row in rows] == ["'=first()", "scaled", "relu", "second"]
    assert float(rows[-1]["cosine"]) == pytest.approx(-1) and rows[-1]["verdict"] == "wrong kernel"
    np.testing.assert_allclose(dumped("actual")["c"], values["c"], atol=1e-4)  # stored padded, and channels last
    assert list(dumped("recomputed")) == TENSORS[:2] and list(dumped("reference")) == TENSORS
    crosskern("debug", suite, "--dump", dump, "--dump-failures", status=1)
    assert list(dumped("actual")) == ["y"]
    crosskern("debug", suite, "--dump", dump, "--dump-layer", "relu", status=1)
    assert list(dumped("actual")) == ["c"]
    assert "did you mean 'relu'" in crosskern("debug", suite, "--dump", dump, "--dump-layer", "rely", status=2)


def test_bad_requests(tmp_path):
    suite, _ = recorded(tmp_path / "s", [])
    for request, message in (
        ({"against": "oracle"}, "there is no reference 'oracle'"),
        ({"against": "files"}, "keeps no inner layers"),
        ({"against": "litert"}, "takes .tflite models"),
        ({"cases": ["case7"]}, "has no case 'case7'; it has case0"),
        ({"target": "onnxruntime"}, "only generated code can be stepped"),
    ):
        with pytest.raises(InputError, match=message):
            diagnose(suite, **request)
    np.save(suite / "case0/layers/000_c.npy", np.zeros((1, 6, 6, 5), np.float32))
    with pytest.raises(InputError, match=r"float32\[1x6x6x5\] for 'c', which is float32\[1x5x6x6\]"):
        diagnose(suite)
    (suite / "case0/layers/names.json").write_text('{"../input_0.npy": "c"}')
    with pytest.raises(InputError, match="files beside it"):
        diagnose(suite)


def test_drift_and_the_first_infinity(tmp_path):
    """Two sums of the same terms in another order, whose difference is magnified."""
    x, w = RANDOM.standard_normal((4, 300), np.float32), RANDOM.standard_normal((300, 9), np.float32)
    nodes = [
        node("MatMul", ["x", "w"], ["a"], "forwards"),
        node("Gather", ["x", "order"], ["r"], "reverse", axis=1),
        node("MatMul", ["r", "v"], ["b"], "backwards"),
        node("Sub", ["a", "b"], ["d"], "noise"),
        node("Mul", ["d", "large"], ["y"], "gain"),
        node("Mul", ["x", "large"], ["big"], "grow"),
        node("Exp", ["big"], ["e"], "overflow"),
        node("Neg", ["e"], ["z"], "after"),
    ]
    constants = {"w": w, "v": w[::-1], "order": np.arange(300)[::-1], "large": np.float32(1e5)}
    model = save_onnx(tmp_path / "model.onnx", nodes, {"x": x}, ["y", "z"], constants)
    save_case(tmp_path / "case0", [x], run_onnxruntime(model, {"x": x}))
    (found,) = diagnose(tmp_path)
    assert (found.verdict, found.culprit.name, found.exit_status) == ("drift", "gain", 1)
    assert found.first_non_finite.name == "overflow"


def test_a_flip_is_found_though_the_reference_rounds_as_the_build_does(tmp_path):
    x = np.float32([[0.25, 1.25, 3.0, 0.75]])
    nodes = [node("Mul", ["x", "two"], ["a"], "double"), node("Round", ["a"], ["y"], "round")]
    save_onnx(tmp_path / "model.onnx", nodes, {"x": x}, ["y"], {"two": np.float32(2)})
    save_case(tmp_path / "near", [x], [np.float32([[0, 3, 6, 2]])])
    save_case(tmp_path / "far", [x], [np.float32([[0, 2, 7, 2]])])
    save_case(tmp_path / "right", [x], [np.float32([[0, 2, 6, 2]])])
    far, near = diagnose(tmp_path, against="numpy")
    assert (far.verdict, near.verdict, near.culprit.name) == ("expected differs", "boundary flip", "round")
    (flip,) = near.culprit.flips
    assert (flip.index, flip.boundary, flip.actual, flip.expected) == ((0, 1), 2.5, 2, 3) and flip.distance < 1e-6


def test_a_stale_halo_makes_its_convolution_the_first_with_nan(tmp_path, monkeypatch):
    def without_a_border(*arguments):
        project, fault = emit_project(*arguments), FAULTS["a stale halo"]
        return replace(project, files=fault.plant(project.files, one_target("native").name, 0))

    monkeypatch.setenv("CXXFLAGS", "")
    monkeypatch.setattr("crosskern.compiler.pipeline.emit_project", without_a_border)
    (found,) = diagnose(recorded(tmp_path / "s")[0])
    assert (found.verdict, found.culprit.name, found.culprit.kernel) == ("wrong kernel", "=first()", "pad")
    assert found.first_non_finite is found.culprit and found.culprit.percent_incorrect > 0


@pytest.mark.parametrize("target", ["x86-avx2"], indirect=True)
def test_planted_faults(target, tmp_path, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "")
    subject = Subject("digits_int8", target, tmp_path)
    assert subject.sound.verdict == "agrees"
    for kind in ("a stale halo", "a write over the step's input", "a crash", "a pass that mirrors a window"):
        outcome = subject.attempt(FAULTS[kind], sites(FAULTS[kind], subject.files, target.name)[-1])
        assert outcome.is_named, (kind, outcome)


@pytest.mark.parametrize("target", ["aarch64-dotprod"], indirect=True)
def test_shifted_codes_are_read_as_the_models_own(target):
    (found,) = diagnose(ROOT / "examples/digits_qdq", target.name, cases=["one"])
    stored = [layer for layer in found.layers if layer.operator == "QuantizeLinear" and layer.is_stored]
    assert len(stored) >= 4 and {(layer.verdict, layer.max_error) for layer in stored} == {("agrees", 0)}


def test_recurrent_layers_and_their_state(tmp_path):
    name = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    ops = [CASES[name][0](name, Draw(0, "int8"))]
    content, arrays = serialise(ops), [tensor.data for tensor in inputs_of(ops)]
    (tmp_path / "model.tflite").write_bytes(content)
    for case in ("first", "second"):
        save_case(tmp_path / case, arrays, run_reference(content, arrays)[0])
    assert [(d.verdict, d.layers[0].max_error) for d in diagnose(tmp_path, cases=["*"])] == [("agrees", 0)] * 2


def test_a_long_recurrence_hides_neither_other_weights_nor_a_lost_state(tmp_path, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "")
    name, target = "UNIDIRECTIONAL_SEQUENCE_LSTM", one_target("native").name
    ops = [CASES[name][0](name, Draw(0, "float32"))]
    content, arrays = serialise(ops), [tensor.data for tensor in inputs_of(ops)]
    (tmp_path / "model.tflite").write_bytes(content)
    ops[0].inputs[2].data *= np.float32(1.2)
    (other,) = run_reference(serialise(ops), arrays)[0]
    save_case(tmp_path / "case", arrays, [other])
    (tmp_path / "case/layers").mkdir()
    np.save(tmp_path / "case/layers/000_y.npy", other)
    (tmp_path / "case/layers/names.json").write_text(
        json.dumps({"000_y.npy": read_model(tmp_path / "model.tflite").outputs[0]})
    )
    (found,) = diagnose(tmp_path, against="files")
    assert found.verdict == "wrong kernel" and "other weights" in found.culprit.detail

    def without_keeping(*arguments):
        project = emit_project(*arguments)
        last = len(json.loads(project.files["manifest.json"])["targets"][target]["steps"]) - 1
        return replace(project, files=InStep("", r"\{\n", "{ return;\n").plant(project.files, target, last))

    monkeypatch.setattr("crosskern.compiler.pipeline.emit_project", without_keeping)
    (found,) = diagnose(tmp_path, against="numpy")
    assert found.verdict == "wrong kernel" and "inputs that the step had" in found.culprit.detail


def test_on_a_board(lab, tmp_path):
    lab.enter("b", lab.board(), [one_target("native").name])
    output = crosskern("debug", recorded(tmp_path / "s", w2=-WEIGHTS["w2"])[0], "--board", "b", status=1)
    assert " on b: " in output and "Wrong kernel in 'second'" in output


def test_a_tarball_is_checked_from_its_own_files(corpus):
    (found,) = diagnose(corpus / "pb_lmnet_toy_tarball")
    assert (found.reference, found.verdict) == ("the case's own files", "agrees")
    assert len(found.layers) == 9 and all(layer.max_error < 1e-5 for layer in found.layers)


def test_boundary_flips_in_a_low_bit_network(corpus):
    if not (folder := corpus.parent / "hard-cases/lmnet_boundary_flips").is_dir():
        pytest.skip("there are no hard cases beside the corpus")
    failing = [found for found in diagnose(folder, against="numpy") if not found.case_passed]
    assert failing
    for found in failing:
        assert found.verdict == "boundary flip" and found.culprit.name.startswith("conv1/")
        assert found.culprit.flips[0].distance < 1e-5 and not set(verdicts(found).values()) & set(BLAMES)
