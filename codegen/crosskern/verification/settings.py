"""suite.toml, and the tolerance that it and the command line give each output."""

import difflib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from crosskern.errors import InputError
from crosskern.passes import Options
from crosskern.targets import TARGETS
from crosskern.verification.compare import Tolerance

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Switches = tuple[bool | None, bool | None, bool | None]  # in the order of `Options`
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Overrides(_Table):
    """The parts of a tolerance that were given."""

    rtol: _Amount | None = None
    atol: _Amount | None = None
    max_incorrect_percent: Annotated[_Amount, Field(le=100)] | None = None
    method: Literal["close"] | None = None


class ToleranceTable(Overrides):
    targets: dict[str, Overrides] = {}
    outputs: dict[str, Overrides] = {}  # by name or position


class Settings(_Table):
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


T = TypeVar("T", bound=_Table)


def _parse(table: type[T], values: dict[str, Any], origin: object) -> T:
    try:
        return table.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{origin}: {'; '.join(map(_explain, error.errors()))}") from None


def _explain(error: Any) -> str:
    *tables, key = map(str, error["loc"])
    path = ".".join([*tables, key])
    if error["type"] != "extra_forbidden":
        return f"{path} = {error['input']!r}: {error['msg'].replace('Input', 'it', 1)}"
    known = list((Settings, ToleranceTable, Overrides)[min(len(tables), 2)].model_fields)
    close = difflib.get_close_matches(key, known, n=1)
    return f"unknown key {path!r}; " + (
        f"did you mean {close[0]!r}?" if close else f"the keys there are {', '.join(known)}"
    )


def overrides(rtol: float | None, atol: float | None, max_incorrect: float | None, method: str | None) -> Overrides:
    given = {"rtol": rtol, "atol": atol, "max_incorrect_percent": max_incorrect, "method": method}
    return _parse(Overrides, given, "the tolerance")


def read_settings(path: Path) -> Settings:
    if not path.exists():
        return Settings()
    try:
        data = path.read_bytes()
        values = tomllib.loads(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8; save it in that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    settings = _parse(Settings, values, path)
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
