"""Writes results as JUnit XML, with a test suite per suite, variant and target, and a test per case.

It follows junit-10.xsd of Jenkins's xUnit plugin, which allows properties only in a test suite.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree as xml

from crosskern.errors import InputError
from crosskern.reports.text import (
    NOTHING_CHECKED,
    WHOLE_SUITE,
    cautions,
    describe_comparison,
    describe_failure,
    describe_spending,
    printable,
)
from crosskern.verification.results import Outcome, Result, Results

_TAGS: dict[Outcome, str] = {
    "failed": "failure",
    "unexpected pass": "failure",
    "error": "error",
    "expected failure": "skipped",
    "skipped": "skipped",
}


def junit_report(results: Results) -> bytes:
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        groups[f"{result.suite}.{job_label(result.target, result.variant)}"].append(result)
    if all(result.outcome == "skipped" for result in results):  # which Jenkins would show as a success
        status, message = InputError.exit_status, NOTHING_CHECKED
        groups["crosskern"] = [
            Result(suite="", target="", case="", stage="import", exit_status=status, message=message)
        ]
    totals = _totals([result for group in groups.values() for result in group])
    del totals["skipped"]  # not in the schema at this level
    root = xml.Element("testsuites", totals, name="crosskern")
    root.extend(_suite(printable(name), group) for name, group in groups.items())
    xml.indent(root)
    return bytes(xml.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def job_label(target: str, variant: str) -> str:
    return f"{target}+{variant}" if variant else target


def setting_properties(result: Result) -> Iterator[tuple[str, str]]:
    """Yields the properties that say where and how a case ran."""
    named = {"target": result.target, "variant": result.variant, "toolchain": result.toolchain, "board": result.board}
    yield from ((name, value) for name, value in named.items() if value)
    if result.level:
        yield "level", result.level
    yield "emulated", str(result.emulated).lower()
    yield from (("unchecked", name) for name in result.unchecked)


def case_properties(result: Result) -> Iterator[tuple[str, str]]:
    """Yields the properties that hold a case's outcome and figures."""
    yield "outcome", result.outcome
    yield "stage", result.stage
    if result.offload_percent is not None:
        yield "offload_percent", f"{result.offload_percent:g}"
    if result.sequence:
        yield "steps", str(result.sequence.steps)
    if result.sequence and result.sequence.first_wrong_step is not None:
        yield "first_wrong_step", str(result.sequence.first_wrong_step)
    yield from (("warning", warning) for warning in result.warnings)
    yield from (("budget", describe_spending(spent)) for spent in result.budget)
    for output in result.outputs:
        yield f"{output.name}.percent_incorrect", f"{output.percent_incorrect:.9g}"
        yield f"{output.name}.max_error", f"{output.max_error:.9g}"
        if output.rule:
            yield f"{output.name}.rule", output.rule


def _suite(name: str, results: Sequence[Result]) -> xml.Element:
    suite = xml.Element("testsuite", _totals(results), name=name)
    checked = [result for result in results if result.outcome != "skipped"] or results
    pairs = list(dict.fromkeys(pair for result in checked for pair in setting_properties(result)))
    has_several_boards = len({result.board for result in checked}) > 1
    for result in results:
        own = list(case_properties(result))
        if has_several_boards:
            own.append(("board", result.board))
        pairs += ((f"{result.case or WHOLE_SUITE}.{key}", value) for key, value in own)
    properties = xml.SubElement(suite, "properties")
    properties.extend(xml.Element("property", name=printable(key), value=printable(value)) for key, value in pairs)
    first_with: dict[str, Result] = {}  # one failed build gives every case the same long log
    for result in results:
        first = first_with.setdefault(result.log, result)
        log = result.log if first is result or not result.log else f"The log is under {first.case}."
        suite.append(_test(name, result, log))
    return suite


def _totals(results: Sequence[Result]) -> dict[str, str]:
    counts = Counter(_TAGS.get(result.outcome) for result in results)
    return {
        "tests": str(len(results)),
        "failures": str(counts["failure"]),
        "errors": str(counts["error"]),
        "skipped": str(counts["skipped"]),
        "time": f"{sum(result.seconds for result in results):.3f}",
    }


def _test(classname: str, result: Result, log: str) -> xml.Element:
    name = printable(result.case or WHOLE_SUITE)
    test = xml.Element("testcase", classname=classname, name=name, time=f"{result.seconds:.3f}")
    if tag := _TAGS.get(result.outcome):
        description = describe_failure(result)
        summary = printable(f"{result.outcome}: {result.reason}") if tag == "skipped" else description
        fault = xml.SubElement(test, tag, type=result.stage, message=summary.partition("\n")[0])
        fault.text = printable("\n".join(filter(None, (description, log.rstrip(), result.debug_command))))
    if result.outputs or result.passed:  # a pass with no outputs is a refusal
        figures = (f"{output.name!r}: {describe_comparison(output)}" for output in result.outputs)
        xml.SubElement(test, "system-out").text = printable("\n".join(figures) or result.message)
    if remarks := cautions(result):
        xml.SubElement(test, "system-err").text = printable("\n".join(f"warning: {remark}" for remark in remarks))
    return test
