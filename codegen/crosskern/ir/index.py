"""Index arithmetic: integer expressions with known bounds, kept in a normal form.

An index is an `affine` sum of atoms, or one atom. The atoms are `axis` (a loop variable), `quotient` and `modulo` by
a constant, and `clamp` (any integer expression, forced into a range). Bounds remove most divisions, which is how a
chain of reshapes and transposes comes out as plain strides, and they prove that every load is in range.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from crosskern.ir.dtypes import INT32, Shape
from crosskern.ir.expr import Expr, intern


@dataclass(frozen=True, eq=False, repr=False)
class Index(Expr):
    low: int
    high: int  # inclusive

    @property
    def extent(self) -> int:
        return self.high - self.low + 1

    @property
    def terms(self) -> dict[Index, int]:
        """The coefficient of each atom."""
        return dict(zip(self.args, self.value[0], strict=True)) if self.op == "affine" else {self: 1}  # type: ignore[arg-type]

    @property
    def offset(self) -> int:
        return int(self.value[1]) if self.op == "affine" else 0

    def stride(self, axis: Index) -> int | None:
        """How far a step along `axis` moves this index, or None if that varies."""
        terms = self.terms
        if any(axis in atom.axes for atom in terms if atom is not axis):
            return None
        return terms.get(axis, 0)

    def __add__(self, other: Index | int) -> Index:  # type: ignore[override]
        return affine([(self, 1), (as_index(other), 1)])

    def __radd__(self, other: int) -> Index:  # type: ignore[override]
        return self + other

    def __sub__(self, other: Index | int) -> Index:  # type: ignore[override]
        return affine([(self, 1), (as_index(other), -1)])

    def __mul__(self, factor: int) -> Index:  # type: ignore[override]
        return affine([(self, factor)])

    def __floordiv__(self, divisor: int) -> Index:
        return _divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return _divmod(self, divisor)[1]

    def rebuilt(self, args: tuple[Any, ...]) -> Index:
        if self.op == "affine":
            return affine(zip(args, self.value[0], strict=True), self.offset)
        if self.op == "clamp":
            return clamp(args[0], self.value)
        quotient, remainder = _divmod(args[0], self.value)
        return remainder if self.op == "modulo" else quotient


def _index(op: str, args: tuple[Expr, ...], value: Any, low: int, high: int) -> Index:
    found: Index = intern(Index, op, INT32, args, value, low, high)
    return found


def axis(extent: int) -> Index:
    """A new variable that runs from 0 to `extent - 1`."""
    new = Index("axis", INT32, (), None, frozenset(), 0, extent - 1)
    object.__setattr__(new, "axes", frozenset({new}))
    return new


def axes(shape: Iterable[int]) -> tuple[Index, ...]:
    return tuple(axis(extent) for extent in shape)


def as_index(value: Index | int) -> Index:
    return value if isinstance(value, Index) else affine([], int(value))


def clamp(value: Expr, extent: int) -> Index:
    """Any integer as an index: values outside `range(extent)` go to its nearer end."""
    if isinstance(value, Index) and value.low >= 0 and value.high < extent:
        return value
    return _index("clamp", (value,), extent, 0, extent - 1)


def affine(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    """The sum of indices times coefficients."""
    terms: dict[Index, int] = {}
    for part, factor in parts:
        offset += part.offset * factor
        for atom, coefficient in part.terms.items():
            if atom.low == atom.high:
                offset += atom.low * coefficient * factor
            else:
                terms[atom] = terms.get(atom, 0) + int(coefficient * factor)
    terms = {atom: coefficient for atom, coefficient in terms.items() if coefficient}
    for atom, coefficient in terms.items():
        if atom.op == "modulo":  # x // d * d + x % d is x
            (whole,) = atom.args
            assert isinstance(whole, Index)
            quotient = whole // atom.value
            if terms.get(quotient) == coefficient * atom.value:
                rest = [term for term in terms.items() if term[0] not in (atom, quotient)]
                return affine([*rest, (whole, coefficient)], offset)
    if offset == 0 and list(terms.values()) == [1]:
        return next(iter(terms))
    low = offset + sum(min(c * atom.low, c * atom.high) for atom, c in terms.items())
    high = offset + sum(max(c * atom.low, c * atom.high) for atom, c in terms.items())
    return _index("affine", tuple(terms), (tuple(terms.values()), int(offset)), int(low), int(high))


def _separate(x: Index, unit: int) -> tuple[Index, Index]:
    """`(a, b)` with x = a * unit + b, where b starts in `range(unit)`."""
    whole = affine((atom, c // unit) for atom, c in x.terms.items() if c % unit == 0)
    rest = x - whole * unit
    return whole + rest.low // unit, rest - rest.low // unit * unit


def _divmod(x: Index, divisor: int) -> tuple[Index, Index]:
    # What is left to divide is never negative, so C++ rounds it as Python does.
    whole, rest = _separate(x, divisor)
    if rest.high < divisor:
        return whole, rest
    for unit in sorted({math.gcd(divisor, c) for c in rest.terms.values()} - {1}, reverse=True):
        coarse, fine = _separate(rest, unit)
        if fine.high < unit:
            quotient, modulo = _divmod(coarse, divisor // unit)
            return whole + quotient, modulo * unit + fine
    modulo = _index("modulo", (rest,), divisor, 0, divisor - 1)
    if rest.op == "quotient":
        return whole + _divmod(rest.args[0], rest.value * divisor)[0], modulo  # type: ignore[arg-type]
    return whole + _index("quotient", (rest,), divisor, 0, rest.high // divisor), modulo


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def reshaped(index: Sequence[Index], shape: Shape, other: Shape) -> tuple[Index, ...]:
    """The index into `other` of the element that `index` picks in `shape`."""
    flat = affine(zip(index, dense_strides(shape), strict=True))
    return tuple(flat // stride % extent for stride, extent in zip(dense_strides(other), other, strict=True))
