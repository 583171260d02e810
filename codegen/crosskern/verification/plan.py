"""The jobs that a request comes to, and the doing of one."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from crosskern.boards.choice import BoardChoice
from crosskern.build.elf import read_library
from crosskern.compare.overrides import Overrides
from crosskern.errors import InputError
from crosskern.network import choose_targets
from crosskern.options.switches import Switches
from crosskern.runners.channel import check_timeout
from crosskern.runtimes.registry import RunnerOptions, RuntimeTarget
from crosskern.suites.export_manifest import read_manifest
from crosskern.suites.suite import Suite, find_suites, read_suite, suite_settings
from crosskern.targets import DEFAULT_TIMEOUT, Target
from crosskern.verification.expectations import as_expected, check_refusal, is_generated, skipped
from crosskern.verification.job import Checker, Demands, Job
from crosskern.verification.results import Result
from crosskern.verification.subjects.export import ExportChecker, ExportJob, export_jobs
from crosskern.verification.subjects.generated import ModelChecker
from crosskern.verification.subjects.library import LibraryChecker, LibraryJob
from crosskern.verification.subjects.runtime import RuntimeChecker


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
    runner_options: RunnerOptions | None = None,
    require_offload: float | None = None,
    demands: Demands | None = None,
    where: Sequence[str] = (),
    spelled_out: Sequence[str] | None = None,
) -> list[Job]:
    """`where` has the options that choose `board` again on a command line.

    `spelled_out` is what `targets` mean on a cluster. An export, which is built already, goes by the user's own words.
    """
    if not paths:
        raise InputError("no suite was given; name at least one folder")
    check_timeout(timeout)
    if library is None and (prefix is not None or returned):
        raise InputError("--name and --output are for --library; choose a model's outputs in suite.toml")
    shared = library and read_library(library, prefix)
    chosen = cache(partial(choose_targets, spelled_out or targets, board, runner_options or {}))
    folders, manifest_in = find_suites(paths), cache(read_manifest)
    names = [Path(os.path.abspath(folder)).name for folder in folders]  # noqa: PTH100 - a link keeps its own name
    uses, jobs = Counter(names), list[Job]()
    for name, folder in zip(names, folders, strict=True):
        name = name if uses[name] == 1 else str(folder)
        manifest = manifest_in(folder.resolve().parent)
        is_exported = manifest and folder.resolve().name in manifest.suites
        if (shared or is_exported) and (runner_options or switches.given):
            raise InputError("switches and runner options cannot change code that is already built; leave them out")
        if shared:
            suitable = shared.targets(spelled_out or targets)
            suitable = board.check(suitable) if board else suitable
            jobs += [
                LibraryJob(name, folder, t, flags, switches, timeout, board, shared, (*returned,)) for t in suitable
            ]
        elif manifest and is_exported:
            jobs += export_jobs(name, folder, manifest, targets, flags, timeout, board)
        else:
            variants = _variants(folder, switches)
            jobs += [
                Job(name, folder, target, flags, own, timeout, board, variant=variant * isinstance(target, Target))
                for n, (variant, own) in enumerate(variants.items())
                for target in chosen()
                if n == 0 or isinstance(target, Target)  # the generator's switches mean nothing to a runtime
            ]
    demands = demands or Demands()
    jobs = [replace(job, demands=demands, debug=_debug_arguments(job, demands, where)) for job in jobs]
    return jobs if require_offload is None else _requiring_offload(jobs, require_offload)


def _debug_arguments(job: Job, demands: Demands, where: Sequence[str]) -> tuple[str, ...]:
    """They are fixed here, since a job may run in a copy of its folder."""
    if type(job) is not Job or not isinstance(job.target, Target):
        return ()
    words = [f"./{job.folder}" if str(job.folder).startswith("-") else str(job.folder)]
    for switch, value in job.switches.given.items():
        flag = switch.replace("_", "-")
        words += [f"--{'' if value else 'no-'}{flag}"] if isinstance(value, bool) else [f"--{flag}", str(value)]
    for key, given in job.flags.given.items():
        words += [f"--{key.removesuffix('_percent').replace('_', '-')}", str(given)] * (key != "arguments")
    words += ["--timeout", f"{job.timeout:g}"] * (job.timeout != DEFAULT_TIMEOUT)
    words += ["--plugin", demands.plugin.path] if demands.plugin else []
    return (*words, *where)


def board_options(board: str | None, inventory: Path | None) -> tuple[str, ...]:
    return () if board is None else ("--board", board, *(("--boards", str(inventory)) if inventory else ()))


def check_plugin_is_used(jobs: Sequence[Job]) -> None:
    """Or the user would believe that it had judged."""
    if not any(job.demands.plugin for job in jobs) or any(job.flags.names_plugin for job in jobs):
        return
    try:
        tables = [t for folder in {job.folder for job in jobs} for t in suite_settings(folder).tolerance.levels]
    except InputError:  # that suite may be the one, and it fails the run anyway
        return
    if not any(t.names_plugin for table in tables for t in (table, *table.outputs.values())):
        raise InputError(
            "nothing uses the plug-in; choose its function with --method plugin:FUNCTION, or in suite.toml"
        )


def _requiring_offload(jobs: Sequence[Job], percent: float) -> list[Job]:
    if not 0 <= percent <= 100:
        raise InputError(f"cannot require {percent:g}% to be offloaded; give 0 to 100")
    if not any(isinstance(job.target, Target) and job.target.scalar_core for job in jobs):
        raise InputError("--require-offload is for a target with a unit to offload to; add -t hexagon-hvx")
    return [replace(job, require_offload=percent) for job in jobs]


def _variants(folder: Path, switches: Switches) -> dict[str, Switches]:
    with suppress(InputError):  # running the job reports it
        return suite_settings(folder).variants(switches)
    return {"": switches}


def is_whole(job: Job, suite: Suite) -> bool:
    """Whether the job has one result, from `check_whole`, in place of one for each case."""
    if isinstance(job, ExportJob) and job.settled(""):
        return True
    return bool(suite.settings.expected_refusal) and (is_generated(job) or not suite.cases)


def check_whole(job: Job, suite: Suite) -> Result:
    if not is_generated(job):
        return job.result("", "import", 0, expectation="skip", reason="the suite checks only the generator")
    if isinstance(job, ExportJob) and (settled := job.settled("")):
        return settled
    return skipped(job, suite, "") or check_refusal(job, suite)


def open_checker(job: Job, suite: Suite) -> Checker:
    if isinstance(job, LibraryJob):
        return LibraryChecker(job, suite)
    if isinstance(job, ExportJob):
        return ExportChecker(job, suite)
    if isinstance(job.target, RuntimeTarget):
        return RuntimeChecker(job, suite, job.target)
    return ModelChecker(job, suite, job.target)


def run_job(job: Job) -> list[Result]:
    """A result for every case, or one for the suite if it cannot be read that far, whatever goes wrong."""
    if isinstance(job, ExportJob) and (settled := job.settled("")):
        return [settled]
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
