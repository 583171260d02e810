"""One SSH connection to a board, and the calls of board.sh that run over it."""

import re
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from typing import TypeVar

from paramiko import Channel, ChannelException

from crosskern.boards.ssh.keys import SshKeys
from crosskern.boards.ssh.login import BROKEN, log_in
from crosskern.errors import BoardFailure, ConnectionLost

T = TypeVar("T")
_STUCK_FACTOR = 5  # times the board's `patience`
_START = "crosskern starts here"  # what comes before is the noise of a login script
_POLL = 0.1  # seconds between looks at stderr, which stalls the program when it fills
_SESSION_TRIES = 20
_MAX_LOG = 1 << 20


class OnBoard(str):
    """A path in which `~` is the board's home folder."""


def _quote(word: str) -> str:
    if isinstance(word, OnBoard) and (word == "~" or word.startswith("~/")):
        return f'"$HOME"{shlex.quote(word[1:])}'
    return shlex.quote(word)


@cache
def _functions() -> str:
    return re.sub(r"(?m)^ *(#.*\n)?", "", files(__package__).joinpath("board.sh").read_text())


@dataclass(frozen=True)
class Done:
    status: int
    output: bytes
    log: str

    @property
    def facts(self) -> dict[str, str]:
        """The output as a dictionary from each line's first word to the rest of that line."""
        lines = (line.partition(" ") for line in self.output.decode(errors="replace").splitlines())
        return {key: value.strip() for key, _, value in lines}


class Connection:
    def __init__(self, keys: SshKeys) -> None:
        self.keys = keys
        with ExitStack() as stack:
            self.transport = log_in(keys, stack)
            self._stack = stack.pop_all()

    def run(self, *words: str, data: Iterable[bytes] = ()) -> Done:
        call = Call(self, *words)
        for block in data:
            call.write_all(block)
        return call.finish()

    def open_session(self) -> Channel:
        """Opens a session. It retries, because sshd may still count one that has just been closed."""
        for _ in range(_SESSION_TRIES):
            with suppress(ChannelException):
                return self.transport.open_session(timeout=self.keys.patience)
            time.sleep(_POLL)
        raise BoardFailure("its sshd refuses a second session on one connection; set its MaxSessions to 2 or more")

    def lost(self) -> ConnectionLost:
        self.transport.close()
        return ConnectionLost("the connection was lost")

    def close(self) -> None:
        self._stack.close()


class Call:
    """A running function of board.sh.

    The script goes to `sh` on stdin, so neither the login shell nor a limit on a command's length matters.
    """

    def __init__(self, connection: Connection, *words: str) -> None:
        self._connection, self._log = connection, b""
        workdir = connection.keys.workdir
        workdir = OnBoard(workdir if workdir.startswith(("/", "~/")) or workdir == "~" else f"~/{workdir}")
        script = f"workdir={_quote(workdir)}\n{_functions()}\n{' '.join(map(_quote, words))}"
        with self._detecting_loss():
            self._channel = connection.open_session()
            self._channel.exec_command("exec sh")
        self.write_all(f"{{ echo; echo {_START}\n{script}\n}}; exit\n".encode(errors="surrogateescape"))
        noise: list[str] = []
        while (line := self.read_line()) != _START:
            if line is None:
                raise BoardFailure("the account cannot run `sh`; give it a shell", "".join(noise) + self.finish().log)
            noise.append(f"{line}\n")

    def write(self, data: memoryview, seconds: float = _POLL) -> int | None:
        """Returns how many bytes were written, or None if the program has ended."""
        self._prepare(seconds)
        try:
            return self._channel.send(bytes(data[: 1 << 15])) or None
        except TimeoutError:
            return 0
        except BROKEN:
            return None

    def read(self, size: int, seconds: float = _POLL) -> bytes | None:
        """Returns the bytes that arrived in that time, or None at the end of the output."""
        self._prepare(seconds)
        with self._detecting_loss():
            try:
                return self._channel.recv(size) or None
            except TimeoutError:
                return b""

    def write_all(self, data: bytes) -> None:
        """Writes the data, or stops quietly if the program ends first. Its exit status then says why."""
        rest = memoryview(data)
        while rest and (count := self._retry(partial(self.write, rest))):
            rest = rest[count:]

    def read_line(self) -> str | None:
        line = b""
        while not line.endswith(b"\n"):
            if (byte := self._retry(partial(self.read, 1))) is None:
                return None
            line += byte
        return line[:-1].decode(errors="replace")

    def finish(self) -> Done:
        """Ends the program's input, and waits for it."""
        with suppress(*BROKEN):
            self._channel.shutdown_write()
        output = bytearray()
        while data := self._retry(partial(self.read, 1 << 20)):
            output += data
        status = self._channel.recv_exit_status()
        self._prepare(0)
        with suppress(*BROKEN):
            self._channel.close()
        if status < 0:
            raise self._connection.lost()
        return Done(status, bytes(output), self._log.decode(errors="replace"))

    def _retry(self, attempt: Callable[[], T | None]) -> T | None:
        """Repeats an attempt until it makes progress. The limit is for a stuck command on a board that answers."""
        limit = _STUCK_FACTOR * self._connection.keys.patience
        deadline = time.monotonic() + limit
        while (result := attempt()) is not None and not result:
            if time.monotonic() > deadline:
                self._connection.transport.close()
                raise BoardFailure(f"a command was stuck for {limit} s; check its disk, login scripts and launcher")
        return result

    def _prepare(self, seconds: float) -> None:
        self._channel.settimeout(min(seconds, _POLL))
        with suppress(*BROKEN):
            while self._channel.recv_stderr_ready():
                self._log = (self._log + self._channel.recv_stderr(_MAX_LOG))[-_MAX_LOG:]

    @contextmanager
    def _detecting_loss(self) -> Iterator[None]:
        try:
            yield
        except BROKEN:
            raise self._connection.lost() from None
