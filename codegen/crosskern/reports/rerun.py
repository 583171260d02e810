"""Reads the results CSV of an earlier `ops` run, to find the rows that --rerun has to run again."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from crosskern.errors import InputError
from crosskern.optables.outcomes import PASS, PREPARED, SKIPPED
from crosskern.optables.rows import Row, Table
from crosskern.optables.sheet import STATUS, key, read_sheet
from crosskern.reports.csv import as_cell
from crosskern.reports.operators import FORMAT_VERSION, NAME, VERSION


@dataclass(frozen=True)
class EarlierRun:
    """The rows that did not pass in an earlier run."""

    path: Path
    failed: dict[str, set[str]]  # for each target of that run, the rows' names as the CSV file has them
    seed: int
    board: str  # one that a row failed on, if any

    def has_failed(self, row: Row, target: str) -> bool:
        """Returns whether the row failed on the target, or on any target if the run did not have this one."""
        sets = [self.failed[target]] if target in self.failed else self.failed.values()
        return any(as_cell(row.name) in names for names in sets)

    def check_all_are_in(self, planned: Mapping[str, Iterable[Row]]) -> None:
        """Refuses to replace the file if a failure in it will not run again, since it would be forgotten."""
        for target, names in self.failed.items():
            if left := sorted(names - {as_cell(row.name) for row in planned.get(target, ())}):
                raise InputError(
                    f"{left[0]!r} failed on {target} and is not chosen to run there again, so replacing {self.path} "
                    "would lose that; give -o another file"
                )


def read_results(path: Path, table: Table) -> EarlierRun:
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{path} is empty, so the run that was to write it did not finish; run the whole table")
    sheet = read_sheet(path)
    lines = [dict(zip(map(key, sheet.header), record, strict=False)) for record in sheet.records.values()]
    if (version := max(_numbers(path, lines, VERSION), default=1)) > FORMAT_VERSION:
        raise InputError(f"{path} has {VERSION} {version}, but only {FORMAT_VERSION} is known; upgrade crosskern")
    needed = [key(column) for column in (NAME, STATUS, "target")]
    if key(STATUS) not in map(key, sheet.header) or not all(line.get(column) for line in lines for column in needed):
        raise InputError(f"{path} does not have a {NAME}, a target and a {STATUS} in each row; give what -o wrote")
    failures = [line for line in lines if line[key(STATUS)] not in (PASS, PREPARED, SKIPPED)]
    failed: dict[str, set[str]] = {line["target"]: set() for line in lines}
    for line in failures:
        failed[line["target"]].add(line[key(NAME)])
    if lost := sorted({line[key(NAME)] for line in failures} - {as_cell(row.name) for row in table.rows}):
        raise InputError(f"{lost[0]!r} failed in {path}, but {table.path} has no such row; run the whole table")
    if len(seeds := _numbers(path, failures, "seed")) > 1:
        raise InputError(f"the rows of {path} failed with different seeds, {min(seeds)} and {max(seeds)}; part them")
    return EarlierRun(path, failed, max(seeds, default=0), max((x.get("board", "") for x in failures), default=""))


def _numbers(path: Path, lines: Sequence[Mapping[str, str]], column: str) -> set[int]:
    """Reads a column of whole numbers. A spreadsheet may have added decimals, or rounded one to 1.2E+15."""
    texts = {text for line in lines if (text := line.get(key(column)))}
    if odd := sorted(text for text in texts if not re.fullmatch(r"\d{1,99}([.,]0{1,2})?", text)):
        raise InputError(f"{path} has the {column} {odd[0]!r}, which is not what -o wrote; give the file as it was")
    return {int(re.split("[.,]", text)[0]) for text in texts}
