"""Joins the plans of several levels of a processor into the plan of one library, which picks a level when it runs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from crosskern.emit.functions import function
from crosskern.lowering.arena import pack
from crosskern.lowering.plan import Plan
from crosskern.targets import Target


@dataclass(frozen=True)
class Dispatch(Plan):
    """Its steps are those of its most basic level. Its arena and its weights serve every level."""

    levels: tuple[Plan, ...] = ()  # from least to most preferred


def levels_of(plan: Plan) -> tuple[Plan, ...]:
    return plan.levels if isinstance(plan, Dispatch) else (plan,)


def join_levels(target: Target, plans: Sequence[Plan]) -> Dispatch:
    """Leaves out a level whose code would be that of a more basic one, and stores equal weights once."""
    distinct: dict[Hashable, Plan] = {}
    for plan in plans:
        distinct.setdefault(_code(plan), plan)
    kept = distinct.values()
    offsets, weights = pack([step for plan in kept for step in plan.steps], target.alignment)
    levels = tuple(replace(plan, offsets=plan.offsets | offsets, weights=weights) for plan in kept)
    largest = {size: max(getattr(plan, size) for plan in kept) for size in ("arena_size", "live_size", "scratch_size")}
    return Dispatch(**vars(replace(levels[0], target=target, **largest)), levels=levels)


def _code(plan: Plan) -> Hashable:
    """Is equal for plans that compile to the same instructions, which for integer products depend on the flags."""
    functions = tuple(map(function, plan.steps))
    products = {"WordProducts": plan.target.words, "ByteProducts": plan.target.bytes}
    text = "".join(line for one in functions for line in one.body)
    return (
        plan.target.simd,
        functions,
        tuple((chain.steps, chain.ticks) for chain in plan.chains),
        tuple(multiplier for name, multiplier in products.items() if name in text),
    )
