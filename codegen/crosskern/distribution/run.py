"""Every suite on every target."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from crosskern.boards.choice import BoardChoice, choose_board
from crosskern.compare.overrides import overrides_among
from crosskern.compare.plugin import read_plugin
from crosskern.distribution.processes import in_processes, unwinding_on_signals
from crosskern.errors import InputError
from crosskern.options.switches import switches_among
from crosskern.runtimes.registry import RunnerOptions
from crosskern.suites.settings import budget
from crosskern.targets import DEFAULT_BOARD_WAIT, DEFAULT_TIMEOUT
from crosskern.verification.job import Demands, Job
from crosskern.verification.plan import board_options, check_plugin_is_used, plan_jobs, run_job
from crosskern.verification.results import Result, Results

if TYPE_CHECKING:
    from crosskern.distribution.cluster import Cluster


def verify(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    targets: str | Iterable[str] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_incorrect_percent: float | None = None,
    max_steps: int | None = None,
    method: str | None = None,
    max_ulps: int | None = None,
    min_cosine: float | None = None,
    max_norm_error: float | None = None,
    precision: str | None = None,
    top_k: int | None = None,
    max_error: float | None = None,
    plugin: str | os.PathLike[str] | None = None,
    strict: bool = False,
    max_time_ms: float | None = None,
    max_arena: int | None = None,
    max_size: int | None = None,
    hard_quantize: bool | None = None,
    threshold_skipping: bool | None = None,
    fuse_qdq: bool | None = None,
    winograd: bool | None = None,
    optimize: str | None = None,
    threads: int | None = None,
    library: str | os.PathLike[str] | None = None,
    name: str | None = None,
    outputs: str | Iterable[str] = (),
    require_offload: float | None = None,
    runner_options: RunnerOptions | None = None,
    board: str | None = None,
    boards: str | os.PathLike[str] | None = None,
    board_wait: float = DEFAULT_BOARD_WAIT,
    jobs: int = 1,
    scheduler: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Results:
    """Run suites, or folders of suites, on targets. Only a bad argument raises; all else becomes a result.

    A tolerance, a budget or a switch given here overrides the suites'. `timeout` is in seconds for each case.
    `plugin` is the file that has the user's own methods, and `strict` makes a failure of each warning.

    `library` is a shared library to check in place of the suites' models. `name` is its prefix if it has several, and
    `outputs` the suites' outputs that it returns if not all. The default target is the library's, or else `native`.

    `runner_options` has a table of settings for each runtime among the targets, by its name.

    `board` is a name or a tag from the inventory `boards`, or an ssh:// address.

    `jobs` is the number of local processes. With `scheduler`, the address of a Dask cluster, its workers do the jobs
    instead; a cluster that cannot be used at all raises.
    """
    folders = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    names = None if targets is None else _listed(targets)
    flags = overrides_among(locals())
    limits = budget(max_time_ms=max_time_ms, max_arena=max_arena, max_size=max_size)
    demands = Demands(strict, read_plugin(plugin), limits)
    switches, path = switches_among(locals()), None if library is None else Path(library)
    inventory = None if boards is None else Path(boards)
    choice = choose_board(board, inventory, board_wait)
    with connect(scheduler, choice) as cluster:
        planned = plan_jobs(
            folders,
            names,
            flags,
            switches,
            timeout,
            path,
            name,
            _listed(outputs),
            choice,
            runner_options,
            require_offload,
            demands,
            board_options(board, inventory),
            cluster.targets(names, path, name) if cluster else None,
        )
        check_plugin_is_used(planned)
        return run_jobs(planned, jobs, cluster=cluster)


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]


@contextmanager
def connect(scheduler: str | None, board: BoardChoice | None) -> Iterator["Cluster | None"]:
    if scheduler is None:
        yield None
        return
    from crosskern.distribution.cluster import Cluster  # asyncio is slow to import

    with closing(Cluster(scheduler, board)) as cluster:
        yield cluster


def run_jobs(
    jobs: Sequence[Job],
    workers: int,
    on_done: Callable[[Results], None] = lambda _: None,
    cluster: "Cluster | None" = None,
) -> Results:
    """The results come in the order of the jobs; `on_done` gets each job's as it ends."""
    if workers < 1:
        raise InputError(f"cannot run {workers} jobs at once; give at least 1")
    if cluster:
        finishing = cluster.run(jobs)
    elif min(workers, len(jobs)) > 1:
        finishing = in_processes(jobs, workers)
    else:
        finishing = ((job, run_job(job)) for job in jobs)
    done: dict[Job, list[Result]] = {}
    with unwinding_on_signals(), closing(finishing):
        for job, results in finishing:
            done[job] = results
            on_done(Results(results))
    return Results(result for job in jobs for result in done[job])
