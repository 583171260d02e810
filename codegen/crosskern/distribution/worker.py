"""What a Dask worker does for the client: it says what it has, and runs jobs."""

import asyncio
import platform
from pathlib import Path
from typing import Any

from crosskern.boards.board import Board
from crosskern.boards.choice import BoardChoice
from crosskern.build import host
from crosskern.distribution.job_archive import unpack, with_users_paths
from crosskern.distribution.processes import in_own_process
from crosskern.errors import BoardFailure, EnvironmentFailure
from crosskern.runtimes.registry import RuntimeTarget, runtimes
from crosskern.system.scratch import Scratch
from crosskern.targets import ANY_LEVEL, ASCEND, TARGETS
from crosskern.verification.abilities import Abilities
from crosskern.verification.job import Job
from crosskern.verification.results import Result


async def abilities(choice: BoardChoice | None) -> Abilities:
    """Finds what this worker can do. It runs in Dask's event loop, which a slow board must not block."""
    boards = choice.boards if choice else ()
    found = await asyncio.gather(*(asyncio.to_thread(_targets_if_reached, board) for board in boards))
    targets = {ASCEND.name: ASCEND} | ANY_LEVEL | TARGETS  # `native` means the last
    installed = [name for name, target in targets.items() if host.is_installed(target)]
    return Abilities(
        machine=platform.machine(),
        compiled=[name for name, target in targets.items() if host.compiler(target).is_found],
        installed=installed,
        native=[name for name in installed if host.runs_natively(targets[name])],
        runtimes=[name for name in runtimes() if not RuntimeTarget(name).missing_package],
        boards={board.name: targets for board, targets in zip(boards, found, strict=True) if targets is not None},
    )


def _targets_if_reached(board: Board) -> list[str] | None:
    try:
        status = board.status()
    except BoardFailure:
        return None
    return [target.name for target in board.targets] or status.targets


def run_archived(job: Job, origins: dict[str, str], *chunks: bytes) -> list[Result] | None:
    """Runs the job in a child process, where it cannot hurt the worker. Returns None if it did not finish."""
    from distributed import get_worker

    worker: Any = get_worker()
    key = worker.get_current_task()

    def is_wanted() -> bool:
        """Dask cannot interrupt a task, so this one looks for itself whether its client has gone."""
        state = getattr(worker.state.tasks.get(key), "state", None)
        return state == "executing" and worker.status.name not in ("closing", "closed")

    try:
        with Scratch(Path(worker.local_directory).absolute()) as root:
            results = in_own_process(unpack(job, chunks, root), root, is_wanted)
    except OSError as error:
        return [job.fault("", "import", EnvironmentFailure(f"the worker {worker.address} failed: {error}"))]
    return results and [with_users_paths(result, root, origins) for result in results]
