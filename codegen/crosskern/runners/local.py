"""Programs on this machine: natively if it can, or else under qemu."""

import os
import selectors
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from crosskern.build import host
from crosskern.errors import CrosskernError, EnvironmentFailure
from crosskern.runners.channel import GENERATED, Channel, Place, Program, ended
from crosskern.system.scratch import Scratch

_MAX_LOG = 1 << 20


class Local(Place):
    def open(self, program: Program, timeout: float) -> Channel:
        self.is_emulated = not host.runs_natively(program.target)
        launcher = host.launcher(program.target, program.is_dynamic)
        return Child([*launcher, *map(str, (program.executable.absolute(), *program.arguments))], timeout)


class Child(Channel):
    def __init__(
        self, command: Sequence[str], timeout: float, subject: str = GENERATED, keeps_folder: bool = False
    ) -> None:
        """`subject` is what is blamed for a crash."""
        super().__init__(timeout)
        self._subject = subject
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
                cwd=None if keeps_folder else self._folder.path,
            )
        except OSError as error:
            self._log.close()
            raise EnvironmentFailure(f"cannot start {command[0]}: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        os.set_blocking(self._stdin.fileno(), False)

    def _write(self, data: memoryview, seconds: float) -> int:
        try:
            return self._stdin.write(data) or 0 if _is_ready(self._stdin, selectors.EVENT_WRITE, seconds) else 0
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
        return ended(self._process.returncode, self.log(), self._subject)

    def log(self) -> str:
        """The end of what it has written to stderr."""
        start = max(os.fstat(self._log.fileno()).st_size - _MAX_LOG, 0)
        return os.pread(self._log.fileno(), _MAX_LOG, start).decode(errors="replace")


def _is_ready(pipe: IO[bytes], event: int, seconds: float) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(pipe, event)
        return bool(selector.select(seconds))
