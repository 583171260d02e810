"""suite.toml, and the tolerance that it and the command line give each output."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from crosskern.errors import InputError
from crosskern.passes import Options
from crosskern.tables import Table, parse, read_toml
from crosskern.targets import TARGETS
from crosskern.verification.compare import Tolerance

Switches = tuple[bool | None, bool | None, bool | None]  # in the order of `Options`
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Overrides(Table):
    """The parts of a tolerance that were given."""

    rtol: _Amount | None = None
    atol: _Amount | None = None
    max_incorrect_percent: Annotated[_Amount, Field(le=100)] | None = None
    method: Literal["close"] | None = None


class ToleranceTable(Overrides):
    targets: dict[str, Overrides] = {}
    outputs: dict[str, Overrides] = {}  # by name or position


class Settings(Table):
    model: str | None = None
    inputs: list[str] = []
    outputs: list[str] = []
    hard_quantize: bool = True
    threshold_skipping: bool = True
    fuse_qdq: bool = True
    tolerance: ToleranceTable = ToleranceTable()

    def options(self, switches: Switches = (None, None, None)) -> Options:
        """The suite's own, but for the switches that were given."""
        own = self.hard_quantize, self.threshold_skipping, self.fuse_qdq
        return Options(*(value if switch is None else switch for value, switch in zip(own, switches, strict=True)))


def overrides(rtol: float | None, atol: float | None, max_incorrect: float | None, method: str | None) -> Overrides:
    given = {"rtol": rtol, "atol": atol, "max_incorrect_percent": max_incorrect, "method": method}
    return parse(Overrides, given, "the tolerance")


def read_settings(path: Path) -> Settings:
    if not path.exists():
        return Settings()
    settings = parse(Settings, read_toml(path), path)
    if unknown := [name for name in settings.tolerance.targets if name not in TARGETS]:
        raise InputError(f"{path}: tolerance.targets has {unknown[0]!r}, but the targets are {', '.join(TARGETS)}")
    return settings


def tolerances(
    dtypes: Sequence[np.dtype[Any]], general: Sequence[Overrides], own: Sequence[Overrides | None], flags: Overrides
) -> list[Tolerance]:
    """For each output: the defaults, overridden by each `general` table, then its `own`, then the `flags`.

    Integers must be equal unless a tolerance is meant for them: in their own table, or where no output is a float.
    """
    has_floats = any(dtype.kind == "f" for dtype in dtypes)
    result = []
    for dtype, table in zip(dtypes, own, strict=True):
        values: dict[str, Any] = {} if dtype.kind == "f" else {"rtol": 0.0, "atol": 0.0}
        for given in filter(None, (*general, table, flags)):
            applies = dtype.kind == "f" or given is table or not has_floats
            names = Overrides.model_fields.keys() - (set() if applies else {"rtol", "atol"})
            values |= given.model_dump(include=names, exclude_none=True)
        result.append(Tolerance(**values))
    return result
