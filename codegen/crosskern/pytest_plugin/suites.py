"""Suites as tests. An id is `<the suite's folder>::<target>[+<variant>]::<case>`."""

import os
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import pytest

from crosskern.errors import InputError
from crosskern.pytest_plugin.items import ResultItem, one_line
from crosskern.pytest_plugin.lab import Lab, lab
from crosskern.pytest_plugin.selection import Request
from crosskern.reports.junit import job_label
from crosskern.reports.text import WHOLE_SUITE, some
from crosskern.suites.suite import Case, Suite, has_suites, read_suite
from crosskern.verification.job import Checker, Job
from crosskern.verification.plan import plan_jobs
from crosskern.verification.results import Result

Wanted = dict[Job, set[str] | None]  # with the names of the cases, unless all are


class Suites:
    """The hooks of a run that has suites."""

    def __init__(self, config: pytest.Config, request: Request) -> None:
        self._folders = _wanted(lab(config), request)
        self.has_jobs = bool(self._folders)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            for folder, wanted in self._folders.items():
                name = one_line(os.path.relpath(folder, collector.config.rootpath))
                node = SuiteNode.from_parent(collector, name=name, path=folder, nodeid=name, wanted=wanted)
                report.result.append(node)
        return report

    def pytest_sessionfinish(self) -> None:
        _checker.cache_clear()


def _wanted(where: Lab, request: Request) -> dict[Path, Wanted]:
    def plan(paths: Sequence[Path], targets: Sequence[str] | None) -> list[Job]:
        return plan_jobs(paths, targets, where.options_for(targets))

    if missing := [path for path in request.paths if not path.exists()]:
        raise InputError(f"{missing[0]} does not exist; give the folder of a suite, or a folder of suites")
    folders: dict[Path, Wanted] = defaultdict(dict)
    paths = [path for path in request.paths if path not in request.holders or has_suites(path)]
    for job in plan(paths, where.target_names) if paths else ():
        if request.within is None or any(map(job.folder.is_relative_to, request.within)):
            folders[job.folder][job] = None
    plan_one = cache(lambda folder, target: [job for job in plan([folder], [target]) if job.folder == folder])
    for folder, (label, *case) in request.ids:
        target, _, variant = label.partition("+")
        jobs, wanted = plan_one(folder, target), folders[folder]
        if not (named := [job for job in jobs if variant in ("", job.variant)]):
            raise InputError(f"{folder} has no {label}; it has {some(map(_label, jobs)) or 'only other suites'}")
        for job in named:
            job = next((same for same in wanted if _label(same) == _label(job)), job)
            names = wanted.get(job, set())
            wanted[job] = {*names, *case} if case and names is not None else None
    return folders


def _label(job: Job) -> str:
    return job_label(job.target.name, job.variant)


class SuiteNode(pytest.Directory):
    """As a directory, it gets the hooks of each conftest.py above it."""

    def __init__(self, *, wanted: Wanted, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._wanted = wanted
        self.add_marker("crosskern")
        self.extra_keyword_matches.add(self.name)  # -k passes over a directory at the top

    def collect(self) -> Iterator["JobNode"]:
        """A suite that cannot be read is one test in error: a collection error would stop all the others."""
        suite: Suite | Exception
        try:
            suite = read_suite(self.path)
        except Exception as error:
            suite = error
        for job, names in self._wanted.items():
            yield JobNode.from_parent(self, name=_label(job), job=job, suite=suite, names=names)


class JobNode(pytest.Collector):
    def __init__(self, *, job: Job, suite: Suite | Exception, names: set[str] | None, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.job, self.suite, self._names = job, suite, names
        self._open: Checker | None = None

    def collect(self) -> Iterator["CaseItem"]:
        job, suite = self.job, self.suite
        if isinstance(suite, Exception):
            yield CaseItem.from_parent(self, name=WHOLE_SUITE, case=None, known=job.fault("", "import", suite))
            return
        cases: dict[str, Case | None] = {one_line(case.path.name): case for case in suite.cases}
        cases = {WHOLE_SUITE: None} if job.is_whole(suite) else cases
        if unknown := sorted((self._names or set()) - cases.keys()):
            raise self.CollectError(f"{job.folder} has no case {unknown[0]!r}; it has {some(cases)}")
        for name, case in cases.items():
            if self._names is None or name in self._names:
                known = job.skipped(suite, case.path.name if case else "")
                yield CaseItem.from_parent(self, name=name, case=case, known=known)

    def check(self, case: Case | None) -> Result:
        assert isinstance(self.suite, Suite)
        if case is None:
            try:
                return self.job.check_whole(self.suite)
            except Exception as error:
                return self.job.fault("", "import", error)
        if isinstance(checker := _checker(self), Exception):
            return self.job.fault(case.path.name, "import", checker)
        self._open = checker
        return self.job.as_expected(self.suite, checker.check(case))

    def teardown(self) -> None:
        """pytest calls this before it turns to any other test, so a board is never held meanwhile."""
        checker, self._open = self._open, None
        if checker:
            checker.stop()


@lru_cache(maxsize=4)  # tests may come back to a job, as with --ff; each entry holds a model's weights
def _checker(node: JobNode) -> Checker | Exception:
    assert isinstance(node.suite, Suite)
    try:
        return node.job.open(node.suite)
    except Exception as error:
        return error


class CaseItem(ResultItem):
    parent: JobNode

    def __init__(self, *, case: Case | None, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._case, self.origin = case, case.path if case else self.path

    def check(self) -> Result:
        return self.parent.check(self._case)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{one_line(self.parent.job.name)} {self.name} on {self.parent.name}"
