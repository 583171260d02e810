"""Chooses which steps run as chains: as few as it takes to bring the arena near its least size."""

from collections.abc import Mapping, Sequence

import numpy as np

from crosskern.lowering.arena import lifetimes, plan_arena
from crosskern.lowering.chains import ByRows, Draft, drafts
from crosskern.lowering.plan import Chain, Step

_NEARLY = 17 / 16  # an arena may be this much larger than it could be, to spare steps the cost of running by rows
_LIMITS = _NEARLY, 1.25, 1.6  # times the least peak. What counts is how well the buffers then pack.

_Option = tuple[int, int, Draft | None]  # for some last step: the first one, and the peak in bytes


def with_chains(
    steps: Sequence[Step], members: Mapping[int, ByRows], alignment: int
) -> tuple[list[Step], tuple[Chain, ...]]:
    if not members:
        return list(steps), ()
    options = _options(steps, members)
    peaks = [0]
    for ending in options:
        peaks.append(min(max(peaks[first], peak) for first, peak, _ in ending))
    plans = [made(steps, chosen) for chosen in ([], *(_fewest(options, peaks[-1] * x) for x in reversed(_LIMITS)))]
    sizes = [plan_arena(banded, alignment, chains)[1] for banded, chains in plans]
    return next(plan for plan, size in zip(plans, sizes, strict=True) if size <= _NEARLY * min(sizes))


def made(steps: Sequence[Step], chosen: Sequence[Draft]) -> tuple[list[Step], tuple[Chain, ...]]:
    banded, chains = list(steps), []
    for draft in chosen:
        chain, banded[draft.steps.start : draft.steps.stop] = draft.made(steps)
        chains.append(chain)
    return banded, tuple(chains)


def _options(steps: Sequence[Step], members: Mapping[int, ByRows]) -> list[list[_Option]]:
    """For each step, the ways to end a chain with it, after the way without any."""
    lives = lifetimes(steps)
    born, dead = np.zeros((2, len(steps) + 1), np.int64)
    for buffer, (first, last) in lives.items():
        born[first] += buffer.nbytes
        dead[last + 1] += buffer.nbytes
    by_the_end, before = born.cumsum().tolist(), dead.cumsum().tolist()
    return [
        [
            (n, by_the_end[n] - before[n], None),
            *((d.steps.start, by_the_end[n] - before[d.steps.start] - d.saving, d) for d in drafts(members, n, lives)),
        ]
        for n in range(len(steps))
    ]


def _fewest(options: Sequence[Sequence[_Option]], limit: float) -> list[Draft]:
    """The chains that keep the peak within a limit with the fewest steps in them, and then with the lowest peaks."""
    costs: list[tuple[float, int]] = [(0, 0)]
    taken: list[_Option] = []

    def cost(option: _Option) -> tuple[float, int]:
        first, peak, draft = option
        count, total = costs[first]
        return (np.inf, 0) if peak > limit else (count + len(draft.steps), total + peak) if draft else (count, total)

    for ending in options:
        taken.append(min(ending, key=cost))
        costs.append(cost(taken[-1]))
    chosen, stop = [], len(options)
    while stop:
        stop, _, draft = taken[stop - 1]
        chosen += [draft] if draft else []
    return chosen[::-1]
