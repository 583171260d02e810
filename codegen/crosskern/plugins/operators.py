"""`crosskern.operator`, and where its registrations are kept."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.plugins.sources import CSource

Format: TypeAlias = Literal["onnx", "tflite", "torch"]
Function = TypeVar("Function", bound=Callable[..., Any])

GROUP = "crosskern.operators"
OWN = "__crosskern_operators__"  # a list in a plug-in file's module, whose operators count only where it is named


@dataclass(frozen=True)
class Operator:
    format: Format
    name: str  # a domain or a namespace ends in a dot
    function: Callable[..., Any]
    file: str  # in which it was registered
    line: int
    source_path: Path | None
    source: CSource | None = None  # once it has been read

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


# Those of all other modules. A function that is registered again, as in a notebook, replaces its earlier self.
_imported: dict[object, Operator] = {}


def operator(
    *,
    onnx: str | None = None,
    tflite: str | None = None,
    torch: str | None = None,
    source: str | os.PathLike[str] | None = None,
) -> Callable[[Function], Function]:
    """Register the decorated function as a custom operator, by its name in one or more formats.

    `onnx` is like "com.example.Swish", `tflite` is the custom code, and `torch` is like "example::swish". The function
    takes the operands by position and the attributes by name, and computes the results with NumPy's functions.

    `source` names a C file, relative to the caller's own file. The function then has one more first parameter, through
    which it calls that file's functions to fill tensors from `numpy.empty_like`.
    """
    given: dict[Format, str | None] = {"onnx": onnx, "tflite": tflite, "torch": torch}
    names = {kind: _checked_name(kind, name) for kind, name in given.items() if name is not None}
    if not names:
        raise InputError("crosskern.operator needs the operator's name, as onnx=, tflite= or torch=")
    if not isinstance(source, str | os.PathLike | None):
        raise InputError(f"source cannot be {source!r}; name one C file, which may include others")
    caller = sys._getframe(1)
    module, file, line = caller.f_globals, caller.f_code.co_filename, caller.f_lineno
    source_path = None if source is None else Path(file).parent / source

    def register(function: Function) -> Function:
        if not callable(function):
            raise InputError(f"crosskern.operator decorates a function, not {function!r:.60}")
        for kind, name in names.items():
            made = Operator(kind, name, function, file, line, source_path)
            if OWN in module:
                module[OWN].append(made)
            else:
                _imported[module.get("__name__"), getattr(function, "__qualname__", ""), kind, name] = made
        return function

    return register


def _checked_name(kind: Format, name: object) -> str:
    if not (isinstance(name, str) and name):
        raise InputError(f"{kind} cannot be {name!r}; give the operator's name as a string")
    if kind == "tflite":
        return name
    dotted = name.replace("::", ".").removeprefix("torch.ops.")
    if kind == "torch" and dotted.count(".") != 1:
        raise InputError(f"torch cannot be {name!r}; give a namespace and a name, like 'example::swish'")
    return dotted.removeprefix("ai.onnx.") if dotted.count(".") == 2 else dotted


def imported_operators() -> list[Operator]:
    """The operators of installed packages, and of whatever else this process has imported."""
    _import_entry_points()
    return list(_imported.values())


@cache
def _import_entry_points() -> None:
    for point in entry_points(group=GROUP):
        try:
            point.load()
        except (Exception, SystemExit) as error:
            package = point.dist.name if point.dist else point.name
            message = f"cannot import the custom operators in {point.value} ({error!r}); mend or uninstall {package}"
            raise EnvironmentFailure(message) from error


def by_name(operators: Iterable[Operator]) -> Mapping[tuple[Format, str], Operator]:
    found: dict[tuple[Format, str], Operator] = {}
    for one in operators:
        if (first := found.setdefault((one.format, one.name), one)) is not one:
            raise InputError(f"the operator {one.name} is registered twice, at {first.place} and {one.place}; keep one")
    return found
