"""Results on a terminal or in a CI log."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from textwrap import indent

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from crosskern.reports.text import describe_comparison, describe_failure, figure, percent, printable
from crosskern.verification.bench import Benchmark
from crosskern.verification.results import Result, Results

_STYLES = {
    "passed": "green",
    "failed": "bold red",
    "expected failure": "yellow",
    "unexpected pass": "bold red",
    "error": "bold yellow",
    "skipped": "dim",
}
_LOG_LINES = 60


def show(text: str, style: str = "", stderr: bool = False) -> None:
    """Users' text is never markup, and is never wrapped: a path or a command can be copied whole."""
    Console(stderr=stderr, soft_wrap=True).print(Text(printable(text), style))


def show_table(header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    table = Table(*(Column(Text(title)) for title in header), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    Console(width=10_000).print(table)  # too wide a table wraps; it never loses a figure


def _outcome(results: Results) -> str:
    return next(result.outcome for result in results if result.exit_status == results.exit_status)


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
            line = f"[{bar.tasks[0].completed}/{total}] {results[0].suite} on {results[0].target}"
            console.print(Text(printable(f"{line}: {_outcome(results)} ({seconds:.1f} s)")))

        yield advance


def show_results(results: Results) -> None:
    _show_failures(results)
    cells: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        cells[result.suite][result.target].append(result)
    titles = {result.target: result.target + " (qemu)" * result.emulated for result in results}
    rows = (
        [Text(printable(suite)), *(_cell(Results(row[target])) for target in titles)] for suite, row in cells.items()
    )
    show_table(["suite", *titles.values()], rows)
    show("Each cell has the largest share of incorrect values in any output, and the largest absolute error.", "dim")
    for suite, names in {result.suite: result.unchecked for result in results if result.unchecked}.items():
        show(f"Not checked in {suite}: {', '.join(names)}", "yellow")
    counts = Counter(result.outcome for result in results)
    summary = f"{counts['passed']} passed, {counts['failed']} failed" + f", {counts['error']} in error" * bool(
        counts["error"]
    )
    show(f"Cases: {summary}", _STYLES[_outcome(results)])


def _cell(results: Results) -> Text:
    outcome = _outcome(results)
    text = Text(outcome if results.passed else outcome.upper(), _STYLES[outcome])
    if outputs := [output for result in results for output in result.outputs]:
        share, error = max(o.percent_incorrect for o in outputs), max(o.max_error for o in outputs)
        text.append(f" {percent(share)} {figure(error)}")
    if stopped := [result.stage for result in results if not result.outputs]:
        text.append(f" ({stopped[0]})")
    return text


def _show_failures(results: Results) -> None:
    """A fault that several cases or targets share is told once."""
    groups: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        if not result.passed:
            groups[result.suite, describe_failure(result), result.log].append(result)
    for (suite, description, log), group in groups.items():
        cases, targets = (
            ", ".join(dict.fromkeys(names)) for names in zip(*((r.case, r.target) for r in group), strict=True)
        )
        title = " ".join(filter(None, (group[0].outcome.upper(), suite, cases, "on", targets)))
        show(f"\n{title}", _STYLES[group[0].outcome])
        show(indent(f"{description}\n{shortened(log)}".rstrip(), "  "))


def shortened(log: str) -> str:
    """Its start has the first error, and its end the last."""
    lines, half = log.splitlines(), _LOG_LINES // 2
    if len(lines) > _LOG_LINES:
        lines[half:-half] = [f"... {len(lines) - _LOG_LINES} more lines ..."]
    return "\n".join(lines)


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
