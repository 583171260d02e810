"""Weak cases, plug-ins, budgets and the debug command, from a suite to its reports."""

import json
import shlex
import sys
import warnings

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx.helper import make_node

from crosskern import InputError, verify
from crosskern.build.host import is_installed, runs_natively
from crosskern.compare import Check, Tolerance
from crosskern.compare.weakness import find_weak
from crosskern.reports.json import json_report, read_report
from crosskern.reports.junit import junit_report
from crosskern.suites.suite import read_suite
from crosskern.targets import TARGETS
from crosskern.testing import ComparisonWarning, assert_matches
from crosskern.verification.audit import audit_suite
from tests.support.junit import properties, read_junit
from tests.support.models import RAMP, crosskern, doubling_suite, missing, run, run_module, save_case, save_onnx

PLUGIN = """
def near(actual, expected, limit=0.5):
    return {"pass": abs(actual - expected).max() < limit, "precision": "mine"}
def vague(actual, expected):
    return "yes"
def vandal(actual, expected):
    actual[...] = expected
    return True
"""
VARIED = np.float32([1, 5, 2, 9])


def weak(cases, tolerance=None):
    """`cases` has, by name, an input and the outputs."""
    checks = [Check(tolerance or Tolerance(), name) for name in "ab"]

    def reader(x, *outputs):
        return lambda: ([np.asarray(x)], list(zip(checks, outputs, strict=False)))

    return {name: "\n".join(found) for name, found in find_weak({n: reader(*c) for n, c in cases.items()}).items()}


def test_a_tolerance_wider_than_the_signal():
    softmax = np.exp(np.random.default_rng(0).random(4096))
    case = {"c": (0, softmax / softmax.sum())}
    assert "all zeros would pass; tighten" in weak(case, Tolerance(atol=1e-2))["c"]
    assert not weak(case, Tolerance(atol=1e-7))


@pytest.mark.parametrize(
    ("values", "tolerance", "words"),
    [
        (np.float32([0, 0]), Tolerance(), "all zeros would pass, as that is just what is expected"),
        (np.float32([5, 5, 5, 6.9]), Tolerance(0, 1), "a constant (5.95)"),
        (np.float32([5, 5, 5, 7.1]), Tolerance(0, 1), ""),
        (np.eye(1, 10**5, 77), Tolerance(), "all zeros"),  # the share allows the one value that matters
        (np.eye(1, 10**5, 77), Tolerance(max_error=0.1), ""),
        (np.float32([np.nan] * 3), Tolerance(), "a constant (nan)"),
        (np.int8([-128, -127]), Tolerance(0, 1), "a constant"),
        (np.float32([0.7]), Tolerance(), ""),
        (np.float32([1e-5]), Tolerance(), "all zeros"),
        (VARIED + 100, Tolerance(method="cosine"), "a constant"),
        (VARIED, Tolerance(method="cosine"), ""),
        (VARIED / 1e9, Tolerance(method="top-k"), ""),
        (VARIED / 1e9, Tolerance(method="single-benchmark"), "all zeros"),
    ],
)
def test_constants(values, tolerance, words):
    found = weak({"c": (0, values)}, tolerance).get("c", "")
    assert words in found and bool(found) == bool(words)


def test_other_cases_are_impostors_only_with_other_inputs():
    assert not weak({"a": (np.float32(1), VARIED), "b": (np.float64(1), VARIED), "c": (2, -VARIED)})
    found = weak({"a": (1, VARIED), "b": (2, VARIED + 1e-5), "c": (3, -VARIED)})
    assert found.keys() == {"a", "b"} and "outputs of b, which has other inputs" in found["a"]
    assert weak({"a": (1, VARIED), "b": (2, VARIED**2), "c": (3, -VARIED)}, Tolerance(method="top-k")).keys() == {*"ab"}


def test_a_twin_is_found_among_many_cases_with_few_comparisons():
    values, calls = np.random.default_rng(0).random((400, 40)), []
    values[333] = values[12] + 1e-6
    check = Check(Tolerance(method="plugin"), "y", lambda a, e: calls.append(1) or np.allclose(a, e, atol=1e-4))
    readers = {str(n): lambda n=n: ([np.array(n)], [(check, values[n])]) for n in range(400)}
    assert find_weak(readers).keys() == {"12", "333"} and len(calls) < 10 * 400


def test_several_outputs():
    count, faint = np.float32([3, 3]), VARIED / 1e6
    assert not weak({"x": (1, VARIED, count), "y": (2, -VARIED, count)})
    assert not weak({"x": (1, VARIED, faint), "y": (2, -VARIED, VARIED)})
    assert "for the output 'b'" in weak({"x": (1, VARIED, faint), "y": (2, -VARIED, faint)})["x"]


def test_the_constant_lmnet_is_weak(corpus):
    if not (folder := corpus.parent / "hard-cases/lmnet_constant_output").is_dir():
        pytest.skip("there are no hard cases beside the corpus")
    assert "a constant (0.0999" in audit_suite(read_suite(folder))["case0"][0]
    assert [result.outcome for result in verify(folder, strict=True)] == ["failed", "failed"]


def test_a_weak_case_is_in_every_report_and_fails_a_strict_run(tmp_path):
    suite = doubling_suite(tmp_path / "s", "tolerance.atol = 10")
    output = crosskern("verify", suite, "-t", "generic", "--json", tmp_path / "r.json", "--junit", tmp_path / "r.xml")
    assert "WARNING s case0 on generic\n  weak: all zeros would pass" in output
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert result["warnings"] and result["outputs"][0]["heat_map"]["axes"] == [0, 1]
    report = read_junit((tmp_path / "r.xml").read_bytes())
    assert "all zeros" in properties(report)["case0.warning"] and "all zeros" in report.find(".//system-err").text
    assert "weak: all zeros" in crosskern("verify", suite, "-t", "generic", "--strict", status=1)
    command = sys.executable, "-m", "pytest", "s::generic"
    assert "ComparisonWarning: weak: all zeros" in run(*command, cwd=tmp_path)
    assert "1 failed" in run(*command, "--crosskern-strict", cwd=tmp_path, status=1)


def test_a_warning_is_not_the_failure_that_was_expected(tmp_path):
    suite = doubling_suite(tmp_path, 'tolerance.atol = 10\nexpected_failure.all = "it drifts"')
    assert verify(suite, "generic", strict=True)[0].outcome == "unexpected pass"


def test_a_pattern_fails_a_strict_run_and_the_report_is_read_back_whole(tmp_path):
    wrong = 2 * (x := np.arange(6000, dtype=np.float32).reshape(3, 2000))
    wrong[:, 7] = -1e4
    save_onnx(tmp_path / "s/model.onnx", [make_node("Add", ["x", "x"], ["y"])], {"x": x.shape}, ["y"])
    save_case(tmp_path / "s/case0", [x], [wrong])
    assert [verify(tmp_path / "s", "generic", max_incorrect_percent=0.1, strict=s).passed for s in (False, True)] == [
        True,
        False,
    ]
    save_case(tmp_path / "s/case1", [x + 1], [x + np.inf])
    for method in ("close", "cosine", "single-benchmark"):
        results = verify(tmp_path / "s", "generic", method=method, strict=True, max_arena=10**6)
        assert results[0].outcome == "failed" and "index 7 of axis 1" in results[0].outputs[0].patterns[0].description
        (tmp_path / "r.json").write_bytes(json_report(results))
        assert json_report(type(results)(read_report(tmp_path / "r.json").results)) == json_report(results)
        assert read_report(tmp_path / "r.json").results == results


def test_a_plugin_runs_only_if_the_user_names_it(tmp_path):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    table = '[tolerance.outputs.y]\nmethod = "plugin:near"\n'
    doubling_suite(tmp_path / "s/a", table, error=0.25)
    doubling_suite(tmp_path / "s/b", f"{table}arguments.limit = 0.1", error=0.25)
    results = verify(tmp_path / "s", "generic", plugin=plugin, jobs=2)
    assert [(r.outcome, r.outputs[0].remark) for r in results] == [("passed", "mine"), ("failed", "mine")]
    (tmp_path / "s/a/plugin.py").write_text(PLUGIN)
    for given, words in [
        ({}, "name its file with --plugin"),
        ({"plugin": plugin, "method": "plugin"}, "has no function 'compare'"),
        ({"plugin": plugin, "method": "plugin:vague"}, "return a bool"),
        ({"plugin": plugin, "method": "plugin:vandal"}, "read-only"),
    ]:
        (result,) = verify(tmp_path / "s/a", "generic", **given)
        assert result.exit_status == 2 and words in result.message
    with pytest.raises(InputError, match="nothing uses"):
        verify(doubling_suite(tmp_path / "plain"), "generic", plugin=plugin)


def test_an_export_is_held_to_a_plugin_and_a_budget(tmp_path):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    suite, out = doubling_suite(tmp_path / "s", error=0.25), tmp_path / "out"
    crosskern("verify", suite, "-t", "generic", "--rtol", "0", "--export", out)
    (result,) = verify(out, plugin=plugin, method="plugin:near", max_size=1)
    assert result.outputs[0].passed and result.outcome == "failed" and not result.debug_command
    assert result.sizes == verify(suite, "generic")[0].sizes


def test_budgets(tmp_path):
    suite = doubling_suite(tmp_path, "[budget]\nmax_size = 1\nmax_time_ms = 1e6\ntargets.generic.max_size = 1000000")
    (result,) = verify(suite, "generic")
    size = result.sizes.code + result.sizes.weights
    assert result.passed and [(s.name, s.value > 0) for s in result.budget] == [("max_time_ms", 1), ("max_size", 1)]
    assert verify(suite, "generic", max_size=size, max_arena=result.sizes.arena)
    assert b"over the budget" in junit_report(verify(suite, "generic", max_size=size - 1))
    assert verify(suite, "generic", max_time_ms=1e-12).exit_status == 1


def test_emulated_time_is_not_judged_and_it_says_so(tmp_path):
    if not (emulated := [name for name in ("aarch64-neon", "armv7-neon") if not runs_natively(TARGETS[name])]):
        pytest.skip("this machine emulates neither")
    if not is_installed(TARGETS[emulated[0]]):
        missing("a cross compiler is missing; run `make setup`")
    output = crosskern("verify", doubling_suite(tmp_path), "-t", emulated[0], "--max-time-ms", "1e-12")
    assert "for time was not judged: emulated" in output


def test_a_failure_has_its_debug_command(tmp_path):
    doubling_suite(tmp_path / "it's $a", error=1)
    output = crosskern("verify", "it's $a", "-t", "generic", "--no-fuse-qdq", "--atol", "1e-3", cwd=tmp_path, status=1)
    (line,) = (line for line in output.splitlines() if "crosskern debug" in line)
    assert shlex.split(line)[2:] == ["it's $a", "-t", "generic", "--case", "case0", "--no-fuse-qdq", "--atol", "0.001"]
    assert "-t generic --case case0" in run_module("pytest", "it's $a::generic", cwd=tmp_path, status=1)
    assert not verify(tmp_path / "it's $a", "onnxruntime")[0].debug_command


def test_nested_values():
    expected = {"boxes": [RAMP, (RAMP, None)], "labels": np.int64([1, 2]), "loss": 0.1}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_matches({"loss": np.float32(0.1), "labels": [1, 2], "boxes": [RAMP, [RAMP, None]]}, expected)
    for change, words in [
        ({"boxes": [RAMP, [-RAMP, None]]}, r"\['boxes'\]\[1\]\[0\]: 5 of 6"),
        ({"boxes": [RAMP]}, r"1 output\(s\) at \['boxes'\]"),
        ({"boxes": [RAMP, [RAMP, RAMP]]}, "but None is expected"),
        ({"labels": [1, 2.5]}, "its type is float64"),
        ({"more": RAMP}, "the keys"),
    ]:
        with pytest.raises(AssertionError, match=words):
            assert_matches(expected | change, expected)


def test_assert_matches_warns_and_takes_a_function():
    with pytest.warns(ComparisonWarning, match="all zeros"):
        assert_matches(RAMP, RAMP, atol=10)
    with pytest.raises(AssertionError, match="all zeros"):
        assert_matches(RAMP, RAMP, atol=10, strict=True)
    assert_matches(RAMP * 2, RAMP, method=lambda a, e: (a == e * 2).all(), strict=True)


def test_compare_reads_archives_and_bfloat16_and_misses_no_file(tmp_path):
    large = np.random.default_rng(0).standard_normal(40_000).astype(bfloat16)
    np.savez(tmp_path / "e.npz", small=RAMP.astype(bfloat16), large=large)
    np.savez_compressed(tmp_path / "a.npz", small=RAMP.astype(bfloat16), large=-large)
    output = crosskern("compare", "a.npz", "e.npz", "--method", "ulp", cwd=tmp_path, status=1)
    assert "passed ['small']" in output and "FAILED ['large']" in output and "factor, -1" in output
    np.save(tmp_path / "e.npy", RAMP.astype(bfloat16))
    assert "all zeros" in crosskern("compare", "e.npy", "e.npy", "--atol", "9", "--strict", cwd=tmp_path, status=1)
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:999])
    for lost in ("a.npz", "none.npy"):
        with pytest.raises(InputError, match=lost):
            assert_matches(tmp_path / lost, RAMP)


def test_a_board_times_the_build_and_is_named_in_the_debug_command(lab):
    lab.enter("board", lab.board(), ["generic"])
    doubling_suite(lab.folder / "s", error=1)
    (result,) = verify("s", "generic", board="board", boards="boards.toml", max_time_ms=1e6)
    assert result.debug_command == "crosskern debug s -t generic --case case0 --board board --boards boards.toml"
    assert result.budget[0].value > 0
