"""The report and the Python interface of `evaluate`. evaluation-1 is frozen, like the other folders here."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np

import crosskern
from crosskern.evaluation.results import Change, Threshold
from tests.stored.test_formats import missing
from tests.stored.test_interface import broken, described
from tests.support.recording import command
from tests.support.scores import echo_model, giving

STORED = Path(__file__).parent / "evaluation-1"
SCORES = [[3, 1, 2, 0, 0, 0], [0, 5, 5, 1, 2, 3], [1, 2, 3, 4, 5, 6], [2, 2, 2, 2, 2, 2]]
ARGUMENTS = "m.onnx x.npy --labels y.npy --against other.onnx -t onnxruntime --classes a,b,c,d,e,f --min-top-1 0.25"


def report():
    echo_model("m.onnx", 6)
    echo_model("other.onnx", 6, factor=-1)
    np.save("x.npy", giving(SCORES))
    np.save("y.npy", [0, 1, 0, 3])
    command("evaluate", *ARGUMENTS.split(), "--json", "report.json")
    return json.loads(Path("report.json").read_text())


def interface():
    for name in ("evaluate", "Evaluation", "Accuracy"):
        yield from described(f"crosskern.{name}", getattr(crosskern, name))
    yield from (f"{kind.__name__}.{x.name}" for kind in (Change, Threshold) for x in dataclasses.fields(kind))


def test_a_report_is_replaced_by_one_that_has_all_its_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = json.loads(Path(shutil.copy(STORED / "report.json", ".")).read_text())
    new = report()
    assert not missing(old | {"notes": new["notes"]}, new, lambda was, now: type(was) is type(now))
    for key in ("top_1", "top_5", "agreement", "lucky", "unanswered", "wrong", "thresholds"):
        assert new["results"][0][key] == old["results"][0][key]


def test_the_interface_keeps_what_was_published():
    assert not broken((STORED / "interface.txt").read_text().splitlines(), interface())
