"""The plugin's options. Each is a flag, --crosskern-NAME, and an ini setting, crosskern_NAME, which it overrides."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from crosskern.errors import CrosskernError, InputError
from crosskern.options import (
    BUDGET,
    JUDGING,
    LIBRARY,
    RUNNING,
    SIZING,
    SWITCHES,
    TOLERANCE,
    Group,
    Option,
    given,
    only,
    parsed,
)
from crosskern.options.declaration import declared, option


@dataclass(frozen=True)
class PluginOptions:
    html: Path | None = option(None, "Write the results of suites and tables as one self-contained page.")
    seed: int = option(0, "For the inputs of tables.")


PLUGIN = declared(PluginOptions)
FOR_SUITES = (
    *TOLERANCE,
    *BUDGET,
    *SIZING,
    *LIBRARY,
    *only(JUDGING, "require_offload"),
)  # a hand-written test states its own checks
_OPTIONS = (*PLUGIN, *RUNNING, *JUDGING, *TOLERANCE, *BUDGET, *SIZING, *SWITCHES, *LIBRARY)
_LISTS: tuple[tuple[str, Any, str, str, str], ...] = (
    # The ini setting, its type, the flag, the flag's value and the help.
    ("paths", "paths", "--crosskern", "PATH", "A suite, a table of operators, or a folder of them."),
    ("targets", "args", "--crosskern-target", "TARGET", "A target; by default native."),
    ("replay", "paths", "--crosskern-replay", "DIR", "A folder of prepared data for tables."),
)


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("crosskern")
    for name, kind, flag, metavar, text in _LISTS:
        group.addoption(flag, dest=f"crosskern_{name}", action="append", metavar=metavar, help=f"{text} Repeatable.")
        parser.addini(f"crosskern_{name}", text, kind)
    for one in _OPTIONS:
        name, flag = f"crosskern_{one.name}", one.flags[-1].removeprefix("--")
        text = f"For suites. {one.description}" if one in FOR_SUITES else one.description
        if one.kind is bool:
            parser.addini(name, one.help, "bool", default=None)
            group.addoption(f"--crosskern-{flag}", dest=name, action="store_const", const=True, help=text)
        else:
            kind = "linelist" if one.gather else "string"
            parser.addini(name, one.help, kind)
            action = "append" if one.gather else "store"
            group.addoption(f"--crosskern-{flag}", dest=name, action=action, metavar=one.placeholder, help=text)
        if one.kind is bool and one.overrides_suite:
            group.addoption(
                f"--crosskern-no-{flag}", dest=name, action="store_const", const=False, help="The opposite."
            )


def values_of(config: pytest.Config, options: Group = _OPTIONS) -> dict[str, Any]:
    """Reads and checks the options that were given. A path in the ini file is relative to that file."""
    values: dict[str, Any] = {}
    for one in options:
        typed, stored = config.getoption(f"crosskern_{one.name}"), config.getini(f"crosskern_{one.name}")
        value = stored if typed is None else typed
        folder = config.inipath.parent if config.inipath and typed is None else config.invocation_params.dir
        if one.gather and one.kind is Path:
            values[one.name] = [folder / path for path in value]
        elif one.gather:
            values[one.name] = one.gather([*stored, *(typed or ())])
        elif one.kind is bool:
            values[one.name] = value
        elif value:
            values |= parsed([one], {one.name: str(folder / value if one.kind is Path else value)})
    return given(options, values)


def check_all_apply(config: pytest.Config, options: Iterable[Option]) -> None:
    """Refuses a flag for a check that nothing in this run would make, which would look like a pass of that check."""
    if ignored := [one for one in options if config.getoption(f"crosskern_{one.name}") is not None]:
        flag = ignored[0].flags[-1].replace("--", "--crosskern-")
        raise InputError(f"{flag} is for suites, and this run has none; leave it out, or add --crosskern SUITE")


@contextmanager
def usage() -> Iterator[None]:
    try:
        yield
    except CrosskernError as error:
        raise pytest.UsageError(f"crosskern: {error}") from None
