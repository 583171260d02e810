"""Runs the binary under test a step at a time, and reads and writes its buffers in between."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from crosskern.compiler.layer_map import LayerMap
from crosskern.errors import CrosskernError, GeneratedCodeError, RejectedInput
from crosskern.ir.dtypes import BOOL, UINT8, Array
from crosskern.ir.graph import Node
from crosskern.lowering.memory import View
from crosskern.lowering.plan import Store
from crosskern.runners.process import ProcessRunner


@dataclass
class StepFailure(Exception):
    """A step crashed, hung or rejected its operands, and the run is over."""

    step: int
    error: CrosskernError


class Stepper:
    def __init__(self, runner: ProcessRunner, layers: LayerMap, inputs: Sequence[Array]) -> None:
        if runner.step_count != len(layers.plan.steps):
            raise GeneratedCodeError(f"the build has {runner.step_count} steps, and its plan {len(layers.plan.steps)}")
        self._runner, self._layers, self._plan, self._inputs = runner, layers, layers.plan, inputs

    def stores(self, stop: int | None = None) -> Iterator[Store]:
        """Starts a run, and pauses after each store's steps. It ends before a store that needs the step `stop`."""
        self._runner.begin(*self._inputs)
        for store in self._plan.stores:
            if stop is not None and store.steps.stop > stop:
                return
            for step in store.steps:
                self._run(step)
            yield store

    def values(self) -> dict[Node, Array]:
        """Runs the model, and returns the value of every stored node."""
        return {s.node: self.read(s) for s in self.stores() if self._layers.first_store[s.node] is s}

    def outputs_with(self, changes: Mapping[str, Array]) -> list[Array]:
        """Runs the model, replacing the given tensors as soon as they are computed, and returns its outputs."""
        homes = [(self._layers.homes[name], values) for name, values in changes.items()]
        for store in self.stores():
            for home, values in homes:
                if self._layers.first_store[home.stored] is store:
                    self.write(store, home.written(self.read(store), values))
        return self._runner.read_outputs()

    def overwriter(self, victim: Store, stop: int) -> int | None:
        """Returns the first step before `stop` that changes a value after it was stored."""
        for store in self.stores():
            if store is victim:
                break
        before = self.read(victim).tobytes()
        for step in range(victim.steps.stop, stop):
            self._run(step)
            if self.read(victim).tobytes() != before:
                return step
        return None

    def read(self, store: Store) -> Array:
        view = store.view
        if not store.node.size or self._is_unused(view):
            return self._layers.start(list(self._inputs)).get(store.node, np.empty(view.shape, view.buffer.dtype))
        values = self._elements(view, self._runner.read(*self._span(view)))
        return np.asarray(values.view(UINT8) != 0) if values.dtype == BOOL else values.copy()

    def write(self, store: Store, values: Array) -> None:
        """Replaces a store's values. The bytes between its elements, such as a border, are kept."""
        number, offset, size = self._span(store.view)
        data = self._runner.read(number, offset, size)
        self._elements(store.view, data)[...] = values
        self._runner.write(number, offset, bytes(data))

    def _run(self, step: int) -> None:
        try:
            self._runner.run_steps(step, step + 1)
        except (GeneratedCodeError, RejectedInput) as error:
            raise StepFailure(step, error) from None

    def _is_unused(self, view: View) -> bool:
        return view.buffer.space in ("arena", "state") and view.buffer not in self._plan.offsets

    def _span(self, view: View) -> tuple[int, int, int]:
        """Returns the runner's number for the buffer, and the offset and size in bytes that the view covers."""
        count = 1 + sum((extent - 1) * stride for extent, stride in zip(view.shape, view.strides, strict=True))
        return *self._layers.address(view), count * view.buffer.dtype.itemsize

    @staticmethod
    def _elements(view: View, data: bytearray) -> Array:
        dtype = view.buffer.dtype
        return np.ndarray(view.shape, dtype, data, strides=[stride * dtype.itemsize for stride in view.strides])
