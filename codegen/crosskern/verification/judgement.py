"""The verdict on a case's outputs, and the two second looks that a case with ties can get."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from crosskern.arrays import storable
from crosskern.compare import Comparison, illustrated
from crosskern.compare.weakness import Expectations
from crosskern.ir.dtypes import Array


@dataclass(frozen=True)
class Judgement:
    outputs: tuple[Comparison, ...]
    flips: int = 0  # ties that were put back
    doubts: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs)

    @property
    def may_be_flips(self) -> bool:
        """Whether an output fails at a tolerance that the user did not give."""
        return any(not output.passed and output.tolerance.origin != "given" for output in self.outputs)

    @property
    def warnings(self) -> tuple[str, ...]:
        return *(warning for output in self.outputs for warning in output.warnings), *self.doubts

    def with_ties_put_back(self, pinned: "Judgement", flips: int) -> "Judgement":
        """A tolerance or a cap that the user gave is for the outputs of the ordinary run."""
        if not flips:
            return self
        outputs, note = [], f"once {flips} value(s) on a rounding boundary are put back as the reference has them"
        for before, after in zip(self.outputs, pinned.outputs, strict=True):
            cap = before.tolerance.max_error
            stands = before.tolerance.origin == "given" or (cap is not None and before.max_error > cap)
            outputs.append(before if stands else replace(after, rule=f"{after.rule}, {note}"))
        return Judgement(tuple(outputs), flips)

    def allowing_for_flips(self, loose: "Judgement") -> "Judgement":
        """Each output that passes only at the looser tolerance gets a warning."""
        outputs = tuple(
            before
            if before.passed or before.tolerance == after.tolerance
            else replace(after, rule=f"{after.rule}, which allows for flips at rounding boundaries")
            for before, after in zip(self.outputs, loose.outputs, strict=True)
        )
        doubts = tuple(
            f"loose: output {after.name!r} passes only at the tolerance that allows for flips at rounding boundaries, "
            "which could hide a small fault; only code that verify builds can be checked more closely"
            for before, after in zip(self.outputs, outputs, strict=True)
            if after.passed and not before.passed
        )
        return Judgement(outputs, doubts=doubts)


def judge(actual: Sequence[Array], wanted: Expectations, is_weak: bool) -> Judgement:
    """A weak case gets its pictures even if it passes."""
    outputs = []
    for array, (check, expected) in zip(map(storable, actual), wanted, strict=True):
        comparison = check.compare(array, expected)
        outputs.append(illustrated(comparison, array, expected) if is_weak else comparison)
    return Judgement(tuple(outputs))
