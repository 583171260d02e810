"""Finds the user's own method of comparison in a plug-in."""

from crosskern.compare import Check, Tolerance
from crosskern.errors import InputError
from crosskern.plugins import Plugin, load


def check_for(tolerance: Tolerance, name: str, plugin: Plugin | None) -> Check:
    if not (wanted := tolerance.function):
        return Check(tolerance, name)
    if not plugin:
        raise InputError(f"the method {tolerance.method} is a user's function; name its file with --plugin")
    if not callable(function := getattr(load(plugin), wanted, None)):
        raise InputError(f"the plug-in {plugin.path} has no function {wanted!r}; define {wanted}(actual, expected)")
    return Check(tolerance, name, function)
