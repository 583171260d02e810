"""The fuzz and reduce commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from crosskern.cli import options
from crosskern.cli.declared import takes
from crosskern.cli.reporting import Verbose
from crosskern.errors import InputError
from crosskern.options import JUDGING, RUNNING, SWITCHES, TOLERANCE, only, reworded
from crosskern.system.outputs import check_folder

if TYPE_CHECKING:
    from crosskern.verification.run_options import RunOptions

_KIND_NAMES = "float, qdq, qoperator, int8, 16x8, 1-bit, fused, qonnx, sequence, algorithm or classical"
_Kinds = Annotated[
    list[str] | None,
    Option("--kind", metavar="KIND", help=f"{_KIND_NAMES}. Repeatable.  [default: all]"),
]
_SHARE = reworded(
    TOLERANCE,
    "max_incorrect_percent",
    "The share of incorrect values must be below this; with 0, none may be.",
    default=0.0,
)


@takes(*only(TOLERANCE, "rtol", "atol", "max_steps"), _SHARE, *SWITCHES, *RUNNING)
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
    verbose: Verbose = False,
    **values: Any,
) -> None:
    """Compare targets with an independent runtime on random graphs.

    Each distinct failure is reduced, and written as a suite.
    """
    from crosskern.fuzzing import session
    from crosskern.network import choose_targets
    from crosskern.reports.fuzzing import show_finding, show_tallies
    from crosskern.reports.terminal import counting, show
    from crosskern.verification.run_options import run_options

    check_folder("-o", out)
    asked = run_options(**values | {_SHARE.name: values[_SHARE.name] or _SHARE.default})
    chosen = choose_targets(targets or None, asked.board_choice, asked.runner_options or {}, asked.own_targets)
    made, notes = session.choose_kinds(kinds or (), chosen)
    for note in notes:
        show(f"warning: {note}", "yellow", stderr=True)
    campaign = session.Campaign(
        targets=chosen, kinds=made, seed=seed, count=count, out=out, options=asked, varies_switches=vary_switches
    )
    with counting("fuzzing", count) as advance:
        tallies = session.fuzz(
            campaign, advance, lambda found: show_finding(found, _where(found.result.target, asked), verbose)
        )
    show_tallies(tallies, kernels, verbose)
    if any(tally.findings for tally in tallies.values()):
        raise Exit(1)
    if idle := [target for target, tally in tallies.items() if not tally.count("passed")]:
        raise InputError(f"no graph was checked on {idle[0]}; raise --count, or choose a --kind that it takes")


@takes(*TOLERANCE, *only(JUDGING, "plugin"), *SWITCHES, *RUNNING)
def reduce(
    suite: options.Suite,
    targets: options.OneTargetOrRuntime = None,
    out: Annotated[
        Path | None, Option("-o", "--out", metavar="SUITE", help="A new folder to write into.  [default: NAME-reduced]")
    ] = None,
    cases: Annotated[list[str] | None, options.cases_option("the first that fails")] = None,
    verbose: Verbose = False,
    **values: Any,
) -> None:
    """Shrink a failing suite to the fewest layers that fail in the same way.

    It takes ONNX, TFLite and GraphDef models, and writes an ordinary suite. The exit status is 0 once it has.
    """
    from crosskern.fuzzing.reducing import session
    from crosskern.network import one_target
    from crosskern.reports.fuzzing import show_suite
    from crosskern.reports.terminal import show
    from crosskern.verification.plan import model_job
    from crosskern.verification.run_options import run_options

    asked = run_options(**values)
    job = model_job(
        suite, one_target(options.one_name(targets), asked.board_choice, asked.runner_options, asked.own_targets), asked
    )
    out = out or Path(f"{job.name}-reduced")

    def tell(count: int) -> None:
        if verbose:
            show(f"layers that fail: {count}", stderr=True)

    reduced = session.reduce(job, out, cases or (), tell)
    where = _where(job.target.name, asked)
    is_judged = any(output.tolerance.function for output in reduced.result.outputs)
    if asked.plugin_source and (is_judged or asked.plugin_source.has_operators):
        where += "--plugin", str(asked.plugin)
    show_suite(reduced.folder, reduced.operators, reduced.result, where, verbose)


def _where(target: str, asked: "RunOptions") -> list[str]:
    """The arguments with which `verify` runs a target in the same place and the same way."""
    settings = (asked.runner_options or {}).get(target, {})
    own = [word for key, value in settings.items() for word in ("--runner-option", f"{target}:{key}={value}")]
    return own + asked.board_arguments
