"""ONNX's operators that count equal values: Unique, and TfIdfVectorizer on integers."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import Converter, refuse_setting, require
from crosskern.ir.dtypes import FLOAT32, INT32, INT64, Array
from crosskern.ir.expr import Expr, call, const, select
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, clamp
from crosskern.ir.sizes import highest, maximum
from crosskern.ops.basic import apply, broadcast, cast, compute, constant, reshape, with_rank
from crosskern.ops.indexing import positions, scatter
from crosskern.ops.movement import concat, move_axis, pick
from crosskern.ops.unique import unique_rows


def _unique(x: Node, *, axis: int | None = None, sorted: int = 1) -> list[Node]:
    x, axis = (reshape(x, [x.size]), 0) if axis is None else (x, axis)
    found = unique_rows(move_axis(x, axis, 0), bool(sorted))
    return [pick(x, found.firsts, axis), *found]


def _tf_idf_vectorizer(
    x: Node,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Node:
    require("mode", mode, "TF", "IDF", "TFIDF")
    if pool_strings:
        refuse_setting("strings are not supported; number the words, and list those numbers in pool_int64s")
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise InputError(f"no n-gram has {min_gram_length} to {max_gram_length} words and {max_skip_count} skips")
    rows, width = with_rank(cast(x, INT64), 2), max(ngram_indexes) + 1
    pools = [pool.reshape(-1, n) for n, pool in enumerate(np.split(np.array(pool_int64s, INT64), ngram_counts[1:]), 1)]
    if sum(map(len, pools)) != len(ngram_indexes) or min(ngram_indexes) < 0:
        raise InputError("its ngram_indexes do not give a position for each n-gram")
    places = np.split(np.array(ngram_indexes), np.cumsum([len(pool) for pool in pools[:-1]], dtype=INT64))
    found = [
        _looked_up(rows, pool, own, skip + 1)
        for n, (pool, own) in enumerate(zip(pools, places, strict=True), 1)
        if min_gram_length <= n <= max_gram_length and len(pool)
        for skip in range(min(max_skip_count, highest(rows.shape[1])) + 1 if n > 1 else 1)
    ]
    counts = broadcast(constant(0, FLOAT32), (rows.shape[0] * width, 1))
    if found:
        hits = apply(lambda n, row: select(n < 0, n, row * width + n), concat(found, 1), positions(rows, 0))
        counts = scatter(counts, reshape(hits, [hits.size]), broadcast(constant(1, FLOAT32), (hits.size, 1)), "add")
    counts = reshape(apply("min", counts, 1) if mode == "IDF" else counts, (*x.shape[:-1], width))
    return apply("multiply", counts, _by_position(weights, ngram_indexes)) if weights and mode != "TF" else counts


def _by_position(weights: Sequence[float], places: Sequence[int]) -> Node:
    """Moves each n-gram's weight to that n-gram's position in the result."""
    placed = np.zeros(max(places) + 1, FLOAT32)
    placed[[*places]] = weights
    if not np.array_equal(placed[[*places]], np.array(weights, FLOAT32)):
        raise NotSupported("n-grams that share a position in the result must have one weight")
    return constant(placed)


def _looked_up(rows: Node, pool: Array, places: Array, step: int) -> Node:
    """For the n-gram that starts at each position, its entry in `places`, or -1. It is found by bisection."""
    (count, size), order = pool.shape, np.lexsort(pool.T[::-1])
    grams, entries = constant(pool[order]), constant(places[order], INT64)

    def element(row: Index, start: Index) -> Expr:
        words = [rows.at(row, clamp(start + k * step, rows.shape[1])) for k in range(size)]

        def pairs(n: Expr) -> list[tuple[Expr, Expr]]:
            return [(grams.at(clamp(n, count), k), word) for k, word in enumerate(words)]

        last = const(0, INT32)  # the last n-gram that is not above the words
        for bit in reversed(range((count - 1).bit_length())):
            *leading, (a, b) = pairs(last + 2**bit)
            fits = reduce(lambda rest, p: (p[0] < p[1]) | call("equal", *p) & rest, reversed(leading), a <= b)
            last = select(fits, last + 2**bit, last)
        is_hit = reduce(Expr.__and__, (call("equal", *pair) for pair in pairs(last)))
        return select(is_hit, entries.at(clamp(last, count)), -1)

    shape = rows.shape[0], maximum(rows.shape[1] - (size - 1) * step, 0)
    return compute(shape, element) if shape[1] else broadcast(constant(-1, INT64), shape)


CONVERTERS: dict[str, Converter] = {"TfIdfVectorizer": _tf_idf_vectorizer, "Unique": _unique}
