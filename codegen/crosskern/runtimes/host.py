"""Loads a runtime and runs it. `serve` and the functions that it is given are called in a worker process."""

import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from crosskern.errors import CrosskernError, GeneratedCodeError, InputError
from crosskern.ir.dtypes import Array
from crosskern.plugins import Plugin, operators_in_force
from crosskern.runtimes.base import Runtime, RuntimeRequest
from crosskern.runtimes.registry import RuntimeTarget

T = TypeVar("T")

_loaded: list[Runtime] = []  # the worker's current model


def load_runtime(target: RuntimeTarget, request: RuntimeRequest) -> Runtime:
    cls, model = target.load(), request.model
    target.check_format(model, cls.formats)
    if cls.options is not None and (unknown := [key for key, _ in target.options if key not in cls.options]):
        raise InputError(f"{target.name} has no option {unknown[0]!r}; it has {', '.join(cls.options) or 'none'}")
    try:
        return cls(replace(request, options={**(cls.options or {}), **dict(target.options), **target.implied}))
    except CrosskernError as error:
        raise type(error)(f"{target.name} cannot take {model}: {error}", error.log) from None
    except Exception as error:  # runtimes have no common base class for their errors
        log = "" if cls.__module__.startswith("crosskern.") else traceback.format_exc()  # for a plug-in's author
        raise InputError(f"{target.name} cannot take {model}: {error}", log) from None


def serve(work: Callable[[], object]) -> object:
    """Returns an error instead of raising it, so that the worker survives."""
    try:
        return work()
    except CrosskernError as error:
        return error


def import_runtime(target: RuntimeTarget) -> None:
    target.load()


def load_model(target: RuntimeTarget, request: RuntimeRequest, plugin: Plugin | None) -> tuple[str, bool, bool]:
    """Replaces the worker's model. Returns the runtime's `title`, `is_emulated` and `takes_open_axes`."""
    operators_in_force(plugin)  # their files may define them for the runtime too, as with torch.library
    _loaded.clear()
    _loaded.append(runtime := load_runtime(target, request))
    return str(runtime.title), bool(runtime.is_emulated), runtime.takes_open_axes


def use_model(target: RuntimeTarget, function: Callable[[Runtime], T]) -> T:
    """Calls a function with the worker's model, and blames the runtime for any exception."""
    try:
        return function(_loaded[0])
    except CrosskernError:
        raise
    except Exception as error:
        raise GeneratedCodeError(f"{target.name} failed while running: {error}", traceback.format_exc()) from None


def run_model(target: RuntimeTarget, count: int, arrays: list[Array]) -> list[Array]:
    outputs = use_model(target, lambda runtime: [np.asarray(output) for output in runtime.run(*arrays)])
    if len(outputs) != count or any(output.dtype.kind in "OSU" for output in outputs):
        raise GeneratedCodeError(f"{target.name} did not return {count} array(s) of numbers")
    return outputs
