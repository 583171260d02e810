"""How `bench` chooses its peer."""

import os

import numpy as np
import pytest

from crosskern.network import build
from crosskern.reports.bench import show_benchmarks
from crosskern.runtimes import registry
from crosskern.runtimes.registry import RuntimeTarget, peers_for
from crosskern.targets import TARGETS
from crosskern.timing.bench import bench, load_subject
from crosskern.timing.peers import is_grossly_wrong
from tests.support.models import doubling_model

# Its options are Python code, which it runs when it loads, and at each run after the first `sound` ones.
RIVAL = """
import os, time, crosskern

class Rival(crosskern.Runtime):
    options = {"title": "", "load": "", "run": "", "sound": "0", "threads": ""}

    def __init__(self, request):
        super().__init__(request)
        self.title, self.runs = request.options["title"], 0
        exec(request.options["load"])

    def run(self, x):
        self.runs += 1
        if self.runs > int(self.request.options["sound"]):
            x = x.copy()
            exec(self.request.options["run"])
        return [2 * x]
"""


@pytest.fixture
def race(tmp_path, monkeypatch):
    """Returns a function that times a model against the given peers, each a runtime's name and its options."""
    (tmp_path / "rival.py").write_text(RIVAL)
    (info := tmp_path / "rival-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: rival\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[crosskern.runners]\nrival = rival:Rival")
    monkeypatch.syspath_prepend(tmp_path)
    registry.runtimes.cache_clear()

    def against(*peers):
        monkeypatch.setitem(registry._PEERS, ".onnx", peers)
        subject = load_subject(path := doubling_model(tmp_path / "model.onnx"), {}, {})
        return bench(path, subject, build(subject.graph, TARGETS["generic"]), 0)

    yield against
    registry.runtimes.cache_clear()


def rival(title, **options):
    return "rival", {"title": title, **options}


def test_the_fastest_sound_peer_counts(race, capsys):
    on_our_core = f"assert os.sched_getaffinity(0) == {{{max(os.sched_getaffinity(0))}}}"
    result = race(
        rival("slow", run="time.sleep(0.1)"),
        rival("wrong", run="x[:] = 0"),
        rival("quick", run="time.sleep(0.01)", load=on_our_core),
        rival("crashing", run="os.abort()", sound="3"),
        rival("refusing", load="raise KeyError('no Add')"),
        ("absent", {}),
    )
    assert result.peer == "quick" and 0.01 <= min(result.peer_seconds) < 0.1
    assert [output.passed for output in result.agreement] == [True]
    assert [(fault.peer, fault.reason) for fault in result.passed_over] == [
        ("wrong", "gives grossly wrong outputs"),
        ("crashing", "fails to run the model"),
        ("rival", "cannot load the model"),
        ("absent", "is not available"),
    ]
    show_benchmarks([result])
    shown = " ".join(capsys.readouterr().out.split())
    assert "wrong is passed over, as it gives grossly wrong outputs" in shown and "no Add" in shown


def test_without_a_peer_or_a_reference_it_still_times_and_says_so(race, monkeypatch, capsys):
    monkeypatch.setitem(registry._REFERENCES, ".onnx", "absent")
    result = race(rival("crashing", run="os.abort()", sound="3"))
    assert len(result.seconds) >= 5 and result.peer_seconds is None and not result.agreement
    show_benchmarks([result])
    shown = " ".join(capsys.readouterr().out.split())
    assert "none:" in shown and "the outputs are not checked: no installed package provides absent" in shown


def test_each_format_has_its_peers(tmp_path):
    def described(name):
        return [" ".join([peer.name, *dict(peer.options).values()]) for peer in peers_for(tmp_path / name, 2)]

    assert described("m.onnx") == ["onnxruntime all 2", "openvino 2"]
    assert described("m.tflite") == ["litert xnnpack 2", "litert builtin 2", "openvino 2"]
    assert peers_for(tmp_path / "m.pb", 2) == [RuntimeTarget("tensorflow")]


@pytest.mark.parametrize(
    ("actual", "expected", "is_wrong"),
    [
        (np.float32([1.2, -2]), np.float32([1, -2]), False),
        (np.float32([0, 0]), np.float32([1, -2]), True),
        (np.float32([np.nan, -2]), np.float32([1, -2]), True),
        (np.float32([np.nan, -2]), np.float32([np.nan, -2]), False),
        (np.float32([1e-7]), np.float32([0]), False),
        (np.float32([[1]]), np.float32([1]), True),
        (np.int8([-120]), np.int8([-128]), False),
        (np.int8([100, -100, -128]), np.int8([127, -128, -128]), False),
        (np.int8([-128] * 99 + [127]), np.int8([127] + [-128] * 99), True),
        (np.int64([]), np.int64([]), False),
    ],
)
def test_rounding_is_not_grossly_wrong(actual, expected, is_wrong):
    assert is_grossly_wrong(actual, expected) == is_wrong
