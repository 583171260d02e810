"""Prints the results of `verify`, `merge` and `ops`: what failed in detail, what passed in short, and the verdict."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from textwrap import indent

from rich.text import Text

from crosskern.reports import matrix
from crosskern.reports.names import short_names, shorten_quoted
from crosskern.reports.tables import Row, fits, show_table
from crosskern.reports.terminal import counting, show, show_wrapped
from crosskern.reports.text import (
    NOTHING_CHECKED,
    cautions,
    counted,
    describe_failure,
    describe_offload,
    shortened,
    some,
    suite_title,
)
from crosskern.verification.results import Outcome, Result, Results

STYLES: dict[Outcome, str] = {
    "passed": "green",
    "failed": "bold red",
    "expected failure": "yellow",
    "unexpected pass": "bold red",
    "error": "bold yellow",
    "skipped": "dim",
}
_QUIET_SECONDS = 30  # after this long, a log gets a line to show that the run is alive
# How much is printed without -v.
_SUITES_SHOWN = 8
_REMARKS_SHOWN = 8  # of each kind
_WARNINGS_SHOWN = 3  # for each suite
_FAILURES_SHOWN = 5  # of each kind, for a suite on a target
_COMMANDS_SHOWN = 3  # under a failure that several cases share


@contextmanager
def progress(total: int, verbose: bool = False) -> Iterator[Callable[[Results], None]]:
    """Shows progress on stderr. Yields the function to call with each job's results.

    A job gets a line if it did not pass, or with `verbose`. A log has no progress bar, and gets a line now and then.
    """
    done, last_line = 0, time.monotonic()
    with counting("building and running", total) as count:

        def advance(results: Results) -> None:
            nonlocal done, last_line
            count(results)
            done += 1
            is_due = not sys.stderr.isatty() and time.monotonic() - last_line > _QUIET_SECONDS
            if verbose or is_due or (total > 1 and any(result.exit_status for result in results)):
                job, seconds = f"{suite_title(results[0])} on {results[0].target}", sum(r.seconds for r in results)
                show(f"[{done}/{total}] {job}: {matrix.outcome(results)} ({seconds:.1f} s)", stderr=True)
                last_line = time.monotonic()

        yield advance


def show_results(results: Results, verbose: bool = False, notes: Sequence[str] = ()) -> None:
    """Prints the details, then the caller's `notes`, and the verdict as the last line."""
    show_details(results, verbose)
    for note in notes:
        show_wrapped(note, "yellow")
    show(f"Cases: {matrix.summary(results)}", STYLES[matrix.outcome(results)])


def show_details(results: Results, verbose: bool = False, heading: str = "suite") -> None:
    """Prints the failures, the warnings, the table of suites by targets, and the remarks under it."""
    show_failures(results, verbose)
    show_warnings(results, verbose)
    _show_matrix(results, heading, verbose)
    if verbose:
        show_wrapped(matrix.LEGEND, "dim")
        for remark in matrix.remarks(results):
            show_wrapped(remark)
    else:
        for remarks in (matrix.levels, matrix.unchecked, matrix.excused, matrix.skips_and_known_failures):
            _show_some(remarks(results), _REMARKS_SHOWN)
    if matrix.outcome(results) == "skipped":
        show_wrapped(f"error: {NOTHING_CHECKED}", STYLES["error"])


def _show_some(lines: Sequence[str], limit: int) -> None:
    for line in lines[:limit]:
        show_wrapped(line)
    if len(lines) > limit:
        show(f"... and {len(lines) - limit} more like these, which -v lists")


def _show_matrix(results: Results, heading: str, verbose: bool) -> None:
    """Prints a row for each suite and a column for each target.

    If that is too long or too wide, the suites that simply passed share a row, and the targets may become the rows.
    """
    titles, suites = matrix.target_titles(results), matrix.cells(results)

    def rows() -> list[Row]:
        return [[suite, *(_cell(row.get(target)) for target in titles)] for suite, row in suites.items()]

    header = [heading, *titles.values()]
    if not verbose and (len(suites) > _SUITES_SHOWN or not fits(header, rows())):
        suites = _with_passes_joined(suites, heading)
    by_target: list[Row] = [[title, *(_cell(row.get(t)) for row in suites.values())] for t, title in titles.items()]
    if fits(header, rows()):
        show_table(header, rows())
    elif len(suites) < len(titles) and fits(["target", *suites], by_target):
        show_table(["target", *suites], by_target)
    else:
        show_table(header, rows(), names=() if verbose else [heading])


def _with_passes_joined(suites: dict[str, dict[str, Results]], noun: str) -> dict[str, dict[str, Results]]:
    passed = {suite: row for suite, row in suites.items() if all(map(_simply_passed, row.values()))}
    if len(passed) < 2:
        return suites
    others = {suite: row for suite, row in suites.items() if suite not in passed}
    joined: dict[str, list[Result]] = defaultdict(list)
    for row in passed.values():
        for target, results in row.items():
            joined[target] += results
    title = counted(len(passed), f"other {noun}" if others else noun)
    return others | {title: {target: Results(results) for target, results in joined.items()}}


def _simply_passed(results: Results) -> bool:
    return all(result.passed and result.outputs and not result.warnings for result in results)


def _cell(results: Results | None) -> Text:
    return Text() if results is None else Text(matrix.cell(results), STYLES[matrix.outcome(results)])


def show_warnings(results: Results, verbose: bool = False) -> None:
    """Prints each warning once for all the cases that share it. A failure's warnings are printed with the failure."""
    suites: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        for warning in cautions(result):
            if result.outcome != "failed" or warning not in result.warnings:
                suites[suite_title(result)][warning].append(result)
    for suite, warnings in suites.items():
        groups = list(warnings.items())
        limit = len(groups) if verbose else _WARNINGS_SHOWN
        for warning, group in groups[:limit]:
            show_wrapped(_title("WARNING", group), "yellow")
            show_wrapped(indent(_with_short_names(warning, group[0], verbose), "  "))
            if group[0].passed and group[0].debug_command:
                show(f"  {group[0].debug_command}")
        if hidden := [result.case for _, group in groups[limit:] for result in group]:
            show_wrapped(f"More warnings for {suite}, which -v shows: {some(hidden)}", "yellow")
    if suites:
        show("")


def show_failures(results: Results, verbose: bool = False) -> None:
    """Prints each failure once for all the cases and targets that share it."""
    suites: dict[str, dict[tuple[str, str], list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result.exit_status:
            suites[suite_title(result)][describe_failure(result), result.log].append(result)
    for suite, failures in suites.items():
        hidden: list[Result] = []
        shown = Counter[tuple[str, Outcome, str]]()
        for group in failures.values():
            kind = group[0].target, group[0].outcome, group[0].stage
            shown[kind] += 1
            if verbose or shown[kind] <= _FAILURES_SHOWN:
                _show_failure(group, verbose)
            else:
                hidden += group
        if hidden:
            show_wrapped(f"More failures of {suite}, which -v shows: {some(result.case for result in hidden)}\n")


def _show_failure(group: Sequence[Result], verbose: bool) -> None:
    first = group[0]
    show_wrapped(_title(first.outcome.upper(), group), STYLES[first.outcome])
    show_failure(first, verbose)
    commands = [result.debug_command for result in group if result.debug_command]
    for command in commands if verbose else commands[:_COMMANDS_SHOWN]:
        show(f"  {command}")
    show("")


def show_failure(result: Result, verbose: bool = False) -> None:
    """Prints why a case failed, indented, and its log."""
    description = indent(_with_short_names(describe_failure(result), result, verbose), "  ")
    if result.message:  # it may hold options to paste
        show(description)
    else:
        show_wrapped(description)
    if result.log.strip():
        log = result.log if verbose else shortened(result.log)
        show(indent(log.rstrip(), "  "))
    # Values that are right leave a budget or --require-offload as the cause, and the offload explains both.
    if not verbose and result.offload and result.outputs and all(output.passed for output in result.outputs):
        show_wrapped(indent(describe_offload(result.offload, are_names_short=True), "  "))


def _title(word: str, group: Sequence[Result]) -> str:
    cases, targets = some(result.case for result in group), some(result.target for result in group)
    return " ".join(filter(None, (word, suite_title(group[0]), cases, "on", targets)))


def _with_short_names(text: str, result: Result, verbose: bool) -> str:
    return text if verbose else shorten_quoted(text, short_names(output.name for output in result.outputs))
