"""Describes the results of `evaluate` in words, and prints them."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from textwrap import indent

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from crosskern.evaluation.results import FIGURES, Accuracy, Change, Evaluation, Threshold
from crosskern.reports.noise import show_noise
from crosskern.reports.results import STYLES
from crosskern.reports.tables import Row, show_table
from crosskern.reports.terminal import show, show_wrapped
from crosskern.reports.text import counted, figure, shortened, target_title
from crosskern.verification.results import Outcome

TITLES = {
    "top_1": "top-1",
    "top_5": "top-5",
    "auc": "AUC",
    "snr": "SNR",
    "agreement": "agreement",
    "baseline_snr": "SNR to baseline",
}
_CHANGES_SHOWN = 5  # for each target, without -v
_QUIET_SECONDS = 30  # after this long, a log gets a line to show that the run is alive


@contextmanager
def progress(total: int) -> Iterator[Callable[[int], None]]:
    """Shows a bar on stderr, or in a log a line now and then. Yields the function that takes each count of samples."""
    stderr, done, last_line = Console(file=sys.stderr), 0, time.monotonic()

    def log(count: int) -> None:
        nonlocal done, last_line
        done += count
        if time.monotonic() - last_line > _QUIET_SECONDS:
            show(f"[{done}/{total}] samples", stderr=True)
            last_line = time.monotonic()

    if not stderr.is_terminal:
        yield log
        return
    columns = "building and running", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=stderr, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=total)
        yield lambda count: bar.advance(task, count)


def show_evaluation(evaluation: Evaluation, verbose: bool = False) -> None:
    """Prints how the data was read, the changed answers, the figures and what went wrong, but not the verdict."""
    show(heading(evaluation))
    for note in evaluation.notes:
        show(f"  {note}")
    for row in (row for row in evaluation.rows if row.changed):
        show_wrapped(f"\n{describe_changes(evaluation, row)}")
        header, cells = change_table(evaluation, row.changed if verbose else row.changed[:_CHANGES_SHOWN])
        show_table(header, cells, names=["sample"], verbose=verbose)
        if len(cells) < len(row.changed):
            show(f"... and {len(row.changed) - len(cells):,} more, which -v and --json list")
    if evaluation.noise:
        show_noise(evaluation.noise, verbose)
    show("")
    header, cells = figure_table(evaluation)
    styles = (STYLES[outcome(row)] if row.exit_status else "" for row in evaluation.rows)
    rows: list[Row] = [[Text(cell, style) for cell in row] for row, style in zip(cells, styles, strict=True)]
    if header[1:]:
        show_table(
            header, rows, optional=[TITLES["baseline_snr"]] if evaluation.metric == "top-k" else [], verbose=verbose
        )
        show("In brackets: 95% confidence intervals.", "dim")
    for row in evaluation.rows:
        for warning in warnings(row):
            show_wrapped(f"warning: {title(evaluation, row)}: {warning}", "yellow")
        for fault in faults(row):
            show_wrapped(f"{outcome(row)}: {title(evaluation, row)}: {fault}", STYLES[outcome(row)])
        if row.log:
            show(indent(row.log.rstrip() if verbose else shortened(row.log), "  "))


def show_verdict(evaluation: Evaluation) -> None:
    show(verdict(evaluation), STYLES[outcome(evaluation)])


def outcome(result: Accuracy | Evaluation) -> Outcome:
    return "passed" if result.passed else "failed" if result.exit_status == 1 else "error"


def heading(evaluation: Evaluation) -> str:
    return f"{evaluation.model} on {counted(evaluation.samples, 'sample')}"


def verdict(evaluation: Evaluation) -> str:
    judged = [threshold for row in evaluation.results for threshold in row.thresholds]
    parts = [f"{sum(one.passed for one in judged)} of {counted(len(judged), 'threshold')} met"] if judged else []
    if broken := sum(bool(row.error) for row in evaluation.rows):
        parts.append(f"{counted(broken, 'run')} did not finish")
    return (
        f"{outcome(evaluation).capitalize()}: {'; '.join(parts)}"
        if parts
        else "Measured, with no threshold to judge by"
    )


def title(evaluation: Evaluation, row: Accuracy) -> str:
    target = target_title(f"{row.target} as {row.level}" if row.level else row.target, row.emulated, row.board)
    return target if row.model == evaluation.model else f"other model on {target}"


def amount(name: str, value: float, digits: int = 2) -> str:
    """Writes a figure of that name in its unit."""
    if "snr" in name:
        return f"{value:.{digits - 1}f} dB"
    return f"{value:.{digits + 2}f}" if name == "auc" else f"{value:.{digits}%}"


def with_interval(row: Accuracy, name: str) -> str:
    if (value := getattr(row, name)) is None:
        return ""
    if not math.isfinite(value):
        return "identical" if value > 0 else amount(name, value)
    low, high = (
        amount(name, end, 2 if "snr" in name else 1).removesuffix(" dB").rstrip("%") for end in row.intervals[name]
    )
    return f"{amount(name, value)} [{low}, {high}]"


def describe_figures(row: Accuracy) -> str:
    return ", ".join(f"{TITLES[name]} {with_interval(row, name)}" for name in FIGURES if name in row.intervals)


def figure_table(evaluation: Evaluation) -> tuple[list[str], list[list[str]]]:
    names = [name for name in FIGURES if any(name in row.intervals for row in evaluation.rows)]
    cells = [[title(evaluation, row), *(with_interval(row, name) for name in names)] for row in evaluation.rows]
    if evaluation.baseline:
        cells[0][0] += " (baseline)"
    return ["target", *(TITLES[name] for name in names)], cells


def describe_changes(evaluation: Evaluation, row: Accuracy) -> str:
    assert evaluation.baseline
    noun = "answer" if evaluation.metric == "top-k" else "output"
    count, source = counted(len(row.changed), noun), title(evaluation, evaluation.baseline)
    text = f"{title(evaluation, row)}: {count} changed from {source}"
    if row.top_1 is None:
        return text
    lost, won = (sum(getattr(x, side) == x.label for x in row.changed) for side in ("baseline", "answer"))
    return f"{text}; {lost:,} became wrong, and {won:,} right"


def change_table(evaluation: Evaluation, changes: Sequence[Change]) -> tuple[list[str], list[list[str]]]:
    has_classes, classes = evaluation.metric == "top-k", evaluation.classes

    def named(value: float | None, is_class: bool = has_classes) -> str:
        if value is None:
            return "none" if is_class else ""
        if not is_class:
            return figure(value)
        return classes[int(value)] if 0 <= value < len(classes) else str(value)

    columns = {
        "sample": [x.sample for x in changes],
        "label": ["" if x.label is None else named(x.label, True) for x in changes],
        "baseline": [named(x.baseline) for x in changes],
        "answer": [named(x.answer) for x in changes],
        "SNR, dB": [f"{x.snr:.1f}" for x in changes],
    }
    kept = {name: cells for name, cells in columns.items() if any(cells)}
    return [*kept], [[*row] for row in zip(*kept.values(), strict=True)]


def warnings(row: Accuracy) -> list[str]:
    lucky = [f"{counted(count, 'sample')} in {TITLES[name]}" for name, count in row.lucky.items() if count]
    found = [f"right only by a tie of scores, which no threshold counts: {', '.join(lucky)}"] if lucky else []
    if row.unanswered:
        found.append(
            f"no answer for {counted(row.unanswered, 'sample')}, which count as wrong: the output is not finite, "
            "or the same for every class"
        )
    return found


def describe_threshold(row: Accuracy, threshold: Threshold) -> str:
    name, rule = threshold.name[4:], f"--{threshold.name.replace('_', '-')} {threshold.limit:g}"
    if name == "drop":
        name = next(name for name in FIGURES if name in row.intervals)
        found = f"{TITLES[name]} is {threshold.value:.6g}{' dB' if name == 'snr' else ''} below the baseline's"
    else:
        found = f"{TITLES[name]} is {threshold.value:.6g}{' dB' if name == 'snr' else ''}"
    ties = " without ties" if row.lucky.get(name) else ""
    return f"{found}{ties}, which {'meets' if threshold.passed else 'misses'} {rule}"


def faults(row: Accuracy) -> list[str]:
    missed = [describe_threshold(row, threshold) for threshold in row.thresholds if not threshold.passed]
    return [row.message] if row.message else missed
