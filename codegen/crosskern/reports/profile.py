"""A profile as a table, a CSV file and a Chrome trace. docs/profile.md describes them."""

import json
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from typing import Any

from crosskern.reports.csv import replacing, write_csv
from crosskern.reports.terminal import show, show_table
from crosskern.verification.profile import Profile, StepProfile
from crosskern.version import __version__

FORMAT_VERSION = 1
_NAME_WIDTH = 48
_COLUMNS = (
    *("step", "layers", "ops", "kernel", "unit", "dtype", "shape"),
    *("emulated", "median_us", "fastest_us", "slowest_us", "percent"),
    *("multiply_accumulates", "gmac_per_second", "read_bytes", "written_bytes", "gb_per_second"),
)


def where(profile: Profile) -> str:
    return profile.target + f" on {profile.board}" * bool(profile.board) + " (emulated)" * profile.is_emulated


def show_profile(profile: Profile) -> None:
    emulated = "emulated " * profile.is_emulated
    show("\n  ".join([f"{profile.model} on {where(profile)}", *(f"input {text}" for text in profile.inputs)]))
    header = ["step", "layers", "kernel", "unit", "output", f"{emulated}ms", "share", "MACs", "bytes"]
    rows = []
    for number, step in enumerate(profile.steps):
        row = _row(profile, number)
        cells = [str(number), _title(step), step.kernel, step.unit, f"{step.dtype}[{row['shape']}]"]
        cells += [f"{step.time.median * 1e3:.4f}", f"{row['percent']:.1f}%", f"{step.multiply_accumulates:,}"]
        rates = [f"{row[key]:.2f}" if row[key] else "" for key in ("gmac_per_second", "gb_per_second")]
        rows.append([*cells, f"{step.read_bytes + step.written_bytes:,}", *rates * (not profile.is_emulated)])
    show_table([*header, *["GMAC/s", "GB/s"] * (not profile.is_emulated)], rows)
    whole, rate = profile.whole, profile.rate(profile.multiply_accumulates, profile.whole)
    show(
        f"Whole run: {whole.median * 1e3:.4f} {emulated}ms ({whole.fastest * 1e3:.4f} to {whole.slowest * 1e3:.4f}); "
        f"sum of the steps: {profile.summed_seconds * 1e3:.4f} {emulated}ms"
    )
    show(f"Multiply-accumulates: {profile.multiply_accumulates:,}" + (f", at {rate / 1e9:.2f} GMAC/s" if rate else ""))
    show(f"Bytes: {', '.join(f'{part} {size:,}' for part, size in asdict(profile.sizes).items())}")
    show(f"Medians of {profile.repeats} repeat(s), after {profile.warmup} to warm up.", "dim")
    if profile.is_emulated:
        show("These times are the emulator's, and say nothing of the processor's speed. Use --board.", "yellow")


def write_profile_csv(path: Path, profile: Profile) -> None:
    write_csv(path, _COLUMNS, ([*_row(profile, number).values()] for number in range(len(profile.steps))))


def write_trace(path: Path, profile: Profile) -> None:
    """In the Trace Event Format, where times are microseconds. The medians are laid end to end."""
    label = " (emulated)" * profile.is_emulated
    lanes = ["whole run", *dict.fromkeys(step.unit for step in profile.steps)]

    def named(kind: str, lane: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": 1, "tid": lane + 1, "args": {"name": name}}

    def span(name: str, category: str, lane: int, start: float, length: float, details: object) -> dict[str, Any]:
        place = {"pid": 1, "tid": lane + 1, "ts": round(start, 3), "dur": length}
        return {"ph": "X", "name": name, "cat": category, **place, "args": details}

    rows = [_row(profile, number) for number in range(len(profile.steps))]
    starts = accumulate((row["median_us"] for row in rows), initial=0.0)
    facts = {
        "format_version": FORMAT_VERSION,
        "crosskern_version": __version__,
        "trace_id": profile.trace_id,
        **{key: getattr(profile, key) for key in ("model", "target", "board", "warmup", "repeats")},
        "emulated": profile.is_emulated,
        **{f"{part}_bytes": size for part, size in asdict(profile.sizes).items()},
        "metadata": dict(profile.metadata),
    }
    events = [
        named("process_name", 0, f"{profile.model} on {where(profile)}"),
        *(named("thread_name", lane, name + label) for lane, name in enumerate(lanes)),
        span("whole run", "run", 0, 0, _microseconds(profile.whole.median), facts),  # not every viewer shows otherData
        *(
            span(next(iter(step.layers), step.kernel), "step", lanes.index(step.unit), start, row["median_us"], row)
            for step, row, start in zip(profile.steps, rows, starts, strict=False)
        ),
    ]
    with replacing(path) as file:
        json.dump({"traceEvents": events, "displayTimeUnit": "ns", "otherData": facts}, file, indent=1)
        file.write("\n")


def _row(profile: Profile, number: int) -> dict[str, Any]:
    step = profile.steps[number]
    amounts = step.multiply_accumulates, step.read_bytes + step.written_bytes
    work, traffic = (rate and float(f"{rate / 1e9:.4g}") for rate in (profile.rate(n, step.time) for n in amounts))
    values = (
        *(number, " | ".join(step.layers), " | ".join(step.ops), step.kernel, step.unit, step.dtype),
        *("x".join(map(str, step.shape)), profile.is_emulated),
        *map(_microseconds, (step.time.median, step.time.fastest, step.time.slowest)),
        *(
            round(profile.percent(step), 3),
            step.multiply_accumulates,
            work,
            step.read_bytes,
            step.written_bytes,
            traffic,
        ),
    )
    return dict(zip(_COLUMNS, values, strict=True))


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)


def _title(step: StepProfile) -> str:
    """The end of a long name is what tells it from its neighbours."""
    first, *others = step.layers or ("",)
    short = first if len(first) <= _NAME_WIDTH else f"...{first[3 - _NAME_WIDTH :]}"
    return short + f" +{len(others)}" * bool(others)
