"""Summarises timed calls over rounds. A round is one step of the profiler, and times are in nanoseconds."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from crosskern.ir.dtypes import Shape
from crosskern.ir.graph import Source
from crosskern.timing.profile import StepProfile, Timing

_LATEST = 10**17  # microseconds; no clock reads more


class Work(NamedTuple):
    """What a call computes. Calls with equal fields share a row of the profile."""

    layer: str
    op: str
    kernel: str
    unit: str
    input_shapes: str
    dtype: str = ""
    shape: Shape | None = None


class Call(NamedTuple):
    work: Work
    round: int
    start: int | None
    length: int


class Rounds:
    """The start and end of each round on the host, by number. If none is marked, everything is in round 0."""

    def __init__(self, spans: Mapping[int, tuple[int, int]]) -> None:
        self._spans = spans
        self._order = sorted(spans, key=spans.__getitem__)
        self._starts = [spans[number][0] for number in self._order]

    def at(self, time: int | None) -> int:
        return self._order[max(bisect_right(self._starts, time or 0) - 1, 0)] if self._order else 0

    def length(self, number: int, calls: Sequence[Call]) -> int:
        """Returns the host's span or that of the calls, whichever is longer, since a device lags behind the host."""
        start, end = self._spans.get(number, (0, 0))
        spans = [(call.start, call.start + call.length) for call in calls if call.start is not None]
        if len(spans) < len(calls):
            return max(end - start, sum(call.length for call in calls))
        return max(end - start, max(last for _, last in spans) - min(first for first, _ in spans))


def summarise(calls: Iterable[Call], rounds: Rounds) -> tuple[tuple[StepProfile, ...], Timing, int]:
    """Returns the rows in the order of their first calls, the time of a round, and how many rounds had calls."""
    by_round = defaultdict[int, list[Call]](list)
    totals, counts = defaultdict[Work, Counter[int]](Counter), Counter[Work]()
    for call in sorted(calls, key=lambda call: call.start or 0):
        by_round[call.round].append(call)
        totals[call.work][call.round] += call.length
        counts[call.work] += 1
    steps = tuple(
        StepProfile(
            sources=(Source(work.layer, work.op, ""),),
            kernel=work.kernel,
            unit=work.unit,
            dtype=work.dtype,
            shape=work.shape,
            time=Timing.of([length / 1e9 for length in lengths.values()]),
            calls=counts[work],
            rounds=len(lengths),
            input_shapes=work.input_shapes,
        )
        for work, lengths in totals.items()
    )
    return steps, Timing.of([rounds.length(*item) / 1e9 for item in by_round.items()]), len(by_round)


def nanoseconds(microseconds: object) -> int | None:
    """Returns None for an invalid time. It uses Decimal, since torch_npu counts from 1970 and a float would round."""
    try:
        value = Decimal(str(microseconds).strip())
        return round(value * 1000) if 0 <= value < _LATEST else None
    except ArithmeticError:
        return None


def shapes_text(shapes: object) -> str:
    """Turns PyTorch's `[[4, 8], [8], []]` or CANN's `"4,8;8;"` into `4x8; 8`. Scalars are left out."""
    parts = re.findall(r"-?\d+(?:\s*,\s*-?\d+)*", str(shapes or ""))
    return "; ".join(re.sub(r"\s*,\s*", "x", part) for part in parts)
