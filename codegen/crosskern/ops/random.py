"""Random tensors, from the counter-based generator Philox 4x32-10 (Salmon et al., SC 2011).

An element is a pure function of the seed in the state, of its layer, of the trips of the loops around it and of its
position. So neither the target nor the threads matter, and a pass may move or repeat a draw like any other node.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from crosskern.errors import NotSupported
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType, carrier
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node, Source, State, current_sources
from crosskern.ir.index import Index, clamp, dense_strides
from crosskern.ir.seeds import Seed
from crosskern.ir.sizes import highest
from crosskern.ops.basic import Operand, apply, as_shape, cast, compute, constant, counting
from crosskern.ops.checks import reject
from crosskern.ops.control import current_trips
from crosskern.ops.indexing import running
from crosskern.ops.movement import take
from crosskern.ops.precision import narrowed, widened
from crosskern.ops.reductions import along, reduce
from crosskern.ops.sorting import top_k

Words: TypeAlias = Sequence[Expr]  # of int32, the lowest first

_MULTIPLIERS, _KEY_STEPS = np.array([[0xD2511F53, 0xCD9E8D57], [0x9E3779B9, 0xBB67AE85]], UINT32).view(INT32).tolist()
# Odd, so that the seed repeats only after 2^64 runs, and large, so that small seeds are very many runs apart.
_STRIDE = 0xD1342543DE82EF95


@dataclass
class Generator:
    """The seed of one model, and how many tensors each of its layers has drawn."""

    seed: Node = field(default_factory=lambda: Node(Seed(), (), (), UINT64, ()))
    draws: Counter[tuple[Source, ...]] = field(default_factory=Counter)

    @property
    def state(self) -> State:
        return State(self.seed, apply("add", self.seed, _STRIDE), np.zeros((), UINT64))


_generator: ContextVar[Generator | None] = ContextVar("generator", default=None)


@contextmanager
def drawing_from(generator: Generator) -> Iterator[None]:
    token = _generator.set(generator)
    try:
        yield
    finally:
        _generator.reset(token)


def draw_count() -> int:
    """How many random tensors have been made. Whoever caches a conversion must not if this grows."""
    return generator.draws.total() if (generator := _generator.get()) else 0


def philox(counter: Words, key: Words) -> Words:
    """Four random words, from a counter of four and a key of two."""
    a, b, c, d = counter
    for _ in range(10):
        upper_a, upper_c = (call("upper_product", x, factor) for x, factor in zip((a, c), _MULTIPLIERS, strict=True))
        mixed_c, mixed_a = call("bit_xor", upper_c, b), call("bit_xor", upper_a, d)
        b, d = c * _MULTIPLIERS[1], a * _MULTIPLIERS[0]
        a, c = call("bit_xor", mixed_c, key[0]), call("bit_xor", mixed_a, key[1])
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return a, b, c, d


def halves(x: Node) -> list[Node]:
    """The two words of a uint64."""
    return [cast(x, INT32), apply(lambda v: expr.cast(v / 2**32, INT32), x)]


def joined(low: Expr, high: Expr) -> Expr:
    """The uint64 of two words."""
    low, high = (expr.cast(expr.cast(word, UINT32), UINT64) for word in (low, high))
    return high * 2**32 + low


def by_position(shape: Sequence[int], body: Callable[..., Expr], *scalars: Node) -> Node:
    """The tensor whose element is `body(position, *scalars)`, for its int32 position in the flattened tensor."""
    shape = as_shape(shape)
    # An index itself has no vector form, but a load from a row of them has.
    rows = [along(counting(extent, INT32), axis, len(shape)) for axis, extent in enumerate(shape)]

    def element(*operands: Expr) -> Expr:
        terms = (i * stride for i, stride in zip(operands, dense_strides(shape), strict=False))
        return body(sum(terms, expr.const(0, INT32)), *operands[len(rows) :])

    return apply(element, *rows, *scalars)


def draw(shape: Sequence[int], value: Callable[[Words], Expr], seed: Hashable = None) -> Node:
    """A tensor of `value(words)`, with four new words for each element.

    `seed` is the layer's own. It stands for the layer's name, so layers with the same seed draw the same words.
    """
    generator, sources = _generator.get() or Generator(), current_sources()
    generator.draws[sources] += 1
    identity = [(x.layer, x.tensor) for x in sources] if seed is None else seed
    stream = hashlib.sha256(repr((identity, generator.draws[sources])).encode()).digest()
    trips, tag = constant(np.frombuffer(stream, "<u8")[0]), expr.const(np.frombuffer(stream, "<i4")[2], INT32)
    for trip in current_trips():
        trips = apply(lambda outer, own: outer * _STRIDE + expr.cast(own, UINT64), trips, constant(trip))

    def element(position: Expr, *words: Expr) -> Expr:
        return value(philox((position, tag, *words[:2]), words[2:]))

    return by_position(shape, element, *halves(trips), *halves(generator.seed))


def _fraction(words: Words, dtype: DType) -> Expr:
    """From two words, a float32 or float64 that is at least 0 and below 1."""
    if dtype == FLOAT32:
        return expr.cast(words[0] & (2**24 - 1), dtype) * 2.0**-24
    return (expr.cast(words[0] & (2**26 - 1), dtype) * 2.0**-26 + expr.cast(words[1] & (2**27 - 1), dtype)) * 2.0**-27


def _exponential(words: Words, dtype: DType) -> Expr:
    """Finite and above 0. Small fractions keep all 31 bits, which lets the tail reach 22."""
    if dtype == FLOAT32:
        fraction = (expr.cast(words[0] & (2**31 - 1), dtype) + 0.5) * 2.0**-31
    else:
        fraction = _fraction(words, dtype) + 2.0**-54
    return -call("log", call("min", fraction, 1 - float(np.finfo(dtype).epsneg)))


def _computed_in(dtype: DType) -> DType:
    if (wide := carrier(dtype)) not in (FLOAT32, FLOAT64):
        raise NotSupported(f"this distribution gives floats, not {dtype}")
    return wide


def uniform(shape: Sequence[int], dtype: DType, low: float = 0.0, high: float = 1.0, seed: Hashable = None) -> Node:
    """Floats from `low` to just below `high`, which rounding could otherwise reach."""
    wide, (first, end) = _computed_in(dtype), np.array([low, high]).astype(dtype)
    least, most = sorted(map(float, (first, np.nextafter(end, first))))

    def value(words: Words) -> Expr:
        share = _fraction(words, wide)
        return call("min", call("max", (1 - share) * low + share * high, least), most)

    return narrowed(draw(shape, value, seed), dtype)


def normal(
    shape: Sequence[int], dtype: DType, mean: Operand = 0.0, deviation: Operand = 1.0, seed: Hashable = None
) -> Node:
    """By the method of Box and Muller."""
    wide = _computed_in(dtype)

    def value(words: Words) -> Expr:
        return call("sqrt", _exponential(words, wide) * 2) * call("cos", _fraction(words[2:], wide) * math.tau)

    parameters = (cast(x, wide) if isinstance(x, Node) else x for x in (deviation, mean))
    return narrowed(apply(lambda z, scale, shift: z * scale + shift, draw(shape, value, seed), *parameters), dtype)


def exponential(shape: Sequence[int], dtype: DType) -> Node:
    """With a mean of 1, in float32 or float64, whichever holds that type."""
    return draw(shape, lambda words: _exponential(words, _computed_in(dtype)))


def integers(shape: Sequence[int], low: Node, high: Node, seed: Hashable = None) -> Node:
    """From `low` to below `high`, in their type. A remainder of 64 bits is uneven by the range over 2^64."""
    reject(apply("less_equal", high, low), "its range of integers is empty")

    def value(bits: Expr, first: Expr, end: Expr) -> Expr:
        start = expr.cast(first, UINT64)
        return expr.cast(start + call("fmod", bits, expr.cast(end, UINT64) - start), low.dtype)

    return apply(value, draw(shape, lambda words: joined(*words[:2]), seed), low, high)


def bernoulli(shape: Sequence[int], probability: Node, seed: Hashable = None) -> Node:
    """Booleans that are true with this probability."""
    probability = widened(probability)
    wide = _computed_in(probability.dtype)
    return apply("less", draw(shape, lambda words: _fraction(words, wide), seed), probability)


def dropout(x: Node, ratio: Node, seed: Hashable = None) -> list[Node]:
    """Zeroes that share of `x`, and scales the rest to keep the mean. Also returns the mask of what is kept."""
    share = apply(lambda dropped: 1 - dropped, cast(ratio, carrier(x.dtype)))
    is_kept = bernoulli(x.shape, share, seed)
    scaled = apply(lambda v, kept, p: v * select(kept, 1 / p, 0), widened(x), is_kept, share)
    return [narrowed(scaled, x.dtype), is_kept]


def _check_sums(sums: Node) -> None:
    reject(apply(lambda n: ~((n > 0) & (n < math.inf)), sums), "a row's probabilities have no finite, positive sum")


def distinct(weights: Node, count: int) -> Node:
    """`categorical` without replacement: each class waits an exponential time over its weight, and the first win."""
    _check_sums(reduce("add", weights, [1]))
    return top_k(apply("divide", weights, exponential(weights.shape, weights.dtype)), count, 1, True)[1]


def categorical(weights: Node, count: int, seed: Hashable = None) -> Node:
    """For each row of a matrix, `count` int64 positions in it, each as likely as its share of the row's sum."""
    rows, classes = weights.shape
    totals = running("add", cast(weights, FLOAT64), 1, False, False)  # float32 would lose the rare classes
    sums = take(totals, {1: slice(classes - 1, None)})
    _check_sums(sums)
    marks = apply("multiply", draw((rows, count), lambda words: _fraction(words, FLOAT64), seed), sums)

    def position(row: Index, n: Index) -> Expr:
        """Finds by bisection how many of the running totals are at most the mark."""
        found = expr.const(0, INT32)
        for bit in reversed(range((highest(classes) - 1).bit_length())):
            is_beyond = totals.at(row, clamp(found + (2**bit - 1), classes)) <= marks.at(row, n)
            found = select(is_beyond, found + 2**bit, found)
        return expr.cast(found, INT64)

    return compute((rows, count), position)


def from_logits(logits: Node, count: int, seed: Hashable = None) -> Node:
    """`categorical`, for the logarithms of the weights."""
    logits = widened(logits)
    weights = apply(lambda v, most: call("exp", v - most), logits, reduce("max", logits, [1], True))
    return categorical(weights, count, seed)
