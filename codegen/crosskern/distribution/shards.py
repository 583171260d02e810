"""Divides a run into shards, for machines that do not talk to each other."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from crosskern.errors import InputError
from crosskern.targets import TARGETS
from crosskern.verification.job import Job
from crosskern.verification.results import Results
from crosskern.version import __version__


@dataclass(frozen=True)
class Shard:
    """Identifies a shard in its report, so that `merge` can tell whether it has them all."""

    index: int  # from 1
    count: int
    plan: str  # a digest of the whole run, the same in each of its shards
    targets: tuple[str, ...]  # of the whole run

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


def exit_status(results: Results, shard: Shard | None) -> int:
    """A run that checked nothing is an error, unless it is a shard: `merge` judges those together."""
    return results.exit_status if not shard or any(result.exit_status for result in results) else 0


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard {text} names no shard; write I/N with I from 1 to N, such as 2/4")
    return int(match[1]), int(match[2])


def take_shard(jobs: Sequence[Job], names: Sequence[str], index: int, count: int) -> tuple[list[Job], Shard]:
    """Deals the jobs out in turn, a target at a time. `names` are the targets as the user gave them.

    A target's turn follows from those names alone, so no job changes shard with what a machine has installed.
    """
    named = [name for name in TARGETS if name in names or "all" in names] + sorted(
        {*names} - {*TARGETS, "all", "native"}
    )
    targets = sorted({job.target.name for job in jobs})
    taken = set()
    for target in targets:
        turn = named.index(target) if target in named else len(named)
        own = sorted((n for n, job in enumerate(jobs) if job.target.name == target), key=lambda n: _place(jobs[n]))
        # After whole rounds, every target of a slow suite would go to the same shard.
        first = turn * len(own) if len(own) % count else turn
        taken |= {n for position, n in enumerate(own, first) if position % count == index - 1}
    asked = sorted(repr((_place(job)[0], job.target.name, *job.identity)) for job in jobs)
    plan = hashlib.sha256(repr((__version__, named, asked)).encode()).hexdigest()[:16]
    return [job for n, job in enumerate(jobs) if n in taken], Shard(index, count, plan, tuple(targets))


def _place(job: Job) -> list[str]:
    """Gives a suite's sort key, innermost folder first, so that where the checkout lies does not matter."""
    return os.path.abspath(job.folder).split(os.sep)[::-1]  # noqa: PTH100, PTH206 - a link keeps its own name
