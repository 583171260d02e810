"""The results of a comparison, as plain data that a report can store and read back."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from crosskern.compare.tolerance import Tolerance

Index: TypeAlias = tuple[int, ...]
PatternKind: TypeAlias = Literal["slice", "tail", "border", "block", "transposition", "factor", "offset"]


@dataclass(frozen=True)
class Mismatch:
    index: Index
    actual: float
    expected: float
    error: float


@dataclass(frozen=True)
class Pattern:
    """A structure in the errors, which rounding would not have."""

    kind: PatternKind
    description: str
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Histogram:
    """A histogram of the absolute errors. The first bin starts at 0, and the others are logarithmic."""

    edges: tuple[float, ...]
    counts: tuple[int, ...]  # from each edge up to the next; the last bin holds both of its edges
    infinite: int  # errors that are in no bin


@dataclass(frozen=True)
class HeatMap:
    """The largest absolute error in each cell, over all of the axes that it does not span."""

    axes: tuple[int, ...]  # of the rows and of the columns; with fewer than two, there is one row
    edges: tuple[tuple[int, ...], ...]  # for each of those, the index at which each cell starts, and then the extent
    cells: tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Comparison:
    """The result of comparing one output. Arrays that cannot be compared count as wholly incorrect."""

    name: str
    tolerance: Tolerance
    size: int  # values, or for top-k rows
    incorrect: int
    max_error: float  # absolute; infinite where only one side is finite
    non_finite: int = 0  # NaNs and infinities where a finite value is expected
    worst: tuple[Mismatch, ...] = ()
    problem: str = ""  # a difference of shape or type
    faults: tuple[str, ...] = ()  # why it fails, other than by `problem`, `non_finite` or the share
    shape: Index = ()  # the expected one
    max_error_index: Index | None = None
    max_relative_error: float = 0.0  # among the values that are not expected to be 0
    max_relative_error_index: Index | None = None
    cosine: float | None = None  # this and the next two are over the pairs of finite values
    norm_ratio: float | None = None
    bias: float | None = None  # the mean of actual - expected
    actual_nans: int = 0
    actual_infinities: int = 0
    expected_nans: int = 0
    expected_infinities: int = 0
    error_limit: float | None = None  # this and the next two are single-benchmark's
    balance: float | None = None
    balance_limit: float | None = None
    remark: str = ""  # from a user's function
    rule: str = ""  # the one that decided, in a line
    would_pass: dict[str, Any] | None = None  # the settings to change for that; None if none would do
    patterns: tuple[Pattern, ...] = ()
    histogram: Histogram | None = None  # this and the next if it fails or has a warning
    heat_map: HeatMap | None = None

    @property
    def percent_incorrect(self) -> float:
        return 100.0 if self.problem else 100 * self.incorrect / max(self.size, 1)

    @property
    def passed(self) -> bool:
        if self.problem or self.non_finite or self.faults:
            return False
        return self.tolerance.admits(self.incorrect, self.size)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Describes the error patterns of a comparison that passed in spite of them."""
        return tuple(f"pattern in output {self.name}: {p.description}" for p in self.patterns if self.passed)
