"""Follows the errors over the steps of a sequence, in memory that does not grow with them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, TypeAlias

import numpy as np

from crosskern.compare.records import Comparison
from crosskern.compare.verdict import Verdict

Trend: TypeAlias = Literal["grows", "steady", "fades", "unknown"]

_POINTS = 256
_PARTS = 4  # of the steps from the first wrong one on, whose errors are compared


@dataclass(frozen=True)
class History:
    """How a sequence went. Steps are counted from 0."""

    steps: int
    first_wrong_step: int | None  # with a wrong output, a crash or a hang
    wrong_steps: int
    trend: Trend  # of the error, from the first wrong step on
    steps_per_point: int
    errors: tuple[tuple[float, ...], ...]  # for each output, the largest in each run of so many steps


class Recorder:
    """Takes each step's verdict. It keeps the first that fails or, while none does, each output's worst step."""

    def __init__(self, steps: int) -> None:
        self._steps, self._stride = steps, -(-steps // _POINTS)
        self.done = self._wrong = 0
        self._first_wrong: int | None = None
        self._last_wrong = 0
        self._errors: list[list[float]] = []  # a row for each point
        self._parts = np.zeros((_PARTS, 2))  # the sum of the wrong outputs' errors, and the number of steps
        self._kept: Sequence[Comparison] = ()
        self._doubts: dict[str, None] = {}

    def add(self, verdict: Verdict) -> None:
        errors = [comparison.max_error for comparison in verdict.comparisons]
        if self.done % self._stride:
            self._errors[-1] = list(map(max, self._errors[-1], errors))
        else:
            self._errors.append(errors)
        if self._first_wrong is None and verdict.passed:
            pairs = zip(self._kept or verdict.comparisons, verdict.comparisons, strict=True)
            self._kept = [max(pair, key=lambda x: (bool(x.warnings), x.incorrect, x.max_error)) for pair in pairs]
            self._doubts |= dict.fromkeys(verdict.doubts)
        elif self._first_wrong is None:
            self._first_wrong, self._kept = self.done, verdict.comparisons
        if not verdict.passed:
            self._wrong, self._last_wrong = self._wrong + 1, self.done
        if self._first_wrong is not None:
            error = max(e for e, first in zip(errors, self._kept, strict=True) if not first.passed)
            self._parts[self._part(self.done)] += error, 1
        self.done += 1

    @property
    def verdict(self) -> Verdict:
        return Verdict(tuple(self._kept), tuple(self._doubts))

    @property
    def history(self) -> History:
        errors = tuple(tuple(float(f"{x:.3g}") for x in curve) for curve in zip(*self._errors, strict=True))
        return History(self._steps, self._first_wrong, self._wrong, self._trend(), self._stride, errors)

    def broken_off(self) -> History:
        """The history of a run that has ended in the step that was due."""
        first = min(self.done, self._steps - 1) if self._first_wrong is None else self._first_wrong
        return replace(self.history, first_wrong_step=first, wrong_steps=self._wrong + 1)

    @property
    def _first_error(self) -> float:
        return max(output.max_error for output in self._kept if not output.passed)

    def _part(self, step: int) -> int:
        assert self._first_wrong is not None
        return _PARTS * (step - self._first_wrong) // (self._steps - self._first_wrong)

    def _trend(self) -> Trend:
        """An error that has only just crossed its tolerance may grow slowly, so a rise in every part counts too."""
        means = [total / count for total, count in self._parts if count]
        if len(means) < 2:
            return "unknown"
        if self._part(self._last_wrong) < self._part(self.done - 1) and not means[-1] > means[0] / 2:
            return "fades"
        if math.isinf(means[0]):  # it may have overflowed within the first part
            return "grows" if math.isinf(means[-1]) and math.isfinite(self._first_error) else "steady"
        rises = len(means) == _PARTS and all(a < b for a, b in pairwise(means))
        return "grows" if means[-1] > (1.1 if rises else 2) * means[0] else "steady"
