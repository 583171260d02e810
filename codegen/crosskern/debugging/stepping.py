"""Runs the binary under test a step at a time, and reads and writes its buffers in between."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from crosskern.compiler.layer_map import LayerMap, Site
from crosskern.errors import CrosskernError, GeneratedCodeError, RejectedInput
from crosskern.ir.dtypes import BOOL, UINT8, Array
from crosskern.ir.fixing import fixed_shape
from crosskern.ir.index import dense_strides
from crosskern.ir.sizes import Symbol
from crosskern.lowering.memory import Buffer, View
from crosskern.lowering.plan import Chain, Piece, Store
from crosskern.network.course import Course
from crosskern.runners.process import ProcessRunner


@dataclass
class StepFailure(Exception):
    """A step crashed, hung or rejected its operands, and the run is over."""

    step: int
    error: CrosskernError


class Stepper:
    """A chain runs as a whole. Its tensors are caught row by row, and it runs again if one of them is to change."""

    def __init__(self, runner: ProcessRunner, layers: LayerMap, inputs: Sequence[Array]) -> None:
        if runner.step_count != (calls := layers.plan.call(len(layers.plan.steps))):
            raise GeneratedCodeError(f"the build has {runner.step_count} steps, and its plan {calls}")
        self._runner, self._layers, self._plan, self._inputs = runner, layers, layers.plan, inputs
        self._copies: dict[Buffer, bytearray] = {}  # within a chain: whole buffers, as if its steps ran one by one
        self._changes: list[tuple[Store, Array]] = []  # that have been asked for within it

    def stores(self, stop: int | None = None) -> Iterator[Store]:
        """Starts a run, and pauses after the steps of each store that it makes. It ends before it needs step `stop`."""
        self._runner.begin(*self._inputs)
        self._copies, plan, position = {}, self._plan, 0
        self._course = course = Course(self._runner, plan, self._run_loop, self._layers.starting_sizes(self._inputs))
        for state in self._layers.graph.states if self._layers.is_resumed else ():
            if not self._is_unused((store := self._layers.first_store[state.node]).view.buffer):
                self.write(store, np.asarray(state.initial))
        following = {store.steps.stop: n + 1 for n, store in enumerate(plan.stores) if store.steps}
        while position < len(plan.stores):
            store = plan.stores[position]
            chain = plan.chain_of(store.steps.stop - 1)
            if stop is not None and (chain or store).steps.stop > stop:
                return
            if chain:
                stores = [*takewhile(lambda x: x.steps.stop <= chain.steps.stop, plan.stores[position:])]  # noqa: B023
                yield from self._in_chain(chain, stores)
                position += len(stores)
                continue
            is_made = course.holds(store.guards)
            for step in store.steps:
                self._run(step, plan.call(step))
            if is_made:
                yield store
            position = following[course.after(store.steps[-1])] if store.steps else position + 1

    def advance(self, inputs: Sequence[Array]) -> list[Array]:
        """Makes one whole run from the state that the last one left, and returns the new state."""
        self._runner.run(*inputs)
        stores = {state.node: self._layers.first_store[state.node] for state in self._layers.graph.states}
        sizes = {x: int(self.read(stores[x.source], {})) for node in stores for x in node.symbols}
        return [self.read(store, sizes) for store in stores.values()]

    @property
    def sizes(self) -> Mapping[Symbol, int]:
        return self._course.sizes

    def _run_loop(self, steps: range) -> None:
        self._run(steps.start, self._plan.call(steps.start), len(steps))

    def _in_chain(self, chain: Chain, stores: Sequence[Store]) -> Iterator[Store]:
        steps = (self._plan.steps[n] for n in chain.steps)
        touched = {buffer for step in steps for buffer in step.buffers} | {store.view.buffer for store in stores}
        kept = [b for b in touched if b.space in ("arena", "outputs") and b not in chain.windows.values()]
        before = {buffer: self._bytes(buffer, 0, buffer.size) for buffer in kept if not self._is_unused(buffer)}
        self._changes, applied = [], None
        for store in (*stores, None):
            if applied != len(self._changes):
                self._run_chain(chain, stores, before)
                applied = len(self._changes)
            if store:
                yield store
        self._copies = {}

    def _run_chain(self, chain: Chain, stores: Sequence[Store], before: Mapping[Buffer, bytearray]) -> None:
        for buffer, data in before.items() if self._changes else ():
            self._runner.write(*self._layers.address(buffer, 0), bytes(data))
        self._copies = {buffer: bytearray(buffer.nbytes) for buffer in chain.windows} | {
            buffer: data.copy() for buffer, data in before.items()
        }
        due = defaultdict(list)
        for store in (store for store in stores if store.view.buffer in self._copies):
            changed = [(self._positions(store.view), values) for one, values in self._changes if one is store]
            for piece in self._plan.pieces(store):
                due[piece.calls].append((store.view.buffer, piece, changed))
        first, last = self._plan.call(chain.steps.start), self._plan.call(chain.steps.stop)
        for done in range(first, last + 1):
            for catch in due[done]:
                self._catch(*catch)
            if done < last:
                self._run(chain.steps[(done - first) % len(chain.steps)], done)

    def _catch(self, buffer: Buffer, piece: Piece, changes: Sequence[tuple[Array, Array]]) -> None:
        """Copies a piece of a buffer that has just been computed, after making the changes that fall in it."""
        start, stop = piece.elements.start, piece.elements.stop
        data = self._bytes(piece.buffer, piece.start, stop - start)
        for positions, values in changes:
            inside = (start <= positions) & (positions < stop)
            np.frombuffer(data, buffer.dtype)[positions[inside] - start] = values[inside]
            self._runner.write(*self._layers.address(piece.buffer, piece.start), bytes(data))
        self._copies[buffer][start * buffer.dtype.itemsize : stop * buffer.dtype.itemsize] = data

    def values(self) -> dict[str, Array]:
        """Runs the model, and returns the value of every stored tensor."""
        stored = {s.node: self.read(s) for s in self.stores() if self._layers.first_store[s.node] is s}
        return self._layers.observed(stored, self.sizes)

    def outputs_with(self, changes: Mapping[str, Array]) -> list[Array]:
        """Runs the model, replacing the given tensors as soon as they are computed, and returns its outputs."""
        homes = [(self._layers.homes[name], values) for name, values in changes.items()]
        for store in self.stores():
            for home, values in homes:
                if self._layers.first_store[home.stored] is store:
                    self.replace(store, home, values)
        return self._runner.read_outputs()

    def replace(self, store: Store, site: Site, values: Array) -> bool:
        """Replaces a tensor that the store has just computed. Returns False if the run has given it another shape."""
        if fits := fixed_shape((site.views or [site.stored])[-1].shape, self.sizes) == values.shape:
            self.write(store, site.at(self.sizes).written(self.read(store), values))
        return fits

    def overwriter(self, victim: Store, stop: int) -> int | None:
        """Returns the first step before `stop` that changes a value after it was stored."""
        before = None
        for store in self.stores():
            if before is not None and self.read(victim).tobytes() != before:
                return store.steps.stop - 1
            if store is victim:
                before = self.read(victim).tobytes()
            if store.steps.stop >= stop:
                break
        return None

    def read(self, store: Store, sizes: Mapping[Symbol, int] | None = None) -> Array:
        view = store.view.fixed(self.sizes if sizes is None else sizes)
        if 0 in view.shape or (self._is_unused(view.buffer) and view.buffer not in self._copies):
            return self._layers.start(self._inputs).get(store.node, np.empty(view.shape, view.buffer.dtype))
        values = self._elements(view, self._covered(view))
        return np.asarray(values.view(UINT8) != 0) if values.dtype == BOOL else values.copy()

    def write(self, store: Store, values: Array) -> None:
        """Replaces the values of the store that has just been computed. The bytes between its elements are kept."""
        if not values.size:
            return
        view = store.view.fixed(self.sizes)
        if view.strides == dense_strides(view.shape) and view.buffer not in self._copies:
            self._runner.write(*self._layers.address(view.buffer, view.offset), values.tobytes())
            return
        data = self._covered(view)
        before = bytes(data)
        self._elements(view, data)[...] = values
        if view.buffer not in self._copies:
            self._runner.write(*self._layers.address(view.buffer, view.offset), bytes(data))
        elif data != before:
            self._changes.append((store, self._elements(view, data)))

    def _run(self, step: int, call: int, count: int = 1) -> None:
        try:
            self._runner.run_steps(call, call + count)
        except (GeneratedCodeError, RejectedInput) as error:
            raise StepFailure(step, error) from None

    def _is_unused(self, buffer: Buffer) -> bool:
        return buffer.space in ("arena", "state") and buffer not in self._plan.offsets

    def _bytes(self, buffer: Buffer, start: int, count: int) -> bytearray:
        return self._runner.read(*self._layers.address(buffer, start), count * buffer.dtype.itemsize)

    def _covered(self, view: View) -> bytearray:
        """The bytes from a view's first element to its last."""
        count = 1 + sum((extent - 1) * stride for extent, stride in zip(view.shape, view.strides, strict=True))
        if (copy := self._copies.get(view.buffer)) is None:
            return self._bytes(view.buffer, view.offset, count)
        return copy[view.offset * view.buffer.dtype.itemsize : (view.offset + count) * view.buffer.dtype.itemsize]

    @staticmethod
    def _positions(view: View) -> Array:
        return np.asarray(view.offset + np.tensordot(view.strides, np.indices(view.shape), 1))

    @staticmethod
    def _elements(view: View, data: bytearray) -> Array:
        dtype = view.buffer.dtype
        return np.ndarray(view.shape, dtype, data, strides=[stride * dtype.itemsize for stride in view.strides])
