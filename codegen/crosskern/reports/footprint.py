"""Says how much flash, RAM and stack a project takes on a microcontroller."""

from dataclasses import replace

from crosskern.build.cache import cached_build
from crosskern.emit import Project
from crosskern.emit.footprint import ram_bytes, shortage, stored_bytes, tensor_bytes
from crosskern.errors import CrosskernError
from crosskern.ir.graph import Graph
from crosskern.lowering.plan import Plan


def footprint(graph: Graph, project: Project, plan: Plan) -> str:
    """The code and its stack are measured on a build. Generating needs no compiler, so it may say why there is none."""
    own, plan = plan.arena_size, replace(plan, arena_size=max(one.arena_size for one in project.plans))
    state, tensors = plan.state_size, sum(tensor_bytes(graph))
    weights, ram = stored_bytes(plan), ram_bytes(graph, plan)
    code, stack, problem = 0, None, shortage(graph, plan)
    if not problem:
        try:
            code, stack = cached_build(project.name, project.files, plan.target).measured
            problem = shortage(graph, plan, code, stack or 0)
        except CrosskernError as error:
            problem = str(error)
    flash = f"{code + weights:,} bytes (weights {weights:,}, code {code:,})"
    parts = f"arena {plan.arena_size:,}, inputs and outputs {tensors:,}" + (f", state {state:,}" if state else "")
    lines = [
        f"On {plan.target.name}:",
        f"flash: {flash if code else f'{weights:,} bytes of weights, and the code'}",
        f"RAM:   {ram:,} bytes ({parts})",
        f"stack: {'not known' if stack is None else f'at most {stack:,} bytes'}",
    ]
    if own < plan.arena_size:
        lines.append(f"In a project of its own, this target's arena would have {own:,} bytes.")
    return "\n  ".join([*lines, f"Note: {problem}"] if problem else lines)
