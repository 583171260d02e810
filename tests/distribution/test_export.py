"""Building in one place and running in another."""

import json
import os
import shutil

import pytest

from crosskern import InputError, verify
from crosskern.build import host
from crosskern.targets import TARGETS
from tests.support.models import RAMP, ROOT, crosskern, doubling_suite, node, run_module, save_case, save_onnx

MANIFEST = "crosskern-export.json"


def verdicts(results):
    return [(r.suite, r.target, r.variant, r.case, r.outcome, r.stage, r.outputs, r.toolchain) for r in results]


@pytest.fixture
def export(tmp_path):
    save_case(doubling_suite(tmp_path / "suites/a") / "case1", [-RAMP], [-2 * RAMP])
    doubling_suite(tmp_path / "suites/b", "tolerance.atol = 0")
    assert "ran none" in crosskern("verify", tmp_path / "suites", "-t", "generic", "--export", tmp_path / "export")
    return tmp_path / "export"


def test_an_export_gives_the_results_of_its_suites_with_no_compiler(tmp_path, monkeypatch):
    suites = tmp_path / "suites"
    shutil.copytree(ROOT / "examples/digits_qdq", suites / "steps")
    doubling_suite(suites / "wrong", error=1)
    doubling_suite(suites / "known", '[expected_failure]\nall = "known"\n[matrix]\nfuse_qdq = [true, false]', error=1)
    doubling_suite(suites / "skipped", '[skip]\ngeneric = "not here"')
    (doubling_suite(suites / "damaged") / "case0/output_0.npy").write_text("?")
    doubling_suite(suites / "unreadable", "=")
    (doubling_suite(suites / "unfetched") / "case1").mkdir()
    (suites / "unfetched/case1/input_0.npy").symlink_to("nothing")
    for name in ("unsupported", "refused"):
        save_onnx(doubling_suite(suites / name) / "model.onnx", [node("Absent", ["x"], ["y"])], {"x": (2, 3)}, ["y"])
    (suites / "refused/suite.toml").write_text("[expected_refusal]")
    direct = verify(suites, "generic")
    assert len({result.outcome for result in direct}) == 5
    crosskern("verify", suites, "-t", "generic", "--export", tmp_path / "made", status=2)
    shutil.rmtree(suites)
    shutil.unpack_archive(shutil.make_archive(tmp_path / "sent", "zip", tmp_path / "made"), tmp_path / "far")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CROSSKERN_CACHE", str(tmp_path / "cache"))
    assert verdicts(verify(tmp_path / "far")) == verdicts(verify(tmp_path / "far", "all", jobs=2)) == verdicts(direct)
    assert not (tmp_path / "cache").exists() and not list((tmp_path / "far").rglob("*.onnx"))


def test_on_a_board_and_through_pytest(lab, tmp_path):
    lab.enter("b", lab.board("dropbear"), ["armv7-neon"], launcher=" ".join(host.launcher(TARGETS["armv7-neon"])))
    crosskern("verify", doubling_suite(tmp_path / "suite"), "-tgeneric", "-tarmv7-neon", "--export", "export")
    assert [(r.target, r.board, r.passed) for r in verify("export", board="b")] == [("armv7-neon", "b", True)]
    assert "2 passed" in run_module("pytest", "--crosskern=export")


@pytest.mark.parametrize("lost", ["a/case1", "a", "a/runner-*", "b/suite.toml", MANIFEST])
def test_what_is_lost_on_the_way_is_noticed(export, lost):
    (path,) = export.glob(lost)
    (shutil.rmtree if path.is_dir() else os.remove)(path)
    assert verify(export).exit_status == 2


def test_damage_and_other_targets_are_errors(export):
    assert verify(export / "a") and "export it again with -t armv7-neon" in verify(export, "armv7-neon")[0].message
    (runner,) = export.glob("a/runner-*")
    runner.write_bytes(runner.read_bytes()[:-1])
    assert [(r.suite, r.exit_status) for r in verify(export)] == [("a", 2), ("b", 0)]
    (export / "b/suite.toml").write_text('skip.all = "it fails"')
    assert verify(export / "b")[0].outcome == "error"
    manifest = json.loads((export / MANIFEST).read_text())
    for text, words in ((json.dumps(manifest | {"format_version": 2}), "upgrade"), ("[", "damaged")):
        (export / MANIFEST).write_text(text)
        with pytest.raises(InputError, match=words):
            verify(export)


def test_a_tolerance_goes_with_the_export(tmp_path):
    suite = doubling_suite(tmp_path / "suite", error=1e-5)
    crosskern("verify", suite, "--atol", 0, "--rtol", 0, "--export", tmp_path / "export")
    assert verify(tmp_path / "export").exit_status == 1 and verify(tmp_path / "export", atol=1e-3)


def test_a_later_tolerance_replaces_steps(tmp_path):
    suite = shutil.copytree(ROOT / "examples/digits_qdq", tmp_path / "suite")
    crosskern("verify", suite, "-tgeneric", "--max-steps", 3, "--export", tmp_path / "export")
    assert verify(tmp_path / "export") and verify(tmp_path / "export", atol=0).exit_status == 1
    assert "one or the other" in verify(tmp_path / "export", atol=0, max_steps=3)[0].message


def test_only_an_export_is_replaced(export, tmp_path):
    arguments = "verify", tmp_path / "suites/b", "-t", "generic", "--export"
    assert "is no export" in crosskern(*arguments, tmp_path / "suites", status=2)
    (export / "notes.txt").write_text("mine")
    assert "notes.txt is not part" in crosskern(*arguments, export, status=2)
    (export / "notes.txt").rename(export / "._b")
    crosskern(*arguments, export)
    assert {path.name for path in export.iterdir()} == {"b", MANIFEST}
    assert {path.name for path in tmp_path.iterdir()} == {"suites", "export"}
