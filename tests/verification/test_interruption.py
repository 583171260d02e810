"""What is killed half-way is neither taken for whole, nor blamed on the generated code."""

import shutil
import sys

import numpy as np
import pytest

from crosskern import verify
from tests.support.models import RAMP, crosskern, doubling_model, doubling_suite, run
from tests.support.slow import slow

_WATCHED = """
import os, shutil, sys
from crosskern.cli import main
folder, copies, is_busy = sys.argv.pop(1), sys.argv.pop(1), False
def watch(event, details):
    global is_busy
    writes = event in ("os.rename", "os.remove", "os.mkdir") or (event == "open" and details[2] & os.O_ACCMODE)
    if writes and not is_busy and folder in str(details):
        is_busy = True
        shutil.copytree(folder, f"{copies}/{len(os.listdir(copies))}")
        is_busy = False
sys.addaudithook(watch)
main()
"""


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def moments(folder, *arguments):
    """Copies of the folder as SIGKILL would leave it, just before each change that the command makes there."""
    (copies := folder.with_name("copies")).mkdir()
    run(sys.executable, "-c", _WATCHED, folder, copies, *arguments)
    found = list(copies.iterdir())
    assert len(found) > 5
    return found


def test_an_export_is_the_old_one_the_new_one_or_none(tmp_path):
    export, suite = tmp_path / "watched/export", doubling_suite(tmp_path / "suite")
    crosskern("verify", suite, "--export", export)
    old = contents(export)
    shutil.copytree(suite / "case0", suite / "case1")
    copies = moments(export.parent, "verify", suite, "--export", export)
    assert contents(export) != old
    assert all(contents(copy / "export") in (old, {}, contents(export)) for copy in copies)


def test_half_a_project_does_not_build_and_is_generated_again(tmp_path):
    crosskern("generate", doubling_model(tmp_path / "model.onnx", [7]), "-o", project := tmp_path / "watched/net")
    old, command = contents(project), ("generate", doubling_model(tmp_path / "model.onnx"), "-o")
    copies = moments(project.parent, *command, project)
    for copy in (path / "net" for path in copies):
        assert contents(copy) in (old, contents(project)) or not (copy / "CMakeLists.txt").exists()
        crosskern(*command, copy)
        assert contents(copy) == contents(project)


@pytest.mark.parametrize("given", ["x.npy", "missing.npy"])
def test_a_run_that_fails_leaves_no_earlier_output_to_be_compared(given, tmp_path):
    for name, array in {"x": RAMP[0], "output_0": 2 * RAMP, "output_10": RAMP, "output_mine": RAMP}.items():
        np.save(tmp_path / f"{name}.npy", array)
    crosskern("run", doubling_model(tmp_path / "m.onnx"), tmp_path / given, "-o", tmp_path, status=2)
    assert [path.name for path in tmp_path.glob("output_*")] == ["output_mine.npy"]


_STOPPING = """#!{python}
import os, resource, sys, psutil
def ancestor(name):
    return next(p for p in psutil.Process().parents() if p.name() == name and {folder!r} in p.cwd() + str(p.cmdline()))
if sys.argv[-1].endswith("model.cpp"):
    {harm}
os.execvp("c++", ["c++", *sys.argv[1:]])
"""


@pytest.mark.parametrize(
    "harm",
    [
        "os.kill(os.getpid(), 9)",
        "sys.exit(ancestor('ninja').kill())",
        pytest.param("sys.exit(ancestor('cmake').kill())", marks=slow),
        pytest.param("resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))", marks=slow),
    ],
)
def test_a_build_that_is_stopped_is_not_the_failure_that_was_expected(harm, tmp_path, monkeypatch):
    (compiler := tmp_path / "c++").write_text(_STOPPING.format(python=sys.executable, folder=str(tmp_path), harm=harm))
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("CROSSKERN_CACHE", str(tmp_path / "cache"))
    (result,) = verify(doubling_suite(tmp_path / "suite", 'expected_failure.all = "it is wrong"'), "generic")
    assert (result.exit_status, result.stage) == (3, "build") and "does not work" not in result.message
