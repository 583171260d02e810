import subprocess
import sys
from importlib import metadata

import pytest

import crosskern
from crosskern.build.host import compiler, fingerprint
from tests.support.compilers import wrap_compiler
from tests.support.models import doubling_suite


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Verifies a suite, and says how many builds there have been."""
    monkeypatch.setenv("CROSSKERN_CACHE", str(tmp_path / "cache"))
    log = wrap_compiler(tmp_path, monkeypatch)

    def count(name="suite"):
        assert crosskern.verify(doubling_suite(tmp_path / name), "generic")
        return len(log.read_text())

    return count


def test_builds_again_only_when_something_that_matters_changes(builds, tmp_path, monkeypatch):
    assert (builds(), builds(), builds("copy")) == (1, 1, 1)
    monkeypatch.setenv("CXXFLAGS", "-g")
    assert builds() == 2
    monkeypatch.setenv("LDFLAGS", "-s")
    assert builds() == 3
    with (tmp_path / "wrapped-c++").open("a") as compiler:
        compiler.write("# a new release\n")
    assert (builds(), builds()) == (4, 4)


@pytest.mark.parametrize("target", ["hexagon-hvx"], indirect=True)
def test_another_zig_is_another_build(target, tmp_path):
    """The launcher stays as it is, while the release behind it changes."""
    launcher, release = tmp_path / "python-zig", tmp_path / "release"
    launcher.write_text(f"#!/bin/sh\ncat {release}\n")
    launcher.chmod(0o755)
    prints = [fingerprint(compiler(target).command)]
    for version in ("0.17.1", "0.17.2"):
        release.write_text(version)
        prints.append(fingerprint((str(launcher), "cc")))
    assert metadata.version("ziglang") in prints[0] and prints[1] != prints[2]


def test_a_damaged_entry_is_built_again(builds, tmp_path):
    builds()
    (runner,) = (tmp_path / "cache").rglob("*_runner")
    runner.write_bytes(runner.read_bytes()[:-1])
    assert builds() == 2


def test_processes_that_ask_at_once_build_once(builds, tmp_path):
    command = [sys.executable, "-m", "crosskern", "verify", doubling_suite(tmp_path / "suite"), "-t", "generic"]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [process.wait() for process in processes] == [0] * 3
    assert builds() == 1


def test_a_cache_that_cannot_be_written_is_the_environments_fault(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSKERN_CACHE", str(doubling_suite(tmp_path) / "model.onnx"))
    (result,) = crosskern.verify(tmp_path)
    assert result.exit_status == 3 and "set CROSSKERN_CACHE" in result.message
