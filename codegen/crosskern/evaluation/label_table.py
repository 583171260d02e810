"""Reads labels from a table, as a person, a spreadsheet or pandas saved it."""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from crosskern.errors import InputError
from crosskern.inputs.dataset import Dataset
from crosskern.inputs.sources import is_data
from crosskern.system.files import read_file
from crosskern.system.text import decode

_LABEL = re.compile(r"(true|groundtruth)?(labels?|class(es)?|targets?|category|y)(id|idx|index|name|true)?|groundtruth")
_INDEX = re.compile(r"|unnamed0|id|idx|index|row|no|(sample|image)(id|idx|index|no)?")
_FILE = re.compile(r"(image|img)?(file|path|name)+|image|img")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_DECIMAL_COMMA, _THOUSANDS = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?"), re.compile(r"[-+]?[1-9]\d{,2},\d{3}")


class Row(NamedTuple):
    line: int
    cells: tuple[str, ...]


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def composed(text: str) -> str:
    """macOS stores an accent in a file's name apart from its letter, and a table does not."""
    return unicodedata.normalize("NFC", text)


def read_lines(path: Path) -> list[str]:
    data = read_file(path)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive; save its sheet as CSV")
    text = decode(data.removesuffix(b"\x1a"), "replace").rstrip("\0\x1a")
    return list(io.StringIO(composed(text), newline=None))


def read_label_table(path: Path, dataset: Dataset) -> tuple[list[Row], str]:
    """Returns each sample's row with only the cells of its label, and says how the rows were paired with them."""
    rows, files = _rows(path), _Files(dataset)
    key = files.column_in(rows)
    header = rows[0].cells if _has_header(rows, key, files, len(dataset)) else None
    rows = (
        [row for row in rows if row.cells != header]
        if header and not all(map(is_number, header))
        else rows[bool(header) :]
    )
    if not rows:
        raise InputError(f"{path} has no row below its header")
    titles = [_key(title) for title in header or [""] * len(rows[0].cells)]
    others = [n for n in range(len(titles)) if n != key]
    if header:
        indices = [n for n in others if _INDEX.fullmatch(titles[n])]
    else:
        indices = [n for n in others[:1] if _count_up([row.cells[n] for row in rows])]
    indices = indices if len(indices) < len(others) else []
    columns = _label_columns(path, rows, titles, [n for n in others if n not in indices])
    if key is None:
        _check_order(path, rows, indices, len(dataset))
        how = "in the order of the samples"
    else:
        unused, rows = len(rows), files.rows_of_samples(path, rows, key, columns)
        unused -= len(rows)
        how = f"by file name; {unused:,} other row(s) are not used" if unused > 0 else "by file name"
    if len(titles) > 1 and header:
        how = f"column {', '.join(repr(header[n]) for n in columns[:3])}{', ...' if columns[3:] else ''}, {how}"
    rows = [Row(row.line, tuple(row.cells[n] for n in columns)) for row in rows]
    if empty := next((row for row in rows if not all(row.cells)), None):
        raise InputError(f"{path}, line {empty.line}: the label is missing; fill it in, or remove that sample")
    return rows, how


def _key(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def _rows(path: Path) -> list[Row]:
    """The rows of the table proper, all of one length, without comments, titles, and empty rows and columns."""
    lines = ["\n" if re.match(r'"?(# |#$|sep=.$)', line) else line for line in read_lines(path)]
    filled = [line.strip(" \n") for line in lines if line.strip()][-1000:]
    # A comma comes last, since beside another delimiter it is a decimal one.
    delimiter = next((mark for mark in "\t;|," if sum(mark in line for line in filled) > len(filled) / 2), "")
    if not delimiter and _is_spaced(filled):
        delimiter, lines = " ", [line.strip() + "\n" for line in lines]
    reader = csv.reader(
        (re.sub(r'" +(?=[,;\t|\n]|$)', '"', line) for line in lines),
        delimiter=delimiter or "\t",
        skipinitialspace=True,
        strict=True,
    )
    try:
        rows = [Row(reader.line_num, tuple(map(str.strip, cells))) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}; check its double quotes") from None
    if not rows:
        raise InputError(f"{path} holds no labels")
    return _tidied(path, rows, delimiter)


def _tidied(path: Path, rows: list[Row], delimiter: str) -> list[Row]:
    is_wide = sum(sum(map(bool, row.cells)) > 1 for row in rows) > len(rows) / 2
    titles = [*takewhile(lambda row: row.cells[0] and not (any(row.cells[1:]) or _is_value(row.cells[0])), rows)]
    if is_wide:
        rows = rows[len(titles) :]
    elif len(titles) < len(rows) / 2:  # numbers follow, so the last of these is their header
        rows = rows[max(len(titles) - 1, 0) :]
    width = max(Counter(len(row.cells) for row in rows).most_common(1)[0][0], len(rows[0].cells))
    if long := next((row for row in rows if any(row.cells[width:])), None):
        raise InputError(f"{path}, line {long.line} has more cells than the others; put such a cell in double quotes")
    used = sorted({n for row in rows for n, cell in enumerate(row.cells) if cell})
    commas = {cell for row in rows for cell in row.cells if _DECIMAL_COMMA.fullmatch(cell)} if delimiter != "," else ()
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        raise InputError(f"{path} has {min(commas)!r}, whose comma may be a decimal one or not; write it without one")

    def cell(row: Row, n: int) -> str:
        text = row.cells[n] if n < len(row.cells) else ""
        return text.replace(",", ".") if text in commas else text

    return [Row(row.line, tuple(cell(row, n) for n in used)) for row in rows]


def _is_spaced(lines: Sequence[str]) -> bool:
    """Whether spaces part the cells, as in `cat.jpg 3` or from numpy.savetxt, and not the words of a class's name."""
    spaced = sum(len(words := line.split()) > 1 and _is_value(words[0]) for line in lines)
    return spaced > len(lines) / 2


def _is_value(text: str) -> bool:
    return is_number(text) or is_data(Path(text))


class _Files:
    """Finds the sample that a cell names: by its path, by the end of that, or without its suffix."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._by_name = dataset, defaultdict[str, list[tuple[int, tuple[str, ...]]]](list)
        if len(dataset.main.stacks) == len(dataset):
            for n, stack in enumerate(dataset.main.stacks):
                path = Path(composed(stack.origin)).absolute()
                for name in {path.name, path.stem}:
                    for key in (name, f"{path.parent.name}/{name}"):  # a thousand folders may each have a 1.png
                        self._by_name[key].append((n, path.parts[-2::-1]))

    def named_by(self, cell: str) -> tuple[int, list[int]]:
        """Finds the samples of that name whose folders agree best with the cell's, and says how many do."""
        parts = PurePosixPath(cell.replace("\\", "/")).parts
        found = self._by_name.get("/".join(parts[-2:])) or self._by_name.get("".join(parts[-1:]), [])
        depths = {n: len([*takewhile(bool, map(eq, parts[-2::-1], folders))]) for n, folders in found}
        best = max(depths.values(), default=0)
        return best, [n for n, depth in depths.items() if depth == best]

    def column_in(self, rows: Sequence[Row]) -> int | None:
        """The column of file names. Bare numbers, which may be classes, count only if none comes twice."""
        for n in range(len(rows[0].cells) if len(rows[0].cells) > 1 and self._by_name else 0):
            cells = [row.cells[n] for row in rows]
            if not _key(cells[0]) or _LABEL.fullmatch(_key(cells[0])):
                continue
            if is_data(Path(cells[-1])) or (
                len({*cells}) == len(cells) and sum(x in self._by_name for x in cells) >= len(self._dataset)
            ):
                return n
            if _FILE.fullmatch(_key(cells[0])) or (
                not is_number(cells[-1]) and sum(x in self._by_name for x in {*cells}) > len(self._dataset) / 2
            ):
                return n
        return None

    def rows_of_samples(self, path: Path, rows: Sequence[Row], key: int, columns: Sequence[int]) -> list[Row]:
        name, found = self._dataset.name, dict[int, tuple[int, Row]]()
        matches = [(*self.named_by(row.cells[key]), row) for row in rows]
        for depth, samples, row in sorted(matches, key=lambda match: -match[0]):
            if all(n in found and found[n][0] > depth for n in samples):
                continue  # it is for a file of the same name in another folder
            if samples[1:]:
                raise InputError(
                    f"{path}, line {row.line}: {row.cells[key]!r} could be {name(samples[0])} or {name(samples[1])}; "
                    "write its folder and its suffix too"
                )
            _, first = found.setdefault(n := samples[0], (depth, row))
            if any(first.cells[k] != row.cells[k] for k in columns):
                raise InputError(f"{path}, lines {first.line} and {row.line} give {name(n)} two labels; keep one")
        if missing := [n for n in range(len(self._dataset)) if n not in found]:
            raise InputError(
                f"{path} has no label for {len(missing):,} sample(s), such as {name(missing[0])}; "
                "add their rows, or leave those files out"
            )
        return [found[n][1] for n in range(len(self._dataset))]


def _has_header(rows: Sequence[Row], key: int | None, files: _Files, count: int) -> bool:
    first, rest = rows[0].cells, rows[1:]
    if key is not None:
        return not (files.named_by(first[key])[1] or _is_value(first[key]))
    if not first[0] and first[1:]:  # as pandas writes its index
        return True
    for n, title in enumerate(first):
        cells = [row.cells[n] for row in rest if row.cells != first]
        if not _is_value(title) and cells and all(map(_is_value, cells)):
            return True
    is_unique = all(row.cells != first for row in rest)
    is_titled = any(_LABEL.fullmatch(_key(title)) and len(title) > 1 for title in first)
    return is_titled or (len(rest) == count and is_unique and not any(map(_is_value, first)))


def _count_up(cells: Sequence[str]) -> bool:
    return len(cells) > 2 and any(cells == [*map(str, range(start, start + len(cells)))] for start in (0, 1))


def _label_columns(path: Path, rows: Sequence[Row], titles: Sequence[str], free: list[int]) -> list[int]:
    """A column with the title of one, or the only one that is left, or else several of numbers."""
    titled = [n for n in free if _LABEL.fullmatch(titles[n])]
    if titled[1:]:  # a class's number is surer than its name
        titled = [n for n in titled if all(is_number(row.cells[n]) for row in rows)] or titled
    if len(titled) == 1 and not {"x", "y"} <= {*titles}:
        return titled
    free = [n for n in free if not is_data(Path(rows[0].cells[n]))]
    if len(free) == 1 or (free and not titled[1:] and all(is_number(rows[0].cells[n]) for n in free)):
        return free
    raise InputError(f"{path} does not show which column has the labels; give that one, and no other, the title label")


def _check_order(path: Path, rows: Sequence[Row], indices: Sequence[int], count: int) -> None:
    if len(rows) != count:
        hint = "; if its first line is a header, make that `label`" if len(rows) == count + 1 else ""
        raise InputError(f"{path} has {len(rows):,} labels, but there are {count:,} samples; give one for each{hint}")
    for n in indices:
        if all(row.cells[n].isdecimal() for row in rows):
            numbers = [int(row.cells[n]) for row in rows]
            if numbers != sorted(numbers) and sorted(numbers) == [*range(min(numbers), min(numbers) + count)]:
                raise InputError(
                    f"{path} numbers its rows out of order; sort them if those are the samples' numbers, or else "
                    "remove that column"
                )
