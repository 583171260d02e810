"""TOSA's test folders as suites, the reference model as a target, and generated code under Arm's runner."""

import shutil
import sys

import numpy as np
import pytest
from junitparser import JUnitXml

import crosskern
from tests.support.models import run, run_module, save_case
from tests.support.tosa_generator import generate
from tests.support.tosa_graphs import _arms_tools, block, operator, run_reference, save_test, save_tosa  # noqa: F401

MODULE = "crosskern.compat.tosa"
INPUTS = {"input-0": np.int32([[1, -2, 3]]), "input-1": np.int32([[40, 50, 60]])}
DIFFERENCE = INPUTS["input-0"] - INPUTS["input-1"]


def subtraction(result=DIFFERENCE, op="Sub"):
    return block([operator(op.upper(), op, "input-0 input-1", "y")], INPUTS, {"y": result})


@pytest.fixture
def tests(tmp_path):
    root = tmp_path / "tests"
    names = list(INPUTS)[::-1]  # the description's order is not the graph's
    save_test(root / "right", INPUTS, subtraction(), ifm_name=names, ifm_file=[f"{name}.npy" for name in names])
    save_test(root / "invalid", INPUTS, subtraction(DIFFERENCE.T), expected_failure=True)
    save_test(root / "valid", INPUTS, subtraction(), expected_failure=True)
    save_test(root / "custom", INPUTS, subtraction(op="Custom"), expected_failure=True)
    save_test(root / "damaged", INPUTS, subtraction(), expected_failure=True)
    (root / "damaged/test.tosa").write_bytes((root / "valid/test.tosa").read_bytes()[:40])
    return root


def arms_runner(*arguments, cwd):
    return run(sys.executable, "-m", "tosa_tools.runner.tosa_verif_run_tests", *arguments, cwd=cwd, timeout=300)


def test_outcomes(tests):
    run_reference(tests / "right")
    save_test(tests / "unrun", INPUTS, subtraction())
    np.save(save_test(tests / "wrong", INPUTS, subtraction()) / "ref-y.npy", DIFFERENCE + np.int32([0, 0, 1]))
    np.save(save_test(tests / "ours", INPUTS, subtraction()) / f"ref-y.{MODULE}.npy", DIFFERENCE)
    np.save(save_test(tests / "unmarked", INPUTS, subtraction(DIFFERENCE.T)) / "ref-y.npy", DIFFERENCE)
    (save_test(tests / "garbled", INPUTS, subtraction()) / "desc.json").write_text("{")
    save_case(save_tosa(tests / "plain/model.tosa", subtraction()).parent / "case0", INPUTS.values(), [DIFFERENCE])
    results = {result.suite: result for result in crosskern.verify(tests)}
    assert {name: result.outcome for name, result in results.items()} == {
        **dict.fromkeys(("right", "plain", "invalid"), "passed"),
        **dict.fromkeys(("wrong", "valid", "custom"), "failed"),
        **dict.fromkeys(("unrun", "ours", "damaged", "unmarked", "garbled"), "error"),
    }
    assert f"tosa_verif_run_tests -t {tests / 'unrun'}" in results["unrun"].message


def test_the_reference_model_is_a_target(tests):
    np.save(tests / "right/ref-y.npy", DIFFERENCE)
    right, invalid = crosskern.verify([tests / "right", tests / "invalid"], targets=["tosa-ref"])
    assert (right.outcome, invalid.outcome) == ("passed", "skipped")
    assert "TOSA reference model" in right.toolchain


def test_a_lazy_test_runs_once_arms_runner_has_made_its_data(tmp_path):
    (folder,) = generate(tmp_path, 1, operators="table", arguments=["--lazy-data-generation"])
    (before,) = crosskern.verify(folder, targets=["tosa-ref"])
    assert before.outcome == "error"
    assert "does not exist yet" in before.message
    arms_runner("-t", folder, cwd=tmp_path)
    assert crosskern.verify(folder, targets=["tosa-ref"])


def test_the_pytest_plugin(tests):
    run_reference(tests / "right")
    output = run_module("pytest", "--crosskern=.", cwd=tests, status=1)
    assert "2 failed, 2 passed" in output
    assert "1 error" in output


def test_arms_runner_judges_generated_code(tests, tmp_path):
    shutil.rmtree(tests / "right")  # with no compliance section, Arm's runner would compare nothing
    (loop,) = generate(tests, 1, operators="while_loop", seed=3)
    arguments = "-r", "-t", tests, "--sut-module", MODULE, "--xunit-file", "results.xml", "--sut-module-args"

    def passed(value):
        arms_runner(*arguments, f"{MODULE}:{value}", cwd=tmp_path)
        (suite,) = (suite for suite in JUnitXml.fromfile(str(tmp_path / "results.xml")) if suite.name == MODULE)
        return {case.name for case in suite if case.is_passed}

    assert passed("target=native") == {str(loop), str(tests / "invalid")}
    assert not passed("z80")
