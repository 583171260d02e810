"""Arranges results as a table of suites by targets, with remarks. The terminal and the HTML page share it."""

from collections import Counter, defaultdict

from crosskern.reports.text import (
    counted,
    describe_offload,
    describe_spending,
    figure,
    percent,
    some,
    suite_title,
    target_title,
)
from crosskern.verification.results import Outcome, Result, Results

LEGEND = "Each cell has the largest share of incorrect values in any output, and the largest absolute error."
_COUNTED: dict[Outcome, str] = {
    "passed": "passed",
    "failed": "failed",
    "expected failure": "failed as expected",
    "unexpected pass": "passed unexpectedly",
    "error": "in error",
    "skipped": "skipped",
}


def outcome(results: Results) -> Outcome:
    """Returns the outcome that decides the exit status."""
    status = results.exit_status
    outcomes = {result.outcome for result in results if result.exit_status == status}
    order: tuple[Outcome, ...] = ("failed", "unexpected pass", "error", "expected failure", "passed")
    return next((one for one in order if one in outcomes), "skipped")


def cells(results: Results) -> dict[str, dict[str, Results]]:
    """Groups results by suite, and then by target."""
    rows: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        rows[suite_title(result)][result.target].append(result)
    return {suite: {target: Results(own) for target, own in row.items()} for suite, row in rows.items()}


def target_titles(results: Results) -> dict[str, str]:
    emulated = {result.target for result in results if result.emulated and result.outcome != "skipped"}
    return {result.target: target_title(result.target, result.target in emulated) for result in results}


def cell(results: Results) -> str:
    words = [outcome(results).upper() if any(result.exit_status for result in results) else outcome(results)]
    if outputs := [output for result in results for output in result.outputs]:
        words += [percent(max(o.percent_incorrect for o in outputs)), figure(max(o.max_error for o in outputs))]
    if any(result.warnings for result in results if result.passed):
        words.append("(warning)")
    if stopped := [result for result in results if not result.outputs and result.outcome != "skipped"]:
        words.append("(refused)" if stopped[0].passed else f"({stopped[0].stage})")
    return " ".join(words)


def summary(results: Results) -> str:
    counts = Counter(result.outcome for result in results)
    shown = [f"{counts[one]} {words}" for one, words in _COUNTED.items() if counts[one] or one in ("passed", "failed")]
    warned = sum(bool(result.warnings) for result in results if result.passed)
    if warned:
        return f"{', '.join(shown)}; {warned} with warnings, which --strict would fail"
    return ", ".join(shown)


def remarks(results: Results) -> list[str]:
    """Returns every remark that goes under the table."""
    return [
        *_sequences(results),
        *_offloads(results),
        *_budgets(results),
        *levels(results),
        *unchecked(results),
        *excused(results),
        *skips_and_known_failures(results),
    ]


def _sequences(results: Results) -> list[str]:
    """Says how long each suite's sequences are."""
    suites: dict[str, dict[str, int]] = defaultdict(dict)
    for result in results:
        if result.sequence:
            suites[result.suite][result.case] = result.sequence.steps
    lines = []
    for suite, cases in suites.items():
        least, most = min(cases.values()), max(cases.values())
        length = counted(most, "step") if least == most else f"{least:,} to {most:,} steps"
        lines.append(f"{suite} has {counted(len(cases), 'sequence')} of {length}")
    return lines


def _offloads(results: Results) -> list[str]:
    return [f"{suite_title(r)} on {r.target}: {describe_offload(r.offload)}" for r in results if r.offload]


def _budgets(results: Results) -> list[str]:
    lines = []
    for suite, target, budget in dict.fromkeys((suite_title(r), r.target, r.budget) for r in results):
        if judged := [describe_spending(spent) for spent in budget if spent.value is not None]:
            lines.append(f"{suite} on {target}: {'; '.join(judged)}")
    return lines


def unchecked(results: Results) -> list[str]:
    """Names the outputs that were not compared, for each suite."""
    suites = {result.suite: result.unchecked for result in results if result.unchecked}
    return [f"Not checked in {suite}: {', '.join(names)}" for suite, names in suites.items()]


def levels(results: Results) -> list[str]:
    """Names the level that ran, wherever the code has several."""
    suites: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for result in results:
        if result.level:
            suites[result.target, result.level][result.suite] = None
    return [
        f"{target} ran {some(list(names))} at the level {level}. That checks no other level."
        for (target, level), names in suites.items()
    ]


def excused(results: Results) -> list[str]:
    """Gives the rule of the first case of each suite that passed with values outside its tolerance."""
    lines: dict[str, str] = {}
    for result in results:
        output = next((output for output in result.outputs if output.incorrect or result.flips), None)
        if result.passed and output:
            lines.setdefault(result.suite, f"{suite_title(result)} {result.case} on {result.target}: {output.rule}")
    return list(lines.values())


def skips_and_known_failures(results: Results) -> list[str]:
    """Gives the reason for each skip and each expected failure."""
    groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for result in results:
        if result.outcome in ("skipped", "expected failure"):
            groups[result.outcome, result.suite, result.reason].append(result.target)
    return [f"{kind.capitalize()}: {suite} on {some(on)}: {reason}" for (kind, suite, reason), on in groups.items()]
