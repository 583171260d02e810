"""`crosskern debug` on sequences, where the fault is in the state and shows only in a later step."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.faults import InStep
from crosskern.emit import emit_project
from crosskern.system.files import digest
from tests.debugging.test_debug import diagnose
from tests.support.models import crosskern, node, normal, save_onnx
from tests.support.recording import command
from tests.support.slow import slow
from tests.support.streams import SPIKE, frames, smoothed, smoother, stream_suite
from tests.verification.test_sequences import STREAMS


def plant(monkeypatch, is_site, statement):
    """Starts the last step that `is_site` chooses with a statement. Returns a list for that step's layers."""
    layers = []

    def faulty(*arguments):
        project = emit_project(*arguments)
        ((target, plan),) = json.loads(project.files["manifest.json"])["targets"].items()
        *_, step = (n for n, step in enumerate(plan["steps"]) if is_site(step))
        layers[:] = [source["layer"] for source in plan["steps"][step]["sources"]]
        return replace(project, files=InStep("", r"\{\n", f"{{ {statement}\n").plant(project.files, target, step))

    monkeypatch.setenv("CXXFLAGS", "")
    monkeypatch.setattr("crosskern.compiler.pipeline.emit_project", faulty)
    return layers


def works_for(*names):
    return lambda step: any(source["layer"] in names for source in step["sources"])


@pytest.mark.parametrize("against", ["runtime", "numpy", "generic"])
def test_a_sound_sequence_agrees_in_its_last_step(against, tmp_path):
    (found,) = diagnose(stream_suite(tmp_path), against=against)
    assert (found.verdict, found.sequence_step, found.exit_status) == ("agrees", 59, 0)


@pytest.mark.parametrize("against", ["runtime", "numpy"])
def test_an_update_that_is_lost_once_is_found_in_that_step(against, tmp_path, monkeypatch):
    plant(monkeypatch, works_for("cap"), "static int calls; if (calls++ == 18) return;")
    (found,) = diagnose(stream_suite(tmp_path), against=against)
    assert found.verdict == "wrong kernel" and found.culprit.name in ("forget", "remember", "cap")
    assert (found.sequence_step, found.sequence.first_wrong_step) == (18, 19)


@pytest.mark.parametrize(("fault", "layer", "step"), [({"limit": 20}, "cap", SPIKE), ({"decay": -50}, "forget", 1)])
def test_another_update_than_the_recorded_one(fault, layer, step, tmp_path):
    np.save(tmp_path / "frames.npy", frames())
    suite = tmp_path / "suite"
    command("record", smoother(tmp_path / "m.onnx"), tmp_path / "frames.npy", "--state=s=next", "--layers", "-o", suite)
    smoother(suite / "other.onnx", **fault)
    (suite / "suite.toml").write_text((suite / "suite.toml").read_text().replace("m.onnx", "other.onnx"))
    output = crosskern("debug", suite, "--csv", tmp_path / "layers.csv", "--html", tmp_path / "page.html", status=1)
    assert output.splitlines()[-1].startswith(f"FAILED: Wrong kernel in '{layer}'")
    assert output.splitlines()[-1].endswith(f"That is in step {step} of the sequence.")
    assert f"step {step + 1} of the sequence is the first that is wrong" in output
    assert "Largest error by step" in (tmp_path / "page.html").read_text()


def test_an_update_that_is_lost_long_before_it_shows(tmp_path, monkeypatch):
    """The state is the largest value so far, and the output reads it only at the end."""
    nodes = [node("Mul", ["gate", "s"], ["y"], "read"), node("Max", ["s", "x"], ["next"], "keep")]
    model = save_onnx(tmp_path / "m.onnx", nodes, {"x": (8,), "gate": (8,), "s": (8,)}, ["y", "next"])
    x, gate = normal(600, 8), np.zeros((600, 8), np.float32)
    x[300], gate[590:] = 50, 1
    np.savez(tmp_path / "frames.npz", x=x, gate=gate)
    command("record", model, tmp_path / "frames.npz", "--state=s=next", "--layers", "-o", tmp_path / "suite")
    plant(monkeypatch, works_for("keep"), "static int calls; if (calls++ == 300) return;")
    hashed = []
    monkeypatch.setattr("crosskern.suites.record_file.digest", lambda path: hashed.append(path) or digest(path))
    (found,) = diagnose(tmp_path / "suite")
    assert (found.verdict, found.sequence_step, found.sequence.first_wrong_step) == ("wrong kernel", 300, 590)
    assert found.culprit.name == "keep" and max(Counter(hashed).values()) < 5


def test_expected_values_of_another_stream_blame_no_layer(tmp_path):
    suite = stream_suite(tmp_path)
    np.save(suite / "case0/output_0.npy", smoothed(frames(), decay=0.8))
    (found,) = diagnose(suite)
    assert (found.verdict, found.sequence_step) == ("expected differs", 2)


def test_a_crash_in_a_late_step(tmp_path, monkeypatch):
    plant(monkeypatch, works_for("mix"), "static int calls; if (calls++ == 41) __builtin_trap();")
    (found,) = diagnose(stream_suite(tmp_path))
    assert (found.verdict, found.culprit.name, found.sequence_step) == ("crashed", "mix", 41)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("tflite_dtln_int8", "native"),
        *(pytest.param(name, "native", marks=slow) for name in STREAMS if name.startswith("onnx")),
        pytest.param("tflite_dtln_int8", "cortex-m55", marks=slow),
    ],
)
def test_a_fault_in_the_update_of_a_real_model(name, target, corpus, tmp_path, monkeypatch):
    (model,) = (corpus / name).glob("model.*")
    command("record", model, "-o", tmp_path, "--steps", 500, "--cases", 1, *STREAMS[name])
    is_update = works_for("/Add") if "silero" in name else lambda step: True
    layers = plant(monkeypatch, is_update, "static int calls; if (calls++ >= 300) return;")
    (found,) = diagnose(tmp_path, target)
    assert (found.verdict, found.sequence_step, found.sequence.first_wrong_step) == ("wrong kernel", 300, 301)
    assert found.culprit.name in layers
