"""Runs programs from this machine: natively, under an emulator, or on a board at one of its serial ports."""

import os
import selectors
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from crosskern.build import host
from crosskern.errors import CrosskernError, EnvironmentFailure
from crosskern.runners.channel import Channel, Place, Program, ended
from crosskern.runners.link import Link, stamp
from crosskern.system.scratch import Scratch
from crosskern.system.workers import read_log
from crosskern.targets import Target


class Local(Place):
    def check(self, target: Target) -> None:
        host.check_runnable(target)

    def open(self, program: Program, timeout: float) -> Channel:
        target = program.target
        self.board = target.custom.serial if target.custom else ""
        self.is_emulated = host.is_emulated(target)
        if not target.is_microcontroller:
            return _start(program, program.executable.absolute(), timeout)
        with Scratch() as folder:  # by the end of the handshake, the image has been loaded
            digest = stamp(program.executable, image := folder / "runner.elf")
            subject = f"the board on {self.board}" if self.board else "the emulated board"
            return Link(_start(program, image, timeout), digest, timeout, subject)


def _start(program: Program, executable: Path, timeout: float) -> Channel:
    custom, launcher = program.target.custom, host.launcher(program.target, program.is_dynamic)
    if not (custom and custom.runs_its_own_way):
        channel = LocalChannel([*launcher, *map(str, (executable, *program.arguments))], timeout)
        if custom and custom.compiles_its_own_way:
            channel.advice = f"check that {custom.file} builds for the core of {custom.base}, or add an emulator"
            channel.may_be_foreign = True
        return channel
    command = [word.replace("{program}", str(executable)) for word in custom.flash or launcher]
    if custom.serial:
        from crosskern.runners.serial_board import SerialChannel

        return SerialChannel(custom, command, timeout)
    channel = LocalChannel([*command, *map(str, program.arguments)], timeout, custom.file.parent)
    channel.advice = f"check emulator in {custom.file}"
    return channel


class LocalChannel(Channel):
    def __init__(self, command: Sequence[str], timeout: float, users_folder: Path | None = None) -> None:
        """The user's own command runs in the user's folder. It may be a script, so its children end with it."""
        super().__init__(timeout)
        self._has_group = users_folder is not None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            # qemu writes a core file into the working folder when its guest crashes.
            self._folder = Scratch()
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                bufsize=0,
                cwd=users_folder or self._folder.path,
                start_new_session=self._has_group,
            )
        except OSError as error:
            self._log.close()
            raise EnvironmentFailure(f"cannot start {command[0]}: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        os.set_blocking(self._stdin.fileno(), False)

    def _write(self, data: memoryview, seconds: float) -> int:
        if not _is_ready(self._stdin, selectors.EVENT_WRITE, seconds):
            return 0
        try:
            return self._stdin.write(data) or 0
        except BrokenPipeError:
            raise self._ended() from None

    def _read(self, size: int, seconds: float) -> bytes:
        has_ended = self._process.poll() is not None  # while a process that it started may keep the pipe open
        if not _is_ready(self._stdout, selectors.EVENT_READ, min(seconds, 1)):
            if has_ended:
                raise self._ended()
            return b""
        if not (data := self._stdout.read(size)):
            raise self._ended()
        return data

    def _close(self) -> None:
        if self._has_group:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        for file in (self._stdin, self._stdout, self._log):
            file.close()
        self._folder.close()

    def _hung(self) -> CrosskernError:
        self._process.kill()  # or its late answer would be taken for the next one's
        return super()._hung()

    def _ended(self) -> CrosskernError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        return self.blamed(ended(self._process.returncode, read_log(self._log)))


def _is_ready(pipe: IO[bytes], event: int, seconds: float) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(pipe, event)
        return bool(selector.select(seconds))
