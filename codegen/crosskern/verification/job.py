"""One suite on one target: what is asked, and the running of its cases."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from crosskern.build.host import runs_natively
from crosskern.errors import BoardFailure, ConnectionLost, InputError, classify
from crosskern.runners.base import Runner
from crosskern.runners.boards.inventory import BoardChoice, open_place
from crosskern.runners.channel import Place
from crosskern.targets import Target
from crosskern.verification.compare import Comparison, compare
from crosskern.verification.results import Result, Stage
from crosskern.verification.settings import Overrides, Switches, tolerances
from crosskern.verification.suite import SETTINGS, Case, Suite

T = TypeVar("T")
_RETRIES = 2


@dataclass(frozen=True)
class Job:
    name: str
    folder: Path
    target: Target
    flags: Overrides
    switches: Switches
    timeout: float
    board: BoardChoice | None  # None is this machine

    def place(self) -> Place:
        return open_place(self.board)

    def retried(self, work: Callable[[], T]) -> T:
        """Only a lost connection is tried again: never a wrong value, a crash or a timeout."""
        for _ in range(_RETRIES):
            with suppress(ConnectionLost):
                return work()
        return work()

    def fault(self, case: str, stage: Stage, error: Exception, **details: Any) -> Result:
        error = classify(error)
        stage = "deploy" if isinstance(error, BoardFailure) and not isinstance(error, ConnectionLost) else stage
        return self.result(case, stage, error.exit_status, message=str(error), log=error.log, **details)

    def result(self, case: str, stage: Stage, exit_status: int, **details: Any) -> Result:
        where = {"board": self.board.name} if self.board else {"emulated": not runs_natively(self.target)}
        names: dict[str, Any] = {"suite": self.name, "target": self.target.name, "case": case}
        return Result(**names, stage=stage, exit_status=exit_status, **where | details)


@dataclass(frozen=True)
class Tensors:
    """The names of what each case holds."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    returned: Sequence[int]  # for each output of the runner, its position in `outputs`
    full_name: Callable[[str], str]  # a tensor's name, from a form that users may type

    @property
    def unchecked(self) -> tuple[str, ...]:
        return tuple(name for position, name in enumerate(self.outputs) if position not in self.returned)

    def position(self, key: str) -> int | None:
        """Of the output that a user gave by name or by position."""
        if (name := self.full_name(key)) in self.outputs:
            return self.outputs.index(name)
        return int(key) if key in map(str, range(len(self.outputs))) else None


class Trial:
    """Turns the cases of a job's suite into results."""

    def __init__(self, job: Job, suite: Suite, tensors: Tensors) -> None:
        self._job, self._suite, self._tensors = job, suite, tensors
        table = suite.settings.tolerance
        self._general = [table, table.targets.get(job.target.name, Overrides())]
        self._own = self._output_tables()
        self._clock = time.monotonic()

    def fault(self, case: Case, stage: Stage, error: Exception, **details: Any) -> Result:
        return self._job.fault(case.path.name, stage, error, seconds=self._lap(), **details)

    def run(self, start: Callable[[float, Place], Runner], cases: Iterable[Case]) -> Iterator[Result]:
        """`start` takes the timeout and the place."""
        place, running = self._job.place(), list[Runner]()
        board_failure = None  # which the remaining cases need not each wait for

        def attempt(case: Case) -> tuple[Comparison, ...]:
            if board_failure:
                raise board_failure
            try:
                if not running:
                    running.append(start(self._job.timeout, place))
                return self._check(running[0], case)
            except BaseException:
                stop()  # the next attempt gets a new process
                raise

        def stop() -> None:
            while running:
                running.pop().close()

        def where() -> dict[str, Any]:
            return {"board": place.board, "emulated": place.is_emulated}

        try:
            for case in cases:
                try:
                    outputs = self._job.retried(partial(attempt, case))
                except Exception as error:
                    board_failure = error if isinstance(error, BoardFailure) else None
                    yield self.fault(case, "run", error, **where())
                else:
                    status = 0 if all(output.passed for output in outputs) else 1
                    details = {"outputs": outputs, "unchecked": self._tensors.unchecked, "seconds": self._lap()}
                    yield self._job.result(case.path.name, "compare", status, **details, **where())
        finally:
            stop()

    def _check(self, runner: Runner, case: Case) -> tuple[Comparison, ...]:
        tensors = self._tensors
        inputs, expected = self._suite.inputs(case, tensors.inputs), self._suite.outputs(case, tensors.outputs)
        runner.reset()
        actual = runner.run(*inputs)
        rules = tolerances([output.dtype for output in runner.outputs], self._general, self._own, self._job.flags)
        return tuple(
            compare(array, expected[position], rule, tensors.outputs[position])
            for array, position, rule in zip(actual, tensors.returned, rules, strict=True)
        )

    def _output_tables(self) -> list[Overrides | None]:
        tables = {}
        for key, table in self._suite.settings.tolerance.outputs.items():
            if (position := self._tensors.position(key)) is None:
                raise InputError(
                    f"{self._suite.folder / SETTINGS}: tolerance.outputs has {key!r}, "
                    f"but the outputs are {list(self._tensors.outputs)}"
                )
            tables[position] = table
        return [tables.get(position) for position in self._tensors.returned]

    def _lap(self) -> float:
        started, self._clock = self._clock, time.monotonic()
        return self._clock - started
