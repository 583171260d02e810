"""A child process's stdin and stdout, with a deadline on every transfer."""

import os
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from crosskern.errors import CrosskernError, EnvironmentFailure, GeneratedCodeError, InputError
from crosskern.targets import DEFAULT_TIMEOUT

_OUT_OF_MEMORY = 3  # the runner's exit status


def check_timeout(seconds: float) -> float:
    if not seconds > 0:
        raise InputError(f"a timeout of {seconds} s leaves no time; give a positive number")
    return seconds


class Channel:
    def __init__(self, command: Sequence[str], timeout: float) -> None:
        self._timeout = check_timeout(timeout)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            # qemu writes a core file into the working folder when its guest crashes.
            self._folder = tempfile.TemporaryDirectory(prefix="crosskern-")
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                bufsize=0,
                cwd=self._folder.name,
            )
        except OSError as error:
            self._log.close()
            raise EnvironmentFailure(f"cannot start {command[0]}: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        os.set_blocking(self._stdin.fileno(), False)
        self._limit = self._deadline = 0.0

    def send(self, data: bytes, is_limited: bool) -> None:
        """Starts the clock, which runs until the answer has been received.

        The user's timeout is for the model. A transfer gets at least the default, however short that timeout is.
        """
        if self._stdin.closed:
            raise InputError("this network is closed; compile it again")
        self._limit = self._timeout if is_limited else max(self._timeout, DEFAULT_TIMEOUT)
        self._deadline = time.monotonic() + self._limit
        rest = memoryview(data)
        while rest:
            self._wait(self._stdin, selectors.EVENT_WRITE)
            try:
                rest = rest[self._stdin.write(rest) or 0 :]
            except BrokenPipeError:
                raise self._ended() from None

    def receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            self._wait(self._stdout, selectors.EVENT_READ)
            if not (chunk := self._stdout.read(min(size - len(data), 1 << 20))):
                raise self._ended()
            data += chunk
        return data

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for file in (self._stdin, self._stdout, self._log):
            file.close()
        self._folder.cleanup()

    def _wait(self, pipe: IO[bytes], event: int) -> None:
        with selectors.PollSelector() as selector:
            selector.register(pipe, event)
            # poll() takes its timeout in an int of milliseconds.
            while not selector.select(min(self._deadline - time.monotonic(), 3600)):
                if time.monotonic() >= self._deadline:
                    self._process.kill()
                    raise GeneratedCodeError(f"no answer in {self._limit:g} s; if it is only slow, raise --timeout")

    def _ended(self) -> CrosskernError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        self._log.seek(0)
        log, status = self._log.read().decode(errors="replace"), self._process.returncode
        if status in (_OUT_OF_MEMORY, -signal.SIGKILL):
            return EnvironmentFailure("the runner was killed, or ran out of memory", log)
        cause = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
        return GeneratedCodeError(f"the generated code crashed ({cause})", log)
