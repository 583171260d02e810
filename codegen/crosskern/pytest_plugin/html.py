"""Writes the HTML report of a pytest run."""

import pickle
from base64 import b64decode, b64encode
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from crosskern.pytest_plugin.items import ResultItem
from crosskern.pytest_plugin.lab import lab
from crosskern.reports import kinds
from crosskern.reports.html import html_report
from crosskern.system.files import write_whole
from crosskern.system.outputs import Output, claim_outputs
from crosskern.verification.results import Result, Results


def report_to(path: Path, config: pytest.Config) -> None:
    config.pluginmanager.register(_ResultSender())
    if not hasattr(config, "workerinput"):
        options = lab(config).options
        read = [("the plug-in", options.plugin), ("the inventory", options.boards)]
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
    """Gathers the results in the process that the user started."""

    def __init__(self, path: Path) -> None:
        self._path, self._results = path, dict[str, Result]()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if encoded := getattr(report, "crosskern_result", None):
            self._results[report.nodeid] = pickle.loads(b64decode(encoded))

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        note = "pytest was stopped before the end." if exitstatus == pytest.ExitCode.INTERRUPTED else ""
        write_whole(self._path, html_report(Results(self._results.values()), note=note))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_sep("-", f"crosskern: wrote {self._path}")
