"""Tables of operators as tests. An id is `<the table's file>::<target>::<testcase_name>`."""

import os
from collections.abc import Generator, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from crosskern.errors import InputError
from crosskern.optables import plan
from crosskern.optables.judging import FOR_TABLES, flags
from crosskern.optables.outcomes import result, settled
from crosskern.optables.pool import Pool
from crosskern.optables.rows import Row
from crosskern.optables.table import read_table
from crosskern.optables.work import Batch, Settings
from crosskern.options import Options
from crosskern.pytest_plugin.items import ResultItem, one_line
from crosskern.pytest_plugin.lab import Lab, lab
from crosskern.pytest_plugin.selection import Request
from crosskern.reports.text import some
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.targets import Target
from crosskern.verification.results import Result

Wanted = dict[Target | RuntimeTarget, set[str] | None]  # with the names of the rows, unless all are


class Tables:
    """The hooks of a run that has tables. Its one worker serves them all."""

    def __init__(self, config: pytest.Config, request: Request) -> None:
        where = lab(config)
        self._tables: dict[Path, Wanted] = {}
        for path, names in request.tables:
            wanted = self._tables.setdefault(path, {})
            for target in where.resolve(names[:1]) if names else where.targets:
                known = wanted.get(target, set())
                wanted[target] = {*known, names[1]} if names[1:] and known is not None else None
        self._pool = Pool(_settings(where), 1)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        for path, wanted in self._tables.items() if isinstance(collector, pytest.Session) else ():
            name = one_line(os.path.relpath(path, collector.config.rootpath))
            report.result.append(
                TableNode.from_parent(collector, name=name, path=path, nodeid=name, wanted=wanted, pool=self._pool)
            )
        return report

    def pytest_sessionfinish(self) -> None:
        self._pool.close()


def _settings(where: Lab) -> Settings:
    options, tolerance = where.options, where.options.tolerance.given
    if ignored := [name for name in tolerance if name not in FOR_TABLES]:
        raise InputError(
            f"the rows of a table would ignore {ignored[0]}; set it in suite.toml, or run the tables apart"
        )
    return Settings(
        seed=where.own.seed,
        timeout=options.timeout,
        flags=flags(*map(tolerance.get, FOR_TABLES)),
        switches=Options(**options.switches),
        strict=options.strict,
        plugin=options.plugin_source,
        board=options.board_choice,
        replay=where.replay,
    )


class TableNode(pytest.File):
    def __init__(self, *, wanted: Wanted, pool: Pool, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._wanted, self._pool = wanted, pool
        self.add_marker("crosskern")

    def collect(self) -> Iterator["TargetNode"]:
        """A table that cannot be read is one test in error: a collection error would stop all the others."""
        try:
            rows = {one_line(row.name): row for row in read_table(self.path).rows}
        except InputError as error:
            rows = {"table": Row("table", self.name, "torch", {}, fault=str(error))}
        for target, names in self._wanted.items():
            if unknown := sorted((names or set()) - rows.keys()):
                raise self.CollectError(f"{self.path} has no row {unknown[0]!r}; it has {some(rows)}")
            own = {name: row for name, row in rows.items() if names is None or name in names}
            yield TargetNode.from_parent(self, name=target.name, target=target, rows=own, pool=self._pool)


class TargetNode(pytest.Collector):
    def __init__(self, *, target: Target | RuntimeTarget, rows: dict[str, Row], pool: Pool, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._target, self._rows, self._pool = target, rows, pool
        self._found: dict[str, Result] = {}

    def collect(self) -> Iterator["RowItem"]:
        for name, row in self._rows.items():
            known = verdict.result if (verdict := settled(row, self.name)) else None
            if not plan.takes_tables(self._target):
                known = result(row, self.name, "import", 0, expectation="skip", reason="it runs models, not tables")
            yield RowItem.from_parent(self, name=name, row=row, known=known)

    @cached_property
    def _builds(self) -> dict[str, Batch]:
        """Maps each selected row to its batch. Every xdist worker groups them alike, so they share builds."""
        items = (item for item in self.session.items if isinstance(item, RowItem) and item.parent is self)
        rows = [item.row for item in items if not item.known]
        return {row.name: batch for batch in plan.batches(rows, self._target) for row in batch.rows}

    def check(self, row: Row) -> Result:
        if row.name not in self._found:
            batch = self._builds[row.name] if isinstance(self._target, Target) else Batch((row,), self._target)
            try:
                self._found |= {verdict.result.case: verdict.result for verdict in self._pool.run([batch])}
            except BaseException:
                self._pool.close()  # or the next test would get this one's answers
                raise
        return self._found.pop(row.name)


class RowItem(ResultItem):
    parent: TargetNode

    def __init__(self, *, row: Row, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.row = row
        self.extra_keyword_matches.add(row.operator)

    def check(self) -> Result:
        return self.parent.check(self.row)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{one_line(self.row.operator)} {self.name} on {self.parent.name}"
