"""Every suite on every target."""

import multiprocessing
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from crosskern.build.host import resolve_targets
from crosskern.errors import EnvironmentFailure, InputError
from crosskern.runners.channel import check_timeout
from crosskern.targets import DEFAULT_TIMEOUT
from crosskern.verification.job import Job, run_job
from crosskern.verification.results import Result, Results
from crosskern.verification.settings import Overrides, Switches, overrides
from crosskern.verification.suite import find_suites


def verify(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    targets: str | Iterable[str] = "native",
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_incorrect_percent: float | None = None,
    method: str | None = None,
    hard_quantize: bool | None = None,
    threshold_skipping: bool | None = None,
    fuse_qdq: bool | None = None,
    jobs: int = 1,
    timeout: float = DEFAULT_TIMEOUT,
) -> Results:
    """Run suites, or folders of suites, on targets. Only a bad argument raises; all else becomes a result.

    A tolerance or a switch given here overrides the suites'. `timeout` is in seconds for each case.
    """
    folders = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    names = [targets] if isinstance(targets, str) else targets
    flags, switches = (
        overrides(rtol, atol, max_incorrect_percent, method),
        (hard_quantize, threshold_skipping, fuse_qdq),
    )
    return run_jobs(plan_jobs(folders, names, flags, switches, timeout), jobs)


def plan_jobs(
    paths: Sequence[Path], targets: Iterable[str], flags: Overrides, switches: Switches, timeout: float
) -> list[Job]:
    if not paths:
        raise InputError("no suite was given; name at least one folder")
    chosen, folders = resolve_targets(targets), find_suites(paths)
    names = [Path(os.path.abspath(folder)).name for folder in folders]  # noqa: PTH100 - a link keeps its own name
    uses = Counter(names)
    return [
        Job(name if uses[name] == 1 else str(folder), folder, target, flags, switches, check_timeout(timeout))
        for name, folder in zip(names, folders, strict=True)
        for target in chosen
    ]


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
