"""The verify and merge commands."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from crosskern.cli import options
from crosskern.cli.declared import takes
from crosskern.cli.reporting import Html, Json, Junit, Reports, Verbose, result_reports
from crosskern.errors import InputError
from crosskern.options import BUDGET, JUDGING, LIBRARY, RUNNING, SIZING, SWITCHES, TOLERANCE, WORKERS
from crosskern.options.running import files_named
from crosskern.reports import kinds
from crosskern.targets import TARGETS

if TYPE_CHECKING:
    from crosskern.compare.overrides import Overrides
    from crosskern.debugging.findings import Diagnosis
    from crosskern.timing.profile import Profile
    from crosskern.verification.job import Job
    from crosskern.verification.results import Results


@takes(*WORKERS, *LIBRARY, *TOLERANCE, *BUDGET, *JUDGING, *SIZING, *SWITCHES, *RUNNING)
def verify(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="A suite, or a folder of suites.")],
    targets: options.TargetsOrRuntimes = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Do only part I of N, for `merge` to join.")] = None,
    junit: Junit = None,
    json: Json = None,
    html: Html = None,
    debug: Annotated[bool, Option("--debug", help="Then find the layer, for a failing case of each job.")] = False,
    profile: Annotated[bool, Option("--profile", help="Then time the layers, on a case of each job.")] = False,
    export: Annotated[
        Path | None, Option(metavar="DIR", help="Build, and write the runners and cases for a later `verify DIR`.")
    ] = None,
    verbose: Verbose = False,
    **values: Any,
) -> None:
    """Run suites on targets, and compare with their expected outputs.

    A tolerance, a budget or a switch given here overrides the suites' own.
    """
    from crosskern.distribution.run import planned_run
    from crosskern.distribution.shards import exit_status, parse_shard, take_shard
    from crosskern.reports.results import progress, show_results
    from crosskern.reports.terminal import show
    from crosskern.verification.run_options import run_options

    if export:
        from crosskern.distribution.export import check_destination

        check_destination(export, [path for path in (junit, json, html) if path])
    reports, asked = Reports(result_reports(junit, json, html), files_named(values)), run_options(**values)
    if export and (asked.scheduler or shard):
        raise InputError("--export builds everything here; leave --scheduler and --shard to the run of the export")
    position = None if shard is None else parse_shard(shard)
    with planned_run(paths, targets or None, asked) as run:
        planned = run.jobs
        if export:
            raise Exit(_export(planned, asked.tolerance, export, reports, verbose))
        own, part = take_shard(planned, targets or (), *position) if position else (planned, None)
        with progress(len(own), verbose) as advance:
            results = replace(run, jobs=own).results(advance)
    reports.write(results, part)
    if debug or profile:
        reports.write(results, part, *_follow_up(own, results, debug, profile, verbose))
    notes, left_out = [], [known for known in TARGETS if all(job.target.name != known for job in planned)]
    if "all" in (targets or ()) and left_out and not asked.board and all(job.compiles_for for job in planned):
        notes.append(
            f"Left out, because not installed: {', '.join(left_out)}. `crosskern doctor` says how to add them."
        )
    if part:
        notes.append(f"Shard {part} had {len(own)} of the {len(planned)} jobs. `crosskern merge` judges the whole.")
    if own:
        show_results(results, verbose, notes)
    else:
        show("\n".join(notes))
    raise Exit(exit_status(results, part))


def _follow_up(
    jobs: "list[Job]", results: "Results", debug: bool, profile: bool, verbose: bool
) -> "tuple[list[Diagnosis], list[Profile]]":
    from crosskern.cli import follow_up
    from crosskern.reports.debugging import show_diagnosis
    from crosskern.reports.profile import show_profile
    from crosskern.reports.terminal import show

    diagnoses = list(follow_up.diagnoses(jobs if debug else [], results, show))
    profiles = list(follow_up.profiles(jobs if profile else [], results, show))
    for diagnosis in diagnoses:
        show_diagnosis(diagnosis, verbose=verbose)
    for measured in profiles:
        show_profile(measured, verbose)
    return diagnoses, profiles


def _export(jobs: "list[Job]", flags: "Overrides", out: Path, reports: Reports, verbose: bool) -> int:
    from crosskern.distribution.export import export
    from crosskern.reports.results import progress, show_failures
    from crosskern.reports.terminal import show

    with progress(len(jobs), verbose) as advance:
        results = export(jobs, flags, out, advance)
    reports.write(results)
    show_failures(results, verbose)
    show(f"Exported {len(results)} cases and ran none. Run them with: crosskern verify {shlex.quote(str(out))}")
    return min((result.exit_status for result in results if result.exit_status), default=0)


def merge(
    paths: Annotated[list[Path], Argument(metavar="REPORT.json...", help="What `verify --json` wrote.")],
    junit: Junit = None,
    json: Json = None,
    html: Html = None,
    verbose: Verbose = False,
) -> None:
    """Join the reports of shards, or of separate runs, and judge the whole.

    A shard that is missing, repeated, unfinished or from another run is an error.
    """
    from crosskern.reports.merge import merge_reports
    from crosskern.reports.results import show_results

    read = [("a report that is to be merged", path) for path in paths]
    reports = Reports(result_reports(junit, json, html, kinds.MERGED_JSON), read)
    results = merge_reports(paths)
    reports.write(results)
    show_results(results, verbose)
    raise Exit(results.exit_status)
