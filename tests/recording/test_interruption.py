"""What is killed half-way is neither taken for whole, nor blamed on the generated code."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from crosskern import InputError, verify
from crosskern.cli.generate import build
from crosskern.compat.dlk import generate_project
from crosskern.compiler import compile_graph
from crosskern.emit import write_project
from crosskern.importers import convert, read_model, select
from crosskern.targets import TARGETS
from tests.support.disks import on_a_full_disk
from tests.support.models import RAMP, crosskern, doubling_model, doubling_suite, node, run, save_case, save_onnx
from tests.support.recording import command, contents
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


def check_generated_again(copies, whole, tmp_path):
    """Each copy is one of the whole projects, or else is refused by `build`. Any project can be written over it."""
    third = compile_graph(convert(select(read_model(tmp_path / "model.onnx")), {}), [TARGETS["generic"]], name="third")
    for copy in (path / "net" for path in copies):
        if contents(copy) not in whole:
            assert not (copy / "CMakeLists.txt").exists()
            words = "interrupted; generate" if len(contents(copy)) > 1 else None  # one draft is not yet a project
            with pytest.raises(InputError, match=words):
                build(folder=copy, target_file=None)
        write_project(third, copy)
        assert contents(copy) == third.files


@pytest.fixture(params=["new", "over another"])
def project(request, tmp_path):
    (project := tmp_path / "watched/net").parent.mkdir()
    if request.param == "over another":
        command("generate", doubling_model(tmp_path / "old.onnx", [7]), "-o", project, "-t", "generic")
    doubling_model(tmp_path / "model.onnx")
    return project


def test_a_killed_generate_does_not_build_and_is_generated_again(project, tmp_path):
    whole = [contents(project)] if project.exists() else []
    copies = moments(project.parent, "generate", tmp_path / "model.onnx", "-o", project, "-t", "armv7-neon")
    check_generated_again(copies, [*whole, contents(project)], tmp_path)


def test_generate_on_a_full_disk(project, tmp_path):
    whole = [contents(project)] if project.exists() else []
    targets = "-t", "armv7-neon", "-t", "generic"  # more than fits where the old project was
    (attempts,) = on_a_full_disk(project.parent, ["generate", tmp_path / "model.onnx", "-o", project, *targets])
    statuses, copies = zip(*attempts, strict=True)
    assert set(statuses[:-1]) == {3} and statuses[-1] == 0
    check_generated_again(copies, [*whole, contents(copies[-1] / "net")], tmp_path)


def test_no_part_of_half_a_blueoil_project_builds(tmp_path, monkeypatch):
    """Its `make build` never reads the CMakeLists.txt at the top."""

    def fails_at_the_weights(draft, path, replace=Path.replace):
        if path.suffix == ".bin":
            raise KeyboardInterrupt
        return replace(draft, path)

    def blueoil(factor):
        model = save_onnx(tmp_path / "m.onnx", [node("Mul", ["x", "w"], ["y"])], {"x": RAMP}, ["y"], {"w": factor})
        generate_project.run(model, tmp_path, "p", False)

    blueoil(RAMP)
    monkeypatch.setattr(Path, "replace", fails_at_the_weights)
    with pytest.raises(KeyboardInterrupt):
        blueoil(-RAMP)
    assert "Generate the project again" in " ".join(run("make", "build", cwd=tmp_path / "p.prj", status=2).split())


def test_build_names_a_missing_file(tmp_path):
    command("generate", doubling_model(tmp_path / "m.onnx"), "-o", tmp_path / "net", "-t", "generic")
    (tmp_path / "net/src/generic/weights.S").unlink()
    with pytest.raises(InputError, match=r"weights\.S is missing"):
        command("build", tmp_path / "net")


@slow
def test_a_full_disk_leaves_no_part_of_a_file(tmp_path):
    """The arrays take just over a page, and numpy.save does not report the loss of so short an end."""
    x = np.arange(1050, dtype=np.float32)
    nodes = [node("Add", ["x", "x"], ["y"]), node("Neg", ["x"], ["z"])]
    suite = save_onnx(tmp_path / "suite/model.onnx", nodes, {"x": x}, ["y", "z"]).parent
    save_case(suite / "case0", [x], [2 * x, -x])
    (disk := tmp_path / "disk").mkdir()
    ran, recorded, dumped, reported = on_a_full_disk(
        disk,
        ["run", suite / "model.onnx", suite / "case0/input_0.npy", "-o", disk],
        ["record", suite / "model.onnx", "--cases", 1, "-o", disk / "suite"],
        ["debug", suite, "--against", "numpy", "--dump-layer", "y", "--dump", disk],
        ["verify", suite, "--json", disk / "r.json"],
    )
    for attempts in (ran, recorded, dumped, reported):
        assert {status for status, _ in attempts[:-1]} == {3} and attempts[-1][0] == 0
        assert all(np.load(path).shape == x.shape for _, copy in attempts for path in copy.rglob("*.npy"))
    assert {len([*copy.glob("*.npy")]) for _, copy in ran[:-1]} == {0}
    assert not any(data for _, copy in recorded[:-1] + reported[:-1] for data in contents(copy).values())
    assert np.array_equal(np.load(ran[-1][1] / "output_1.npy"), -x)


@slow
def test_reduce_on_a_full_disk_leaves_no_part_of_a_suite(tmp_path):
    x, nodes = np.eye(2, dtype=np.float32), [node("Inverse", ["x"], ["y"], domain="com.microsoft")]
    model = save_onnx(tmp_path / "suite/m.onnx", nodes, {"x": x}, ["y"])
    (proto := onnx.load(model)).opset_import.add(domain="com.microsoft", version=1)
    onnx.save(proto, model)
    save_case(model.parent / "case0", [x], [x])
    (disk := tmp_path / "disk").mkdir()
    (attempts,) = on_a_full_disk(disk, ["reduce", model.parent, "-o", disk / "reduced"])
    assert {(status, len(contents(copy))) for status, copy in attempts} == {(3, 0), (0, 4)}


def test_a_killed_run_is_run_again(tmp_path):
    suite, out = doubling_suite(tmp_path / "suite"), tmp_path / "watched/out"
    arguments = "run", suite / "model.onnx", suite / "case0/input_0.npy", "-o"
    command("run", suite / "model.onnx", suite / "case0/output_0.npy", "-o", out)
    for copy in moments(out.parent, *arguments, out):
        command(*arguments, copy / "out")
        assert contents(copy / "out") == contents(out)


@pytest.mark.parametrize("given", ["suite/case0/output_0.npy", "missing.npy"])
def test_a_run_that_fails_leaves_no_earlier_output_to_be_compared(given, tmp_path):
    suite = doubling_suite(tmp_path / "suite")
    np.save(suite / "case0/output_0.npy", RAMP[:, :2])
    np.save(tmp_path / "output_mine.npy", RAMP)
    command("run", suite / "model.onnx", suite / "case0/input_0.npy", "-o", tmp_path)
    crosskern("run", suite / "model.onnx", tmp_path / given, "-o", tmp_path, status=2)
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
