"""Every suite on every target."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.runners.boards.inventory import choose_board
from crosskern.targets import DEFAULT_BOARD_WAIT, DEFAULT_TIMEOUT
from crosskern.verification.job import Job
from crosskern.verification.plan import plan_jobs, run_job
from crosskern.verification.results import Result, Results
from crosskern.verification.settings import overrides


def verify(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    targets: str | Iterable[str] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_incorrect_percent: float | None = None,
    method: str | None = None,
    hard_quantize: bool | None = None,
    threshold_skipping: bool | None = None,
    fuse_qdq: bool | None = None,
    library: str | os.PathLike[str] | None = None,
    name: str | None = None,
    outputs: str | Iterable[str] = (),
    board: str | None = None,
    boards: str | os.PathLike[str] | None = None,
    board_wait: float = DEFAULT_BOARD_WAIT,
    jobs: int = 1,
    timeout: float = DEFAULT_TIMEOUT,
) -> Results:
    """Run suites, or folders of suites, on targets. Only a bad argument raises; all else becomes a result.

    A tolerance or a switch given here overrides the suites'. `timeout` is in seconds for each case.

    `library` is a shared library to check in place of the suites' models. `name` is its prefix if it has several, and
    `outputs` the suites' outputs that it returns if not all. The default target is the library's, or else `native`.

    `board` is a name or a tag from the inventory `boards`, or an ssh:// address.
    """
    folders = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    names, flags = None if targets is None else _listed(targets), overrides(rtol, atol, max_incorrect_percent, method)
    switches, path = (hard_quantize, threshold_skipping, fuse_qdq), None if library is None else Path(library)
    choice = choose_board(board, None if boards is None else Path(boards), board_wait)
    return run_jobs(plan_jobs(folders, names, flags, switches, timeout, path, name, _listed(outputs), choice), jobs)


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]


def run_jobs(jobs: Sequence[Job], workers: int, on_done: Callable[[Results], None] = lambda _: None) -> Results:
    """The results come in the order of the jobs; `on_done` gets each job's as it ends."""
    if workers < 1:
        raise InputError(f"cannot run {workers} jobs at once; give at least 1")
    done: dict[Job, list[Result]] = {}
    finishing = _in_processes(jobs, workers) if min(workers, len(jobs)) > 1 else ((job, run_job(job)) for job in jobs)
    for job, results in finishing:
        done[job] = results
        on_done(Results(results))
    return Results(result for job in jobs for result in done[job])


def _in_processes(jobs: Sequence[Job], workers: int) -> Iterator[tuple[Job, list[Result]]]:
    pool = ProcessPoolExecutor(min(workers, len(jobs)), multiprocessing.get_context("spawn"))
    orphans = []
    try:
        futures = {pool.submit(run_job, job): job for job in jobs}
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except BrokenProcessPool:
                orphans.append(futures[future])
    finally:
        pool.shutdown(cancel_futures=True)
    # A worker that dies takes the whole pool down. Run alone, only the job that killed it fails again.
    if len(jobs) == len(orphans) == 1:
        death = EnvironmentFailure("the worker process died; it may have run out of memory")
        yield jobs[0], [jobs[0].fault("", "import", death)]
    else:
        for job in orphans:
            yield from _in_processes([job], 1)
