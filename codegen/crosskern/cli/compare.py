"""The compare command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

from crosskern.cli.declared import takes
from crosskern.cli.reporting import Verbose
from crosskern.options import JUDGING, TOLERANCE, only


@takes(*TOLERANCE, *only(JUDGING, "plugin", "strict"))
def compare(
    actual: Annotated[Path, Argument(metavar="ACTUAL.npy", help="The array to judge.")],
    expected: Annotated[Path, Argument(metavar="EXPECTED.npy", help="What it should be.")],
    verbose: Verbose = False,
    **values: Any,
) -> None:
    """Compare an array with the expected one, as verify does. Two .npz files are compared name by name."""
    from crosskern.compare.overrides import overrides
    from crosskern.compare.standalone import compare_nested
    from crosskern.plugins import read_plugin
    from crosskern.reports.comparison import show_verdict

    verdict = compare_nested(actual, expected, overrides(**values), read_plugin(values["plugin"]))
    strict = bool(values["strict"])
    show_verdict(verdict, strict, verbose)
    raise Exit(0 if verdict.passed and not (strict and verdict.warnings) else 1)
