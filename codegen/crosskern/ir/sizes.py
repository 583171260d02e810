"""Sizes that only a run knows: polynomials of bounded symbols, kept in a normal form.

A `Size` stands in for an int in a shape. It answers a question only if the answer is the same for all its values, and
otherwise raises `OpenSize`. So code that was written for numbers is either right for every size, or refuses the model.
The two exceptions ask for the general case: `==` is true only for the same formula, and a size is never false.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from crosskern.errors import InputError

if TYPE_CHECKING:
    _Number = int
else:
    _Number = object

_numbers = count()
_assumed: ContextVar[list[tuple[int, int]] | None] = ContextVar("assumed", default=None)


class OpenSize(InputError):
    """Something needs the value of a size that only a run knows."""


@dataclass(frozen=True, eq=False)
class Symbol:
    """An open dimension or a length, whose value is that of the scalar node `source`; or the counter of a loop."""

    name: str
    low: int
    high: int
    source: Any = None
    trips: int | None = None  # of a counter, which stays below them
    number: int = field(default_factory=_numbers.__next__)

    @property
    def loops(self) -> frozenset[Symbol]:
        """The counters of the loops in which it varies."""
        return frozenset({self}) if self.source is None else frozenset(self.source.loops)


@dataclass(frozen=True)
class Quotient:
    dividend: Size
    divisor: int


@dataclass(frozen=True)
class Minimum:
    a: int
    b: int


Atom: TypeAlias = Symbol | Quotient | Minimum
_Terms: TypeAlias = Mapping[tuple[Atom, ...], int]  # the coefficient of each product of atoms


class Size(_Number):
    """Arithmetic gives a plain int wherever the result is one."""

    def __init__(self, terms: _Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (not term[0], [*map(_order, term[0])])))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        atoms = [atom for product in self.terms for atom in product]
        inner = symbols_of(part for atom in atoms for part in _parts(atom))
        return inner.union(atom for atom in atoms if isinstance(atom, Symbol))

    @property
    def symbol(self) -> Symbol | None:
        """The symbol that it is, if it is no more than that."""
        return next((symbol for symbol in self.symbols if self.terms == {(symbol,): 1}), None)

    @cached_property
    def low(self) -> int:
        """Intervals alone would miss that `n - min(n, 8)` is not negative, so atoms give way to what bounds them."""
        low = sum(min(c * end for end in _interval(product)) for product, c in self.terms.items())
        if any(len(product) > 1 for product in self.terms):
            low = max(low, _low_from_corner(self.terms))
        lone = [(product[0], c) for product, c in self.terms.items() if len(product) == 1]
        for atom, c in sorted(lone, key=lambda term: _order(term[0]), reverse=True):
            rest = _size({product: n for product, n in self.terms.items() if product != (atom,)})
            match atom:
                case Minimum(a, b):
                    return max(low, (min if c > 0 else max)(lowest(rest + c * a), lowest(rest + c * b)))
                case Quotient(dividend, divisor):
                    scaled = rest * divisor + c * (dividend - (divisor - 1) if c > 0 else dividend)
                    return max(low, -(-lowest(scaled) // divisor))
                case Symbol(trips=Size() as trips) if c < 0:
                    return max(low, lowest(rest + c * (trips - 1)))
        return low

    @cached_property
    def high(self) -> int:
        return -lowest(-self)

    def __repr__(self) -> str:
        def term(product: tuple[Atom, ...], c: int) -> str:
            factors = "*".join(map(_text, product))
            return str(c) if not product else {1: "", -1: "-"}.get(c, f"{c}*") + factors

        return "+".join(term(*pair) for pair in self.terms.items()).replace("+-", "-")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(self.terms.items()))

    def __add__(self, other: Any) -> Any:
        if not _is_whole(other):
            return self._beside(other)
        own, others = self.terms, _terms(other)
        return _size({product: own.get(product, 0) + others.get(product, 0) for product in (*own, *others)})

    def __mul__(self, other: Any) -> Any:
        if not _is_whole(other):
            return self._beside(other)
        pairs = ((a + b, c * d) for a, c in self.terms.items() for b, d in _terms(other).items())
        return sum(_size({tuple(sorted(product, key=_order)): c}) for product, c in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1  # type: ignore[no-any-return]

    def __sub__(self, other: Any) -> Any:
        return self + -other if _is_whole(other) else self._beside(other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, divisor: Any) -> Any:
        if isinstance(divisor, Size):
            return _exact_quotient(self, divisor)
        if not _is_whole(divisor):
            return self._beside(divisor)
        return _quotient(self, int(divisor)) if divisor > 0 else _quotient(-self, -int(divisor))

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __divmod__(self, divisor: Any) -> Any:
        return self // divisor, self % divisor

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __lt__(self, other: Any) -> Any:
        return self._is_below(self, other, "below", other) if _is_whole(other) else self._beside(other)

    def __gt__(self, other: Any) -> Any:
        return self._is_below(other, self, "above", other) if _is_whole(other) else self._beside(other)

    def __le__(self, other: Any) -> Any:
        return not self > other if _is_whole(other) else self._beside(other)

    def __ge__(self, other: Any) -> Any:
        return not self < other if _is_whole(other) else self._beside(other)

    def _is_below(self, a: int, b: int, relation: str, other: int) -> bool:
        if lowest(b - a) <= 0 < highest(b - a):
            raise OpenSize(f"it depends on whether {self} is {relation} {other}, {_ranges(self - other)}")
        return lowest(b - a) > 0

    def _beside(self, other: object) -> Any:
        """An array or a scalar expression takes a size as an operand. A float does not."""
        return self._refuse() if isinstance(other, float) else NotImplemented

    def _refuse(self, *_: object) -> NoReturn:
        raise OpenSize(f"it needs a fixed size in place of {self}, {_ranges(self)}")

    __index__ = __int__ = __float__ = __ceil__ = __floor__ = __round__ = bit_length = _refuse
    __truediv__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __pow__ = __rpow__ = _refuse


def _ranges(size: int) -> str:
    ranges = (f"{x.name} is {x.low} to {x.high}" for x in sorted(symbols_of([size]), key=_order))
    return f"where {' and '.join(ranges)}; fix that size, or give it other bounds"


def size_of(symbol: Symbol) -> int:
    return symbol.low if symbol.low == symbol.high else Size({(symbol,): 1})


def symbols_of(sizes: Iterable[object]) -> frozenset[Symbol]:
    return frozenset[Symbol]().union(*(size.symbols for size in sizes if isinstance(size, Size)))


def is_open(*sizes: object) -> bool:
    return Size in map(type, sizes)


def lowest(size: int) -> int:
    return size.low if isinstance(size, Size) else size


def highest(size: int) -> int:
    return size.high if isinstance(size, Size) else size


def bounds(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(highest, shape))


def minimum(a: int, b: int) -> int:
    if highest(a - b) <= 0:
        return a
    return b if lowest(a - b) >= 0 else Size({(Minimum(*sorted((a, b), key=_size_order)),): 1})


def maximum(a: int, b: int) -> int:
    return -minimum(-a, -b)


def agreed(a: int, b: int) -> int | None:
    """The extent of two axes that must be equal, or None if they cannot be.

    If only a run can tell, `assuming` learns of the pair, and the lesser of the two keeps both tensors in bounds.
    """
    if a == b:
        return a
    if lowest(a - b) > 0 or highest(a - b) < 0 or (pairs := _assumed.get()) is None:
        return None
    pairs.append((a, b))
    return minimum(a, b)


@contextmanager
def assuming() -> Iterator[list[tuple[int, int]]]:
    """Gives the list of the sizes that `agreed` takes to be equal. The caller must have them checked."""
    token = _assumed.set(pairs := list[tuple[int, int]]())
    try:
        yield pairs
    finally:
        _assumed.reset(token)


def resolved(size: int, values: Mapping[Symbol, int]) -> int:
    """Replaces the symbols that have a value, which may be another size."""

    def value(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return values.get(atom, size_of(atom))
        parts = [resolved(part, values) for part in _parts(atom)]
        return minimum(*parts) if isinstance(atom, Minimum) else parts[0] // parts[1]

    if not isinstance(size, Size):
        return size
    return sum(c * math.prod(map(value, product)) for product, c in size.terms.items())


def _is_whole(value: object) -> bool:
    return isinstance(value, int | Size) or (hasattr(value, "__index__") and getattr(value, "ndim", 1) == 0)


def _terms(size: int) -> _Terms:
    return size.terms if isinstance(size, Size) else {(): operator.index(size)}


def _size(terms: _Terms) -> int:
    terms = {product: c for product, c in terms.items() if c}
    return Size(terms) if any(terms) else terms.get((), 0)


def _parts(atom: Atom) -> tuple[int, ...]:
    return () if isinstance(atom, Symbol) else tuple(vars(atom).values())


def _order(atom: Atom) -> tuple[Any, ...]:
    if isinstance(atom, Symbol):
        return 0, atom.number
    return 1 + isinstance(atom, Minimum), [*map(_size_order, _parts(atom))]


def _size_order(size: int) -> list[Any]:
    return [(not product, [*map(_order, product)], c) for product, c in _terms(size).items()]


def _text(atom: Atom) -> str:
    if isinstance(atom, Quotient):
        return f"({atom.dividend if len(atom.dividend.terms) == 1 else f'({atom.dividend})'}//{atom.divisor})"
    return atom.name if isinstance(atom, Symbol) else f"min({atom.a}, {atom.b})"


def _interval(product: tuple[Atom, ...]) -> tuple[int, int]:
    ends = 1, 1
    for atom in product:
        combine: Callable[[int, int], int] = min if isinstance(atom, Minimum) else operator.floordiv
        own = (atom.low, atom.high) if isinstance(atom, Symbol) else None
        own = own or (combine(*map(lowest, _parts(atom))), combine(*map(highest, _parts(atom))))
        corners = [a * b for a in ends for b in own]
        ends = min(corners), max(corners)
    return ends


def _low_from_corner(terms: _Terms) -> int:
    """Counts each atom from its least value, which shows that `n*n - n` is not negative."""
    ends = {atom: _interval((atom,)) for product in terms for atom in product}
    shifted = sum(c * math.prod(_size({(x,): 1, (): ends[x][0]}) for x in product) for product, c in terms.items())
    falling = ((product, c) for product, c in _terms(shifted).items() if c < 0 or not product)
    return sum(c * math.prod(ends[x][1] - ends[x][0] for x in product) for product, c in falling)


def _quotient(size: int, divisor: int) -> int:
    whole = _size({product: c // divisor for product, c in _terms(size).items() if not (product and c % divisor)})
    rest: int = size - whole * divisor
    if lowest(rest) // divisor == highest(rest) // divisor:
        return whole + lowest(rest) // divisor
    assert isinstance(rest, Size)
    if (unit := math.gcd(divisor, *(c for product, c in rest.terms.items() if product))) > 1:
        return whole + _quotient(_quotient(rest, unit), divisor // unit)
    for product, c in rest.terms.items():
        if c == 1 and len(product) == 1 and isinstance(inner := product[0], Quotient):
            others: int = rest - Size({product: 1})
            return whole + _quotient(inner.dividend + others * inner.divisor, inner.divisor * divisor)
    quotient: int = Size({(Quotient(rest, divisor),): 1})
    return whole + quotient


def _exact_quotient(size: Size, divisor: Size) -> int:
    """Long division, which must leave nothing."""

    def leading(terms: _Terms) -> tuple[list[Atom], int]:
        product = max(terms, key=lambda product: (len(product), [*map(_order, reversed(product))]))
        return list(product), terms[product]

    (factors, unit), quotient = leading(divisor.terms), 0
    while rest := size - quotient * divisor:
        atoms, c = leading(_terms(rest))
        if c % unit or any(atoms.count(atom) < factors.count(atom) for atom in factors):
            raise OpenSize(f"it divides {size} by {divisor}, {_ranges(divisor)}")
        for atom in factors:
            atoms.remove(atom)
        quotient += _size({tuple(atoms): c // unit})
    return quotient
