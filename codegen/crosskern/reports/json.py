"""Writes results as a JSON report, and reads such a report back."""

import json
import math
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from crosskern.compare import Comparison
from crosskern.distribution.shards import Shard, exit_status
from crosskern.errors import InputError
from crosskern.system.validation import check_version
from crosskern.verification.results import Result, Results
from crosskern.version import __version__

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report:
    """The part of a report that is read back. Its other keys follow from these, or come from a later release."""

    exit_status: int
    results: tuple[Result, ...]
    shard: Shard | None = None


def json_report(results: Results, shard: Shard | None = None) -> bytes:
    status = exit_status(results, shard)
    report = {
        "format_version": FORMAT_VERSION,
        "crosskern_version": __version__,
        "passed": status == 0,
        "exit_status": status,
        "shard": shard and asdict(shard),
        "results": [_result(result) for result in results],
    }
    return f"{json.dumps(to_strict_json(report), indent=1, allow_nan=False)}\n".encode()


def _result(result: Result) -> dict[str, Any]:
    return vars(result) | {"outcome": result.outcome, "outputs": list(map(_output, result.outputs))}


def _output(c: Comparison) -> dict[str, Any]:
    return vars(c) | {"tolerance": c.tolerance.in_force, "passed": c.passed, "percent_incorrect": c.percent_incorrect}


def to_strict_json(value: Any) -> Any:
    """Converts a value to strict JSON, in which NaN and infinity become the strings "nan", "inf" and "-inf"."""
    if value is None or isinstance(value, str | int):
        return value
    if is_dataclass(value):
        return {field.name: to_strict_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {key: to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_strict_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def read_report(path: Path) -> Report:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the report {path}: {error.strerror}") from None
    if not data:
        raise InputError(f"{path} is empty, so the run that was to write it did not finish; run that again")
    try:
        stored = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is cut short, or is not JSON ({error}); give what --json wrote") from None
    if not isinstance(stored, dict) or type(stored.get("format_version")) is not int:
        raise InputError(f"{path} is not a report of crosskern's; give what --json wrote")
    check_version(stored["format_version"], FORMAT_VERSION, path)
    try:
        report = _reader().validate_python(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise InputError(f"{path} is damaged, or from a later crosskern: {where}: {fault['msg']}") from None
    if report.shard and not 1 <= report.shard.index <= report.shard.count:
        raise InputError(f"{path} is damaged: there is no shard {report.shard}")
    if report.exit_status != exit_status(Results(report.results), report.shard):
        raise InputError(f"{path} is damaged: its results do not come to its exit status, {report.exit_status}")
    results = (
        replace(result, outputs=tuple(map(_with_integers, result.outputs, entry.get("outputs", ()))))
        for result, entry in zip(report.results, stored["results"], strict=True)
    )
    return replace(report, results=tuple(results))


@cache
def _reader() -> TypeAdapter[Report]:
    return TypeAdapter(Report)


def _with_integers(output: Comparison, stored: Any) -> Comparison:
    """Restores the values of an integer tensor, which pydantic has made floats and so may have rounded."""
    worst = (
        replace(wrong, **{key: entry[key] for key in ("actual", "expected") if isinstance(entry[key], int)})
        for wrong, entry in zip(output.worst, stored.get("worst", ()), strict=True)
    )
    return replace(output, worst=tuple(worst))
