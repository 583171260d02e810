"""CANN's operators with CANN's meanings. Each module beside this one has a family of them in its `OPERATORS`.

A like spelling proves nothing: CANN's `mod` truncates where ONNX's `Mod` floors, and its `slice` takes sizes where
`Slice` takes ends. So a name is listed only if CANN's specification, or its own reference code, bears it out.
"""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def families() -> dict[str, dict[str, Callable[..., Any]]]:
    modules = {x.name: importlib.import_module(f"{__name__}.{x.name}") for x in pkgutil.iter_modules(__path__)}
    return {name: module.OPERATORS for name, module in modules.items() if hasattr(module, "OPERATORS")}


@cache
def operators() -> dict[str, Callable[..., Any]]:
    return {name: function for family in families().values() for name, function in family.items()}
