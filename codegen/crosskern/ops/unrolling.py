"""Loops, which become one copy of their body for each step."""

from collections.abc import Callable, Sequence

from crosskern.errors import InputError
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Node
from crosskern.ops.basic import constant, known

MAX_STEPS = 1000


def unroll(
    goes_on: Callable[[Sequence[Node]], Node], step: Callable[[Sequence[Node]], Sequence[Node]], state: Sequence[Node]
) -> Sequence[Node]:
    """The last state of a loop whose condition follows from constants and shapes."""
    for _ in range(MAX_STEPS + 1):
        if not known(goes_on(state), "loop's condition").item():
            return state
        state = [_folded(x) for x in step(state)]
    raise InputError(f"its loop has more than {MAX_STEPS} steps, which is the most that are unrolled")


def _folded(x: Node) -> Node:
    """Or each step would count again from the first."""
    return constant(static_value(x)) if x.is_static and x.operands else x
