"""Checks each step against what it should compute from the inputs that it really had, which rules out drift."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from crosskern.compiler.layer_map import LayerMap
from crosskern.debugging.differences import Allowance, describe
from crosskern.debugging.findings import LayerStatus
from crosskern.debugging.stepping import StepFailure, Stepper
from crosskern.ir import kinds
from crosskern.ir.dtypes import Array
from crosskern.ir.graph import Node
from crosskern.ir.sizes import Symbol
from crosskern.lowering.plan import Store
from crosskern.sensitivity.bounds import Bounds, exactly

Start: TypeAlias = Callable[[], AbstractContextManager[Stepper]]  # starts a new process each time

# Added to the error bounds, since a processor may flush tiny values to zero or round a division differently.
_MARGIN = Allowance(rtol=2e-6, atol=1e-30)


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
    stop: int | None = None  # the step that crashed, or the first of its chain
    results: dict[str, Array] = field(default_factory=dict)  # on the reference's inputs, before they were replaced
    spoiled: set[str] = field(default_factory=set)  # the results that a faulty step went into


class Tracer:
    def __init__(self, layers: LayerMap, start: Start, inputs: list[Array], flags: Allowance) -> None:
        self._layers, self._start, self._given = layers, start, layers.start(inputs)
        self._allowance = Allowance(max(flags.rtol, _MARGIN.rtol), max(flags.atol, _MARGIN.atol))

    def run(self) -> Trace:
        return self._trace(None, {})

    def rerun(self, first: Trace, reference: Mapping[str, Array]) -> Trace:
        """Runs every layer on the reference's inputs, by replacing each stored tensor with the reference's."""
        return self._trace(first, reference)

    def _trace(self, first: Trace | None, reference: Mapping[str, Array]) -> Trace:
        layers, trace, spoiled = self._layers, Trace(), set[Node]()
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
                    value = stepper.read(store)
                    if spoiled.intersection(reads or _within(node)) or (first and store in first.wrong):
                        trace.postponed.add(store)
                        spoiled.add(node)
                    elif (not first or store in first.postponed) and (evidence := self._judge(store, value, trace)):
                        lasting = (latest[x] for x in reads if x in latest and not x.loops)
                        changed = [x for x in lasting if x.view.buffer is not store.view.buffer]
                        changed = [x for x in changed if stepper.read(x).tobytes() != trace.stored[x.node].tobytes()]
                        suspects += [] if store in trace.wrong else [(store, evidence, changed)]
                        trace.wrong.add(store)
                        spoiled.add(node)
                    for name in residents.get(store, ()):
                        home = layers.homes[name]
                        trace.results[name] = home.at(trace.sizes).read(value)
                        if node in spoiled:
                            trace.spoiled.add(name)
                        if name in layers.owners and stepper.replace(store, home, reference[name]):
                            value = home.at(trace.sizes).written(value, reference[name])
                            if home.is_whole:
                                spoiled.discard(node)
                    if node not in trace.stored or layers.first_store[node] is store:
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

    def _judge(self, store: Store, value: Array, trace: Trace) -> str:
        """Describes the values that are outside their error bounds. Returns an empty string if there are none."""
        reads = self._layers.reads[store]
        is_control = isinstance(store.node.kind, kinds.Control) and store.node not in reads
        if is_control or isinstance(store.node.kind, kinds.Loop) or not value.size:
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
