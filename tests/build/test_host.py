"""Which targets this machine can build and run, on a processor and with a compiler that the tests describe."""

import platform

import pytest

import crosskern
from crosskern.build import host
from crosskern.verification.plan import plan_jobs
from crosskern.verification.run_options import RunOptions
from tests.support.compilers import wrap_compiler
from tests.support.models import doubling_suite
from tests.support.recording import command

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the processors that it describes are x86")

HASWELL = "sse2 avx avx2 fma"
SKYLAKE_X = f"{HASWELL} avx512f avx512bw avx512dq avx512vl"
ALDER_LAKE = f"{HASWELL} avx_vnni"
ICE_LAKE = f"{SKYLAKE_X} avx512_vnni"


@pytest.fixture
def processor(monkeypatch):
    return lambda flags: monkeypatch.setattr(host, "cpu_features", lambda: frozenset(flags.split()))


@pytest.fixture
def gcc_10(tmp_path, monkeypatch):
    script = tmp_path / "g++-10"
    refusal = "echo \"g++: error: unrecognized command-line option '-mavxvnni'\" >&2; exit 1"
    script.write_text(f'#!/bin/sh\ncase "$*" in *-mavxvnni*) {refusal} ;; esac\nexec c++ "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))


def names(*given, **options):
    return [target.name for target in host.resolve_targets(given, **options)]


@pytest.mark.parametrize(
    ("flags", "best"),
    [
        ("sse2", "generic"),
        (SKYLAKE_X, "x86-avx2"),
        (ALDER_LAKE, "x86-avxvnni"),
        (ICE_LAKE, "x86-avx512"),
        (f"{ICE_LAKE} avx_vnni", "x86-avx512"),
    ],
)
def test_native_is_the_best_that_the_processor_runs(processor, flags, best):
    processor(flags)
    assert names("native") == [best]


def test_a_target_that_nothing_here_runs_is_refused_before_it_is_built(processor, tmp_path, monkeypatch):
    processor(SKYLAKE_X)
    suite, compiled = doubling_suite(tmp_path / "suite"), wrap_compiler(tmp_path, monkeypatch)
    words = "x86-avx512 needs a processor with avx512_vnni, which this one lacks"
    (result,) = crosskern.verify(suite, "x86-avx512")
    assert (result.exit_status, result.emulated) == (3, False) and words in result.message
    with pytest.raises(crosskern.EnvironmentFailure, match=words):
        crosskern.compile(suite / "model.onnx", "x86-avx512")
    for name in ("debug", "profile"):
        with pytest.raises(crosskern.EnvironmentFailure, match=words):
            command(name, suite, "-t", "x86-avx512")
    assert compiled.read_text() == ""
    assert "x86-avx512" in set(names("all", to_run=False)) - set(names("all"))


def test_it_can_still_be_exported(processor, tmp_path):
    processor(HASWELL)
    command("verify", doubling_suite(tmp_path / "suite"), "-t", "x86-avxvnni", "--export", tmp_path / "out")
    assert list((tmp_path / "out/suite").glob("runner-x86-avxvnni-*"))
    (result,) = crosskern.verify(tmp_path / "out")
    assert result.exit_status == 3 and "needs a processor with avx_vnni" in result.message


@pytest.mark.parametrize("target", ["x86-avx2"], indirect=True)
def test_native_is_the_best_target_that_an_export_holds(processor, tmp_path, target):
    if not host.runs_natively(target):
        pytest.skip("the export runs here")
    command("verify", doubling_suite(tmp_path / "suite"), "-t", target.name, "--export", tmp_path / "out")
    processor(ICE_LAKE)
    assert [(r.target, r.outcome) for r in crosskern.verify(tmp_path / "out", "native")] == [("x86-avx2", "passed")]


def test_a_compiler_that_is_too_old_is_a_fault_of_the_machine(processor, gcc_10, tmp_path, caplog):
    processor(ALDER_LAKE)
    (result,) = crosskern.verify(doubling_suite(tmp_path / "suite"), "x86-avxvnni")
    assert result.exit_status == 3
    assert "needs at least GCC 11 or Clang 12" in result.message and "CROSSKERN_CXX_X86_AVXVNNI" in result.message
    assert names("native") == ["x86-avx2"] and "does not know -mavxvnni" in caplog.text
    assert "x86-avxvnni" not in names("all")
    assert "does not know -mavxvnni" in crosskern.verify(tmp_path / "suite", "x86-any")[0].message


@pytest.mark.parametrize(
    ("flags", "targets", "warns"), [(ICE_LAKE, None, 1), (HASWELL, None, 0), (ICE_LAKE, ["all"], 0)]
)
def test_settings_for_a_lower_level_do_not_lapse_unnoticed(processor, tmp_path, caplog, flags, targets, warns):
    processor(flags)
    host.warn_once.cache_clear()
    plan_jobs([doubling_suite(tmp_path / "suite", "[budget.targets.x86-avx2]\nmax_arena = 64")], targets, RunOptions())
    assert caplog.text.count("suite has settings for x86-avx2, which do not apply: native is x86-avx512") == warns


def test_a_missing_compiler_does_not_change_native(processor, monkeypatch):
    processor(ICE_LAKE)
    monkeypatch.setenv("CXX", "absent")
    assert names("native") == ["x86-avx512"]
