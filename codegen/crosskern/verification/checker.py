"""A job's cases, for anything that has to be made ready for the shapes of their inputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from crosskern.ir.dtypes import Array, Shape
from crosskern.verification.job import Arrays, Job, Startable, Tensors, Trial
from crosskern.verification.results import Result, Stage
from crosskern.verification.suite import Case, Suite

Ready = TypeVar("Ready", bound=Startable)


class ShapedChecker(ABC, Generic[Ready]):
    """Cases whose inputs have the same shapes share a build."""

    def __init__(self, job: Job, suite: Suite, tensors: Tensors) -> None:
        self._job, self._suite, self.tensors, self.trial = job, suite, tensors, Trial(job, suite, tensors)
        self._stage: Stage = "import"
        self._ready: dict[tuple[Shape, ...], Ready | tuple[Stage, Exception]] = {}

    @abstractmethod
    def _prepare(self, inputs: Sequence[Array]) -> Ready:
        """It keeps `_stage` current, for the result of a fault."""

    def ordered(self, cases: Sequence[Case]) -> Sequence[Case]:
        return cases if self.tensors.is_static else sorted(cases, key=self._shapes)

    def prepare(self, case: Case) -> tuple[Ready, Arrays] | Result:
        """A result if the case cannot be run."""
        try:
            arrays = self.trial.read(case)  # a case that cannot be judged is not worth a build
        except Exception as error:
            return self.trial.fault(case, "import", error)
        shapes = tuple(array.shape for array in arrays[0])
        if shapes not in self._ready:
            self.stop()  # nobody should wait for a board while this builds
            self._stage = "import"
            try:
                self._ready[shapes] = self._prepare(arrays[0])
            except Exception as error:
                self._ready[shapes] = self._stage, error
        ready = self._ready[shapes]
        return self.trial.fault(case, *ready) if isinstance(ready, tuple) else (ready, arrays)

    def check(self, case: Case) -> Result:
        prepared = self.prepare(case)
        return prepared if isinstance(prepared, Result) else self.trial.check(prepared[0], case, prepared[1])

    def stop(self) -> None:
        self.trial.stop()

    def _shapes(self, case: Case) -> list[Shape]:
        try:
            return [array.shape for array in self._suite.inputs(case, self.tensors.inputs)]
        except Exception:  # `check` reports it
            return []
