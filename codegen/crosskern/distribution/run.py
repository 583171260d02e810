"""Plans the jobs of a run, and does them in this process, in several, or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from crosskern.distribution.processes import in_processes
from crosskern.system.signals import unwinding_on_signals
from crosskern.verification.job import Job
from crosskern.verification.plan import check_plugin_is_used, plan_jobs
from crosskern.verification.results import Result, Results
from crosskern.verification.run_options import RunOptions

if TYPE_CHECKING:
    from crosskern.distribution.cluster import Cluster


@dataclass(frozen=True)
class Run:
    jobs: list[Job]
    workers: int
    cluster: "Cluster | None"

    def results(self, on_done: Callable[[Results], None] = lambda _: None) -> Results:
        """Does the jobs, and gives their results in their order. `on_done` gets those of each job as it ends."""
        if self.cluster:
            finishing = self.cluster.run(self.jobs)
        elif min(self.workers, len(self.jobs)) > 1:
            finishing = in_processes(self.jobs, self.workers)
        else:
            finishing = ((job, job.run()) for job in self.jobs)
        done: dict[Job, list[Result]] = {}
        with unwinding_on_signals(), closing(finishing):
            for job, results in finishing:
                done[job] = results
                on_done(Results(results))
        return Results(result for job in self.jobs for result in done[job])


@contextmanager
def planned_run(paths: Sequence[Path], targets: Sequence[str] | None, options: RunOptions) -> Iterator[Run]:
    """The connection to a cluster lasts as long as the context."""
    with ExitStack() as connection:
        cluster = None
        if options.scheduler is not None:
            from crosskern.distribution.cluster import Cluster  # asyncio is slow to import

            cluster = connection.enter_context(closing(Cluster(options.scheduler, options.board_choice)))
        jobs = plan_jobs(paths, targets, options, cluster.targets if cluster else None)
        check_plugin_is_used(jobs)
        yield Run(jobs, options.jobs, cluster)
