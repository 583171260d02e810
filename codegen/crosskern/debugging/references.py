"""Gets the reference values of layers from a runtime, the suite's files, another target or the NumPy evaluator."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from crosskern.compiler.layer_map import LayerMap
from crosskern.debugging.files import read_layers
from crosskern.debugging.stepping import StepFailure, Stepper
from crosskern.errors import GeneratedCodeError, InputError
from crosskern.ir.dtypes import Array, describe
from crosskern.ir.sizes import is_open
from crosskern.network import build, one_target
from crosskern.options.running import DEFAULT_TIMEOUT, RunnerOptions
from crosskern.options.switches import Options
from crosskern.runtimes.child import RuntimeRunner, input_infos
from crosskern.runtimes.registry import RuntimeTarget, reference_for, runtimes
from crosskern.suites.suite import Case
from crosskern.targets import TARGETS, Target

NUMPY, FILES, RUNTIME = "numpy", "files", "runtime"


@dataclass(frozen=True)
class Reference:
    title: str
    values: Mapping[str, Array]  # by tensor; some may be missing
    is_doubted: bool = False  # it is no more to be trusted than the code under test
    note: str = ""


class References:
    """Gives the reference for each case of one build.

    Without a name, it uses the case's files, or else the model's runtime, or else NumPy.
    """

    def __init__(
        self,
        name: str | None,
        layers: LayerMap,
        names: Sequence[str],
        options: Options,
        settings: RunnerOptions,
        timeout: float,
    ) -> None:
        self._name, self._layers, self._options = name, layers, options
        self.names = names  # of the tensors that are wanted
        self._timeout = max(timeout, DEFAULT_TIMEOUT)  # a short one is meant for a step that hangs
        self._runner: RuntimeRunner | None = None
        self._other: Target | RuntimeTarget | None = None
        self._note = ""
        if name in (None, RUNTIME):
            name = reference_for(layers.selection.model.path).name
        if name not in (choices := (RUNTIME, FILES, NUMPY, *runtimes(), "native", *TARGETS)):
            raise InputError(f"there is no reference {name!r}; choose from {', '.join(choices)}")
        if idle := [other for other in settings if other != name]:
            raise InputError(f"there is a runner option for {idle[0]}, which is not the reference; give --against")
        if name not in (FILES, NUMPY):
            self._other = one_target(name, None, settings)
        self._may_use_files = self._name == FILES or not (self._name or settings)

    def of(self, case: Case, inputs: list[Array]) -> Reference:
        if self._may_use_files and (found := self._files(case)):
            return found
        if self._name == FILES:
            raise InputError(f"{case.path} keeps no inner layers; make them with `crosskern record --layers`")
        if isinstance(self._other, Target):
            return self._peer(self._other, inputs)
        if self._other and not self._name and self._other.missing_package:
            self._note, self._other = self._other.missing_package, None
        if self._other:
            try:
                return self._runtime(self._other, inputs)
            except (InputError, GeneratedCodeError) as error:
                self.close()
                if self._name:
                    raise InputError(f"{error}; choose another reference, such as --against numpy", error.log) from None
                self._other, self._note = None, str(error)
        note = ""
        if self._note:
            note = "NumPy replaces the model's runtime, so the importer is not checked.\n"
            note += f"The runtime could not be used: {self._note}"
        return Reference("the NumPy evaluator", self._layers.completed(inputs, {}, self.names), note=note)

    def close(self) -> None:
        if self._runner:
            self._runner.close()
        self._runner = None

    def _files(self, case: Case) -> Reference | None:
        values = read_layers(case, list(self._layers.tensors), self.names)
        if not values or (not self._name and values.keys() <= set(self._layers.selection.outputs)):
            return None
        return Reference("the case's own files", self._fitted(values, str(case.path)))

    def _runtime(self, target: RuntimeTarget, inputs: list[Array]) -> Reference:
        selection = self._layers.selection
        positions = selection.model.positions  # a variable's later versions have none
        names = tuple(name for name in self.names if not positions or name in positions) or selection.outputs
        infos = tuple(input_infos(selection, inputs))
        if not self._runner or self._runner.inputs != infos:
            self.close()
            self._runner = RuntimeRunner(target, replace(selection, outputs=names), infos, self._timeout)
        self._runner.reset()
        values = dict(zip(names, self._runner.run(*inputs), strict=True))
        return Reference(self._runner.title or target.name, self._fitted(values, target.name))

    def _peer(self, target: Target, inputs: list[Array]) -> Reference:
        layers = self._layers.on(target, self._options)
        with build(layers.graph, target, self._options).start(self._timeout) as runner:
            try:
                values = Stepper(runner, layers, inputs).values()
            except StepFailure as failure:
                message = f"the reference {target.name} failed in step {failure.step}: {failure.error}; debug it first"
                raise GeneratedCodeError(message) from None
        return Reference(target.name, values, is_doubted=True)

    def _fitted(self, values: Mapping[str, Array], origin: str) -> dict[str, Array]:
        """Gives the values the model's shapes and types. Only axes of extent 1 and the width of a type may differ."""
        fitted = {}
        for name in filter(self._layers.tensors.__contains__, values):
            node, array = self._layers.tensors[name].node, values[name]
            extents = array.shape if array.ndim == node.rank else node.shape
            shape = tuple(theirs if is_open(n) else n for n, theirs in zip(node.shape, extents, strict=True))
            if np.squeeze(array).shape == tuple(extent for extent in shape if extent != 1):
                with suppress(TypeError), np.errstate(all="ignore"):
                    typed = array.astype(node.dtype)
                    if node.dtype.kind == array.dtype.kind == "f" or np.array_equal(typed, array):
                        fitted[name] = typed.reshape(shape)
            if name not in fitted:
                got, wanted = describe(array.dtype, array.shape), describe(node.dtype, node.shape)
                raise InputError(f"{origin} has {got} for {name!r}, which is {wanted} in this model")
        return fitted
