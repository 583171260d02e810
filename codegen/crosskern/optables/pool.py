"""Worker processes for batches of rows. One that crashes or hangs is replaced, and only its row is lost."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from crosskern.distribution.processes import Child, answered
from crosskern.errors import CrosskernError, EnvironmentFailure, GeneratedCodeError, InputError
from crosskern.optables.outcomes import STEPS, Verdict, fault
from crosskern.optables.rows import Row
from crosskern.optables.work import Batch, Messages, Next, Settings, work
from crosskern.runners.channel import ended
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.targets import DEFAULT_TIMEOUT

_doing: list[Messages] = []  # in a worker


def _begin(batch: Batch, settings: Settings) -> Next | Verdict | bool:
    _doing[:] = [work(batch, settings)]
    return _advance()


def _advance() -> Next | Verdict | bool:
    return next(_doing[0], False)


@dataclass
class _Task:
    batch: Batch
    undone: dict[str, Row]
    at: Next
    deadline: float = math.inf


class Pool:
    """Its workers last from one `run` to the next, until it is closed."""

    def __init__(self, settings: Settings, workers: int) -> None:
        self._settings, self._workers = settings, workers
        self._idle: list[Child] = []
        self._busy: dict[Child, _Task] = {}
        self._devices: dict[str, int] = {}  # by target, once a worker has counted them

    def run(self, batches: Iterable[Batch]) -> Iterator[Verdict]:
        """A verdict for every row, as each ends."""
        waiting: dict[str, deque[Batch]] = {}
        for batch in batches:
            waiting.setdefault(batch.name, deque()).append(batch)
        while any(waiting.values()) or self._busy:
            for queue in waiting.values():
                while queue and len(self._busy) < self._workers and (device := self._free_device(queue[0])) is not None:
                    self._start(replace(queue.popleft(), device=device))
            patience = min(task.deadline for task in self._busy.values()) - time.monotonic()
            ready = answered(list(self._busy), min(max(patience, 0), 1))
            for child, task in list(self._busy.items()):
                if child in ready or child.has_ended or task.deadline < time.monotonic():
                    yield from self._hear(child, task, child in ready or bool(answered([child], 0)))
                    if child not in self._busy:
                        waiting[task.batch.name].extendleft(self._rest(task))

    def close(self) -> None:
        children, self._idle, self._busy = [*self._idle, *self._busy], [], {}
        for child in children:
            child.close()

    def _free_device(self, batch: Batch) -> str | None:
        """None if all are taken. A target with no index has every device of its kind, and the CPU is never taken."""
        name = batch.target.implied["device"] if isinstance(batch.target, RuntimeTarget) else ""
        if name.partition(":")[0] in ("", "cpu"):
            return name
        names = [name] if ":" in name else [f"{name}:{n}" for n in range(self._devices.get(batch.name, 1))]
        return next((name for name in names if all(task.batch.device != name for task in self._busy.values())), None)

    def _start(self, batch: Batch) -> None:
        child = self._idle.pop() if self._idle else Child()
        self._busy[child] = task = _Task(batch, {row.name: row for row in batch.rows}, Next("start"))
        task.deadline = time.monotonic() + self._limit(task.at)
        child.ask(partial(_begin, batch, self._settings))

    def _limit(self, at: Next) -> float:
        """A build has no limit, and the run that follows it keeps its own."""
        if at.step in ("start", "convert"):  # they import much
            return max(self._settings.timeout, DEFAULT_TIMEOUT)
        return math.inf if at.row is None else self._settings.timeout

    def _hear(self, child: Child, task: _Task, has_answered: bool) -> Iterator[Verdict]:
        message = child.answer() if has_answered else None
        if message is None or (isinstance(message, Next) and message.is_spent):
            del self._busy[child]
            has_hung = not (has_answered or child.has_ended)
            status = child.close(is_stuck=has_hung)
            if message is None:
                yield from self._lost(task, None if has_hung else status)
            return
        if message is False:
            del self._busy[child]
            self._idle.append(child)
            return
        if isinstance(message, Verdict):
            del task.undone[message.result.case]
            task.deadline = math.inf
        else:
            task.at, task.deadline = message, time.monotonic() + self._limit(message)
            self._devices |= {task.batch.name: message.devices} if message.devices else {}
        child.ask(_advance)
        if isinstance(message, Verdict):
            yield message

    def _lost(self, task: _Task, status: int | None) -> Iterator[Verdict]:
        """Only the operator's own crash or hang counts against the target. `status` is None for a hang."""
        step, name = task.at.step, task.at.row
        if name is None and step == "build" and len(task.undone) > 1:
            return  # the rows are parted
        subject = STEPS[step][2]
        hang = f"{subject} gave no answer in {self._limit(task.at):g} s; if it is only slow, raise --timeout"
        error: CrosskernError = GeneratedCodeError(hang) if status is None else ended(status, "", subject)
        if name is None:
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
