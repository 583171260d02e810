"""Runs the cases of a job on a runner, and turns what happens into results."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Protocol, TypeAlias

from crosskern.build.host import compiler_title
from crosskern.build.sizes import Sizes
from crosskern.compare import Verdict
from crosskern.compare.history import Recorder
from crosskern.compare.weakness import Expectations
from crosskern.errors import BoardFailure, CrosskernError, EnvironmentFailure, GeneratedCodeError, RejectedInput, Stage
from crosskern.ir.dtypes import Array
from crosskern.options import Budget
from crosskern.runners.base import Runner
from crosskern.runners.channel import Place, retried
from crosskern.runners.process import ProcessRunner
from crosskern.suites.fitting import Fitted
from crosskern.suites.rules import Rules, Tensors
from crosskern.suites.sequences import Steps
from crosskern.suites.suite import Case, FolderCase, Suite, sequence_of, ties_of
from crosskern.targets import Target
from crosskern.verification.budget import Spending, instructions_spent, spending
from crosskern.verification.job import Job
from crosskern.verification.judgement import allowing_for_flips, judge, judge_step, may_be_flips, with_ties_put_back
from crosskern.verification.pinning import Pin, run_pinned
from crosskern.verification.results import Result

Arrays: TypeAlias = tuple[Fitted, list[Array]]  # a case's inputs and expected outputs
_REPLAYED = 3  # steps


def toolchain(target: Target) -> str:
    """The compiler's name and version. It is empty if the compiler does not answer; building then says why."""
    try:
        return compiler_title(target)
    except EnvironmentFailure:
        return ""


class Startable(Protocol):
    def start(self, timeout: float, place: Place) -> Runner: ...


class Trial:
    """Turns the cases of a job's suite into results. A runner, and so a board, is held from `check` to `stop`."""

    def __init__(self, job: Job, suite: Suite, tensors: Tensors) -> None:
        self.toolchain = ""  # for whoever builds to set
        self._job, self._tensors = job, tensors
        self._rules = Rules(suite, tensors, job.settings_name, job.options.tolerance, job.options.plugin_source)
        self._budget = suite.settings.budget.on(job.settings_name, job.options.budget)
        self._spent: dict[int, tuple[Spending, ...]] = {}  # by the id of a subject, which its checker keeps
        self._can_reset: set[int] = set()  # likewise, those whose reset has been tried
        self._clock = time.monotonic()
        self._place = job.place()
        self._running: tuple[Startable, Runner] | None = None
        self._level = ""  # that the last runner picked
        self._stage: Stage = "run"
        self._recorder: Recorder | None = None  # of the current case, if it is a sequence
        self._board_failure: BoardFailure | None = None  # which the remaining cases need not each wait for

    def fault(self, case: Case, stage: Stage, error: Exception, **details: Any) -> Result:
        details = {"seconds": self._lap(), "toolchain": self.toolchain} | details
        return self._job.fault(case.path.name, stage, error, **details)

    def read(self, case: Case) -> Arrays:
        return self._rules.arrays(case)

    def check(
        self,
        subject: Startable,
        case: Case,
        arrays: Arrays | None = None,
        sizes: Sizes | None = None,
        pins: Callable[[str], Sequence[Pin] | None] = lambda level: None,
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
        self._stage, self._recorder = "run", None
        try:
            measure = partial(self._attempt, subject, case, inputs.arrays, sizes)
            if sequence := sequence_of(case):
                found, conversions = retried(partial(self._attempt_sequence, subject, sequence))
                spent = retried(measure)[1] if self._budget != Budget() else ()
            else:
                actual, spent = retried(measure)
                self._stage = "compare"
                wanted, conversions = self._rules.fitted(case, inputs, expected, actual)
                found = self._verdict(subject, case, inputs.arrays, actual, wanted, pins, bool(weaknesses))
        except Exception as error:
            self._board_failure = error if isinstance(error, BoardFailure) else None
            history = self._recorder.broken_off() if self._recorder and isinstance(error, GeneratedCodeError) else None
            return self.fault(case, self._stage, error, sequence=history, **self._where())
        if self._tensors.is_stateful is None and self._running and self._running[1].has_state:
            weaknesses += self._rules.idle_state
        warnings, status = (*found.warnings, *weaknesses, *conversions), 0 if found.passed else 1
        findings: dict[str, Any] = {"outputs": found.comparisons, "flips": found.flips, "warnings": warnings}
        findings["sequence"] = self._recorder and self._recorder.history
        details = {"unchecked": self._tensors.unchecked, "toolchain": self.toolchain, "seconds": self._lap()}
        result = self._job.result(case.path.name, "compare", status, **findings, **details, **self._where())
        return replace(result, exit_status=status or int(any(s.is_over for s in spent)), budget=spent, sizes=sizes)

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running[1].close()

    def _where(self) -> dict[str, Any]:
        return {"board": self._place.board, "emulated": self._place.is_emulated, "level": self._level}

    def _verdict(
        self,
        subject: Startable,
        case: Case,
        inputs: list[Array],
        actual: list[Array],
        wanted: Expectations,
        pins: Callable[[str], Sequence[Pin] | None],
        is_weak: bool,
    ) -> Verdict:
        if not may_be_flips(found := judge(actual, wanted, is_weak)):
            return found
        if located := pins(self._level):
            pinned, flips = retried(partial(self._attempt_pinned, subject, inputs, located, actual))
            return with_ties_put_back(found, judge(pinned, wanted, is_weak), flips)
        if located is None and ties_of(case):
            return allowing_for_flips(found, judge(actual, self._rules.after_flips(wanted), is_weak))
        return found

    def _attempt(
        self, subject: Startable, case: Case, inputs: list[Array], sizes: Sizes | None
    ) -> tuple[list[Array], tuple[Spending, ...]]:
        """Runs the case, or its first step, and measures what the budget limits."""
        with _blamed_for_rejections(), self._started(subject) as runner:
            runner.reset()
            actual = runner.run(*inputs)
            if id(subject) not in self._spent:
                is_emulated, timeout = self._place.is_emulated, self._job.options.timeout
                self._spent[id(subject)] = spending(self._budget, runner, sizes, is_emulated, timeout)
            steps = self._rules.each_step(case)
            counted = instructions_spent(self._budget.max_instructions, runner, steps, self._job.counts_instructions)
        return actual, (*self._spent[id(subject)], *counted)

    def _attempt_sequence(self, subject: Startable, case: FolderCase) -> tuple[Verdict, list[str]]:
        """Returns the verdict, and the warnings of the first step whose arrays had to be converted."""
        steps = self._rules.steps(case)
        self._recorder = recorder = Recorder(steps.count)
        conversions = list[str]()
        with _blamed_for_rejections(), self._started(subject) as runner:
            for verdict, converted in self._steps(runner, case, steps):
                recorder.add(verdict)
                conversions = conversions or converted
            if recorder.verdict.passed and isinstance(runner, ProcessRunner) and id(subject) not in self._can_reset:
                self._check_reset(runner, case, steps)
                self._can_reset.add(id(subject))
        return recorder.verdict, conversions

    def _check_reset(self, runner: Runner, case: FolderCase, steps: Steps) -> None:
        """A new program needs no reset, so a suite of one sequence would never show that it is broken."""
        passed, self._recorder = self._recorder, Recorder(steps.count)
        for verdict, _ in islice(self._steps(runner, case, steps), _REPLAYED):
            if not verdict.passed:
                raise GeneratedCodeError(
                    f"the sequence passes once, but after a reset its step {self._recorder.done} is wrong; "
                    "the reset must put the whole state back to its start"
                )
            self._recorder.add(verdict)
        self._recorder = passed

    def _steps(self, runner: Runner, case: FolderCase, steps: Steps) -> Iterator[tuple[Verdict, list[str]]]:
        """Runs a sequence from a reset. Yields each step's verdict, and the warnings about its arrays."""
        rules = self._rules
        runner.reset()
        for step, (arrays, expected) in enumerate(zip(steps.inputs(), steps.outputs(), strict=True)):
            with _in_step(step):
                actual = runner.run(*(inputs := rules.fitted_inputs(arrays)).arrays)
                self._stage = "compare"
                wanted, converted = rules.fitted(case, inputs, expected, actual)
                verdict = judge_step(actual, wanted, rules.after_flips)
                self._stage = "run"
            yield verdict, converted

    def _attempt_pinned(
        self, subject: Startable, inputs: list[Array], pins: Sequence[Pin], whole: list[Array]
    ) -> tuple[list[Array], int]:
        with self._started(subject) as runner:
            assert isinstance(runner, ProcessRunner)
            return run_pinned(runner, inputs, pins, whole)

    @contextmanager
    def _started(self, subject: Startable) -> Iterator[Runner]:
        """Gives the subject's runner. After an error it is stopped, so that the next attempt gets a new process."""
        if not self._running or self._running[0] is not subject:
            self.stop()  # first, or it could hold the board that the next one waits for
            self._level = ""
            self._running = subject, subject.start(self._job.options.timeout, self._place)
        try:
            if self._job.has_levels and not self._level:
                assert isinstance(self._running[1], ProcessRunner)
                self._level = self._running[1].level()
            yield self._running[1]
        except RejectedInput:
            raise  # which leaves the runner sound
        except BaseException:
            self.stop()
            raise

    def _lap(self) -> float:
        started, self._clock = self._clock, time.monotonic()
        return self._clock - started


@contextmanager
def _blamed_for_rejections() -> Iterator[None]:
    try:
        yield
    except RejectedInput as error:  # the case has expected outputs, so its reference took these inputs
        raise GeneratedCodeError(f"the code rejected the case's inputs: {error}") from None


@contextmanager
def _in_step(step: int) -> Iterator[None]:
    try:
        yield
    except CrosskernError as error:
        error.args = (f"in step {step} of the sequence, {error}",)
        raise
