"""Reads a CSV table, however a spreadsheet saved it. pytest imports this module at start-up, so it stays light."""

import csv
import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from crosskern.errors import InputError
from crosskern.system.files import read_file
from crosskern.system.text import decode

SUFFIXES = (".csv", ".tsv")
STATUS = "precision_status"  # the column that makes a table one of results
_OPERATORS = {"apiname", "opname"}
_HEAD = 1 << 16  # bytes in which a header is looked for, to recognise a table
_END_OF_FILE = b"\x1a"  # which Windows's `copy` adds when it joins files


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: tuple[str, ...]
    records: dict[int, tuple[str, ...]]  # by the number that a spreadsheet shows beside the row


def key(name: str) -> str:
    """Normalises a column's name by dropping case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def read_sheet(path: Path) -> Sheet:
    data = read_file(path)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook; save its sheet as CSV")
    lines = _lines(data)
    if not (found := _header(lines)):
        raise InputError(f"{path} has no column api_name or op_name, so it is no table of operators; add a header")
    start, delimiter = found
    records: dict[int, tuple[str, ...]] = {}
    limit = csv.field_size_limit(2**31 - 1)
    try:
        # Unless it is strict, a quote that is never closed swallows the rows below it.
        unpadded = (re.sub(rf'" +(?=[{delimiter}\r\n]|$)', '"', line) for line in lines[start:])
        for cells in csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=True):
            records[start + len(records) + 1] = tuple(cell.strip() for cell in cells)
    except csv.Error as error:
        raise InputError(f"{path}, row {start + len(records) + 1}: {error}; check its double quotes") from None
    finally:
        csv.field_size_limit(limit)
    header = records.pop(start + 1)
    return Sheet(path, header, {n: cells for n, cells in records.items() if any(cells) and cells != header})


def is_table(path: Path) -> bool:
    """Whether it is meant as a table of cases, valid or not."""
    if path.suffix.lower() in SUFFIXES:
        with suppress(OSError), path.open("rb") as file:
            lines = _lines(file.read(_HEAD))
            return (found := _header(lines)) is not None and key(STATUS) not in key(lines[found[0]])
    return False


def find_tables(root: Path) -> Iterator[Path]:
    """Finds the tables in a folder. A file that is named directly always counts, so that its errors are reported."""
    if root.is_file() and root.suffix.lower() in SUFFIXES:
        yield root
    for folder, children, names in os.walk(root):
        children[:] = sorted(name for name in children if not name.startswith("."))
        yield from filter(is_table, (Path(folder, name) for name in sorted(names) if not name.startswith(".")))


def _lines(data: bytes) -> list[str]:
    text = decode(data.removesuffix(_END_OF_FILE), "replace")
    return list(io.StringIO(text.rstrip("\0\x1a"), newline=""))


def _header(lines: list[str]) -> tuple[int, str] | None:
    """Finds the header, and returns its line's index and the delimiter."""
    for position, line in enumerate(lines):
        delimiter = max(",;\t|", key=line.count)
        if delimiter in line and _OPERATORS.intersection(map(key, line.split(delimiter))):
            return position, delimiter
    return None
