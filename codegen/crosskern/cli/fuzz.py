"""The fuzz and reduce commands."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from crosskern.cli import options
from crosskern.errors import InputError
from crosskern.system.outputs import check_folder
from crosskern.targets import DEFAULT_BOARD_WAIT, DEFAULT_TIMEOUT

_Kinds = Annotated[
    list[str] | None, Option("--kind", metavar="KIND", help="float, qdq, int8 or 1-bit. Repeatable.  [default: all]")
]
_Share = Annotated[
    float, Option(metavar="PERCENT", help="The share of incorrect values must be below this; with 0, none may be.")
]


def fuzz(
    targets: options.TargetsOrRuntimes = None,
    seed: options.Seed = 0,
    count: Annotated[int, Option(metavar="N", min=1, help="How many graphs to make.")] = 100,
    kinds: _Kinds = None,
    out: options.Folder = Path("fuzz-failures"),
    vary_switches: Annotated[
        bool, Option("--vary-switches", help="Draw the generator's switches that are not given, for each build.")
    ] = False,
    kernels: Annotated[bool, Option("--kernels", help="Show what each kernel computed, and how often.")] = False,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    max_incorrect: _Share = 0.0,
    max_steps: options.MaxSteps = None,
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
    """Compare targets with an independent runtime on random graphs.

    Each distinct failure is reduced, and written as a suite.
    """
    from crosskern.boards.choice import choose_board
    from crosskern.compare.overrides import overrides
    from crosskern.fuzzing import session
    from crosskern.network import choose_targets
    from crosskern.options.switches import switches_among
    from crosskern.reports.fuzzing import show_finding, show_tallies
    from crosskern.reports.terminal import counting, show
    from crosskern.runners.channel import check_timeout
    from crosskern.runtimes.registry import parse_options

    check_folder("-o", out)
    switches, choice = switches_among(locals()), choose_board(board, boards, board_wait)
    chosen = choose_targets(targets or None, choice, parse_options(runner_options))
    made, notes = session.choose_kinds(kinds or (), chosen)
    for note in notes:
        show(f"warning: {note}", "yellow", stderr=True)
    campaign = session.Campaign(
        targets=chosen,
        kinds=made,
        seed=seed,
        count=count,
        out=out,
        allowed=overrides(rtol=rtol, atol=atol, max_incorrect_percent=max_incorrect, max_steps=max_steps),
        switches=switches,
        varies_switches=vary_switches,
        timeout=check_timeout(timeout),
        board=choice,
    )
    with counting("fuzzing", count) as advance:
        tallies = session.fuzz(
            campaign,
            advance,
            lambda found: show_finding(found, _where(found.result.target, runner_options, board, boards)),
        )
    show_tallies(tallies, kernels)
    if any(tally.findings for tally in tallies.values()):
        raise Exit(1)
    if idle := [target for target, tally in tallies.items() if not tally.count("passed")]:
        raise InputError(f"no graph was checked on {idle[0]}; raise --count, or choose a --kind that it takes")


def reduce(
    suite: options.Suite,
    targets: options.OneTargetOrRuntime = None,
    out: Annotated[
        Path | None, Option("-o", "--out", metavar="SUITE", help="A new folder to write into.  [default: NAME-reduced]")
    ] = None,
    cases: Annotated[list[str] | None, options.cases_option("the first that fails")] = None,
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
    """Shrink a failing suite to the fewest layers that fail in the same way.

    It takes ONNX, TFLite and GraphDef models, and writes an ordinary suite. The exit status is 0 once it has.
    """
    from crosskern.boards.choice import choose_board
    from crosskern.compare.overrides import overrides_among
    from crosskern.compare.plugin import read_plugin
    from crosskern.fuzzing.reducing import session
    from crosskern.network import one_target
    from crosskern.options.switches import switches_among
    from crosskern.reports.fuzzing import show_suite
    from crosskern.reports.terminal import show
    from crosskern.runners.channel import check_timeout
    from crosskern.runtimes.registry import parse_options
    from crosskern.verification.job import Demands, Job

    choice, flags, switches = (
        choose_board(board, boards, board_wait),
        overrides_among(locals()),
        switches_among(locals()),
    )
    target, name = one_target(options.one_name(targets), choice, parse_options(runner_options)), suite.resolve().name
    demands = Demands(plugin=read_plugin(plugin))
    job = Job(name, suite, target, flags, switches, check_timeout(timeout), choice, demands=demands)
    reduced = session.reduce(
        job, out or Path(f"{name}-reduced"), cases or (), lambda count: show(f"layers that fail: {count}", stderr=True)
    )
    uses_plugin = plugin and any(output.tolerance.function for output in reduced.result.outputs)
    where = _where(target.name, runner_options, board, boards) + ["--plugin", str(plugin)] * bool(uses_plugin)
    show_suite(reduced.folder, reduced.operators, reduced.result, where)


def _where(target: str, runner_options: list[str] | None, board: str | None, boards: Path | None) -> list[str]:
    from crosskern.verification.plan import board_options

    own = [option for option in runner_options or () if option.partition("=")[0].rpartition(":")[0] == target]
    return [*(word for option in own for word in ("--runner-option", option)), *board_options(board, boards)]
