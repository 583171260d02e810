"""Loads a user's plug-in file. Only an argument can name one; a model, a suite.toml or a table cannot."""

import hashlib
import os
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from types import ModuleType

from crosskern.errors import InputError
from crosskern.plugins.operators import OWN, Format, Operator, by_name, imported_operators
from crosskern.plugins.sources import CSource, read_source


@dataclass(frozen=True)
class Plugin:
    """A plug-in's path and source code. Holding the source lets it load in other processes and on other machines."""

    path: str
    source: bytes = field(repr=False)
    c_sources: tuple[CSource | None, ...] = ()  # for each of its operators

    @property
    def has_operators(self) -> bool:
        return bool(self.c_sources)

    @property
    def digest(self) -> str:
        c_digests = "".join(source.digest for source in self.c_sources if source)
        return hashlib.sha256(self.source + c_digests.encode()).hexdigest()


def read_plugin(path: str | os.PathLike[str] | None) -> Plugin | None:
    """Reads and runs a plug-in, so that a fault in it is told once, before anything is built."""
    if path is None:
        return None
    try:
        plugin = Plugin(os.fspath(path), Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the plug-in {path}: {error.strerror}") from None
    operators = by_name(vars(load(plugin))[OWN]).values()
    return replace(plugin, c_sources=tuple(map(_source_of, operators)))


def load(plugin: Plugin) -> ModuleType:
    return _module(plugin.path, plugin.source)


@cache
def _module(path: str, source: bytes) -> ModuleType:
    module = ModuleType(f"crosskern_plugin_{hashlib.sha256(source).hexdigest()[:16]}")
    vars(module).update({"__file__": path, OWN: []})
    sys.modules[module.__name__] = module  # dataclasses look their module up
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        reason = str(error) if isinstance(error, InputError) else repr(error)
        raise InputError(f"the plug-in {path} fails to load: {reason}", traceback.format_exc()) from None
    return module


def operators_in_force(plugin: Plugin | None) -> Mapping[tuple[Format, str], Operator]:
    """The plug-in's operators and the installed ones, with their C files as they are now."""
    own = zip(vars(load(plugin))[OWN], plugin.c_sources, strict=True) if plugin else ()
    installed = ((one, _source_of(one)) for one in imported_operators())
    return by_name(replace(one, source=source) for one, source in (*installed, *own))


def _source_of(operator: Operator) -> CSource | None:
    try:
        return read_source(operator.source_path) if operator.source_path else None
    except InputError as error:
        raise InputError(f"{operator.place}: {error}") from None
