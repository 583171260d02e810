"""One suite on one target: what is asked, and the running of its cases."""

import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from crosskern.boards.choice import BoardChoice, open_place
from crosskern.build.host import compiler, runs_natively, version
from crosskern.build.sizes import Sizes
from crosskern.compare.overrides import Overrides
from crosskern.compare.plugin import Plugin
from crosskern.errors import (
    BoardFailure,
    ConnectionLost,
    EnvironmentFailure,
    GeneratedCodeError,
    RejectedInput,
    classify,
)
from crosskern.ir.dtypes import Array
from crosskern.options.switches import Switches
from crosskern.runners.base import Runner
from crosskern.runners.channel import Place, retried
from crosskern.runners.process import ProcessRunner
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.suites.export_manifest import Stage
from crosskern.suites.fitting import Fitted
from crosskern.suites.rules import Rules, Tensors
from crosskern.suites.settings import Budget
from crosskern.suites.suite import Case, Suite, ties_of
from crosskern.targets import Target
from crosskern.verification.budget import Spending, spending
from crosskern.verification.judgement import judge
from crosskern.verification.pinning import Pin, run_pinned
from crosskern.verification.results import Result

Arrays: TypeAlias = tuple[Fitted, list[Array]]  # a case's inputs and expected outputs


@dataclass(frozen=True)
class Demands:
    """What the user asks of a run beside the tolerance, and no suite can."""

    strict: bool = False  # a warning is a failure
    plugin: Plugin | None = None
    budget: Budget = field(default_factory=Budget)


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
    demands: Demands = field(default_factory=Demands, kw_only=True)
    debug: tuple[str, ...] = field(default=(), kw_only=True)  # the suite as the user named it, then debug's options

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
        if self.debug and case and (exit_status == 1 or any(c.patterns for c in details.get("outputs", ()))):
            suite, *options = self.debug
            words = "crosskern", "debug", suite, "-t", self.target.name, "--case", case, *options
            names["debug_command"] = shlex.join(words)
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
        self._rules = Rules(suite, tensors, job.target.name, job.flags, job.demands.plugin)
        self._budget = suite.settings.budget.on(job.target.name, job.demands.budget)
        self._spent: dict[int, tuple[Spending, ...]] = {}  # by the id of a subject, which its checker keeps
        self._clock = time.monotonic()
        self._place = job.place()
        self._running: tuple[Startable, Runner] | None = None
        self._board_failure: BoardFailure | None = None  # which the remaining cases need not each wait for

    def fault(self, case: Case, stage: Stage, error: Exception, **details: Any) -> Result:
        details = {"seconds": self._lap(), "toolchain": self.toolchain} | details
        return self._job.fault(case.path.name, stage, error, **details)

    def read(self, case: Case) -> Arrays:
        return self._rules.inputs(case), self._suite.outputs(case, self._tensors.outputs)

    def check(
        self,
        subject: Startable,
        case: Case,
        arrays: Arrays | None = None,
        sizes: Sizes | None = None,
        pins: Callable[[], Sequence[Pin] | None] = lambda: None,
    ) -> Result:
        """`arrays` are the case's, if they have been read. `pins` gives its ties, if the subject can be stepped."""
        try:
            inputs, expected = arrays or self.read(case)
            self._rules.expectations(case, expected)  # rules that do not apply are not worth a run
            weaknesses = self._rules.weak_cases.get(case.path.name, ())  # found before a board is held
        except Exception as error:
            return self.fault(case, "import", error)
        if self._board_failure:
            return self.fault(case, "run", self._board_failure, **self._where())
        try:
            actual = retried(partial(self._attempt, subject, inputs.arrays, sizes))
        except Exception as error:
            self._board_failure = error if isinstance(error, BoardFailure) else None
            return self.fault(case, "run", error, **self._where())
        try:
            wanted, conversions = self._rules.fitted(case, inputs, expected, actual)
            found = judge(actual, wanted, bool(weaknesses))
            if found.may_be_flips and (located := pins()):
                pinned, flips = retried(partial(self._attempt_pinned, subject, inputs.arrays, located, actual))
                found = found.with_ties_put_back(judge(pinned, wanted, bool(weaknesses)), flips)
            elif found.may_be_flips and located is None and ties_of(case):
                found = found.allowing_for_flips(judge(actual, self._rules.after_flips(wanted), bool(weaknesses)))
        except Exception as error:
            return self.fault(case, "compare", error, **self._where())
        warnings, status = (*found.warnings, *weaknesses, *conversions), 0 if found.passed else 1
        findings: dict[str, Any] = {"outputs": found.outputs, "flips": found.flips, "warnings": warnings}
        details = {"unchecked": self._tensors.unchecked, "toolchain": self.toolchain, "seconds": self._lap()}
        result = self._job.result(case.path.name, "compare", status, **findings, **details, **self._where())
        spent = self._spent[id(subject)]
        return replace(result, exit_status=status or int(any(s.is_over for s in spent)), budget=spent, sizes=sizes)

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running[1].close()

    def _where(self) -> dict[str, Any]:
        return {"board": self._place.board, "emulated": self._place.is_emulated}

    def _attempt(self, subject: Startable, inputs: list[Array], sizes: Sizes | None) -> list[Array]:
        try:
            runner = self._started(subject)
            runner.reset()
            actual = runner.run(*inputs)
            if id(subject) not in self._spent:
                is_emulated = self._place.is_emulated
                self._spent[id(subject)] = spending(self._budget, runner, sizes, is_emulated, self._job.timeout)
        except RejectedInput as error:  # the case has expected outputs, so its reference took these inputs
            raise GeneratedCodeError(f"the code rejected the case's inputs: {error}") from None
        except BaseException:
            self.stop()  # the next attempt gets a new process
            raise
        return actual

    def _attempt_pinned(
        self, subject: Startable, inputs: list[Array], pins: Sequence[Pin], whole: list[Array]
    ) -> tuple[list[Array], int]:
        try:
            runner = self._started(subject)
            assert isinstance(runner, ProcessRunner)
            return run_pinned(runner, inputs, pins, whole)
        except BaseException:
            self.stop()
            raise

    def _started(self, subject: Startable) -> Runner:
        if not self._running or self._running[0] is not subject:
            self.stop()  # first, or it could hold the board that the next one waits for
            self._running = subject, subject.start(self._job.timeout, self._place)
        return self._running[1]

    def _lap(self) -> float:
        started, self._clock = self._clock, time.monotonic()
        return self._clock - started
