"""Summarises a run, in a size that does not grow with its length."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from crosskern.pytorch.dispatch.records import USUAL_RULE, Finding

FORMAT: dict[str, Any] = {"format": "crosskern-dispatch", "format_version": 1}
_COUNTED = ("passed", "failed", "not compared", "error", "skipped")


@dataclass(frozen=True)
class BadCall:
    index: int  # its `call` in calls.csv
    operator: str
    name: str  # such as mm_3, which its dumps start with
    message: str
    stack: tuple[str, ...]


@dataclass
class Summary:
    """The result of `compare_dispatch`. It is true if it `passed`, and complete once the `with` block has ended."""

    folder: Path
    operators: dict[str, Counter[str]] = field(default_factory=dict)  # the count of each verdict, and of `skipped`
    failed: dict[str, BadCall] = field(default_factory=dict)  # each operator's first failure, in the order of the run
    not_compared: dict[str, str] = field(default_factory=dict)  # each operator's first reason
    errors: dict[str, str] = field(default_factory=dict)  # likewise, where the comparison itself broke
    unfinished: str = "it has not ended"
    rules: dict[str, Counter[str]] = field(default_factory=dict)  # by operator, the calls that passed by a special rule

    @property
    def counts(self) -> dict[str, int]:
        return {verdict: sum(counts[verdict] for counts in self.operators.values()) for verdict in _COUNTED}

    @property
    def first_bad(self) -> BadCall | None:
        return next(iter(self.failed.values()), None)

    @property
    def passed(self) -> bool:
        """Something was compared, every call that was not skipped passed, and the block ran to its end."""
        return bool(self.counts["passed"]) and not (self.failed or self.not_compared or self.errors or self.unfinished)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        counts, lines = self.counts, []
        if bad := self.first_bad:
            lines += [f"The first bad operator is {bad.operator}, at call {bad.index} ({bad.name}), from"]
            lines += [f"    {frame}" for frame in bad.stack]
        failures = {name: call.message for name, call in self.failed.items()}
        for verdict, reasons in (("failed", failures), ("error", self.errors), ("not compared", self.not_compared)):
            for name, reason in reasons.items():
                calls = self.operators[name]
                lines.append(f"{verdict}: {name}, {calls[verdict]} of {calls.total()} calls: {reason}")
        for rule, calls in self.rules.items():
            shares = (f"{name}, {number} of {self.operators[name].total()} calls" for name, number in calls.items())
            lines.append(f"passed by the rule '{rule}': {'; '.join(shares)}")
        if self.not_compared:
            lines.append(
                f"A call that is not compared is no pass. To do without these, skip {list(self.not_compared)}."
            )
        elif not (counts["passed"] or counts["failed"]):
            lines.append(
                "Nothing was compared. Is the model on the device, and run by the thread that is in the block?"
            )
        if self.unfinished:
            lines.append(f"The run is not complete: {self.unfinished}.")
        totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.items() if count or verdict != "error")
        return "\n".join([*lines, f"{'PASSED' if self.passed else 'NOT PASSED'}. Calls: {totals}. See {self.folder}"])

    __repr__ = __str__  # which is what a failed assertion shows


def count(summary: Summary, operator: str, verdict: str) -> None:
    summary.operators.setdefault(operator, Counter())[verdict] += 1


def add(summary: Summary, finding: Finding) -> None:
    place = finding.place
    count(summary, place.operator, finding.verdict)
    if finding.verdict == "failed":
        bad = BadCall(place.index, place.operator, place.name, finding.message, place.stack)
        summary.failed.setdefault(place.operator, bad)
    elif finding.verdict == "passed":
        for rule in sorted({output.rule for output in finding.outputs} - {"", USUAL_RULE}):
            summary.rules.setdefault(rule, Counter())[place.operator] += 1
    else:
        reasons = summary.errors if finding.verdict == "error" else summary.not_compared
        reasons.setdefault(place.operator, finding.message)


def as_json(summary: Summary) -> dict[str, Any]:
    return FORMAT | {
        "passed": summary.passed,
        "unfinished": summary.unfinished,
        "counts": summary.counts,
        "first_bad": summary.first_bad and asdict(summary.first_bad),
        "failed": {name: asdict(call) for name, call in summary.failed.items()},
        "errors": summary.errors,
        "not_compared": summary.not_compared,
        "operators": summary.operators,
        "rules": summary.rules,
    }
