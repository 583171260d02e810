"""The profile command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from crosskern.cli import options
from crosskern.cli.declared import takes
from crosskern.cli.reporting import Html, Verbose, named, report_option
from crosskern.errors import InputError
from crosskern.options import BOARD, OPERATORS, RUNNING, SIZING, SWITCHES, only
from crosskern.options.running import files_named
from crosskern.reports import kinds
from crosskern.system.files import is_stream, write_whole
from crosskern.system.outputs import Output, claim_outputs

if TYPE_CHECKING:
    from crosskern.timing.profile import Profile

_FOR_TRACES = ("path", "csv", "trace", "html", "trace_id", "metadata", "verbose")


@takes(OPERATORS, *SIZING, *SWITCHES, *BOARD, *only(RUNNING, "timeout"))
def profile(
    context: Context,
    path: Annotated[
        Path,
        Argument(metavar="PATH", help="A model, which gets seeded inputs; a suite, which gives a case; or traces."),
    ],
    targets: Annotated[
        list[str] | None, Option("-t", "--target", metavar="TARGET", help="One generated target.  [default: native]")
    ] = None,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    bindings: options.Bind = None,
    case: Annotated[str | None, Option(metavar="NAME", help="Of a suite.  [default: the first]")] = None,
    warmup: Annotated[
        int | None, Option(min=0, metavar="N", help="Rounds that do not count.  [default: 3; emulated, 1]")
    ] = None,
    repeats: Annotated[
        int | None, Option(min=1, metavar="N", help="Rounds that do.  [default: 20; emulated, 3]")
    ] = None,
    csv: Annotated[Path | None, report_option("--csv", help="Write a row for each step.")] = None,
    trace: Annotated[Path | None, report_option("--trace", help="Write a Chrome trace.")] = None,
    html: Html = None,
    trace_id: Annotated[str | None, Option(metavar="ID", help="Its id.  [default: 32 random hex digits]")] = None,
    metadata: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Kept in the trace. Repeatable.")] = None,
    verbose: Verbose = False,
    **values: Any,
) -> None:
    """Time each layer of a model's generated code, here or on a board.

    Given a folder that torch_npu's profiler or crosskern.pytorch.profile wrote, report the traces in it.
    """
    from crosskern.network import one_generated_target
    from crosskern.timing.profile import LONGEST_ID
    from crosskern.timing.profiler import Request
    from crosskern.timing.profiler import profile as measure
    from crosskern.verification.run_options import run_options

    if trace_id is not None and not (0 < len(trace_id) <= LONGEST_ID and trace_id.isprintable()):
        raise InputError(f"--trace-id takes 1 to {LONGEST_ID} printable characters")
    reports = [
        *named("--html", html, kinds.PROFILE_PAGE),
        *named("--csv", csv, kinds.PROFILE_CSV),
        *named("--trace", trace, kinds.TRACE),
    ]
    if _has_traces(path):
        _refuse_measuring(context, path)
        _report_traces(path, trace_id, _pairs(metadata or []), reports, verbose)
        return
    claim_outputs(reports, [("the model", path), *files_named(values)])
    asked = run_options(**values)
    target = one_generated_target(options.one_name(targets), asked.board_choice, asked.own_targets)
    result = measure(
        Request(
            path,
            target,
            asked,
            pins=options.parse_inputs(inputs),
            outputs=outputs or (),
            bound=options.parse_bindings(bindings),
            case=case,
            warmup=warmup,
            repeats=repeats,
            trace_id=trace_id,
            metadata=_pairs(metadata or []),
        )
    )
    _report([result], reports, verbose)


def _has_traces(path: Path) -> bool:
    """Whether the path holds a profiler's traces. A suite that keeps some beside its cases is still a suite."""
    from crosskern.suites.suite import SETTINGS, case_names
    from crosskern.timing.traces.folders import find_traces

    return any(find_traces(path)) and not (case_names(path) or (path / SETTINGS).exists())


def _refuse_measuring(context: Context, path: Path) -> None:
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name not in _FOR_TRACES and source and source.name == "COMMANDLINE":
            raise InputError(f"{option.opts[-1]} is for a model or a suite, but {path} has traces; leave it out")


def _report_traces(
    path: Path, trace_id: str | None, metadata: dict[str, str], reports: Sequence[Output], verbose: bool
) -> None:
    from crosskern.timing.traces.folders import read_traces, trace_files

    read = [("the profiler's own file", file) for file in trace_files(path)]
    try:
        found, faults = read_traces(path)  # their number and their ranks decide the names of the files
    except InputError:
        claim_outputs(reports, read)
        raise
    claim_outputs([replace(report, path=file) for report in reports for file in _files(report, found)], read)
    profiles = [replace(x, trace_id=trace_id or x.trace_id, metadata={**x.metadata, **metadata}) for x in found]
    _report(profiles, reports, verbose)
    if faults:
        raise InputError("\n".join([f"{len(faults)} more trace(s) cannot be read:", *faults]))


def _files(report: Output, profiles: "Sequence[Profile]") -> list[Path]:
    """The file that each profile goes to. They share a page, and they share a stream."""
    from crosskern.timing.traces.folders import names_for

    if report.option == "--html" or is_stream(report.path):
        return [report.path for _ in profiles]
    return names_for(report.path, profiles)


def _report(profiles: "Sequence[Profile]", reports: Sequence[Output], verbose: bool) -> None:
    from crosskern.reports.html import html_report
    from crosskern.reports.profile import show_profile, write_profile_csv, write_trace
    from crosskern.reports.terminal import show

    for n, result in enumerate(profiles):
        if n:
            show("")
        show_profile(result, verbose)
    for report in reports:
        if report.option == "--html":
            write_whole(report.path, html_report(profiles=profiles))
            continue
        for file, result in zip(_files(report, profiles), profiles, strict=True):
            if report.option == "--csv":
                write_profile_csv(file, result)
                show(f"Wrote {file}")
            else:
                write_trace(file, result)
                show(f"Wrote {file}, with the trace id {result.trace_id}")


def _pairs(arguments: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for key, equals, value in (argument.partition("=") for argument in arguments):
        if not (key and equals):
            raise InputError(f"--metadata {key}{equals}{value}: write it as KEY=VALUE")
        if key in pairs:
            raise InputError(f"--metadata has {key!r} twice; keep one")
        pairs[key] = value
    return pairs
