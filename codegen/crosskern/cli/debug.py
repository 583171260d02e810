"""The debug command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from crosskern.cli import options
from crosskern.cli.declared import takes
from crosskern.cli.reporting import Html, Verbose, named, report_option
from crosskern.errors import InputError
from crosskern.options import JUDGING, RUNNING, SIZING, SWITCHES, TOLERANCE, only
from crosskern.options.running import files_named
from crosskern.reports import kinds
from crosskern.system.files import write_whole
from crosskern.system.outputs import claim_outputs

_Against = Annotated[
    str | None,
    Option(
        metavar="REFERENCE",
        help="files, runtime, numpy, a runtime's name or another target.  "
        "[default: the first of files, runtime and numpy that is there]",
    ),
]
_DumpLayers = Annotated[
    list[str] | None, Option("--dump-layer", metavar="NAME", help="Dump only this layer or tensor. Repeatable.")
]


@takes(*TOLERANCE, *only(JUDGING, "plugin"), *SIZING, *SWITCHES, *RUNNING)
def debug(
    suite: options.Suite,
    targets: options.OneTarget = None,
    against: _Against = None,
    cases: Annotated[list[str] | None, options.cases_option("every failing case")] = None,
    csv: Annotated[Path | None, report_option(help="Write a row for each case and layer.")] = None,
    html: Html = None,
    dump: Annotated[Path | None, Option(metavar="DIR", help="Write the layers' values and the reference's.")] = None,
    dump_layers: _DumpLayers = None,
    dump_failures: Annotated[bool, Option("--dump-failures", help="Dump only the layers that diverge.")] = False,
    every_layer: Annotated[bool, Option("--all-layers", help="Show the whole table of a long model.")] = False,
    verbose: Verbose = False,
    **values: Any,
) -> None:
    """Step a suite's build, and name the layer that goes wrong.

    It says whether the cause is a wrong kernel, accumulated drift, or a value that flipped at a rounding boundary.
    """
    from crosskern.debugging import session
    from crosskern.debugging.dump import Dump
    from crosskern.debugging.findings import Diagnosis
    from crosskern.network import one_target
    from crosskern.reports.debugging import show_diagnosis, write_layers_csv
    from crosskern.reports.html import html_report
    from crosskern.reports.terminal import show
    from crosskern.verification.plan import model_job
    from crosskern.verification.run_options import run_options

    if (dump_layers or dump_failures) and not dump:
        raise InputError("--dump-layer and --dump-failures choose what --dump writes; add --dump DIR")
    wanted = Dump(dump, dump_layers or (), dump_failures) if dump else None
    if wanted:
        wanted.check(suite)
    read = [*files_named(values), ("the folder of --dump", dump)]
    claim_outputs([*named("--csv", csv, kinds.LAYERS_CSV), *named("--html", html, kinds.LAYERS_PAGE)], read)
    asked = run_options(**values)
    job = model_job(suite, one_target(options.one_name(targets), asked.board_choice, None, asked.own_targets), asked)
    diagnoses: list[Diagnosis] = []
    for diagnosis in session.debug(job, session.Request(against, cases or (), wanted)):
        if diagnoses:
            show("")
        show_diagnosis(diagnosis, every_layer, verbose)
        diagnoses.append(diagnosis)
    if csv:
        write_layers_csv(csv, diagnoses)
    if html:
        write_whole(html, html_report(diagnoses=diagnoses))
    raise Exit(max(diagnosis.exit_status for diagnosis in diagnoses))
