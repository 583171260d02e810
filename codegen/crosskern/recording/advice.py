"""Suggests the options that would make a recorded suite a better test."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from crosskern.importers import Selection
from crosskern.inputs import ranges
from crosskern.inputs.feed import Feed
from crosskern.ir.dtypes import Array
from crosskern.suites.rules import IDLE_STATE

_SATURATING = {"softmax", "sigmoid", "logistic", "argmax"}
_PASS_THROUGH = ranges.MOVES | {"quantize", "dequantize", "quantizelinear", "dequantizelinear"}


def idle_ties(selection: Selection, feed: Feed, inputs: Sequence[Array], outputs: Sequence[Array]) -> Iterator[str]:
    """Warns where the user means a stream, but a state that the model passes explicitly has not been tied."""
    free = {name: y for name, y in zip(selection.outputs, outputs, strict=True) if y.size > 1}
    flags: list[str] = []
    for name, x in zip(selection.inputs[::-1], inputs[::-1], strict=True):  # states come last on both sides
        output = next((key for key, y in reversed(free.items()) if (y.dtype, y.shape) == (x.dtype, x.shape)), "")
        if output and name in feed.recipes and (feed.given or name != selection.inputs[0]):
            flags.insert(0, f"--state {shlex.quote(f'{name}={output}')}")
            del free[output]
    mend = f"if the model passes its state from an output to an input, give {' '.join(flags) or '--state IN=OUT'}"
    if feed.spans and not selection.updates:
        yield f"the model keeps no state, so the steps are independent; {mend}"
    elif flags and any(len(each) > 1 or len(each[0].read().shape) > 1 for each in feed.given.values()):
        yield f"each run starts afresh, with seeded values for the inputs that have no file; {mend}"


def for_weak_cases(selection: Selection, weak: Mapping[str, Sequence[str]]) -> str:
    if {reason for reasons in weak.values() for reason in reasons} == {IDLE_STATE}:
        return "Leave --no-sequence out, and give at least three steps."
    model, logits = selection.model, []
    for name in selection.outputs:
        layer = model.producers.get(name)
        while layer and layer.inputs and ranges.plain_op(layer) in _PASS_THROUGH:
            layer = model.producers.get(layer.inputs[0])
        if layer and ranges.plain_op(layer) in _SATURATING and layer.inputs[0] not in selection.outputs:
            logits.append(layer.inputs[0])
    if not logits:
        return "Give real inputs as files, change --range, or add an earlier tensor with --output."
    flags = " ".join(f"--output {shlex.quote(name)}" for name in dict.fromkeys([*selection.outputs, *logits]))
    return f"A final softmax, sigmoid or argmax hides errors. To check what comes before it too, record with: {flags}"
