"""The commands that judge: verify, merge and compare."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from crosskern.cli import options
from crosskern.cli.reporting import Html, Json, Junit, Reports, result_reports
from crosskern.errors import InputError
from crosskern.reports import kinds
from crosskern.targets import DEFAULT_BOARD_WAIT, DEFAULT_TIMEOUT, TARGETS

if TYPE_CHECKING:
    from crosskern.compare.overrides import Overrides
    from crosskern.debugging.findings import Diagnosis
    from crosskern.timing.profile import Profile
    from crosskern.verification.job import Job
    from crosskern.verification.results import Results


def verify(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="A suite, or a folder of suites.")],
    targets: options.TargetsOrRuntimes = None,
    jobs: Annotated[int, Option("-j", "--jobs", metavar="N", min=1, help="Suites and targets to work on at once.")] = 1,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Give the jobs to a Dask cluster, in place of -j.")
    ] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Do only part I of N, for `merge` to join.")] = None,
    junit: Junit = None,
    json: Json = None,
    html: Html = None,
    debug: Annotated[bool, Option("--debug", help="Then find the layer, for a failing case of each job.")] = False,
    profile: Annotated[bool, Option("--profile", help="Then time the layers, on a case of each job.")] = False,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    max_incorrect: options.MaxIncorrect = None,
    max_steps: options.MaxSteps = None,
    method: options.Method = None,
    max_ulps: options.MaxUlps = None,
    min_cosine: options.MinCosine = None,
    max_norm_error: options.MaxNormError = None,
    precision: options.Precision = None,
    top_k: options.TopK = None,
    max_error: options.MaxError = None,
    plugin: options.Plugin = None,
    strict: options.Strict = False,
    max_time_ms: Annotated[
        float | None, Option(metavar="MS", help="Fail if a run's median time is more. Not judged under emulation.")
    ] = None,
    max_arena: Annotated[int | None, Option(metavar="BYTES", help="Fail if the arena is larger.")] = None,
    max_size: Annotated[int | None, Option(metavar="BYTES", help="Fail if code plus weights are larger.")] = None,
    hard_quantize: options.HardQuantize = None,
    threshold_skipping: options.ThresholdSkipping = None,
    fuse_qdq: options.FuseQdq = None,
    winograd: options.Winograd = None,
    optimize: options.Optimize = None,
    threads: options.Threads = None,
    library: Annotated[
        Path | None, Option(metavar="LIB.so", help="Check this shared library in place of the suites' models.")
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="For --library: its prefix, if it holds several networks.")
    ] = None,
    outputs: Annotated[
        list[str] | None,
        Option("--output", metavar="NAME", help="For --library: an output that it returns, if not all. Repeatable."),
    ] = None,
    require_offload: Annotated[
        float | None, Option(metavar="PERCENT", help="Fail if less of the work runs on a target's vector unit.")
    ] = None,
    export: Annotated[
        Path | None, Option(metavar="DIR", help="Build, and write the runners and cases for a later `verify DIR`.")
    ] = None,
    runner_options: options.RunnerOptions = None,
    board: options.Board = None,
    boards: options.Boards = None,
    board_wait: options.BoardWait = DEFAULT_BOARD_WAIT,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Run suites on targets, and compare with their expected outputs.

    A tolerance, a budget or a switch given here overrides the suites' own.
    """
    from crosskern.boards.choice import choose_board
    from crosskern.compare.overrides import overrides_among
    from crosskern.compare.plugin import read_plugin
    from crosskern.distribution.run import connect, run_jobs
    from crosskern.distribution.shards import exit_status, parse_shard, take_shard
    from crosskern.options.switches import switches_among
    from crosskern.reports.terminal import progress, show, show_results
    from crosskern.runtimes.registry import parse_options
    from crosskern.suites.settings import budget
    from crosskern.verification.job import Demands, Job
    from crosskern.verification.plan import board_options, check_plugin_is_used, plan_jobs

    if export:
        from crosskern.distribution.export import check_destination

        check_destination(export, [path for path in (junit, json, html) if path])
    read = [("the library", library), ("the plug-in", plugin), ("the inventory", boards)]
    reports = Reports(result_reports(junit, json, html), read)
    if export and (scheduler or shard):
        raise InputError("--export builds everything here; leave --scheduler and --shard to the run of the export")
    flags = overrides_among(locals())
    limits = budget(max_time_ms=max_time_ms, max_arena=max_arena, max_size=max_size)
    demands = Demands(strict, read_plugin(plugin), limits)
    switches, settings = switches_among(locals()), parse_options(runner_options)
    choice, position = choose_board(board, boards, board_wait), None if shard is None else parse_shard(shard)
    with connect(scheduler, choice) as cluster:
        planned = plan_jobs(
            paths,
            targets or None,
            flags,
            switches,
            timeout,
            library,
            name,
            outputs or (),
            choice,
            settings,
            require_offload,
            demands,
            board_options(board, boards),
            cluster.targets(targets or None, library, name) if cluster else None,
        )
        check_plugin_is_used(planned)
        if export:
            raise Exit(_export(planned, flags, export, reports))
        own, part = take_shard(planned, targets or (), *position) if position else (planned, None)
        with progress(len(own)) as advance:
            results = run_jobs(own, jobs, advance, cluster)
    reports.write(results, part)
    if debug or profile:
        reports.write(results, part, *_follow_up(own, results, debug, profile))
    if own:
        show_results(results)
    if part:
        show(f"Shard {part} had {len(own)} of the {len(planned)} jobs. `crosskern merge` judges the whole.")
    left_out = [known for known in TARGETS if all(job.target.name != known for job in planned)]
    if "all" in (targets or ()) and left_out and not board and all(type(job) is Job for job in planned):
        show(f"Left out, because not installed: {', '.join(left_out)}. `crosskern doctor` says how to add them.")
    raise Exit(exit_status(results, part))


def _follow_up(
    jobs: "list[Job]", results: "Results", debug: bool, profile: bool
) -> "tuple[list[Diagnosis], list[Profile]]":
    from crosskern.cli import follow_up
    from crosskern.reports.debugging import show_diagnosis
    from crosskern.reports.profile import show_profile
    from crosskern.reports.terminal import show

    diagnoses = list(follow_up.diagnoses(jobs if debug else [], results, show))
    profiles = list(follow_up.profiles(jobs if profile else [], results, show))
    for diagnosis in diagnoses:
        show_diagnosis(diagnosis)
    for measured in profiles:
        show_profile(measured)
    return diagnoses, profiles


def _export(jobs: "list[Job]", flags: "Overrides", out: Path, reports: Reports) -> int:
    from crosskern.distribution.export import export
    from crosskern.reports.terminal import progress, show, show_failures

    with progress(len(jobs)) as advance:
        results = export(jobs, flags, out, advance)
    reports.write(results)
    show_failures(results)
    show(f"Exported {len(results)} cases and ran none. Run them with: crosskern verify {shlex.quote(str(out))}")
    return min((result.exit_status for result in results if result.exit_status), default=0)


def merge(
    paths: Annotated[list[Path], Argument(metavar="REPORT.json...", help="What `verify --json` wrote.")],
    junit: Junit = None,
    json: Json = None,
    html: Html = None,
) -> None:
    """Join the reports of shards, or of separate runs, and judge the whole.

    A shard that is missing, repeated, unfinished or from another run is an error.
    """
    from crosskern.reports.merge import merge_reports
    from crosskern.reports.terminal import show_results

    read = [("a report that is to be merged", path) for path in paths]
    reports = Reports(result_reports(junit, json, html, kinds.MERGED_JSON), read)
    results = merge_reports(paths)
    reports.write(results)
    show_results(results)
    raise Exit(results.exit_status)


def compare(
    actual: Annotated[Path, Argument(metavar="ACTUAL.npy", help="The array to judge.")],
    expected: Annotated[Path, Argument(metavar="EXPECTED.npy", help="What it should be.")],
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    max_incorrect: options.MaxIncorrect = None,
    max_steps: options.MaxSteps = None,
    method: options.Method = None,
    max_ulps: options.MaxUlps = None,
    min_cosine: options.MinCosine = None,
    max_norm_error: options.MaxNormError = None,
    precision: options.Precision = None,
    top_k: options.TopK = None,
    max_error: options.MaxError = None,
    plugin: options.Plugin = None,
    strict: options.Strict = False,
) -> None:
    """Compare an array with the expected one, as verify does. Two .npz files are compared name by name."""
    from crosskern.compare.overrides import overrides_among
    from crosskern.compare.plugin import read_plugin
    from crosskern.compare.standalone import compare_nested
    from crosskern.reports.terminal import show_verdict

    flags = overrides_among(locals())
    verdict = compare_nested(actual, expected, flags, read_plugin(plugin))
    show_verdict(verdict, strict)
    raise Exit(0 if verdict.passed and not (strict and verdict.warnings) else 1)
