import gc
import os
import subprocess
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import numpy as np
import psutil
import pytest

import crosskern
from crosskern.build import cache, upkeep
from crosskern.build.cmake import NINJA
from crosskern.build.host import compiler_variable, fingerprint
from crosskern.targets import TARGETS
from tests.support import models
from tests.support.compilers import wrap_compiler
from tests.support.models import doubling_model, doubling_suite, missing, run
from tests.support.processes import end, until
from tests.support.slow import slow


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Verifies a suite, and says how many builds there have been."""
    monkeypatch.setenv("CROSSKERN_CACHE", str(tmp_path / "cache"))
    log = wrap_compiler(tmp_path, monkeypatch)

    def count(name="suite", **switches):
        assert crosskern.verify(doubling_suite(tmp_path / name), "generic", **switches)
        return len(log.read_text())

    return count


def test_builds_again_only_when_something_that_matters_changes(builds, tmp_path, monkeypatch):
    assert (builds(), builds(), builds("copy")) == (1, 1, 1)
    assert builds(fuse_qdq=False) == 1  # the model has nothing to fuse
    monkeypatch.setenv("CXXFLAGS", "-g")
    assert builds() == 2
    monkeypatch.setenv("LDFLAGS", "-s")
    assert builds() == 3
    with (tmp_path / "wrapped-c++").open("a") as compiler:
        compiler.write("# a new release\n")
    assert (builds(), builds()) == (4, 4)


@pytest.mark.parametrize("target", ["hexagon-hvx"], indirect=True)
def test_another_zig_is_another_build(target, tmp_path, monkeypatch):
    """The launcher stays as it is, while the release behind it changes."""
    launcher, release = tmp_path / "python-zig", tmp_path / "release"
    launcher.write_text(f"#!/bin/sh\ncat {release}\n")
    launcher.chmod(0o755)
    prints = [fingerprint(target)]
    monkeypatch.setenv(compiler_variable(target), f"{launcher} cc")
    for version in ("0.17.1", "0.17.2"):
        release.write_text(version)
        prints.append(fingerprint(target))
    assert metadata.version("ziglang") in prints[0] and prints[1] != prints[2]


@pytest.mark.parametrize("target", ["generic", "armv7-neon", "hexagon-hvx"], indirect=True)
def test_a_reused_configuration_gives_the_same_commands(target, tmp_path, monkeypatch):
    commands, build_project = [], cache.build_project

    def recording(source, products, target, is_configured=False):
        build_project(source, products, target, is_configured)
        listed = run(NINJA, "-t", "commands", cwd=products.folder)
        commands.append((is_configured, listed.replace(source.parent.name, "work")))

    monkeypatch.setattr(cache, "build_project", recording)
    monkeypatch.setenv("CROSSKERN_CACHE", str(tmp_path / "cache"))
    for size in (2, 3):
        with crosskern.compile(doubling_model(tmp_path / "m.onnx", [size]), target.name) as network:
            assert network.run(np.ones(size, np.float32))[0].tolist() == [2] * size
    assert commands == [(False, commands[0][1]), (True, commands[0][1])]


def test_a_damaged_entry_is_built_again(builds, tmp_path):
    builds()
    (runner,) = (tmp_path / "cache").rglob("*_runner")
    runner.write_bytes(runner.read_bytes()[:-1])
    assert builds() == 2


def test_processes_that_ask_at_once_build_once(builds, tmp_path):
    script = """
import multiprocessing, sys
import crosskern, crosskern.importers.onnx, crosskern.distribution.run
def verify(suite): return crosskern.verify(suite, "generic").exit_status
with multiprocessing.get_context("fork").Pool(8) as pool: print(pool.map(verify, sys.argv[1:] * 8, 1))
"""
    assert run(sys.executable, "-c", script, doubling_suite(tmp_path / "suite")).strip() == str([0] * 8)
    assert builds() == 1


def test_a_cache_that_cannot_be_written_is_the_environments_fault(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSKERN_CACHE", str(doubling_suite(tmp_path) / "model.onnx"))
    (result,) = crosskern.verify(tmp_path)
    assert result.exit_status == 3 and "set CROSSKERN_CACHE" in result.message


def kept():
    return sorted(path.name for path in cache.builds_folder().iterdir())


@pytest.fixture
def entry(tmp_path, monkeypatch):
    """Gets an entry whose runner is 1,000 times a letter. Only the toolchain is left out."""
    monkeypatch.setenv("CROSSKERN_CACHE", str(tmp_path / "cache"))

    def build_project(source, products, target, is_configured=False):
        products.folder.mkdir()
        products.runner.write_bytes((source / "letter").read_bytes() * 1000)

    monkeypatch.setattr(cache, "build_project", build_project)
    monkeypatch.setattr(cache, "fingerprint", str)
    return lambda letter: cache.cached_build("m", {"letter": letter.encode()}, TARGETS["generic"])


def letters():
    return "".join(sorted(path.read_text()[0] for path in cache.builds_folder().glob("*/m_runner")))


def test_the_least_recently_used_goes_first(entry, monkeypatch):
    monkeypatch.setenv("CROSSKERN_CACHE_SIZE", "3.5K")
    for seconds, letter in enumerate("abc", 1):
        os.utime(entry(letter).folder / upkeep.CHECKSUMS, (seconds, seconds))
    entry("a")
    entry("d")
    assert letters() == "acd" and len(kept()) == 3


def test_clearing_spares_what_is_in_use_and_what_is_not_ours(entry):
    held, _ = entry("a"), entry("b").name
    (notes := cache.builds_folder() / "work-notes").mkdir()
    (building := cache.builds_folder() / f"{'0' * 40}.work-1").mkdir()
    assert "2 build(s), 0.0 MiB of at most 5,120.0 MiB" in models.crosskern("cache")
    with upkeep.holding(building.with_suffix("")):
        assert "in use" in models.crosskern("cache", "--clear")
    assert letters() == "a" and building.exists()
    del held
    gc.collect()
    assert "0 build(s)" in models.crosskern("cache", "--clear") and kept() == [notes.name]


def test_a_bound_that_is_no_size(monkeypatch):
    monkeypatch.setenv("CROSSKERN_CACHE_SIZE", "lots")
    assert "write it like 500M" in models.crosskern("cache", status=2)


def test_nobody_loses_an_entry_to_the_trimming_of_others(entry, monkeypatch):
    """These locks treat threads as they do processes."""
    monkeypatch.setenv("CROSSKERN_CACHE_SIZE", "0")

    def use(letter):
        products = entry(letter)
        upkeep.trim(cache.builds_folder(), 0)
        return products.runner.read_text()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(use, "abcab" * 40)) == [letter * 1000 for letter in "abcab" * 40]


def test_many_entries_in_use_do_not_exhaust_the_descriptors(entry, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_LEASES", 4)
    monkeypatch.setattr(cache, "_LEASES", deque())
    before = psutil.Process().num_fds()
    held = [entry("a") for _ in range(20)]
    assert psutil.Process().num_fds() - before <= 4 < len(held)


@pytest.mark.parametrize("step", [pytest.param("*/model.cpp", marks=slow), "model_runner"])
def test_a_killed_build_leaves_nothing_that_is_used_or_kept(step, tmp_path, monkeypatch):
    """The compiler stalls once, with half of its output written. It outlives the kill."""
    stalled, script = tmp_path / "stalled", tmp_path / "stalling-c++"
    script.write_text(
        f"""#!/bin/sh
c++ "$@" || exit
for argument; do
  [ "$last" = -o ] && output=$argument
  case $argument in {step}) is_due=1 ;; esac
  last=$argument
done
if [ "$is_due" ] && [ ! -e {stalled} ]; then truncate -s 100 "$output"; touch {stalled}; exec sleep 600; fi
"""
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("CROSSKERN_CACHE", str(tmp_path / "cache"))
    suite = doubling_suite(tmp_path / "suite")
    with psutil.Popen([sys.executable, "-m", "crosskern", "verify", suite, "-t", "generic"]) as process:
        until(stalled.exists)
        orphans = process.children(recursive=True)
        process.kill()
    try:
        assert any(".work-" in name for name in kept())
        assert crosskern.verify(suite, "generic")
    finally:
        end(orphans)
    assert len(kept()) == 1


@pytest.mark.parametrize("space", ["8k", pytest.param("200k", marks=slow), "700k"])
def test_a_full_disk_is_not_the_codes_fault_and_leaves_no_entry(space, tmp_path, monkeypatch):
    """It fills while the sources are written, while they are compiled, and while they are linked."""
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        missing("a small disk needs the right to make namespaces")
    (disk := tmp_path / "disk").mkdir()
    monkeypatch.setenv("CROSSKERN_CACHE", str(disk))
    script = 'mount -t tmpfs -o size=$1 none "$2" && "$3" -m crosskern verify "$4"; s=$?; find "$2" -type f; exit $s'
    arguments = space, disk, sys.executable, doubling_suite(tmp_path / "suite")
    output = " ".join(run("unshare", "-rm", "sh", "-c", script, "sh", *arguments, status=3).split())
    assert ("is full" in output or "No space left" in output) and upkeep.CHECKSUMS not in output
