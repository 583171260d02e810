"""Suites, libraries and commands on boards that work."""

import json
import platform
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from crosskern import verify
from crosskern.build import host
from crosskern.targets import TARGETS
from tests.support.adapters import doubling_code
from tests.support.lab import SERVERS, USER, eventually
from tests.support.libraries import blueoils
from tests.support.models import RAMP, ROOT, crosskern, doubling_suite, run, save_case
from tests.support.slow import slow

OTHER = TARGETS["aarch64-neon" if platform.machine() == "x86_64" else "x86-avx2"]


def launcher(name, is_dynamic=False):
    return " ".join(host.launcher(TARGETS[name], is_dynamic))


def refusal(suite, board="b", **options):
    (result,) = verify(suite, board=board, **options)
    assert (result.exit_status, result.outcome, result.stage) == (3, "error", "deploy")
    return result.message


@pytest.mark.parametrize("kind", SERVERS)
@pytest.mark.parametrize("name", ["x86-avx2", "armv7-neon", "aarch64-neon"])
def test_real_models(lab, corpus, kind, name):
    board = lab.board(kind)
    lab.enter("b", board, [name], launcher=launcher(name))
    results = verify([corpus / suite for suite in ("onnx_mnist", "tflite_kws_int8", "pb_lmnet_w1a2")], board="b")
    assert results, results
    assert {(r.target, r.board, r.emulated) for r in results} == {(name, "b", bool(launcher(name)))}
    assert board.logins() == 3 and not board.leftovers()


def test_ties_are_put_back_on_a_board(lab):
    lab.enter("b", lab.board(), ["generic"])
    results = verify(ROOT / "tests/stored/ties-1/suite", board="b")
    assert results and all(result.flips and result.board == "b" for result in results)


def test_hexagon(lab, tmp_path):
    lab.enter("b", lab.board(), ["hexagon-hvx"], launcher=launcher("hexagon-hvx"))
    assert verify(ROOT / "examples/digits_int8", board="b", require_offload=90)


@pytest.mark.parametrize("kind", SERVERS)
def test_only_what_is_missing_or_damaged_is_sent(lab, tmp_path, kind):
    board = lab.board(kind)
    lab.enter("b", cable := lab.cable(board), workdir="a b/'$(touch pwned)'\"\\;*é")
    suite = doubling_suite(tmp_path / "suite")

    def sent():
        cable.sent = 0
        assert verify(suite, board="b")
        return cable.sent

    first = sent()
    (runner,) = board.home.glob("a b/*/.crosskern/files/*")
    assert run("sha256sum", runner).lstrip("\\").startswith(runner.name)
    assert first > runner.stat().st_size > 10 * sent()
    runner.write_bytes(bytes(runner.stat().st_size))  # as after a power cut
    assert sent() > runner.stat().st_size
    assert {path.name for path in board.home.iterdir()} == {".ssh", "a b"}


def test_wrong_values_fail_and_are_not_retried(lab, tmp_path):
    lab.enter("b", board := lab.board())
    (result,) = verify(doubling_suite(tmp_path / "suite", error=1), board="b")
    assert (result.outcome, result.stage, board.logins()) == ("failed", "compare", 1)


def test_the_folder_is_bounded_and_nothing_else_is_deleted(lab, tmp_path):
    lab.enter("b", board := lab.board("dropbear"), max_size_mb=4)
    lab.enter("tiny", board, max_size_mb=0.1)
    (files := board.root / "files").mkdir(parents=True)
    for name, day in (("a" * 64, 2), ("b" * 64, 1), ("notes.txt", 1)):
        (files / name).write_bytes(bytes(2 << 20))
        run("touch", "-d", f"2020-01-0{day}", files / name)
    assert verify(suite := doubling_suite(tmp_path / "suite"), board="b")
    assert [(files / name).exists() for name in ("a" * 64, "b" * 64, "notes.txt")] == [True, False, True]
    assert "raise max_size_mb" in refusal(suite, "tiny")


@pytest.mark.parametrize("kind", SERVERS)
def test_mismatches_are_named(lab, tmp_path, kind):
    board, suite = lab.board(kind), doubling_suite(tmp_path / "suite")
    x86, arm, arm64 = (shutil.which(f"qemu-{name}") for name in ("x86_64", "arm", "aarch64"))
    boards = [
        (f"architecture is {platform.machine()}", OTHER.name, {}),
        (f"architecture is {platform.machine()}", OTHER.name, {"launcher": "env"}),
        ("lacks avx2", "x86-avx2", {"launcher": f"{x86} -cpu Nehalem"}),
        ("lacks asimddp", "aarch64-dotprod", {"launcher": f"{arm64} -cpu cortex-a53"}),
        ("lacks i8mm", "aarch64-i8mm", {"launcher": f"{arm64} -cpu cortex-a76"}),
        ("lacks neon", "armv7-neon", {"launcher": f"{arm} -cpu cortex-r5f"}),
        ("launcher, absent, was not found", "generic", {"launcher": "absent -x"}),
        ("did not start through its launcher", "generic", {"launcher": "true"}),
        ("was stuck for 10 s", "generic", {"launcher": "sh -c 'sleep 99'", "patience": 2}),
        ("launcher writes to stdout", "generic", {"launcher": """sh -c 'echo hi; exec "$0" "$@"'"""}),
        ("noexec mount", "generic", {"workdir": board.folder / "noexec"}),
        ("set another workdir", "generic", {"workdir": "/proc/nowhere"}),
    ]
    for number, (words, target, keys) in enumerate(boards):
        lab.enter(f"b{number}", board, [target], **keys)
        assert words in refusal(suite, f"b{number}")
    eventually(lambda: not board.leftovers())


@pytest.mark.parametrize("name", ["generic", "armv7-neon", "aarch64-neon"])
def test_libraries(lab, tmp_path, name):
    lab.enter("b", board := lab.board("dropbear"), [name], launcher=launcher(name, is_dynamic=True))
    suite = doubling_suite(tmp_path / "suite")
    for old, new, status, words in (("", "", 0, ""), ("2 * x", "3 * x", 1, ""), ("i < 6", "i < 7", 1, "Segmentation")):
        (result,) = verify(suite, name, library=blueoils(tmp_path, old, new, target=TARGETS[name]), board="b")
        assert (result.exit_status, result.board) == (status, "b") and words in result.message
    assert "running" in result.log and not board.leftovers()


def test_an_adapter(lab, tmp_path):
    lab.enter("b", board := lab.board())
    (result,) = verify(doubling_suite(tmp_path / "suite"), "generic", board="b", **doubling_code(tmp_path))
    assert result.passed and result.board == "b" and not board.leftovers()


def test_an_old_glibc_is_named_and_still_runs_generated_code(lab, tmp_path):
    """The board's is the toolchain's own, with its versions from 2.30 on renamed."""
    qemu, *cpu, _, root = host.launcher(OTHER, is_dynamic=True)
    old = shutil.copytree(Path(root) / "lib", tmp_path / "old/lib", ignore=shutil.ignore_patterns("*.a", "*san*"))
    libc = (old / "libc.so.6").read_bytes().replace(b"GLIBC_2.3", b"GLIBC_2.x").replace(b"GLIBC_2.4", b"GLIBC_2.y")
    start = libc.index(b"release version ") + len(b"release version ")
    (old / "libc.so.6").write_bytes(libc[:start] + b"2.28" + libc[start + 4 :])
    lab.enter("b", board := lab.board(), [OTHER.name], launcher=" ".join([qemu, *cpu, "-L", str(old.parent)]))
    lab.enter("bare", board, [OTHER.name], launcher=" ".join([qemu, *cpu]))
    suite, library = doubling_suite(tmp_path / "suite"), blueoils(tmp_path, target=OTHER)
    message = refusal(suite, library=library)
    assert "it has glibc 2.28" in message and "needs glibc 2.3" in message
    assert "no glibc" in refusal(suite, "bare", library=library)
    assert verify(suite, board="b")


def test_run_bench_and_boards(lab, tmp_path):
    lab.enter("b", board := lab.board(), launcher="A=1 taskset -c 0", tags=["fast"])
    lab.enter("emulated", board, [OTHER.name], launcher=launcher(OTHER.name))
    lab.enter("gone", gone := lab.board())
    gone.stop()
    suite = doubling_suite(tmp_path / "suite")
    address = f"ssh://{USER}@127.0.0.1:{board.port}"
    crosskern("run", suite / "model.onnx", suite / "case0/input_0.npy", "-o", tmp_path / "out", "--board", address)
    assert np.array_equal(np.load(tmp_path / "out/output_0.npy"), 2 * RAMP)
    assert "generic on b " in crosskern("bench", suite, "--board", "fast", "--seconds", 0)
    assert "emulated times" in crosskern("bench", suite, "--board", "emulated", status=2)
    states = {line.split()[0]: line.split()[-1] for line in crosskern("boards").splitlines() if line.strip()}
    assert (states["b"], states["gone"]) == ("free", "unreachable")
    assert "cannot reach" in crosskern("boards", "gone", status=3)


def test_an_address_gets_the_boards_best_target(lab, tmp_path):
    board, suite = lab.board(), doubling_suite(tmp_path / "suite")
    arguments = ("verify", suite, "--board", f"ssh://{USER}@127.0.0.1:{board.port}", "--json", "r.json")
    crosskern(*arguments)
    assert json.loads(Path("r.json").read_text())["results"][0]["target"] == host.resolve_targets(["native"])[0].name
    board.stop()
    crosskern(*arguments, "--junit", "r.xml", status=3)
    assert "<error" in Path("r.xml").read_text() and "<failure" not in Path("r.xml").read_text()


@slow
def test_pytest_shares_a_board_between_its_workers(lab, tmp_path):
    lab.enter("b", board := lab.board())
    suite = doubling_suite(tmp_path / "suite")
    for number in range(1, 6):
        save_case(suite / f"case{number}", [RAMP + number], [2 * RAMP + 2 * number + (number == 5)])
    output = run(sys.executable, "-m", "pytest", "-n", 2, "--crosskern", suite, "--crosskern-board", "b", status=1)
    assert "1 failed, 5 passed" in output and board.logins() and not board.leftovers()
