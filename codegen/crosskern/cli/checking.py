"""The commands that judge: verify and compare."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from crosskern.cli import options
from crosskern.errors import InputError
from crosskern.targets import DEFAULT_BOARD_WAIT, DEFAULT_TIMEOUT, TARGETS


def _clear_report(path: Path) -> None:
    """Before the run, so that one which is cut short leaves no earlier verdict to be taken for its own."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
    except OSError as error:
        raise InputError(f"cannot write the report {path}: {error.strerror}; choose another file") from None


def verify(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="A suite, or a folder of suites.")],
    targets: options.Targets = None,
    jobs: Annotated[int, Option("-j", "--jobs", metavar="N", min=1, help="Suites and targets to work on at once.")] = 1,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write the results as JUnit XML.")] = None,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write the results as JSON.")] = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    max_incorrect: options.MaxIncorrect = None,
    method: options.Method = None,
    hard_quantize: options.HardQuantize = None,
    threshold_skipping: options.ThresholdSkipping = None,
    fuse_qdq: options.FuseQdq = None,
    library: Annotated[
        Path | None, Option(metavar="LIB.so", help="Check this shared library in place of the suites' models.")
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The library's prefix, if it holds several networks.")
    ] = None,
    outputs: Annotated[
        list[str] | None,
        Option("--output", metavar="NAME", help="A suite's output that the library returns, if not all. Repeatable."),
    ] = None,
    board: options.Board = None,
    boards: options.Boards = None,
    board_wait: options.BoardWait = DEFAULT_BOARD_WAIT,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Run suites on targets, and compare with their expected outputs.

    A tolerance or a switch given here overrides the suites' own.
    """
    from crosskern.reports.json import json_report
    from crosskern.reports.junit import junit_report
    from crosskern.reports.terminal import progress, show, show_results
    from crosskern.runners.boards.inventory import choose_board
    from crosskern.verification.matrix import run_jobs
    from crosskern.verification.plan import plan_jobs
    from crosskern.verification.settings import overrides

    if junit and json and junit.resolve() == json.resolve():
        raise InputError(f"--junit and --json both name {junit}; give each a file of its own")
    reports = {path: render for path, render in ((junit, junit_report), (json, json_report)) if path}
    for path in reports:
        _clear_report(path)
    flags, switches = overrides(rtol, atol, max_incorrect, method), (hard_quantize, threshold_skipping, fuse_qdq)
    choice = choose_board(board, boards, board_wait)
    planned = plan_jobs(paths, targets or None, flags, switches, timeout, library, name, outputs or (), choice)
    with progress(len(planned)) as advance:
        results = run_jobs(planned, jobs, advance)
    show_results(results)
    left_out = [known for known in TARGETS if all(job.target.name != known for job in planned)]
    if "all" in (targets or ()) and left_out and not (library or board):
        show(f"Left out, because not installed: {', '.join(left_out)}. `crosskern doctor` says how to add them.")
    for path, render in reports.items():
        path.write_bytes(render(results))
    raise Exit(results.exit_status)


def compare(
    actual: Annotated[Path, Argument(metavar="ACTUAL.npy")],
    expected: Annotated[Path, Argument(metavar="EXPECTED.npy")],
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    max_incorrect: options.MaxIncorrect = None,
    method: options.Method = None,
) -> None:
    """Compare an array with the expected one, by the rule that verify uses."""
    from crosskern.arrays import read_array
    from crosskern.reports.terminal import show
    from crosskern.reports.text import describe_comparison
    from crosskern.verification.compare import compare as compare_arrays
    from crosskern.verification.settings import overrides, tolerances

    got, wanted = read_array(actual), read_array(expected)
    (tolerance,) = tolerances([wanted.dtype], [], [None], overrides(rtol, atol, max_incorrect, method))
    comparison = compare_arrays(got, wanted, tolerance)
    show(f"{'passed' if comparison.passed else 'FAILED'}: {describe_comparison(comparison)}")
    raise Exit(0 if comparison.passed else 1)
