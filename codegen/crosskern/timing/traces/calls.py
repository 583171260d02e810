"""Timed calls, and their summary over rounds. A round is one step of the profiler. Times are nanoseconds."""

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
    """Calls that agree in all of this share a row."""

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
    """When each began and ended on the host, by its number. With none marked, everything is in round 0."""

    def __init__(self, spans: Mapping[int, tuple[int, int]]) -> None:
        self._spans = spans
        self._order = sorted(spans, key=spans.__getitem__)
        self._starts = [spans[number][0] for number in self._order]

    def at(self, time: int | None) -> int:
        return self._order[max(bisect_right(self._starts, time or 0) - 1, 0)] if self._order else 0

    def length(self, number: int, calls: Sequence[Call]) -> int:
        """A device works behind the host, so it is the longer of the host's span and that of the calls."""
        start, end = self._spans.get(number, (0, 0))
        spans = [(call.start, call.start + call.length) for call in calls if call.start is not None]
        if len(spans) < len(calls):
            return max(end - start, sum(call.length for call in calls))
        return max(end - start, max(last for _, last in spans) - min(first for first, _ in spans))


def summarise(calls: Iterable[Call], rounds: Rounds) -> tuple[tuple[StepProfile, ...], Timing, int]:
    """The rows in the order of their first calls, a whole round, and the number of rounds in which anything ran."""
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
    """None for what is no time. torch_npu counts from 1970, where a float would lose the fraction."""
    try:
        value = Decimal(str(microseconds).strip())
        return round(value * 1000) if 0 <= value < _LATEST else None
    except ArithmeticError:
        return None


def shapes_text(shapes: object) -> str:
    """Both PyTorch's `[[4, 8], [8], []]` and CANN's `"4,8;8;"` are `4x8; 8`. What has no dimensions is left out."""
    parts = re.findall(r"-?\d+(?:\s*,\s*-?\d+)*", str(shapes or ""))
    return "; ".join(re.sub(r"\s*,\s*", "x", part) for part in parts)
