"""Results on a terminal or in a CI log."""

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from textwrap import indent
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from crosskern.reports.text import (
    NOTHING_CHECKED,
    cautions,
    describe_comparison,
    describe_failure,
    describe_offload,
    describe_spending,
    figure,
    percent,
    printable,
    shortened,
    some,
    suite_title,
)
from crosskern.verification.bench import Benchmark
from crosskern.verification.loose import Verdict
from crosskern.verification.results import Outcome, Result, Results

_STYLES: dict[Outcome, str] = {
    "passed": "green",
    "failed": "bold red",
    "expected failure": "yellow",
    "unexpected pass": "bold red",
    "error": "bold yellow",
    "skipped": "dim",
}
_WARNINGS_SHOWN = 10  # for a suite
_COMMANDS_SHOWN = 8  # under a fault that cases share
_FAULTS_SHOWN = 5  # of each kind, for a suite on a target


def _console(**options: Any) -> Console:
    """What the locale cannot encode is spelled out, as on a CI agent with none set."""
    console = Console(**options)
    if isinstance(console.file, io.TextIOWrapper) and console.file.errors != "backslashreplace":
        console.file.reconfigure(errors="backslashreplace")
    return console


def show(text: str, style: str = "", stderr: bool = False) -> None:
    """Users' text is never markup, and is never wrapped: a path or a command can be copied whole."""
    _console(stderr=stderr, soft_wrap=True).print(Text(printable(text), style))


def show_table(header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    table = Table(*(Column(Text(title)) for title in header), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    _console(width=10_000).print(table)  # too wide a table wraps; it never loses a figure


def _outcome(results: Results) -> Outcome:
    """The one that decides their exit status."""
    status = results.exit_status
    outcomes = {result.outcome for result in results if result.exit_status == status}
    order: tuple[Outcome, ...] = ("failed", "unexpected pass", "error", "expected failure", "passed")
    return next((outcome for outcome in order if outcome in outcomes), "skipped")


@contextmanager
def progress(total: int) -> Iterator[Callable[[Results], None]]:
    """Gives the function to call with each job's results. It writes to stderr."""
    console = Console(stderr=True, soft_wrap=True)
    columns = SpinnerColumn(), "building and running", MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)

        def advance(results: Results) -> None:
            bar.advance(task)
            seconds = sum(result.seconds for result in results)
            line = f"[{bar.tasks[0].completed}/{total}] {suite_title(results[0])} on {results[0].target}"
            console.print(Text(printable(f"{line}: {_outcome(results)} ({seconds:.1f} s)")))

        yield advance


def show_results(results: Results) -> None:
    show_failures(results)
    _show_warnings(results)
    cells: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        cells[suite_title(result)][result.target].append(result)
    emulated = {result.target for result in results if result.emulated and result.outcome != "skipped"}
    titles = {result.target: result.target + " (emulated)" * (result.target in emulated) for result in results}
    rows = (
        [Text(printable(suite)), *(_cell(Results(row[target])) for target in titles)] for suite, row in cells.items()
    )
    show_table(["suite", *titles.values()], rows)
    show("Each cell has the largest share of incorrect values in any output, and the largest absolute error.", "dim")
    for suite, names in {result.suite: result.unchecked for result in results if result.unchecked}.items():
        show(f"Not checked in {suite}: {', '.join(names)}", "yellow")
    for result in results:
        if result.offload:
            show(f"{suite_title(result)} on {result.target}: {describe_offload(result.offload)}")
    _show_budgets(results)
    _show_reasons(results)
    counts = Counter(result.outcome for result in results)
    words = {"expected failure": "failed as expected", "unexpected pass": "passed unexpectedly", "error": "in error"}
    shown = [outcome for outcome in _STYLES if counts[outcome] or outcome in ("passed", "failed")]
    summary = ", ".join(f"{counts[outcome]} {words.get(outcome, outcome)}" for outcome in shown)
    if warned := sum(bool(result.warnings) for result in results if result.passed):
        summary += f"; {warned} with warnings, which --strict would fail"
    show(f"Cases: {summary}", _STYLES[_outcome(results)])
    if _outcome(results) == "skipped":
        show(f"Error: {NOTHING_CHECKED}", _STYLES["error"])


def _cell(results: Results) -> Text:
    if not len(results):
        return Text("")
    outcome = _outcome(results)
    text = Text(outcome.upper() if any(result.exit_status for result in results) else outcome, _STYLES[outcome])
    if outputs := [output for result in results for output in result.outputs]:
        share, error = max(o.percent_incorrect for o in outputs), max(o.max_error for o in outputs)
        text.append(f" {percent(share)} {figure(error)}")
    if any(result.warnings for result in results if result.passed):
        text.append(" (warning)", "yellow")
    if stopped := [result for result in results if not result.outputs and result.outcome != "skipped"]:
        text.append(" (refused)" if stopped[0].passed else f" ({stopped[0].stage})")
    return text


def _show_warnings(results: Results) -> None:
    """Those of a failure have been told with it."""
    suites: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        for warning in cautions(result)[len(result.warnings) if result.outcome == "failed" else 0 :]:
            suites[suite_title(result)][warning].append(result)
    for suite, warnings in suites.items():
        groups = list(warnings.items())
        for warning, group in groups[:_WARNINGS_SHOWN]:
            show(f"\nWARNING {suite} {some(r.case for r in group)} on {some(r.target for r in group)}", "yellow")
            show(indent("\n".join(filter(None, (warning, group[0].debug_command * group[0].passed))), "  "))
        if untold := [result.case for _, group in groups[_WARNINGS_SHOWN:] for result in group]:
            show(f"\nMore warnings for {suite}: {some(untold)}. --junit and --json list all.", "yellow")


def _show_budgets(results: Results) -> None:
    for suite, target, budget in dict.fromkeys((suite_title(r), r.target, r.budget) for r in results):
        if judged := [describe_spending(spent) for spent in budget if spent.value is not None]:
            show(f"{suite} on {target}: {'; '.join(judged)}")


def show_verdict(verdict: Verdict, is_strict: bool) -> None:
    if verdict.problem:
        show(f"FAILED: {verdict.problem}")
    for comparison in verdict.comparisons:
        name = f" {comparison.name}" * (comparison.name != "0")
        show(f"{'passed' if comparison.passed else 'FAILED'}{name}: {describe_comparison(comparison)}")
    for warning in verdict.warnings:
        show(f"{'FAILED under --strict' if is_strict else 'WARNING'}: {warning}", "yellow")


def _show_reasons(results: Results) -> None:
    groups: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        if result.outcome in ("skipped", "expected failure"):
            groups[result.outcome, result.suite, result.reason].append(result)
    for (outcome, suite, reason), group in groups.items():
        show(f"{outcome.capitalize()}: {suite} on {some(result.target for result in group)}: {reason}", "yellow")


def show_failures(results: Results) -> None:
    """A fault that several cases or targets share is told once."""
    suites: dict[str, dict[tuple[str, str], list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result.exit_status:
            suites[suite_title(result)][describe_failure(result), result.log].append(result)
    for suite, faults in suites.items():
        untold: list[Result] = []
        told = Counter[tuple[str, Outcome, str]]()
        for (description, log), group in faults.items():
            first = group[0]
            told[kind := (first.target, first.outcome, first.stage)] += 1
            if told[kind] > _FAULTS_SHOWN:
                untold += group
                continue
            cases, targets = some(result.case for result in group), some(result.target for result in group)
            title = " ".join(filter(None, (first.outcome.upper(), suite, cases, "on", targets)))
            show(f"\n{title}", _STYLES[first.outcome])
            show(indent(f"{description}\n{shortened(log)}".rstrip(), "  "))
            for command in [result.debug_command for result in group if result.debug_command][:_COMMANDS_SHOWN]:
                show(f"  {command}")
        if untold:
            show(f"\nNot shown for {suite}: {some(result.case for result in untold)}. --junit and --json list all.")


def show_benchmarks(benchmarks: Sequence[Benchmark]) -> None:
    def time(seconds: Sequence[float]) -> str:
        return f"{np.median(seconds) * 1e3:.4g} ms"

    rows = []
    for b in benchmarks:
        row = [b.model, b.target, time(b.seconds), b.peer]
        if b.peer_seconds:
            low, middle, high = np.percentile(np.divide(b.seconds, b.peer_seconds), [10, 50, 90])
            row += [time(b.peer_seconds), f"{middle:#.3g} ({low:#.3g} to {high:#.3g})"]
        rows.append(row)
    show_table(["model", "target", "crosskern", "peer", "peer's time", "crosskern / peer"], rows)
    show("Medians on one pinned thread, with the call from Python on both sides.", "dim")
    show("The range is the 10th to 90th percentile over alternating turns.", "dim")
    for b in benchmarks:
        for output in b.agreement:
            if not output.passed:
                show(
                    f"{b.model}: {output.name!r} differs from its own runtime's: {describe_comparison(output)}",
                    "bold red",
                )
