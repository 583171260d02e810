"""Our properties in pytest's own JUnit report."""

from collections.abc import Iterable

import pytest

PREFIX = "crosskern."


def record(item: pytest.Item, properties: Iterable[tuple[str, str]]) -> None:
    item.user_properties += [(PREFIX + name, value) for name, value in properties]


class SchemaKeeper:
    """Moves our properties to the test suite, the only place where pytest's default xunit2 schema allows them."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        ours = [pair for pair in report.user_properties if str(pair[0]).startswith(PREFIX)]
        if report.when != "teardown" or not ours or not self._config.getoption("xmlpath", None):
            return
        # The `record_testsuite_property` fixture does nothing under xdist, whose workers have no writer.
        for writer in self._config.pluginmanager.get_plugins():
            if type(writer).__name__ == "LogXML" and writer.family == "xunit2":
                report.user_properties = [pair for pair in report.user_properties if pair not in ours]
                for name, value in ours:
                    writer.add_global_property(f"{report.nodeid}::{name}", value)
