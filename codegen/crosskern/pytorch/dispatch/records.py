"""Defines a captured call and the result of comparing it. Both can be sent to another process."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from crosskern.compare import Comparison

Tensor: TypeAlias = Any
# An error is a fault of the comparison itself. Only an output is ever unspecified.
CallStatus: TypeAlias = Literal["passed", "failed", "not compared", "error", "unspecified"]
USUAL_RULE = "single-benchmark"


class NotComparable(Exception):
    """The CPU cannot repeat the call, or the device did not make it."""


@dataclass(frozen=True)
class Place:
    """Identifies a call within a run."""

    index: int  # among all that are reported, from 1
    operator: str  # such as mm
    number: int  # among those of its operator, from 1
    overload: str  # such as aten.mm.default
    device: str
    stack: tuple[str, ...]  # outermost first

    @property
    def name(self) -> str:
        return f"{self.operator}_{self.number}"


@dataclass(frozen=True)
class ShortFormat:
    """A format with fewer bits than its sums have, to which a call may round the factors of its products."""

    name: str  # such as TF32
    error: float  # the largest relative one of rounding to nearest
    factors: frozenset[str]  # the names of those arguments
    fraction_bits: tuple[int, ...] = ()  # what it may keep of a float32


@dataclass(frozen=True)
class Call:
    """A call with its tensors copied to the CPU. A tensor argument has a key such as `self` or `tensors.2`."""

    overload: str
    arguments: Mapping[str, Any]  # by name, as they were before the call; those left to their defaults are absent
    default_dtype: Any
    result: Any = None
    changed: Mapping[str, Tensor] = field(default_factory=dict)  # afterwards, those that it may or did write
    aliases: frozenset[str] = frozenset()  # those that only share memory with one that it may write
    raised: str = ""
    short_format: ShortFormat | None = None


@dataclass(frozen=True)
class Statistics:
    dtype: str
    shape: tuple[int, ...]
    max: float | None
    min: float | None
    mean: float | None


@dataclass(frozen=True)
class Output:
    name: str
    verdict: CallStatus
    message: str = ""
    device: Statistics | None = None
    cpu: Statistics | None = None
    comparison: Comparison | None = None
    rule: str = ""  # the one that decided its verdict


@dataclass(frozen=True)
class Finding:
    place: Place
    verdict: CallStatus
    message: str = ""
    outputs: tuple[Output, ...] = ()
    listings: Mapping[str, str] = field(default_factory=dict)  # by side, its entry in msprobe's dump.json
