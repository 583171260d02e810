"""Flashes a board with the user's command, and talks to it over a serial port."""

import hashlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import serial

from crosskern.build.cache import cache_folder
from crosskern.errors import BoardFailure, CrosskernError
from crosskern.runners.channel import Channel
from crosskern.system.workers import describe_exit, read_log
from crosskern.targets import Custom

_FLASH_TIMEOUT = 600  # seconds
_PATIENCE = 10.0  # seconds for the port to appear after flashing, and of silence while the model is not running
_POLL = 0.05  # seconds
_PIECE = 256  # bytes


class SerialChannel(Channel):
    """It holds the board from before the flashing until it is closed. Every failure is the environment's."""

    least_wait = 2.0

    def __init__(self, board: Custom, command: Sequence[str], timeout: float) -> None:
        super().__init__(timeout)
        self.advice = f"check flash, serial and baud in {board.file}, and that flashing resets the board"
        self._board, self._patience = board, min(max(timeout, self.least_wait), _PATIENCE)
        self._heard = time.monotonic()
        with ExitStack() as held:
            held.enter_context(_lock(board))
            _flash(command, board)
            self._port = held.enter_context(self._opened())
            self._held = held.pop_all()

    def _opened(self) -> serial.Serial:
        """A board with USB of its own gets its port back only some time after it has been reset."""
        name, end = self._board.serial, time.monotonic() + self._patience
        while True:
            try:
                return serial.Serial(
                    name, self._board.baud, timeout=_POLL, write_timeout=self._patience, exclusive=True
                )
            except (OSError, ValueError) as error:
                if time.monotonic() > end:
                    raise BoardFailure(f"cannot open {name}: {error}; {self.advice}") from None
                time.sleep(_POLL)

    def start_clock(self, is_model: bool) -> None:
        super().start_clock(is_model)
        self._heard = time.monotonic()

    def _write(self, data: memoryview, seconds: float) -> int:
        with self._watching():
            return self._port.write(bytes(data[:_PIECE])) or 0

    def receive_some(self, most: int) -> bytes:
        if data := super().receive_some(most):
            self._heard = time.monotonic()
        elif not self.is_model and time.monotonic() > self._heard + self._patience:
            raise self._hung()
        return data

    def _read(self, size: int, seconds: float) -> bytes:
        end = time.monotonic() + min(seconds, 1)
        with self._watching():
            while not (data := self._port.read(min(size, max(self._port.in_waiting, 1)))) and time.monotonic() < end:
                pass
        return data

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except serial.SerialTimeoutException:
            raise self.fault(f"the board on {self._board.serial} went silent, and takes no more bytes") from None
        except OSError as error:
            raise self.fault(f"the board on {self._board.serial} is gone ({error})") from None

    def _hung(self) -> CrosskernError:
        if self.is_model:
            return BoardFailure(
                f"the board on {self._board.serial} went silent for {self._timeout:g} s while the model ran; "
                "check its power and its cable or, if it is only slow, raise --timeout"
            )
        return self.fault(f"the board on {self._board.serial} went silent")

    def fault(self, event: str) -> CrosskernError:
        return BoardFailure(f"{event}; check its power, its watchdog, the cable, and that nothing else prints there")

    def _close(self) -> None:
        self._held.close()


@contextmanager
def _lock(board: Custom) -> Iterator[None]:
    """The port itself cannot be locked, since it may not exist until the board has been flashed."""
    name = hashlib.sha256(os.fsencode(os.path.realpath(board.serial))).hexdigest()[:16]
    lock = filelock.FileLock(cache_folder() / "serial" / f"{name}.lock", thread_local=False)
    try:
        lock.acquire(board.wait)
    except filelock.Timeout:
        raise BoardFailure(f"the board on {board.serial} was in use for {board.wait:g} s; raise --board-wait") from None
    try:
        yield
    finally:
        lock.release()


def _flash(command: Sequence[str], board: Custom) -> None:
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=board.file.parent, start_new_session=True
            )
        except OSError as error:
            raise BoardFailure(f"cannot start {command[0]}: {error.strerror}; correct flash in {board.file}") from None
        try:
            status = process.wait(_FLASH_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise BoardFailure(f"{Path(command[0]).name} did not finish in {_FLASH_TIMEOUT} s", read_log(log)) from None
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if status:
            raise BoardFailure(f"flashing failed ({describe_exit(status)}); check the board's probe", read_log(log))
