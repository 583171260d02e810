"""Jobs in processes of their own, none of which outlives the one that asked."""

import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from crosskern.errors import EnvironmentFailure
from crosskern.verification.job import Job
from crosskern.verification.plan import run_job
from crosskern.verification.results import Result

Finished = Generator[tuple[Job, list[Result]], None, None]  # jobs with their results, as they end

_GRACE = 10  # seconds for a job to end its compilers and runners
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


class Child:
    """Does one job at a time. It ends when its stdin closes, and so also when this process is killed.

    It is not one of multiprocessing's, which a Dask worker may not start. It removes the folder `scratch` as it ends.
    """

    def __init__(self, scratch: Path | None = None) -> None:
        command = [sys.executable, "-c", _START, str(scratch or ""), *map(str, sys.path)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        assert self._process.stdin and self._process.stdout
        self._jobs, self._answers = self._process.stdin, self._process.stdout

    def start(self, job: Job) -> None:
        self.ask(partial(run_job, job))

    def ask(self, work: Callable[[], object]) -> None:
        with suppress(BrokenPipeError):  # `answer` tells
            self._jobs.write(pickle.dumps(work))
            self._jobs.flush()

    def fileno(self) -> int:
        return self._answers.fileno()

    def results(self) -> list[Result] | None:
        results: list[Result] | None = self.answer()
        return results

    def answer(self) -> Any:
        """None if the process died."""
        try:
            return pickle.load(self._answers)
        except (EOFError, pickle.UnpicklingError):
            return None

    @property
    def has_ended(self) -> bool:
        """A process that it started may keep its pipes open even so."""
        return self._process.poll() is not None

    def close(self, is_stuck: bool = False) -> int:
        """Gives its exit status. One that is stuck gets no time to tidy up."""
        if self._answers.closed:
            return self._process.wait()
        for pipe in (self._jobs, self._answers):
            with suppress(BrokenPipeError):
                pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if is_stuck else _GRACE)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # the runner of one that died
        return self._process.wait()


def answered(children: Sequence[Child], seconds: float | None = None) -> list[Child]:
    """Those whose `results` are ready, once any are or the time is up."""
    poll = select.poll()
    for child in children:
        poll.register(child, select.POLLIN)
    ready = dict(poll.poll(None if seconds is None else seconds * 1000))
    return [child for child in children if child.fileno() in ready]


def in_processes(jobs: Sequence[Job], workers: int) -> Finished:
    """A job whose process dies is tried once more, alone: it may have been the others that took the memory."""
    waiting, orphans = deque(jobs), list[Job]()
    busy: dict[Child, Job] = {}
    idle: list[Child] = []
    with ExitStack() as children:
        while waiting or busy:
            while waiting and len(busy) < workers:
                if not idle:
                    idle.append(Child())
                    children.callback(idle[0].close)
                child = idle.pop()
                busy[child] = waiting.popleft()
                child.start(busy[child])
            for child in answered(list(busy)):
                job = busy.pop(child)
                if (results := child.results()) is None:
                    child.close()
                    orphans.append(job)
                else:
                    idle.append(child)
                    yield job, results
    if len(jobs) == len(orphans) == 1:
        death = EnvironmentFailure("the worker process died; it may have run out of memory")
        yield jobs[0], [jobs[0].fault("", "import", death)]
    else:
        for job in orphans:
            yield from in_processes([job], 1)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP still end the process, but only after the `finally` blocks inside, as Ctrl-C does."""
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(n) == signal.SIG_DFL]
    caught: list[int] = []

    def unwind(number: int, _: object) -> None:
        caught.append(number)
        if len(caught) == 1:  # a second one must not cut the tidying short
            raise SystemExit(128 + number)

    for number in fatal:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if caught:
            signal.raise_signal(caught[0])


def serve(scratch: str) -> None:
    """The child's side."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a library prints is no answer
    jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def listen() -> None:
        try:
            with suppress(EOFError):
                while True:
                    jobs.put(pickle.load(requests))
        finally:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            time.sleep(_GRACE)
            os.killpg(0, signal.SIGKILL)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the parent may ignore it
    with unwinding_on_signals(), suppress(BrokenPipeError):
        try:
            threading.Thread(target=listen, daemon=True).start()
            while True:
                answers.write(pickle.dumps(jobs.get()()))
                answers.flush()
        finally:
            if scratch:
                shutil.rmtree(scratch, ignore_errors=True)
