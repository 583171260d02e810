"""pytest itself, in a child process, with the plugin as it is installed."""

import os
import re

import numpy as np
import pytest

from crosskern import InputError
from crosskern.testing import assert_matches
from tests.support.compilers import wrap_compiler
from tests.support.junit import jenkins_schema, properties, read_junit
from tests.support.models import RAMP, doubling_model, doubling_suite, run_module, save_case

KNOWN = 'expected_failure.all = "it drifts"'
GENERIC = "--crosskern-target=generic"


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "pytest.ini").write_text("[pytest]\n")
    return folder


def run_pytest(project, *arguments, status=0, **options):
    return run_module("pytest", "-v", *arguments, cwd=project, status=status, **options)


def verdicts(output):
    return dict(re.findall(r"^(\S.*::.*?) (PASSED|FAILED|ERROR|SKIPPED|XFAIL)", output, re.MULTILINE))


def test_each_outcome_from_outside_the_root_and_then_the_last_failed(project, tmp_path):
    suites = tmp_path / "suites"
    doubling_suite(suites / "good", "matrix.fuse_qdq = [true, false]")
    doubling_suite(suites / "bad [\x1b]", error=1)
    doubling_suite(suites / "known", KNOWN, error=1)
    doubling_suite(suites / "mended", KNOWN)
    doubling_suite(suites / "slow", 'skip.generic = "too slow"')
    doubling_suite(suites / "typo", "modle = 1")
    (project / "test_other.py").write_text("def test_other(): pass")
    arguments = f"--crosskern={suites}", GENERIC
    output = run_pytest(project, *arguments, "--junitxml=r.xml", status=1)
    assert verdicts(output) == {
        r"../suites/bad [\x1b]::generic::case0": "FAILED",
        "../suites/good::generic+fuse_qdq-on::case0": "PASSED",
        "../suites/good::generic+fuse_qdq-off::case0": "PASSED",
        "../suites/known::generic::case0": "XFAIL",
        "../suites/mended::generic::case0": "FAILED",
        "../suites/slow::generic::case0": "SKIPPED",
        "../suites/typo::generic::suite": "ERROR",
    }
    assert "at [0, 0]: -6, expected -5" in output and "did you mean 'model'?" in output and ".py:" not in output
    (suite,) = read_junit((project / "r.xml").read_bytes())
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["7", "2", "1", "2"]
    assert properties(suite)["../suites/known::generic::case0::crosskern.y.max_error"] == "1"
    assert properties(suite)["../suites/known::generic::case0::crosskern.toolchain"]
    again = verdicts(run_pytest(project, *arguments, "--lf", status=1))
    assert sorted(again.values()) == ["ERROR", "FAILED", "FAILED"]


def test_its_junit_follows_the_schema_that_jenkins_reads(project):
    schema = jenkins_schema()
    doubling_suite(project / "a\x01<&", error=1).joinpath("case0").rename(project / "a\x01<&/b\x02\n")
    doubling_suite(project / "skip", r'skip.all = "\u0007"')
    doubling_suite(project / "typo", r'"\u0007" = 1')
    run_pytest(project, "--crosskern=.", GENERIC, "--junitxml=r.xml", status=1)
    schema.validate(read_junit((project / "r.xml").read_bytes()))


def test_choosing_tests(project):
    def collected(*arguments):
        return re.findall(r"^\S+::\S+$", run_pytest(project, "--collect-only", "-qq", *arguments), re.MULTILINE)

    save_case(doubling_suite(project / "suites/a", "matrix.fuse_qdq = [true, false]") / "case1", [RAMP], [2 * RAMP])
    doubling_suite(project / "suites/b")
    one = "suites/a::armv7-neon+fuse_qdq-off::case1"
    assert collected(one, "suites/b::generic") == [one, "suites/b::generic::case0"]
    assert collected(
        "--crosskern", "suites", "--crosskern-target", "armv7-neon", "-k", "suites/a and qdq-off and case1"
    ) == [one]
    assert "has no case 'case7'" in run_pytest(project, "suites/b::generic::case7", status=2)
    (project / "pytest.ini").write_text("[pytest]\ncrosskern_paths = suites\ncrosskern_targets = generic armv7-neon")
    (project / "test_other.py").write_text("def test_other(): pass")
    assert len(collected()) == 11
    assert collected("suites/b") == ["suites/b::generic::case0", "suites/b::armv7-neon::case0"]
    assert collected("test_other.py") == ["test_other.py::test_other"]


def test_workers_share_one_build(project, monkeypatch):
    compiled = wrap_compiler(project, monkeypatch)
    for n in range(40):
        save_case(doubling_suite(project / "suite") / f"case{n}", [RAMP + n], [2 * (RAMP + n)])
    output = run_pytest(project, "--crosskern=suite", GENERIC, "-n2", "--junitxml=r.xml")
    assert "40 passed" in output and "[gw0]" in output and "[gw1]" in output
    assert len(compiled.read_text()) == 1
    assert (
        properties(read_junit((project / "r.xml").read_bytes()))["suite::generic::case39::crosskern.stage"] == "compare"
    )


def test_a_model_is_read_once_and_its_runner_ends_with_its_tests(project):
    for name in "ab":
        for n in range(3):
            save_case(doubling_suite(project / name) / f"case{n}", [RAMP], [2 * RAMP])
    (project / "conftest.py").write_text(
        """
import os, pathlib

def pytest_runtest_logreport(report):
    pathlib.Path(report.nodeid[0], "model.onnx").unlink(missing_ok=True)
    if report.when == "teardown":
        with open("children", "a") as log:
            log.write(pathlib.Path(f"/proc/self/task/{os.getpid()}/children").read_text().strip() + ",")
"""
    )
    assert "6 passed" in run_pytest(project, "--crosskern=.", GENERIC)
    a0, a1, a2, b0, b1, b2, _ = (project / "children").read_text().split(",")
    assert a0.isdigit() and b0.isdigit() and (a0, b0, "", "") == (a1, b1, a2, b2)


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_only_skips_is_no_pass(workers, project):
    doubling_suite(project, 'skip.all = "too slow"')
    assert "nothing was checked" in run_pytest(project, "--crosskern=.", workers, status=5)


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--crosskern=gone", "does not exist"),
        ("--crosskern-target=z80", "there is no target 'z80'"),
        ("--crosskern-board=pi5", "no board or tag 'pi5'; it has pi4"),
        ("--crosskern-timeout=soon", "give a number of seconds"),
    ],
)
def test_bad_usage(argument, words, project):
    (doubling_suite(project) / "boards.toml").write_text('[pi4]\nhost = "127.0.0.1"\ntargets = ["generic"]')
    assert words in run_pytest(project, "--crosskern=.", argument, status=4)


def test_it_costs_nothing_unless_it_is_used(project):
    (project / "test_it.py").write_text(
        "import sys\ndef test_it():\n"
        "    assert 'crosskern.pytest_plugin' in sys.modules and not {'numpy', 'pydantic'} & set(sys.modules)"
    )
    run_pytest(project, env=os.environ)  # in a new interpreter


def test_hand_written_tests(project):
    doubling_model(project / "m.onnx")
    (project / "test_it.py").write_text(
        """
import numpy as np, pytest
from crosskern.testing import assert_matches

x = np.ones((2, 3), np.float32)

@pytest.mark.parametrize("factor", [2, 3])
def test_factor(crosskern_compile, factor):
    assert_matches(crosskern_compile("m.onnx").run(x), factor * x)

@pytest.mark.xfail(reason="wrong values")
def test_no_compiler(crosskern_compile, monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/c++")
    crosskern_compile("m.onnx")
"""
    )
    output = run_pytest(project, GENERIC, "--junitxml=r.xml", "-o", "junit_family=xunit1", status=1)
    assert list(verdicts(output).values()) == ["PASSED", "FAILED", "ERROR"]
    assert "6 of 6 values incorrect" in output and "crosskern/" not in output
    report = (project / "r.xml").read_text()
    assert 'errors="1" failures="1"' in report and '<property name="crosskern.toolchain"' in report


def test_assert_matches(tmp_path):
    np.save(tmp_path / "y.npy", RAMP.astype(">f4"))
    assert_matches([RAMP + 1e-5], tmp_path / "y.npy")
    assert_matches(RAMP + 1, RAMP, atol=1)
    labels = np.int64([1, 2])
    for actual, expected, words in [
        (RAMP[None], RAMP, "its shape is"),
        (RAMP.astype(np.float64), RAMP, "its type is"),
        ([RAMP, RAMP], RAMP, "there are 2"),
        ([RAMP, labels + 1], [RAMP, labels], "output 1: 2 of 2"),
    ]:
        with pytest.raises(AssertionError, match=words):
            assert_matches(actual, expected, atol=5)
    for useless in ([], {}, [None], [object()], np.array(["text"])):
        with pytest.raises(InputError):
            assert_matches(useless, useless)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_the_html_report_has_every_case(workers, project):
    doubling_suite(project / "suites/good")
    doubling_suite(project / "suites/bad <b>", error=1)
    doubling_suite(project / "suites/slow", 'skip.generic = "too slow"')
    output = run_pytest(project, "--crosskern=suites", GENERIC, "--crosskern-html=page.html", "-n", workers, status=1)
    page = (project / "page.html").read_text()
    assert "1 passed, 1 failed, 1 skipped" in page and "bad &lt;b&gt;" in page and "page.html" in output


def test_the_html_report_replaces_nothing_of_the_users(project):
    (doubling_suite(project) / "notes.html").write_text("<p>mine</p>")
    assert "--crosskern-html" in run_pytest(project, "--crosskern=.", "--crosskern-html=notes.html", status=4)
    assert (project / "notes.html").read_text() == "<p>mine</p>"


def test_switches_and_tolerances_come_from_flags_over_the_ini_file(project):
    doubling_suite(project / "suite", "matrix.fuse_qdq = [true, false]", error=1)
    (project / "pytest.ini").write_text("[pytest]\ncrosskern_atol = 2\ncrosskern_fuse_qdq = true\n")
    output = run_pytest(project, "--crosskern=suite", GENERIC)
    assert verdicts(output) == {"suite::generic+fuse_qdq-on::case0": "PASSED"}
    output = run_pytest(
        project, "--crosskern=suite", GENERIC, "--crosskern-no-fuse-qdq", "--crosskern-atol=0.5", status=1
    )
    assert verdicts(output) == {"suite::generic+fuse_qdq-off::case0": "FAILED"}
    assert "--case case0 --no-fuse-qdq --atol 0.5" in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("cases.csv --crosskern-max-arena=1", "--crosskern-max-arena is for suites"),
        ("--crosskern=. --crosskern-require-offload=1", "--crosskern-require-offload is for suites"),
        ("--crosskern=. --crosskern-max-error=0", "would ignore max_error"),
        ("test_it.py --crosskern-method=exact", "--crosskern-method is for suites"),
    ],
)
def test_a_check_that_was_asked_for_is_never_ignored(arguments, words, project):
    (project / "cases.csv").write_text('testcase_name,op_name,input_shapes,input_dtypes\na,Relu,"((2,),)",float32\n')
    (project / "test_it.py").write_text("def test_it(): pass")
    assert words in run_pytest(project, *arguments.split(), status=4)


def test_the_html_report_is_never_greener_than_the_run(project):
    doubling_suite(project / "suite")
    (project / "test_it.py").write_text("def test_it(): assert 2 + 2 == 5")
    page, arguments = project / "page.html", ("--crosskern=suite", GENERIC, "--crosskern-html=page.html")
    run_pytest(project, *arguments, "test_it.py", status=1)
    assert "1 passed, 1 failed" in page.read_text() and "2 + 2" in page.read_text()
    run_pytest(project, *arguments, "--collect-only")
    assert "1 passed, 1 failed" in page.read_text()
    run_pytest(project, *arguments, "-k", "nothing", status=5)
    assert "pytest ended with status 5" in page.read_text()
    run_pytest(project, *arguments)
    assert "1 passed, 0 failed" in page.read_text()
    run_pytest(project, *arguments, "--crosskern-atol=-1", status=4)
    assert not page.read_text()


def test_booleans_in_a_toml_file(project):
    doubling_suite(project / "suite", "matrix.fuse_qdq = [true, false]")
    (project / "pytest.ini").unlink()
    (project / "pytest.toml").write_text("[pytest]\ncrosskern_strict = false\ncrosskern_fuse_qdq = false\n")
    assert verdicts(run_pytest(project, "--crosskern=suite", GENERIC)) == {
        "suite::generic+fuse_qdq-off::case0": "PASSED"
    }
