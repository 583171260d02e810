"""Times runners in short alternating turns on the same cores. Worker processes import this, so it stays light."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from crosskern.ir.dtypes import Array
from crosskern.runners.base import Runner
from crosskern.runtimes.base import Runtime

TURN = 0.02  # seconds: long enough to warm the caches, short enough that both sides see the same machine
MIN_TURNS = 5


@contextmanager
def pinned(count: int) -> Iterator[None]:
    """Confines this thread, and the threads and processes that it starts, to the last `count` of its cores."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[-count:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def time_turn(runner: Runner | Runtime, arrays: Sequence[Array], cores: int) -> float:
    """Runs once to warm up, and then for one turn. Returns the median time of a run."""
    with pinned(cores):
        runner.run(*arrays)
        clock = [time.perf_counter()]
        while clock[-1] < clock[0] + TURN:
            runner.run(*arrays)
            clock.append(time.perf_counter())
    return float(np.median(np.diff(clock)))


def take_turns(timers: Sequence[Callable[[], float]], duration: float) -> list[list[float]]:
    """Calls the timers in rotation for at least `duration` seconds. Returns each one's results."""
    turns: list[list[float]] = [[] for _ in timers]
    end = time.perf_counter() + duration
    while len(turns[0]) < MIN_TURNS or time.perf_counter() < end:
        for timer, results in zip(timers, turns, strict=True):
            results.append(timer())
    return turns
