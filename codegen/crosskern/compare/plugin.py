"""Loads a user's plug-in file. Only an argument can name one; a suite.toml or a table cannot."""

import hashlib
import os
import sys
import traceback
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType

from crosskern.compare import Check, Tolerance
from crosskern.errors import InputError


@dataclass(frozen=True)
class Plugin:
    """A plug-in's path and source code. Holding the source lets it load in other processes and on other machines."""

    path: str
    source: bytes = field(repr=False)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source).hexdigest()


def read_plugin(path: str | os.PathLike[str] | None) -> Plugin | None:
    if path is None:
        return None
    try:
        plugin = Plugin(os.fspath(path), Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the plug-in {path}: {error.strerror}") from None
    load(plugin)  # a fault in it is told once, before anything is built
    return plugin


def check_for(tolerance: Tolerance, name: str, plugin: Plugin | None) -> Check:
    if not (wanted := tolerance.function):
        return Check(tolerance, name)
    if not plugin:
        raise InputError(f"the method {tolerance.method} is a user's function; name its file with --plugin")
    if not callable(function := getattr(load(plugin), wanted, None)):
        raise InputError(f"the plug-in {plugin.path} has no function {wanted!r}; define {wanted}(actual, expected)")
    return Check(tolerance, name, function)


@cache
def load(plugin: Plugin) -> ModuleType:
    module = ModuleType(f"crosskern_plugin_{plugin.digest[:16]}")
    module.__file__ = plugin.path
    sys.modules[module.__name__] = module  # dataclasses look their module up
    try:
        exec(compile(plugin.source, plugin.path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"the plug-in {plugin.path} fails to load: {error!r}", traceback.format_exc()) from None
    return module
