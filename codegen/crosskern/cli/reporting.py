"""The report files that several commands share. A new kind needs an option here, and a line in `Reports.write`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.reports.files import write_whole

if TYPE_CHECKING:
    from crosskern.verification.debugging.findings import Diagnosis
    from crosskern.verification.profile import Profile
    from crosskern.verification.results import Results
    from crosskern.verification.shards import Shard

Junit = Annotated[Path | None, Option("--junit", metavar="FILE", help="Write the results as JUnit XML.")]
Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the results as JSON.")]
Html = Annotated[Path | None, Option("--html", metavar="FILE", help="Write one self-contained page.")]


class Reports:
    def __init__(self, inputs: Sequence[Path] = (), **paths: Path | None) -> None:
        """Empties the files, so that a run which is cut short leaves no earlier verdict to be taken for its own."""
        self._paths = {kind: path for kind, path in paths.items() if path}
        users = {os.path.realpath(path): "a report to be read" for path in inputs}
        for kind, path in self._paths.items():
            if (other := users.setdefault(os.path.realpath(path), f"--{kind}")) != f"--{kind}":
                raise InputError(f"{other} and --{kind} both name {path}; give each a file of its own")
            if kind != "json" and path.suffix.lower() == ".json":  # as from `merge --html *.json`
                raise InputError(f"--{kind} would overwrite {path}; give it a file of its own kind")
        for path in self._paths.values():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(b"")
            except OSError as error:
                raise InputError(f"cannot write the report {path}: {error.strerror}; choose another file") from None

    def write(
        self,
        results: "Results | None" = None,
        shard: "Shard | None" = None,
        diagnoses: "Sequence[Diagnosis]" = (),
        profiles: "Sequence[Profile]" = (),
    ) -> None:
        def render(kind: str) -> bytes:
            from crosskern.reports.json import json_report
            from crosskern.reports.junit import junit_report
            from crosskern.reports.merge import shard_junit_report

            if kind == "html":
                from crosskern.reports.html import html_report

                return html_report(results, diagnoses, profiles, f"This is only shard {shard}." if shard else "")
            assert results is not None
            if kind == "json":
                return json_report(results, shard)
            return shard_junit_report(results) if shard else junit_report(results)

        for kind, path in self._paths.items():
            try:
                write_whole(path, render(kind))
            except OSError as error:
                raise EnvironmentFailure(f"cannot write the report {path}: {error.strerror}") from None
