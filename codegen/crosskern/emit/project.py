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

from crosskern.emit import literals
from crosskern.emit.functions import Function, function, pointer_type
from crosskern.emit.names import check_name
from crosskern.ir.dtypes import FLOAT32, describe
from crosskern.ir.graph import Graph, Port
from crosskern.ir.traversal import postorder
from crosskern.lowering import Plan, lower
from crosskern.lowering.arena import ALIGNMENT
from crosskern.lowering.memory import Buffer
from crosskern.lowering.plan import Step
from crosskern.passes import Options, optimise
from crosskern.targets import Target
from crosskern.version import __version__

LOADER = "loader"
MANIFEST = "manifest.json"
MANIFEST_FORMAT = {"generator": "crosskern", "format_version": 1}


@dataclass(frozen=True)
class Project:
    name: str
    files: dict[str, bytes]  # by relative path


def generate(graph: Graph, name: str, targets: Sequence[Target], options: Options) -> Project:
    """The same graph, name, targets and options always give the same bytes."""
    check_name(name)
    graph = optimise(graph, options)
    plans = [lower(graph, target) for target in targets]
    common = {
        "name": name,
        "targets": targets,
        "ports": {"input": graph.inputs, "output": graph.outputs},
        "arena_size": max(plan.arena_size for plan in plans),
        "state_size": len(plans[0].initial_state),
        "alignment": ALIGNMENT,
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
        target, headers = plan.target, _headers(plan)
        content |= {
            f"src/{target.name}/model.cpp": _render(
                "model.cpp", **common, **_code(plan), target=target, headers=headers
            ),
            f"src/{target.name}/weights.S": _render("weights.S", **common),
            f"src/{target.name}/{name}_weights.bin": plan.weights + plan.initial_state,
            f"toolchains/{target.name}.cmake": (files("crosskern.toolchains") / f"{target.name}.cmake").read_bytes(),
        }
        content |= {f"src/{header}": _template(header) for header in postorder(headers, _includes)}
    content[MANIFEST] = _manifest(name, graph, plans, content)
    return Project(name, content)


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


def _headers(plan: Plan) -> list[str]:
    kernels = sorted({nest.kernel.header for step in plan.steps for nest in step.nests if nest.kernel})
    return [f"simd/{plan.target.simd}", *(f"kernels/{header}" for header in ("loops.h", "functions.h", *kernels))]


def _includes(header: str) -> Iterable[str]:
    folder = header.partition("/")[0]
    return (f"{folder}/{name}" for name in re.findall(r'^#include "(.+)"', _template(header).decode(), re.MULTILINE))


def _code(plan: Plan) -> dict[str, Any]:
    """One function per distinct step, and each step's call."""
    names: dict[Function, str] = {}
    calls: list[tuple[Step, str]] = []
    for step in plan.steps:
        name = names.setdefault(function(step), f"{step.name}_{len(calls)}")
        calls.append((step, f"{name}({', '.join(_argument(plan, step, buffer) for buffer in step.buffers)})"))
    return {"state_offset": len(plan.weights), "functions": names, "calls": calls}


def _argument(plan: Plan, step: Step, buffer: Buffer) -> str:
    base = buffer.space if buffer in plan.offsets else f"{buffer.space}[{buffer.port}]"
    return f"at<{pointer_type(step, buffer)}>({base}, {plan.offsets.get(buffer, 0)})"


def _manifest(name: str, graph: Graph, plans: Sequence[Plan], content: dict[str, bytes]) -> bytes:
    def tensor(port: Port) -> dict[str, Any]:
        quantisation = {"scale": port.scale, "zero_point": port.zero_point} if port.scale else {}
        return {"name": port.name, "dtype": port.node.dtype.name, "shape": port.node.shape, **quantisation}

    def step(step: Step) -> dict[str, Any]:
        return {
            "kernel": step.name,
            "dtype": step.dtype.name,
            "shape": step.shape,
            "sources": [*map(asdict, step.sources)],
        }

    manifest = {
        **MANIFEST_FORMAT,
        "crosskern_version": __version__,
        "name": name,
        "inputs": [*map(tensor, graph.inputs)],
        "outputs": [*map(tensor, graph.outputs)],
        "targets": {
            plan.target.name: {
                "arena_bytes": plan.arena_size,
                "state_bytes": len(plan.initial_state),
                "weight_bytes": len(plan.weights),
                "steps": [*map(step, plan.steps)],
            }
            for plan in plans
        },
        "files": {path: hashlib.sha256(data).hexdigest() for path, data in sorted(content.items())},
    }
    return f"{json.dumps(manifest, indent=1)}\n".encode()
