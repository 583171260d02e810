"""The report options that commands share. A new kind of report needs an option and a line in `Reports.write`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from crosskern.errors import InputError
from crosskern.reports import kinds
from crosskern.system.files import write_whole
from crosskern.system.outputs import Inputs, Kind, Output, claim_outputs

if TYPE_CHECKING:
    from crosskern.debugging.findings import Diagnosis
    from crosskern.distribution.shards import Shard
    from crosskern.timing.profile import Profile
    from crosskern.verification.results import Results

report_option = partial(Option, metavar="FILE", rich_help_panel="Reports")
Junit = Annotated[Path | None, report_option("--junit", help="Write the results as JUnit XML.")]
Json = Annotated[Path | None, report_option("--json", help="Write the results as JSON.")]
Html = Annotated[Path | None, report_option("--html", help="Write one self-contained page.")]
Verbose = Annotated[bool, Option("-v", "--verbose", help="Show every detail, and long names whole.")]


def named(option: str, path: Path | None, kind: Kind) -> list[Output]:
    """Returns a list with the option's output file, or an empty one if the option was not given."""
    return [Output(option, path, kind)] if path else []


def result_reports(
    junit: Path | None, json: Path | None, html: Path | None, json_kind: Kind = kinds.JSON
) -> list[Output]:
    for option, path in (("--junit", junit), ("--html", html)):
        if path and path.suffix.lower() == ".json":  # `merge --html *.json` would hide an unfinished run's empty report
            raise InputError(f"{option} would overwrite {path}; give it a file of its own kind")
    return [
        *named("--junit", junit, kinds.JUNIT),
        *named("--json", json, json_kind),
        *named("--html", html, kinds.RESULTS_PAGE),
    ]


class Reports:
    def __init__(self, outputs: Sequence[Output], inputs: Inputs = ()) -> None:
        """Checks the files and leaves them empty, which tells `merge` and `ops --rerun` that a run did not finish."""
        claim_outputs(outputs, inputs)
        self._paths = {output.option: output.path for output in outputs}
        for path in self._paths.values():
            if not path.exists():
                write_whole(path, b"")

    def write(
        self,
        results: "Results",
        shard: "Shard | None" = None,
        diagnoses: "Sequence[Diagnosis]" = (),
        profiles: "Sequence[Profile]" = (),
    ) -> None:
        from crosskern.reports.json import json_report
        from crosskern.reports.junit import junit_report
        from crosskern.reports.merge import shard_junit_report

        if path := self._paths.get("--junit"):
            write_whole(path, shard_junit_report(results) if shard else junit_report(results))
        if path := self._paths.get("--json"):
            write_whole(path, json_report(results, shard))
        if path := self._paths.get("--html"):
            from crosskern.reports.html import html_report

            note = f"This is only shard {shard}." if shard else ""
            write_whole(path, html_report(results, diagnoses, profiles, note))
