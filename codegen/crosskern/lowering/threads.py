"""Divides a step among threads. Only loops over results are divided, never a sum, so the count changes no bit."""

import math
from dataclasses import replace

from crosskern.ir.index import Index, axis
from crosskern.lowering.loops import instructions
from crosskern.lowering.plan import Loop, Share, Step

MIN_CYCLES = 6000  # less is not worth waking another thread for
_EVEN = 0.93  # the evenness of parts at which an outer loop is better than any inner one


def cycles(step: Step) -> float:
    """A rough estimate."""
    lanes = step.unit.lanes
    return step.multiply_accumulates / (2 * lanes) + sum(instructions(nest, lanes) for nest in step.nests) / 2


def divided(step: Step, part: Index) -> Step:
    """`part` runs over the threads. A step with scratch has been divided by whatever made it, or cannot be."""
    if any(buffer.is_scratch for buffer in step.buffers):
        loops = (loop for nest in step.nests for loop in (*nest.shared, *nest.loops))
        return replace(step, part=part) if any(loop.share and loop.share.index is part for loop in loops) else step
    if part.extent == 1 or cycles(step) < MIN_CYCLES:
        return step
    return replace(
        step, nests=tuple(replace(nest, loops=shared_out(nest.loops, part)) for nest in step.nests), part=part
    )


def shared_out(loops: tuple[Loop, ...], part: Index) -> tuple[Loop, ...]:
    """With a share for each part in one of the loops."""

    def span(loop: Loop) -> int:
        tile = loop.tile or 1
        return math.ceil(loop.axis.extent / tile / part.extent) * tile

    loops = loops or (Loop(axis(1)),)
    chosen = max(loops, key=lambda loop: min(loop.axis.extent / (part.extent * span(loop)), _EVEN))
    return tuple(replace(loop, share=Share(part, span(loop))) if loop is chosen else loop for loop in loops)
