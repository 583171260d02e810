"""Calls functions in child Python processes, so that a crash or a hang loses only one call.

`multiprocessing` does not fit: a fork cannot use its parent's threads, a spawn runs the user's script again, and a Dask
worker may start neither.
"""

import gc
import math
import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from crosskern.errors import EnvironmentFailure
from crosskern.system.signals import unwinding_on_signals

T = TypeVar("T")

GRACE = 10.0  # seconds that are enough for a job to end its compilers and runners
_EXIT_TIME = 5  # seconds for a process that has closed its socket to exit
_TRANSFER_TIME = 300  # seconds for which a message may stall
_MAX_LOG = 1 << 20
# The parent's path replaces the child's, in which a file in the working folder could shadow a package.
_START = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(float(sys.argv[1]), sys.argv[2])"


class WorkerLost(EnvironmentFailure):
    """A worker died or timed out. `status` is its exit status, or None after a timeout."""

    status: int | None = None


class Worker:
    """A child process that runs one call at a time. Neither it nor its process group outlives this process.

    When it is closed, or this process dies, it has `grace` seconds to run its `finally` blocks. It prints to our
    stderr, or with `has_log` to its own log. The folder `scratch` is removed if this process dies.
    """

    def __init__(
        self, grace: float = 0, has_log: bool = False, env: Mapping[str, str] = {}, scratch: Path | None = None
    ) -> None:
        self._grace, self._timeout, self._deadline, self._last_log = grace, math.inf, math.inf, ""
        self._log = tempfile.TemporaryFile() if has_log else None  # noqa: SIM115
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_TRANSFER_TIME)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(grace), str(scratch or ""), *map(str, sys.path)],
                stdin=subprocess.PIPE,  # nothing is written to it: its closing tells the child that we have gone
                stdout=theirs.fileno(),
                stderr=self._log,
                env={**os.environ, **env},
                start_new_session=True,
            )

    def call(self, work: Callable[[], T], timeout: float = math.inf) -> T:
        """Runs a picklable function in the worker and returns its result. If the function raises, the worker dies."""
        try:
            self.submit(work, timeout)
            result: T = self.result()
        except BaseException:
            self.close()  # after Ctrl-C, a late result would be taken for the next call's
            raise
        return result

    def submit(self, work: Callable[[], object], timeout: float = math.inf) -> None:
        """Starts a call. Its timeout does not include the transfer."""
        message = pickle.dumps(work)
        with suppress(OSError):  # `result` reports a dead worker
            self._socket.sendall(message)
        self._timeout, self._deadline = timeout, time.monotonic() + timeout

    def result(self) -> Any:
        """Waits for the submitted call. If the worker dies or times out, it is closed and `WorkerLost` is raised."""
        while not (self.is_closed or ready([self])):
            pass
        if not self.is_closed and _readable([self], 0):
            with suppress(EOFError, OSError, pickle.UnpicklingError), self._socket.makefile("rb") as stream:
                return pickle.load(stream)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_TIME)
        status = self._process.poll()
        self._kill()
        cause = f"gave no answer in {self._timeout:g} s" if status is None else f"died ({describe_exit(status)})"
        error = WorkerLost(f"the worker process {cause}", self.log())
        error.status = status
        raise error

    def log(self) -> str:
        return read_log(self._log) if self._log and not self.is_closed else self._last_log

    @property
    def is_closed(self) -> bool:
        return self._socket.fileno() < 0

    def close(self) -> None:
        try:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(self._grace)
        finally:
            self._kill()

    def _kill(self) -> None:
        if self.is_closed:
            return
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._last_log = self.log()
        for file in (self._socket, self._process.stdin, self._log):
            if file:
                file.close()


def ready(workers: Collection[Worker]) -> list[Worker]:
    """The workers that have answered, died or timed out. It waits for one for up to a second."""
    # Death is polled for, because a process that the worker forked may keep its socket open.
    seconds = min([1, *(worker._deadline - time.monotonic() for worker in workers)])
    answered, now = _readable(workers, max(seconds, 0)), time.monotonic()
    return [w for w in workers if w in answered or w._deadline <= now or w._process.poll() is not None]


def _readable(workers: Collection[Worker], seconds: float) -> list[Worker]:
    poll = select.poll()
    for worker in workers:
        poll.register(worker._socket, select.POLLIN)
    events = dict(poll.poll(seconds * 1000))
    return [worker for worker in workers if worker._socket.fileno() in events]


class Pool(Generic[T]):
    """Workers that are started on demand and reused. `busy` maps each one in use to its task. Threads may share it."""

    def __init__(self, start: Callable[[], Worker]) -> None:
        self.busy: dict[Worker, T] = {}
        self._start, self._idle = start, list[Worker]()

    def acquire(self, task: T) -> Worker:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = self._start()
        self.busy[worker] = task
        return worker

    def release(self, worker: Worker) -> T:
        """Returns its task. A worker that has been closed is not used again."""
        task = self.busy.pop(worker)
        if not worker.is_closed:
            self._idle.append(worker)
        return task

    def close(self) -> None:
        workers, self._idle, self.busy = [*self._idle, *self.busy], [], {}
        for worker in workers:
            worker.close()


def describe_exit(status: int | None) -> str:
    """Names an exit status. A negative one is a signal."""
    return str(signal.strsignal(-status)) if status and -signal.NSIG < status < 0 else f"exit status {status}"


def read_log(file: IO[bytes]) -> str:
    """The end of a file that a child process writes to. The child's position in it does not move."""
    start = max(os.fstat(file.fileno()).st_size - _MAX_LOG, 0)
    return os.pread(file.fileno(), _MAX_LOG, start).decode(errors="replace")


def serve(grace: float, scratch: str) -> None:
    """The worker's main function."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the parent may ignore it
    gc.set_threshold(50_000)  # importing a runtime makes many objects and little garbage
    worker = os.getpid()
    if not os.fork():
        _watch_parent(worker, grace, scratch)
    connection = socket.socket(fileno=os.dup(1))
    connection.setblocking(True)
    requests = connection.makefile("rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a library prints must not be taken for a result
    sys.stdout = sys.stderr
    with unwinding_on_signals() if grace else nullcontext():
        while True:
            try:
                work = pickle.load(requests)
            except (EOFError, ConnectionError):
                return
            result = pickle.dumps(work())
            with suppress(ConnectionError):
                connection.sendall(result)


def _watch_parent(worker: int, grace: float, scratch: str) -> None:
    """Ends the process group once the parent has died. It is a process, as a hung library may block every thread."""
    try:
        os.close(1)
        os.read(0, 1)
        deadline = time.monotonic() + grace
        if os.getppid() == worker:
            os.kill(worker, signal.SIGTERM)
        while os.getppid() == worker and time.monotonic() < deadline:
            time.sleep(0.05)
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os.killpg(0, signal.SIGKILL)
