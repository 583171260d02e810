"""Runs jobs in worker processes on this machine."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from crosskern.errors import EnvironmentFailure
from crosskern.system.workers import GRACE, Pool, Worker, WorkerLost, ready
from crosskern.verification.job import Job
from crosskern.verification.results import Result

Finished = Generator[tuple[Job, list[Result]], None, None]  # jobs with their results, as they end


def in_processes(jobs: Sequence[Job], workers: int) -> Finished:
    """A job whose process dies is tried once more, alone, since the other jobs may have taken its memory."""
    waiting, lost = deque(jobs), list[Job]()
    with closing(Pool[Job](partial(Worker, GRACE))) as pool:
        while waiting or pool.busy:
            while waiting and len(pool.busy) < workers:
                job = waiting.popleft()
                pool.acquire(job).submit(job.run)
            for worker in ready(pool.busy):
                try:
                    results = worker.result()
                except WorkerLost:
                    lost.append(pool.release(worker))
                else:
                    yield pool.release(worker), results
    if len(jobs) == len(lost) == 1:
        death = EnvironmentFailure("the worker process died; it may have run out of memory")
        yield jobs[0], [jobs[0].fault("", "import", death)]
    else:
        for job in lost:
            yield from in_processes([job], 1)


def in_own_process(job: Job, scratch: Path, is_wanted: Callable[[], bool]) -> list[Result] | None:
    """Returns None if the process dies or the job is no longer wanted. `scratch` is removed if we are killed."""
    with closing(Worker(GRACE, scratch=scratch)) as worker, suppress(WorkerLost):
        worker.submit(job.run)
        while not ready([worker]):
            if not is_wanted():
                return None
        results: list[Result] = worker.result()
        return results
    return None
