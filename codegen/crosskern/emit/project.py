"""Renders plans as the files of a generated project."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

from crosskern.emit import c_calls
from crosskern.emit.ascend import ascend_files
from crosskern.emit.footprint import RUNNER_STACK, runner_memory, shortage
from crosskern.emit.functions import Function, function, indices, origins, pointer_type
from crosskern.emit.levels import levels_of
from crosskern.emit.manifest import MANIFEST, dims_of, encode_manifest
from crosskern.emit.recipe import ARITHMETIC_FLAGS, C_FLAGS, COMMON_FLAGS, HEXAGON_FLAGS, MACHINE_FLAG, source_files
from crosskern.emit.templates import read_template, render
from crosskern.ir.graph import Graph, Node
from crosskern.ir.seeds import seed_of
from crosskern.ir.traversal import postorder
from crosskern.lowering import Plan
from crosskern.lowering.arena import ALIGNMENT, aligned
from crosskern.lowering.memory import Buffer
from crosskern.lowering.plan import Step
from crosskern.lowering.threads import cycles
from crosskern.options.switches import Options
from crosskern.targets import CORTEX_M, NAMED, Platform, Target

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
    state_size = aligned(plans[0].state_size, alignment)
    arena_size = aligned(max(plan.arena_size for plan in plans), alignment)
    platforms = list({target.platform.name: target.platform for target in targets}.values())
    seed = seed_of(graph)
    common: dict[str, Any] = {
        "name": name,
        "targets": targets,
        "by_demands": sorted(targets, key=_modesty),
        "ports": {"input": graph.inputs, "output": graph.outputs},
        "dims": dims_of(graph),
        "given_count": len(graph.given),
        "bound": graph.bound,
        "checks": graph.checks,
        "arena_size": arena_size,
        "state_size": state_size,
        "has_seed": bool(seed),
        "alignment": alignment,
        "pooled": [plan.target for plan in plans if any(map(_has_pool, levels_of(plan)))],
        "threads": options.threads,
    }
    skeleton = {
        "CMakeLists.txt": "CMakeLists.txt",
        "CMakePresets.json": "CMakePresets.json",
        "README.md": "README.md",
        "cmake/install.cmake": "install.cmake",
        f"include/{name}.h": "model.h",
        "runner/main.cpp": "main.cpp",
    }
    levels = {plan.target: [level.target for level in levels_of(plan) if level is not plan] for plan in plans}
    building = {
        "levels": levels,
        "c_units": c_calls.units(plans[0]),
        "c_flags": C_FLAGS,
        "platforms": platforms,
        "is_foreign": False,
        "runner_memory": runner_memory(graph, arena_size, state_size),
        "too_large": [plan.target for plan in plans if shortage(graph, replace(plan, arena_size=arena_size))],
        "common_flags": COMMON_FLAGS,
        "arithmetic_flags": ARITHMETIC_FLAGS,
        "hexagon_flags": HEXAGON_FLAGS,
        "machine_flag": MACHINE_FLAG,
    }
    content = {path: render(template, **common, **building) for path, template in skeleton.items()}
    content |= _runner_files(platforms) | _custom_files(name, plans[0])
    for plan in plans:
        target, weights = plan.target, plan.weights + plan.initial_state
        content |= _sources(name, plan, common | {"plan": plan, "seed_offset": seed and _offset(plan, seed)})
        digest = hashlib.sha256(weights).hexdigest()
        content |= {
            f"src/{target.name}/weights.S": render("weights.S", **common, digest=digest, size=len(weights)),
            f"src/{target.name}/{name}_weights.bin": weights,
            **_toolchain_files(target),
            **_emulator_files(target),
        }
        if target.has_device:  # only CMake builds its kernels
            content |= ascend_files(name, plan)
        else:
            content[f"src/{target.name}/sources.mk"] = render(
                "sources.mk", name=name, target=target, sources=source_files(plan), is_pooled=target in common["pooled"]
            )
    content[MANIFEST] = encode_manifest(name, graph, options, plans, content)
    return Project(name, content, plans)


def _offset(plan: Plan, state: Node) -> int:
    return next(plan.offsets[store.view.buffer] for store in plan.stores if store.node is state)


def _custom_files(name: str, plan: Plan) -> dict[str, bytes]:
    """The C files of custom operators, and the functions through which the steps call them."""
    units, content = c_calls.units(plan), dict[str, bytes]()
    for unit in units:
        content |= {unit.path: render("calls.c", name=name, unit=unit), **unit.files}
    return content | {f"src/{c_calls.HEADER}": render("calls.h", name=name, units=units)} if units else {}


def _modesty(target: Target) -> tuple[object, ...]:
    """Orders targets so that, of those which suit a processor, the last asks least of it."""
    order = list(NAMED).index(target.base_name) if target.is_microcontroller else 0
    kind = not target.has_device, not target.is_portable, target.is_microcontroller
    return *kind, -len(target.features), len(target.levels), -order


def _sources(name: str, plan: Plan, common: dict[str, Any]) -> dict[str, bytes]:
    """Renders a target's C++, with the headers that it uses. A single level shares model.cpp with the C interface."""
    target, content = plan.target, {}
    levels = [
        {
            "target": level.target,
            "symbol": f"{name}_run_{level.target.name.replace('-', '_')}",
            "step_count": len(level.steps),
            "call_count": level.call(len(level.steps)),
            "stretches": _stretches(level),
            "jumps": _jumps(level),
        }
        for level in levels_of(plan)
    ]
    if target.levels:
        content[f"src/{target.name}/model.cpp"] = render("model.cpp", **common, target=target, levels=levels)
    for level, values in zip(levels_of(plan), levels, strict=True):
        if target.levels:
            units = [(f"{level.target.name}.cpp", "level.cpp", level.target)]
        elif target.scalar_core:
            units = [("model.cpp", "model.cpp", target.scalar_core), ("vector.cpp", "vector.cpp", target)]
        else:
            units = [("model.cpp", "model.cpp", replace(target, unit="host") if target.has_device else target)]
        for source, template, unit in units:
            headers = _headers(level, unit)
            own = [c_calls.HEADER] if c_calls.units(level) and not unit.scalar_core else []
            code = _code(level, unit) | {"headers": headers + own, "levels": levels, "is_alone": bool(target.levels)}
            content[f"src/{target.name}/{source}"] = render(template, **common, **values, **code)
            content |= {f"src/{header}": text for header, text in _with_includes(headers).items()}
        if _has_pool(level):
            content["src/kernels/pool.h"] = read_template("kernels/pool.h")
    return content


def loader_files(target: Target) -> dict[str, bytes]:
    """Returns the project files of the program that serves a prebuilt shared library."""
    sources = "loader.cpp", "serve.h", "posix.h", "streams.h", "own_streams.h"
    return {
        "CMakeLists.txt": read_template("runner/loader.cmake"),
        "interface.h": _interface(LOADER),
        "processor.h": read_template("kernels/processor.h"),
        **_toolchain_files(target),
        **{name: read_template(f"runner/{name}") for name in sources},
    }


def foreign_runner_files(name: str, target: Target, memory: int, stack_size: int) -> dict[str, bytes]:
    """Returns a runner for other people's code that has our C interface, with this name. Its buffers take `memory`."""
    values = {"name": name, "targets": [target], "platforms": [target.platform], "runner_memory": memory}
    return {
        f"include/{name}.h": _interface(name),
        "runner/main.cpp": render("main.cpp", **values, dims=[], is_foreign=True),
        **_runner_files([target.platform]),
        **_with_includes(["runner/own_streams.h"]),
        **_toolchain_files(target),
        **_emulator_files(target, stack_size),
    }


def _interface(name: str) -> bytes:
    return render(
        "model.h", name=name, ports={}, dims=[], arena_size=0, state_size=0, alignment=ALIGNMENT, has_seed=False
    )


def _runner_files(platforms: Iterable[Platform]) -> dict[str, bytes]:
    headers = _with_includes(["runner/serve.h", *(f"runner/{platform.port}" for platform in platforms)])
    return headers | {"src/kernels/processor.h": read_template("kernels/processor.h")}


def _toolchain_files(target: Target) -> dict[str, bytes]:
    def read(name: str) -> bytes:
        return (files("crosskern.toolchains") / name).read_bytes()

    def included(name: str) -> list[str]:
        return re.findall(r'^include\("\$\{CMAKE_CURRENT_LIST_DIR}/(.+)"\)', read(name).decode(), re.MULTILINE)

    content = {f"toolchains/{name}": read(name) for name in postorder([f"{target.base_name}.cmake"], included)}
    if custom := target.custom:
        content[f"toolchains/{target.name}.cmake"] = render("custom.cmake", target=target, custom=custom)
    return content


def _emulator_files(target: Target, stack_size: int = RUNNER_STACK) -> dict[str, bytes]:
    """The port to the board that qemu emulates, for a microcontroller that has no port of its own."""
    if target.architecture != CORTEX_M or (target.custom and target.custom.port):
        return {}
    script = render("qemu.ld", target=target, memory=NAMED[target.base_name].memory, stack_size=stack_size)
    return {f"src/{target.name}/qemu.ld": script} | _with_includes(["runner/qemu_cortex_m.cpp"])


def _with_includes(paths: Iterable[str]) -> dict[str, bytes]:
    return {path: read_template(path) for path in postorder(paths, _includes)}


def _headers(plan: Plan, unit: Target) -> list[str]:
    nests = (nest for step in plan.steps if step.unit == unit for nest in step.nests)
    kernels = sorted({header for nest in nests for header in nest.headers})
    shared = ["loops.h"] if unit.scalar_core else ["loops.h", "functions.h"]  # a vector unit has no float functions
    if _threaded_steps(plan):
        shared.append("parts.h")
    if any(step.sizes for step in plan.steps):
        shared.append("open.h")
    if plan.chains:
        shared.append("chains.h")
    return [f"simd/{unit.simd}", *(f"kernels/{header}" for header in (*shared, *kernels))]


def _stretches(plan: Plan) -> list[tuple[int, int]]:
    """The steps and the ticks of each chain, and of the plain steps between them. It is empty without chains."""
    stretches, done = [], 0
    for chain in plan.chains:
        stretches += [(chain.steps.start - done, 1), (len(chain.steps), chain.ticks)]
        done = chain.steps.stop
    return [stretch for stretch in (*stretches, (len(plan.steps) - done, 1)) if stretch[0] and plan.chains]


def _jumps(plan: Plan) -> list[tuple[int, int, int, int]]:
    """For each call that decides on a trip: its number, its verdict's offset, and the next call if yes and if no."""
    return [
        (plan.call(step), plan.offsets[verdict], plan.call(loop.start), plan.call(loop.stop))
        for loop in plan.loops
        for step in (loop.start - 1, loop.stop - 1)
        if (verdict := plan.steps[step].goes_on)
    ]


def _threaded_steps(plan: Plan) -> dict[int, int]:
    """Maps each step that threads divide to its number of parts."""
    return {n: step.part.extent for n, step in enumerate(plan.steps) if step.part is not None}


def _has_pool(plan: Plan) -> bool:
    """Whether threads gain more than it costs to start them for one run."""
    return sum(cycles(plan.steps[n]) for n in _threaded_steps(plan)) > _POOL_CYCLES


def _includes(header: str) -> Iterable[str]:
    folder = header.partition("/")[0]
    return (
        f"{folder}/{name}" for name in re.findall(r'^#include "(.+)"', read_template(header).decode(), re.MULTILINE)
    )


def _code(plan: Plan, unit: Target) -> dict[str, Any]:
    """Returns a unit's template variables: a function for each distinct step, and the call of each step."""
    names: dict[Function, str] = {}
    calls: list[tuple[int, Step, str]] = []
    for n, step in enumerate(plan.steps):
        if step.unit == unit:
            name = names.setdefault(function(step), f"{step.name}_{n}")
            starts = origins(step)
            arguments = [_argument(plan, step, buffer, starts[buffer]) for buffer in step.buffers]
            arguments += (
                [f"row_at<{band.period}, {band.phase}>(tick)"] if (band := step.band) else indices(step).values()
            )
            calls.append((n, step, f"{name}({', '.join(arguments)})"))
    checking = ((n, step) for n, step in enumerate(plan.steps) if step.check is not None)
    verdicts = [(n, plan.offsets[step.nests[0].destination.value], step.check) for n, step in checking]
    threads = {"divided": _threaded_steps(plan), "has_pool": _has_pool(plan)}
    return {"functions": names, "calls": calls, "verdicts": verdicts, **threads}


def _argument(plan: Plan, step: Step, buffer: Buffer, origin: int) -> str:
    base = buffer.space if buffer in plan.offsets else f"{buffer.space}[{buffer.port}]"
    return f"at<{pointer_type(step, buffer)}>({base}, {plan.offsets.get(buffer, 0) + origin * buffer.dtype.itemsize})"
