"""A job is one suite on one target. Each kind of thing that can be verified is a subclass, in `subjects`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

from crosskern.boards.choice import BoardChoice, open_place
from crosskern.build.host import is_emulated
from crosskern.errors import BoardFailure, ConnectionLost, InputError, Refusal, Stage, classify
from crosskern.importers.external import external_data
from crosskern.runners.channel import Place
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.suites.settings import Mark
from crosskern.suites.suite import Case, Suite, read_suite
from crosskern.targets import Target
from crosskern.verification.abilities import Abilities
from crosskern.verification.results import Result, described, strictly
from crosskern.verification.run_options import RunOptions


class Checker(Protocol):
    """Checks a job's cases, one at a time and in any order. `check` may follow `stop`."""

    def ordered(self, cases: Sequence[Case]) -> Sequence[Case]:
        """Puts the cases in the order that starts the fewest runners."""

    def check(self, case: Case) -> Result: ...

    def stop(self) -> None: ...


@dataclass(frozen=True)
class Dependencies:
    """The files that a job reads beside its suite's cases and settings, for sending it to another machine."""

    folder: Path
    paths: Sequence[Path]  # in that folder
    destination: str = "."  # of the folder over there, from the suite's copy
    settings: Mapping[str, Any] = field(default_factory=dict)  # what suite.toml must say to find them there
    others: Sequence["Dependencies"] = ()  # in other folders


@dataclass(frozen=True, eq=False)
class Job(ABC):
    """A job is plain data, so a child process, a Dask worker and pytest all run it alike."""

    name: str
    folder: Path
    target: Target | RuntimeTarget
    options: RunOptions = field(default_factory=RunOptions)
    variant: str = field(default="", kw_only=True)  # the label of its switches in the suite's matrix

    checks_generator: ClassVar[bool] = False  # what suite.toml expects of the generator applies to it

    @abstractmethod
    def open(self, suite: Suite) -> Checker: ...

    @abstractmethod
    def fitness(self, machine: Abilities) -> int:
        """Rates a machine for this job: 0 if it cannot do it, and otherwise the higher the better."""

    @abstractmethod
    def expected_failures(self, suite: Suite) -> Mapping[str, Mark]:
        """Returns the suite's expected failures that apply to this job."""

    @property
    def compiles_for(self) -> Target | None:
        """The target that it compiles the model for. Only such a job can be debugged, profiled or exported."""
        return None

    @property
    def is_emulated(self) -> bool:
        return False

    @property
    def settings_name(self) -> str:
        """The target whose settings in suite.toml apply."""
        return self.target.name

    @property
    def counts_instructions(self) -> bool:
        return False

    @property
    def can_offload(self) -> bool:
        return False

    @property
    def has_levels(self) -> bool:
        """Whether its code picks a level when it runs, which its results must then name."""
        return False

    @property
    def identity(self) -> tuple[object, ...]:
        """What decides its results beside its suite and its target. All the shards of a run must agree on it."""
        options = self.options
        plugin = options.plugin_source and options.plugin_source.digest
        given = (sorted(values.items()) for values in (options.tolerance.given, options.switches, options.budget))
        return type(self).__name__, *given, options.require_offload, options.strict, plugin, *options.sizing.arguments

    def dependencies(self, suite: Suite) -> Dependencies:
        """Lists the other files that the job reads, which by default are the model's."""
        model = suite.model
        if not (model.is_file() and os.access(model, os.R_OK)):
            raise InputError(f"cannot read the model {model}")
        paths = [model, *external_data(model)]
        if suite.settings.model is None:
            return Dependencies(self.folder, paths)
        return Dependencies(model.parent, paths, "../model", {"model": f"../model/{model.name}"})

    def moved_to(self, folder: Path) -> "Job":
        """The same job, on a copy of its suite and its dependencies."""
        return replace(self, folder=folder)

    def debug_command(self, case: str, target: str) -> str:
        return ""

    def run(self) -> list[Result]:
        """Gives a result for each case, or one for the suite if it cannot be read that far. It never raises."""
        try:
            suite = read_suite(self.folder)
            if self.is_whole(suite):
                return [self.check_whole(suite)]
            results = {case: self.skipped(suite, case.path.name) for case in suite.cases}
            if waiting := [case for case, result in results.items() if not result]:
                checker = self.open(suite)
                try:
                    results |= {case: self.as_expected(suite, checker.check(case)) for case in checker.ordered(waiting)}
                finally:
                    checker.stop()
        except Exception as error:
            return [self.fault("", "import", error)]
        return list(filter(None, results.values()))

    def is_whole(self, suite: Suite) -> bool:
        """Whether the job has one result, from `check_whole`, in place of one for each case."""
        return bool(suite.settings.expected_refusal) and (self.checks_generator or not suite.cases)

    def check_whole(self, suite: Suite) -> Result:
        return self.result("", "import", 0, expectation="skip", reason="the suite checks only the generator")

    def skipped(self, suite: Suite, case: str) -> Result | None:
        if self.board and self.board.failure:  # which target it would have been is not known
            return None
        reason = self._reason(suite.settings.skip, suite, case)
        return self.result(case, "import", 0, expectation="skip", reason=reason) if reason else None

    def as_expected(self, suite: Suite, result: Result) -> Result:
        """Applies the suite's expected failures. Only status 1, which blames the code, satisfies one.

        A warning fails a strict run only here, where it cannot be taken for the failure that was expected.
        """
        if not (reason := self._reason(self.expected_failures(suite), suite, result.case)):
            return strictly(result) if self.options.strict else result
        if result.exit_status == 1 and result.outputs and all(output.passed for output in result.outputs):
            return result  # it missed a budget or an offload, and a stricter run must not turn red into green
        status = {0: 1, 1: 0}.get(result.exit_status, result.exit_status)
        return replace(result, exit_status=status, expectation="failure", reason=reason)

    def _reason(self, marks: Mapping[str, Mark], suite: Suite, case: str) -> str:
        for mark in filter(None, (marks.get(self.settings_name), marks.get("all"))):
            if mark.covers(case, suite.settings.options(self.options.switches) if self.checks_generator else None):
                return mark.reason
        return ""

    @property
    def board(self) -> BoardChoice | None:
        return self.options.board_choice

    def place(self) -> Place:
        return open_place(self.board)

    def fault(self, case: str, stage: Stage, caught: Exception, **details: Any) -> Result:
        error = classify(caught)
        if isinstance(error, BoardFailure) and not isinstance(error, ConnectionLost):
            stage = "deploy"
        if isinstance(error, Refusal):
            error.reword("suite")
        return self.result(case, stage, error.exit_status, **described(error), **details)

    def result(self, case: str, stage: Stage, exit_status: int, **details: Any) -> Result:
        where = {"board": self.board.name} if self.board else {"emulated": self.is_emulated}
        names: dict[str, Any] = {"suite": self.name, "target": self.target.name, "case": case, "variant": self.variant}
        if case and (exit_status == 1 or any(output.patterns for output in details.get("outputs", ()))):
            names["debug_command"] = self.debug_command(case, details.get("level") or self.target.name)
        return Result(**names, stage=stage, exit_status=exit_status, **where | details)


@dataclass(frozen=True, eq=False)
class CodeJob(Job):
    """A job that runs machine code for a target: natively, under an emulator or on a board."""

    target: Target

    def fitness(self, machine: Abilities) -> int:
        name = self.target.name
        if self.board:
            return int(name in machine.compiled and bool(machine.reached(self.board, name)))
        return (name in machine.installed) + (name in machine.native)

    def expected_failures(self, suite: Suite) -> Mapping[str, Mark]:
        return suite.settings.expected_failure if self.checks_generator else {}

    @property
    def is_emulated(self) -> bool:
        return is_emulated(self.target)

    @property
    def settings_name(self) -> str:
        return self.target.base_name

    @property
    def counts_instructions(self) -> bool:
        return self.target.counts_instructions

    @property
    def can_offload(self) -> bool:
        return self.target.can_offload

    @property
    def has_levels(self) -> bool:
        return bool(self.target.levels)
