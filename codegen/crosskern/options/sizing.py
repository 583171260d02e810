"""The options that leave dimensions open, and that keep tensors from one run to the next."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from crosskern.errors import InputError
from crosskern.options.declaration import Given, declared, option

Dims: TypeAlias = Mapping[str, tuple[int, int]]  # the least and the most, by name
Shapes: TypeAlias = Mapping[str, Sequence[int | str]]  # by input. An extent that is text names a dimension.
MAX_DIM = 2**31 - 1


def parse_shape(text: str) -> tuple[int | str, ...] | None:
    """Reads `1x3xHxW`. A name that holds an x needs commas, as in `1,max_length`. Returns None if it is no shape."""
    if re.fullmatch(r"([0-9]{1,18}([xX,][0-9]{1,18})*)?", text):
        return tuple(map(int, re.findall("[0-9]+", text)))
    parts = [part.strip() for part in text.removesuffix(",").split("," if "," in text else "x")]
    if not all(re.fullmatch(r"[0-9]{1,18}|(?=.*[^\W\d])[\w*+ ]+", part) for part in parts):
        return None
    return tuple(int(part) if part.isdecimal() else part for part in parts)


def parse_dims(arguments: Iterable[str]) -> Dims:
    dims: dict[str, tuple[int, int]] = {}
    for argument in arguments:
        if not (match := re.fullmatch(r"(.+)=\s*(?:([0-9]{1,18})\s*\.\.\s*)?([0-9]{1,18})\s*", argument, re.DOTALL)):
            raise InputError(f"the dimension {argument!r} is not NAME=MIN..MAX; write it like sequence_length=1..256")
        bounds = int(match[2] or match[3]), int(match[3])
        if dims.setdefault(match[1], bounds) != bounds:
            raise InputError(f"the dimension {match[1]!r} is given twice; keep one")
    return checked_dims(dims)


def checked_dims(dims: Any) -> Dims:
    if not isinstance(dims, Mapping):
        raise InputError(f"dims cannot be {dims!r}; write it like {{'sequence_length': (1, 256)}}")
    for name, bounds in dims.items():
        is_pair = isinstance(bounds, list | tuple) and len(bounds) == 2
        if not (is_pair and all(isinstance(n, Integral) and not isinstance(n, bool) for n in bounds)):
            raise InputError(
                f"the dimension {name!r} cannot be {bounds!r}; give its least and its most, such as 1 and 256"
            )
        if not 0 <= bounds[0] <= bounds[1] <= MAX_DIM:
            raise InputError(
                f"the dimension {name!r} cannot be {bounds[0]} to {bounds[1]}; give the least first, and under 2^31"
            )
    return {str(name): (int(low), int(high)) for name, (low, high) in dims.items()}


def parse_state(arguments: Iterable[str]) -> Mapping[str, str]:
    state: dict[str, str] = {}
    for argument in arguments:
        source, _, result = argument.partition("=")
        if not (source and result):
            raise InputError(f"the state {argument!r} is not INPUT=OUTPUT; write it like 'past.*=present.*'")
        if state.setdefault(source, result) != result:
            raise InputError(f"the state {source!r} is given twice; keep one")
    return state


def checked_state(state: Any) -> Mapping[str, str]:
    if not (isinstance(state, Mapping) and all(isinstance(name, str) for pair in state.items() for name in pair)):
        raise InputError(f"state cannot be {state!r}; write it like {{'past.*': 'present.*'}}")
    return dict(state)


@dataclass(frozen=True)
class Sizing:
    dims: Dims | None = option(
        None,
        "Leave this dimension open, so that one build serves each of its sizes.",
        flags=("--dim",),
        metavar="NAME=MIN..MAX",
        gather=parse_dims,
    )
    state: Mapping[str, str] | None = option(
        None,
        "Keep this output as that input of the next run. A * matches the same text in both.",
        flags=("--state",),
        metavar="INPUT=OUTPUT",
        gather=parse_state,
    )
    shapes: Shapes | None = None  # only a suite has them

    def overridden(self, values: Given) -> "Sizing":
        """With the dimensions and states that an interface was given."""
        dims, state = checked_dims(values.get("dims") or {}), checked_state(values.get("state") or {})
        return Sizing({**(self.dims or {}), **dims}, {**(self.state or {}), **state}, self.shapes)

    @property
    def arguments(self) -> list[str]:
        """As a command takes them."""
        dims = (("--dim", f"{name}={low}..{high}") for name, (low, high) in (self.dims or {}).items())
        state = (("--state", f"{source}={result}") for source, result in (self.state or {}).items())
        return [word for pair in (*dims, *state) for word in pair]


FIXED = Sizing()
SIZING = declared(Sizing, "Open dimensions and state")
