"""Verifies another runtime on a suite's model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from crosskern.arrays import TensorInfo
from crosskern.errors import CrosskernError
from crosskern.importers import Selection
from crosskern.ir.dtypes import Array
from crosskern.runners.channel import Place
from crosskern.runtimes.child import RuntimeRunner, input_infos
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.suites.model import tensors_of
from crosskern.suites.settings import Mark
from crosskern.suites.suite import Case, Suite
from crosskern.verification.abilities import Abilities
from crosskern.verification.checker import ShapedChecker
from crosskern.verification.job import Job
from crosskern.verification.results import Result


@dataclass(frozen=True, eq=False)
class RuntimeJob(Job):
    target: RuntimeTarget

    def open(self, suite: Suite) -> "_RuntimeChecker":
        return _RuntimeChecker(self, suite)

    def fitness(self, machine: Abilities) -> int:
        return int(self.target.name in machine.runtimes)

    def expected_failures(self, suite: Suite) -> Mapping[str, Mark]:
        """Those under `all` are the generator's known faults, which excuse no runtime."""
        return {name: mark for name, mark in suite.settings.expected_failure.items() if name != "all"}

    @property
    def identity(self) -> tuple[object, ...]:
        return *super().identity, sorted(self.target.options)


@dataclass
class _Session:
    target: RuntimeTarget
    selection: Selection
    inputs: Sequence[TensorInfo]
    offload = sizes = None
    title: str = ""
    failure: CrosskernError | None = None  # from loading the model, which is not tried again for each case

    def start(self, timeout: float, place: Place) -> RuntimeRunner:
        if self.failure:
            raise self.failure
        try:
            runner = RuntimeRunner(self.target, self.selection, self.inputs, timeout)
        except CrosskernError as error:
            self.failure = error
            raise
        self.title, place.is_emulated = runner.title, runner.is_emulated
        return runner


class _RuntimeChecker(ShapedChecker[_Session]):
    def __init__(self, job: RuntimeJob, suite: Suite) -> None:
        self._target, self._selection = job.target, job.options.select(suite)
        super().__init__(job, suite, tensors_of(self._selection))

    def _prepare(self, inputs: Sequence[Array]) -> _Session:
        return _Session(self._target, self._selection, input_infos(self._selection, inputs))

    def check(self, case: Case) -> Result:
        """A failure to load the model is reported as the stage `build`."""
        if isinstance(prepared := self.prepare(case), Result):
            return prepared
        session, arrays = prepared
        result = self.trial.check(session, case, arrays)
        return replace(result, toolchain=session.title, stage="build" if session.failure else result.stage)
