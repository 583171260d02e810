"""One suite on one target: what is asked, and the running of its cases."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from crosskern.build.host import compiler, runs_natively, version
from crosskern.errors import BoardFailure, ConnectionLost, EnvironmentFailure, InputError, classify
from crosskern.ir.dtypes import Array, DType
from crosskern.runners.base import Runner
from crosskern.runners.boards.inventory import BoardChoice, open_place
from crosskern.runners.channel import Place, retried
from crosskern.runners.runtimes.registry import RuntimeTarget
from crosskern.targets import Target
from crosskern.verification.compare import Comparison, Tolerance, compare
from crosskern.verification.results import Result, Stage
from crosskern.verification.rules import Tensors as Tensors
from crosskern.verification.settings import Overrides, Switches, tolerances
from crosskern.verification.suite import SETTINGS, Case, Suite

Arrays: TypeAlias = tuple[list[Array], list[Array]]  # a case's inputs and expected outputs


@dataclass(frozen=True)
class Job:
    name: str
    folder: Path
    target: Target | RuntimeTarget
    flags: Overrides
    switches: Switches
    timeout: float
    board: BoardChoice | None  # None is this machine
    variant: str = field(default="", kw_only=True)  # the label of `switches` in the suite's matrix
    require_offload: float | None = field(default=None, kw_only=True)  # a percentage

    def place(self) -> Place:
        return open_place(self.board)

    def fault(self, case: str, stage: Stage, error: Exception, **details: Any) -> Result:
        error = classify(error)
        stage = "deploy" if isinstance(error, BoardFailure) and not isinstance(error, ConnectionLost) else stage
        return self.result(case, stage, error.exit_status, message=str(error), log=error.log, **details)

    def result(self, case: str, stage: Stage, exit_status: int, **details: Any) -> Result:
        is_emulated = isinstance(self.target, Target) and not runs_natively(self.target)
        where = {"board": self.board.name} if self.board else {"emulated": is_emulated}
        names: dict[str, Any] = {"suite": self.name, "target": self.target.name, "case": case, "variant": self.variant}
        return Result(**names, stage=stage, exit_status=exit_status, **where | details)


def toolchain(target: Target) -> str:
    """Empty if it does not answer; building then says why."""
    try:
        return version(compiler(target).required(target))
    except EnvironmentFailure:
        return ""


class Startable(Protocol):
    def start(self, timeout: float, place: Place) -> Runner: ...


class Checker(Protocol):
    """A job's cases, one at a time and in any order. `check` may follow `stop`."""

    def ordered(self, cases: Sequence[Case]) -> Sequence[Case]:
        """In the order that starts the fewest runners."""

    def check(self, case: Case) -> Result: ...

    def stop(self) -> None: ...


class Trial:
    """Turns the cases of a job's suite into results. A runner, and so a board, is held from `check` to `stop`."""

    def __init__(self, job: Job, suite: Suite, tensors: Tensors) -> None:
        self.toolchain = ""  # for whoever builds to set
        self._job, self._suite, self._tensors = job, suite, tensors
        table = suite.settings.tolerance
        self._general = [table, table.targets.get(job.target.name, Overrides())]
        self._own = self._output_tables()
        self._rules = cache(self._tolerances)
        self._clock = time.monotonic()
        self._place = job.place()
        self._running: tuple[Startable, Runner] | None = None
        self._board_failure: BoardFailure | None = None  # which the remaining cases need not each wait for

    def fault(self, case: Case, stage: Stage, error: Exception, **details: Any) -> Result:
        details = {"seconds": self._lap(), "toolchain": self.toolchain} | details
        return self._job.fault(case.path.name, stage, error, **details)

    def read(self, case: Case) -> Arrays:
        return self._suite.inputs(case, self._tensors.inputs), self._suite.outputs(case, self._tensors.outputs)

    def check(self, subject: Startable, case: Case, arrays: Arrays | None = None) -> Result:
        """`arrays` are the case's, if they have been read."""
        try:
            arrays = arrays or self.read(case)
        except Exception as error:
            return self.fault(case, "import", error)
        if self._board_failure:
            return self.fault(case, "run", self._board_failure, **self._where())
        try:
            outputs = retried(partial(self._attempt, subject, *arrays))
        except Exception as error:
            self._board_failure = error if isinstance(error, BoardFailure) else None
            return self.fault(case, "run", error, **self._where())
        status = 0 if all(output.passed for output in outputs) else 1
        details = {"outputs": outputs, "unchecked": self._tensors.unchecked, "seconds": self._lap()}
        return self._job.result(case.path.name, "compare", status, toolchain=self.toolchain, **details, **self._where())

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running[1].close()

    def _where(self) -> dict[str, Any]:
        return {"board": self._place.board, "emulated": self._place.is_emulated}

    def _attempt(self, subject: Startable, inputs: list[Array], expected: list[Array]) -> tuple[Comparison, ...]:
        try:
            runner = self._started(subject)
            runner.reset()
            actual = runner.run(*inputs)
        except BaseException:
            self.stop()  # the next attempt gets a new process
            raise
        names = [self._tensors.outputs[position] for position in self._tensors.returned]
        wanted = [expected[position] for position in self._tensors.returned]
        rules = self._rules(tuple(array.dtype for array in wanted))
        return tuple(compare(*each) for each in zip(actual, wanted, rules, names, strict=True))

    def _started(self, subject: Startable) -> Runner:
        if not self._running or self._running[0] is not subject:
            self.stop()  # first, or it could hold the board that the next one waits for
            self._running = subject, subject.start(self._job.timeout, self._place)
        return self._running[1]

    def _tolerances(self, dtypes: tuple[DType, ...]) -> list[Tolerance]:
        steps = [self._tensors.steps.get(self._tensors.outputs[n], 0.0) for n in self._tensors.returned]
        return tolerances(dtypes, self._general, self._own, self._job.flags, steps)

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
