"""Counts the steps of ONNX's loops and recurrent layers, which are unrolled."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count

from crosskern.errors import InputError

MAX_STEPS = 1024  # of one loop, with those inside it: the time to compile grows with the square

_taken: ContextVar[Iterator[int] | None] = ContextVar("taken", default=None)


@contextmanager
def unrolling() -> Iterator[Iterator[int]]:
    """Gives 0, 1, 2 and so on, until this loop and those around it have taken too many steps."""
    taken = _taken.get() or count(1)

    def steps() -> Iterator[int]:
        for step in count():
            yield step
            if next(taken) > MAX_STEPS:
                raise InputError(
                    f"loops are unrolled, and it takes more than {MAX_STEPS} steps; "
                    "run a shorter sequence at a time, and pass the state on"
                )

    token = _taken.set(taken)
    try:
        yield steps()
    finally:
        _taken.reset(token)
