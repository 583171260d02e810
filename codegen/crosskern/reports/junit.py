"""Results as JUnit XML: a test suite per suite and target, and a test per case."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from xml.etree import ElementTree as xml

from crosskern.reports.text import describe_comparison, describe_failure, printable
from crosskern.verification.results import Result, Results


def junit_report(results: Results) -> bytes:
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.suite, result.target].append(result)
    root = xml.Element("testsuites", _totals(results), name="crosskern")
    for (suite, target), group in groups.items():
        name = printable(f"{suite}.{target}")
        element = xml.SubElement(root, "testsuite", _totals(group), name=name)
        properties = xml.SubElement(element, "properties")
        xml.SubElement(properties, "property", name="emulated", value=str(group[0].emulated).lower())
        for output in dict.fromkeys(output for result in group for output in result.unchecked):
            xml.SubElement(properties, "property", name="unchecked", value=printable(output))
        element.extend(_test(name, result) for result in group)
    xml.indent(root)
    return bytes(xml.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _totals(results: Sequence[Result]) -> dict[str, str]:
    counts = Counter(result.outcome for result in results)
    seconds = sum(result.seconds for result in results)
    return {
        "tests": str(len(results)),
        "failures": str(counts["failed"]),
        "errors": str(counts["error"]),
        "time": f"{seconds:.3f}",
    }


def _test(classname: str, result: Result) -> xml.Element:
    test = xml.Element(
        "testcase", classname=classname, name=printable(result.case or "suite"), time=f"{result.seconds:.3f}"
    )
    if not result.passed:
        description = describe_failure(result)
        tag = "failure" if result.outcome == "failed" else "error"
        fault = xml.SubElement(test, tag, type=result.stage, message=description.partition("\n")[0])
        fault.text = f"{description}\n{printable(result.log)}".rstrip()
    if result.outputs:
        figures = (f"{output.name!r}: {describe_comparison(output)}" for output in result.outputs)
        xml.SubElement(test, "system-out").text = printable("\n".join(figures))
    return test
