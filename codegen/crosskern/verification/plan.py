"""The jobs that a request comes to, and the doing of one."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from crosskern.build.elf import read_library
from crosskern.build.host import resolve_targets
from crosskern.errors import InputError
from crosskern.runners.boards.inventory import BoardChoice
from crosskern.runners.channel import check_timeout
from crosskern.verification.expectations import as_expected, check_refusal, skipped
from crosskern.verification.generated import ModelChecker
from crosskern.verification.job import Checker, Job
from crosskern.verification.prebuilt import LibraryChecker, LibraryJob
from crosskern.verification.results import Result
from crosskern.verification.settings import Overrides, Switches
from crosskern.verification.suite import Suite, find_suites, read_suite, suite_settings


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
    check_timeout(timeout)
    return [
        make(name if uses[name] == 1 else str(folder), folder, target, flags, own, timeout, board, variant=variant)
        for name, folder in zip(names, folders, strict=True)
        for variant, own in ({"": switches} if library else _variants(folder, switches)).items()
        for target in chosen
    ]


def _variants(folder: Path, switches: Switches) -> dict[str, Switches]:
    with suppress(InputError):  # running the job reports it
        return suite_settings(folder).variants(switches)
    return {"": switches}


def is_whole(job: Job, suite: Suite) -> bool:
    """Whether the job has one result, from `check_whole`, in place of one for each case."""
    return bool(suite.settings.expected_refusal) and not (isinstance(job, LibraryJob) and suite.cases)


def check_whole(job: Job, suite: Suite) -> Result:
    if isinstance(job, LibraryJob):
        return job.result("", "import", 0, expectation="skip", reason="the suite checks only the generator")
    return skipped(job, suite, "") or check_refusal(job, suite)


def open_checker(job: Job, suite: Suite) -> Checker:
    return LibraryChecker(job, suite) if isinstance(job, LibraryJob) else ModelChecker(job, suite)


def run_job(job: Job) -> list[Result]:
    """A result for every case, or one for the suite if it cannot be read that far, whatever goes wrong."""
    try:
        suite = read_suite(job.folder)
        if is_whole(job, suite):
            return [check_whole(job, suite)]
        results = {case: skipped(job, suite, case.path.name) for case in suite.cases}
        if waiting := [case for case, result in results.items() if not result]:
            checker = open_checker(job, suite)
            try:
                results |= {case: as_expected(job, suite, checker.check(case)) for case in checker.ordered(waiting)}
            finally:
                checker.stop()
    except Exception as error:
        return [job.fault("", "import", error)]
    return list(filter(None, results.values()))
