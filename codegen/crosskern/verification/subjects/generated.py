"""Verifies the code that is generated from a suite's model."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from crosskern.compiler.layer_map import LayerMap
from crosskern.importers import Binder, Model, Selection, read_model, select
from crosskern.importers.steps import quantisation_step
from crosskern.ir.dtypes import Array
from crosskern.network import Built, build_files, project_files
from crosskern.suites.fitting import declarations
from crosskern.suites.rules import Tensors
from crosskern.suites.suite import Case, Suite, ties_of
from crosskern.suites.ties import read_ties
from crosskern.targets import Target
from crosskern.verification.checker import ShapedChecker
from crosskern.verification.job import Job, toolchain
from crosskern.verification.pinning import Pin, locate


def select_model(suite: Suite, model: Model | None = None) -> Selection:
    """If suite.toml lists every input, the files follow its order."""
    selection = select(model or read_model(suite.model), suite.settings.inputs, suite.settings.outputs)
    listed = tuple(map(selection.model.full_name, suite.settings.inputs))
    return replace(selection, inputs=listed) if len(listed) == len(selection.inputs) else selection


def tensors_of(selection: Selection) -> Tensors:
    model, outputs = selection.model, selection.outputs
    steps = {name: quantisation_step(model, name) for name in outputs}
    declared = [model.declared.get(name) for name in selection.inputs]
    is_static = all(d and d.shape is not None and all(isinstance(extent, int) for extent in d.shape) for d in declared)
    return Tensors(
        selection.inputs, outputs, range(len(outputs)), model.full_name, steps, is_static, declarations(selection)
    )


class ModelChecker(ShapedChecker[Built]):
    def __init__(self, job: Job, suite: Suite, target: Target) -> None:
        self._target, self._selection = target, select_model(suite)
        super().__init__(job, suite, tensors_of(self._selection))
        self._binder, self._options = Binder(self._selection), suite.settings.options(job.switches)
        self._mapped: tuple[Built, LayerMap] | None = None

    def pins(self, ready: Built, case: Case, inputs: Sequence[Array]) -> list[Pin]:
        if not (ties := ties_of(case)):
            return []
        if not self._mapped or self._mapped[0] is not ready:
            shapes = self._binder.shapes(inputs)
            layers = self._binder.attempt(inputs, lambda bound: LayerMap(bound, shapes, self._target, self._options))
            self._mapped = ready, layers
        return locate(read_ties(ties), self._mapped[1])

    def _key(self, inputs: Sequence[Array]) -> Hashable:
        return self._binder.key(inputs)

    def _prepare(self, inputs: Sequence[Array]) -> Built:
        graph = self._binder.convert(inputs)
        self._stage = "generate"
        files = project_files(graph, self._target, self._options)
        self._stage = "build"
        self.trial.toolchain = self.trial.toolchain or toolchain(self._target)
        return build_files(graph, self._target, files)
