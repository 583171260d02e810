"""What a Dask worker does for the client: it says what it has, and runs jobs."""

import asyncio
import platform
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from crosskern.boards.choice import BoardChoice
from crosskern.boards.inventory import Board
from crosskern.build import host
from crosskern.distribution.job_archive import unpack, with_users_paths
from crosskern.distribution.processes import Child, answered
from crosskern.errors import CrosskernError, EnvironmentFailure
from crosskern.runtimes.registry import RuntimeTarget, runtimes
from crosskern.targets import TARGETS
from crosskern.verification.job import Job
from crosskern.verification.results import Result
from crosskern.verification.subjects.export import ExportJob
from crosskern.verification.subjects.library import LibraryJob
from crosskern.version import __version__


@dataclass(frozen=True)
class Abilities:
    """Targets by name, from least to most preferred."""

    machine: str
    compiled: Sequence[str]
    installed: Sequence[str]  # with an emulator too, where one is needed
    native: Sequence[str]
    runtimes: Sequence[str]
    boards: dict[str, Sequence[str]]  # those that it can log in to, each with its targets

    def fitness(self, job: Job) -> int:
        """0 if it cannot do the job; the higher the better."""
        target = job.target.name
        if isinstance(job.target, RuntimeTarget):
            return int(target in self.runtimes)
        if job.board:
            return int((target in self.compiled or isinstance(job, ExportJob)) and bool(self._reached(job)))
        if isinstance(job, LibraryJob) and job.target.is_portable:  # which is the worker's own kind
            return int(target in self.installed and self.machine in job.library.architecture.machines)
        return (target in self.installed) + (target in self.native)

    def narrowed(self, job: Job) -> Job:
        """With only those of its boards that are reached from here."""
        return replace(job, board=replace(job.board, boards=own)) if job.board and (own := self._reached(job)) else job

    def _reached(self, job: Job) -> tuple[Board, ...]:
        boards = job.board.boards if job.board else ()
        return tuple(board for board in boards if board.name in self.boards and board.takes(TARGETS[job.target.name]))


def version() -> str:
    """Asked first, and of any release, so it must keep its name and place."""
    return __version__


async def abilities(choice: BoardChoice | None) -> Abilities:
    """Dask calls it in the worker's event loop, which a slow board must not stop."""
    boards = choice.boards if choice else ()
    found = await asyncio.gather(*(asyncio.to_thread(_targets_if_reached, board) for board in boards))
    installed = [name for name, target in TARGETS.items() if host.is_installed(target)]
    return Abilities(
        machine=platform.machine(),
        compiled=[name for name, target in TARGETS.items() if host.compiler(target).is_found],
        installed=installed,
        native=[name for name in installed if host.runs_natively(TARGETS[name])],
        runtimes=[name for name in runtimes() if not RuntimeTarget(name).lack],
        boards={board.name: targets for board, targets in zip(boards, found, strict=True) if targets is not None},
    )


def _targets_if_reached(board: Board) -> list[str] | None:
    from crosskern.boards.status import (
        detect_targets,  # paramiko is slow to import
        is_reachable,  # paramiko is slow to import
    )

    if not is_reachable(board):
        return None
    try:
        return [target.name for target in board.targets] or detect_targets(board)
    except CrosskernError:
        return []


def run_parcel(job: Job, origins: dict[str, str], *chunks: bytes) -> list[Result] | None:
    """None if it came to no end. The job gets a process of its own, so that nothing it does can hurt the worker."""
    from distributed import get_worker

    worker: Any = get_worker()
    key = worker.get_current_task()

    def is_wanted() -> bool:
        """Dask cannot interrupt a task, so this one looks for itself whether its client has gone."""
        state = getattr(worker.state.tasks.get(key), "state", None)
        return state == "executing" and worker.status.name not in ("closing", "closed")

    try:
        with tempfile.TemporaryDirectory(prefix="crosskern-", dir=worker.local_directory) as folder:
            root = Path(folder).absolute()
            with closing(Child(scratch=root)) as child:
                child.start(unpack(job, chunks, root))
                while not answered([child], 0.5):
                    if not is_wanted():
                        return None
                results = child.results()
    except OSError as error:
        return [job.fault("", "import", EnvironmentFailure(f"the worker {worker.address} failed: {error}"))]
    return results and [with_users_paths(result, root, origins) for result in results]
