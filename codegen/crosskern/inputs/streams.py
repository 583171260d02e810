"""Takes the user's files as the steps of sequences."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

from crosskern.errors import InputError
from crosskern.inputs.samples import DEFAULT_CASES
from crosskern.inputs.slots import Slot
from crosskern.inputs.sources import Given

_Given: TypeAlias = Mapping[str, Sequence[Given]]

DEFAULT_STEPS = 32


def gather_steps(gather: Callable[[Sequence[Slot]], _Given], slots: Sequence[Slot]) -> _Given:
    """A dynamic first axis would take a whole stack of frames as one batch, so it is 1 wherever the files allow."""
    with suppress(InputError):
        return gather([_unbatched(slot) for slot in slots])
    return gather(slots)


def _unbatched(slot: Slot) -> Slot:
    if slot.shape and slot.shape[1:] and isinstance(slot.shape[0], str):
        return replace(slot, shape=(1, *slot.shape[1:]))
    return slot


def spans_of(given: _Given, are_all_given: bool, count: int | None, steps: int | None) -> list[range]:
    """Says which of the values are the steps of each case. `count` and `steps` are what the user asked for."""
    streams = {name: _streams(values) for name, values in given.items() if len(values) > 1}
    if not streams:  # the inputs are seeded, or the same in every step
        if given and are_all_given:
            return [range(steps or 1)] * (count or 1) if steps else []
        return [range(steps or DEFAULT_STEPS)] * (count or DEFAULT_CASES)
    (first, spans), *others = streams.items()
    if other := next((name for name, theirs in others if theirs != spans), None):
        a, b = ([len(span) for span in streams[name]] for name in (first, other))
        raise InputError(
            f"the files hold sequences of {a} steps for {first!r}, and of {b} for {other!r}; make them agree"
        )
    if count and count > len(spans):
        raise InputError(f"the files hold {len(spans)} sequence(s), not {count}; give more files, or leave --cases out")
    if steps and steps > (longest := max(map(len, spans))):
        raise InputError(f"the longest sequence in the files has {longest} steps, not {steps}; leave --steps out")
    return [span[:steps] for span in spans[:count]]


def _streams(values: Sequence[Given]) -> list[range]:
    """Each stack is a stream, and so is each run of files that hold one step."""
    starts, was_row = [], True
    for n, value in enumerate(values):
        if value.row == 0 or (value.row is None and was_row):
            starts.append(n)
        was_row = value.row is not None
    return [range(*ends) for ends in pairwise([*starts, len(values)])]
