"""Chooses the steps of a sequence to examine. A wrong update of the state shows in the outputs only later."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from crosskern.compare.history import History
from crosskern.compiler.layer_map import LayerMap
from crosskern.debugging.differences import Allowance
from crosskern.debugging.stepping import Stepper
from crosskern.ir.dtypes import Array
from crosskern.ir.evaluate import evaluate_from
from crosskern.runners.dims import inputs_for

_SUSPECTS = 3
_WATCHED = 256  # steps at each end of a sequence that passes, whose updates are checked


@dataclass(frozen=True)
class Moment:
    """One run of a case, which for a sequence is one of its steps."""

    layers: LayerMap  # with the state that the run starts from
    inputs: list[Array]
    step: int | None = None
    has_their_state: bool = True  # that state is the reference's, and not only the build's


def moments(
    layers: LayerMap,
    stepper: Stepper,
    steps: Iterator[Sequence[Array]],
    history: History,
    updates: Callable[[Moment], Mapping[str, Array]],
    allowance: Allowance,
) -> list[Moment]:
    """Runs a sequence to its first wrong step, or its last. Returns the first that leave a wrong state, and that one.

    `updates` gives the tensors that the states become in a step, as far as the reference has them.
    """
    fails = history.first_wrong_step is not None
    last = history.steps - 1 if history.first_wrong_step is None else history.first_wrong_step
    found, start, has_their_state = list[Moment](), layers, True
    names = set(layers.selection.updates.values()) & layers.tensors.keys()
    for step in range(last):
        moment = Moment(start, inputs_for(layers.graph, next(steps)), step, has_their_state)
        state, has_their_state = stepper.advance(moment.inputs), False
        if min(step, last - step) < _WATCHED or (fails and len(found) < _SUSPECTS):
            theirs = {name: x for name, x in updates(moment).items() if name in names}
            expected = evaluate_from(start.known(moment.inputs, theirs), [x.update for x in layers.graph.states])
            pairs = zip(state, expected, strict=True)
            if len(found) < _SUSPECTS and any(a.shape != b.shape or allowance.exceeded(a, b).any() for a, b in pairs):
                found.append(moment)
            if has_their_state := names <= theirs.keys():
                state = expected
        start = layers.resumed(state)
    return [*found, Moment(start, inputs_for(layers.graph, next(steps)), last, has_their_state)]
