"""The results of `evaluate`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from crosskern.errors import Stage
from crosskern.evaluation.noise.findings import Noise

Metric: TypeAlias = Literal["top-k", "auc", "snr"]
FIGURES = ("top_1", "top_5", "auc", "snr", "agreement", "baseline_snr")  # the fields of `Accuracy` with an interval


@dataclass(frozen=True, slots=True)
class Change:
    """A sample whose answer is not the baseline's. An answer is a class or a score, and None if there is none."""

    index: int
    sample: str
    label: int | None
    baseline: float | None
    answer: float | None
    snr: float  # of its output against the baseline's


@dataclass(frozen=True)
class Threshold:
    name: str  # of its option
    limit: float
    value: float  # without the samples that only a tie made right
    passed: bool


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """One model on one target. A figure is None if it does not apply, or if the run ended early."""

    model: str
    target: str
    exit_status: int = 0
    top_1: float | None = None
    top_5: float | None = None
    auc: float | None = None
    snr: float | None = None  # in decibels, against the labels
    agreement: float | None = None  # the share of samples with the baseline's class
    baseline_snr: float | None = None  # in decibels, against the baseline's outputs
    intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # by figure
    lucky: Mapping[str, int] = field(default_factory=dict)  # by figure: samples that only a tie made right
    unanswered: int = 0  # samples whose output has a NaN, or the same score for every class
    thresholds: tuple[Threshold, ...] = ()
    stage: Stage = "compare"  # the last one reached
    message: str = ""
    log: str = ""
    error: str = ""  # the class of the error that ended it
    board: str = ""
    level: str = ""  # the one that ran, of a target that has several
    toolchain: str = ""
    emulated: bool = False
    seconds: float = 0.0  # of wall time, building included
    wrong: tuple[int, ...] = field(default=(), repr=False)  # the samples whose class is not their label
    changed: tuple[Change, ...] = field(default=(), repr=False)  # the worst first

    @property
    def passed(self) -> bool:
        return self.exit_status == 0


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """True only if every target ran and met every threshold, so `assert crosskern.evaluate(...)` can fail."""

    model: str
    samples: int
    output: str  # the one that was scored
    metric: Metric
    classes: tuple[str, ...] = field(repr=False)  # their names, if those are known
    notes: tuple[str, ...]  # how the data and the labels were read
    results: tuple[Accuracy, ...]  # one for each target
    baseline: Accuracy | None  # what they were compared with, which may be one of them
    noise: Noise | None = field(default=None, repr=False)  # of each layer, against the other model

    @property
    def rows(self) -> tuple[Accuracy, ...]:
        """The baseline, and then the other results."""
        others = tuple(result for result in self.results if result is not self.baseline)
        return (self.baseline, *others) if self.baseline else others

    @property
    def exit_status(self) -> int:
        return min((row.exit_status for row in self.rows if row.exit_status), default=0)

    @property
    def passed(self) -> bool:
        return self.exit_status == 0

    def __bool__(self) -> bool:
        return self.passed
