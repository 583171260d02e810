"""Verifies another runtime on a suite's model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from crosskern.arrays import TensorInfo
from crosskern.errors import CrosskernError
from crosskern.importers import Selection
from crosskern.ir.dtypes import Array
from crosskern.runners.channel import Place
from crosskern.runtimes.child import RuntimeRunner, input_infos
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.suites.suite import Case, Suite
from crosskern.verification.checker import ShapedChecker
from crosskern.verification.job import Job
from crosskern.verification.results import Result
from crosskern.verification.subjects.generated import select_model, tensors_of


@dataclass
class _Session:
    target: RuntimeTarget
    selection: Selection
    inputs: Sequence[TensorInfo]
    offload = sizes = None
    title: str = ""
    failure: CrosskernError | None = None  # to load the model, which is not tried for each case again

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


class RuntimeChecker(ShapedChecker[_Session]):
    def __init__(self, job: Job, suite: Suite, target: RuntimeTarget) -> None:
        self._target, self._selection = target, select_model(suite)
        super().__init__(job, suite, tensors_of(self._selection))

    def _prepare(self, inputs: Sequence[Array]) -> _Session:
        return _Session(self._target, self._selection, input_infos(self._selection, inputs))

    def check(self, case: Case) -> Result:
        """Loading the model is a runtime's build."""
        if isinstance(prepared := self.prepare(case), Result):
            return prepared
        session, arrays = prepared
        result = self.trial.check(session, case, arrays)
        return replace(result, toolchain=session.title, stage="build" if session.failure else result.stage)
