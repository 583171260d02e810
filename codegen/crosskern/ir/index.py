"""Index arithmetic: integer expressions with known bounds, kept in a normal form.

An index is an `affine` sum of atoms, or one atom. The atoms are `axis` (a loop variable), `quotient` and `modulo` by
a constant, and `clamp` (any integer expression, forced into a range). Bounds remove most divisions, which is how a
chain of reshapes and transposes comes out as plain strides, and they prove that every load is in range.

Open sizes add the atom `open` (a product of their own atoms), and the `product`, `ratio` and `least` of two indices.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from crosskern.ir.dtypes import INT32, Shape
from crosskern.ir.expr import Expr, intern
from crosskern.ir.sizes import Size, highest, is_open, lowest, maximum, symbols_of


@dataclass(frozen=True, eq=False, repr=False)
class Index(Expr):
    low: int
    high: int  # inclusive

    @property
    def extent(self) -> int:
        return self.high - self.low + 1

    @property
    def length(self) -> int:
        """How far an axis runs. If that is open, `extent` is its bound."""
        return self.value if self.op == "axis" and self.value else self.extent

    @property
    def fixed_part(self) -> int:
        """What does not depend on any axis: the offset, and the open sizes."""
        return self.offset + sum(c * atom.value for atom, c in self.terms.items() if atom.op == "open")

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
        if not isinstance(divisor, Size):
            return _divmod(self, divisor)[0]
        return _paired("ratio", self, as_index(maximum(divisor, 1)))

    def __mod__(self, divisor: int) -> Index:
        if not isinstance(divisor, Size):
            return _divmod(self, divisor)[1]
        return clamp(self - self // divisor * divisor, highest(divisor))

    def rebuilt(self, args: tuple[Any, ...]) -> Index:
        if self.op == "affine":
            return affine(zip(args, self.value[0], strict=True), self.offset)
        if self.op == "clamp":
            return clamp(args[0], self.value)
        if self.op in _PAIRED:
            return _paired(self.op, *args)
        quotient, remainder = _divmod(args[0], self.value)
        return remainder if self.op == "modulo" else quotient


def _index(op: str, args: tuple[Expr, ...], value: Any, low: int, high: int) -> Index:
    found: Index = intern(Index, op, INT32, args, value, low, high)
    return found


_PAIRED: dict[str, Callable[[int, int], int]] = {"product": operator.mul, "ratio": operator.floordiv, "least": min}


def _paired(op: str, a: Index, b: Index) -> Index:
    """A ratio's dividend is not negative where it matters, and its divisor is positive."""
    if b.low == b.high and op != "least":
        return a * b.low if op == "product" else a // b.low
    corners = [_PAIRED[op](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return (
        as_index(corners[0]) if min(corners) == max(corners) else _index(op, (a, b), None, min(corners), max(corners))
    )


def axis(extent: int) -> Index:
    """A new variable that runs from 0 to `extent - 1`."""
    length = extent if isinstance(extent, Size) else None
    new = Index("axis", INT32, (), length, frozenset(), symbols_of([extent]), 0, highest(extent) - 1)
    object.__setattr__(new, "axes", frozenset({new}))
    return new


def axes(shape: Iterable[int]) -> tuple[Index, ...]:
    return tuple(axis(extent) for extent in shape)


def as_index(value: Index | int) -> Index:
    if isinstance(value, Size):
        products = [(Size({product: 1}), c) for product, c in value.terms.items() if product]
        return affine(((_index("open", (), x, x.low, x.high), c) for x, c in products), value.terms.get((), 0))
    return value if isinstance(value, Index) else affine([], int(value))


def clamp(value: Expr, extent: int) -> Index:
    """Any integer as an index: values outside `range(extent)` go to its nearer end."""
    if isinstance(value, Index) and value.low >= 0 and value.high < lowest(extent):
        return value
    if isinstance(value, Index) and value.op == "axis" and value.length == extent:
        return value
    if isinstance(extent, Size):
        return _paired("least", clamp(value, extent.high), clamp(as_index(extent - 1), extent.high))
    return _index("clamp", (value,), extent, 0, extent - 1)


def affine(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    """The sum of indices times coefficients."""
    terms: dict[Index, int] = {}
    for part, factor in parts:
        if isinstance(factor, Size):
            varying = part - part.fixed_part
            part, factor = _paired("product", varying, as_index(factor)) + part.fixed_part * factor, 1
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
    if tuple(shape) == tuple(other):
        return tuple(index)
    if is_open(*other):
        return _reshaped_in_groups(index, shape, other)
    flat = affine(zip(index, dense_strides(shape), strict=True))
    return tuple(flat // stride % extent for stride, extent in zip(dense_strides(other), other, strict=True))


def _reshaped_in_groups(index: Sequence[Index], shape: Shape, other: Shape) -> tuple[Index, ...]:
    """Axes mix only within the smallest groups that hold the same elements, so most need no open stride."""
    for n, m in product(range(1, len(shape)), range(1, len(other))):
        if math.prod(shape[:n]) == math.prod(other[:m]):
            return reshaped(index[:n], shape[:n], other[:m]) + reshaped(index[n:], shape[n:], other[m:])
    flat, first = affine(zip(index, dense_strides(shape), strict=True)), next(n for n, x in enumerate(other) if x != 1)
    places = enumerate(zip(dense_strides(other), other, strict=True))
    return tuple(as_index(0) if n < first else flat // a if n == first else flat // a % b for n, (a, b) in places)
