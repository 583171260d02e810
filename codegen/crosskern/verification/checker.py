"""The checker for any subject that must be prepared, such as by a build, for each shape of its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Generic, Protocol, TypeVar

from crosskern.build.sizes import Sizes
from crosskern.emit import Offload
from crosskern.errors import Stage
from crosskern.ir.dtypes import Array, Shape
from crosskern.suites.rules import Tensors
from crosskern.suites.suite import Case, Suite
from crosskern.verification.job import Job
from crosskern.verification.pinning import Pin
from crosskern.verification.results import Result
from crosskern.verification.trial import Arrays, Startable, Trial


class Prepared(Startable, Protocol):
    @property
    def offload(self) -> Offload | None: ...

    @property
    def sizes(self) -> Sizes | None: ...


Ready = TypeVar("Ready", bound=Prepared)


class ShapedChecker(ABC, Generic[Ready]):
    """Cases whose inputs have the same shapes share a build."""

    def __init__(self, job: Job, suite: Suite, tensors: Tensors) -> None:
        self._job, self._suite, self.tensors, self.trial = job, suite, tensors, Trial(job, suite, tensors)
        self._stage: Stage = "import"
        self._told: Offload | None = None
        self._ready: dict[Hashable, Ready | tuple[Stage, Exception]] = {}

    @abstractmethod
    def _prepare(self, inputs: Sequence[Array]) -> Ready:
        """Makes the subject ready for these inputs. It keeps `_stage` up to date, which a fault's result names."""

    def _key(self, inputs: Sequence[Array]) -> Hashable:
        """Is equal for cases that can share a build. It may change once `_prepare` has learnt which inputs to bind."""
        return tuple(array.shape for array in inputs)

    def pins(self, ready: Ready, case: Case, inputs: Sequence[Array], level: str) -> list[Pin] | None:
        """Says where the build stores the case's ties, or returns None if it cannot be run a step at a time.

        `level` is the one that runs, for a target that has several.
        """
        return None

    def ordered(self, cases: Sequence[Case]) -> Sequence[Case]:
        return cases if self.tensors.is_static else sorted(cases, key=self._shapes)

    def prepare(self, case: Case) -> tuple[Ready, Arrays] | Result:
        """Reads the case and makes the subject ready for it. Returns a result if the case cannot be run."""
        try:
            arrays = self.trial.read(case)  # a case that cannot be judged is not worth a build
        except Exception as error:
            return self.trial.fault(case, "import", error)
        if (ready := self._ready.get(self._key(arrays[0].arrays))) is None:
            self.stop()  # nobody should wait for a board while this builds
            self._stage = "import"
            try:
                ready = self._prepare(arrays[0].arrays)
            except Exception as error:
                ready = self._stage, error
            self._ready[self._key(arrays[0].arrays)] = ready
        return self.trial.fault(case, *ready) if isinstance(ready, tuple) else (ready, arrays)

    def check(self, case: Case) -> Result:
        if isinstance(prepared := self.prepare(case), Result):
            return prepared
        ready, arrays = prepared
        result = self.trial.check(ready, case, arrays, ready.sizes, partial(self.pins, ready, case, arrays[0].arrays))
        return self._with_offload(result, ready.offload) if ready.offload else result

    def _with_offload(self, result: Result, offload: Offload) -> Result:
        result = replace(result, offload_percent=offload.percent, offload=None if offload is self._told else offload)
        self._told, required = offload, self._job.options.require_offload
        if required is None or offload.percent >= required or result.exit_status:
            return result
        share = f"{offload.offloaded_multiply_accumulates} of {offload.multiply_accumulates} multiply-accumulates"
        return replace(
            result, exit_status=1, message=f"{share} run on {offload.unit}, below the required {required:g}%"
        )

    def stop(self) -> None:
        self.trial.stop()

    def _shapes(self, case: Case) -> list[Shape]:
        try:
            return [array.shape for array in self._suite.inputs(case, self.tensors.inputs)]
        except Exception:  # `check` reports it
            return []
