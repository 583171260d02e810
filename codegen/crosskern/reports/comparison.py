"""Prints the result of `compare`."""

from crosskern.compare import Verdict
from crosskern.reports.terminal import show, show_wrapped
from crosskern.reports.text import describe_comparison, summarize_comparison


def show_verdict(verdict: Verdict, is_strict: bool, verbose: bool = False) -> None:
    """Prints a line for each array that passed and the details of each that failed. The last line is the verdict."""
    if verdict.problem:
        show_wrapped(f"FAILED: {verdict.problem}", "bold red")
        return
    for comparison in verdict.comparisons:
        word = "passed" if comparison.passed else "FAILED"
        title = word if comparison.name == "0" else f"{word} {comparison.name}"
        describe = describe_comparison if verbose or not comparison.passed else summarize_comparison
        show_wrapped(f"{title}: {describe(comparison)}")
    for warning in verdict.warnings:
        show_wrapped(f"{'FAILED under --strict' if is_strict else 'WARNING'}: {warning}", "yellow")
    failed = sum(not comparison.passed for comparison in verdict.comparisons)
    line = f"Arrays: {len(verdict.comparisons) - failed} passed, {failed} failed"
    if not failed and verdict.warnings and is_strict:
        show(f"{line}; FAILED under --strict, for the warnings", "bold red")
    else:
        show(line, "bold red" if failed else "green")
