"""Prints the result of `bench`."""

from collections.abc import Sequence

import numpy as np

from crosskern.reports.names import short_names
from crosskern.reports.tables import show_table
from crosskern.reports.terminal import show, show_wrapped
from crosskern.reports.text import describe_comparison
from crosskern.timing.bench import Benchmark

_LEGEND = (
    "Times are medians. Without a board, both sides are pinned to the same cores and called from Python.\n"
    "The ratio is crosskern's time over the peer's, with its 10th to 90th percentile over alternating turns."
)


def show_benchmarks(benchmarks: Sequence[Benchmark], verbose: bool = False, notes: Sequence[str] = ()) -> None:
    """Prints the table of times, the caller's `notes`, and last any output that differs from the peer's."""
    header = ["model", "target", "crosskern"]
    if any(benchmark.peer for benchmark in benchmarks):
        header += ["peer's time", "crosskern / peer", "peer"]
    rows = [_row(benchmark)[: len(header)] for benchmark in benchmarks]
    show_table(header, rows, names=["model"], prose=["peer"], verbose=verbose)
    if verbose:
        show_wrapped(_LEGEND, "dim")
    for note in notes:
        show_wrapped(note, "dim")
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
        show(f"FAILED: {len(differing)} of {len(benchmarks)} gave other outputs than the peer", "bold red")


def _row(benchmark: Benchmark) -> list[str]:
    row = [benchmark.model, benchmark.target, _median(benchmark.seconds)]
    if not benchmark.peer_seconds:
        return [*row, "", "", benchmark.peer]
    low, middle, high = np.percentile(np.divide(benchmark.seconds, benchmark.peer_seconds), [10, 50, 90])
    return [*row, _median(benchmark.peer_seconds), f"{middle:#.3g} ({low:#.3g} to {high:#.3g})", benchmark.peer]


def _median(seconds: Sequence[float]) -> str:
    return f"{np.median(seconds) * 1e3:.4g} ms"
