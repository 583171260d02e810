"""Runs jobs on a Dask cluster whose workers share no files with this machine.

Each job is pinned to a worker from here. Left to Dask, one whose only suitable workers have gone would wait for ever.
"""

import asyncio
import pkgutil
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from crosskern.boards.choice import BoardChoice
from crosskern.distribution.job_archive import JobArchive
from crosskern.distribution.processes import Finished
from crosskern.distribution.worker import abilities, run_archived
from crosskern.errors import CrosskernError, EnvironmentFailure, InputError
from crosskern.targets import Target
from crosskern.verification.abilities import Abilities
from crosskern.verification.job import Job
from crosskern.verification.results import Result
from crosskern.version import __version__

_ATTEMPTS = 3
_TICK = 0.5  # seconds between looks at the list of workers
_SLOW = 4  # times the patience: for a transfer, or a worker that tries its boards


@dataclass
class _Worker:
    abilities: Abilities
    threads: int
    seen: float


@dataclass(frozen=True)
class _Attempt:
    job: Job
    worker: str
    future: Any


async def _greet(address: str, seconds: float) -> None:
    """Checks that a scheduler answers. A Client would wait for ever at a port that accepts and says nothing."""
    from distributed import Security
    from distributed.core import rpc

    async with rpc(address, timeout=seconds, connection_args=Security().get_connection_args("client")) as scheduler:
        await asyncio.wait_for(scheduler.ncores(), seconds + 1)


class Cluster:
    """A connection to a scheduler. `board` is the jobs' choice of boards, which the workers are asked about."""

    def __init__(self, address: str, board: BoardChoice | None = None) -> None:
        try:
            import dask.config
            import dask.utils
            import distributed
        except ImportError:
            raise EnvironmentFailure("--scheduler needs Dask; run: pip install 'crosskern[cluster]'") from None
        try:  # a Client that is given a malformed one hangs for a minute as the process ends
            host, port = distributed.comm.get_address_host_port(address)
        except (ValueError, NotImplementedError):
            host, port = "", 0
        if not (host and 0 < port < 1 << 16):
            raise InputError(f"{address!r} is no scheduler's address; write it like tcp://HOST:8786")
        self._address, self._board = address, board
        self.patience = float(dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))
        self.workers: dict[str, _Worker] = {}  # one that has left stays for a while, since it may be restarting
        self.present: list[str] = []  # those that take work; Dask pauses one that is short of memory
        self._connected: dict[str, int] = {}
        self._refused: dict[str, str] = {}
        try:
            with ThreadPoolExecutor(1) as thread:  # this one may have an event loop, as in a notebook
                thread.submit(asyncio.run, _greet(address, self.patience)).result()
            self.client: Any = distributed.Client(address, timeout=self.patience, set_as_default=False)
        except Exception as error:
            raise EnvironmentFailure(
                f"cannot reach a Dask scheduler at {address} ({error!r}); check the address, and that it is running"
            ) from None
        try:
            self._await_workers()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Disconnects, so that the scheduler drops our files and the workers drop our jobs."""
        with suppress(Exception):
            # The loop is this client's own, and may stop with one of Dask's timers unread.
            self.client.loop.asyncio_loop.set_exception_handler(lambda *_: None)
            self.client.close(timeout=5)

    def targets(self, names: Sequence[str], possible: Iterable[Target]) -> Sequence[str]:
        """Replaces `native` by each worker's best target, and `all` by every one that any has, among the `possible`."""
        if self._board and any(board.targets for board in self._board.boards):
            return names  # the inventory says
        machines = [w.abilities for w in self.workers.values()]
        best, every = [a.native for a in machines], [a.installed for a in machines]
        if self._board:
            best = every = [targets for a in machines for targets in a.boards.values()]
            if not any(every) and {"native", "all"}.intersection(names):
                raise EnvironmentFailure(f"no worker can use {self._board.name}; try `crosskern boards` on one")
        choices = [target.name for target in possible]
        found = {"native": {t for own in best for t in own[-1:]}, "all": {t for own in every for t in own}}
        # With nothing installed, the first target stays, to say what it lacks.
        meanings = {word: [name for name in choices if name in found[word]] or choices[:1] for word in found}
        return [one for name in names for one in meanings.get(name, [name])]

    def run(self, jobs: Sequence[Job]) -> Finished:
        return _Dispatch(self, jobs).run()

    def ask(self, request: Callable[[], Any], slowness: int = 1) -> Any:
        """Makes a request of the scheduler, which may have stopped answering."""
        try:
            if self.client.status != "running":
                raise ConnectionError("the connection was closed")
            return self.client.sync(request, callback_timeout=self.patience * slowness)
        except Exception as error:
            raise EnvironmentFailure(f"the cluster at {self._address} failed with {error!r}; see its logs") from None

    def survey(self) -> None:
        """Brings the workers up to date."""
        self._connected, threads = self.ask(self.client.nthreads), self.ask(self.client.scheduler.ncores_running)
        new = [address for address in threads if address not in self.workers and address not in self._refused]

        async def interview_all() -> list[Abilities | str | None]:
            return await asyncio.gather(*map(self._interview, new))

        for address, answer in zip(new, self.ask(interview_all, 2 * _SLOW + 1), strict=True):
            if isinstance(answer, str):
                self._refused[address] = answer
            elif answer:
                self.workers[address] = _Worker(answer, threads[address], 0)
        self.present, now = [address for address in self.workers if address in threads], time.monotonic()
        for address in self.present:
            self.workers[address].seen = now
        self.workers = {address: w for address, w in self.workers.items() if now - w.seen <= self.patience}

    def has_lost(self, address: str) -> bool:
        return address not in self._connected or address not in self.workers

    async def _interview(self, address: str) -> Abilities | str | None:
        """Asks a worker what it has. Returns a reason if it cannot be used, and None if it has gone."""

        async def call(*request: Any) -> Any:
            answers = await asyncio.wait_for(self.client.run(*request, workers=[address]), self.patience * _SLOW)
            return answers[address]

        try:
            if (
                theirs := await call(pkgutil.resolve_name, "crosskern.version:__version__")
            ) != __version__:  # of any release
                return f"has crosskern {theirs}"
            found: Abilities = await call(abilities, self._board)
        except Exception as error:
            await asyncio.sleep(_TICK)  # for the scheduler to notice a death
            return f"cannot run crosskern ({error!r})" if address in await self.client.nthreads() else None
        return found

    def _await_workers(self) -> None:
        deadline = time.monotonic() + self.patience
        self.survey()
        while not (self.present or self._refused) and time.monotonic() < deadline:
            time.sleep(_TICK)
            self.survey()
        if self._refused:
            faults = "; ".join(f"the worker {address} {fault}" for address, fault in self._refused.items())
            raise EnvironmentFailure(f"{faults}; install crosskern {__version__} on every worker, and restart it")
        if not self.present:
            raise EnvironmentFailure(
                f"no worker joined {self._address} in {self.patience:g} s; start one with: dask worker {self._address}"
            )


def _narrowed(job: Job, machine: Abilities) -> Job:
    """The job with only those of its boards that the machine reaches."""
    if not (job.board and (reached := machine.reached(job.board, job.target.name))):
        return job
    return replace(job, options=replace(job.options, board_choice=replace(job.board, boards=reached)))


class _Dispatch:
    """Hands out the jobs of one run. A suite is sent when its first job starts, and dropped after its last."""

    def __init__(self, cluster: Cluster, jobs: Sequence[Job]) -> None:
        self._cluster, self._client = cluster, cluster.client
        self._waiting, self._running = list(jobs), list[_Attempt]()
        self._losses = Counter[Job]()
        self._unfinished = Counter(job.folder for job in jobs)
        self._sent: dict[Path, tuple[dict[str, str], list[Any]]] = {}

    def run(self) -> Finished:
        try:
            while self._waiting or self._running:
                self._cluster.survey()
                yield from self._collect()
                if self._waiting and not self._cluster.workers:
                    raise EnvironmentFailure(
                        "every worker has left, or is out of memory; see their logs and restart them"
                    )
                yield from self._start()
                self._pause()
        except EnvironmentFailure as error:
            for job in [*(attempt.job for attempt in self._running), *self._waiting]:
                yield job, [job.fault("", "import", error)]

    def _pause(self) -> None:
        deadline = time.monotonic() + (_TICK if self._waiting or self._running else 0)
        while time.monotonic() < deadline and not any(attempt.future.done() for attempt in self._running):
            time.sleep(0.02)

    def _start(self) -> Finished:
        for job in list(self._waiting):
            if not (worker := self._free_worker(job)):
                continue
            try:
                origins, chunks = self._send(job, worker)
            except InputError:  # this machine can say what is wrong, in the words of a local run
                yield self._finish(job, job.run())
            except OSError as error:
                yield self._finish(job, [job.fault("", "import", error)])
            except CrosskernError as error:
                self._cluster.survey()  # raises if it is the scheduler that has gone
                yield from self._lose(job, str(error))
            else:
                # In a partial, Dask does not look for keys and tasks among the job's fields.
                task = partial(run_archived, _narrowed(job, self._cluster.workers[worker].abilities), origins)
                future = self._client.submit(task, *chunks, key=f"crosskern-{uuid.uuid4().hex}", workers=[worker])
                self._running.append(_Attempt(job, worker, future))
            self._waiting.remove(job)

    def _free_worker(self, job: Job) -> str | None:
        """Picks the least busy of the fittest workers. If none is fit, any will do, to report what it lacks.

        A job that was lost has a worker to itself, so that only the one which kills workers is lost again.
        """
        workers = self._cluster.workers
        load = Counter[str]()
        for attempt in self._running:
            load[attempt.worker] += sys.maxsize if self._losses[attempt.job] else 1
        room = {a: 1 if self._losses[job] else workers[a].threads for a in self._cluster.present}
        free = [address for address in room if load[address] < room[address]]
        best = max((job.fitness(worker.abilities) for worker in workers.values()), default=0) if free else 0
        return min((a for a in free if job.fitness(workers[a].abilities) == best), key=load.__getitem__, default=None)

    def _send(self, job: Job, worker: str) -> tuple[dict[str, str], list[Any]]:
        """Sends a suite once, and again only after a loss. The others fetch it from them."""
        if job.folder not in self._sent or any(chunk.status != "finished" for chunk in self._sent[job.folder][1]):
            archive = JobArchive(job)
            scatter = partial(
                self._client.scatter, workers=[worker], hash=False, direct=False, timeout=self._cluster.patience
            )
            chunks = [self._cluster.ask(partial(scatter, chunk), _SLOW) for chunk in archive.chunks()]
            self._sent[job.folder] = archive.origins, chunks
        return self._sent[job.folder]

    def _collect(self) -> Finished:
        for attempt in list(self._running):
            job, future = attempt.job, attempt.future
            is_present = not self._cluster.has_lost(attempt.worker)
            if is_present and not future.done():
                continue
            results, cause = None, f"the worker {attempt.worker} died, or the job's process there did"
            if is_present and future.status in ("finished", "error"):
                try:
                    results = self._cluster.ask(partial(self._client.gather, future, direct=False))
                except CrosskernError as error:
                    cause = str(error)
            if not results:
                self._cluster.survey()  # or the next attempt could go to the worker that has just died
            self._running.remove(attempt)
            future.release()
            if results:
                yield self._finish(job, self._explained(attempt, results))
            else:
                self._sent.pop(job.folder, None)  # the news that its files went with the worker may come later
                yield from self._lose(job, cause)

    def _lose(self, job: Job, cause: str) -> Finished:
        self._losses[job] += 1
        if self._losses[job] < _ATTEMPTS:
            self._waiting.append(job)
        else:
            error = EnvironmentFailure(f"given up after {_ATTEMPTS} attempts, perhaps for lack of memory: {cause}")
            yield self._finish(job, [job.fault("", "import", error)])

    def _finish(self, job: Job, results: list[Result]) -> tuple[Job, list[Result]]:
        self._unfinished[job.folder] -= 1
        if not self._unfinished[job.folder]:
            self._sent.pop(job.folder, None)
        return job, results

    def _explained(self, attempt: _Attempt, results: list[Result]) -> list[Result]:
        job = attempt.job
        if job.fitness(self._cluster.workers[attempt.worker].abilities):
            return results
        reach = f" and reaches {job.board.name}" if job.board else ""
        lack = f"no worker has the toolchain of {job.target.name}{reach}; on {attempt.worker}: "
        return [replace(r, message=lack + r.message) if r.exit_status == 3 else r for r in results]
