"""Defines `Place`, which starts a program, and `Channel`, its stdin and stdout with a deadline on each transfer."""

import re
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from crosskern.errors import ConnectionLost, CrosskernError, EnvironmentFailure, GeneratedCodeError, InputError
from crosskern.options.running import DEFAULT_TIMEOUT
from crosskern.system.workers import describe_exit
from crosskern.targets import Target

T = TypeVar("T")
GENERATED = "the generated code"
CLOSED = "this network is closed; compile it again"
_RETRIES = 2
FROM_OUTSIDE = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)  # as at a shutdown; no fault in code raises them
_OUT_OF_MEMORY = 3  # the runner's exit status


class RunTimeout(GeneratedCodeError):
    """The code under test gave no answer in time."""


def timed_out(seconds: float) -> RunTimeout:
    return RunTimeout(f"no answer in {seconds:g} s; if it is only slow, raise --timeout")


def wrong_processor(reason: str) -> EnvironmentFailure:
    return EnvironmentFailure(f"{reason}; choose another target, or run it on another machine")


@dataclass(frozen=True)
class Program:
    target: Target
    executable: Path
    arguments: tuple[str | Path, ...] = ()  # a Path is a file that goes wherever the program does
    is_dynamic: bool = False  # it needs the C library of the place where it runs


class Channel(ABC):
    most_repeats = 1_000_000  # that its runner can time in one request
    # For a `Link` over it: the seconds that a start gets however short the timeout, and what to do if it fails.
    least_wait, advice = DEFAULT_TIMEOUT, "see `crosskern doctor`"
    may_be_foreign = False  # the user's own flags may have built the program for another processor

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._limit = self._deadline = 0.0
        self._is_open, self.is_model = True, False
        self.on_loss: Callable[[], None] = lambda: None  # a channel to a board calls it when the connection breaks

    def start_clock(self, is_model: bool) -> None:
        """Starts a deadline. The user's timeout applies to the model; a transfer gets at least the default timeout."""
        if not self._is_open:
            raise InputError(CLOSED)
        self.is_model = is_model
        self._limit = self._timeout if is_model else max(self._timeout, DEFAULT_TIMEOUT)
        self._deadline = time.monotonic() + self._limit

    def send(self, data: bytes | memoryview, is_model: bool = False) -> None:
        self.start_clock(is_model)
        rest = memoryview(data)
        while rest:
            rest = rest[self._write(rest, self._time_left()) :]

    def receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            data += self.receive_some(size - len(data))
        return data

    def receive_some(self, most: int) -> bytes:
        return self._read(min(most, 1 << 20), self._time_left())

    def poll(self, seconds: float) -> bytes:
        """Returns whatever arrives first in that time."""
        return self._read(4096, seconds)

    def fault(self, event: str) -> CrosskernError:
        """The error for a runner that broke the protocol. Only the code can cause that, unless a wire can."""
        return GeneratedCodeError(event)

    def blamed(self, crash: CrosskernError) -> CrosskernError:
        """In a foreign program, an unknown instruction is no fault of the code."""
        if self.may_be_foreign and re.search("Illegal instruction|an instruction that this core", str(crash)):
            return EnvironmentFailure(f"{crash}; {self.advice}", crash.log)
        return crash

    def close(self) -> None:
        """Ends the program, whatever it is doing."""
        if self._is_open:
            self._is_open = False
            self._close()

    def _time_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise self._hung()
        return min(left, 3600)  # poll() takes an int of milliseconds

    def _hung(self) -> CrosskernError:
        return timed_out(self._limit)

    @abstractmethod
    def _write(self, data: memoryview, seconds: float) -> int:
        """Returns how many bytes were written in that time. Like `_read`, it raises if the program has ended."""

    @abstractmethod
    def _read(self, size: int, seconds: float) -> bytes: ...

    @abstractmethod
    def _close(self) -> None: ...


def ended(status: int | None, log: str, subject: str = GENERATED) -> CrosskernError:
    """The error for a runner that exited early. A negative status is a signal."""
    if status == -signal.SIGKILL or (status == _OUT_OF_MEMORY and subject == GENERATED):
        return EnvironmentFailure("the runner was killed, or ran out of memory", log)
    if status and -status in FROM_OUTSIDE:
        return EnvironmentFailure(f"the runner was told to stop ({signal.strsignal(-status)}); run it again", log)
    return GeneratedCodeError(f"{subject} crashed ({describe_exit(status)})", log)


def retried(work: Callable[[], T]) -> T:
    """Calls `work` again after a lost connection, but never after a wrong value, a crash or a timeout."""
    for _ in range(_RETRIES):
        with suppress(ConnectionLost):
            return work()
    return work()


class Place(ABC):
    """Where programs run: this machine, or a board. Its attributes describe the last program that it started."""

    board = ""
    is_emulated = False

    def check(self, target: Target) -> None:  # noqa: B027 - a board is asked only when a program starts there
        """Refuses a target that is known not to run here, before anything is built for it."""

    @abstractmethod
    def open(self, program: Program, timeout: float) -> Channel: ...
