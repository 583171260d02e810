"""Finds and reads trace folders. They have torch_npu's layout, without `OUTPUT` for PyTorch's own profiler."""

import json
import re
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from crosskern.errors import InputError
from crosskern.timing.profile import Profile
from crosskern.timing.traces.ascend import read_database, read_kernel_details
from crosskern.timing.traces.calls import Call, Rounds, summarise
from crosskern.timing.traces.chrome import Timeline

FORMAT_VERSION = 1  # of the folders of PyTorch's own profiler
OUTPUT = "ASCEND_PROFILER_OUTPUT"
TIMELINE = "trace_view.json"
METADATA = "profiler_metadata.json"
RESERVED_KEYS = ("trace_id", "ENV_VARIABLES", "parallel_group_info")  # what torch_npu itself keeps in METADATA
_KERNELS = "kernel_details.csv"
_INFO = re.compile(r"profiler_info(?:_(\d{1,9}))?\.json")
_DATABASE = re.compile(r"ascend_pytorch_profiler(?:_(\d{1,9}))?\.db")
_DEPTH = 2  # as in job/node/trace


class NothingRecorded(InputError):
    """The trace is sound, but nothing ran in it."""


def with_rank(path: Path, rank: int | None) -> Path:
    return path if rank is None else path.with_stem(f"{path.stem}_{rank}")


def names_for(path: Path, profiles: Sequence[Profile]) -> list[Path]:
    """Returns a file name for each profile. If there are several, each gets its rank, and a number if ranks repeat."""
    totals, seen, paths = Counter(profile.rank for profile in profiles), Counter[int | None](), []
    for rank in (profile.rank for profile in profiles):
        ranked = with_rank(path, rank if len(profiles) > 1 else None)
        seen[rank] += 1
        paths.append(ranked.with_stem(f"{ranked.stem}-{seen[rank]}") if totals[rank] > 1 else ranked)
    return paths


def is_trace_file(name: str) -> bool:
    return name in (TIMELINE, METADATA, _KERNELS) or bool(_INFO.fullmatch(name) or _DATABASE.fullmatch(name))


def find_traces(folder: Path, depth: int = _DEPTH) -> Iterator[Path]:
    """Yields the folder if it holds a trace, or else the trace folders below it."""
    try:
        entries = sorted(folder.iterdir())
    except OSError:
        return
    if folder.name.endswith("_ascend_pt") or any(x.name == OUTPUT or is_trace_file(x.name) for x in entries):
        yield folder
    elif depth:
        for entry in entries:
            yield from find_traces(entry, depth - 1)


def trace_files(folder: Path) -> list[Path]:
    """Lists the files that the profiler wrote, for the traces in or below a folder."""
    places = (place for found in find_traces(folder) for place in (found, found / OUTPUT))
    return [path for place in places for path in place.glob("*") if is_trace_file(path.name)]


def read_traces(folder: Path) -> tuple[list[Profile], list[str]]:
    """Returns the profiles by rank and name, and the errors of unreadable traces. Raises if none can be read."""
    profiles, faults = [], []
    for found in find_traces(folder):
        try:
            profiles.append(read_trace(found))
        except InputError as error:
            faults.append(str(error))
    if not profiles:
        raise InputError("\n".join(faults) or f"there is no folder with a trace at {folder}; give a profiler's folder")
    return sorted(profiles, key=lambda profile: profile.rank or 0), faults


def read_trace(folder: Path) -> Profile:
    try:
        return _read(folder)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or folder}: {error.strerror}") from None


def _read(folder: Path) -> Profile:
    root = folder.resolve().parent if folder.resolve().name == OUTPUT else folder
    output = root / OUTPUT if (root / OUTPUT).is_dir() else root
    notes: list[str] = []
    named, database = _file_matching(root, _INFO), _file_matching(output, _DATABASE)
    info, metadata = _read_object(root / named[0], notes) if named else {}, _read_object(root / METADATA, notes)
    if _nested_value(info, "crosskern", "format_version") not in (None, FORMAT_VERSION):
        raise InputError(f"{folder} is in the format of a later crosskern; upgrade this one")
    device = str(_nested_value(info, "crosskern", "device") or "npu")
    calls, rounds = _calls(output, database[0] if database else None, device, notes)
    steps, whole, repeats = summarise(calls, rounds)
    warmup = _nested_value(info, "config", "common_config", "schedule", "warmup")
    return Profile(
        model=str(folder),
        target=f"torch:{device}",
        warmup=warmup if isinstance(warmup, int) else None,
        repeats=repeats,
        steps=steps,
        whole=whole,
        trace_id=metadata["trace_id"] if isinstance(metadata.get("trace_id"), str) else uuid.uuid4().hex,
        metadata={
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key, value in metadata.items()
            if key not in RESERVED_KEYS
        },
        rank=next((int(match[1]) for match in (named, database) if match and match[1]), None),
        notes=tuple(notes),
    )


def _calls(output: Path, database: str | None, device: str, notes: list[str]) -> tuple[list[Call], Rounds]:
    """Returns the device's kernels, or the host's operators if there are none."""
    has_kernels, has_timeline = (output / _KERNELS).exists(), (output / TIMELINE).exists()
    if not (has_kernels or has_timeline or database):
        raise InputError(
            f"{output} has no {_KERNELS}, {TIMELINE} or database. If it holds torch_npu's raw data, run "
            "torch_npu.profiler.profiler.analyse on the trace's folder, with CANN's msprof on PATH"
        )
    timeline = Timeline(output / TIMELINE, notes)
    if has_kernels:
        calls, rounds = read_kernel_details(output / _KERNELS, timeline.rounds, notes), timeline.rounds
    elif database:
        calls, rounds = read_database(output / database, notes)
    else:
        calls, rounds = list(timeline.kernels()), timeline.rounds
    if calls:
        return calls, rounds
    if not (calls := list(timeline.operators())):
        raise (InputError if notes else NothingRecorded)(" ".join([f"{output} has no operator or kernel.", *notes]))
    if not device.startswith("cpu"):
        cause = f"{_KERNELS} is missing or empty" if device == "npu" else "No kernel was recorded"
        notes.append(f"{cause}, so these are the host's times, not those of {device}.")
    return calls, timeline.rounds


def _file_matching(folder: Path, pattern: re.Pattern[str]) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(path.name) for path in sorted(folder.iterdir()))), None)


def _read_object(path: Path, notes: list[str]) -> dict[str, Any]:
    """Reads a JSON object. The file may be missing or damaged, since the times do not depend on it."""
    try:
        if isinstance(found := json.loads(path.read_text("utf-8-sig", errors="replace")), dict):
            return found
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError):
        pass
    notes.append(f"{path.name} is damaged, and left out.")
    return {}


def _nested_value(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
