"""Every suite on every target."""

import multiprocessing
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

from crosskern.build.elf import read_library
from crosskern.build.host import resolve_targets
from crosskern.errors import EnvironmentFailure, InputError
from crosskern.runners.boards.inventory import BoardChoice, choose_board
from crosskern.runners.channel import check_timeout
from crosskern.targets import DEFAULT_BOARD_WAIT, DEFAULT_TIMEOUT
from crosskern.verification.generated import verify_model
from crosskern.verification.job import Job
from crosskern.verification.prebuilt import LibraryJob, verify_library
from crosskern.verification.results import Result, Results
from crosskern.verification.settings import Overrides, Switches, overrides
from crosskern.verification.suite import find_suites, read_suite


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


def plan_jobs(
    paths: Sequence[Path],
    targets: Sequence[str] | None,
    flags: Overrides,
    switches: Switches,
    timeout: float,
    library: Path | None = None,
    prefix: str | None = None,
    returned: Sequence[str] = (),
    board: BoardChoice | None = None,
) -> list[Job]:
    if not paths:
        raise InputError("no suite was given; name at least one folder")
    make: Callable[..., Job] = Job
    if library is None:
        if prefix is not None or returned:
            raise InputError("--name and --output are for --library; choose a model's outputs in suite.toml")
        chosen = board.targets(targets) if board else resolve_targets(["native"] if targets is None else targets)
    else:
        if any(switch is not None for switch in switches):
            raise InputError("the generator's switches cannot change a library that is already built; leave them out")
        shared = read_library(library, prefix)
        chosen, make = shared.targets(targets), partial(LibraryJob, library=shared, returned=tuple(returned))
        chosen = board.check(chosen) if board else chosen
    folders = find_suites(paths)
    names = [Path(os.path.abspath(folder)).name for folder in folders]  # noqa: PTH100 - a link keeps its own name
    uses = Counter(names)
    return [
        make(name if uses[name] == 1 else str(folder), folder, target, flags, switches, check_timeout(timeout), board)
        for name, folder in zip(names, folders, strict=True)
        for target in chosen
    ]


def run_job(job: Job) -> list[Result]:
    """A result for every case, or one for the suite if it cannot be read that far, whatever goes wrong."""
    try:
        suite = read_suite(job.folder)
        results = verify_library(job, suite) if isinstance(job, LibraryJob) else verify_model(job, suite)
        by_case = {result.case: result for result in results}
    except Exception as error:
        return [job.fault("", "import", error)]
    return [by_case[case.path.name] for case in suite.cases]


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
