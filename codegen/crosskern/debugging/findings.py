"""The findings of `debug`, as plain data."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from crosskern.compare import Comparison
from crosskern.compare.history import History

LayerStatus: TypeAlias = Literal[
    "agrees",
    "fused",  # its result is never stored, and is judged with the step's
    "unchecked",  # the reference lacks it
    "not reached",
    "wrong kernel",
    "crashed",  # or hung
    "boundary flip",
    "drift",
    "inherited",  # it differs because an earlier layer does
    "undecided",  # it differs, and the reference lacks its inputs
    "reference differs",  # it is the reference that is wrong
    "expected differs",  # only for a case: no layer is at fault, and the suite's files differ from the reference
]
FAULTS: tuple[LayerStatus, ...] = ("wrong kernel", "crashed")
DIVERGENT: tuple[LayerStatus, ...] = (*FAULTS, "boundary flip", "drift", "inherited", "undecided", "reference differs")


@dataclass(frozen=True)
class Flip:
    """An element that came out on the other side of a rounding boundary."""

    index: tuple[int, ...]
    actual: float
    expected: float
    value: float  # what was rounded or compared
    boundary: float

    @property
    def distance(self) -> float:
        return abs(self.value - self.boundary)


@dataclass(frozen=True)
class LayerFinding:
    """The finding for one output of one layer. The figures are None where there was nothing to compare."""

    name: str
    operator: str
    tensor: str
    step: int | None  # None if no code computes it
    kernel: str
    verdict: LayerStatus
    is_stored: bool  # if not, the figures are of a value that NumPy computed from the step's inputs
    fused_with: tuple[str, ...] = ()
    max_error: float | None = None
    percent_incorrect: float | None = None
    cosine: float | None = None
    non_finite: int = 0  # its NaNs and infinities
    rerun_max_error: float | None = None  # on the reference's inputs
    detail: str = ""  # the evidence for the verdict: whole sentences, one on each line
    flips: tuple[Flip, ...] = ()  # the first few
    flip_count: int = 0


@dataclass(frozen=True)
class Diagnosis:
    """The findings for one case on one target."""

    suite: str
    case: str
    target: str
    board: str
    emulated: bool
    reference: str
    verdict: LayerStatus
    culprit: LayerFinding | None  # the layer that the verdict is about
    first_non_finite: LayerFinding | None
    layers: tuple[LayerFinding, ...]  # operands first
    outputs: tuple[Comparison, ...]  # against the suite's files, as `verify` judges them
    case_passed: bool
    notes: tuple[str, ...] = ()  # whole sentences
    sequence_step: int | None = None  # that the layers are from, if the case is a sequence
    sequence: History | None = None

    @property
    def first_divergent(self) -> LayerFinding | None:
        return next((layer for layer in self.layers if layer.verdict in DIVERGENT), None)

    @property
    def exit_status(self) -> int:
        """It is 0 for drift and flips that leave the outputs within their tolerance."""
        return 0 if self.case_passed and self.verdict not in FAULTS else 1
