"""Loops, which become one copy of their body for each step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count

from crosskern.errors import InputError
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Node
from crosskern.ops.basic import constant, known

MAX_STEPS = 1000

_steps_taken: ContextVar[Iterator[int] | None] = ContextVar("steps_taken", default=None)


@contextmanager
def counted_steps(limit: float) -> Iterator[Iterator[int]]:
    """Yields 0, 1, 2 and so on, and refuses the model once this loop and those around it pass `limit` steps in all."""
    taken = _steps_taken.get() or count(1)

    def steps() -> Iterator[int]:
        for step in count():
            yield step
            if next(taken) > limit:
                raise InputError(
                    f"loops are unrolled, and it takes more than {limit} steps; "
                    "run a shorter sequence at a time, and pass the state on"
                )

    token = _steps_taken.set(taken)
    try:
        yield steps()
    finally:
        _steps_taken.reset(token)


def unroll(
    goes_on: Callable[[Sequence[Node]], Node], step: Callable[[Sequence[Node]], Sequence[Node]], state: Sequence[Node]
) -> Sequence[Node]:
    """Unrolls a while loop whose condition follows from constants and shapes, and returns its last state."""
    for _ in range(MAX_STEPS + 1):
        if not known(goes_on(state), "loop's condition").item():
            return state
        state = [_folded(x) for x in step(state)]
    raise InputError(f"its loop has more than {MAX_STEPS} steps, which is the most that are unrolled")


def _folded(x: Node) -> Node:
    """Folds a constant state, such as a counter, which each step would otherwise compute again from the first."""
    return constant(static_value(x)) if x.is_static and x.operands else x
