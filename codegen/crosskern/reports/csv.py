"""Writes CSV files that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from crosskern.system.files import write_whole

# Where a spreadsheet would start a formula: at a cell's start, which in many locales also follows a semicolon.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])|^(?=[\t\r\n])")
_NEGATIVE = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes None as an empty cell. Text that could be taken for a formula gets an apostrophe before it."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(as_cell, header))
    writer.writerows(map(as_cell, row) for row in rows)
    write_whole(path, text.getvalue())


def as_cell(value: object) -> str:
    text = "" if value is None else str(value).replace("\0", r"\x00")
    return text if _NEGATIVE.fullmatch(text) else _FORMULA.sub("'", text)
