"""Gets the reference values of layers from a runtime, the suite's files, another target or the NumPy evaluator."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, islice
from typing import TypeAlias

import numpy as np

from crosskern.compiler.layer_map import LayerMap
from crosskern.debugging.files import read_layers
from crosskern.debugging.float_model import ADVICE, are_float_files, is_code
from crosskern.debugging.moments import Moment
from crosskern.debugging.stepping import StepFailure, Stepper
from crosskern.errors import GeneratedCodeError, InputError
from crosskern.ir.dtypes import Array, describe
from crosskern.ir.sizes import is_open
from crosskern.network import build, one_target
from crosskern.options.running import DEFAULT_TIMEOUT, RunnerOptions
from crosskern.options.switches import Options
from crosskern.runtimes.child import RuntimeRunner, input_infos
from crosskern.runtimes.registry import RuntimeTarget, reference_for, runtimes
from crosskern.sensitivity import chance
from crosskern.suites.suite import Case
from crosskern.system.shelf import Shelf
from crosskern.targets import TARGETS, Target

NUMPY, FILES, RUNTIME = "numpy", "files", "runtime"
Earlier: TypeAlias = Callable[[int], Iterator[list[Array]]]  # yields a case's inputs, from this step on
_BATCH = 3 * 2**22  # values


@dataclass(frozen=True)
class Reference:
    title: str
    values: Mapping[str, Array]  # by tensor; some may be missing
    is_doubted: bool = False  # it is no more to be trusted than the code under test
    note: str = ""
    is_recomputed: bool = False  # by NumPy, from the inputs and the state that the build had
    has_own_state: bool = False  # its run started from a state that is not known, and may differ from the build's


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
        self._loaded: object = None
        self._note = ""
        self._position = 0  # the steps that the runtime has made since it was reset
        if name in (None, RUNTIME):
            name = reference_for(layers.selection.model.path).name
        if name not in (choices := (RUNTIME, FILES, NUMPY, *runtimes(), "native", *TARGETS)):
            advice = f". {ADVICE}" if "." in name or "/" in name else ""  # it is a model's path
            raise InputError(f"there is no reference {name!r}; choose from {', '.join(choices)}{advice}")
        if idle := [other for other in settings if other != name]:
            raise InputError(f"there is a runner option for {idle[0]}, which is not the reference; give --against")
        if name not in (FILES, NUMPY):
            self._other = one_target(name, None, settings)
        self._may_use_files = self._name == FILES or not (self._name or settings)

    @property
    def is_peer(self) -> bool:
        return isinstance(self._other, Target)

    def of(self, case: Case, moment: Moment, earlier: Earlier, shelf: Shelf) -> Reference:
        self._layers, inputs = moment.layers, moment.inputs
        if self._may_use_files and (found := self._files(case, moment.step, shelf)):
            found = self._without_chance(replace(found, has_own_state=not moment.has_their_state), inputs)
            if not are_float_files(self._layers, inputs, found.values):
                return found
            note = f"The model is quantised, and the case's layer files seem to be the float model's.\n{ADVICE}"
            if self._name == FILES:
                raise InputError(f"{case.path}: {note}")
            other = self._computed(case, moment, earlier, shelf)
            return replace(other, note=f"{other.note}\n{note}".strip())
        if self._name == FILES:
            raise InputError(f"{case.path} keeps no inner layers; make them with `crosskern record --layers`")
        return self._computed(case, moment, earlier, shelf)

    def _computed(self, case: Case, moment: Moment, earlier: Earlier, shelf: Shelf) -> Reference:
        inputs = moment.inputs
        if isinstance(self._other, Target):
            return self._peer(self._other, inputs)
        if self._other and not self._name and self._other.missing_package:
            self._note, self._other = self._other.missing_package, None
        if self._other:
            try:
                return self._without_chance(self._runtime(self._other, case, moment, earlier, shelf), inputs)
            except (InputError, GeneratedCodeError) as error:
                self.close()
                if self._name:
                    raise InputError(f"{error}; choose another reference, such as --against numpy", error.log) from None
                self._other, self._note = None, str(error)
        note = ""
        if self._note:
            note = "NumPy replaces the model's runtime, so the importer is not checked.\n"
            note += f"The runtime could not be used: {self._note}"
        values = self._layers.completed(inputs, {}, self.names)
        return Reference("the NumPy evaluator", values, note=note, is_recomputed=True)

    def close(self) -> None:
        if self._runner:
            self._runner.close()
        self._runner = None

    def _without_chance(self, reference: Reference, inputs: list[Array]) -> Reference:
        """Drops the values that random numbers change, since the reference drew others. NumPy then supplies them."""
        tensors, outputs = self._layers.tensors, self._layers.selection.outputs
        if not (drawn := chance.spreads(self._layers.graph, inputs, {x: tensors[x].node for x in reference.values})):
            return reference
        first = next(tensor.layer for name, tensor in tensors.items() if name in drawn)
        note = (
            f"Random numbers change {len(drawn)} tensor(s), from {first.op} {first.layer!r} on. No two runtimes draw "
            "the same numbers, so only NumPy has checked those."
        )
        if changed := [name for name in outputs if name in drawn]:
            note += f"\nThe output {changed[0]!r} is one of them, so it cannot match another runtime's. {chance.ADVICE}"
        return replace(reference, values={x: y for x, y in reference.values.items() if x not in drawn}, note=note)

    def _files(self, case: Case, step: int | None, shelf: Shelf) -> Reference | None:
        parts = (read_layers(case, list(self._layers.tensors), names, step) for names in self._batches(self.names))
        values = {name: shelf.kept(x) for part in parts for name, x in part.items()}
        if not values or (not self._name and values.keys() <= set(self._layers.selection.outputs)):
            return None
        return Reference("the case's own files", self._fitted(values, str(case.path)))

    def _runtime(self, target: RuntimeTarget, case: Case, moment: Moment, earlier: Earlier, shelf: Shelf) -> Reference:
        selection, values, inputs, step = self._layers.selection, dict[str, Array](), moment.inputs, moment.step or 0
        positions = selection.model.positions  # a variable's later versions have none
        names = [name for name in self.names if not positions or name in positions] or selection.outputs
        for batch in self._batches(names):
            if not (self._runner and self._loaded == (batch, case) and self._position <= step):
                self._start(target, batch, next(earlier(0)))
                self._loaded = batch, case
            assert self._runner
            for arrays in islice(earlier(self._position), step - self._position):
                self._runner.run(*arrays)
            self._position = step + 1
            values |= zip(batch, map(shelf.kept, self._runner.run(*inputs)), strict=True)
        assert self._runner
        title = self._runner.title or target.name
        return Reference(title, self._fitted(values, target.name), has_own_state=not moment.has_their_state)

    def _start(self, target: RuntimeTarget, names: Sequence[str], inputs: Sequence[Array]) -> None:
        selection = self._layers.selection
        wanted = replace(selection, outputs=tuple(names)), input_infos(selection, inputs)
        if not self._runner:
            self._runner = RuntimeRunner(target, *wanted, self._timeout)
        elif not self._runner.has_loaded(*wanted):
            self._runner.load(*wanted)
        self._runner.reset()
        self._position = 0

    def _batches(self, names: Sequence[str]) -> list[list[str]]:
        """Groups that fit in memory at once."""
        tensors = self._layers.tensors
        ends = accumulate(tensors[name].node.capacity if name in tensors else 0 for name in names)
        groups = groupby(zip(names, ends, strict=True), lambda pair: pair[1] // _BATCH)
        return [[name for name, _ in group] for _, group in groups]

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
                    typed = array.astype(node.dtype, copy=False)
                    if node.dtype.kind == array.dtype.kind == "f" or np.array_equal(typed, array):
                        fitted[name] = typed.reshape(shape)
            if name not in fitted:
                got, wanted = describe(array.dtype, array.shape), describe(node.dtype, node.shape)
                advice = f". {ADVICE}" if array.dtype.kind == "f" and is_code(node) else ""
                raise InputError(f"{origin} has {got} for {name!r}, which is {wanted} in this model{advice}")
        return fitted
