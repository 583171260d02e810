"""How an option is declared, checked and spelled."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, get_args, get_origin

from crosskern.errors import InputError

T = TypeVar("T")

Given: TypeAlias = Mapping[str, Any]  # the values of the options that the user gave, by name
_ACCEPTED: dict[type, Any] = {int: Integral, float: Real, str: str, Path: str | os.PathLike}  # from Python


@dataclass(frozen=True, kw_only=True)
class Option:
    name: str  # in Python, in suite.toml and in pytest's ini file
    kind: type
    default: Any
    help: str
    heading: str  # that it is listed under in `--help`
    overrides_suite: bool  # suite.toml can set it too, so leaving it out is not the same as giving its default
    flags: tuple[str, ...]  # on the command line, the long one last
    metavar: str = ""
    choices: tuple[str, ...] = ()
    least: float = 0  # of a number
    most: float | None = None  # by default it need only be finite
    is_positive: bool = False
    accepts: Callable[[Any], bool] | None = None  # any other rule, which `advice` explains
    advice: str = ""
    gather: Callable[[list[str]], Any] | None = None  # makes it repeatable, and joins its words into its value

    @property
    def placeholder(self) -> str:
        """What `--help` shows for its value."""
        return self.metavar or "|".join(self.choices) or {int: "N", float: "NUMBER", Path: "FILE"}.get(self.kind, "")

    @property
    def description(self) -> str:
        """Its help, with its default."""
        if self.gather:
            return f"{self.help} Repeatable."
        if self.default is None or (self.default is False and not self.overrides_suite):
            return self.help
        return f"{self.help}  [default: {spelled(self.default)}]"

    def objection(self, value: Any) -> str:
        """Says what to give in place of a bad value. It is empty for a good one."""
        if self.kind is bool:
            return "" if value in (True, False) else "give True or False"
        is_right_type = isinstance(value, _ACCEPTED[self.kind]) and not isinstance(value, bool)
        if self.choices:
            return "" if value in self.choices else f"choose {' or '.join(self.choices)}"
        if self.kind in (int, float):
            return "" if is_right_type and self._is_in_range(value) else f"give {self._range}"
        if self.accepts:
            return "" if is_right_type and self.accepts(value) else self.advice
        return "" if is_right_type else f"give a {'path' if self.kind is Path else 'string'}"

    def checked(self, value: Any) -> Any:
        if self.gather and self.kind is Path:  # Python may give one alone
            several = value if isinstance(value, list | tuple) else [value]
            return tuple(map(replace(self, gather=None).checked, several))
        if self.gather:
            return value
        if getattr(value, "shape", None) == ():  # a scalar of NumPy or PyTorch
            value = value.item()
        if objection := self.objection(value):
            raise InputError(f"{self.name} cannot be {value!r}; {objection}")
        return self.kind(value)

    def _is_in_range(self, value: float) -> bool:
        is_small_enough = value < math.inf if self.most is None else value <= self.most
        return is_small_enough and (value > 0 if self.is_positive else value >= self.least)

    @property
    def _range(self) -> str:
        noun = (
            "a whole number" if self.kind is int else "a number of seconds" if self.metavar == "SECONDS" else "a number"
        )
        if self.is_positive:
            return f"{noun} above 0"
        if self.most in (None, math.inf):
            return f"{noun} from {self.least:g} up"
        return f"{noun} from {self.least:g} to {self.most:g}"


Group: TypeAlias = tuple[Option, ...]


def option(default: T, help: str, **details: Any) -> T:
    """Declares a field of a dataclass as an option. The `details` are further fields of `Option`."""
    return field(default=default, metadata={"help": help, **details})


def declared(options: type, heading: str = "Options", overrides_suite: bool = False) -> Group:
    """Collects the options of a dataclass. Each takes its name, its type and its choices from its field."""
    group = []
    for one in (one for one in fields(options) if one.metadata):
        kind = next(iter(get_args(one.type)), one.type)  # of `float | None`, or the first of a Literal's choices
        typed = {"kind": str, "choices": get_args(one.type)} if get_origin(one.type) is Literal else {"kind": kind}
        usual = {"heading": heading, "flags": (f"--{one.name.replace('_', '-')}",)}
        details: dict[str, Any] = {**usual, **typed, **one.metadata}
        group.append(Option(name=one.name, default=one.default, overrides_suite=overrides_suite, **details))
    return tuple(group)


def only(group: Group, *names: str) -> Group:
    return tuple(one for one in group if one.name in names)


def reworded(group: Group, name: str, help: str, **changes: Any) -> Option:
    """One of a group's options, for a command in which it has another default or a narrower meaning."""
    return replace(*only(group, name), help=help, **changes)


def given(group: Iterable[Option], values: Given) -> dict[str, Any]:
    """Picks a group's options out of the values, and checks them. None stands for an option that was left out."""
    return {one.name: one.checked(values[one.name]) for one in group if values.get(one.name) is not None}


def parsed(group: Iterable[Option], texts: Mapping[str, str]) -> dict[str, Any]:
    """Converts texts, as an ini file has them, to the types of a group's options. It is not for booleans."""
    values: dict[str, Any] = {}
    for one in (one for one in group if one.name in texts):
        values[one.name] = texts[one.name]  # one that cannot be converted stays, for `given` to refuse
        with suppress(ValueError):
            values[one.name] = one.kind(texts[one.name])
    return values


def spelled(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def command_line(group: Iterable[Option], values: Given) -> list[str]:
    """Spells the values of a group's options as arguments, for a command that the user can paste."""
    words = []
    for one in group:
        value, flag = values.get(one.name), one.flags[-1]
        if isinstance(value, bool):
            words.append(flag if value else f"--no-{flag[2:]}")
        elif value is not None:
            words += flag, spelled(value)
    return words
