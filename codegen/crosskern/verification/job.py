"""One suite on one target."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crosskern.arrays import check_count, read_array
from crosskern.build.host import runs_natively
from crosskern.errors import InputError, classify
from crosskern.importers import Selection, convert, read_model, select
from crosskern.ir.dtypes import Shape
from crosskern.network import Built, build_files, project_files
from crosskern.runners.base import Runner
from crosskern.targets import Target
from crosskern.verification.compare import Comparison, compare
from crosskern.verification.results import Result, Stage
from crosskern.verification.settings import Overrides, Switches, tolerances
from crosskern.verification.suite import SETTINGS, Case, Suite, read_suite


@dataclass(frozen=True)
class Job:
    name: str
    folder: Path
    target: Target
    flags: Overrides
    switches: Switches
    timeout: float

    def fault(self, case: str, stage: Stage, error: Exception, seconds: float = 0.0) -> Result:
        error = classify(error)
        return self.result(case, stage, error.exit_status, message=str(error), log=error.log, seconds=seconds)

    def result(self, case: str, stage: Stage, exit_status: int, **details: Any) -> Result:
        emulated = not runs_natively(self.target)
        place: dict[str, Any] = {"suite": self.name, "target": self.target.name, "case": case}
        return Result(**place, stage=stage, exit_status=exit_status, emulated=emulated, **details)


def run_job(job: Job) -> list[Result]:
    """A result for every case, whatever goes wrong."""
    try:
        suite = read_suite(job.folder)
        run = _Run(job, suite, select_model(suite))
    except Exception as error:
        return [job.fault("", "import", error)]
    by_case = {result.case: result for result in run.results()}
    return [by_case[case.folder.name] for case in suite.cases]


def select_model(suite: Suite) -> Selection:
    return select(read_model(suite.model), suite.settings.inputs, suite.settings.outputs)


def case_files(case: Case, selection: Selection) -> tuple[list[Path], list[Path]]:
    inputs, outputs = case.files("input"), case.files("output")
    try:
        check_count("input", selection.inputs, len(inputs))
        check_count("output", selection.outputs, len(outputs))
    except InputError as error:
        raise InputError(f"{case.folder}: {error}; give each a file, or choose among them in {SETTINGS}") from None
    return inputs, outputs


class _Run:
    def __init__(self, job: Job, suite: Suite, selection: Selection) -> None:
        self.job, self.suite, self.selection = job, suite, selection
        table = suite.settings.tolerance
        self.general = [table, table.targets.get(job.target.name, Overrides())]
        self.own = self.output_tables()
        self.clock = time.monotonic()

    def output_tables(self) -> list[Overrides | None]:
        names = self.selection.outputs
        own: list[Overrides | None] = [None] * len(names)
        for key, table in self.suite.settings.tolerance.outputs.items():
            name = self.selection.model.full_name(key)
            if name not in names and key not in map(str, range(len(names))):
                raise InputError(
                    f"{self.suite.folder / SETTINGS}: tolerance.outputs has {key!r}, but the outputs are {list(names)}"
                )
            own[names.index(name) if name in names else int(key)] = table
        return own

    def lap(self) -> float:
        started, self.clock = self.clock, time.monotonic()
        return self.clock - started

    def results(self) -> Iterator[Result]:
        """Cases whose inputs have the same shapes share a build."""
        groups: dict[tuple[Shape, ...], list[Case]] = defaultdict(list)
        for case in self.suite.cases:
            try:
                groups[tuple(read_array(path).shape for path in case_files(case, self.selection)[0])].append(case)
            except Exception as error:
                yield self.job.fault(case.folder.name, "import", error, self.lap())
        for shapes, cases in groups.items():
            stage: Stage = "import"
            try:
                graph = convert(self.selection, dict(zip(self.selection.inputs, shapes, strict=True)))
                stage = "generate"
                files = project_files(graph, self.job.target, self.suite.settings.options(self.job.switches))
                stage = "build"
                built = build_files(graph, self.job.target, files)
            except Exception as error:
                yield from (self.job.fault(case.folder.name, stage, error, self.lap()) for case in cases)
            else:
                yield from self.run_cases(built, cases)

    def run_cases(self, built: Built, cases: list[Case]) -> Iterator[Result]:
        runner = None
        with ExitStack() as running:
            for case in cases:
                try:
                    runner = runner or running.enter_context(built.start(self.job.timeout))
                    outputs = self.check(runner, case)
                except Exception as error:
                    running.close()  # the next case gets a new process
                    runner = None
                    yield self.job.fault(case.folder.name, "run", error, self.lap())
                else:
                    status = 0 if all(output.passed for output in outputs) else 1
                    yield self.job.result(case.folder.name, "compare", status, outputs=outputs, seconds=self.lap())

    def check(self, runner: Runner, case: Case) -> tuple[Comparison, ...]:
        inputs, expected = ([read_array(path) for path in paths] for paths in case_files(case, self.selection))
        runner.reset()
        actual = runner.run(*inputs)
        rules = tolerances([output.dtype for output in runner.outputs], self.general, self.own, self.job.flags)
        return tuple(compare(*parts) for parts in zip(actual, expected, rules, self.selection.outputs, strict=True))
