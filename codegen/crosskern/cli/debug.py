"""The debug command."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from crosskern.cli import options
from crosskern.cli.reporting import Html, named
from crosskern.errors import InputError
from crosskern.reports import kinds
from crosskern.system.files import write_whole
from crosskern.system.outputs import claim_outputs
from crosskern.targets import DEFAULT_BOARD_WAIT, DEFAULT_TIMEOUT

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


def debug(
    suite: options.Suite,
    targets: options.OneTarget = None,
    against: _Against = None,
    cases: Annotated[list[str] | None, options.cases_option("every failing case")] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write a row for each case and layer.")] = None,
    html: Html = None,
    dump: Annotated[Path | None, Option(metavar="DIR", help="Write the layers' values and the reference's.")] = None,
    dump_layers: _DumpLayers = None,
    dump_failures: Annotated[bool, Option("--dump-failures", help="Dump only the layers that diverge.")] = False,
    every_layer: Annotated[bool, Option("--all-layers", help="Show the whole table of a long model.")] = False,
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
    hard_quantize: options.HardQuantize = None,
    threshold_skipping: options.ThresholdSkipping = None,
    fuse_qdq: options.FuseQdq = None,
    winograd: options.Winograd = None,
    optimize: options.Optimize = None,
    threads: options.Threads = None,
    runner_options: options.RunnerOptions = None,
    board: options.Board = None,
    boards: options.Boards = None,
    board_wait: options.BoardWait = DEFAULT_BOARD_WAIT,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Step a suite's build, and name the layer that goes wrong.

    It says whether the cause is a wrong kernel, accumulated drift, or a value that flipped at a rounding boundary.
    """
    from crosskern.boards.choice import choose_board
    from crosskern.compare.overrides import overrides_among
    from crosskern.compare.plugin import read_plugin
    from crosskern.debugging import session
    from crosskern.debugging.dump import Dump
    from crosskern.network import one_target
    from crosskern.options.switches import switches_among
    from crosskern.reports.debugging import show_diagnosis, write_layers_csv
    from crosskern.reports.html import html_report
    from crosskern.runners.channel import check_timeout
    from crosskern.runtimes.registry import parse_options
    from crosskern.verification.job import Demands, Job

    if (dump_layers or dump_failures) and not dump:
        raise InputError("--dump-layer and --dump-failures choose what --dump writes; add --dump DIR")
    wanted = Dump(dump, dump_layers or (), dump_failures) if dump else None
    if wanted:
        wanted.check(suite)
    read = [("the plug-in", plugin), ("the inventory", boards), ("the folder of --dump", dump)]
    claim_outputs([*named("--csv", csv, kinds.LAYERS_CSV), *named("--html", html, kinds.LAYERS_PAGE)], read)
    choice, flags = choose_board(board, boards, board_wait), overrides_among(locals())
    target, switches = one_target(options.one_name(targets), choice), switches_among(locals())
    demands = Demands(plugin=read_plugin(plugin))
    job = Job(suite.resolve().name, suite, target, flags, switches, check_timeout(timeout), choice, demands=demands)
    diagnoses = []
    for diagnosis in session.debug(job, session.Request(against, cases or (), parse_options(runner_options), wanted)):
        show_diagnosis(diagnosis, every_layer)
        diagnoses.append(diagnosis)
    if csv:
        write_layers_csv(csv, diagnoses)
    if html:
        write_whole(html, html_report(diagnoses=diagnoses))
    raise Exit(max(diagnosis.exit_status for diagnosis in diagnoses))
