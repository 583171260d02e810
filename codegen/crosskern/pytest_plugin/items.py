"""The pytest item for a case of a suite or a row of a table."""

import warnings
from abc import abstractmethod
from typing import Any

import pytest

from crosskern.pytest_plugin.properties import record
from crosskern.reports.junit import case_properties, setting_properties
from crosskern.reports.text import NOTHING_CHECKED, cautions, describe_failure, printable, shortened
from crosskern.testing import ComparisonWarning
from crosskern.verification.results import Result


def one_line(name: str) -> str:
    """Escapes a name for a test's id, which pytest puts on the terminal and into XML as it is."""
    return printable(name).replace("\n", r"\n").replace("\t", r"\t")


class SkipWatcher:
    """Fails a run in which every test was skipped."""

    def __init__(self) -> None:
        self._has_skipped = self._has_checked = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_skipped |= report.skipped
        self._has_checked |= report.when == "call" and (not report.skipped or hasattr(report, "wasxfail"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_worker = hasattr(session.config, "workerinput")
        if session.exitstatus == pytest.ExitCode.OK and self._has_skipped and not (self._has_checked or is_worker):
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._has_skipped and not self._has_checked and not terminalreporter.stats.get("error"):
            terminalreporter.write_line(f"crosskern: {NOTHING_CHECKED}", red=True)


class ResultItem(pytest.Item):
    def __init__(self, *, known: Result | None, **keywords: Any) -> None:
        """`known` is its result, if that takes no work."""
        super().__init__(**keywords)
        self.known, self.origin = known, self.path  # warnings name the origin
        self.result = known
        if known and known.outcome == "skipped":
            self.add_marker(pytest.mark.skip(reason=printable(known.reason)))
            self._record(known)

    @abstractmethod
    def check(self) -> Result: ...

    def setup(self) -> None:
        """The work is done here, since pytest knows an error from a failure only by its phase."""
        if not self.config.getoption("setuponly", False):
            self.result = self.known or self.check()
            self._record(self.result)
            if self.result.outcome == "error":
                pytest.fail(_description(self.result), pytrace=False)

    def runtest(self) -> None:
        assert self.result
        if self.result.outcome == "expected failure":
            pytest.xfail(printable(self.result.reason))  # which returns under --runxfail
        if not self.result.passed:
            pytest.fail(_description(self.result), pytrace=False)
        for text in cautions(self.result):
            # --crosskern-strict makes an error of the one kind, and a budget that was not judged is no failure.
            kind = ComparisonWarning if text in self.result.warnings else UserWarning
            warnings.warn_explicit(printable(text), kind, str(self.origin), 0)

    def _record(self, result: Result) -> None:
        pairs = (*setting_properties(result), *case_properties(result))
        record(self, ((printable(name), printable(value)) for name, value in pairs))


def _description(result: Result) -> str:
    where = [f"stage: {result.stage}"]
    if result.board:
        where.append(f"board: {result.board}")
    if result.emulated:
        where.append("emulated")
    parts = describe_failure(result), shortened(result.log), f"({'; '.join(where)})", result.debug_command
    return printable("\n".join(filter(None, parts)))
