"""Holds a build to limits on its time and its memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from crosskern.build.sizes import Sizes
from crosskern.ir.dtypes import Array
from crosskern.options import Budget
from crosskern.runners.base import Runner
from crosskern.runners.process import ProcessRunner
from crosskern.targets import INSTRUCTION_NANOSECONDS

_DURATION = 0.25  # seconds to spend on timing, where the bounds on the runs allow
_FEWEST_RUNS, _MOST_RUNS = 5, 1001


@dataclass(frozen=True)
class Spending:
    """One limit of a budget, with the value that was measured."""

    name: str  # its key in suite.toml
    limit: int | float
    value: int | float | None  # None if it was not judged
    reason: str = ""  # for that

    @property
    def is_over(self) -> bool:
        return self.value is not None and self.value > self.limit


def spending(
    budget: Budget, runner: Runner, sizes: Sizes | None, is_emulated: bool, timeout: float
) -> tuple[Spending, ...]:
    """Measures a build against its budget. The runner has just run a case, and is timed on those inputs."""
    found, not_generated = [], "it is known only of generated code"
    if (limit := budget.max_time_ms) is not None:
        if is_emulated:
            found.append(Spending("max_time_ms", limit, None, "emulated time says nothing; run it on a board"))
        elif isinstance(runner, ProcessRunner):
            median = 1e3 * _median_seconds(runner, timeout)
            found.append(
                Spending("max_time_ms", limit, median or None, "" if median else "the board's port has no timer")
            )
        else:
            found.append(Spending("max_time_ms", limit, None, "another runtime is not timed"))
    if (limit := budget.max_arena) is not None:
        found.append(Spending("max_arena", limit, sizes.arena if sizes else None, "" if sizes else not_generated))
    if (limit := budget.max_size) is not None:
        size = sizes.code + sizes.weights if sizes else None
        found.append(Spending("max_size", limit, size, "" if sizes else not_generated))
    return tuple(found)


def instructions_spent(
    limit: int | None, runner: Runner, steps: Iterable[Sequence[Array]], is_counted: bool
) -> tuple[Spending, ...]:
    """Counts the instructions of one case. They can depend on its data, so the dearest of its steps counts."""
    if limit is None:
        return ()
    if not (is_counted and isinstance(runner, ProcessRunner)):
        return (Spending("max_instructions", limit, None, "only the emulator of a Cortex-M target counts them"),)
    runner.reset()
    longest = 0.0
    for inputs in steps:
        runner.take(*inputs)
        longest = max(longest, runner.time(1)[0])
    return (Spending("max_instructions", limit, round(longest * 1e9 / INSTRUCTION_NANOSECONDS)),)


def _median_seconds(runner: ProcessRunner, timeout: float) -> float:
    once = max(float(runner.time(1)[0]), 1e-9)
    runs = min(max(int(_DURATION / once), _FEWEST_RUNS), _MOST_RUNS)
    if runs * once < timeout / 2:  # which is for each request
        return float(np.median(runner.time(runs)))
    return float(np.median([runner.time(1)[0] for _ in range(runs)]))
