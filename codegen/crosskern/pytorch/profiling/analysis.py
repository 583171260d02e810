"""Defines `Trace` and `analyse`, the public view of a profiler's output."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crosskern.reports import kinds
from crosskern.reports.html import html_report
from crosskern.reports.profile import profile_rows, show_profile, write_profile_csv, write_trace
from crosskern.system.files import write_whole
from crosskern.system.outputs import Output, claim_outputs
from crosskern.timing.profile import Profile
from crosskern.timing.traces.folders import read_traces, trace_files

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Trace:
    _profile: Profile

    @property
    def folder(self) -> Path:
        return Path(self._profile.model)

    @property
    def trace_id(self) -> str:
        return self._profile.trace_id

    @property
    def rank(self) -> int | None:
        """The process's rank, or None outside a distributed job."""
        return self._profile.rank

    @property
    def metadata(self) -> Mapping[str, str]:
        return self._profile.metadata

    @property
    def notes(self) -> tuple[str, ...]:
        """What is missing from the figures, and why."""
        return self._profile.notes

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of the CSV report."""
        return profile_rows(self._profile)

    def show(self) -> None:
        """Prints the table."""
        show_profile(self._profile)

    def write(
        self, *, csv: PathLike | None = None, trace: PathLike | None = None, html: PathLike | None = None
    ) -> None:
        """Writes the reports that the options of `crosskern profile` with these names write."""
        reports = [
            (Output(option, Path(path), kind), write)
            for option, path, kind, write in (
                ("`csv`", csv, kinds.PROFILE_CSV, write_profile_csv),
                ("`trace`", trace, kinds.TRACE, write_trace),
                ("`html`", html, kinds.PROFILE_PAGE, _write_page),
            )
            if path is not None
        ]
        read = [("the profiler's own file", file) for file in trace_files(self.folder)]
        claim_outputs([output for output, _ in reports], read)
        for output, write in reports:
            write(output.path, self._profile)

    def __repr__(self) -> str:
        return f"<Trace {self.trace_id!r} in {self.folder}>"


def analyse(folder: PathLike) -> list[Trace]:
    """The traces that torch_npu or `profile` wrote in or below a folder, by rank and then by the folder's name.

    It needs no PyTorch and writes nothing. A trace that cannot be read is a warning, or an error if none can.
    """
    profiles, faults = read_traces(Path(folder).expanduser())
    for message in (*faults, *(f"{profile.model}: {note}" for profile in profiles for note in profile.notes)):
        warnings.warn(message, stacklevel=2)
    return list(map(Trace, profiles))


def _write_page(path: Path, profile: Profile) -> None:
    write_whole(path, html_report(profiles=[profile]))
