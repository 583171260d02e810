"""Reports how much of a network runs on a target's vector unit or device."""

from dataclasses import dataclass

from crosskern.lowering.plan import Plan, Step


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


def offload(plan: Plan) -> Offload | None:
    """Returns None for a CPU, which has no unit to offload to."""
    if not plan.target.can_offload:
        return None

    def described(step: Step) -> StepOffload:
        layers = tuple(dict.fromkeys(source.layer for source in step.sources))
        name = layers[0] if layers else step.name
        return StepOffload(name, layers, step.name, step.multiply_accumulates, step.is_offloaded, step.reason)

    steps = tuple(map(described, plan.steps))
    total = sum(step.multiply_accumulates for step in steps)
    offloaded = sum(step.multiply_accumulates for step in steps if step.is_offloaded)
    return Offload(plan.target.unit, total, offloaded, 100 * offloaded / max(total, 1), steps)
