"""Runs a runtime in a worker process, so that its crash or hang does not end crosskern."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from crosskern.arrays import TensorInfo, as_inputs
from crosskern.errors import CrosskernError, EnvironmentFailure, GeneratedCodeError, InputError
from crosskern.importers import Selection
from crosskern.importers.attempts import attempt
from crosskern.ir.dtypes import Array
from crosskern.ir.sizes import lowest
from crosskern.options.running import DEFAULT_TIMEOUT
from crosskern.runners.base import Runner
from crosskern.runners.channel import CLOSED, ended, timed_out
from crosskern.runtimes import host
from crosskern.runtimes.base import Runtime, RuntimeRequest
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.system.workers import Worker, WorkerLost


class RuntimeRunner(Runner):
    """`outputs` is empty until the first run, because only a run tells their types.

    It feeds each output that the user has tied to its input in the next run. `state` has those values.
    """

    def __init__(
        self,
        target: RuntimeTarget,
        selection: Selection,
        inputs: Sequence[TensorInfo],
        timeout: float = DEFAULT_TIMEOUT,
        bound: Mapping[int, Array] | None = None,
    ) -> None:
        target.check_format(selection.model.path)
        if target.missing_package:
            raise EnvironmentFailure(target.missing_package)
        self._target, self._timeout, self._bound = target, timeout, bound or {}
        self._lock, self._is_closed = threading.Lock(), False
        self._worker = Worker(has_log=True)
        try:
            try:
                self._call(partial(host.import_runtime, target), max(timeout, DEFAULT_TIMEOUT))
            except GeneratedCodeError as error:
                raise EnvironmentFailure(f"{error} while it was imported; reinstall it", error.log) from None
            self.load(selection, inputs)
        except BaseException:
            self.close()
            raise

    def load(self, selection: Selection, inputs: Sequence[TensorInfo]) -> None:
        """Replaces the model, which saves importing the runtime again."""
        self.inputs, self.outputs, self._selection, self._has_run = tuple(inputs), (), selection, False
        states = _state_infos(selection, inputs)
        self._first_state = self.state = {x.name: np.zeros(x.shape, x.dtype) for x in states}
        self._wanted = (
            *selection.outputs,
            *(x for x in dict.fromkeys(selection.state.values()) if x not in selection.outputs),
        )
        self._load((*inputs, *states))

    def has_loaded(self, selection: Selection, inputs: Sequence[TensorInfo]) -> bool:
        return (selection.outputs, tuple(inputs)) == (self._selection.outputs, self.inputs)

    def _load(self, inputs: tuple[TensorInfo, ...]) -> None:
        model, self._loaded = self._selection.model, inputs
        request = RuntimeRequest(model=model.path, inputs=inputs, outputs=self._wanted, options={})
        loading = partial(host.load_model, self._target, request, model.plugin)
        self.title, self.is_emulated, self._takes_open_axes = self._call(loading, self._timeout)

    def _fit(self, arrays: Sequence[Array]) -> None:
        """Loads the model again if the arrays have other shapes, as those of a state that grows do."""
        pairs = (zip(info.shape, x.shape, strict=True) for x, info in zip(arrays, self._loaded, strict=True))
        if all(old in (new, None) for pair in pairs for old, new in pair):
            return
        if self._has_run and self._selection.model.states:
            raise InputError(f"{self._target.name} would lose the model's state if the inputs' shapes changed")
        inputs = []
        for x, info in zip(arrays, self._loaded, strict=True):
            opened: Any = tuple(old if old == new else None for old, new in zip(info.shape, x.shape, strict=True))
            inputs.append(info._replace(shape=opened if self._takes_open_axes else x.shape))
        self._load(tuple(inputs))

    def _call(self, work: Callable[[], object], timeout: float) -> Any:
        if self._is_closed:
            raise InputError(CLOSED)
        try:
            result = self._worker.call(partial(host.serve, work), timeout)
        except WorkerLost as lost:
            raise (
                timed_out(timeout) if lost.status is None else ended(lost.status, lost.log, self._target.name)
            ) from None
        if isinstance(result, CrosskernError):
            result.log = self._worker.log() + result.log
            raise result
        return result

    def run(self, *arrays: ArrayLike) -> list[Array]:
        selection, names = self._selection, self._selection.outputs
        infos = input_infos(selection, [*map(np.asarray, arrays)]) if selection.dims else self.inputs
        with self._lock:
            inputs = [*map(np.array, as_inputs(infos, arrays, self._bound)), *self.state.values()]
            self._fit(inputs)
            self._has_run = True
            results = self._call(partial(host.run_model, self._target, len(self._wanted), inputs), self._timeout)
            self.state = {name: results[self._wanted.index(update)] for name, update in selection.state.items()}
        outputs: list[Array] = results[: len(names)]
        self.outputs = tuple(TensorInfo(name, y.dtype, y.shape) for name, y in zip(names, outputs, strict=True))
        return outputs

    def measure(self, function: Callable[[Runtime], float]) -> float:
        """Calls a picklable function with the runtime inside the worker, where no transfer adds to its time."""
        with self._lock:
            self._has_run = True
            return float(self._call(partial(host.use_model, self._target, function), self._timeout))

    def reset(self) -> None:
        with self._lock:
            if self._has_run and self._selection.model.states:
                self._load(self._loaded)
            self.state, self._has_run = self._first_state, False

    def close(self) -> None:
        self._is_closed = True
        self._worker.close()


def input_infos(selection: Selection, arrays: Sequence[Array]) -> list[TensorInfo]:
    """Describes each input as the model declares it, and fills the gaps from its array. The model is not converted."""
    infos = []
    for name, array in zip(selection.inputs, arrays, strict=True):
        declared, dtype, shape = selection.model.declared.get(name), array.dtype, array.shape
        if declared and declared.dtype is not None:
            dtype = declared.dtype
        if declared and declared.shape is not None:
            given = shape if len(shape) == len(declared.shape) else [1] * len(declared.shape)
            shape = tuple(n if isinstance(n, int) else m for n, m in zip(declared.shape, given, strict=True))
        infos.append(TensorInfo(name, dtype, shape))
    return infos


def _state_infos(selection: Selection, inputs: Sequence[TensorInfo]) -> list[TensorInfo]:
    if not selection.state:
        return []
    nodes = attempt(selection, {x.name: x.shape for x in inputs}).conversion.inputs
    if unknown := [name for name in selection.state if name not in nodes]:
        raise InputError(f"the state {unknown[0]!r} has a dynamic shape; give its dimensions under [dims]")
    return [TensorInfo(x, nodes[x].dtype, tuple(map(lowest, nodes[x].shape))) for x in selection.state]
