"""Open sizes, against Python's integers for every value of their symbols."""

import itertools
import operator
from contextlib import suppress

import numpy as np
import pytest

from crosskern.ir.sizes import OpenSize, Symbol, highest, lowest, maximum, minimum, resolved, size_of

SYMBOLS = Symbol("a", 0, 9), Symbol("b", 2, 7)
POINTS = [*itertools.product(*(range(x.low, x.high + 1) for x in SYMBOLS))]
OPERATIONS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul)),
    (minimum, np.minimum),
    (maximum, np.maximum),
]


def formula(random, depth):
    """A size, and its value at each point."""
    if not depth or random.random() < 0.15:
        n = int(random.integers(-4, 9))
        return (
            (size_of(SYMBOLS[n % 2]), np.array(POINTS)[:, n % 2])
            if random.random() < 0.7
            else (n, np.full(len(POINTS), n))
        )
    size, values = formula(random, depth - 1)
    if random.random() < 0.3:
        divide, n = (operator.floordiv, operator.mod)[random.integers(2)], int(random.choice([-3, 2, 3, 4, 6]))
        return divide(size, n), divide(values, n)
    (of_sizes, of_values), (other, others) = OPERATIONS[random.integers(5)], formula(random, depth - 1)
    return of_sizes(size, other), of_values(values, others)


def test_a_size_never_gives_an_answer_that_is_wrong_for_some_value():
    random, answered = np.random.default_rng(0), 0
    for _ in range(300):
        size, values = formula(random, 3)
        assert [resolved(size, dict(zip(SYMBOLS, point, strict=True))) for point in POINTS] == values.tolist(), size
        assert lowest(size) <= values.min() and values.max() <= highest(size), size
        with suppress(OpenSize):
            assert {size < 3} == set((values < 3).tolist()), size
            answered += 1
    assert 30 < answered < 270


def test_code_that_needs_a_number_is_told_which_size_to_fix():
    with pytest.raises(OpenSize, match=r"in place of 2\*a\+1, where a is 0 to 9; fix that size"):
        range(2 * size_of(SYMBOLS[0]) + 1)
