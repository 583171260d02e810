"""Prints what `fuzz` and `reduce` found."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

from crosskern.fuzzing.tally import Finding, GraphStatus, Tally
from crosskern.reports.results import show_failure
from crosskern.reports.tables import show_table
from crosskern.reports.terminal import show, show_wrapped
from crosskern.reports.text import counted, some, target_title
from crosskern.verification.results import Result

_VERDICTS: tuple[GraphStatus, ...] = get_args(GraphStatus)


def show_suite(
    folder: Path, operators: Sequence[str], result: Result, where: Sequence[str], verbose: bool = False
) -> None:
    """Prints how a reduced suite fails, the command that shows it, and what is left of the model.

    `where` has the options that choose the same board, runtime settings and plug-in again.
    """
    show_failure(result, verbose)
    path = f"./{folder}" if str(folder).startswith("-") else str(folder)
    show(f"To see it fail: {shlex.join(['crosskern', 'verify', path, '-t', result.target, *where])}")
    if operators:
        show_wrapped(f"Reduced to {folder}: {counted(len(operators), 'layer')} ({', '.join(operators)})", "bold")
    else:
        show_wrapped(f"Wrote {folder}: not reduced", "bold")


def show_finding(finding: Finding, where: Sequence[str], verbose: bool = False) -> None:
    show_wrapped(f"FAILED {finding.graphs[0]} on {finding.result.target}: {finding.symptom}", "bold red")
    show_suite(finding.folder, finding.operators, finding.result, where, verbose)
    show("")


def show_tallies(tallies: Mapping[str, Tally], has_kernels: bool, verbose: bool = False) -> None:
    """Prints the counts for each target and kind of graph, the distinct failures, and the totals as the last line."""
    for target, tally in tallies.items():
        if has_kernels and tally.kernels:
            _show_kernels(target, tally)
    rows = (
        (target_title(target, tally.is_emulated), kind, *(str(tally.verdicts[kind, verdict]) for verdict in _VERDICTS))
        for target, tally in tallies.items()
        for kind in dict.fromkeys(kind for kind, _ in tally.verdicts)
    )
    show_table(("target", "kind", *_VERDICTS), rows)
    for target, tally in tallies.items():
        if verbose and tally.kernels and not has_kernels:
            show_wrapped(f"{target} reached: {', '.join(sorted(tally.kernels))}")
        if tally.refusal:
            show_wrapped(f"The first refusal on {target}: {tally.refusal}", "yellow")
        for finding in tally.findings:
            show_wrapped(f"{finding.folder}: {finding.symptom}, in {some(finding.graphs)}", "red")
    totals = {verdict: sum(tally.count(verdict) for tally in tallies.values()) for verdict in _VERDICTS}
    counts = (f"{count} {verdict}" for verdict, count in totals.items() if count or verdict in ("passed", "failed"))
    show(f"Graphs: {', '.join(counts)}", "green" if totals["passed"] and not totals["failed"] else "bold red")


def _show_kernels(target: str, tally: Tally) -> None:
    rows = (
        (name, str(use.steps), str(use.divided), ", ".join(sorted(use.operators)))
        for name, use in sorted(tally.kernels.items())
    )
    show_table((f"kernel on {target}", "steps", "on threads", "operators"), rows, prose=["operators"])
    show("")
