"""Reports a profile as a table, a CSV file or a Chrome trace."""

import json
from itertools import accumulate
from pathlib import Path
from typing import Any

from crosskern.reports.csv import write_csv
from crosskern.reports.tables import show_table
from crosskern.reports.terminal import show, show_wrapped
from crosskern.reports.text import target_title
from crosskern.system.files import write_whole
from crosskern.timing.profile import Profile, StepProfile
from crosskern.version import __version__

FORMAT_VERSION = 1
_OPTIONAL = ("bytes", "GB/s", "rounds", "MACs", "output", "unit", "inputs", "GMAC/s")  # least useful first
_COLUMNS = (
    *("step", "layers", "ops", "kernel", "unit", "dtype", "shape"),
    *("emulated", "median_us", "fastest_us", "slowest_us", "percent"),
    *("multiply_accumulates", "gmac_per_second", "read_bytes", "written_bytes", "gb_per_second"),
    *("input_shapes", "calls", "rounds", "instructions"),
)


def where(profile: Profile) -> str:
    place = target_title(profile.target, profile.is_emulated, profile.board)
    return place if profile.rank is None else f"{place}, rank {profile.rank}"


def time_unit(profile: Profile) -> str:
    return "emulated ms" if profile.is_emulated else "ms"


def profile_table(profile: Profile) -> dict[str, list[str]]:
    """Returns the table by column, for the terminal and the HTML page. Empty columns are left out."""
    rows = [_cells(profile, number) for number in range(len(profile.steps))]
    return {title: cells for title in next(iter(rows), ()) if any(cells := [row[title] for row in rows])}


def _cells(profile: Profile, number: int) -> dict[str, str]:
    step, row = profile.steps[number], _row(profile, number)
    cells = {
        "step": str(number),
        "layers": _layers(step),
        "kernel": step.kernel,
        "unit": step.unit,
        "inputs": step.input_shapes,
        "output": step.dtype if step.shape is None else f"{step.dtype}[{row['shape']}]",
        "instructions": "" if step.instructions is None else f"{step.instructions:,}",
        time_unit(profile): f"{step.time.median * 1e3:.4f}" if step.instructions is None else "",
        "share": f"{row['percent']:.1f}%",
    }
    if not profile.sizes:
        return cells | {"calls": f"{step.calls:,}", "rounds": str(step.rounds)}
    rates = {"GMAC/s": row["gmac_per_second"], "GB/s": row["gb_per_second"]}
    cells |= {"MACs": f"{step.multiply_accumulates:,}", "bytes": f"{step.moved_bytes:,}"}
    return cells | {title: f"{rate:.2f}" if rate else "" for title, rate in rates.items()}


def show_profile(profile: Profile, verbose: bool = False) -> None:
    """Prints the table of steps, then sizes and warnings, and the time of a whole run as the last line."""
    show_wrapped("\n  ".join([f"{profile.model} on {where(profile)}", *(f"input {text}" for text in profile.inputs)]))
    table, unit, whole = profile_table(profile), time_unit(profile), profile.whole
    if not verbose and len(set(table.get("unit", ()))) == 1:
        del table["unit"]
    rows = zip(*table.values(), strict=True)
    show_table(list(table), rows, names=["layers", "kernel", "inputs"], optional=_OPTIONAL, verbose=verbose)
    show("")
    if profile.sizes:
        work = f"Multiply-accumulates: {profile.multiply_accumulates:,}"
        rate = profile.rate(profile.multiply_accumulates, whole)
        show_wrapped(f"{work}, at {rate / 1e9:.2f} GMAC/s" if rate else work)
        show_wrapped(f"Bytes: {', '.join(f'{part} {size:,}' for part, size in profile.sizes.known.items())}")
    if profile.instructions is not None:
        show_wrapped("The emulator counts instructions exactly. They are not cycles: for those, use a board.", "dim")
        show_wrapped(f"Sum of the steps: {sum(step.instructions or 0 for step in profile.steps):,} instructions")
        show(f"Whole run: {profile.instructions:,} instructions", "bold")
        return
    medians = f"Medians of {profile.repeats} repeat(s)"
    show_wrapped(f"{medians}." if profile.warmup is None else f"{medians}, after {profile.warmup} to warm up.", "dim")
    if profile.is_emulated:
        show_wrapped("These times are the emulator's, and say nothing of the processor's speed. Use --board.", "yellow")
    for note in profile.notes:
        show_wrapped(note, "yellow")
    show_wrapped(f"Sum of the steps: {profile.summed_seconds * 1e3:.4f} {unit}")
    spread = f"{whole.fastest * 1e3:.4f} to {whole.slowest * 1e3:.4f}"
    show(f"Whole run: {whole.median * 1e3:.4f} {unit} ({spread})", "bold")


def profile_rows(profile: Profile) -> list[dict[str, Any]]:
    return [_row(profile, number) for number in range(len(profile.steps))]


def write_profile_csv(path: Path, profile: Profile) -> None:
    write_csv(path, _COLUMNS, ([*row.values()] for row in profile_rows(profile)))


def write_trace(path: Path, profile: Profile) -> None:
    """Writes the steps' medians end to end, in the Trace Event Format, whose times are microseconds."""
    label = " (emulated)" if profile.is_emulated else ""
    lanes = ["whole run", *dict.fromkeys(step.unit for step in profile.steps)]

    def named(kind: str, lane: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": 1, "tid": lane + 1, "args": {"name": name}}

    def span(name: str, category: str, lane: int, start: float, length: float, details: object) -> dict[str, Any]:
        place = {"pid": 1, "tid": lane + 1, "ts": round(start, 3), "dur": length}
        return {"ph": "X", "name": name, "cat": category, **place, "args": details}

    rows = profile_rows(profile)
    starts = accumulate((row["median_us"] for row in rows), initial=0.0)
    facts = {
        "format_version": FORMAT_VERSION,
        "crosskern_version": __version__,
        "trace_id": profile.trace_id,
        **{key: getattr(profile, key) for key in ("model", "target", "board", "warmup", "repeats", "rank", "notes")},
        "emulated": profile.is_emulated,
        **{f"{part}_bytes": size for part, size in (profile.sizes.known if profile.sizes else {}).items()},
        **({} if profile.instructions is None else {"instructions": profile.instructions}),
        "metadata": dict(profile.metadata),
    }
    events = [
        named("process_name", 0, f"{profile.model} on {where(profile)}"),
        *(named("thread_name", lane, name + label) for lane, name in enumerate(lanes)),
        span("whole run", "run", 0, 0, _microseconds(profile.whole.median), facts),  # not every viewer shows otherData
        *(
            span(_event_name(profile, step), "step", lanes.index(step.unit), start, row["median_us"], row)
            for step, row, start in zip(profile.steps, rows, starts, strict=False)
        ),
    ]
    trace = {"traceEvents": events, "displayTimeUnit": "ns", "otherData": facts}
    write_whole(path, json.dumps(trace, indent=1) + "\n")


def _row(profile: Profile, number: int) -> dict[str, Any]:
    step = profile.steps[number]
    amounts = step.multiply_accumulates, step.moved_bytes
    work, traffic = (rate and float(f"{rate / 1e9:.4g}") for rate in (profile.rate(n, step.time) for n in amounts))
    values = (
        *(number, " | ".join(step.layers), " | ".join(step.ops), step.kernel, step.unit, step.dtype),
        *("x".join(map(str, step.shape or ())), profile.is_emulated),
        *map(_microseconds, (step.time.median, step.time.fastest, step.time.slowest)),
        *(
            round(profile.percent(step), 3),
            step.multiply_accumulates,
            work,
            step.read_bytes,
            step.written_bytes,
            traffic,
        ),
        *(step.input_shapes, step.calls, step.rounds, step.instructions),
    )
    return dict(zip(_COLUMNS, values, strict=True))


def _event_name(profile: Profile, step: StepProfile) -> str:
    """Names a step by its layer. In PyTorch's profiles many steps share a layer, so the kernel is added."""
    names = step.layers[:1] if profile.sizes else dict.fromkeys(filter(None, (*step.layers, step.kernel)))
    return ": ".join(names) or step.kernel


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)


def _layers(step: StepProfile) -> str:
    """Names a step's first layer, and counts the others that are fused into it."""
    first, *others = step.layers or ("",)
    return f"{first} +{len(others)}" if others else first
