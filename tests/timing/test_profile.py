import csv
import json
import re

import numpy as np
import pytest

from crosskern.build.host import launcher, runs_natively
from crosskern.compiler import compile_graph
from crosskern.errors import InputError
from crosskern.importers import load_graph
from crosskern.network import build_project
from crosskern.targets import TARGETS
from crosskern.timing.steps import StepTimer
from tests.support.models import doubling_suite, node, run_onnxruntime, save_onnx
from tests.support.recording import command

EMULATED = next(name for name in ("aarch64-neon", "x86-avx2") if not runs_natively(TARGETS[name]))


@pytest.fixture
def model(tmp_path):
    nodes = [node("MatMul", ["x", "a"], ["h"], "=first"), node("MatMul", ["h", "b"], ["i"], "second")]
    nodes += [node("Softmax", ["i"], ["y"], "last")]
    random = np.random.default_rng(0)
    weights = {"a": random.random((32, 16), np.float32) / 9, "b": random.random((16, 8), np.float32)}
    return save_onnx(tmp_path / "model.onnx", nodes, {"x": ("batch", 32)}, ["y"], weights)


def profiled(path, *options):
    table, trace = path.parent / "new" / "p.csv", path.parent / "p.json"
    output = command("profile", path, "--csv", table, "--trace", trace, *options)
    with table.open(newline="") as file:
        return output, list(csv.DictReader(file)), json.loads(trace.read_text())


def test_table_csv_and_trace_agree(model):
    options = "--input", "x=4x32", "--warmup", 0, "--repeats", 5, "--trace-id", "job 7", "--metadata", "model=a=b"
    output, rows, trace = profiled(model, "-t", "generic", *options)
    work = {row["layers"]: int(row["multiply_accumulates"]) for row in rows if row["kernel"] == "dot"}
    assert work == {"'=first": 4 * 32 * 16, "second": 4 * 16 * 8}
    assert "2,560" in output and "GMAC/s" in output and "Medians of 5" in output and "emulated" not in output
    assert sum(float(row["percent"]) for row in rows) == pytest.approx(100, abs=0.1)
    assert float(rows[0]["gmac_per_second"]) == pytest.approx(2.048 / float(rows[0]["median_us"]), rel=0.01)
    facts, steps = trace["otherData"], [event for event in trace["traceEvents"] if event.get("cat") == "step"]
    assert (facts["trace_id"], facts["metadata"], facts["model"]) == ("job 7", {"model": "a=b"}, str(model))
    assert facts["weights_bytes"] >= 4 * (32 * 16 + 16 * 8) and steps[0]["name"] == "=first"
    assert [step["dur"] for step in steps] == [float(row["median_us"]) for row in rows]
    assert [step["ts"] for step in steps[1:]] == pytest.approx([step["ts"] + step["dur"] for step in steps[:-1]])


def test_each_step_is_timed_on_its_real_data(model):
    x = np.random.default_rng(1).random((4, 32), np.float32)
    project = compile_graph(graph := load_graph(model, {"x": x.shape}), [TARGETS["generic"]])
    with build_project(graph, project).start() as runner:
        assert len(StepTimer(runner, project.plans[0], [x]).round()) == runner.step_count + 1
        assert np.allclose(runner.read_outputs(), run_onnxruntime(model, {"x": x}), atol=1e-5)


def test_emulated_times_are_labelled_and_have_no_rates(model):
    output, rows, trace = profiled(model, "-t", EMULATED)
    assert "GMAC" not in output and "GB/s" not in output and not re.search(r"(?<!emulated) ms", output)
    assert {(row["emulated"], row["gmac_per_second"], row["gb_per_second"]) for row in rows} == {("True", "", "")}
    assert all("(emulated)" in event["args"]["name"] for event in trace["traceEvents"] if event["ph"] == "M")
    assert re.fullmatch("[0-9a-f]{32}", trace["otherData"]["trace_id"])


def test_on_boards(lab, model):
    board = lab.board()
    lab.enter("real", board)
    lab.enter("pretend", board, [EMULATED], launcher=" ".join(launcher(TARGETS[EMULATED])))
    for name, is_emulated in (("real", False), ("pretend", True)):
        facts = profiled(model, "--board", name, "--input", f"x={1 if is_emulated else 4}x32")[2]["otherData"]
        assert (facts["board"], facts["emulated"]) == (name, is_emulated)
    assert not board.leftovers()


def test_a_suite_gives_its_case(tmp_path):
    assert "float32[2, 3]: case0" in profiled(doubling_suite(tmp_path / "suite", shape=("n", 3)))[0]
    with pytest.raises(InputError, match="no case other"):
        command("profile", tmp_path / "suite", "--case", "other")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-t", "onnxruntime"], "is a runtime"),
        (["--metadata", "key"], "KEY=VALUE"),
        (["--trace-id", ""], "printable"),
        (["--csv", "model.onnx"], "not the model"),
        (["--csv", "."], "cannot write"),
        (["--trace", "model.onnx/t"], "cannot write"),
    ],
)
def test_bad_usage(model, monkeypatch, options, words):
    monkeypatch.chdir(model.parent)
    with pytest.raises(InputError, match=words):
        command("profile", model, *options)
