"""Results in words, for every kind of report."""

from collections import defaultdict
from collections.abc import Iterable

from crosskern.emit import Offload
from crosskern.verification.compare import Comparison
from crosskern.verification.results import Result

NOTHING_CHECKED = "every case was skipped, so nothing was checked; choose another target or other suites"
WHOLE_SUITE = "suite"  # in place of a case's name
_LOG_LINES = 60
_NAMES = 8


def printable(text: str) -> str:
    """With control characters spelled out, since they could steer a terminal or break XML."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def figure(value: float) -> str:
    return f"{value:.3g}"


def percent(value: float) -> str:
    """Never rounded to 0% or 100% unless it is."""
    text = f"{value:.3g}"
    return f"{'>99.9' if text == '100' and value < 100 else text}%"


def describe_comparison(comparison: Comparison) -> str:
    if comparison.problem:
        return comparison.problem
    rule = comparison.tolerance
    allowed = f"rtol {rule.rtol:g} and atol {rule.atol:g}" if rule.max_steps is None else f"{rule.max_steps} step(s)"
    lines = [
        f"{comparison.incorrect} of {comparison.size} values incorrect ({percent(comparison.percent_incorrect)}; "
        f"must be below {rule.max_incorrect_percent:g}%) at {allowed}; "
        f"largest error {figure(comparison.max_error)}"
    ]
    if comparison.non_finite:
        lines.append(f"  {comparison.non_finite} NaN or infinite where a finite value is expected, which always fails")
    for wrong in comparison.worst:
        actual, expected = (f"{v:.9g}" if isinstance(v, float) else v for v in (wrong.actual, wrong.expected))
        lines.append(f"  at {list(wrong.index)}: {actual}, expected {expected} (off by {figure(wrong.error)})")
    return "\n".join(lines)


def describe_failure(result: Result) -> str:
    """Without the log."""
    if result.outcome == "unexpected pass":
        return printable(
            f"unexpected pass: suite.toml expects a failure ({result.reason})\n"
            "Remove that entry, or narrow it with `cases` or `when`."
        )
    wrong = [f"output {n} {c.name!r}: {describe_comparison(c)}" for n, c in enumerate(result.outputs) if not c.passed]
    return printable("\n".join(wrong) or result.message)


def describe_offload(offload: Offload) -> str:
    groups: dict[str, list[str]] = defaultdict(list)
    for step in sorted(offload.steps, key=lambda step: (not step.is_offloaded, -step.multiply_accumulates)):
        groups[f"on {offload.unit}" if step.is_offloaded else f"not on it ({step.reason})"].append(step.name)
    head = f"{percent(offload.percent)} of {offload.multiply_accumulates:,} multiply-accumulates run on {offload.unit}"
    return "\n  ".join([head, *(f"{where}: {some(names)}" for where, names in groups.items())])


def suite_title(result: Result) -> str:
    return f"{result.suite} [{result.variant}]" if result.variant else result.suite


def some(names: Iterable[str]) -> str:
    """The first few, once each."""
    unique = list(filter(None, dict.fromkeys(names)))
    return ", ".join(unique[:_NAMES]) + f" and {len(unique) - _NAMES} more" * (len(unique) > _NAMES)


def shortened(log: str) -> str:
    """Its start has the first error, and its end the last."""
    lines, half = log.splitlines(), _LOG_LINES // 2
    if len(lines) > _LOG_LINES:
        lines[half:-half] = [f"... {len(lines) - _LOG_LINES} more lines ..."]
    return "\n".join(lines)
