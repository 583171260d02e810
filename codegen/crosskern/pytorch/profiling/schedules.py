"""Defines the schedule that says which steps are recorded."""

import operator
from dataclasses import dataclass

from crosskern.errors import InputError


@dataclass(frozen=True)
class Schedule:
    """Its fields are keyword arguments of both profilers' `schedule`."""

    wait: int
    active: int
    warmup: int
    repeat: int
    skip_first: int


def schedule(wait: int, active: int, warmup: int = 0, repeat: int = 0, skip_first: int = 0) -> Schedule:
    """After `skip_first` steps, cycles of `wait` idle steps, `warmup` dropped ones and `active` recorded ones.

    Each cycle is a trace. There are `repeat` of them, where 0 is no limit. The order of the arguments is torch_npu's.
    """
    given = {"wait": wait, "active": active, "warmup": warmup, "repeat": repeat, "skip_first": skip_first}
    for name, value in given.items():
        least = 1 if name == "active" else 0
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
            raise InputError(f"a schedule's {name} cannot be {value!r}; give a whole number of at least {least}")
    return Schedule(**{name: operator.index(value) for name, value in given.items()})
