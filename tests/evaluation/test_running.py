"""Targets, faults, reports and pytest."""

import json
import re

import numpy as np
import pytest

from crosskern import InputError, evaluate
from crosskern.build import host
from crosskern.emit import project
from crosskern.targets import TARGETS
from tests.support.junit import jenkins_schema, properties, read_junit
from tests.support.models import crosskern, missing, node, normal, run_module, save_onnx
from tests.support.scores import echo_model, giving
from tests.support.slow import slow

SCORES = normal(301, 7)
LABELS = np.where(np.arange(301) < 43, SCORES.argmin(axis=1), SCORES.argmax(axis=1))  # six in seven are right


@pytest.fixture
def files(tmp_path):
    np.save(tmp_path / "x.npy", giving(SCORES))
    np.save(tmp_path / "y.npy", LABELS)
    return echo_model(tmp_path / "m.onnx", 7), tmp_path / "x.npy", "--labels", tmp_path / "y.npy"


@pytest.mark.parametrize(
    "name", ["cortex-m4", *(pytest.param(name, marks=slow) for name in ("aarch64-neon", "wasm-simd128", "hexagon-hvx"))]
)
def test_an_emulated_target_beside_the_runtime(name, files):
    if not host.is_installed(TARGETS[name]):
        missing(f"the toolchain of {name} is missing; run `make setup`")
    found = evaluate(files[0], files[1], [name, "onnxruntime"], labels=LABELS, min_agreement=1, max_drop=0)
    assert found and found.baseline is found.results[1]
    assert [(x.target, x.top_1, x.agreement, x.emulated) for x in found.results] == [
        (name, 6 / 7, 1, True),
        ("onnxruntime", 6 / 7, None, False),
    ]


def test_a_board(lab, files):
    lab.enter("b", board := lab.board(), [host.resolve_targets(["native"])[0].name])
    crosskern("evaluate", *files[:2], "--board", "b", "--json", "r.json", "--min-agreement", 1)
    report = json.loads((lab.folder / "r.json").read_text())
    assert [(x["board"], x["agreement"], x["baseline_snr"]) for x in report["results"]] == [("b", 1, "inf")]
    assert (report["baseline"]["target"], report["baseline"]["board"]) == ("onnxruntime", "") and board.logins()


def test_a_fixed_batch_is_filled(tmp_path):
    model = echo_model(tmp_path / "m.onnx", 7, batch=8)
    found = evaluate(model, giving(SCORES), labels=LABELS, against=echo_model(tmp_path / "other.onnx", 7))
    assert found.samples == 301 and [row.wrong for row in found.rows] == [(*range(43),)] * 2


def test_each_sample_starts_from_the_initial_state(tmp_path):
    nodes = [node("Add", ["x", "sum"], ["y"]), node("Add", ["y", "y"], ["next"])]
    model = save_onnx(tmp_path / "m.onnx", nodes, {"x": (1, 7), "sum": (1, 7)}, ["y", "next"])
    found = evaluate(model, SCORES, ["native", "onnxruntime"], labels=SCORES, state={"sum": "next"})
    assert [result.snr for result in found.results] == [np.inf, np.inf]


def test_samples_of_many_lengths(tmp_path):
    nodes = [node("ReduceMax", ["x", "axis"], ["y"], keepdims=0)]
    model = save_onnx(tmp_path / "m.onnx", nodes, {"x": ("batch", "time", 7)}, ["y"], {"axis": [1]})
    samples = [normal(1, 1 + n % 11, 7, seed=n) for n in range(30)]
    labels = [x.max(axis=1).argmax() for x in samples]
    found = evaluate(model, samples, ["native", "onnxruntime"], labels=labels, dims={"time": (1, 11)})
    assert [result.top_1 for result in found.results] == [1, 1]
    with pytest.raises(InputError, match="--dim"):
        evaluate(model, samples, labels=labels)


def test_a_rejected_sample_is_named(tmp_path):
    nodes, rows = [node("Gather", ["table", "row"], ["y"])], np.arange(301)
    model = save_onnx(tmp_path / "m.onnx", nodes, {"row": rows[:1]}, ["y"], {"table": SCORES})
    rows[200] = 999
    (result,) = evaluate(model, rows, labels=LABELS, min_top_1=0).results
    assert (result.exit_status, result.stage, result.top_1) == (2, "run", None)
    assert result.message.startswith("row[200]: ")


@pytest.mark.parametrize(
    ("fault", "words"), [("__builtin_trap();", "crashed"), pytest.param('for (;;) asm("");', "no answer", marks=slow)]
)
def test_a_crash_or_a_hang_among_many_samples(fault, words, tmp_path, monkeypatch):
    read, run = project.read_template, b"    int64_t* dims = model_.dims"
    trap = f"if (*static_cast<float*>(buffers_[0]) == 1234) {fault}".encode()
    assert run in read("runner/serve.h")
    monkeypatch.setattr(project, "read_template", lambda path: read(path).replace(run, trap + b"\n" + run))
    (samples := giving(SCORES))[150, 0] = 1234
    (result,) = evaluate(echo_model(tmp_path / "m.onnx", 7), samples, labels=LABELS, timeout=2).results
    assert (result.exit_status, result.top_1) == (1, None) and re.match(rf"x\[150\]: .*{words}", result.message)


def test_a_failed_baseline_passes_nothing(files, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    other = echo_model(tmp_path / "other.onnx", 7, factor=3)
    found = evaluate(files[0], files[1], ["onnxruntime", "native"], labels=LABELS, against=other, max_drop=0.5)
    assert [(row.exit_status, row.top_1) for row in found.rows] == [(3, None)] * 3 and not found


def test_reports(files, tmp_path):
    other = echo_model(tmp_path / "other.onnx", 7, factor=-1)
    reports = "--junit", "r.xml", "--json", "r.json", "--html", "r.html", "--classes", "<b>,&,c,d,e,f,g"
    limits = "--against", other, "--min-top-1", 0.9, "--min-top-5", 0.8
    for _ in range(2):  # the second replaces the first's files
        printed = crosskern("evaluate", *files, *reports, *limits, cwd=tmp_path, status=1)
    assert "301 answers changed" in printed and "43 became wrong, and 258 right" in printed
    assert "85.71% [81.3, 89.2]" in printed and "top-1 is 0.857143, which misses --min-top-1 0.9" in printed
    assert printed.endswith("Failed: 1 of 2 thresholds met\n")
    jenkins_schema().validate(tmp_path / "r.xml")
    tests = read_junit((tmp_path / "r.xml").read_bytes()).iter("testcase")
    outcomes = [(test.get("name"), test.find("failure") is None) for test in tests]
    assert outcomes == [("evaluate", True), ("evaluate", True), ("min_top_1", False), ("min_top_5", True)]
    page = (tmp_path / "r.html").read_text()
    assert "<td>&lt;b&gt;</td>" in page and "<td><b>" not in page and "85.71%" in page
    assert json.loads((tmp_path / "r.json").read_text())["passed"] is False

    np.save(files[-1], LABELS[1:])
    assert "300 labels" in crosskern("evaluate", *files, *reports, cwd=tmp_path, status=2)
    assert not (tmp_path / "r.json").read_text()
    assert "not the labels" in crosskern("evaluate", *files, "--json", files[-1], status=2)
    assert "is not a JSON report" in crosskern("evaluate", *files, "--json", files[1], status=2)


def test_pytest(files, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "def test_good(crosskern_evaluate):\n"
        "    assert crosskern_evaluate('m.onnx', 'x.npy', labels='y.npy', min_top_1=0.8).top_1 == 6 / 7\n"
        "def test_poor(crosskern_evaluate):\n"
        "    crosskern_evaluate('m.onnx', 'x.npy', labels='y.npy', min_top_1=0.9)\n"
        "def test_unfit(crosskern_evaluate):\n"
        "    crosskern_evaluate('m.onnx', 'x.npy', labels=[1, 2])\n"
    )
    printed = run_module("pytest", "--junitxml", "r.xml", cwd=tmp_path, status=1)
    assert "1 failed, 1 passed, 1 error" in printed and "misses --min-top-1 0.9" in printed
    stored = properties(read_junit((tmp_path / "r.xml").read_bytes()))
    assert [float(x) for name, x in stored.items() if name.endswith("crosskern.top_1")] == pytest.approx([6 / 7] * 2)
