"""Prints tables that fit the window. A figure is never cut off."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat, zip_longest
from typing import TypeAlias

from rich.cells import cell_len
from rich.text import Text

from crosskern.reports.names import NAME_WIDTH, short_names
from crosskern.reports.terminal import console, show_wrapped, window_width
from crosskern.reports.text import printable

Row: TypeAlias = Sequence[str | Text]

_GAP = 2
_SHORTEST = 24  # a column of names or sentences is never made narrower
_MODEST = 36
_NUMBER = re.compile(r"[->]?[\d,.]+(e[-+]\d+)?%?|inf|nan|")


@dataclass(frozen=True)
class _Column:
    title: str
    cells: list[Text]

    @property
    def width(self) -> int:
        return max(cell_len(line) for cell in (self.title, *map(str, self.cells)) for line in cell.split("\n"))

    def shortened(self, width: int) -> "_Column":
        short = short_names(map(str, self.cells), width)
        if any(cell_len(name) > width for name in short.values()):  # an East Asian character takes two columns
            short = short_names(map(str, self.cells), width // 2)
        return replace(self, cells=[Text(short[cell.plain], cell.style) for cell in self.cells])

    def wrapped(self, width: int) -> "_Column":
        cells = [Text(textwrap.fill(cell.plain, width, break_on_hyphens=False), cell.style) for cell in self.cells]
        return replace(self, cells=cells)


def fits(header: Sequence[str], rows: Iterable[Row]) -> bool:
    """Returns whether a table fits the window as it is."""
    return _width(_columns(header, rows)) <= window_width()


def show_table(
    header: Sequence[str],
    rows: Iterable[Row],
    *,
    names: Sequence[str] = (),
    prose: Sequence[str] = (),
    optional: Sequence[str] = (),
    verbose: bool = False,
) -> None:
    """Prints a table. The keyword arguments hold the titles of the columns that may give way.

    To fit the window, `names` are shortened, `prose` is wrapped, and `optional` columns are dropped, the least
    useful being listed first. A table that is still too wide is printed in parts, which repeat its first column.
    With `verbose` nothing is shortened or dropped, and names that do not fit go last, where they move no figure.
    """
    columns, window = _columns(header, rows), window_width()
    if verbose and names and _width(columns) > window:
        parts = [sorted(columns, key=lambda column: column.width if column.title in names else 0)]
    else:
        if not verbose:
            columns = _without_optional(columns, [*names, *prose], optional, window)
        parts = [_narrowed(part, () if verbose else names, prose, window) for part in _split(columns, names, prose)]
    for number, part in enumerate(parts):
        console().print(Text("\n").join([Text(), *_lines(part)] if number else _lines(part)))
    if dropped := [title for title in header if title in optional and all(c.title != title for c in columns)]:
        show_wrapped(f"-v also shows: {', '.join(dropped)}", "dim")


def _columns(header: Sequence[str], rows: Iterable[Row]) -> list[_Column]:
    columns = [_Column(printable(title), []) for title in header]
    for row in rows:
        for column, cell in zip(columns, chain(row, repeat("")), strict=False):
            plain = re.sub(r"[\n\t]", " ", printable(str(cell)))
            column.cells.append(Text(plain, cell.style if isinstance(cell, Text) else ""))
    return columns


def _width(columns: Sequence[_Column], flexible: Sequence[str] = ()) -> int:
    """Returns the width of a table whose `flexible` columns are as narrow as they may be."""
    widths = (min(column.width, _SHORTEST) if column.title in flexible else column.width for column in columns)
    return sum(widths) + _GAP * (len(columns) - 1)


def _without_optional(
    columns: list[_Column], flexible: Sequence[str], optional: Sequence[str], window: int
) -> list[_Column]:
    """Keeps each optional column that fits, starting with the last. None is kept by cutting a name of modest length."""
    long = [column.title for column in columns if column.title in flexible and column.width > _MODEST]
    kept = {column.title for column in columns} - set(optional)
    for title in reversed(optional):
        if _width([column for column in columns if column.title in (*kept, title)], long) <= window:
            kept.add(title)
    return [column for column in columns if column.title in kept]


def _split(columns: list[_Column], names: Sequence[str], prose: Sequence[str]) -> list[list[_Column]]:
    parts = [columns[:2]]
    for column in columns[2:]:
        if _width([*parts[-1], column], [*names, *prose]) > window_width():
            parts.append(columns[:1])
        parts[-1].append(column)
    return parts


def _narrowed(columns: list[_Column], names: Sequence[str], prose: Sequence[str], window: int) -> list[_Column]:
    """Gives the names and the prose as much room as the other columns leave."""
    flexible = [*names, *prose]
    fixed = _width([column for column in columns if column.title not in flexible]) + _GAP
    widths = [column.width for column in columns if column.title in flexible]
    room = window - fixed - _GAP * (len(widths) - 1)
    cap = next((cap for cap in range(window, _SHORTEST, -1) if sum(min(w, cap) for w in widths) <= room), _SHORTEST)
    columns = [column.wrapped(cap) if column.title in prose else column for column in columns]
    return [column.shortened(min(cap, NAME_WIDTH)) if column.title in names else column for column in columns]


def _lines(columns: Sequence[_Column]) -> Iterator[Text]:
    widths = [column.width for column in columns]
    are_numbers = [all(_NUMBER.fullmatch(cell.plain) for cell in column.cells) for column in columns]

    def line(cells: Iterable[Text]) -> Text:
        padded = [cell.copy() for cell in cells]
        for cell, width, is_number in zip(padded, widths, are_numbers, strict=True):
            cell.align("right" if is_number else "left", width)
        joined = Text(" " * _GAP).join(padded)
        joined.rstrip()
        return joined

    yield line(Text(column.title, "bold") for column in columns)
    yield Text(("-" if console().options.ascii_only else "─") * min(_width(columns), window_width()), "dim")
    for row in zip(*(column.cells for column in columns), strict=True):
        yield from map(line, zip_longest(*(cell.split("\n") for cell in row), fillvalue=Text()))
