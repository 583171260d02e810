"""Renders plans as the files of a generated project."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from crosskern.emit import literals
from crosskern.emit.functions import Function, function, indices, origins, pointer_type
from crosskern.emit.levels import levels_of
from crosskern.emit.manifest import MANIFEST, encode_manifest
from crosskern.ir.dtypes import FLOAT32, describe
from crosskern.ir.graph import Graph
from crosskern.ir.traversal import postorder
from crosskern.lowering import Plan
from crosskern.lowering.arena import ALIGNMENT, aligned
from crosskern.lowering.memory import Buffer
from crosskern.lowering.plan import Step
from crosskern.lowering.threads import cycles
from crosskern.options.switches import Options
from crosskern.targets import Target

LOADER = "loader"
_POOL_CYCLES = 500_000


@dataclass(frozen=True)
class Project:
    name: str
    files: dict[str, bytes]  # by relative path
    plans: Sequence[Plan] = ()  # what they were written from


def emit_project(name: str, graph: Graph, plans: Sequence[Plan], options: Options) -> Project:
    """Renders the plans of an optimised graph, one for each target, as the files of a CMake project."""
    targets = [plan.target for plan in plans]
    alignment = max(target.alignment for target in targets)
    state_size = aligned(len(plans[0].initial_state), alignment)
    common = {
        "name": name,
        "targets": targets,
        "by_demands": sorted(targets, key=lambda t: (not t.is_portable, -len(t.features), len(t.levels))),
        "ports": {"input": graph.inputs, "output": graph.outputs},
        "bound": graph.bound,
        "checks": graph.checks,
        "arena_size": aligned(max(plan.arena_size for plan in plans), alignment),
        "state_size": state_size,
        "alignment": alignment,
        "pooled": [plan.target for plan in plans if any(map(_has_pool, levels_of(plan)))],
        "threads": options.threads,
    }
    skeleton = {
        "CMakeLists.txt": "CMakeLists.txt",
        "CMakePresets.json": "CMakePresets.json",
        "README.md": "README.md",
        f"include/{name}.h": "model.h",
        "runner/main.cpp": "main.cpp",
    }
    levels = {plan.target: [level.target for level in levels_of(plan) if level is not plan] for plan in plans}
    content = {path: _render(template, **common, levels=levels) for path, template in skeleton.items()}
    content["runner/serve.h"] = _template("runner/serve.h")
    content["src/kernels/processor.h"] = _template("kernels/processor.h")
    for plan in plans:
        target, weights = plan.target, plan.weights + plan.initial_state.ljust(state_size, b"\0")
        content |= _sources(name, plan, weights, common)
        content |= {
            f"src/{target.name}/weights.S": _render("weights.S", **common, digest=hashlib.sha256(weights).hexdigest()),
            f"src/{target.name}/{name}_weights.bin": weights,
            **_toolchain_file(target),
        }
    content[MANIFEST] = encode_manifest(name, graph, options, plans, content)
    return Project(name, content, plans)


def _sources(name: str, plan: Plan, weights: bytes, common: dict[str, Any]) -> dict[str, bytes]:
    """Renders a target's C++, with the headers that it uses. A single level shares model.cpp with the C interface."""
    target, content = plan.target, {}
    levels = [
        {
            "target": level.target,
            "symbol": f"{name}_run_{level.target.name.replace('-', '_')}",
            "step_count": len(level.steps),
            "state_offset": weights.rindex(level.initial_state, 0, len(plan.weights) + len(level.initial_state)),
        }
        for level in levels_of(plan)
    ]
    if target.levels:
        content[f"src/{target.name}/model.cpp"] = _render("model.cpp", **common, target=target, levels=levels)
    for level, values in zip(levels_of(plan), levels, strict=True):
        if target.levels:
            units = [(f"{level.target.name}.cpp", "level.cpp", level.target)]
        elif target.scalar_core:
            units = [("model.cpp", "model.cpp", target.scalar_core), ("vector.cpp", "vector.cpp", target)]
        else:
            units = [("model.cpp", "model.cpp", target)]
        for source, template, unit in units:
            headers = _headers(level, unit)
            code = _code(level, unit) | {"headers": headers, "levels": levels, "is_alone": bool(target.levels)}
            content[f"src/{target.name}/{source}"] = _render(template, **common, **values, **code)
            content |= {f"src/{header}": _template(header) for header in postorder(headers, _includes)}
        if _has_pool(level):
            content["src/kernels/pool.h"] = _template("kernels/pool.h")
    return content


def loader_files(target: Target) -> dict[str, bytes]:
    """Returns the project files of the program that serves a prebuilt shared library."""
    return {
        "CMakeLists.txt": _template("runner/loader.cmake"),
        "interface.h": _render("model.h", name=LOADER, ports={}, arena_size=0, state_size=0, alignment=ALIGNMENT),
        "processor.h": _template("kernels/processor.h"),
        **_toolchain_file(target),
    } | {name: _template(f"runner/{name}") for name in ("loader.cpp", "serve.h")}


def _toolchain_file(target: Target) -> dict[str, bytes]:
    return {f"toolchains/{target.name}.cmake": (files("crosskern.toolchains") / f"{target.name}.cmake").read_bytes()}


def _template(path: str) -> bytes:
    return (files("crosskern.templates") / path).read_bytes()


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: _template(f"project/{name}.jinja").decode()),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        c_string=literals.string,
        c_float=lambda value: literals.number(np.asarray(value, FLOAT32)),
        described=lambda tensor: describe(tensor.dtype, tensor.shape),
    )
    return environment


def _render(template: str, **values: Any) -> bytes:
    return _environment().get_template(template).render(values).encode()


def _headers(plan: Plan, unit: Target) -> list[str]:
    nests = (nest for step in plan.steps if step.unit == unit for nest in step.nests)
    kernels = sorted({header for nest in nests for header in nest.headers})
    shared = ["loops.h"] if unit.scalar_core else ["loops.h", "functions.h"]  # a vector unit has no float functions
    if _threaded_steps(plan):
        shared.append("parts.h")
    return [f"simd/{unit.simd}", *(f"kernels/{header}" for header in (*shared, *kernels))]


def _threaded_steps(plan: Plan) -> dict[int, int]:
    """Maps each step that threads divide to its number of parts."""
    return {n: step.part.extent for n, step in enumerate(plan.steps) if step.part is not None}


def _has_pool(plan: Plan) -> bool:
    """Whether threads gain more than it costs to start them for one run."""
    return sum(cycles(plan.steps[n]) for n in _threaded_steps(plan)) > _POOL_CYCLES


def _includes(header: str) -> Iterable[str]:
    folder = header.partition("/")[0]
    return (f"{folder}/{name}" for name in re.findall(r'^#include "(.+)"', _template(header).decode(), re.MULTILINE))


def _code(plan: Plan, unit: Target) -> dict[str, Any]:
    """Returns a unit's template variables: a function for each distinct step, and the call of each step."""
    names: dict[Function, str] = {}
    calls: list[tuple[int, Step, str]] = []
    for n, step in enumerate(plan.steps):
        if step.unit == unit:
            name = names.setdefault(function(step), f"{step.name}_{n}")
            starts = origins(step)
            arguments = [_argument(plan, step, buffer, starts[buffer]) for buffer in step.buffers]
            calls.append((n, step, f"{name}({', '.join([*arguments, *indices(step).values()])})"))
    checking = ((n, step) for n, step in enumerate(plan.steps) if step.check is not None)
    verdicts = [(n, plan.offsets[step.nests[0].destination.value], step.check) for n, step in checking]
    threads = {"divided": _threaded_steps(plan), "has_pool": _has_pool(plan)}
    return {"functions": names, "calls": calls, "verdicts": verdicts, **threads}


def _argument(plan: Plan, step: Step, buffer: Buffer, origin: int) -> str:
    base = buffer.space if buffer in plan.offsets else f"{buffer.space}[{buffer.port}]"
    return f"at<{pointer_type(step, buffer)}>({base}, {plan.offsets.get(buffer, 0) + origin * buffer.dtype.itemsize})"
