"""Binds a row to the C prototype of its aclnn call.

Tensors and scalars fill their parameters in order. Attributes fill the others by name.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.optables import cells
from crosskern.optables.binding import canonical
from crosskern.optables.outcomes import Unsupported
from crosskern.optables.rows import Row
from crosskern.runtimes.acl.headers import Parameter, Prototype
from crosskern.runtimes.acl.interface import ARRAYS, FORMATS, TYPES

_TENSORS, _SCALARS = ("aclTensor*", "aclTensorList*"), ("aclScalar*", "aclScalarList*")
_NUMBERS: dict[str, Any] = {
    **{name: getattr(ctypes, f"c_{name}") for name in ("bool", "int", "float", "double", "size_t")},
    **{f"{u}int{bits}_t": getattr(ctypes, f"c_{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
    "aclDataType": ctypes.c_int,
}
_KEEP_TYPES = 0  # the cubeMathType that computes in the tensors' own types


@dataclass(frozen=True)
class Own:
    """One of the row's tensors or scalars, by its position among them."""

    is_tensor: bool
    position: int


@dataclass(frozen=True)
class Items:
    kind: str  # one of `ARRAYS`
    items: list[Any]


@dataclass(frozen=True)
class Arguments:
    values: list[Any]  # each an `Own`, `Items`, the array of a scalar, a value of ctypes, or None for a null pointer
    warnings: tuple[str, ...]


def bind_prototype(prototype: Prototype, row: Row) -> Arguments:
    _check_tensors(prototype, row)
    named = _named(prototype, row)
    tensors = cells.grouped([x and Own(True, n) for n, x in enumerate(row.tensors)], row.layout)
    scalars = cells.grouped([x and Own(False, n) for n, x in enumerate(row.scalars)], row.scalar_layout)
    if len(scalars) > (count := sum(p.type in _SCALARS for p in prototype.parameters)):
        raise InputError(f"scalar_dtypes has {len(scalars)} scalar(s), but there are {count} in {prototype}")
    has_all, values = len(scalars) == count, []  # then attributes have only set the values of the row's scalars
    for p in prototype.parameters:
        try:
            if p.type in _TENSORS:
                values.append(_listed(p, tensors.pop(0)))
            elif p.type in _SCALARS and scalars and (has_all or p not in named):
                values.append(_listed(p, scalars.pop(0)))
            else:
                values.append(_converted(p, row.attributes[named[p]] if p in named else _default(p, row)))
        except (ValueError, OverflowError) as error:
            raise InputError(f"the parameter {p.name} {error}; the call is {prototype}") from None
    if scalars:
        raise InputError(f"scalar_dtypes has a scalar that an attribute gives too; list all or none of {prototype}")
    unused = (name for name in row.attributes if name not in named.values())
    return Arguments(
        values, tuple(f"{prototype.name} has no parameter {name}, so it was not passed" for name in unused)
    )


def _check_tensors(prototype: Prototype, row: Row) -> None:
    if len(row.layout) != (count := sum(p.type in _TENSORS for p in prototype.parameters)):
        raise InputError(
            f"the row has {len(row.layout)} tensor argument(s), but there are {count} in {prototype}; list the outputs "
            "too, and write None for an absent tensor"
        )
    for x in filter(None, (*row.tensors, *row.scalars)):
        if x.format not in FORMATS:
            raise Unsupported(f"aclnn has no format {x.format}, only {', '.join(FORMATS)}")
        if x.dtype.name not in TYPES:
            raise Unsupported(f"aclnn has no type {x.dtype}")


def _named(prototype: Prototype, row: Row) -> dict[Parameter, str]:
    """The attribute of each parameter that has one."""
    named: dict[Parameter, str] = {}
    for name in row.attributes:
        alike = [p for p in prototype.parameters if canonical(p.name) == canonical(name)]
        for p in ([p for p in alike if p.name == name] or alike)[:1]:
            if named.setdefault(p, name) != name:
                raise InputError(f"the attributes {named[p]} and {name} both set {p.name}; remove one")
    return named


def _listed(p: Parameter, value: Any) -> Any:
    if value is not None and isinstance(value, list) != p.type.endswith("List*"):
        raise ValueError("is not a list" if isinstance(value, list) else "is a list, which needs one more bracket")
    return Items(p.type[3:-1], value) if isinstance(value, list) else value


def _default(p: Parameter, row: Row) -> Any:
    """C has no defaults, and PyTorch's, which the reference would take, are not always zero. So few are assumed."""
    if p.name.endswith("Optional") and p.type.endswith("*"):
        return None
    if canonical(p.name) == "cubemathtype":
        return _KEEP_TYPES
    if p.type == "aclDataType" and (outs := [x for n in row.positions(row.outs) if (x := row.tensors[n])]):
        return outs[0].dtype.name
    if p.type in _SCALARS:
        raise ValueError("has no value in scalar_dtypes or attributes")
    raise ValueError("has no value in attributes")


def _converted(p: Parameter, value: Any) -> Any:
    """Converts an attribute. None is a null pointer."""
    kind = p.type.removeprefix("acl").removesuffix("*")
    if p.type == "aclDataType" and isinstance(value, str):
        try:
            value = TYPES[cells.dtype(value).name]
        except ValueError as error:
            raise ValueError(f"takes a type: {error}") from None
    if p.type in _NUMBERS:
        return _number(_NUMBERS[p.type], value)
    if value is None and p.type.endswith("*"):
        return None
    if p.type == "char*":
        if not isinstance(value, str) or "\0" in value:
            raise ValueError(f"takes text, not {value!r:.60}")
        return ctypes.create_string_buffer(value.encode())
    if p.type in _SCALARS:
        return _scalar(value) if p.type == "aclScalar*" else Items(kind, [*map(_scalar, cells.flattened(value))])
    if kind in ARRAYS:
        return Items(kind, [_number(ARRAYS[kind], x).value for x in cells.flattened(value)])
    raise Unsupported(f"a table cannot give the parameter {p.name}, which has the type {p.type}")


def _number(kind: Any, value: Any) -> Any:
    """Refuses what ctypes would wrap or cut off."""
    if kind in (ctypes.c_float, ctypes.c_double) and cells.is_number(value):
        return kind(value)
    if not cells.is_number(value) or value % 1 or kind(int(value)).value != value:
        raise ValueError(f"cannot hold {value!r:.60}")
    return kind(int(value))


def _scalar(value: Any) -> Any:
    """It is a bool, an int64, a float64 or a complex128, as from PyTorch."""
    if not isinstance(value, int | float | complex):
        raise ValueError(f"takes a number, not {value!r:.60}")
    return np.array(_number(ctypes.c_int64, value).value if type(value) is int else value)
