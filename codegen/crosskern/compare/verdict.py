"""The verdict on a set of outputs."""

from dataclasses import dataclass

from crosskern.compare.records import Comparison


@dataclass(frozen=True)
class Verdict:
    comparisons: tuple[Comparison, ...] = ()  # one for each output
    doubts: tuple[str, ...] = ()  # reasons not to trust a pass, such as a weak case
    problem: str = ""  # a difference of structure, which leaves nothing to compare
    flips: int = 0  # ties that were put back before the outputs were compared

    @property
    def passed(self) -> bool:
        return not self.problem and all(comparison.passed for comparison in self.comparisons)

    @property
    def warnings(self) -> tuple[str, ...]:
        return *(warning for comparison in self.comparisons for warning in comparison.warnings), *self.doubts
