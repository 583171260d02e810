"""Finds and calls the hooks that a plug-in defines for an operator. A table never names a hook or a plug-in."""

import difflib
import inspect
import os
import pkgutil
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from crosskern.errors import CrosskernError, InputError
from crosskern.optables.binding import Binding, bind, signature_of
from crosskern.optables.rows import Row
from crosskern.plugins import Plugin, load

Hook: TypeAlias = Callable[..., Any]
PROVIDER = "data_folder"


@dataclass(frozen=True)
class Hooks:
    golden: Hook | None = None
    customize_inputs: Hook | None = None
    pre_compare: Hook | None = None
    compare: Hook | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class CompareContext:
    input_tensors: Sequence[Any]
    input_scalars: Sequence[Any]
    attributes: Mapping[str, Any]
    csv_fields: Mapping[str, str]


def spec_for(plugin: Plugin | None, operator: str) -> Any:
    """Returns the plug-in's class that holds the operator's hooks, or None."""
    names = vars(load(plugin)) if plugin else {}
    registered = names["__spec__"] if isinstance(names.get("__spec__"), Mapping) else {}
    if isinstance(spec := registered.get(operator), str) and not (spec := names.get(spec)):
        raise InputError(f"the plug-in's __spec__ names {registered[operator]!r} for {operator}, but has no such class")
    usual = "".join(word[:1].upper() + word[1:] for word in operator.replace(".", "_").split("_")) + "TestSpec"
    claimed = (x for x in names.values() if isinstance(x, type) and vars(x).get("__spec__") == operator)
    return spec or next(claimed, None) or names.get(usual)


@cache
def hooks_for(plugin: Plugin | None, operator: str) -> Hooks:
    spec = spec_for(plugin, operator)
    found: dict[str, Any] = {f.name: _hook(spec, f.name) for f in fields(Hooks) if f.name != "warnings"}
    unread = (name for name in ("tolerance", "third_party") if hasattr(spec, name))
    warnings = [f"the plug-in's {name} for {operator} is not read" for name in unread]
    for name in (name for name in dir(spec) if name not in found and not name.startswith("_")):
        if meant := difflib.get_close_matches(name.lower(), [hook for hook in found if not found[hook]], 1, 0.8):
            warnings.append(f"the plug-in's {name} for {operator} is not read; was {meant[0]} meant?")
    return Hooks(**found, warnings=tuple(warnings))


def _hook(spec: Any, name: str) -> Hook | None:
    hook = getattr(spec, name, None)
    if isinstance(hook, str):
        hook = call(name, pkgutil.resolve_name, hook)
    if isinstance(hook, type):
        hook = call(name, hook)
    if hook is not None and not callable(hook):
        raise InputError(f"the plug-in's {name} is {hook!r:.60}; make it a function")
    return hook


def has_provider(plugin: Plugin | None) -> bool:
    return bool(plugin and hasattr(load(plugin), PROVIDER))


def provided_folders(plugin: Plugin | None, row: Row) -> list[Path]:
    if not (plugin and has_provider(plugin)):
        return []
    answer = call(PROVIDER, getattr(load(plugin), PROVIDER), {**row.fields, "testcase_name": row.name})
    folders = answer if isinstance(answer, list | tuple) else [answer] if answer else []
    if not all(isinstance(folder, str | os.PathLike) for folder in folders):
        raise InputError(f"the hook {PROVIDER} returned {answer!r:.80}; return a folder, a list of them, or None")
    return [Path(folder).expanduser() for folder in folders]


def call(name: str, hook: Hook, /, *arguments: Any, **keywords: Any) -> Any:
    try:
        return hook(*arguments, **keywords)
    except CrosskernError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"the hook {name} raised {error!r}; mend it", traceback.format_exc()) from None


def bind_hook(name: str, hook: Hook, row: Row, arguments: Sequence[Any], scalars: Sequence[Any]) -> Binding:
    """Binds a row's values to a hook, without the attributes that it does not take. `arguments` includes outputs."""
    signature = signature_of(hook)
    inputs, outs = row.inputs(arguments), [arguments[n] for n in row.outs]
    if not (binding := bind([replace(signature, takes_keywords=True)], inputs, scalars, row.attributes, outs)):
        raise InputError(
            f"the hook {name}{inspect.signature(hook)} cannot take this row's {len(inputs)} input(s), "
            f"{len(scalars)} scalar(s) and attributes {list(row.attributes)}"
        )
    taken = {parameter.name for parameter in signature.parameters}
    keywords = {key: value for key, value in binding.keywords.items() if signature.takes_keywords or key in taken}
    return replace(binding, keywords=keywords)


def call_on(name: str, hook: Hook, row: Row, arguments: Sequence[Any], scalars: Sequence[Any]) -> Any:
    binding = bind_hook(name, hook, row, arguments, scalars)
    return call(name, hook, *binding.arguments, **binding.keywords)
