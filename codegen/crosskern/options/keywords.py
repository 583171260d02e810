"""Options as the keyword arguments of a function."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from inspect import Parameter
from typing import Any, TypeVar, cast

from crosskern.options.declaration import Option

Function = TypeVar("Function", bound=Callable[..., Any])


def keywords(*options: Option, overrides: bool = False) -> Callable[[Function], Function]:
    """Decorates a function whose `**values` are these options, so that `help` lists them and any other is refused.

    With `overrides`, a tolerance or a switch defaults to None, since one that is left out is decided elsewhere.
    """

    def decorate(function: Function) -> Function:
        defaults = {one.name: None if overrides and one.overrides_suite else one.default for one in options}
        added = (Parameter(name, Parameter.KEYWORD_ONLY, default=default) for name, default in defaults.items())
        signature = with_parameters(function, added)

        @wraps(function)
        def checked(*arguments: Any, **values: Any) -> Any:
            __tracebackhide__ = True
            if unknown := [name for name in values if name not in signature.parameters]:
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument {unknown[0]!r}")
            return function(*arguments, **values)

        vars(checked)["__signature__"] = signature
        return cast(Function, checked)

    return decorate


def with_parameters(function: Callable[..., Any], added: Iterable[Parameter]) -> inspect.Signature:
    """The function's signature with these in place of its `**values`. One that it names itself stays as it is."""
    signature = inspect.signature(function)
    own = [one for one in signature.parameters.values() if one.kind != Parameter.VAR_KEYWORD]
    return signature.replace(parameters=[*own, *(one for one in added if one.name not in signature.parameters)])
