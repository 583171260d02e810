"""The jobs that a request comes to, and the doing of one."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from crosskern.build.elf import read_library
from crosskern.build.host import resolve_targets
from crosskern.errors import InputError
from crosskern.runners.boards.inventory import BoardChoice
from crosskern.runners.channel import check_timeout
from crosskern.verification.generated import verify_model
from crosskern.verification.job import Job
from crosskern.verification.prebuilt import LibraryJob, verify_library
from crosskern.verification.results import Result
from crosskern.verification.settings import Overrides, Switches
from crosskern.verification.suite import find_suites, read_suite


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
