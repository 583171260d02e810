"""Prints the result of `bench`."""

from collections.abc import Sequence
from textwrap import shorten

import numpy as np

from crosskern.reports.names import short_names
from crosskern.reports.tables import show_table
from crosskern.reports.terminal import show, show_wrapped
from crosskern.reports.text import describe_comparison
from crosskern.timing.bench import Benchmark

_NOTE_LENGTH = 320  # a runtime's message may take a page
_LEGEND = (
    "Times are medians. Without a board, both sides are pinned to the same cores and called from Python.\n"
    "The ratio is crosskern's time over the peer's, with its 10th to 90th percentile over alternating turns."
)


def show_benchmarks(benchmarks: Sequence[Benchmark], verbose: bool = False) -> None:
    """Prints the table of times, the peers that were passed over, and last any output that is wrong."""
    header = ["model", "target", "crosskern", "peer's time", "crosskern / peer", "peer"]
    rows = [_row(benchmark) for benchmark in benchmarks]
    show_table(header, rows, names=["model"], prose=["peer"], verbose=verbose)
    if verbose:
        show_wrapped(_LEGEND, "dim")
    for model, note in dict.fromkeys((benchmark.model, note) for benchmark in benchmarks for note in notes(benchmark)):
        show_wrapped(f"{model}: {note if verbose else shorten(note, _NOTE_LENGTH, placeholder=' ...')}", "dim")
    differing = [benchmark for benchmark in benchmarks if not all(output.passed for output in benchmark.agreement)]
    for benchmark in differing:
        short = short_names(output.name for output in benchmark.agreement)
        for output in benchmark.agreement:
            if not output.passed:
                name = output.name if verbose else short[output.name]
                show_wrapped(
                    f"{benchmark.model}: {name!r} differs from its own runtime's: {describe_comparison(output)}"
                )
    if differing:
        show(f"FAILED: {len(differing)} of {len(benchmarks)} gave other outputs than the reference", "bold red")


def notes(benchmark: Benchmark) -> list[str]:
    """Says which peers were passed over, and whether the outputs went unchecked."""
    lines = [f"{each.peer} is passed over, as it {each.reason} ({each.detail})" for each in benchmark.passed_over]
    if benchmark.unchecked:
        lines.append(f"the outputs are not checked: {benchmark.unchecked}")
    return lines


def _row(benchmark: Benchmark) -> list[str]:
    row = [benchmark.model, benchmark.target, _median(benchmark.seconds)]
    if not benchmark.peer_seconds:
        return [*row, "", "", benchmark.peer]
    low, middle, high = np.percentile(np.divide(benchmark.seconds, benchmark.peer_seconds), [10, 50, 90])
    return [*row, _median(benchmark.peer_seconds), f"{middle:#.3g} ({low:#.3g} to {high:#.3g})", benchmark.peer]


def _median(seconds: Sequence[float]) -> str:
    return f"{np.median(seconds) * 1e3:.4g} ms"
