"""A table's results as CSV: its own columns, and then what became of each row on each target."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.reports.csv import as_cell, write_csv
from crosskern.reports.text import describe_failure
from crosskern.verification.operators.outcomes import PASS, PREPARED, SKIPPED, Verdict
from crosskern.verification.operators.rows import Row, Table
from crosskern.verification.operators.sheet import STATUS, key, read_sheet

_NAME = "testcase_name"
_COLUMNS = ("target", STATUS, "precision", "max_error", "reference", "message", "seed", "board", "emulated")


def write_results(path: Path, table: Table, verdicts: Sequence[Verdict], seed: int) -> None:
    own = [column for column in table.columns if column != _NAME and key(column) not in map(key, _COLUMNS)]
    rows = {row.name: row for row in table.rows}

    def line(verdict: Verdict) -> list[object]:
        r = verdict.result
        said = describe_failure(r) if r.exit_status else "; ".join(filter(None, (r.reason, r.message, *r.warnings)))
        error = f"{max(output.max_error for output in r.outputs):.6g}" if r.outputs else ""
        found = [r.target, verdict.status, verdict.precision, error, verdict.reference, " ".join(said.split())]
        return [r.case, *(rows[r.case].fields[column] for column in own), *found, seed, r.board, r.emulated]

    try:
        write_csv(path, [_NAME, *own, *_COLUMNS], map(line, verdicts))
    except OSError as error:
        raise EnvironmentFailure(f"cannot write the results {path}: {error.strerror}") from None


def tally(verdicts: Sequence[Verdict]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(v.status for v in verdicts).most_common())


@dataclass(frozen=True)
class Earlier:
    """What a run left undone."""

    failed: dict[str, set[str]]  # the names of rows, by each target of that run
    seed: int

    def has_failed(self, row: Row, target: str) -> bool:
        """On a target that the run did not have, a row counts if it failed on any."""
        sets = [self.failed[target]] if target in self.failed else self.failed.values()
        return any(as_cell(row.name) in names for names in sets)


def read_results(path: Path, table: Table) -> Earlier:
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{path} is empty, so the run that was to write it did not finish; run the whole table")
    sheet = read_sheet(path)
    lines = [dict(zip(map(key, sheet.header), record, strict=False)) for record in sheet.records.values()]
    needed = [key(column) for column in (_NAME, STATUS, "target")]
    if key(STATUS) not in map(key, sheet.header) or not all(line.get(column) for line in lines for column in needed):
        raise InputError(f"{path} does not have a {_NAME}, a target and a {STATUS} in each row; give what -o wrote")
    failed: dict[str, set[str]] = {line["target"]: set() for line in lines}
    for line in lines:
        if line[key(STATUS)] not in (PASS, PREPARED, SKIPPED):
            failed[line["target"]].add(line[key(_NAME)])
    if lost := sorted(set().union(*failed.values()) - {as_cell(row.name) for row in table.rows}):
        raise InputError(f"{lost[0]!r} failed in {path}, but {table.path} has no such row; run the whole table")
    seed = lines[0].get("seed", "") if lines else ""
    return Earlier(failed, int(seed) if seed.isdecimal() else 0)
