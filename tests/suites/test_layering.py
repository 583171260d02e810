"""Tolerances from several places, and the faults that a share or a mark could hide."""

import shlex

import numpy as np
import pytest

from crosskern import verify
from crosskern.compare import Check, Tolerance, compare
from crosskern.compare.overrides import Overrides, tolerances
from crosskern.compare.weakness import find_weak
from crosskern.testing import assert_matches
from tests.support.models import RAMP, crosskern, doubling_model, doubling_suite

F32, I32 = np.dtype("float32"), np.dtype("int32")


def test_an_output_on_one_target_and_an_output_named_twice(tmp_path):
    settings = "[tolerance.outputs.y]\natol = 0.1\n[tolerance.targets.generic.outputs.0]\natol = 2"
    ours, theirs = verify(doubling_suite(tmp_path, settings, error=1), ["generic", "onnxruntime"])
    assert (ours.outcome, theirs.outcome) == ("passed", "failed")
    doubling_suite(tmp_path, "[tolerance.outputs.y]\nmax_error = 0.0\n[tolerance.outputs.0]\nrtol = 1e-3")
    assert "which are one output" in verify(tmp_path, "generic")[0].message


def test_a_flag_that_tightens_applies_whole():
    assert tolerances([F32, I32], [], [None, Overrides(atol=5)], Overrides(atol=0))[1].atol == 0
    assert tolerances([F32], [Overrides(max_steps=3)], [None], Overrides(rtol=0), [0.5]) == [Tolerance(rtol=0)]
    rows = Overrides(method="top-k", max_incorrect_percent=30)
    assert tolerances([F32], [rows], [None], Overrides(method="close")) == [Tolerance()]


def test_single_benchmark_holds_integers_equal_beside_floats():
    labels = np.arange(5000)
    with pytest.raises(AssertionError, match="4 of 5000"):
        assert_matches([RAMP, labels + 1000 * (labels < 4)], [RAMP, labels], method="single-benchmark")


@pytest.mark.parametrize(
    ("shape", "where", "words"),
    [
        ((1, 64, 64, 64), np.s_[0, 5, :, 7], "[0, 5, :, 7]"),
        ((1, 64, 64, 64), np.s_[0, 0, 0], "[0, 0, 0, :]"),
        ((200_000,), np.s_[:64], "[0:64]"),
    ],
)
def test_a_small_block_is_named_though_its_share_passes(shape, where, words):
    expected = np.random.default_rng(0).random(shape, np.float32)
    (actual := expected.copy())[where] += 5
    comparison = compare(actual, expected, Tolerance())
    assert comparison.passed and words in comparison.patterns[0].description


def test_the_audit_sees_a_lone_value_and_outlasts_a_function_that_raises():
    def case(n):
        outputs = [(Check(Tolerance(), "p"), np.float32([[n * 1e-5]])), (Check(Tolerance(), "state"), RAMP * n)]
        return lambda: ([RAMP * n], outputs)

    assert "for the output 'p'" in find_weak({"a": case(1), "b": case(3)})["a"][0]
    with pytest.raises(AssertionError, match="weak: a constant"):
        assert_matches(
            RAMP + 9, RAMP + 9, method=lambda a, e: abs(float(e.sum()) / float(a.sum()) - 1) < 0.5, strict=True
        )


def test_a_budget_is_not_the_failure_that_was_expected(tmp_path):
    (result,) = verify(doubling_suite(tmp_path, 'expected_failure.all = "wrong values"'), "generic", max_size=1)
    assert result.outcome == "failed"


def test_the_debug_command_judges_as_the_run_did(tmp_path):
    suite = doubling_suite(tmp_path, error=1e-6)
    (result,) = verify(suite, "generic", method="ulp", max_ulps=0, max_incorrect_percent=1, timeout=99)
    assert "--timeout 99" in result.debug_command
    assert "the case fails" in crosskern(*shlex.split(result.debug_command)[1:], status=1)


def test_recording_again_loses_nothing_and_keeps_no_stale_layers(tmp_path):
    suite, arguments = tmp_path / "suite", ("record", doubling_model(tmp_path / "m.onnx"), "-o", tmp_path / "suite")
    crosskern(*arguments, "--layers")
    np.save(suite / "case0/input_0.npy", RAMP)
    crosskern("record", "--accept", suite)
    assert not (suite / "case0/layers").exists() and (suite / "case1/layers/names.json").exists()
    (suite / "m.onnx").write_text("edited")
    (own := suite / "case1/layers/009_mine.npy").touch()
    assert "would not fit the new inputs" in crosskern(*arguments, status=2)
    own.unlink()
    assert ".replaced-1" in crosskern(*arguments) and (suite / ".replaced-1/m.onnx").read_text() == "edited"
    assert np.array_equal(np.load(suite / ".replaced-1/case0/input_0.npy"), RAMP) and verify(suite, "generic")
