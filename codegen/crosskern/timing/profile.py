"""A profile, as plain data. `profiler` measures one for generated code, and `traces` reads one from PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from crosskern.build.sizes import Sizes
from crosskern.ir.dtypes import Shape
from crosskern.ir.graph import Source

LONGEST_ID = 1024  # of a trace


@dataclass(frozen=True)
class Timing:
    """The median and the range of a repeated measurement, in seconds."""

    median: float
    fastest: float
    slowest: float

    @classmethod
    def of(cls, seconds: ArrayLike) -> "Timing":
        values = np.asarray(seconds)
        return cls(float(np.median(values)), float(values.min()), float(values.max()))


@dataclass(frozen=True)
class StepProfile:
    """One row of a profile. A field that the profiler does not give is None or empty."""

    sources: tuple[Source, ...]  # the layers that it stands for
    kernel: str
    unit: str
    dtype: str
    shape: Shape | None
    time: Timing  # of all its calls in a round, over the rounds in which it ran
    calls: int
    rounds: int
    multiply_accumulates: int | None = None
    read_bytes: int | None = None
    written_bytes: int | None = None
    input_shapes: str = ""
    instructions: int | None = None  # where an emulator counts them

    @property
    def moved_bytes(self) -> int:
        return (self.read_bytes or 0) + (self.written_bytes or 0)

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(source.layer for source in self.sources))

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(source.op for source in self.sources))


@dataclass(frozen=True, kw_only=True)
class Profile:
    model: str  # or the folder of a trace
    target: str
    board: str = ""  # empty for this machine
    is_emulated: bool = False  # the times are then the emulator's, and say nothing of the processor
    inputs: tuple[str, ...] = ()  # in words
    warmup: int | None
    repeats: int
    steps: tuple[StepProfile, ...]
    whole: Timing  # of a run in one call
    instructions: int | None = None  # of that run, where an emulator counts them
    sizes: Sizes | None = None  # only generated code has them, and counts of work and bytes
    trace_id: str
    metadata: Mapping[str, str]
    rank: int | None = None  # in a distributed job
    notes: tuple[str, ...] = ()  # what is missing from the figures

    def seconds(self, step: StepProfile) -> float:
        """Returns a step's time per round. A step that ran in only some rounds counts in proportion."""
        return step.time.median * (step.rounds / self.repeats)

    @cached_property
    def summed_seconds(self) -> float:
        return sum(map(self.seconds, self.steps))

    @property
    def multiply_accumulates(self) -> int:
        return sum(step.multiply_accumulates or 0 for step in self.steps)

    def percent(self, step: StepProfile) -> float:
        return 100 * self.seconds(step) / (self.summed_seconds or 1)

    def rate(self, amount: int | None, time: Timing) -> float | None:
        """Returns the amount per second. It is None under an emulator, or if the amount or the time is zero."""
        return amount / time.median if amount and time.median and not self.is_emulated else None
