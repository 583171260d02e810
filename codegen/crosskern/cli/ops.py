"""The ops command, which checks a table of single operators."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from crosskern.cli.declared import takes
from crosskern.cli.reporting import Html, Json, Junit, Reports, Verbose, named, result_reports
from crosskern.errors import InputError
from crosskern.options import BOARD, JUDGING, RUNNING, TOLERANCE, WORKERS, reworded
from crosskern.options.running import files_named
from crosskern.reports import kinds
from crosskern.system.outputs import check_folder, check_outputs, is_same

if TYPE_CHECKING:
    from crosskern.optables.outcomes import RowResult
    from crosskern.reports.rerun import EarlierRun

_FOR_FLOATS = "For all float outputs, in place of the rows' own."
_OPTIONS = (
    reworded(WORKERS, "jobs", "Workers. A device gets one at most."),
    reworded(TOLERANCE, "method", "close, cosine, binary, ulp or single-benchmark."),
    reworded(TOLERANCE, "rtol", f"Relative tolerance. {_FOR_FLOATS}", default=None),
    reworded(TOLERANCE, "atol", f"Absolute tolerance. {_FOR_FLOATS}", default=None),
    reworded(
        TOLERANCE,
        "max_incorrect_percent",
        f"The share of incorrect values must be below this. {_FOR_FLOATS}",
        default=None,
    ),
    reworded(JUDGING, "plugin", "A Python file with your hooks. It is run."),
    reworded(JUDGING, "strict", "Fail a row that has a warning."),
    *BOARD,
    reworded(RUNNING, "timeout", "How long a step of one row may take."),
)


@takes(*_OPTIONS)
def ops(
    path: Annotated[Path, Argument(metavar="CASES.csv", help="A table in the format of CANN's ops-test-kit.")],
    more: Annotated[list[Path] | None, Argument(metavar="[DIR]...", help="Further folders for --replay.")] = None,
    targets: Annotated[
        list[str] | None,
        Option(
            "-t",
            "--target",
            metavar="TARGET",
            help="torch:DEVICE, aclnn, aclnn:N or a generated target. Repeatable.  [default: native]",
        ),
    ] = None,
    out: Annotated[Path | None, Option("-o", "--out", metavar="RESULTS.csv", help="Write the results as CSV.")] = None,
    junit: Junit = None,
    json: Json = None,
    html: Html = None,
    prepare: Annotated[
        Path | None, Option(metavar="DIR", help="Write the inputs and the expected outputs, and run nothing.")
    ] = None,
    data_format: Annotated[str, Option("--format", metavar="bin|npy", help="For --prepare.")] = "bin",
    replay: Annotated[
        list[Path] | None, Option(metavar="DIR...", help="Run on prepared data, from the first folder with the case.")
    ] = None,
    names: Annotated[
        list[str] | None, Option("--case", metavar="NAME", help="Only this testcase_name, or pattern. Repeatable.")
    ] = None,
    operators: Annotated[
        list[str] | None, Option("--op", metavar="NAME", help="Only this operator, or pattern. Repeatable.")
    ] = None,
    priorities: Annotated[
        list[str] | None, Option("--priority", metavar="N[-M]", help="Only these priorities. Repeatable.")
    ] = None,
    rerun: Annotated[
        Path | None, Option(metavar="RESULTS.csv", help="Only what did not pass there, with its targets and its seed.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", min=0, help="For the inputs.  [default: 0]")] = None,
    verbose: Verbose = False,
    **values: Any,
) -> None:
    """Run a table of single operators on devices and generated targets, against a reference on the CPU."""
    from crosskern.optables import plan, store
    from crosskern.optables.judging import FOR_TABLES, flags
    from crosskern.optables.table import read_table
    from crosskern.optables.work import PREPARE, Settings
    from crosskern.reports.operators import write_results
    from crosskern.reports.rerun import read_results
    from crosskern.reports.terminal import counting, show
    from crosskern.verification.results import Results
    from crosskern.verification.run_options import run_options

    if more and not replay:
        raise InputError(f"this command takes one table, but also got {more[0]}")
    folders = (*(replay or ()), *(more or ()))
    outputs = named("-o", out, kinds.OPERATORS_CSV)
    is_rewritten = bool(out and rerun and is_same(out, rerun))  # then it must outlast a run that is cut short
    if is_rewritten and out and is_same(out, path):
        check_outputs(outputs)
    read = [("the results of --rerun", rerun), ("the table", path), *files_named(values)]
    read.append(("the folder of --prepare", prepare))
    reports = Reports([*(() if is_rewritten else outputs), *result_reports(junit, json, html)], read)
    tolerance = flags(*map(values.pop, FOR_TABLES))  # a table has methods of its own
    run = run_options(**values)
    _check_data(prepare, folders, data_format, has_target=bool(targets or run.board))
    table = read_table(path)
    rows = plan.Selection(names or (), operators or (), priorities or ()).rows(table)
    if prepare:
        store.check(prepare, [row.name for row in rows])
    earlier = read_results(rerun, table) if rerun else None
    settings = Settings(
        seed=(earlier.seed if earlier else 0) if seed is None else seed,
        timeout=run.timeout,
        flags=tolerance,
        strict=run.strict,
        plugin=run.plugin_source,
        board=run.board_choice,
        prepare=prepare,
        format=data_format,
        replay=folders,
    )
    plan.check_plugin_is_used(table, settings.plugin)
    asked = _targets_again(earlier, targets, run.board) if earlier and not prepare else targets
    places: list[plan.TargetOrPrepare] = (
        [None] if prepare else [*plan.choose(asked or None, settings.board, run.own_targets)]
    )
    planned = [(x, [r for r in rows if not earlier or earlier.has_failed(r, x.name if x else PREPARE)]) for x in places]
    if earlier and is_rewritten:
        earlier.check_all_are_in({x.name if x else PREPARE: own for x, own in planned})
    if not (count := sum(len(own) for _, own in planned)):
        if out and not is_rewritten:
            write_results(out, table, [], settings.seed)
        show(f"None of these rows failed in {rerun}, so there is nothing to run again.")
        raise Exit(0)
    with counting("rows", count) as advance:
        verdicts = plan.run(planned, settings, run.jobs, advance)
    results = Results(verdict.result for verdict in verdicts)
    if out:
        write_results(out, table, verdicts, settings.seed)
    reports.write(results)
    _show(verdicts, prepare, verbose)
    raise Exit(results.exit_status)


def _targets_again(earlier: "EarlierRun", targets: list[str] | None, board: str | None) -> list[str]:
    from crosskern.optables.work import PREPARE

    if PREPARE in earlier.failed:
        raise InputError(f"{earlier.path} is from --prepare, which ran no row; give --prepare, or leave --rerun out")
    if earlier.board and not (board or targets):  # or an emulator would pass what the board has failed
        raise InputError(f"rows of {earlier.path} failed on the board {earlier.board}; give --board, or choose -t")
    return targets or list(earlier.failed)


def _check_data(prepare: Path | None, replay: tuple[Path, ...], data_format: str, has_target: bool) -> None:
    if data_format not in ("bin", "npy"):
        raise InputError(f"there is no format {data_format!r}; choose bin or npy")
    if prepare and replay:
        raise InputError("--prepare and --replay are two runs; give one")
    if missing := [folder for folder in replay if not folder.is_dir()]:
        raise InputError(f"{missing[0]} is not a folder; give --replay what --prepare wrote")
    if prepare:
        if has_target:
            from crosskern.reports.terminal import show

            show("--prepare runs nothing, so the targets and the board are left for --replay.", "dim", stderr=True)
        check_folder("--prepare", prepare)
        try:
            prepare.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {prepare}: {error.strerror}; choose another") from None


def _show(verdicts: "list[RowResult]", prepared: Path | None, verbose: bool) -> None:
    from crosskern.reports import matrix
    from crosskern.reports.operators import tally
    from crosskern.reports.results import STYLES, show_details, show_failures, show_warnings
    from crosskern.reports.terminal import show
    from crosskern.verification.results import Results

    results = Results(verdict.result for verdict in verdicts)
    if prepared:
        show_failures(results, verbose)
        show_warnings(results, verbose)
        show(f"Nothing was run. Replay the data with --replay {shlex.quote(str(prepared))}")
    else:
        show_details(results, verbose, "operator")
    show(f"Rows: {tally(verdicts)}", STYLES[matrix.outcome(results)])
