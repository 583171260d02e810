"""Divides a step into parts for threads. Only loops over results are divided, never a sum, so no bit changes."""

import math
from dataclasses import replace

from crosskern.ir.index import Index, axis
from crosskern.ir.sizes import highest
from crosskern.lowering.loops import instructions
from crosskern.lowering.plan import Loop, Share, Step

MIN_CYCLES = 6000  # less is not worth waking another thread for
_MAX_PARTS = 16  # for each thread: one that is ahead takes parts of the others
_OPEN = 0.6  # what the evenness of an open loop is worth: a short run leaves some of its parts empty
_EVEN = 0.9  # the evenness of the threads' work at which an outer loop is better than any inner one


def cycles(step: Step) -> float:
    """Estimates roughly how many cycles a step takes."""
    lanes = step.unit.lanes
    return highest(step.products) / (2 * lanes) + sum(instructions(nest, lanes) for nest in step.usual_nests) / 2


def divided(step: Step, threads: int) -> Step:
    """Divides a step among threads. One with scratch buffers has been divided by whatever made it, or cannot be."""
    if (
        threads == 1
        or step.goes_on
        or any(nest.routine for nest in step.nests)
        or any(buffer.is_scratch for buffer in step.buffers)
        or (work := cycles(step)) < MIN_CYCLES
    ):
        return step
    each = max(min(int(work / (threads * 2 * MIN_CYCLES)), _MAX_PARTS), 1)
    part = axis(min(threads * each, max(_trips(_most_even_loop(nest.loops, threads)) for nest in step.nests)))
    nests = tuple(replace(nest, loops=divide_loops(nest.loops, part, threads)) for nest in step.nests)
    return replace(step, nests=nests, part=part) if part.extent > 1 else step


def divide_loops(loops: tuple[Loop, ...], part: Index, threads: int) -> tuple[Loop, ...]:
    """Divides the loop that splits most evenly, so that each part has a share of it."""
    chosen = _most_even_loop(loops, threads)
    share = Share(part, math.ceil(_trips(chosen) / part.extent) * (chosen.tile or 1))
    return tuple(replace(loop, share=share) if loop is chosen else loop for loop in loops or (chosen,))


def whole_parts(loops: tuple[Loop, ...], threads: int) -> Index:
    """Returns an index with one part for each iteration of the loop that would be divided."""
    return axis(_trips(_most_even_loop(loops, threads)))


def _trips(loop: Loop) -> int:
    return math.ceil(loop.axis.extent / (loop.tile or 1))


def _most_even_loop(loops: tuple[Loop, ...], threads: int) -> Loop:
    def evenness(loop: Loop) -> float:
        even = min(loop.axis.extent / (threads * math.ceil(_trips(loop) / threads) * (loop.tile or 1)), _EVEN)
        return even * _OPEN if loop.axis.symbols else even

    return max(loops, key=evenness, default=Loop(axis(1)))
