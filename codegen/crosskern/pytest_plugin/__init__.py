"""The pytest plugin. Every project that has crosskern installed loads this, so it imports the rest only on use."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING

import pytest

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.options import JUDGING, TOLERANCE, only
from crosskern.pytest_plugin import options
from crosskern.pytest_plugin.properties import SchemaKeeper
from crosskern.pytest_plugin.selection import take_request

if TYPE_CHECKING:
    from crosskern.evaluation.results import Accuracy
    from crosskern.network import Network


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "crosskern: a case of a crosskern suite, or a row of a table")
    config.pluginmanager.register(SchemaKeeper(config))
    with options.usage():
        if options.values_of(config, only(JUDGING, "strict")).get("strict"):  # for assert_matches
            config.addinivalue_line("filterwarnings", "error::crosskern.testing.ComparisonWarning")


@pytest.hookimpl(tryfirst=True)  # before xdist starts its workers, so that bad usage is told once
def pytest_sessionstart(session: pytest.Session) -> None:
    config, idle = session.config, options.FOR_SUITES
    with options.usage():
        if page := options.values_of(config, only(options.PLUGIN, "html")).get("html"):
            from crosskern.pytest_plugin.html import report_to

            report_to(page, config)  # first, so that bad usage leaves no page of an earlier run
        if request := take_request(config):
            from crosskern.pytest_plugin.items import SkipWatcher
            from crosskern.pytest_plugin.suites import Suites

            config.pluginmanager.register(SkipWatcher())
            config.pluginmanager.register(suites := Suites(config, request))
            if suites.has_jobs:
                idle = ()
            if request.tables:
                from crosskern.pytest_plugin.tables import Tables

                config.pluginmanager.register(Tables(config, request))
                idle = tuple(one for one in idle if one not in TOLERANCE)
        options.check_all_apply(config, idle)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = metafunc.definition.iter_markers("parametrize")
    is_chosen = any("crosskern_target" in str(mark.args[0] if mark.args else mark.kwargs["argnames"]) for mark in marks)
    if "crosskern_target" in metafunc.fixturenames and not is_chosen:
        from crosskern.pytest_plugin.lab import lab

        try:
            names = [target.name for target in lab(metafunc.config).targets]
        except (InputError, EnvironmentFailure) as error:
            raise pytest.Collector.CollectError(f"crosskern: {error}") from None
        metafunc.parametrize("crosskern_target", names, indirect=True)


@pytest.fixture
def crosskern_target(request: pytest.FixtureRequest) -> str:
    """The name of each target that was asked for, in turn."""
    return str(request.param)


@pytest.fixture
def crosskern_compile(request: pytest.FixtureRequest, crosskern_target: str) -> Iterator[Callable[..., Network]]:
    """Like `crosskern.compile`, for each target in turn, on the chosen board or in a child process."""
    from crosskern.pytest_plugin.lab import Workbench, lab

    workbench = Workbench(lab(request.config), crosskern_target, request.node)
    yield workbench.compile
    workbench.close()


@pytest.fixture
def crosskern_evaluate(request: pytest.FixtureRequest, crosskern_target: str) -> Callable[..., Accuracy]:
    """Like `crosskern.evaluate`, for each target in turn. It fails the test if a threshold is missed."""
    from crosskern.pytest_plugin.accuracy import evaluator
    from crosskern.pytest_plugin.lab import lab

    return evaluator(lab(request.config), crosskern_target, request.node)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """In a hand-written test too, trouble with a board or a toolchain is an error, which no xfail mark excuses."""
    report = yield
    error = call.excinfo and call.excinfo.value
    is_error = isinstance(error, EnvironmentFailure) or (isinstance(error, InputError) and report.failed)
    is_ours = {"crosskern_compile", "crosskern_evaluate"} & {*getattr(item, "fixturenames", ())}
    if call.when == "call" and is_error and is_ours:
        report.when, report.outcome = "setup", "failed"  # pytest knows an error only by its phase
        vars(report).pop("wasxfail", None)
    return report
