"""TensorFlow's random operators. The stateless ones are functions of their operands, and give TensorFlow's values."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from crosskern.errors import InputError
from crosskern.importers.model import Converter, require
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, INT32, INT64, UINT32, UINT64, DType
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops import random
from crosskern.ops.basic import apply, cast, constant, known, known_ints, reshape
from crosskern.ops.checks import reject
from crosskern.ops.indexing import columns
from crosskern.ops.movement import stack
from crosskern.ops.random import Words, halves, joined, philox

_PHILOX, _AUTOMATIC = 1, 3  # the algorithms; on a CPU, the second means the first
_SCRAMBLING_KEY = (0x3EC8F720, 0x02461E29)


def _own(seed: int, seed2: int) -> tuple[int, int] | None:
    return (seed, seed2) if seed or seed2 else None


def uniform(shape: Node, *, dtype: DType = FLOAT32, seed: int = 0, seed2: int = 0) -> Node:
    return random.uniform(known_ints(shape, "shape"), dtype, seed=_own(seed, seed2))


def normal(shape: Node, *, dtype: DType = FLOAT32, seed: int = 0, seed2: int = 0) -> Node:
    return random.normal(known_ints(shape, "shape"), dtype, seed=_own(seed, seed2))


def _integers(shape: Node, low: Node, high: Node, *, seed: int = 0, seed2: int = 0) -> Node:
    return random.integers(known_ints(shape, "shape"), low, high, _own(seed, seed2))


def multinomial(logits: Node, count: Node, *, output_dtype: DType = INT64, seed: int = 0, seed2: int = 0) -> Node:
    """A logit that is not finite is never drawn."""
    finite = apply(lambda v: select(call("abs", v) < math.inf, v, -math.inf), logits)
    return cast(random.from_logits(finite, known(count, "number of samples").item(), _own(seed, seed2)), output_dtype)


def _key_and_counter(seed: Node) -> list[Node]:
    """Scrambles a seed of two integers with one block of Philox."""
    if seed.shape != (2,):
        raise InputError(f"its seed must be two integers, not {seed}")
    words = [word for part in columns(cast(seed, UINT64)) for word in halves(part)]

    def half(first: int, *counter: Expr) -> Expr:
        return joined(*philox(counter, [expr.const(word, INT32) for word in _SCRAMBLING_KEY])[first : first + 2])

    key, upper = (apply(partial(half, first), *words) for first in (0, 2))
    return [reshape(key, [1]), stack([constant(0, UINT64), upper], 0)]


def _stream(shape: Node, key: Node, counter: Node, algorithm: Node, value: Callable[[Expr, Words], Expr]) -> Node:
    """Each block of four words gives four elements. `value` takes an element's place in its block, and the words."""
    require("its algorithm", known(algorithm, "algorithm").item(), _PHILOX, _AUTOMATIC)

    def is_below(a: Expr, b: Expr) -> Expr:
        return call("bit_xor", a, -(2**31)) < call("bit_xor", b, -(2**31))

    def element(position: Expr, *words: Expr) -> Expr:
        carry, advanced = call("shift_right", position, 2), []
        for word in words[2:]:
            advanced.append(word + carry)
            carry = expr.cast(is_below(advanced[-1], word), INT32)
        return value(position & 3, philox(advanced, words[:2]))

    parts = (columns(key)[0], *columns(counter)[:2])
    return random.by_position(known_ints(shape, "shape"), element, *(word for x in parts for word in halves(x)))


def _word(place: Expr, words: Sequence[Expr]) -> Expr:
    return select(place < 2, select(place < 1, words[0], words[1]), select(place < 3, words[2], words[3]))


def _fraction(word: Expr) -> Expr:
    return expr.cast(word & (2**23 - 1), FLOAT32) * 2.0**-23


def _stateless_uniform(shape: Node, key: Node, counter: Node, algorithm: Node, *, dtype: DType = FLOAT32) -> Node:
    require("dtype", dtype.name, "float32")
    return _stream(shape, key, counter, algorithm, lambda place, words: _fraction(_word(place, words)))


def _stateless_normal(shape: Node, key: Node, counter: Node, algorithm: Node, *, dtype: DType = FLOAT32) -> Node:
    require("dtype", dtype.name, "float32")

    def value(place: Expr, words: Words) -> Expr:
        first, second = (_fraction(select(place < 2, a, b)) for a, b in zip(words[:2], words[2:], strict=True))
        radius, angle = call("sqrt", call("log", call("max", first, 1e-7)) * -2), second * math.tau
        return radius * select((place & 1) < 1, call("sin", angle), call("cos", angle))

    return _stream(shape, key, counter, algorithm, value)


def _stateless_integers(shape: Node, key: Node, counter: Node, algorithm: Node, low: Node, high: Node) -> Node:
    require("the type of its bounds", low.dtype.name, "int32")
    reject(apply("less_equal", high, low), "its range of integers is empty")

    def value(word: Expr, first: Expr, end: Expr) -> Expr:
        return first + expr.cast(call("fmod", expr.cast(word, UINT32), expr.cast(end - first, UINT32)), INT32)

    return apply(value, _stream(shape, key, counter, algorithm, _word), low, high)


def _from_seed(converter: Callable[..., Node]) -> Converter:
    """The first version of a stateless operator, which scrambles its seed itself."""

    def older(shape: Node, seed: Node, *, dtype: DType = FLOAT32) -> Node:
        return converter(shape, *_key_and_counter(seed), constant(_PHILOX), dtype=dtype)

    return older


# These need the attribute `dtype`, which elsewhere only repeats the type of an operand.
TYPED: dict[str, Converter] = {
    "RandomStandardNormal": normal,
    "RandomUniform": uniform,
    "StatelessRandomNormal": _from_seed(_stateless_normal),
    "StatelessRandomNormalV2": _stateless_normal,
    "StatelessRandomUniform": _from_seed(_stateless_uniform),
    "StatelessRandomUniformV2": _stateless_uniform,
}
CONVERTERS: dict[str, Converter] = {
    **TYPED,
    "Multinomial": multinomial,
    "RandomUniformInt": _integers,
    "StatelessRandomGetAlg": lambda: constant(_PHILOX, INT32),
    "StatelessRandomGetKeyCounter": _key_and_counter,
    "StatelessRandomGetKeyCounterAlg": lambda seed: [*_key_and_counter(seed), constant(_PHILOX, INT32)],
    "StatelessRandomUniformIntV2": _stateless_integers,
}
