"""Checks each step against what it should compute from the inputs that it really had, which rules out drift."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from crosskern.compiler.layer_map import LayerMap
from crosskern.debugging.differences import Allowance, describe
from crosskern.debugging.findings import LayerStatus
from crosskern.debugging.stepping import StepFailure, Stepper
from crosskern.ir import kinds
from crosskern.ir.c_calls import CCall
from crosskern.ir.dtypes import Array
from crosskern.ir.graph import Node
from crosskern.ir.sizes import Symbol
from crosskern.lowering.plan import Store
from crosskern.sensitivity.bounds import Bounds, exactly
from crosskern.system.shelf import Shelf

Start: TypeAlias = Callable[[], AbstractContextManager[Stepper]]  # starts a new process each time

# Added to the error bounds, since a processor may flush tiny values to zero or round a division differently.
_MARGIN = Allowance(rtol=2e-6, atol=1e-30)
_LARGE = 2**32  # multiply-accumulates


@dataclass(frozen=True)
class Fault:
    store: Store
    step: int
    verdict: LayerStatus
    evidence: str  # whole sentences, one on each line


@dataclass
class Trace:
    """The values and faults of one step-by-step run."""

    stored: dict[Node, Array] = field(default_factory=dict)
    sizes: Mapping[Symbol, int] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    wrong: set[Store] = field(default_factory=set)
    postponed: set[Store] = field(default_factory=set)  # not judged, since a fault had spoiled their inputs
    deferred: set[Store] = field(default_factory=set)  # not judged, since that is slow and the reference may clear them
    stop: int | None = None  # the step that crashed, or the first of its chain
    results: dict[str, Array] = field(default_factory=dict)  # on the reference's inputs, before they were replaced
    spoiled: set[str] = field(default_factory=set)  # the results that a faulty step went into


class Tracer:
    """`flags` is the tolerance that the user gave, and `allowance` that of a layer."""

    def __init__(
        self, layers: LayerMap, start: Start, inputs: list[Array], flags: Allowance, allowance: Allowance, shelf: Shelf
    ) -> None:
        self._layers, self._start, self._given, self.shelf = layers, start, layers.start(inputs), shelf
        self._allowance = Allowance(max(flags.rtol, _MARGIN.rtol), max(flags.atol, _MARGIN.atol))
        self.layer_allowance = allowance

    def run(self, trusted: Iterable[str]) -> Trace:
        """In a large model, the steps of the tensors for which a reference is `trusted` wait for the rerun."""
        layers = self._layers
        is_large = sum(step.multiply_accumulates for step in layers.plan.steps) > _LARGE
        homes = (layers.homes[name] for name in trusted if is_large and name in layers.owners)
        return self._trace(Trace(deferred={layers.first_store[x.stored] for x in homes if x.is_whole}), None, {})

    def rerun(self, first: Trace, reference: Mapping[str, Array]) -> Trace:
        """Runs every layer on the reference's inputs, by replacing each stored tensor with the reference's."""
        return self._trace(Trace(), first, reference)

    def _trace(self, trace: Trace, first: Trace | None, reference: Mapping[str, Array]) -> Trace:
        layers, spoiled = self._layers, set[Node]()
        latest: dict[Node, Store] = {}
        carried: dict[Node, tuple[Array, bool]] = {}  # into the next trip, and whether it is spoiled
        suspects: list[tuple[Store, str, list[Store]]] = []
        residents: dict[Store, list[str]] = {}
        for name in filter(reference.__contains__, layers.homes):
            residents.setdefault(layers.first_store[layers.homes[name].stored], []).append(name)
        try:
            with self._start() as stepper:
                for store in stepper.stores(first.stop if first else None):
                    node, reads, trace.sizes = store.node, layers.reads[store], stepper.sizes
                    if isinstance(node.kind, kinds.Loop):  # what it carries changes all at once
                        trace.stored |= {x: value for x, (value, _) in carried.items()}
                        spoiled.update(x for x, (_, is_spoiled) in carried.items() if is_spoiled)
                        carried = {}
                    value, names = self.shelf.kept(stepper.read(store)), residents.get(store, [])
                    if not first:
                        is_due = store not in trace.deferred
                    elif store in first.deferred:
                        owned = ((layers.homes[x].at(trace.sizes), reference[x]) for x in names if x in layers.owners)
                        is_due = not any(self._agree(home.read(value), expected) for home, expected in owned)
                    else:
                        is_due = store in first.postponed
                    if spoiled.intersection(reads or _within(node)) or (first and store in first.wrong):
                        trace.postponed.add(store)
                        spoiled.add(node)
                    elif is_due and (evidence := self._judge(store, value, trace)):
                        lasting = (latest[x] for x in reads if x in latest and not x.loops)
                        changed = [x for x in lasting if x.view.buffer is not store.view.buffer]
                        changed = [x for x in changed if stepper.read(x).tobytes() != trace.stored[x.node].tobytes()]
                        suspects += [] if store in trace.wrong else [(store, evidence, changed)]
                        trace.wrong.add(store)
                        spoiled.add(node)
                    for name in names:
                        home = layers.homes[name].at(trace.sizes)
                        trace.results[name] = home.read(value)
                        if node in spoiled:
                            trace.spoiled.add(name)
                        if name in layers.owners and stepper.replace(store, home, reference[name]):
                            value = self.shelf.kept(home.written(value, reference[name]))
                            if home.is_whole:
                                spoiled.discard(node)
                    if (
                        node not in trace.stored
                        or layers.first_store[node] is store
                        or isinstance(node.kind, kinds.Loop)
                    ):
                        trace.stored[node] = value
                    if store.becomes:
                        carried[store.becomes] = value, node in spoiled
                    latest[node] = store
        except StepFailure as failure:
            chain = layers.plan.chain_of(failure.step)
            trace.stop = chain.steps.start if chain else failure.step
            evidence = f"The step ends with this error: {failure.error}"
            trace.faults.append(Fault(layers.store_of(failure.step), failure.step, "crashed", evidence))
        trace.faults += [self._fault(*suspect) for suspect in suspects]
        return trace

    def _agree(self, actual: Array, expected: Array) -> bool:
        return actual.shape == expected.shape and not self.layer_allowance.exceeded(actual, expected).any()

    def _judge(self, store: Store, value: Array, trace: Trace) -> str:
        """Describes the values that are outside their error bounds. Returns an empty string if there are none."""
        reads = self._layers.reads[store]
        is_control = isinstance(store.node.kind, kinds.Control) and store.node not in reads
        # A user's C function has no known bounds, and is judged as a layer.
        if is_control or isinstance(store.node.kind, kinds.Loop | CCall) or not value.size:
            return ""
        known = {x: exactly(trace.stored[x]) for x in reads if x in trace.stored}
        if isinstance(store.node.kind, kinds.Input) and not known:
            known = {store.node: exactly(self._given[store.node])}
        allowed = Bounds(store.node, known, True, trace.sizes).range
        nearest = np.asarray(np.fmin(np.fmax(value, allowed.low), allowed.high))
        is_wrong = self._allowance.exceeded(value, nearest)
        if value.dtype.kind == "f":
            is_open = np.isnan(allowed.low) | np.isnan(allowed.high) | np.isinf(allowed.width)
            is_wrong &= ~is_open
            nearest = allowed.middle.astype(value.dtype)
        return describe(value, nearest, is_wrong) + _in_loops(store.node, trace.sizes) if is_wrong.any() else ""

    def _fault(self, store: Store, evidence: str, changed: list[Store]) -> Fault:
        """Blames the store's last step, unless another step has overwritten one of its inputs."""
        for victim in changed:
            with self._start() as stepper:
                step = stepper.overwriter(victim, store.steps.stop)
            if step is not None:
                whose = self._layers.main_layer(victim).layer
                text = f"It writes outside its own result, and overwrites the result of {whose!r}."
                return Fault(self._layers.store_of(step), step, "wrong kernel", text)
        text = f"{evidence}\nThat index is in the step's own layout.\n"
        text += "Rounding cannot explain this, given the inputs that the step had."
        return Fault(store, max(store.steps.stop - 1, 0), "wrong kernel", text)


def _within(node: Node) -> Sequence[Node]:
    """What a loop hands on to a result."""
    return node.operands[0].operands if isinstance(node.kind, kinds.Result) else ()


def _in_loops(node: Node, sizes: Mapping[Symbol, int]) -> str:
    if not node.loops:
        return ""
    trips = " of trip ".join(str(sizes[x]) for x in sorted(node.loops, key=lambda x: -x.number))
    layers = ", ".join(f"{source.layer!r} ({source.op})" for source in node.sources[-3:])
    return f"\nThat is in trip {trips} of the loop, counted from 0, in a step for {layers}."
