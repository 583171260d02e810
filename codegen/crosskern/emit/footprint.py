"""The flash and the RAM that a plan takes on a microcontroller, before its code is known."""

from crosskern.ir.graph import Graph
from crosskern.lowering.arena import aligned
from crosskern.lowering.plan import Plan

RUNNER_STACK = 32 * 1024  # bytes, on an emulated board
_SLOT = 64  # as in templates/runner/fences.h


def tensor_bytes(graph: Graph) -> list[int]:
    return [port.node.capacity * port.node.dtype.itemsize for port in (*graph.inputs, *graph.outputs)]


def runner_memory(graph: Graph, arena_size: int, state_size: int) -> int:
    dims = [8 * count] if (count := len(graph.given) + len(graph.told)) else []
    return fenced_bytes([*tensor_bytes(graph), max(arena_size, 2 * _SLOT), state_size, *dims])


def fenced_bytes(buffers: list[int]) -> int:
    """The bytes in which a runner without pages keeps buffers of these sizes, their table and their fences."""
    return sum(_SLOT + aligned(size, _SLOT) for size in (*buffers, 8 * len(buffers))) + _SLOT


def stored_bytes(plan: Plan) -> int:
    return len(plan.weights) + len(plan.initial_state)


def ram_bytes(graph: Graph, plan: Plan) -> int:
    return plan.arena_size + plan.state_size + sum(tensor_bytes(graph))


def shortage(graph: Graph, plan: Plan, code: int = 0, stack: int = 0) -> str:
    """Says which memory of the target's board is too small, or returns "" if the model fits."""
    memory, flash, ram = plan.target.memory, code + stored_bytes(plan), ram_bytes(graph, plan) + stack
    for kind, needed, size in (("flash", flash, memory.flash), ("RAM", ram, memory.ram)):
        if size is not None and needed > size:
            amount = f"{needed:,}" if code else f"at least {needed:,}"
            return f"the model needs {amount} bytes of {kind}, but {plan.target.name} has {size:,}"
    return ""
