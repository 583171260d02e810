"""Suites whose cases differ in size, and the commands that look inside loops."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import crosskern
from benchmarks.faults import InStep
from crosskern.emit import emit_project
from tests.debugging.test_debug import diagnose
from tests.support import models
from tests.support.models import doubling_model, normal, save_case
from tests.support.recording import arrays, command
from tests.support.sequences import language_model, looping_case, looping_model, parsed

CASES = {"a": (1, 0), "b": (5, 3), "c": (9, 100)}  # rows and trips


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    model = looping_model(tmp_path_factory.mktemp("loop") / "model.onnx")
    for name, case in CASES.items():
        save_case(model.parent / name, *looping_case(model, *case))
    (model.parent / "suite.toml").write_text("[dims]\nN = [1, 9]\n")
    return model.parent


def test_an_export_has_one_runner_for_all_sizes(suite, tmp_path):
    models.crosskern("verify", suite, "--export", tmp_path / "export")
    assert len([*tmp_path.glob("export/*/runner-*")]) == 1
    assert [result.exit_status for result in crosskern.verify(tmp_path / "export")] == [0, 0, 0]


def test_a_wrong_length_fails_and_a_size_out_of_bounds_is_an_error(suite, tmp_path):
    copy = shutil.copytree(suite, tmp_path / "suite")
    np.save(copy / "c/output_1.npy", np.load(copy / "c/output_1.npy")[:-1])
    save_case(copy / "d", *looping_case(copy / "model.onnx", 10, 1))
    results = crosskern.verify(copy)
    assert [result.exit_status for result in results] == [0, 0, 1, 2] and "which is 1 to 9" in results[3].message


def test_the_command_asks_for_one_build_and_checks_such_a_library(tmp_path):
    model = doubling_model(tmp_path / "suite/model.onnx", ["n", 3])
    for rows in (1, 4, 7):
        save_case(model.parent / f"case{rows}", [x := normal(rows, 3)], [2 * x + (rows == 4)])
    assert "--dim n=1..8" in models.crosskern("verify", model.parent, "--dim", "n=1..8", status=1)
    command("generate", model, "--input", "x=Rx3", "--dim", "R=1..8", "-o", tmp_path / "project")
    command("build", tmp_path / "project")
    (library,) = tmp_path.glob("project/build/*/*.so")
    assert [result.exit_status for result in crosskern.verify(model.parent, library=library)] == [0, 1, 0]


def test_record_keeps_dims_and_state_for_verify_and_debug(tmp_path):
    model, flags = language_model(tmp_path / "lm.onnx"), ["--dim", "tokens=1..12", "--dim", "past=0..40"]
    command(
        "record", model, "-o", tmp_path / "suite", "--cases", 2, "--no-sequence", *flags, "--state", "past.*=present.*"
    )
    assert '[state]\n"past.*" = "present.*"' in (tmp_path / "suite/suite.toml").read_text()
    assert [x.shape for x in arrays(tmp_path / "suite", "input_1")] == [(1, 12), (1, 1)]
    (found,) = diagnose(tmp_path / "suite")
    assert found.case_passed and found.verdict == "agrees" and "ONNX Runtime" in found.reference


def test_debug_follows_every_size_and_trip(suite):
    assert [(found.verdict, found.case_passed) for found in diagnose(suite, cases=["*"])] == [("agrees", True)] * 3


def test_debug_names_the_trip_and_the_inner_layer(suite, monkeypatch):
    def faulty(*arguments):
        project = emit_project(*arguments)
        ((target, plan),) = json.loads(project.files["manifest.json"])["targets"].items()
        step = next(n for n, step in enumerate(plan["steps"]) if step["kernel"] == "dot")
        lazy = InStep("dot", r"\{\n", "{ static int calls; if (calls++ % 3 == 2) return;\n")
        return replace(project, files=lazy.plant(project.files, target, step))

    monkeypatch.setenv("CXXFLAGS", "")
    monkeypatch.setattr("crosskern.compiler.pipeline.emit_project", faulty)
    (found,) = diagnose(suite, cases=["b"])
    assert (found.verdict, found.culprit.name, found.culprit.kernel) == ("wrong kernel", "repeat", "dot")
    assert "in trip 2 of the loop" in found.culprit.detail and "'inner product' (MatMul)" in found.culprit.detail


def test_a_profile_counts_the_trips_and_the_rows_that_ran(suite, tmp_path):
    for case in "bc":
        command("profile", suite, "--case", case, "--repeats", 1, "--csv", tmp_path / f"{case}.csv")
        steps = [*csv.DictReader((tmp_path / f"{case}.csv").read_text(encoding="utf-8-sig").splitlines())]
        (product,), (rows, trips) = (step for step in steps if step["kernel"] == "dot"), CASES[case]
        assert (int(product["calls"]), int(product["multiply_accumulates"])) == (trips, trips * rows * 400)
        assert "inner product" in product["layers"] and product["shape"] == f"{rows}x20"


@pytest.mark.parametrize("bounds", ["[9, 1]", "[1]", "[1.0, 9.0]", "true", '"1-9"', "{min = 1}"])
def test_bad_bounds_in_suite_toml(bounds, suite, tmp_path):
    copy = shutil.copytree(suite, tmp_path / "suite")
    (copy / "suite.toml").write_text(f"[dims]\nN = {bounds}\n")
    (result,) = crosskern.verify(copy)
    assert result.exit_status == 2 and "as in [1, 256]" in result.message


def test_debug_agrees_where_data_ends_a_loop_and_gives_a_length(tmp_path):
    text = """net (float[1, 9, 4] boxes, float[1, 2, 9] scores) => (int64[?, 3] picked) {
        picked = NonMaxSuppression(boxes, scores, most, overlap)
    }"""
    model = parsed(tmp_path / "model.onnx", text, most=[7], overlap=[0.1])
    feeds = {"boxes": normal(1, 9, 4), "scores": normal(1, 2, 9)}
    save_case(tmp_path / "case", feeds.values(), models.run_onnxruntime(model, feeds))
    assert [found.verdict for found in diagnose(tmp_path)] == ["agrees"]
