"""Tables as CSV, safe to open in a spreadsheet."""

import csv
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

# Where a spreadsheet would start a formula: at a cell's start, which in many locales also follows a semicolon.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])|^(?=[\t\r\n])")
_NEGATIVE = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """None is an empty cell. Text that could be taken for a formula gets an apostrophe before it."""
    with replacing(path) as file:
        writer = csv.writer(file)
        writer.writerow(map(as_cell, header))
        writer.writerows(map(as_cell, row) for row in rows)


def as_cell(value: object) -> str:
    text = "" if value is None else str(value).replace("\0", r"\x00")
    return text if _NEGATIVE.fullmatch(text) else _FORMULA.sub("'", text)


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A UTF-8 file that appears whole or not at all. A device or a pipe, such as /dev/stdout, is written in place."""
    is_stream, real = path.exists() and (not path.is_file() or path.is_relative_to("/dev")), path.resolve()
    draft = real.with_name(f".crosskern-{uuid.uuid4().hex}")
    if not is_stream:
        real.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (path if is_stream else draft).open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
        if not is_stream:
            draft.replace(real)
    finally:
        if not is_stream:
            draft.unlink(missing_ok=True)
