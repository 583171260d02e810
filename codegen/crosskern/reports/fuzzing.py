"""What `fuzz` and `reduce` found, for the terminal."""

import shlex
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import get_args

from rich.text import Text

from crosskern.fuzzing.tally import Finding, Tally, Verdict
from crosskern.reports.tables import show_table
from crosskern.reports.terminal import show
from crosskern.reports.text import describe_failure, shortened, some
from crosskern.verification.results import Result


def show_suite(folder: Path, operators: Sequence[str], result: Result, where: Sequence[str]) -> None:
    """`where` has the options that choose the same board, runtime settings and plug-in again."""
    layers = f"{len(operators)} layer{'s' * (len(operators) > 1)} ({', '.join(operators)})"
    show(f"{folder}: {layers if operators else 'not reduced'}", "bold")
    show("\n".join(filter(None, (shortened(result.log).rstrip(), describe_failure(result)))))
    path = f"./{folder}" if str(folder).startswith("-") else str(folder)
    show(f"To see it fail: {shlex.join(['crosskern', 'verify', path, '-t', result.target, *where])}\n")


def show_finding(finding: Finding, where: Sequence[str]) -> None:
    show(f"{finding.graphs[0]} on {finding.result.target}: {finding.symptom}", "bold red")
    show_suite(finding.folder, finding.operators, finding.result, where)


def show_tallies(tallies: Mapping[str, Tally], has_kernels: bool) -> None:
    titles = {target: target + " (emulated)" * tally.is_emulated for target, tally in tallies.items()}
    for target, tally in tallies.items():
        if has_kernels and tally.kernels:
            reached = sorted(tally.kernels.items())
            rows = [(name, str(x.steps), str(x.divided), _wrapped(x.operators)) for name, x in reached]
            show_table((f"kernel on {target}", "steps", "on threads", "operators computed in them"), rows)
    verdicts = get_args(Verdict)
    show_table(
        ("target", "kind", *verdicts),
        (
            (titles[target], kind, *(str(tally.verdicts[kind, verdict]) for verdict in verdicts))
            for target, tally in tallies.items()
            for kind in dict.fromkeys(kind for kind, _ in tally.verdicts)
        ),
    )
    for target, tally in tallies.items():
        if tally.kernels and not has_kernels:
            show(f"{target} reached: {', '.join(sorted(tally.kernels))}")
        if tally.refusal:
            show(f"The first refusal: {tally.refusal}", "yellow")
        for finding in tally.findings:
            show(f"{finding.folder}: {finding.symptom}, in {some(finding.graphs)}", "red")


def _wrapped(names: Iterable[str]) -> Text:
    return Text(textwrap.fill(", ".join(sorted(names))))
