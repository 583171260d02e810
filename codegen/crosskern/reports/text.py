"""Describes results in words, for the terminal, pytest and every kind of report."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from crosskern.reports.names import short_names
from crosskern.targets import ASCEND

if TYPE_CHECKING:  # printing an error must not have to import NumPy
    from crosskern.compare import Comparison
    from crosskern.compare.history import History
    from crosskern.emit import Offload
    from crosskern.verification.budget import Spending
    from crosskern.verification.results import Result

NOTHING_CHECKED = "every case was skipped, so nothing was checked; choose another target or other suites"
WHOLE_SUITE = "suite"  # in place of a case's name
_LOG_LINES = 60
_NAMES = 8
_BUDGETS = {  # what each limits, and the form of an amount
    "max_time_ms": ("time", "{:.4g} ms"),
    "max_arena": ("arena", "{:.0f} bytes"),
    "max_size": ("size of code and weights", "{:.0f} bytes"),
    "max_instructions": ("run", "{:.0f} instructions"),
}
_TRENDS = {
    "grows": ", and the error grows",
    "steady": ", and the error does not grow",
    "fades": ", and the error fades again",
    "unknown": "",
}


def printable(text: str) -> str:
    """Escapes control characters, which could steer a terminal or break XML."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def figure(value: float) -> str:
    return f"{value:.3g}"


def percent(value: float) -> str:
    """Formats a percentage, without ever rounding it to 0% or 100%."""
    text = f"{value:.3g}"
    return f"{'>99.9' if text == '100' and value < 100 else text}%"


def counted(count: int, noun: str) -> str:
    """Returns "1 case" or "2 cases", for a noun with a regular plural."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def describe_comparison(comparison: "Comparison") -> str:
    """Returns the summary, and under it the rule, the patterns, the worst values and the tolerance that would pass."""
    lines = [comparison.problem or summarize_comparison(comparison), *comparison.faults]
    if comparison.rule:
        lines.append(f"rule: {comparison.rule}")
    if comparison.non_finite:
        lines.append(f"{comparison.non_finite} NaN or infinite where a finite value is expected, which always fails")
    lines += [comparison.remark, *(f"pattern: {pattern.description}" for pattern in comparison.patterns)]
    if not comparison.problem:
        for wrong in comparison.worst:
            actual, expected = (f"{v:.9g}" if isinstance(v, float) else v for v in (wrong.actual, wrong.expected))
            lines.append(f"at {list(wrong.index)}: {actual}, expected {expected} (off by {figure(wrong.error)})")
        lines += [_figures(comparison), _non_finite_counts(comparison), _would_pass(comparison)]
    return "\n  ".join(filter(None, lines))


def summarize_comparison(c: "Comparison") -> str:
    """Returns one line with the figures that the comparison's method judges by."""
    rule, share = c.tolerance, percent(c.percent_incorrect)
    count = f"{c.incorrect} of {c.size} {'rows' if rule.kind == 'top-k' else 'values'} incorrect"
    limited = f"{count} ({share}; must be below {rule.max_incorrect_percent:g}%)"
    allowed = f"rtol {rule.rtol:g} and atol {rule.atol:g}" if rule.max_steps is None else f"{rule.max_steps} step(s)"
    match rule.kind:
        case "close":
            head = f"{limited} at {allowed}"
        case "ulp":
            head = f"{limited} at {rule.max_ulps} ulp"
        case "top-k":
            head = f"{limited} in their top {rule.top_k}"
        case "exact":
            head = f"{count} ({share}; none may be) bit for bit"
        case "single-benchmark":
            balance = f"error balance {c.balance:.3g} (must be within {c.balance_limit:.3g})"
            head = f"{count} ({share}; none may be) at an error of {c.error_limit:.3g}; {balance}"
        case "cosine":
            norms = f"ratio of the norms {c.norm_ratio:.6g} (must be within {rule.max_norm_error:g} of 1)"
            head = f"cosine {c.cosine:.9g} (must be at least {rule.min_cosine:.9g}); {norms}; {share} far off"
        case _:
            head = f"judged by the function {rule.function}; {share} differ at the default tolerance"
    cap = "" if rule.max_error is None else f" (must be at most {rule.max_error:g})"
    return f"{head}; largest error {figure(c.max_error)}{cap}"


def _figures(c: "Comparison") -> str:
    if not c.max_error or c.max_error_index is None or c.max_relative_error_index is None:
        return ""
    return (
        f"largest error at {list(c.max_error_index)}; "
        f"largest relative error {figure(c.max_relative_error)} at {list(c.max_relative_error_index)}; "
        f"cosine {c.cosine:.9g}; bias {c.bias:.3g}"
    )


def _non_finite_counts(c: "Comparison") -> str:
    if not (c.actual_nans or c.expected_nans or c.actual_infinities or c.expected_infinities):
        return ""
    nans = f"{c.actual_nans} NaN ({c.expected_nans} expected)"
    return f"{nans} and {c.actual_infinities} infinite ({c.expected_infinities} expected)"


def _would_pass(comparison: "Comparison") -> str:
    if comparison.passed:
        return ""
    if comparison.would_pass is None:
        return "no tolerance covers these errors and still tells right from wrong"
    return "would pass with " + ", ".join(
        f"{key} = {json.dumps(value)}" for key, value in comparison.would_pass.items()
    )


def describe_spending(spent: "Spending") -> str:
    what, amount = _BUDGETS.get(spent.name, (spent.name, "{:g}"))
    limit = amount.format(spent.limit)
    if spent.value is None:
        return f"the budget of {limit} for {what} was not judged: {spent.reason}"
    return f"{what} {amount.format(spent.value)}, {'over' if spent.is_over else 'within'} the budget of {limit}"


def describe_failure(result: "Result") -> str:
    """Says why a case failed. The log and the debug command are left to the caller."""
    if result.outcome == "unexpected pass":
        return printable(
            f"unexpected pass: suite.toml expects a failure ({result.reason})\n"
            "Remove that entry, or narrow it with `cases` or `when`."
        )
    wrong = [f"output {n} {c.name!r}: {describe_comparison(c)}" for n, c in enumerate(result.outputs) if not c.passed]
    over = [describe_spending(spent) for spent in result.budget if spent.is_over]
    course = describe_history(result.sequence) if result.sequence and wrong else ""
    return printable("\n".join(filter(None, (course, *wrong, *over, *result.warnings, result.message))))


def describe_history(history: "History") -> str:
    """Says in which step a sequence first goes wrong, and what the error does from there."""
    if (first := history.first_wrong_step) is None:
        return f"all {counted(history.steps, 'step')} of the sequence are right"
    wrong = (
        f"step {first} of the sequence is the first that is wrong ({history.wrong_steps:,} of {history.steps:,} are)"
    )
    return wrong + _TRENDS[history.trend]


def cautions(result: "Result") -> list[str]:
    """Returns the warnings of a case, and the budgets that could not be judged."""
    return [*result.warnings, *(describe_spending(spent) for spent in result.budget if spent.value is None)]


def describe_offload(offload: "Offload", are_names_short: bool = False) -> str:
    """Says how much of the work runs on the vector unit, which layers do, and why the others do not."""
    short = short_names(step.name for step in offload.steps)
    groups: dict[str, list[str]] = defaultdict(list)
    for step in sorted(offload.steps, key=lambda step: (not step.is_offloaded, -step.multiply_accumulates)):
        where = f"on {offload.unit}" if step.is_offloaded else f"not on it ({step.reason})"
        groups[where].append(short[step.name] if are_names_short else step.name)
    head = f"{percent(offload.percent)} of {offload.multiply_accumulates:,} multiply-accumulates run on {offload.unit}"
    return "\n  ".join([head, *(f"{where}: {some(names)}" for where, names in groups.items())])


def suite_title(result: "Result") -> str:
    return f"{result.suite} [{result.variant}]" if result.variant else result.suite


def target_title(target: str, is_emulated: bool, board: str = "") -> str:
    title = f"{target} on {board}" if board else target
    if is_emulated and target == ASCEND.name:
        return f"{title} (kernels on the CPU)"
    return f"{title} (emulated)" if is_emulated else title


def some(names: Iterable[str]) -> str:
    """Lists the first few distinct names, and counts the rest."""
    unique = list(filter(None, dict.fromkeys(names)))
    listed = ", ".join(unique[:_NAMES])
    return f"{listed} and {len(unique) - _NAMES} more" if len(unique) > _NAMES else listed


def shortened(log: str) -> str:
    """Drops the middle of a long log, since its start has the first error and its end the last."""
    lines, half = log.splitlines(), _LOG_LINES // 2
    if len(lines) > _LOG_LINES:
        lines[half:-half] = [f"... {len(lines) - _LOG_LINES} more lines ..."]
    return "\n".join(lines)
