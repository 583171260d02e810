"""Reads the kernel timings that torch_npu exports, as CSV or as a database."""

import csv
import io
import re
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from crosskern.errors import InputError
from crosskern.system.text import decode
from crosskern.timing.traces.calls import Call, Rounds, Work, nanoseconds, shapes_text

_NAME, _DURATION = "Name", "Duration(us)"
# A kernel's columns in kernel_details.csv, and their names in the database.
_FIELDS = {
    _NAME: "name",
    "Type": "opType",
    "Accelerator Core": "taskType",
    "Input Shapes": "inputShapes",
    "Output Data Types": "outputDataTypes",
    "Output Shapes": "outputShapes",
}
_SERIAL = re.compile(r"(?<=^hcom_)(\w+?)_+\d+_\d+_\d+$")  # each collective has a name of its own


def read_kernel_details(path: Path, rounds: Rounds, notes: list[str]) -> list[Call]:
    """Reads kernel_details.csv, whose columns vary with the version and the level. Damaged rows go into `notes`."""
    header, *rows = _rows(path) or [[]]
    places = {_normalized(title): place for place, title in enumerate(header)}
    if lacking := [title for title in (_NAME, _DURATION) if _normalized(title) not in places]:
        raise InputError(f"{path} has no column {lacking[0]!r}; export it again with torch_npu")
    titles = (*_FIELDS, _DURATION, "Start Time(us)", "Step Id", "Device_id")
    columns = {title: places[_normalized(title)] for title in titles if _normalized(title) in places}
    records = [{title: row[n].strip() for title, n in columns.items()} for row in rows if len(row) == len(header)]
    has_steps = any(_number(record.get("Step Id")) is not None for record in records)
    has_devices = len({record.get("Device_id") for record in records}) > 1
    calls, outside = [], []
    for record in records:
        start, length = nanoseconds(record.get("Start Time(us)")), nanoseconds(record[_DURATION])
        if length is None or not record[_NAME]:
            continue
        if (number := _number(record["Step Id"]) if has_steps else rounds.at(start)) is None:
            outside.append(length)
        else:
            calls.append(Call(_work(record, record["Device_id"] if has_devices else ""), number, start, length))
    if lost := len(rows) - len(calls) - len(outside):
        notes.append(f"{path.name} has {lost} row(s) that are cut short or have no valid time, which are left out.")
    if outside:
        notes.append(f"{len(outside)} kernel(s) of {sum(outside) / 1e6:.4f} ms in all are in no step, and left out.")
    return calls


def _rows(path: Path) -> list[list[str]]:
    text = decode(path.read_bytes(), "replace")
    try:
        return [row for row in csv.reader(io.StringIO(text.replace("\0", ""), newline="")) if any(map(str.strip, row))]
    except csv.Error as error:
        raise InputError(f"{path} is damaged ({error}); export it again with torch_npu") from None


def read_database(path: Path, notes: list[str]) -> tuple[list[Call], Rounds]:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as database:
            return _from_tables(database, notes)
    except (sqlite3.Error, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, or not torch_npu's ({error}); export it again as text") from None


def _from_tables(database: sqlite3.Connection, notes: list[str]) -> tuple[list[Call], Rounds]:
    present = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}

    def table(name: str) -> Iterator[dict[str, Any]]:
        if name in present:
            cursor = database.execute(f"SELECT * FROM {name}")
            yield from (dict(zip((column[0] for column in cursor.description), row, strict=True)) for row in cursor)

    strings = {row["id"]: str(row["value"]) for row in table("STRING_IDS")}
    rounds = Rounds({int(row["id"]): (int(row["startNs"]), int(row["endNs"])) for row in table("STEP_TIME")})
    launches = {row["connectionId"]: int(row["startNs"]) for row in table("CANN_API")}
    described = {row["globalTaskId"]: row for row in table("COMPUTE_TASK_INFO")}
    tasks = [task | described[task["globalTaskId"]] for task in table("TASK") if task["globalTaskId"] in described]
    has_devices = len({task.get("deviceId") for task in tasks}) > 1
    strings["collective"] = "COMMUNICATION"
    tasks += [row | {"name": row["opName"], "taskType": "collective"} for row in table("COMMUNICATION_OP")]
    calls = []
    for task in tasks:
        start, end = int(task["startNs"]), int(task["endNs"])
        record = {title: strings.get(task.get(column), "") for title, column in _FIELDS.items()}
        if start <= end:
            work = _work(record, str(task.get("deviceId", "")) if has_devices else "")
            calls.append(Call(work, rounds.at(launches.get(task["connectionId"], start)), start, end - start))
    if lost := len(tasks) - len(calls):
        notes.append(f"The database has {lost} task(s) without a valid time, which are left out.")
    return calls, rounds


def _work(record: Mapping[str, str], device: str) -> Work:
    """Parses a kernel's row. CANN quotes shapes, and writes N/A for what the profiler's level leaves out."""
    cells = (record.get(title, "").strip('" ') for title in _FIELDS)
    name, kind, core, inputs, dtypes, outputs = ("" if cell == "N/A" else cell for cell in cells)
    name = _SERIAL.sub(r"\1", name)
    unit = " ".join(filter(None, (device and f"npu:{device}", core))) or "npu"
    shape = tuple(map(int, re.findall(r"-?\d{1,18}", outputs.partition(";")[0]))) if outputs else None
    return Work(name, kind, kind or name, unit, shapes_text(inputs), dtypes.partition(";")[0], shape)


def _normalized(title: str) -> str:
    return re.sub(r"[\s_]", "", title).lower()


def _number(cell: str | None) -> int | None:
    """Parses a whole number, which pandas writes as 1.0 if its column has an empty cell."""
    match = re.fullmatch(r"(\d{1,18})(\.0+)?", cell or "")
    return int(match[1]) if match else None
