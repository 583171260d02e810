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

from crosskern.compare.standalone import Verdict
from crosskern.reports import matrix
from crosskern.reports.text import (
    NOTHING_CHECKED,
    cautions,
    describe_comparison,
    describe_failure,
    printable,
    shortened,
    some,
    suite_title,
)
from crosskern.timing.bench import Benchmark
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
            console.print(Text(printable(f"{line}: {matrix.outcome(results)} ({seconds:.1f} s)")))

        yield advance


@contextmanager
def counting(what: str, total: int) -> Iterator[Callable[[object], None]]:
    """For things that are too many to get a line each. Gives the function to call with each."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), what, MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)
        yield lambda _: bar.advance(task)


def show_results(results: Results, heading: str = "suite") -> None:
    show_failures(results)
    show_warnings(results)
    titles = matrix.target_titles(results)
    rows = (
        [Text(printable(suite)), *(_cell(row[target]) if target in row else "" for target in titles)]
        for suite, row in matrix.cells(results).items()
    )
    show_table([heading, *titles.values()], rows)
    show(matrix.LEGEND, "dim")
    for remark in matrix.remarks(results):
        show(remark)
    show(f"Cases: {matrix.summary(results)}", _STYLES[matrix.outcome(results)])
    if matrix.outcome(results) == "skipped":
        show(f"error: {NOTHING_CHECKED}", _STYLES["error"])


def _cell(results: Results) -> Text:
    return Text(matrix.cell(results), _STYLES[matrix.outcome(results)])


def show_warnings(results: Results) -> None:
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


def show_verdict(verdict: Verdict, is_strict: bool) -> None:
    if verdict.problem:
        show(f"FAILED: {verdict.problem}")
    for comparison in verdict.comparisons:
        name = f" {comparison.name}" * (comparison.name != "0")
        show(f"{'passed' if comparison.passed else 'FAILED'}{name}: {describe_comparison(comparison)}")
    for warning in verdict.warnings:
        show(f"{'FAILED under --strict' if is_strict else 'WARNING'}: {warning}", "yellow")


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
    show("Medians. Without a board, both sides are pinned to the same cores and called from Python.", "dim")
    show("The range is the 10th to 90th percentile over alternating turns.", "dim")
    for b in benchmarks:
        for output in b.agreement:
            if not output.passed:
                show(
                    f"{b.model}: {output.name!r} differs from its own runtime's: {describe_comparison(output)}",
                    "bold red",
                )
