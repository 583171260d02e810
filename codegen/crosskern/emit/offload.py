"""How much of a network runs on a target's vector unit, as its manifest says."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from crosskern.emit.project import MANIFEST


@dataclass(frozen=True)
class StepOffload:
    name: str  # its first source layer; that of its kernel if it has none
    layers: tuple[str, ...]  # all the source layers that it stands for
    kernel: str
    multiply_accumulates: int
    is_offloaded: bool
    reason: str  # why it is not; empty if it is


@dataclass(frozen=True)
class Offload:
    unit: str
    multiply_accumulates: int
    offloaded_multiply_accumulates: int
    percent: float  # 0 for a network without multiply-accumulates
    steps: tuple[StepOffload, ...]


def offload(files: Mapping[str, bytes], target: str) -> Offload | None:
    """Of a generated project's files. A CPU has no unit to offload to, and gives None."""
    plan = json.loads(files[MANIFEST])["targets"][target]
    if not (totals := plan.get("offload")):
        return None

    def step(entry: dict[str, Any]) -> StepOffload:
        layers = tuple(dict.fromkeys(source["layer"] for source in entry["sources"]))
        name, is_offloaded = layers[0] if layers else entry["kernel"], entry["unit"] == totals["unit"]
        return StepOffload(
            name, layers, entry["kernel"], entry["multiply_accumulates"], is_offloaded, entry.get("reason", "")
        )

    counts = plan["multiply_accumulates"], totals["multiply_accumulates"]
    return Offload(totals["unit"], *counts, totals["percent"], tuple(map(step, plan["steps"])))
