"""Compares arrays that are in no suite: alone, in files, or nested in lists and dicts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from crosskern.arrays import holds_numbers, read_archive, read_array
from crosskern.compare import Check, Verdict
from crosskern.compare.blocks import Array
from crosskern.compare.distances import is_float
from crosskern.compare.overrides import Overrides, tolerances
from crosskern.compare.plugin import check_for
from crosskern.compare.weakness import weakness
from crosskern.errors import InputError
from crosskern.plugins import Plugin

_Number = bool | int | float


class _StructureMismatch(Exception):
    pass


def compare_nested(
    actual: object, expected: object, flags: Overrides, plugin: Plugin | Callable[..., object] | None
) -> Verdict:
    """Compares nested arrays, naming each by its place, like ['boxes'][1]. `plugin` is a file or a function."""
    if plugin and not flags.names_plugin:
        raise InputError("nothing uses the plug-in; choose its function with --method plugin:FUNCTION")
    got, wanted = _load(actual, "actual"), _load(expected, "expected")
    if isinstance(got, list) != isinstance(wanted, list):  # one output may stand for a list of one
        got, wanted = (side if isinstance(side, list | dict) else [side] for side in (got, wanted))
    if not any(True for _ in _pairs(wanted, wanted, "")):
        raise InputError("`expected` holds no arrays, so nothing would be checked")
    try:
        names, gots, wanteds = zip(*_pairs(got, wanted, ""), strict=True)
    except _StructureMismatch as difference:
        return Verdict(problem=str(difference))
    rules = tolerances([array.dtype for array in wanteds], [], [None] * len(names), flags)
    checks = [
        Check(rule, name, plugin) if callable(plugin) else check_for(rule, name, plugin)
        for rule, name in zip(rules, names, strict=True)
    ]
    comparisons = tuple(map(Check.compare, checks, gots, wanteds))
    is_passed = all(comparison.passed for comparison in comparisons)
    return Verdict(comparisons, weakness(list(zip(checks, wanteds, strict=True))) if is_passed else ())


@dataclass(frozen=True)
class _PythonNumbers:
    """An array made of Python numbers, which takes the other side's type if that can hold them."""

    values: Array

    def like(self, other: object) -> Array:
        if not isinstance(other, np.ndarray):
            return self.values
        with np.errstate(all="ignore"):
            converted = self.values.astype(other.dtype)
        if is_float(other.dtype):
            return converted if np.array_equal(np.isinf(converted), np.isinf(self.values)) else self.values
        return converted if np.array_equal(converted, self.values) else self.values


def _load(given: object, side: str) -> object:
    """Reads files and converts values, so that only lists, dicts, arrays and None remain."""
    if isinstance(given, str | PathLike):
        path = Path(given)
        return read_archive(path) if path.suffix.lower() == ".npz" else read_array(path, as_stored=True)
    if isinstance(given, Mapping):
        return {key: _load(item, side) for key, item in given.items()}
    if isinstance(given, list | tuple):
        items = [_load(item, side) for item in given]
        numbers = [item.values for item in items if isinstance(item, _PythonNumbers)]
        is_array = len(numbers) == len(items) and len({values.shape for values in numbers}) == 1
        return _PythonNumbers(np.array(numbers)) if is_array else items
    if given is None:
        return None
    if not (hasattr(given, "__array__") or isinstance(given, _Number)):
        raise InputError(f"`{side}` holds a {type(given).__name__}; give arrays, in lists and dicts if need be")
    if not holds_numbers(array := np.asarray(given)):
        raise InputError(f"`{side}` holds {array.dtype}, not real numbers")
    return array if hasattr(given, "__array__") else _PythonNumbers(array)


def _pairs(got: object, wanted: object, place: str) -> Iterator[tuple[str, Array, Array]]:
    where = f" at {place}" if place else ""
    got = got.like(wanted) if isinstance(got, _PythonNumbers) else got
    wanted = wanted.like(got) if isinstance(wanted, _PythonNumbers) else wanted
    if isinstance(got, np.ndarray) and isinstance(wanted, np.ndarray):
        yield place or "0", got, wanted
    elif isinstance(got, list) and isinstance(wanted, list):
        if len(got) != len(wanted):
            raise _StructureMismatch(f"there are {len(got)} output(s){where}, but {len(wanted)} expected")
        for n, pair in enumerate(zip(got, wanted, strict=True)):
            yield from _pairs(*pair, f"{place}[{n}]" if place else str(n))
    elif isinstance(got, dict) and isinstance(wanted, dict):
        if got.keys() != wanted.keys():
            raise _StructureMismatch(f"the keys{where} are {list(got)}, but {list(wanted)} are expected")
        for key in wanted:
            yield from _pairs(got[key], wanted[key], f"{place}[{key!r}]")
    elif not (got is None and wanted is None):
        raise _StructureMismatch(f"there is {_kind(got)}{where}, but {_kind(wanted)} is expected")


def _kind(item: object) -> str:
    return "None" if item is None else "an array" if isinstance(item, np.ndarray) else f"a {type(item).__name__}"
