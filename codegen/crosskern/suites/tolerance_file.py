"""The tolerances that `record` derived from a model. The user may edit them, so they have no checksum."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from crosskern.compare import Tolerance
from crosskern.system.validation import Table, check_version, encode_toml, parse, read_toml

TOLERANCES = "crosskern-tolerance.toml"
FORMAT_VERSION = 1
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_HEAD = """\
# What rounding alone can do to each output, as `crosskern record` measured it. You may edit this file.
# A tolerance in suite.toml or on the command line takes its place.
"""


class AfterFlips(Table):
    """The looser tolerance for a runtime or a prebuilt library, in which a flipped tie cannot be corrected."""

    atol: Amount
    max_incorrect_percent: Annotated[Amount, Field(le=100)]
    max_error: Amount | None = None

    def over(self, tolerance: Tolerance) -> Tolerance:
        """Loosens a tolerance. A share or a cap that the user gave is kept."""
        share = self.max_incorrect_percent if tolerance.has_default_share else tolerance.max_incorrect_percent
        cap = self.max_error if tolerance.max_error is None else tolerance.max_error
        loose = replace(tolerance, origin="recorded", scales_atol=False, has_default_share=False)
        return replace(loose, atol=max(self.atol, tolerance.atol), max_incorrect_percent=share, max_error=cap)


class RecordedOutput(Table):
    name: str = ""  # for the reader; the tables go by position
    rtol: Amount | None = None  # this and the next are for floats
    atol: Amount | None = None
    cases: dict[str, Amount] = {}  # the `atol` of those that need another
    after_flips: AfterFlips | None = None

    def for_case(self, name: str) -> tuple[float, float] | None:
        """The case's `rtol` and `atol`, or None if neither was recorded."""
        if self.rtol is None and self.atol is None and name not in self.cases:
            return None
        atol = self.cases.get(name, Tolerance.atol if self.atol is None else self.atol)
        return Tolerance.rtol if self.rtol is None else self.rtol, atol


class _File(Table):
    format_version: int = FORMAT_VERSION
    outputs: list[RecordedOutput] = []


def encode_tolerances(outputs: Sequence[RecordedOutput]) -> bytes:
    tables = [output.model_dump(exclude_defaults=True) for output in outputs]
    return _HEAD.encode() + encode_toml({"format_version": FORMAT_VERSION, "outputs": tables})


def read_tolerances(folder: Path) -> list[RecordedOutput]:
    if not ((path := folder / TOLERANCES).exists() or path.is_symlink()):
        return []
    values = read_toml(path)
    check_version(values.get("format_version", 1), FORMAT_VERSION, path)
    return parse(_File, values, path).outputs
