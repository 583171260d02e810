"""Draws the conclusion about a case from the verdicts of its layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from crosskern.compiler.layer_map import LayerMap
from crosskern.debugging.findings import FAULTS, LayerFinding, LayerStatus
from crosskern.debugging.float_model import ADVICE, is_quantised
from crosskern.debugging.kernels import Start
from crosskern.debugging.layers import Examination
from crosskern.debugging.ties import deciding_flip
from crosskern.ir.dtypes import Array
from crosskern.ir.evaluate import evaluate_from
from crosskern.ir.graph import ancestry

_CAUSES: tuple[LayerStatus, ...] = ("boundary flip", "reference differs", "undecided", "drift")
_SLOW_ERROR = (
    "The step passes when it starts from the reference's state. An update that is slightly wrong in every step looks "
    "the same: to find one, tighten --rtol and --atol."
)


@dataclass(frozen=True)
class Conclusion:
    verdict: LayerStatus
    culprit: LayerFinding | None = None
    notes: list[str] = field(default_factory=list)


def conclude(
    layers: LayerMap,
    seen: Examination,
    start: Start,
    inputs: list[Array],
    failing: Sequence[str],
    passes: Callable[[Sequence[Array]], bool],
) -> Conclusion:
    """Finds the cause of a case's differences.

    `failing` names the outputs that differ from the suite's. `passes` judges other outputs by the same rule.
    """
    findings, outputs = list(seen.findings.values()), [port.node for port in layers.graph.outputs]
    if faults := [finding for finding in findings if finding.verdict in FAULTS]:
        first = min(faults, key=lambda finding: finding.step or 0)
        return Conclusion(first.verdict, first)
    if seen.faults:  # in a step that belongs to no layer
        fault = seen.faults[0]
        return Conclusion(fault.verdict, notes=[f"The fault is in step {fault.step}.", *fault.evidence.splitlines()])
    before = set(ancestry([port.node for port in layers.graph.outputs if port.name in failing] or layers.graph.results))
    causes = [f for f in findings if f.verdict in _CAUSES and layers.tensors[f.tensor].node in before]
    cause = min(causes, key=lambda finding: finding.verdict == "drift", default=None)
    if not failing:
        return Conclusion(cause.verdict if cause else "agrees", cause)
    if layers.is_resumed and passes(evaluate_from(layers.known(inputs, seen.actual), outputs)):
        return Conclusion("drift", notes=[_SLOW_ERROR])
    known = layers.known(inputs, seen.expected)
    is_reproduced = passes(evaluate_from(known, outputs))
    if is_reproduced and cause and cause.verdict != "undecided":
        return Conclusion(cause.verdict, cause, _confirmation(layers, seen, start, passes))
    notes = [] if is_reproduced else ["The reference does not give the suite's expected outputs either."]
    if notes and layers.is_resumed and seen.reference.is_recomputed:
        notes.append("It started from the build's state, so the error may also have built up in earlier steps.")
    with start() as stepper:
        found = deciding_flip(layers, stepper, inputs, seen.stored, passes)
    if found:
        name, flip = found
        culprit = replace(seen.findings[name], verdict="boundary flip", flips=(flip,), flip_count=1)
        return Conclusion(
            "boundary flip", culprit, [*notes, "The case passes when that one value is rounded the other way."]
        )
    if not is_reproduced:
        if is_quantised(layers.graph) and ADVICE not in seen.reference.note:
            notes += [
                "The model is quantised, so it cannot match outputs that were recorded from the float model.",
                ADVICE,
            ]
        return Conclusion("expected differs", notes=notes)
    return Conclusion(cause.verdict if cause else "drift", cause or seen.findings.get(failing[0]))


def first_non_finite(seen: Examination) -> LayerFinding | None:
    """Returns the first layer with a NaN or an infinity that the reference lacks, or else the first with any.

    A mask, for example, is infinite in the reference too.
    """
    found = [finding for finding in seen.findings.values() if finding.non_finite]
    own = (f for f in found if f.non_finite > np.count_nonzero(~np.isfinite(seen.expected[f.tensor])))
    return next(own, found[0] if found else None)


def _confirmation(
    layers: LayerMap, seen: Examination, start: Start, passes: Callable[[Sequence[Array]], bool]
) -> list[str]:
    """Runs the case with the flipped values undone, and returns a note if it then passes."""
    flipped = {name: seen.expected[name] for name in seen.flipped if name in layers.owners}
    if flipped:
        with start() as stepper:
            if passes(stepper.outputs_with(flipped)):
                return ["The case passes when the flipped values are replaced with the reference's."]
    return []
