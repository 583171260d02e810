"""Writes results, diagnoses and profiles as one self-contained HTML page.

Jenkins serves an artefact with scripts, style sheets and inline pictures all blocked. So the page is laid out with
HTML's own attributes, and its charts are SVG elements.
"""

from collections import Counter
from collections.abc import Sequence
from importlib.resources import files

import jinja2
from markupsafe import Markup

from crosskern.debugging.findings import DIVERGENT, FAULTS, Diagnosis
from crosskern.reports import debugging, matrix, text
from crosskern.reports.html import charts
from crosskern.reports.profile import profile_table, time_unit, where
from crosskern.timing.profile import Profile
from crosskern.verification.results import Result, Results
from crosskern.version import __version__

_DETAILED = 3  # cases of a suite on a target


def page_environment() -> jinja2.Environment:
    """Loads the templates of this folder by their names, and escapes every value."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: files(__package__).joinpath(f"{name}.html.jinja").read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: (
            text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
        ),
    )
    environment.globals |= {"text": text, "charts": charts, "version": __version__}
    return environment


def html_report(
    results: Results | None = None,
    diagnoses: Sequence[Diagnosis] = (),
    profiles: Sequence[Profile] = (),
    note: str = "",
) -> bytes:
    environment = page_environment()
    environment.globals |= {"matrix": matrix, "debugging": debugging, "where": where}
    environment.globals |= {"FAULTS": FAULTS, "DIVERGENT": DIVERGENT}
    environment.globals |= {"profile_table": profile_table, "time_unit": time_unit}
    detailed, others = _failures_and_warnings(() if results is None else results)
    anchors = {(text.suite_title(result), result.target): n for n, result in reversed([*enumerate(detailed)])}
    page = environment.get_template("page")
    return page.render(
        results=results,
        detailed=detailed,
        others=others,
        anchors=anchors,
        diagnoses=diagnoses,
        profiles=profiles,
        note=note,
    ).encode()


def _failures_and_warnings(results: Sequence[Result]) -> tuple[list[Result], list[Result]]:
    """Splits the cases with a failure or a warning into those shown in full, failures first, and those counted."""
    seen = Counter[tuple[str, str]]()
    detailed: list[Result] = []
    others: list[Result] = []
    for result in sorted(results, key=lambda result: not result.exit_status):
        if result.exit_status or text.cautions(result):
            seen[cell := (text.suite_title(result), result.target)] += 1
            (detailed if seen[cell] <= _DETAILED else others).append(result)
    return detailed, others
