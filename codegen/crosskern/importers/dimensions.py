"""Gives the inputs' open dimensions their sizes, and makes the checks and the states that go with them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.shapes import DynamicShape
from crosskern.ir.dtypes import INT32, INT64, describe
from crosskern.ir.expr import call
from crosskern.ir.graph import Check, Node, State
from crosskern.ir.sizes import Size, Symbol, highest, is_open, resolved, size_of, symbols_of
from crosskern.ops.basic import apply, constant, placeholder
from crosskern.options.sizing import Dims


def formula(text: str, sizes: Mapping[str, int]) -> int | None:
    """The size that a dimension's name stands for: a sum of products, such as `past + tokens` or `8*H`."""
    if text in sizes:
        return sizes[text]
    terms = [[factor.strip() for factor in term.split("*")] for term in text.split("+")]
    if not all(x in sizes or (x.isascii() and x.isdecimal() and len(x) < 10) for term in terms for x in term):
        return None
    return sum(math.prod(sizes[x] if x in sizes else int(x) for x in term) for term in terms)


def names_in(text: str) -> set[str]:
    return {text, *(factor.strip() for term in text.split("+") for factor in term.split("*"))}


@dataclass
class Dimensions:
    """The caller states each open extent of the inputs. A dimension that only states have is itself a state."""

    dims: Dims
    sizes: dict[str, int] = field(default_factory=dict)  # by name
    lengths: set[Symbol] = field(default_factory=set)  # of the states that grow
    guessed: set[Symbol] = field(default_factory=set)  # the model may show what these are
    _stated: dict[int, Node] = field(default_factory=dict)  # the Input that gives a size

    @classmethod
    def of(cls, dims: Dims, inputs: Iterable[DynamicShape], states: Iterable[DynamicShape]) -> "Dimensions":
        found = cls(dims)
        texts = [text for shape in inputs for text in shape if isinstance(text, str)]
        held = {name for shape in states for text in shape if isinstance(text, str) for name in names_in(text)}
        for name, (low, high) in dims.items():
            uses = [text for text in texts if name in names_in(text)]
            if low == high:
                found.sizes[name] = low
            elif name in held and name not in uses:
                found.lengths.add(symbol := Symbol(name, 0, high, placeholder((), INT32)))
                found.sizes[name] = size_of(symbol)
            elif uses:
                found._add(name, low, high, name if name in uses else uses[0])
        return found

    def _add(self, name: str, low: int, high: int, text: str) -> Symbol:
        """Adds a dimension whose value follows from that of an extent, which is linear in it."""
        offset, more = (formula(text, {name: n}) for n in (0, 1))
        if offset is None or more is None or more <= offset:
            raise InputError(
                f"the dimension {name!r} cannot be found from an extent of {text!r}; name that extent itself"
            )
        stated = placeholder((), INT64)
        symbol = Symbol(name, low, high, apply(lambda n: (n - offset) / (more - offset), stated))
        self.sizes[name] = size_of(symbol)
        self._stated[size_of(symbol) * (more - offset) + offset] = stated
        return symbol

    def guess(self, name: str) -> None:
        """Leaves a dimension open for a trial, although the user has not."""
        self.guessed.add(self._add(name, 1, 2 * sum(high for _, high in self.dims.values()) + 2, name))

    def learn(self, pairs: Sequence[tuple[int, int]]) -> bool:
        """Drops a dimension that the model needs to equal other sizes. Returns False if there is none."""
        own = symbols_of(self.sizes.values())
        for pair in pairs:
            sides = [
                (a.symbol, b) for a, b in (pair, pair[::-1]) if isinstance(a, Size) and a.symbol in own - self.lengths
            ]
            for symbol, size in sorted(sides, key=lambda side: -side[0].number):
                assert symbol
                if symbols_of([size]) <= own - self.guessed - {symbol}:
                    if not is_open(size) and symbol not in self.guessed:
                        raise InputError(f"the model works only where {symbol.name!r} is {size}; fix it to that")
                    self.sizes = {name: resolved(x, {symbol: size}) for name, x in self.sizes.items()}
                    return True
        return False

    def drop_guesses(self) -> None:
        """Keeps what has been learnt."""
        self.sizes = {name: x for name, x in self.sizes.items() if self.guessed.isdisjoint(symbols_of([x]))}
        self.guessed = set()

    def given(self, inputs: Iterable[Node]) -> tuple[tuple[tuple[Size, Node], ...], list[Check]]:
        """Returns the Input for each open extent, and the checks of those."""
        extents = dict.fromkeys(extent for x in inputs for extent in x.shape if isinstance(extent, Size))
        given = tuple((size, self._stated.get(size) or placeholder((), INT64)) for size in extents)
        checks = [_within(node, size.low, size.high, f"the dimension {str(size)!r}") for size, node in given]
        for size, node in given:
            if not size.symbol or size.symbol in self.lengths:
                differs = apply(lambda a, b: ~call("equal", a, b), node, constant(size))
                checks.append(Check(differs, f"an input's extent must be {size}, but is not"))
        for name, (low, high) in self.dims.items():
            own = self.sizes.get(name)
            if isinstance(own, Size) and own.symbol not in self.lengths and not low <= own.low <= own.high <= high:
                checks.append(_within(constant(own), low, high, f"the dimension {name!r}"))
        return given, checks

    def states(self, tied: Mapping[str, tuple[Node, Node]]) -> tuple[list[State], list[Check]]:
        """Takes each state's Input and its update. The states of their lengths come last."""
        states, later = [], dict[Symbol, int]()
        for name, (node, update) in tied.items():
            fits = (node.dtype, node.rank) == (update.dtype, update.rank)
            for old, new in zip(node.shape, update.shape, strict=False):
                if isinstance(old, Size) and old.symbol not in self.lengths:
                    raise InputError(
                        f"the state {name!r} shares the dimension {old} with an input; tie that too, or fix the size"
                    )
                fits &= new == (later.setdefault(old.symbol, new) if isinstance(old, Size) and old.symbol else old)
            if not fits:
                before, after = (describe(x.dtype, x.shape) for x in (node, update))
                raise InputError(f"the state {name!r} is {before}, but a run would make it {after}")
            zeros = np.broadcast_to(np.zeros((), node.dtype), [0 if is_open(n) else n for n in node.shape])
            states.append(State(node, update, zeros))
        checks = []
        for symbol, size in later.items():
            states.append(State(symbol.source, constant(size, INT32), np.zeros((), INT32)))
            if highest(size) > symbol.high:
                reason = f"the state is full: its dimension {symbol.name!r} would be above {symbol.high}; reset it"
                checks.append(Check(apply("less", symbol.high, constant(size)), reason))
        return states, checks


def _within(x: Node, low: int, high: int, title: str) -> Check:
    return Check(apply(lambda n: (n < low) | (n > high), x), f"{title} is not within {low} to {high}")
