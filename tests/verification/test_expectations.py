"""The matrix, skips, expected failures and refusals of suite.toml."""

import os
import pickle

import numpy as np
import pytest
from pydantic import TypeAdapter

from crosskern import Result, verify
from crosskern.verification.plan import plan_jobs
from crosskern.verification.run_options import RunOptions
from tests.support.compilers import before_each_run, wrap_compiler
from tests.support.models import RAMP, crosskern, doubling_suite, node, save_case, save_onnx

MATRIX = "[matrix]\nhard_quantize = [true, false]\nfuse_qdq = [false, true]\n"
KNOWN = '[expected_failure]\ngeneric = "it drifts"\n'


def outcomes(suite, **keywords):
    results = verify(suite, "generic", **keywords)
    return [result.outcome for result in results], results.exit_status


def unsupported_suite(folder, settings="[expected_refusal]", shape=("n", 3)):
    save_onnx(folder / "m.onnx", [node("Frobnicate", ["x"], ["y"])], {"x": shape}, ["y"])
    (folder / "suite.toml").write_text(settings)
    return folder


def test_each_variant_is_a_job_and_a_given_switch_pins_its_axis(tmp_path):
    def planned(**switches):
        jobs = plan_jobs([doubling_suite(tmp_path, MATRIX)], ["generic"], RunOptions(switches=switches))
        return {job.variant: job.options.switches for job in jobs}

    assert planned() == {
        "hard_quantize-on+fuse_qdq-off": {"hard_quantize": True, "fuse_qdq": False},
        "hard_quantize-on+fuse_qdq-on": {"hard_quantize": True, "fuse_qdq": True},
        "hard_quantize-off+fuse_qdq-off": {"hard_quantize": False, "fuse_qdq": False},
        "hard_quantize-off+fuse_qdq-on": {"hard_quantize": False, "fuse_qdq": True},
    }
    pinned = {"hard_quantize": False, "threshold_skipping": False, "fuse_qdq": True}
    assert planned(**pinned) == {"hard_quantize-off+fuse_qdq-on": pinned}


def test_variants_reach_the_generator(tmp_path, monkeypatch):
    compiled = wrap_compiler(tmp_path, monkeypatch)
    nodes = [
        node("DequantizeLinear", ["x", "scale"], ["a"]),
        node("DequantizeLinear", ["w", "scale"], ["b"]),
        node("MatMul", ["a", "b"], ["c"]),
        node("QuantizeLinear", ["c", "scale", "zero"], ["y"]),
    ]
    x, w = RAMP.astype(np.int8), np.ones((3, 4), np.int8)
    save_onnx(tmp_path / "m.onnx", nodes, {"x": x}, ["y"], {"w": w, "scale": np.float32(1), "zero": np.int8(0)})
    save_case(tmp_path / "case0", [x], [x @ w])
    (tmp_path / "suite.toml").write_text("matrix.fuse_qdq = [true, false]")
    assert outcomes(tmp_path) == (["passed"] * 2, 0)
    assert len(compiled.read_text()) == 2


def test_jobs_and_results_travel(tmp_path):
    suite = doubling_suite(tmp_path / "here", MATRIX + KNOWN, error=1)
    job = pickle.loads(pickle.dumps(plan_jobs([suite], ["generic"], RunOptions(timeout=10))[-1]))
    (result,) = job.moved_to(suite.rename(tmp_path / "there")).run()
    assert (result.variant, result.outcome, result.reason) == (job.variant, "expected failure", "it drifts")
    adapter = TypeAdapter(Result)
    assert result.toolchain and adapter.validate_json(adapter.dump_json(result)) == result


def test_an_expected_failure_is_strict_for_each_case(tmp_path):
    assert outcomes(doubling_suite(tmp_path, KNOWN, error=1)) == (["expected failure"], 0)
    save_case(tmp_path / "right", [RAMP], [2 * RAMP])
    assert outcomes(tmp_path) == (["expected failure", "unexpected pass"], 1)
    (tmp_path / "suite.toml").write_text('[expected_failure.all]\nreason = "r"\ncases = ["case*"]')
    assert outcomes(tmp_path) == (["expected failure", "passed"], 0)
    (tmp_path / "suite.toml").write_text('expected_failure.armv7-neon = "r"')
    assert outcomes(tmp_path) == (["failed", "passed"], 1)


def test_a_mark_may_hold_for_some_variants(tmp_path):
    doubling_suite(tmp_path, MATRIX + '[skip.generic]\nreason = "r"\nwhen.hard_quantize = false')
    assert outcomes(tmp_path) == (["passed", "passed", "skipped", "skipped"], 0)


def test_only_wrong_code_satisfies_an_expected_failure(tmp_path, monkeypatch):
    doubling_suite(tmp_path, KNOWN, error=1)
    wrap_compiler(tmp_path, monkeypatch, before_each_run("__builtin_trap();"))
    assert outcomes(tmp_path) == (["expected failure"], 0)
    monkeypatch.setenv("CXX", "/no/such/c++")
    assert outcomes(tmp_path) == (["error"], 3)
    (tmp_path / "case0/output_0.npy").write_text("junk")
    assert outcomes(tmp_path) == (["error"], 2)


def test_a_skip_needs_no_toolchain_and_is_no_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/c++")
    results = verify(doubling_suite(tmp_path, 'skip.generic = "too slow"'), "generic")
    assert [(r.outcome, r.reason, r.passed) for r in results] == [("skipped", "too slow", False)]
    assert results.exit_status == 2 and not results


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ("", "passed"),
        ('message = "Frobnicate"', "passed"),
        ('message = "Twiddle"', "failed"),  # which only the folder's name holds
    ],
)
def test_a_refusal_needs_no_cases_and_no_toolchain(settings, outcome, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/c++")
    (result,) = verify(unsupported_suite(tmp_path / "Twiddle", f"[expected_refusal]\n{settings}"))
    assert result.outcome == outcome and "unsupported operators" in result.message


def test_a_reason_survives_an_ascii_terminal(tmp_path):
    doubling_suite(tmp_path, r'skip.all = "caf\u00e9"')
    assert r"caf\xe9" in crosskern("verify", tmp_path, status=2, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_a_model_that_generates_fails_its_refusal(tmp_path):
    (result,) = verify(doubling_suite(tmp_path, "[expected_refusal]"))
    assert (result.outcome, result.stage) == ("failed", "generate")


@pytest.mark.parametrize(
    "damage",
    [
        lambda s: (s / "m.onnx").unlink(),
        lambda s: (s / "suite.toml").write_text('model = "gone.onnx"\nexpected_refusal.message = "gone"'),
        lambda s: (s / "suite.toml").write_text('outputs = ["typo"]\nexpected_refusal.message = "typo"'),
        lambda s: (s / "suite.toml").write_text("[expected_refusal]\ntypo = 1"),
        lambda s: (s / "m.onnx").write_text("version https://git-lfs.github.com/spec/v1"),
        lambda s: save_onnx(s / "m.onnx", [node("Relu", ["x"], ["y"])], {"x": ["n"]}, ["y"]),  # only lacks a case
        lambda s: save_onnx(s / "m.onnx", [node("MatMul", ["x"], ["y"])], {"x": [2]}, ["y"]),  # a TypeError inside
    ],
)
def test_an_accident_is_no_refusal(damage, tmp_path):
    damage(unsupported_suite(tmp_path))
    assert outcomes(tmp_path) == (["error"], 2)


def test_the_refusal_of_a_damaged_file_counts_if_it_is_quoted(tmp_path):
    (unsupported_suite(tmp_path, 'expected_refusal.message = "truncated"') / "m.onnx").write_bytes(b"junk")
    assert outcomes(tmp_path) == (["passed"], 0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("[skip.generic]", "skip.generic.reason is missing"),
        ('skip.generic = " "', "skip.generic.reason"),
        ("expected_failure.generic = true", "expected_failure.generic.reason = True"),
        ('skip.arm = "r"', "the targets installed here are generic"),
        ('skip.all = {reason = "r", cases = ["case9"]}', "no case has such a name"),
        ('skip.all = {reason = "r", when = {fuse = true}}', "did you mean 'fuse_qdq'?"),
        ("matrix.fuse_qdq = []", "at least 1 item"),
        ("fuse_qdq = true\nmatrix.fuse_qdq = [false]", "keep one"),
        ("expected_refusal = true", "write a table"),
        ('skip = "too slow"', "write a table"),
        (KNOWN + "[expected_refusal]", "has both"),
    ],
)
def test_bad_expectations(settings, words, tmp_path):
    (result,) = verify(doubling_suite(tmp_path, settings))
    assert result.exit_status == 2 and "suite.toml" in result.message and words in result.message
