"""Writes a run's report folder. Rows reach the disk as they come, so that they survive a crash."""

import csv
import json
import re
from contextlib import suppress
from pathlib import Path

from crosskern.errors import InputError
from crosskern.pytorch.dispatch.dumps import SIDES, Listing, remove_dumps
from crosskern.pytorch.dispatch.records import Finding, Output
from crosskern.pytorch.dispatch.summary import FORMAT, Summary, add, as_json
from crosskern.reports.csv import as_cell
from crosskern.system.files import remove_drafts, write_whole
from crosskern.system.outputs import by_signature, check_folder, check_replaceable

_STATISTICS = ("dtype", "shape", "max", "min", "mean")
_FIGURES = (
    *("cosine", "max_error", "max_error_index", "max_relative_error", "max_relative_error_index"),
    *("error_limit", "balance", "balance_limit"),
)
_HEADER = (
    *("call", "operator", "overload", "device", "name"),
    *(f"{side}_{figure}" for side in ("device", "cpu") for figure in _STATISTICS),
    *(*_FIGURES, "verdict", "stack", "message", "rule"),
)
_CALLS, _SUMMARY = "calls.csv", "summary.json"
_FIRST_COLUMNS = ",".join(_HEADER[: _HEADER.index("rule")]).encode()  # which every release writes
_TABLE = by_signature("a table of calls from compare_dispatch", re.escape(_FIRST_COLUMNS) + rb"(,rule)?\r?\n")


class Files:
    def __init__(self, summary: Summary, for_msprobe: bool) -> None:
        self._summary, folder = summary, summary.folder
        try:
            _check(folder)
            self._write_summary()  # first, so that an earlier verdict does not outlast its files
            _clear(folder)
            self._listings = {side: Listing(folder / side) for side in SIDES if for_msprobe}
            self._calls = (folder / _CALLS).open("w", encoding="utf-8", errors="backslashreplace", newline="")
        except OSError as error:
            raise InputError(f"cannot write to {folder} ({error}); choose another folder") from None
        self._rows = csv.writer(self._calls)
        self._rows.writerow(_HEADER)

    def add(self, finding: Finding) -> None:
        add(self._summary, finding)
        for output in finding.outputs or [Output("", finding.verdict, finding.message)]:
            self._rows.writerow(map(as_cell, _row(finding, output)))
        self._calls.flush()
        for side, entry in finding.listings.items():
            self._listings[side].add(entry)

    def close(self) -> None:
        self._calls.close()
        self._write_summary()

    def _write_summary(self) -> None:
        write_whole(self._summary.folder / _SUMMARY, json.dumps(as_json(self._summary), indent=1) + "\n")


def _row(finding: Finding, output: Output) -> list[object]:
    place = finding.place
    figures = [getattr(side, name, None) for side in (output.device, output.cpu) for name in _STATISTICS]
    figures += [getattr(output.comparison, name, None) for name in _FIGURES]
    return [
        *(place.index, place.operator, place.overload, place.device, f"{place.name}_{output.name}".rstrip("_")),
        *(list(x) if isinstance(x, tuple) else x for x in figures),
        *(output.verdict, "\n".join(place.stack), output.message, output.rule),
    ]


def _check(folder: Path) -> None:
    check_folder("`folder`", folder)
    found = [folder / name for name in (_CALLS, *SIDES, _SUMMARY) if (folder / name).exists()]
    is_ours = is_later = False
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        stored = json.loads((folder / _SUMMARY).read_bytes())
        is_ours, is_later = stored["format"] == FORMAT["format"], stored["format_version"] > FORMAT["format_version"]
    if is_ours and is_later:
        raise InputError(f"{folder} is in the format of a later crosskern; upgrade this one, or choose another folder")
    if found and not is_ours:
        raise InputError(f"{found[0]} is not from compare_dispatch and would be replaced; choose another folder")
    check_replaceable("`folder`", [folder / _CALLS], _TABLE)
    if link := next((folder / side for side in SIDES if (folder / side).is_symlink()), None):
        raise InputError(f"{link} is a link, and dumps would replace what it leads to; choose another folder")


def _clear(folder: Path) -> None:
    """Removes an earlier run's files, which could be taken for this one's."""
    (folder / _CALLS).unlink(missing_ok=True)
    remove_drafts(folder)
    for side in SIDES:
        remove_dumps(folder / side)
