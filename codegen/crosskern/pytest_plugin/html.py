"""Writes the HTML report of a pytest run."""

import pickle
from base64 import b64decode, b64encode
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from crosskern.errors import EnvironmentFailure, GeneratedCodeError
from crosskern.options import JUDGING, RUNNING, only
from crosskern.options.running import files_named
from crosskern.pytest_plugin.items import ResultItem
from crosskern.pytest_plugin.options import values_of
from crosskern.reports import kinds
from crosskern.reports.html import html_report
from crosskern.system.files import write_whole
from crosskern.system.outputs import Output, claim_outputs
from crosskern.verification.results import Result, Results


def report_to(path: Path, config: pytest.Config) -> None:
    if config.getoption("collectonly") or config.getoption("setuponly", False):
        return
    config.pluginmanager.register(_ResultSender())
    if not hasattr(config, "workerinput"):
        read = files_named(values_of(config, (*only(JUDGING, "plugin"), *only(RUNNING, "boards"))))
        claim_outputs([Output("--crosskern-html", path, kinds.RESULTS_PAGE)], read)
        config.pluginmanager.register(_PageWriter(path))


class _ResultSender:
    """Puts each result on its test's report, which xdist carries from its workers."""

    @pytest.hookimpl(tryfirst=True, wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "setup" and isinstance(item, ResultItem) and item.result:
            vars(report)["crosskern_result"] = b64encode(pickle.dumps(item.result)).decode()  # other plugins write JSON
        return report


class _PageWriter:
    """Gathers the results in the process that the user started. Whatever fails the run is on the page too."""

    def __init__(self, path: Path) -> None:
        self._path, self._results = path, dict[str, Result]()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if encoded := getattr(report, "crosskern_result", None):
            self._results[report.nodeid] = pickle.loads(b64decode(encoded))
        self.pytest_collectreport(report)

    def pytest_collectreport(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        """Adds a failure that no result explains, such as a hand-written test's or the death of a worker."""
        known = self._results.get(report.nodeid)
        if report.failed and not (known and known.exit_status):
            suite, _, case = report.nodeid.partition("::")
            status = GeneratedCodeError.exit_status if report.when == "call" else EnvironmentFailure.exit_status
            self._results[report.nodeid] = _from_pytest(suite, case, status, "it failed in pytest", report.longreprtext)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        results = list(self._results.values())
        if exitstatus and not any(result.exit_status for result in results):
            message = f"pytest ended with status {int(exitstatus)}; see its output"
            results.append(_from_pytest("the run", "", EnvironmentFailure.exit_status, message))
        is_cut_short = session.shouldfail or session.shouldstop or exitstatus not in (0, 1)
        note = "pytest stopped before it had run every test." if is_cut_short else ""
        write_whole(self._path, html_report(Results(results), note=note))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_sep("-", f"crosskern: wrote {self._path}")


def _from_pytest(suite: str, case: str, status: int, message: str, log: str = "") -> Result:
    return Result(suite=suite, target="pytest", case=case, stage="run", exit_status=status, message=message, log=log)
