import json
import os
import shutil
import sys

import numpy as np
import pytest
from junitparser import JUnitXml

from tests.support.compilers import before_each_run, wrap_compiler
from tests.support.models import RAMP, ROOT, crosskern, doubling_model, doubling_suite, node, run, save_case, save_onnx


def test_verify_reports(tmp_path):
    odd = "b [red]<&>\x1b[31m"
    doubling_suite(tmp_path / "suites/a")
    save_case(doubling_suite(tmp_path / "suites" / odd) / "case0", [RAMP], [np.where(RAMP == 2, np.nan, 2 * RAMP)])
    doubling_model(tmp_path / "suites/c/model.onnx")
    reports = "--junit", tmp_path / "new/r.xml", "--json", tmp_path / "r.json"
    output = crosskern("verify", tmp_path / "suites", "-t", "generic", *reports, status=1)
    assert "\x1b" not in output and r"b [red]<&>\x1b[31m" in output
    for words in ("[3/3]", "passed 0% 0", "FAILED 16.7% inf", "at [1, 2]: 4, expected nan", "has no cases"):
        assert words in output
    junit = JUnitXml.fromfile(str(tmp_path / "new/r.xml"))
    assert (junit.tests, junit.failures, junit.errors) == (3, 1, 1)
    assert [[type(r).__name__ for r in case.result] for suite in junit for case in suite] == [
        [],
        ["Failure"],
        ["Error"],
    ]
    report = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert (report["format_version"], report["passed"], report["exit_status"]) == (1, False, 1)
    failed = report["results"][1]
    assert (failed["suite"], failed["outcome"], failed["stage"]) == (odd, "failed", "compare")
    assert failed["outputs"][0]["worst"] == [{"index": [1, 2], "actual": 4, "expected": "nan", "error": "inf"}]


def test_long_names_fit_the_window_and_the_verdict_is_last(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)
    first, second, output = (f"{'block/' * 33}{name}{'/part' * 40}" for name in ("first", "second", "output"))
    layers = [node("Add", ["x", "x"], ["h"], first), node("Neg", ["h"], [output], second)]
    save_onnx(tmp_path / "s/model.onnx", layers, {"x": RAMP}, [output])
    save_case(tmp_path / "s/good", [RAMP], [-2 * RAMP])
    save_case(tmp_path / "s/bad", [RAMP], [2 * RAMP])
    for command, status, verdict in (
        ("verify s", 1, "Cases: 1 passed, 1 failed"),
        ("debug s --against numpy --csv layers.csv", 1, "FAILED: The suite's expected values"),
        ("debug s --against numpy --case good", 0, "passed: Every layer agrees"),
        ("profile s --repeats 1", 0, "Whole run: "),
        ("compare s/good/output_0.npy s/bad/output_0.npy", 1, "Arrays: 0 passed, 1 failed"),
    ):
        lines = crosskern(*command.split(), status=status).splitlines()
        assert all(len(line) <= 80 and line == line.rstrip() for line in lines), lines
        assert lines[-1].startswith(verdict), lines
    assert first in (tmp_path / "layers.csv").read_text()


def test_a_run_that_does_not_start_leaves_no_earlier_verdict(tmp_path):
    arguments = "verify", doubling_suite(tmp_path / "suite"), "--junit", tmp_path / "r.xml"
    crosskern(*arguments)
    assert "there is no target 'z80'" in crosskern(*arguments, "-t", "z80", status=2)
    assert not (tmp_path / "r.xml").read_text()


def test_a_failed_build_shows_its_log(tmp_path, monkeypatch):
    wrap_compiler(tmp_path, monkeypatch, before_each_run("undeclared_thing();"))
    assert "undeclared_thing" in crosskern("verify", doubling_suite(tmp_path), status=1)


def test_a_missing_target_is_an_error_by_name_and_a_notice_under_all(tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("c++", "as", "ld", "ar", "ranlib", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    suite, bare = doubling_suite(tmp_path / "suite"), {"env": os.environ | {"PATH": str(tools)}}
    mend = "sudo apt-get install g++-arm-linux-gnueabihf"
    assert mend in crosskern("verify", suite, "-t", "armv7-neon", status=3, **bare)
    assert "Left out, because not installed" in crosskern("verify", suite, "-t", "all", **bare)
    assert mend in (printed := crosskern("doctor", **bare)) and "not installed" in printed
    assert "install qemu-user" in crosskern("doctor", "-t", "armv7-neon", status=3, **bare)


def test_the_reports_name_the_level_that_ran(tmp_path):
    suite = doubling_suite(tmp_path / "suite", "[budget.targets.aarch64-any]\nmax_arena = 4096")
    printed = crosskern("verify", suite, "-t", "aarch64-any", "--junit", tmp_path / "r.xml")
    assert "aarch64-any ran suite at the level aarch64-neon" in printed
    assert 'name="level" value="aarch64-neon"' in (tmp_path / "r.xml").read_text()


def test_doctor_tries_the_toolchain(target):
    assert crosskern("doctor", "-t", target.name).splitlines()[-1] == "Targets: 1 ready"


def test_run_then_compare(tmp_path, target):
    model = doubling_model(tmp_path / "m.onnx", ["n", 3])
    save_case(tmp_path, [RAMP], [2 * RAMP, 2 * RAMP + np.float32(0.01)])
    crosskern("run", model, tmp_path / "input_0.npy", "-o", tmp_path / "out", "-t", target.name)
    actual = tmp_path / "out/output_0.npy"
    assert "passed: 0 of 6" in crosskern("compare", actual, tmp_path / "output_0.npy")
    assert "FAILED: 6 of 6" in crosskern("compare", actual, tmp_path / "output_1.npy", status=1)
    crosskern("compare", actual, tmp_path / "output_1.npy", "--atol", "0.02")
    crosskern("run", model, "-o", tmp_path / "out", status=2)
    assert not actual.exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("generate absent.onnx -o out", "cannot read the model absent.onnx"),
        ("generate m.onnx -o out", "--input x=1x3"),
        ("generate m.onnx -o out --input x=1*3", "is not a shape"),
        ("run m.onnx -o out", "has 1 input(s) (x), but got 0"),
        ("run m.onnx x.npy -o out --input x=5x3", "got an array of shape [2, 3]"),
        ("run m.onnx x.npy -o out -t all", "one target"),
        ("generate m.onnx -o x.npy/out", "x.npy is a file"),
        ("verify . --junit r --json r", "a file of its own"),
        ("build .", "not a project"),
        ("compare x.npy m.onnx", "not a .npy file"),
        ("compare x.npy x.npy --method psychic", "method cannot be 'psychic'"),
        ("bench m.onnx -t armv7-neon", "emulated"),
        ("bench m.onnx -t litert", "litert is a runtime"),
        ("generate m.onnx -o out -t onnxruntime", "onnxruntime is a runtime"),
        ("generate . -o out", "name the model's file"),
        ("debug m.onnx", "crosskern record MODEL -o SUITE"),
        ("debug . --dump x.npy/out", "x.npy is a file; give --dump a folder"),
        ("fuzz -o x.npy/out", "x.npy is a file; give -o a folder"),
        ("doctor -t z80", "aarch64-any, ascend-910b, onnxruntime"),
    ],
)
def test_bad_usage_gets_one_message(arguments, words, tmp_path):
    doubling_model(tmp_path / "m.onnx", ["n", 3])
    np.save(tmp_path / "x.npy", RAMP)
    line, *rest = crosskern(*arguments.split(), cwd=tmp_path, status=2).splitlines()
    assert rest == ["One build can also serve every size within bounds, as with --dim n=1..256."] * ("pin it" in line)
    assert words in line and not (tmp_path / "out").exists()


def test_bench_runs_both_sides():
    output = crosskern(
        "bench", *(ROOT / f"examples/digits_{kind}" for kind in ("cnn", "mlp", "int8")), "--seconds", "0"
    )
    assert "TensorFlow 2" in output and output.count(" ms ") == 6


def test_bench_does_not_ignore_a_shape(tmp_path):
    assert "--input is for a model" in crosskern("bench", doubling_suite(tmp_path), "--input", "x=8x3", status=2)


def test_bench_does_not_praise_wrong_code(tmp_path, monkeypatch):
    wrap_compiler(tmp_path, monkeypatch, "s/add(/multiply(/")
    assert "differs from its own runtime" in crosskern(
        "bench", doubling_model(tmp_path / "m.onnx"), "--seconds", "0", status=1
    )


def test_help_imports_nothing_heavy():
    imported = run(sys.executable, "-X", "importtime", "-m", "crosskern", "--help")
    assert "generate" in imported and not any(
        f" {name}\n" in imported for name in ("numpy", "onnx", "jinja2", "pydantic")
    )
