"""Derives an output's tolerance from how far rounding moves it in each case."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from crosskern.compare import Tolerance
from crosskern.compare.defaults import scaled_atol
from crosskern.compare.methods import rounded_up
from crosskern.ir.dtypes import FLOAT64, Array, DType
from crosskern.suites.ties import is_label
from crosskern.suites.tolerance_file import AfterFlips, RecordedOutput

_RTOLS = (Tolerance.rtol, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1)  # the last is for bfloat16 alone
_ALIKE = 4  # cases share an `atol` that is at most so many times their own


@dataclass(frozen=True)
class Need:
    """The tolerance that one float output needs in one case."""

    default: float
    atols: tuple[float, ...]  # what rounding needs beside each of the `_RTOLS`
    ceiling: float  # a larger `atol` would check too little

    def __or__(self, other: "Need") -> "Need":
        """What two steps of a sequence need together."""
        atols = tuple(map(max, self.atols, other.atols))
        return Need(max(self.default, other.default), atols, max(self.ceiling, other.ceiling))

    @property
    def is_modest(self) -> bool:
        """Whether a tolerance that covers it is still a close check."""
        return self.atols[_RTOLS.index(1e-3)] <= self.ceiling


def need(output: Array, errors: Array) -> Need:
    """Works out the `atol` that covers `errors`, the error to allow each value, beside each candidate `rtol`."""
    sizes = np.abs(output.astype(FLOAT64))
    is_counted = np.isfinite(sizes) & np.isfinite(errors)
    sizes, errors = sizes[is_counted], np.broadcast_to(errors, output.shape)[is_counted]
    rtols = _RTOLS if output.dtype.name == "bfloat16" else _RTOLS[:-1]
    atols = tuple(float((errors - rtol * sizes).max(initial=0)) for rtol in rtols)
    # Large values, such as a detector's boxes, must not give small ones, such as its scores, a tolerance above them.
    useful = min(sizes.max() / 100, np.quantile(sizes[sizes > 0], 0.1) / 4) if sizes.any() else 0
    return Need(scaled_atol(Tolerance.atol, output), atols, max(Tolerance.atol, float(useful)))


def tolerance(name: str, needs: Mapping[str, Need]) -> tuple[RecordedOutput, list[str]]:
    """Chooses an output's tolerance. Also returns the cases that need more than they get."""
    if not needs:
        return RecordedOutput(name=name), []
    # The lowest `rtol` that lets `atol` stay under its ceiling or, if none does, that is nearly as good as any.
    excess = np.max([np.divide(x.atols, x.ceiling) for x in needs.values()], axis=0)
    level = int(np.argmax(excess <= (1 if excess[-1] <= 1 else 2 * excess[-1])))
    atols = {case: max(x.default, rounded_up(min(x.atols[level], x.ceiling))) for case, x in needs.items()}
    usual = median(atols.values())
    shared = max(atol for atol in atols.values() if atol <= 2 * usual)
    own = {case: atol for case, atol in atols.items() if not atol <= shared <= min(_ALIKE * atol, needs[case].ceiling)}
    own = {case: atol for case, atol in own.items() if atol != shared}
    short = [case for case, x in needs.items() if x.atols[level] > x.ceiling]
    return RecordedOutput(name=name, rtol=_RTOLS[level], atol=shared, cases=own), short


def after_flips(spreads: Sequence[Array], dtype: DType) -> AfterFlips | None:
    """Derives the tolerance after flips from how far flipped ties moved the output.

    `atol` is twice the 95th percentile. The share of values beyond it, and the largest error, get a factor of three.
    """
    if not (moved := [spread for spread in spreads if spread.any()]):
        return None
    atol = 0.0 if is_label(dtype) else rounded_up(2 * max(float(np.quantile(spread, 0.95)) for spread in moved))
    share = 300 * max(float(np.mean(spread > atol)) for spread in moved) + Tolerance.max_incorrect_percent
    cap = None if is_label(dtype) else rounded_up(3 * max(float(spread.max()) for spread in moved))
    return AfterFlips(atol=atol, max_incorrect_percent=min(rounded_up(share), 100), max_error=cap)
