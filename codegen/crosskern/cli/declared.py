"""Gives a command the options that `crosskern.options` declares."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter
from typing import Annotated, Any

import typer

from crosskern.options import Option
from crosskern.options.keywords import with_parameters

Command = Callable[..., None]


def takes(*options: Option) -> Callable[[Command], Command]:
    """Decorates a command whose `**values` are these options. One that was left out is None."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def gathering(**values: Any) -> None:
            command(**values | {one.name: one.gather(values[one.name] or []) for one in options if one.gather})

        vars(gathering)["__signature__"] = with_parameters(command, map(_parameter, options))
        return gathering

    return decorate


def _parameter(option: Option) -> Parameter:
    flags = list(option.flags)
    if option.kind is bool and option.overrides_suite:
        flags[-1] += f"/--no-{flags[-1][2:]}"
    details = typer.Option(
        *flags, metavar=option.placeholder or None, help=option.description, rich_help_panel=option.heading
    )
    kind: Any = list[str] if option.gather else option.kind
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, details])
