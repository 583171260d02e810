"""Merges JSON reports, after checking that no shard is missing or repeated."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree as xml

from crosskern.distribution.shards import Shard
from crosskern.errors import InputError
from crosskern.reports.json import Report, read_report
from crosskern.reports.junit import junit_report
from crosskern.targets import NAMED
from crosskern.verification.results import Results

_MISSING_SHOWN = 20


def merge_reports(paths: Sequence[Path]) -> Results:
    """Returns all the results, sorted by suite and target, whatever the order of the files."""
    reports = [(path, read_report(path)) for path in paths]
    _check_shards([(path, report.shard) for path, report in reports if report.shard])
    _check_overlap(reports)
    results = [result for _, report in reports for result in report.results]
    if not results:
        raise InputError(f"there are no results in {', '.join(map(str, paths))}; run them again")
    order = {name: position for position, name in enumerate(NAMED)}
    return Results(sorted(results, key=lambda r: (r.suite, r.variant, order.get(r.target, len(order)), r.target)))


def shard_junit_report(results: Results) -> bytes:
    """Returns a shard's JUnit report. A shard that checked nothing gets no error, since only the merged run can."""
    report = junit_report(results)
    if any(result.outcome != "skipped" for result in results):
        return report
    root = xml.fromstring(report)
    root[:] = [suite for suite in root if suite.get("errors") == "0"]
    root.attrib |= {"tests": str(len(results)), "errors": "0"}
    return bytes(xml.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _check_shards(shards: Sequence[tuple[Path, Shard]]) -> None:
    """Refuses missing or repeated shards. They may come from several runs, if each of those is complete."""
    runs: dict[tuple[str, int], dict[int, tuple[Path, Shard]]] = defaultdict(dict)
    for path, shard in shards:
        run = runs[shard.plan, shard.count]
        if shard.index in run:
            raise InputError(f"{run[shard.index][0]} and {path} are both shard {shard}; give each shard once")
        run[shard.index] = path, shard
    faults = []
    for (_, count), run in runs.items():
        if len(run) < count:
            missing = islice((f"{index}/{count}" for index in range(1, count + 1) if index not in run), _MISSING_SHOWN)
            files = ", ".join(f"{path} ({shard})" for path, shard in run.values())
            targets = ", ".join(next(iter(run.values()))[1].targets)
            more = " and more" if count - len(run) > _MISSING_SHOWN else ""
            faults.append(f"shard {', '.join(missing)}{more} is missing from the run on {targets} that has {files}")
    if len(faults) > 1:
        mend = "the shards of a run need the same suites, targets, options and crosskern version"
        raise InputError("\n  ".join([f"these shards are from different runs, none of them whole; {mend}:", *faults]))
    if faults:
        raise InputError(f"{faults[0]}; give every shard's report")


def _check_overlap(reports: Sequence[tuple[Path, Report]]) -> None:
    seen: dict[tuple[str, ...], int] = {}
    for number, (path, report) in enumerate(reports):
        for result in report.results:
            first = seen.setdefault((result.suite, result.variant, result.target, result.board, result.case), number)
            if first != number:
                raise InputError(
                    f"{reports[first][0]} and {path} both have {result.suite} on {result.target}; give only one of them"
                )
