"""Writes the results of `ops` as CSV: the table's own columns, and then each row's outcome on each target."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from crosskern.optables.outcomes import RowResult
from crosskern.optables.rows import Table
from crosskern.optables.sheet import STATUS, key
from crosskern.reports.csv import write_csv
from crosskern.reports.text import describe_failure

FORMAT_VERSION = 1
NAME, VERSION = "testcase_name", "format_version"
_COLUMNS = ("target", STATUS, "precision", "max_error", "reference", "message", "seed", "board", "emulated", VERSION)


def write_results(path: Path, table: Table, verdicts: Sequence[RowResult], seed: int) -> None:
    own, rows = _titles(table), {row.name: row for row in table.rows}

    def line(verdict: RowResult) -> list[object]:
        r = verdict.result
        message = describe_failure(r) if r.exit_status else "; ".join(filter(None, (r.reason, r.message, *r.warnings)))
        error = f"{max(output.max_error for output in r.outputs):.6g}" if r.outputs else ""
        outcome: list[object] = [
            r.target,
            verdict.status,
            verdict.precision,
            error,
            verdict.reference,
            " ".join(message.split()),
        ]
        outcome += [seed, r.board, r.emulated, FORMAT_VERSION]
        return [r.case, *(rows[r.case].fields[column] for column in own), *outcome]

    write_csv(path, [NAME, *own.values(), *_COLUMNS], map(line, verdicts))


def _titles(table: Table) -> dict[str, str]:
    """Maps the table's own columns to their titles in the results, leaving out those that an earlier run added."""
    ours, is_results = {*map(key, _COLUMNS)}, key(STATUS) in map(key, table.columns)
    return {
        column: f"table_{column}" if key(column) in ours else column
        for column in table.columns
        if column != NAME and not (is_results and key(column) in ours)
    }


def tally(verdicts: Sequence[RowResult]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(v.status for v in verdicts).most_common())
