"""Writes manifest.json, which describes a generated project: its interface, steps, memory and checksums."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from crosskern.arrays import storable
from crosskern.emit.levels import Dispatch
from crosskern.emit.offload import offload
from crosskern.emit.recipe import source_files
from crosskern.ir.graph import Graph, Port
from crosskern.ir.sizes import Size, bounds, is_open
from crosskern.lowering.plan import Plan, Step
from crosskern.lowering.work import bytes_read, bytes_written
from crosskern.options.switches import Options
from crosskern.version import __version__

MANIFEST = "manifest.json"
MANIFEST_FORMAT = {"generator": "crosskern", "format_version": 1}


def encode_manifest(
    name: str, graph: Graph, options: Options, plans: Sequence[Plan], files: Mapping[str, bytes]
) -> bytes:
    description = {
        "crosskern_version": __version__,
        "name": name,
        "options": asdict(options),
        "inputs": [*map(_tensor, graph.inputs)],
        "outputs": [*map(_tensor, graph.outputs)],
        **({"dims": [{"name": str(x), "min": x.low, "max": x.high} for x in dims]} if (dims := dims_of(graph)) else {}),
        "checks": [check.message for check in graph.checks],
        "targets": {plan.target.name: _building(plan) | _plan(plan) for plan in plans},
    }
    return with_checksums(description, files)


def dims_of(graph: Graph) -> list[Size]:
    """The open extents of the interface: first those that the caller gives, and then those that a run tells."""
    return [size for size, _ in (*graph.given, *graph.told)]


def with_checksums(description: Mapping[str, Any], files: Mapping[str, bytes]) -> bytes:
    """Encodes a manifest: the format's version, then the description, then the checksum of each file."""
    checksums = {path: hashlib.sha256(data).hexdigest() for path, data in sorted(files.items())}
    return f"{json.dumps({**MANIFEST_FORMAT, **description, 'files': checksums}, indent=1)}\n".encode()


def _tensor(port: Port) -> dict[str, Any]:
    quantisation = {"scale": port.scale, "zero_point": port.zero_point} if port.scale else {}
    bound = {} if port.bound is None else {"bound": storable(port.bound).tolist()}
    shape = port.node.shape
    dims = {"dims": [str(extent) if is_open(extent) else None for extent in shape]} if is_open(*shape) else {}
    return {"name": port.name, "dtype": port.node.dtype.name, "shape": bounds(shape), **dims, **quantisation} | bound


def _building(plan: Plan) -> dict[str, Any]:
    settings = {"settings": plan.target.settings} if plan.target.custom else {}
    return {"source_files": [*map(asdict, source_files(plan))], **settings}


def _plan(plan: Plan) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "arena_bytes": plan.arena_size,
        "live_bytes": plan.live_size,
        "scratch_bytes": plan.scratch_size,
        "state_bytes": plan.state_size,
        "weight_bytes": len(plan.weights),
        "multiply_accumulates": sum(step.multiply_accumulates for step in plan.steps),
    }
    if share := offload(plan):
        offloaded = share.offloaded_multiply_accumulates
        entry["offload"] = {"unit": share.unit, "multiply_accumulates": offloaded, "percent": share.percent}
    if isinstance(plan, Dispatch):
        entry["levels"] = {level.target.name: _plan(level) for level in plan.levels}
    return entry | {"steps": [*map(_step, plan.steps)]}


def _step(step: Step) -> dict[str, Any]:
    return {
        "kernel": step.name,
        "dtype": step.dtype.name,
        "shape": bounds(step.shape),
        "sources": [*map(asdict, step.sources)],
        "multiply_accumulates": step.multiply_accumulates,
        "read_bytes": bytes_read(step, {}) * step.trips,
        "written_bytes": bytes_written(step, {}) * step.trips,
        "unit": step.unit.unit,
        "parts": 1 if step.part is None else step.part.extent,
        **({"banded": True} if step.band else {}),
        **({"trips": step.trips} if step.trips > 1 else {}),
        **({"reason": step.reason} if step.reason else {}),
    }
