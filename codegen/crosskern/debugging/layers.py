"""Judges each layer, by comparing the reference with a normal run and with a run on the reference's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from crosskern.compiler.layer_map import LayerMap, Tensor
from crosskern.debugging.differences import cosine, describe, errors, worst
from crosskern.debugging.findings import Flip, LayerFinding, LayerStatus
from crosskern.debugging.kernels import Fault, Tracer
from crosskern.debugging.references import Reference
from crosskern.ir.c_calls import CCall
from crosskern.ir.dtypes import Array
from crosskern.ir.evaluate import evaluate_from
from crosskern.ir.graph import Node, Source, between
from crosskern.sensitivity.bounds import Bounds, Range, exactly, hull

_FLIPS_KEPT = 5
_ALL_RIGHT = "Every step computes what it should."


@dataclass(frozen=True)
class _Blame:
    verdict: LayerStatus
    detail: str
    step: int | None = None
    shown_in: str = ""  # the stored tensor whose figures stand for a fused layer
    flips: tuple[Flip, ...] = ()
    flip_count: int = 0


class Examination:
    """Runs one case and judges its layers.

    `findings` maps each tensor to its finding, operands first. `actual` and `expected` map it to its values, if
    it is stored or among the `names`.
    """

    def __init__(
        self, layers: LayerMap, tracer: Tracer, inputs: list[Array], reference: Reference, names: Sequence[str]
    ) -> None:
        self._layers, self.reference, self._allowance = layers, reference, tracer.layer_allowance
        self._shelf = tracer.shelf
        self.expected = layers.completed(inputs, reference.values, names)
        self._sizes = layers.sizes(inputs, self.expected)
        run = tracer.run(() if reference.is_doubted else reference.values)
        self._rerun = tracer.rerun(run, self.expected)
        self.stored = layers.observed(run.stored, run.sizes)
        self.actual = layers.completed(inputs, self.stored, names)
        self.faults = sorted([*run.faults, *self._rerun.faults], key=lambda fault: fault.step)
        self._stop = run.stop
        self._blames: dict[Source, _Blame] = {}
        for fault in self.faults:
            self._blame_step(fault)
        self._start = {node: exactly(value) for node, value in layers.start(inputs).items()}
        self._earlier: dict[Node, str] = dict.fromkeys(self._start, "")  # the stored tensors that have been judged
        # The nodes that a fault or a flip has reached.
        self._spoiled: set[Node] = set()
        self._after_fault = {store.node for store in run.wrong | run.postponed | self._rerun.wrong}
        self.flipped: list[str] = []
        verdicts = {name: self._judge(layers.tensors[name]) for name in self.stored}
        self.findings = {name: self._finding(tensor, verdicts.get(name)) for name, tensor in layers.tensors.items()}

    def _blame_step(self, fault: Fault) -> None:
        layers, layer = self._layers, self._layers.main_layer(fault.store)
        stores = {name: layers.first_store[site.stored] for name, site in layers.sites.items()}
        results = (name for name, s in stores.items() if s.steps.stop > fault.step and layer in layers.layers[s])
        self._blames.setdefault(layer, _Blame(fault.verdict, fault.evidence, fault.step, next(results, "")))

    def _judge(self, tensor: Tensor) -> LayerStatus:
        """Returns a tensor's verdict, and blames the layer that causes it, which may be fused into the same step."""
        name, actual, expected = tensor.name, self.stored[tensor.name], self.expected[tensor.name]
        self._shelf.release()
        nodes = between(tensor.node, self._earlier)
        given = {node: self._earlier[node] for node in nodes if node in self._earlier}
        is_spoiled = self._layers.sites[name].stored in self._after_fault or not self._spoiled.isdisjoint(given)
        is_spoiled |= self._judge_rerun(tensor, nodes, given)
        verdict: LayerStatus = "agrees" if name in self.reference.values else "unchecked"
        if actual.shape != expected.shape:
            verdict = "inherited"
            if not is_spoiled:
                evidence = f"Its shape is {list(actual.shape)}, and the reference's is {list(expected.shape)}."
                self._blames.setdefault(tensor.layer, _Blame("undecided", f"{evidence}\n{_ALL_RIGHT}"))
            self._spoiled.add(tensor.node)
        elif (is_wrong := self._allowance.exceeded(actual, expected)).any():
            is_spoiled = is_spoiled or self._judge_flips(tensor, given, is_wrong)
            verdict = "inherited" if is_spoiled else "drift"
            if is_spoiled:
                self._spoiled.add(tensor.node)
        self._earlier.setdefault(tensor.node, name)
        return verdict

    def _judge_rerun(self, tensor: Tensor, nodes: list[Node], given: Mapping[Node, str]) -> bool:
        """Returns whether a layer is wrong on the reference's inputs, though its steps compute what the plan says."""
        name, expected, has = tensor.name, self.expected[tensor.name], self.reference.values
        result = self._rerun.results.get(name)
        if result is None or result.shape != expected.shape or name in self._rerun.spoiled:
            return False
        if not self._allowance.exceeded(result, expected).any():
            return False
        known = {node: exactly(self.expected[x]) if x else self._start[node] for node, x in given.items()}
        in_c = self._c_function(tensor)  # its rounding is unknown, so the allowance alone decides
        leeway = np.zeros(()) if in_c else self._bounds(tensor, known).leeway(expected)
        is_wrong = self._allowance.exceeded(result, expected, leeway)
        if not is_wrong.any():
            return False
        evidence = ["It was run again on the reference's inputs.", describe(result, expected, is_wrong)]
        store = self._layers.first_store[self._layers.homes[name].stored]
        layer = self._layers.main_layer(store) if name in self._layers.owners else tensor.layer
        verdict: LayerStatus = "wrong kernel"
        if name in has and (lacked := [x for x in given.values() if x and x not in has]):
            layer, verdict = tensor.layer, "undecided"
            evidence = [
                describe(result, expected, is_wrong),
                _ALL_RIGHT,
                f"The reference has no values for the input {lacked[0]!r}, so the cause may be earlier.",
            ]
        elif self.reference.has_own_state and any(x.node in given for x in self._layers.graph.states):
            layer, verdict = tensor.layer, "undecided"
            evidence = [evidence[1], _ALL_RIGHT, "The reference does not show its state, so the cause may be earlier."]
        elif in_c:
            evidence.append(f"It calls the plug-in's C function {in_c}, so look there first.")
        elif not (misread := self._first_misread(nodes, known)):
            evidence.append("NumPy agrees with the reference, so one of the generator's rewrites changed the layer.")
        elif self.reference.is_doubted or any(_has_nan(x.low) for x in known.values()):  # runtimes differ on NaN
            layer, verdict = misread, "reference differs"
            evidence.append(f"NumPy agrees with this build, and not with {self.reference.title}.")
        else:
            layer = misread
            evidence.append("The code computes the layer as crosskern reads it in the model.")
            evidence.append("So the reference has other weights, or it gives the operator another meaning.")
        self._blames.setdefault(layer, _Blame(verdict, "\n".join(evidence), shown_in=name))
        return True

    def _c_function(self, tensor: Tensor) -> str:
        """Names a C function of the user's between the earlier tensors and this one, if there is any."""
        nodes = (x for x in between(tensor.node, self._earlier) if x not in self._earlier)
        return next((x.kind.function for x in nodes if isinstance(x.kind, CCall)), "")

    def _bounds(self, tensor: Tensor, known: Mapping[Node, Range]) -> Bounds:
        return Bounds(tensor.node, known, False, self._sizes)

    def _first_misread(self, nodes: list[Node], given: Mapping[Node, Range]) -> Source | None:
        """Returns the first layer among the nodes for which the imported graph does not give the reference's value."""
        known, inside = dict(given), set(nodes)
        start = {node: x.low for node, x in self._start.items()}
        for name, tensor in self._layers.tensors.items():
            if tensor.node in inside and name in self.reference.values:
                (own,) = evaluate_from(
                    {node: x.low for node, x in known.items()} | start, [tensor.node], None, self._sizes
                )
                value = self.expected[name]
                if self._allowance.exceeded(own, value, self._bounds(tensor, known).leeway(value)).any():
                    return tensor.layer
                known[tensor.node] = exactly(value)
        return None

    def _judge_flips(self, tensor: Tensor, given: Mapping[Node, str], is_wrong: Array) -> bool:
        """Returns whether every wrong value comes from a flip at a rounding boundary."""
        actual, expected = self.stored[tensor.name], self.expected[tensor.name]
        if any(x and self.stored[x].shape != self.expected[x].shape for x in given.values()):
            return False
        if self._c_function(tensor):
            return False
        known = {
            node: hull([self.stored[x], self.expected[x]], node.dtype) if x else self._start[node]
            for node, x in given.items()
        }
        bounds = self._bounds(tensor, known)
        if bounds.range.origin is not None and not bounds.range.origin[is_wrong].all():
            return False
        found = [(i, c) for i in worst(actual, expected, is_wrong, _FLIPS_KEPT) if (c := bounds.crossing(i))]
        if not found:
            return False
        flips = tuple(Flip(i, actual[i].item(), expected[i].item(), c.value, c.boundary) for i, c in found)
        blame = _Blame("boundary flip", "", None, tensor.name, flips, int(np.count_nonzero(is_wrong)))
        self.flipped.append(tensor.name)
        self._blames.setdefault(self._layers.layer_of(found[0][1].node) or tensor.layer, blame)
        return True

    def _finding(self, tensor: Tensor, verdict: LayerStatus | None) -> LayerFinding:
        layers, name, blame = self._layers, tensor.name, self._blames.get(tensor.layer)
        self._shelf.release()
        step, others = layers.step_of(tensor)
        if blame and blame.step is not None and layers.plan.steps:
            step, others = blame.step, layers.layers[layers.store_of(blame.step)]
        is_reached = self._stop is None or name in self.stored or (step is not None and step < self._stop)
        finding = LayerFinding(
            name=tensor.layer.layer,
            operator=tensor.layer.op,
            tensor=name,
            step=step,
            kernel="" if step is None else layers.plan.steps[step].name,
            verdict=verdict or ("fused" if is_reached else "not reached"),
            is_stored=name in layers.sites,
            fused_with=tuple(other.layer for other in layers.in_order(others) if other != tensor.layer),
        )
        if blame:
            finding = replace(
                finding, verdict=blame.verdict, detail=blame.detail, flips=blame.flips, flip_count=blame.flip_count
            )
        if not is_reached or finding.verdict == "crashed":
            return finding
        shown = blame.shown_in if blame and blame.shown_in in self.stored and name not in self.stored else name
        if shown not in self.actual:
            return finding
        finding = replace(finding, non_finite=int(np.count_nonzero(~np.isfinite(self.actual[shown]))))
        if shown not in self.reference.values:
            return finding
        actual, expected, rerun = self.actual[shown], self.expected[shown], self._rerun.results.get(shown)
        if actual.shape != expected.shape or not actual.size:
            return replace(finding, percent_incorrect=100.0 * (actual.shape != expected.shape))
        return replace(
            finding,
            max_error=float(errors(actual, expected).max()),
            percent_incorrect=100 * float(self._allowance.exceeded(actual, expected).mean()),
            cosine=cosine(actual, expected),
            rerun_max_error=None
            if rerun is None or rerun.shape != expected.shape
            else float(errors(rerun, expected).max()),
        )


def _has_nan(values: Array) -> bool:
    return values.dtype.kind == "f" and bool(np.isnan(values).any())
