"""The files of a generated project."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from crosskern.arrays import storable
from crosskern.emit import literals
from crosskern.emit.functions import Function, function, indices, origins, pointer_type
from crosskern.emit.names import check_name
from crosskern.ir.dtypes import FLOAT32, describe
from crosskern.ir.graph import Graph, Port
from crosskern.ir.traversal import postorder
from crosskern.lowering import Plan, lower
from crosskern.lowering.arena import ALIGNMENT, aligned
from crosskern.lowering.memory import Buffer
from crosskern.lowering.plan import Step
from crosskern.lowering.threads import cycles
from crosskern.lowering.work import bytes_read, bytes_written
from crosskern.options.switches import Options
from crosskern.passes import optimise
from crosskern.targets import Target
from crosskern.version import __version__

LOADER = "loader"
MANIFEST = "manifest.json"
MANIFEST_FORMAT = {"generator": "crosskern", "format_version": 1}
_POOL_CYCLES = 500_000


@dataclass(frozen=True)
class Project:
    name: str
    files: dict[str, bytes]  # by relative path
    plans: Sequence[Plan] = ()  # what they were written from


def generate(graph: Graph, name: str, targets: Sequence[Target], options: Options) -> Project:
    """The same graph, name, targets and options always give the same bytes."""
    check_name(name)
    graph = optimise(graph, options)
    plans = [lower(graph, target, options) for target in targets]
    alignment = max(target.alignment for target in targets)
    state_size = aligned(len(plans[0].initial_state), alignment)
    common = {
        "name": name,
        "targets": targets,
        "ports": {"input": graph.inputs, "output": graph.outputs},
        "bound": graph.bound,
        "checks": graph.checks,
        "arena_size": aligned(max(plan.arena_size for plan in plans), alignment),
        "state_size": state_size,
        "alignment": alignment,
        "pooled": [plan.target for plan in plans if _has_pool(plan)],
        "threads": options.threads,
    }
    skeleton = {
        "CMakeLists.txt": "CMakeLists.txt",
        "CMakePresets.json": "CMakePresets.json",
        "README.md": "README.md",
        f"include/{name}.h": "model.h",
        "runner/main.cpp": "main.cpp",
    }
    content = {path: _render(template, **common) for path, template in skeleton.items()}
    content["runner/serve.h"] = _template("runner/serve.h")
    for plan in plans:
        target, weights = plan.target, plan.weights + plan.initial_state.ljust(state_size, b"\0")
        units = {"model.cpp": target.scalar_core, "vector.cpp": target} if target.scalar_core else {"model.cpp": target}
        for source, unit in units.items():
            headers = _headers(plan, unit)
            content[f"src/{target.name}/{source}"] = _render(
                source, **common, **_code(plan, unit), target=target, headers=headers
            )
            content |= {f"src/{header}": _template(header) for header in postorder(headers, _includes)}
        if _has_pool(plan):
            content["src/kernels/pool.h"] = _template("kernels/pool.h")
        content |= {
            f"src/{target.name}/weights.S": _render("weights.S", **common, digest=hashlib.sha256(weights).hexdigest()),
            f"src/{target.name}/{name}_weights.bin": weights,
            f"toolchains/{target.name}.cmake": (files("crosskern.toolchains") / f"{target.name}.cmake").read_bytes(),
        }
    content[MANIFEST] = _manifest(name, graph, options, plans, content)
    return Project(name, content, plans)


def loader_files(target: Target) -> dict[str, bytes]:
    """The project of the program that serves a prebuilt shared library."""
    return {
        "CMakeLists.txt": _template("runner/loader.cmake"),
        "interface.h": _render("model.h", name=LOADER, ports={}, arena_size=0, state_size=0, alignment=ALIGNMENT),
        f"toolchains/{target.name}.cmake": (files("crosskern.toolchains") / f"{target.name}.cmake").read_bytes(),
    } | {name: _template(f"runner/{name}") for name in ("loader.cpp", "serve.h")}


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
    kernels = sorted({call.header for nest in nests for call in nest.calls})
    shared = ["loops.h"] if unit.scalar_core else ["loops.h", "functions.h"]  # those are of floats
    shared += ["parts.h"] * bool(_divided(plan))
    return [f"simd/{unit.simd}", *(f"kernels/{header}" for header in (*shared, *kernels))]


def _divided(plan: Plan) -> dict[int, int]:
    """How many parts each step has, if threads divide it."""
    return {n: step.part.extent for n, step in enumerate(plan.steps) if step.part is not None}


def _has_pool(plan: Plan) -> bool:
    """Whether threads gain more than it costs to start them for one run."""
    return sum(cycles(plan.steps[n]) for n in _divided(plan)) > _POOL_CYCLES


def _includes(header: str) -> Iterable[str]:
    folder = header.partition("/")[0]
    return (f"{folder}/{name}" for name in re.findall(r'^#include "(.+)"', _template(header).decode(), re.MULTILINE))


def _code(plan: Plan, unit: Target) -> dict[str, Any]:
    """One function per distinct step of a unit, and the number and the call of each of those steps."""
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
    layout = {"state_offset": len(plan.weights), "step_count": len(plan.steps), "verdicts": verdicts}
    return layout | {"functions": names, "calls": calls, "divided": _divided(plan), "has_pool": _has_pool(plan)}


def _argument(plan: Plan, step: Step, buffer: Buffer, origin: int) -> str:
    base = buffer.space if buffer in plan.offsets else f"{buffer.space}[{buffer.port}]"
    return f"at<{pointer_type(step, buffer)}>({base}, {plan.offsets.get(buffer, 0) + origin * buffer.dtype.itemsize})"


def _manifest(name: str, graph: Graph, options: Options, plans: Sequence[Plan], content: dict[str, bytes]) -> bytes:
    def tensor(port: Port) -> dict[str, Any]:
        quantisation = {"scale": port.scale, "zero_point": port.zero_point} if port.scale else {}
        bound = {} if port.bound is None else {"bound": storable(port.bound).tolist()}
        return {"name": port.name, "dtype": port.node.dtype.name, "shape": port.node.shape, **quantisation} | bound

    def step(step: Step) -> dict[str, Any]:
        return {
            "kernel": step.name,
            "dtype": step.dtype.name,
            "shape": step.shape,
            "sources": [*map(asdict, step.sources)],
            "multiply_accumulates": step.multiply_accumulates,
            "read_bytes": bytes_read(step),
            "written_bytes": bytes_written(step),
            "unit": step.unit.unit,
            "parts": 1 if step.part is None else step.part.extent,
            **({"reason": step.reason} if step.reason else {}),
        }

    def totals(plan: Plan) -> dict[str, Any]:
        every = sum(step.multiply_accumulates for step in plan.steps)
        if not plan.target.scalar_core:
            return {"multiply_accumulates": every}
        offloaded = sum(step.multiply_accumulates for step in plan.steps if step.unit == plan.target)
        share = {"multiply_accumulates": offloaded, "percent": 100 * offloaded / max(every, 1)}
        return {"multiply_accumulates": every, "offload": {"unit": plan.target.unit, **share}}

    manifest = {
        **MANIFEST_FORMAT,
        "crosskern_version": __version__,
        "name": name,
        "options": asdict(options),
        "inputs": [*map(tensor, graph.inputs)],
        "outputs": [*map(tensor, graph.outputs)],
        "checks": [check.message for check in graph.checks],
        "targets": {
            plan.target.name: {
                "arena_bytes": plan.arena_size,
                "live_bytes": plan.live_size,
                "scratch_bytes": plan.scratch_size,
                "state_bytes": len(plan.initial_state),
                "weight_bytes": len(plan.weights),
                **totals(plan),
                "steps": [*map(step, plan.steps)],
            }
            for plan in plans
        },
        "files": {path: hashlib.sha256(data).hexdigest() for path, data in sorted(content.items())},
    }
    return f"{json.dumps(manifest, indent=1)}\n".encode()
