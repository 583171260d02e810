"""Judges a case's outputs, and judges them again where values on a rounding boundary may have flipped."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from crosskern.arrays import storable
from crosskern.compare import Verdict, illustrated
from crosskern.compare.weakness import Expectations
from crosskern.ir.dtypes import Array


def judge(actual: Sequence[Array], wanted: Expectations, is_weak: bool) -> Verdict:
    """A weak case gets its pictures even if it passes."""
    outputs = []
    for array, (check, expected) in zip(map(storable, actual), wanted, strict=True):
        comparison = check.compare(array, expected)
        outputs.append(illustrated(comparison, array, expected) if is_weak else comparison)
    return Verdict(tuple(outputs))


def judge_step(
    actual: Sequence[Array], wanted: Expectations, after_flips: Callable[[Expectations], Expectations]
) -> Verdict:
    """Judges a step of a sequence. A flip lives on in the state, so ties cannot be put back there."""
    if not may_be_flips(found := judge(actual, wanted, False)):
        return found
    loose = after_flips(wanted)
    if all(a is b for (a, _), (b, _) in zip(loose, wanted, strict=True)):
        return found
    return allowing_for_flips(found, judge(actual, loose, False), "single runs")


def may_be_flips(verdict: Verdict) -> bool:
    """Whether an output fails at a tolerance that the user did not give."""
    return any(not output.passed and output.tolerance.origin != "given" for output in verdict.comparisons)


def with_ties_put_back(ordinary: Verdict, pinned: Verdict, flips: int) -> Verdict:
    """Takes the verdict on the pinned run. A tolerance or a cap that the user gave is for the ordinary run alone."""
    if not flips:
        return ordinary
    outputs, note = [], f"once {flips} value(s) on a rounding boundary are put back as the reference has them"
    for before, after in zip(ordinary.comparisons, pinned.comparisons, strict=True):
        cap = before.tolerance.max_error
        stands = before.tolerance.origin == "given" or (cap is not None and before.max_error > cap)
        outputs.append(before if stands else replace(after, rule=f"{after.rule}, {note}"))
    return Verdict(tuple(outputs), flips=flips)


def allowing_for_flips(ordinary: Verdict, loose: Verdict, closer: str = "code that verify builds") -> Verdict:
    """Takes the verdict at the looser tolerance, with a warning for each output that passes only there."""
    outputs = tuple(
        before
        if before.passed or before.tolerance == after.tolerance
        else replace(after, rule=f"{after.rule}, which allows for flips at rounding boundaries")
        for before, after in zip(ordinary.comparisons, loose.comparisons, strict=True)
    )
    doubts = tuple(
        f"loose: output {after.name!r} passes only at the tolerance that allows for flips at rounding boundaries, "
        f"which could hide a small fault; only {closer} can be checked more closely"
        for before, after in zip(ordinary.comparisons, outputs, strict=True)
        if after.passed and not before.passed
    )
    return Verdict(outputs, doubts)
