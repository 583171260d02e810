"""A board on a serial line. Whatever the line does, the verdict is status 3 with its cause, and never a wrong value."""

import os
import shlex
import signal
from contextlib import closing
from functools import cache

import pytest

from crosskern import verify
from crosskern.build.target_file import read_target_file
from crosskern.errors import EnvironmentFailure
from crosskern.importers import load_graph
from crosskern.network import build
from tests.support.firmware import QEMU, SerialBoard, plant_in_steps, target_file
from tests.support.models import RAMP, doubling_model, doubling_suite

pytestmark = pytest.mark.parametrize("target", ["cortex-m4"], indirect=True)


class Bench(SerialBoard):
    """A board, and one build for it."""

    def __init__(self, folder):
        super().__init__(folder)
        self.file = target_file(folder / "port", flash=self.flash, serial=self.port)
        graph = load_graph(doubling_model(folder / "model.onnx"), {})
        self._built = cache(lambda: build(graph, read_target_file(self.file)["mps2"]))

    def run(self, timeout=60):
        with self._built().start(timeout) as runner:
            return runner.run(RAMP)[0]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with closing(Bench(tmp_path_factory.mktemp("serial"))) as made:
        yield made


@pytest.fixture
def board(bench, target):
    bench.to_board = bench.to_host = bytes
    return bench


def after(marker, count, change):
    """Changes the bytes from the `count`th after a marker on. `change` gets each with its number from there."""
    seen = bytearray()

    def changed(byte):
        number = len(seen) - seen.index(marker) - len(marker) - count if marker in seen else -1
        seen.extend(byte)
        return change(number, byte) if number >= 0 else byte

    return changed


def once(replacement):
    return lambda number, byte: byte if number else replacement(byte)


flipped = once(lambda byte: bytes([byte[0] ^ 0x10]))


def test_a_bootloaders_chatter_is_passed_over(board):
    board.to_host = after(b"", 0, once(lambda byte: b"U-Boot \xff\x02<ready>\r\n" * 20 + byte))
    assert board.run().tolist() == (2 * RAMP).tolist()


# A session's replies are: 84 bytes of description, five of 20 bytes, and then the output, after a head of 16.
_RUN, _OUTPUT = 84 + 4 * 20, 84 + 5 * 20 + 16


@pytest.mark.parametrize(
    ("count", "change", "cause"),
    [
        (_OUTPUT + 2, flipped, "fail their check"),
        (_OUTPUT + 2, once(lambda byte: 2 * byte), "fail their check"),
        (_OUTPUT + 2, once(lambda _: b""), "went silent;"),
        (_RUN, once(lambda byte: b"temperature 41 C\r\n" + byte), "beginning b'temperature 41"),
        (_RUN, lambda *_: b"", "went silent for 3 s while the model ran"),
    ],
    ids=["a wrong bit", "a byte too many", "a lost byte", "babble", "silence"],
)
def test_a_bad_reply_is_never_a_value(count, change, cause, board):
    board.to_host = after(b"<ready>\n", count, change)
    with pytest.raises(EnvironmentFailure, match=cause):
        board.run(3 if "silent" in cause else 60)


def test_a_damaged_input_is_noticed(board):
    board.to_board = after(RAMP.tobytes()[:8], 2, flipped)
    with pytest.raises(EnvironmentFailure, match="fail their check"):
        board.run()


def test_a_reset_is_named(board):
    board.to_board = after(RAMP.tobytes()[:8], 0, once(lambda _: board.reset() or b""))
    with pytest.raises(EnvironmentFailure, match="reset in the middle of its work"):
        board.run()


@pytest.mark.parametrize(("byte", "cause"), [(b"", "is silent"), (b"\xf8", r"sends only b'\\xf8")])
def test_a_board_that_never_greets(byte, cause, board):
    board.to_host = lambda _: byte
    with pytest.raises(EnvironmentFailure, match=f"did not start: the board on {board.port} {cause}.*baud"):
        board.run(3)


def test_flashing_that_fails_in_silence_is_not_taken_for_the_new_code(board, tmp_path):
    board.run()
    board.to_board = after(b"", 0, once(lambda byte: board.reset() or byte))
    file = target_file(tmp_path / "port", flash=["true", "{program}"], serial=board.port, flags="-Os")
    (result,) = verify(doubling_suite(tmp_path / "suite"), target_file=file)
    assert result.exit_status == 3 and "runs another build" in result.message


def test_a_failed_flash_command_has_its_output_in_the_log(board, tmp_path):
    file = target_file(tmp_path / "port", flash="sh -c 'echo no probe; exit 4' {program}", serial=board.port)
    (result,) = verify(doubling_suite(tmp_path / "suite"), target_file=file)
    assert (result.exit_status, result.log.strip()) == (3, "no probe") and "flashing failed" in result.message


def test_a_fault_on_the_board_blames_the_code(board, tmp_path, monkeypatch):
    plant_in_steps(monkeypatch, "__builtin_trap();")
    (result,) = verify(doubling_suite(tmp_path / "suite"), target_file=board.file)
    assert (result.exit_status, result.message) == (1, "the generated code crashed (a hard fault)")


def test_qemus_own_pty_serves_two_jobs_in_turn(target, tmp_path):
    """The port appears only with the flashing, and under a new name each time."""
    qemu, folder = shlex.join([*QEMU, "-serial", "pty", "-daemonize", "-pidfile", "pid"]), tmp_path / "port"
    file = target_file(folder, flash=["sh", "flash.sh", "{program}"], serial=str(folder / "tty"))
    (folder / "flash.sh").write_text(
        "[ ! -e pid ] || kill $(cat pid); while [ -e pid ]; do sleep 0.01; done\n"
        f"""ln -sf $({qemu} -kernel "$1" | grep -o '/dev/pts/[0-9]*') tty"""
    )
    suites = [doubling_suite(tmp_path / "right"), doubling_suite(tmp_path / "wrong", error=1)]
    try:
        results = verify(suites, target_file=file, jobs=2)
    finally:
        os.kill(int((folder / "pid").read_text()), signal.SIGTERM)
    assert [(r.target, r.exit_status, r.board, r.emulated) for r in results] == [
        ("mps2", status, str(folder / "tty"), False) for status in (0, 1)
    ]
