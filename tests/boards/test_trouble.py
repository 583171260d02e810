"""Boards that are cut off, full, hung or wanted by others."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from crosskern import verify
from tests.support.lab import SERVERS, eventually
from tests.support.libraries import blueoils
from tests.support.models import RAMP, crosskern, doubling_suite, save_case

pytestmark = pytest.mark.parametrize("kind", SERVERS)


@pytest.fixture
def suite(tmp_path):
    save_case(tmp_path / "suite/case1", [-RAMP], [-2 * RAMP])
    return doubling_suite(tmp_path / "suite")


def library_that(folder, statement):
    """Runs this first in each case, with `unistd.h`."""
    return blueoils(folder, 'puts("running");', statement, "-include", "unistd.h")


@pytest.fixture
def stuck(tmp_path):
    """While the file `stuck` exists, this library spins and has a child that does not listen to SIGTERM."""
    flag, sign = tmp_path / "stuck", tmp_path / "running"
    flag.touch()
    spin = f'system("trap : TERM HUP; touch {sign}; while :; do sleep 1; done &"); for (volatile int on = 1; on;);'
    return library_that(tmp_path, f'if (!access("{flag}", 0)) {{ {spin} }}')


def wait_until_stuck(library):
    """Later runs go through."""
    eventually(library.with_name("running").exists)
    library.with_name("stuck").unlink()


@contextmanager
def client(*arguments):
    command = [sys.executable, "-m", "crosskern", "verify", *map(str, arguments)]
    environment = os.environ | {"BUILD_TAG": "jenkins-nightly-7"}
    with subprocess.Popen(command, env=environment, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_cut_in_mid_upload_is_retried(lab, suite, kind):
    lab.enter("b", cable := lab.cable(board := lab.board(kind)))
    cable.cut_after = [200_000]
    assert verify(suite, board="b") and board.logins() == 2
    assert len(list(board.root.glob("files/*"))) == 1 and not board.leftovers()


def test_uploads_that_are_always_cut_leave_nothing(lab, suite, kind):
    lab.enter("b", cable := lab.cable(board := lab.board(kind)))
    cable.cut_after = [200_000] * 100
    assert [(r.exit_status, "connection was lost" in r.message) for r in verify(suite, board="b")] == [(3, True)] * 2
    eventually(lambda: not board.leftovers())
    assert not list(board.root.glob("files/*"))


def test_a_cut_in_mid_run_moves_to_another_board_of_the_tag(lab, suite, stuck, kind):
    boards = {name: lab.board(kind) for name in ("a", "b")}
    cables = {name: lab.cable(board) for name, board in boards.items()}
    for name, cable in cables.items():
        lab.enter(name, cable, tags=["any"])
    with ThreadPoolExecutor() as pool:
        results = pool.submit(verify, suite, "generic", library=stuck, board="any")
        wait_until_stuck(stuck)
        (first,) = (name for name, board in boards.items() if any("/files/" in p for p in board.processes()))
        cables[first].cut()
    assert results.result() and {result.board for result in results.result()} == boards.keys() - {first}
    eventually(lambda: not boards[first].leftovers())


def test_silence_is_the_boards_fault_and_ends_the_hold(lab, suite, stuck, kind):
    """Even though the run's own timeout passes first."""
    lab.enter("b", cable := lab.cable(board := lab.board(kind)), patience=4)
    with ThreadPoolExecutor() as pool:
        results = pool.submit(verify, suite, "generic", library=stuck, board="b", timeout=2)
        wait_until_stuck(stuck)
        cable.is_silent = True
        eventually(lambda: not board.leftovers())
        cable.stop()
    assert [(result.exit_status, result.outcome) for result in results.result()] == [(3, "error")] * 2


def test_an_answer_that_the_network_holds_up_is_no_hang(lab, tmp_path, kind):
    lab.enter("b", cable := lab.cable(board := lab.board(kind)))
    library = library_that(tmp_path, f'sleep(1); system("touch {tmp_path}/running"); sleep(1);')
    with ThreadPoolExecutor() as pool:
        results = pool.submit(
            verify, doubling_suite(tmp_path / "suite"), "generic", library=library, board="b", timeout=4
        )
        eventually((tmp_path / "running").exists)
        cable.is_moving.clear()
        time.sleep(5)
        cable.is_moving.set()
    assert results.result() and not board.leftovers()


def test_a_board_that_restarts_is_waited_for(lab, suite, stuck, kind):
    lab.enter("b", cable := lab.cable(board := lab.board(kind)))
    with ThreadPoolExecutor() as pool:
        results = pool.submit(verify, suite, "generic", library=stuck, board="b")
        wait_until_stuck(stuck)
        board.stop()
        cable.cut()
        eventually(lambda: not board.leftovers())
        board.start()
    assert results.result()


def test_a_hung_run_fails_and_leaves_no_process(lab, suite, stuck, kind):
    lab.enter("b", board := lab.board(kind))
    results = verify(suite, "generic", library=stuck, board="b", timeout=1)
    assert [(r.exit_status, r.stage, "no answer in 1 s" in r.message) for r in results] == [(1, "run", True)] * 2
    assert stuck.with_name("running").exists() and not board.leftovers()


def test_a_run_may_outlast_the_patience_and_print_a_lot(lab, tmp_path, kind):
    lab.enter("b", lab.board(kind), patience=3)
    library = library_that(tmp_path, 'sleep(4); for (int i = 0; i < 5000; ++i) printf("%1000d", i);')
    assert verify(doubling_suite(tmp_path / "suite"), "generic", library=library, board="b")


def test_a_full_disk(lab, suite, kind):
    board = lab.board(kind)
    lab.enter("b", board, workdir=board.folder / "small")
    (filler := board.mounted("small") / "filler").write_bytes(bytes(2 << 20))
    assert {(r.exit_status, "has 0.0 MB of free space" in r.message) for r in verify(suite, board="b")} == {(3, True)}
    root = filler.with_name(".crosskern")
    assert not board.leftovers(root)
    filler.rename(ours := root / "files" / ("0" * 64))
    assert verify(suite, board="b") and not ours.exists()


def test_a_disk_that_fills_in_mid_upload(lab, suite, kind):
    board = lab.board(kind)
    lab.enter("b", cable := lab.cable(board), workdir=board.folder / "small")
    root = board.mounted("small") / ".crosskern"
    cable.after = (100_000, lambda: subprocess.run(["cp", "/dev/zero", root.with_name("filler")], check=False))
    assert {(r.exit_status, "No space left" in r.message) for r in verify(suite, board="b")} == {(3, True)}
    assert not board.leftovers(root) and not list(root.glob("files/*"))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_hold_names_its_owner_and_ends_with_it(lab, suite, stuck, kind, ending):
    lab.enter("b", board := lab.board(kind))
    with client(suite, "-t", "generic", "--library", stuck, "--board", "b") as holder:
        wait_until_stuck(stuck)
        owner = f"(process {holder.pid}) for jenkins-nightly-7"
        assert owner in crosskern("boards")
        assert {(r.exit_status, owner in r.message) for r in verify(suite, board="b", board_wait=0.5)} == {(3, True)}
        holder.send_signal(ending)
        assert holder.wait(60) != 0
    assert verify(suite, board="b", board_wait=30) and not board.leftovers()


def test_a_holder_that_is_killed_on_the_board_is_cleared_away(lab, suite, stuck, kind):
    lab.enter("b", board := lab.board(kind))
    with client(suite, "-t", "generic", "--library", stuck, "--board", "b") as holder:
        wait_until_stuck(stuck)
        holder.send_signal(signal.SIGSTOP)
        (claim,) = board.root.glob("holds/*")
        os.kill(int(claim.name.split(".")[1]), signal.SIGKILL)
        assert verify(suite, board="b", board_wait=30)
        assert not claim.exists() and not any("/files/" in process for process in board.processes())


def test_eight_clients_take_turns_on_two_boards(lab, suite, tmp_path, kind):
    """The library itself notices if two run at once on its board, and then answers wrongly."""
    boards = [lab.board(kind), lab.board(kind)]
    for number, board in enumerate(boards):
        lab.enter(f"b{number}", board, tags=["any"])
    library = library_that(tmp_path, 'if (symlink("x", "../../busy")) return; usleep(200000); unlink("../../busy");')
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda _: verify(suite, "generic", library=library, board="any"), range(8)))
    assert all(runs), runs
    assert {result.board for results in runs for result in results} == {"b0", "b1"}
    assert not boards[0].leftovers() and not boards[1].leftovers()


def test_a_tag_passes_over_a_board_that_is_gone_or_broken(lab, suite, kind):
    lab.enter("gone", gone := lab.board(kind), tags=["any", "bad"])
    lab.enter("good", board := lab.board(kind), tags=["any"])
    lab.enter("broken", board, tags=["any", "bad"], workdir=board.folder / "noexec")
    gone.stop()
    assert {(result.outcome, result.board) for result in verify(suite, board="any")} == {("passed", "good")}
    message = verify(suite, board="bad")[0].message
    assert "gone: cannot reach" in message and "broken: " in message
