"""Writes the results of `evaluate` as JSON, JUnit XML and an HTML page."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from crosskern.evaluation.results import Accuracy, Evaluation
from crosskern.evaluation.statistics import CONFIDENCE
from crosskern.reports import accuracy, noise
from crosskern.reports.html import page_environment
from crosskern.reports.json import to_strict_json
from crosskern.reports.junit import junit_report
from crosskern.verification.results import Result, Results
from crosskern.version import __version__

FORMAT_VERSION = 1
_CHANGES_SHOWN = 200  # for each target, on the page


def as_json(evaluation: Evaluation) -> bytes:
    report = {
        "format_version": FORMAT_VERSION,
        "crosskern_version": __version__,
        "command": "evaluate",
        "passed": evaluation.passed,
        "exit_status": evaluation.exit_status,
        "confidence": CONFIDENCE,
        **to_strict_json(evaluation),
    }
    return f"{json.dumps(report, indent=1, allow_nan=False)}\n".encode()


def as_junit(evaluation: Evaluation) -> bytes:
    return junit_report(Results(test for row in evaluation.rows for test in _tests(evaluation, row)))


def _tests(evaluation: Evaluation, row: Accuracy) -> Iterator[Result]:
    """One test for the run, which has its figures, and one for each threshold."""
    is_target = any(row is result for result in evaluation.results)
    run = Result(
        suite=Path(row.model).stem if is_target else f"{Path(row.model).stem}-baseline",
        target=row.target,
        case="evaluate",
        stage=row.stage,
        exit_status=row.exit_status if row.error else 0,
        message=row.message or accuracy.describe_figures(row),
        log=row.log,
        warnings=tuple(accuracy.warnings(row)),
        board=row.board,
        level=row.level,
        toolchain=row.toolchain,
        emulated=row.emulated,
        seconds=row.seconds,
    )
    yield run
    for one in row.thresholds:
        message, status = accuracy.describe_threshold(row, one), 0 if one.passed else 1
        yield replace(run, case=one.name, exit_status=status, message=message, warnings=(), seconds=0)


def as_html(evaluation: Evaluation) -> bytes:
    page = page_environment().get_template("accuracy")
    return page.render(evaluation=evaluation, accuracy=accuracy, noise=noise, most=_CHANGES_SHOWN).encode()
