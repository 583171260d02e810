"""Runs batches of rows in worker processes. A worker that crashes or hangs is replaced, and only its row is lost."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from crosskern.errors import CrosskernError, EnvironmentFailure, GeneratedCodeError, InputError
from crosskern.optables.outcomes import STEPS, RowResult, fault
from crosskern.optables.rows import Row
from crosskern.optables.work import Batch, Messages, Progress, Settings, release_devices, work
from crosskern.options.running import DEFAULT_TIMEOUT
from crosskern.runners.channel import ended
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.system import workers
from crosskern.system.workers import GRACE, Worker, WorkerLost, ready

_messages: list[Messages] = []  # in a worker, those of its current batch


def _begin(batch: Batch, settings: Settings) -> Progress | RowResult | None:
    _messages[:] = [work(batch, settings)]
    return _advance()


def _advance() -> Progress | RowResult | None:
    return next(_messages[0], None)


@dataclass
class _Task:
    batch: Batch
    undone: dict[str, Row]
    at: Progress


class Pool:
    """Its workers last from one `run` to the next, until it is closed."""

    def __init__(self, settings: Settings, size: int) -> None:
        self._settings, self._size = settings, size
        self._workers = workers.Pool[_Task](partial(Worker, GRACE))
        self._devices: dict[str, int] = {}  # by target, once a worker has counted them
        self._with_cann: set[Worker] = set()

    def run(self, batches: Iterable[Batch]) -> Iterator[RowResult]:
        """Yields each row's verdict as soon as it is known."""
        waiting: dict[str, deque[Batch]] = {}
        for batch in batches:
            waiting.setdefault(batch.name, deque()).append(batch)
        busy = self._workers.busy
        while any(waiting.values()) or busy:
            for queue in waiting.values():
                while queue and len(busy) < self._size and (device := self._free_device(queue[0])) is not None:
                    self._start(replace(queue.popleft(), device=device))
            for worker in ready(busy):
                task = busy[worker]
                yield from self._receive(worker, task)
                if worker not in busy:
                    waiting[task.batch.name].extendleft(self._rest(task))

    def close(self) -> None:
        try:
            while self._with_cann:
                if (worker := self._with_cann.pop()) not in self._workers.busy and not worker.is_closed:
                    with suppress(WorkerLost):
                        worker.call(release_devices, GRACE)
        finally:
            self._workers.close()

    def _free_device(self, batch: Batch) -> str | None:
        """Returns None if all are taken. A target with no index may use any device of its kind. The CPU is shared."""
        name = batch.target.implied["device"] if isinstance(batch.target, RuntimeTarget) else ""
        if name.partition(":")[0] in ("", "cpu"):
            return name
        names = [name] if ":" in name else [f"{name}:{n}" for n in range(self._devices.get(batch.name, 1))]
        taken = {task.batch.device for task in self._workers.busy.values()}
        return next((name for name in names if name not in taken), None)

    def _start(self, batch: Batch) -> None:
        task = _Task(batch, {row.name: row for row in batch.rows}, Progress("start"))
        worker = self._workers.acquire(task)
        if batch.is_aclnn:
            self._with_cann.add(worker)
        worker.submit(partial(_begin, batch, self._settings), self._limit(task.at))

    def _limit(self, at: Progress) -> float:
        """The timeout of a step. A build has none, and the run that follows it has its own."""
        if at.step in ("start", "load", "convert"):  # they load large packages
            return max(self._settings.timeout, DEFAULT_TIMEOUT)
        return math.inf if at.row is None else self._settings.timeout

    def _receive(self, worker: Worker, task: _Task) -> Iterator[RowResult]:
        """Takes the worker's next message, and either lets it go on or releases it."""
        try:
            message = worker.result()
        except WorkerLost as lost:
            self._workers.release(worker)
            yield from self._lost(task, lost.status)
            return
        if message is None:
            self._workers.release(worker)
        elif isinstance(message, RowResult):
            del task.undone[message.result.case]
            worker.submit(_advance)
            yield message
        elif message.needs_restart:
            worker.close()
            self._workers.release(worker)
        else:
            task.at = message
            if message.devices:
                self._devices[task.batch.name] = message.devices
            worker.submit(_advance, self._limit(message))

    def _lost(self, task: _Task, status: int | None) -> Iterator[RowResult]:
        """Only the operator's own crash or hang counts against the target. `status` is None for a hang."""
        step, name = task.at.step, task.at.row
        if name is None and step == "build" and len(task.undone) > 1:
            return  # `_rest` splits the batch, to find the row at fault
        subject = STEPS[step][2]
        hang = f"{subject} gave no answer in {self._limit(task.at):g} s; if it is only slow, raise --timeout"
        error: CrosskernError = GeneratedCodeError(hang) if status is None else ended(status, "", subject)
        if name is None or step == "load":
            error = EnvironmentFailure(str(error))
        elif step != "run" and isinstance(error, GeneratedCodeError):
            error = InputError(str(error))
        for row in [row for row in task.undone.values() if name in (None, row.name)]:
            del task.undone[row.name]
            yield fault(row, task.batch.name, step, error, "TIMEOUT" if status is None else "CRASH")

    def _rest(self, task: _Task) -> list[Batch]:
        rows = tuple(task.undone.values())
        half = len(rows) // 2 if task.at.step == "build" else 0
        return [replace(task.batch, rows=part) for part in (rows[half:], rows[:half]) if part]
