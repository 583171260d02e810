"""Verifies the code that is generated from a suite's model."""

from collections.abc import Sequence
from dataclasses import replace

from crosskern.importers import Model, Selection, convert, read_model, select
from crosskern.ir.dtypes import Shape
from crosskern.network import build_files, project_files
from crosskern.verification.job import Job, Start, Tensors, Trial, toolchain
from crosskern.verification.results import Result, Stage
from crosskern.verification.suite import Case, Suite


def select_model(suite: Suite, model: Model | None = None) -> Selection:
    """If suite.toml lists every input, the files follow its order."""
    selection = select(model or read_model(suite.model), suite.settings.inputs, suite.settings.outputs)
    listed = tuple(map(selection.model.full_name, suite.settings.inputs))
    return replace(selection, inputs=listed) if len(listed) == len(selection.inputs) else selection


class ModelChecker:
    """Cases whose inputs have the same shapes share a build."""

    def __init__(self, job: Job, suite: Suite) -> None:
        self._job, self._suite = job, suite
        self._selection = selection = select_model(suite)
        tensors = Tensors(selection.inputs, selection.outputs, range(len(selection.outputs)), selection.model.full_name)
        self._trial = Trial(job, suite, tensors)
        self._builds: dict[tuple[Shape, ...], Start | tuple[Stage, Exception]] = {}

    def ordered(self, cases: Sequence[Case]) -> Sequence[Case]:
        declared = [self._selection.model.declared.get(name) for name in self._selection.inputs]
        if all(d and d.shape is not None and all(isinstance(extent, int) for extent in d.shape) for d in declared):
            return cases
        return sorted(cases, key=self._shapes)

    def check(self, case: Case) -> Result:
        try:
            arrays = self._trial.read(case)  # a case that cannot be judged is not worth a build
        except Exception as error:
            return self._trial.fault(case, "import", error)
        shapes = tuple(array.shape for array in arrays[0])
        if shapes not in self._builds:
            self.stop()  # nobody should wait for a board while this builds
            self._builds[shapes] = self._build(shapes)
        build = self._builds[shapes]
        return self._trial.fault(case, *build) if isinstance(build, tuple) else self._trial.check(build, case, arrays)

    def stop(self) -> None:
        self._trial.stop()

    def _shapes(self, case: Case) -> list[Shape]:
        try:
            return [array.shape for array in self._suite.inputs(case, self._selection.inputs)]
        except Exception:  # `check` reports it
            return []

    def _build(self, shapes: tuple[Shape, ...]) -> Start | tuple[Stage, Exception]:
        target = self._job.target
        stage: Stage = "import"
        try:
            graph = convert(self._selection, dict(zip(self._selection.inputs, shapes, strict=True)))
            stage = "generate"
            files = project_files(graph, target, self._suite.settings.options(self._job.switches))
            stage = "build"
            self._trial.toolchain = self._trial.toolchain or toolchain(target)
            return build_files(graph, target, files).start
        except Exception as error:
            return stage, error
