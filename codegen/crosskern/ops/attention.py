"""Scaled dot-product attention, for all formats. Tensors are `[..., heads, positions, features]`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import BOOL, FLOAT32, INT32, DType
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, cast, constant, counting, reshape
from crosskern.ops.linear import matmul
from crosskern.ops.movement import concat, matrix_transpose, repeat, stack, take, transpose
from crosskern.ops.precision import narrowed, widened
from crosskern.ops.reductions import reduce, rounded_softmax


class Band(NamedTuple):
    """A causal or sliding-window mask: query `i` sees the keys from `i + offset - before` to `i + offset + after`."""

    before: int | None = None  # None is no bound, and one of the two must be given
    after: int | None = None
    offset: Node | int = 0  # a node broadcasts against the scores


CAUSAL = Band(after=0)


class Attention(NamedTuple):
    """The result, and the stages before it, which are `[..., heads, queries, keys]`."""

    output: Node
    scores: Node
    capped_scores: Node
    masked_scores: Node
    weights: Node


def split_heads(x: Node, heads: int) -> Node:
    """Turns `[batch, positions, heads * features]` into `[batch, heads, positions, features]`."""
    return transpose(reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3))


def merge_heads(x: Node) -> Node:
    """The inverse of `split_heads`."""
    return reshape(transpose(x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def rotated(x: Node, cosines: Node, sines: Node, is_interleaved: bool) -> Node:
    """A rotary embedding: it turns as many pairs of features as there are angles. They are neighbours, or halves."""
    count = cosines.shape[-1]
    if 2 * count > x.shape[-1]:
        raise InputError(f"its {count} angles are too many for heads of {x.shape[-1]} features")
    halves = (
        (slice(0, 2 * count, 2), slice(1, 2 * count, 2)) if is_interleaved else (slice(count), slice(count, 2 * count))
    )
    operands = *(take(x, {-1: half}) for half in halves), cosines, sines
    pairs = [apply(lambda a, b, c, s: a * c - b * s, *operands), apply(lambda a, b, c, s: a * s + b * c, *operands)]
    turned = [reshape(stack(pairs, -1), (*x.shape[:-1], 2 * count))] if is_interleaved else pairs
    return concat([*turned, take(x, {-1: slice(2 * count, None)})], -1)


def attention(
    query: Node,
    key: Node,
    value: Node,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    masks: Sequence[Node] = (),
    band: Band | None = None,
    masks_are_added: bool = False,
    softmax_dtype: DType | None = None,
) -> Attention:
    """Computes `softmax(mask(softcap(scale * query @ key.T))) @ value`.

    The default `scale` is one over the root of the number of features. A boolean mask is true where a query sees a key,
    and any other mask is added to the scores. A query that sees no key gives zeros. Keys and values may have fewer
    heads than the queries, and each then serves a group of neighbouring heads. With a narrow float as the type of
    `query`, each stage is computed in float32 and rounded to that type.

    `masks_are_added` is ONNX's rule, which matters only for scores that are not finite. Boolean masks and the band are
    added as 0 or -inf too, so they hide no NaN, and the masks alone decide whether a query sees no key.
    """
    dtype = query.dtype

    def rounded(body: Callable[..., Expr] | str, *operands: Node) -> Node:
        return narrowed(apply(body, *map(widened, operands)), dtype)

    key, value = (widened(_with_heads_of(query, x)) for x in (key, value))
    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = capped = narrowed(apply("multiply", matmul(widened(query), matrix_transpose(key)), factor), dtype)
    if softcap:
        cap = constant(softcap, dtype)
        capped = rounded("multiply", rounded("tanh", rounded("divide", scores, cap)), cap)

    masked, all_masks = capped, [*masks, _band_mask(band, *scores.shape[-2:])] if band else masks
    bias = (
        functools.reduce(functools.partial(rounded, "add"), [_as_bias(x, dtype) for x in all_masks])
        if all_masks
        else None
    )
    for mask in [bias] if bias and masks_are_added else all_masks:
        if mask.dtype == BOOL:
            masked = rounded(lambda is_seen, score: select(is_seen, score, -math.inf), mask, masked)
        else:
            masked = rounded("add", masked, cast(mask, dtype))

    weights = cast(rounded_softmax(masked if softmax_dtype is None else cast(masked, softmax_dtype), [-1]), dtype)
    if bias and (masks or _may_hide_a_row(bias)):
        peaks = _row_maxima(bias if masks_are_added else masked)
        weights = rounded(lambda weight, peak: select(call("equal", peak, -math.inf), 0, weight), weights, peaks)
    return Attention(narrowed(matmul(widened(weights), value), dtype), scores, capped, masked, weights)


def _with_heads_of(query: Node, x: Node) -> Node:
    """Repeats each head of `x` for its group of query heads. A single head broadcasts, which needs no copy."""
    if min(query.rank, x.rank) < 3 or 1 in (query.shape[-3], x.shape[-3]) or query.shape[-3] == x.shape[-3]:
        return x
    if query.shape[-3] % x.shape[-3]:
        raise InputError(
            f"its {query.shape[-3]} query heads are not a multiple of its {x.shape[-3]} key or value heads"
        )
    return repeat(x, x.rank - 3, query.shape[-3] // x.shape[-3])


def _as_bias(mask: Node, dtype: DType) -> Node:
    if mask.dtype == BOOL:
        mask = apply(select, mask, constant(0, FLOAT32), constant(-math.inf, FLOAT32))
    return cast(mask, dtype)


def _row_maxima(x: Node) -> Node:
    return reduce("max", widened(x), [-1]) if x.rank else x


def _may_hide_a_row(bias: Node) -> bool:
    return not bias.is_static or bool(np.isneginf(static_value(_row_maxima(bias))).any())


def _band_mask(band: Band, queries: int, keys: int) -> Node:
    def is_seen(distance: Expr, offset: Expr) -> Expr:
        ahead, tests = distance - offset, []
        if band.before is not None:
            tests.append(ahead >= -band.before)
        if band.after is not None:
            tests.append(ahead <= band.after)
        return functools.reduce(operator.and_, tests)

    distances = apply("subtract", counting(keys, INT32), reshape(counting(queries, INT32), (queries, 1)))
    return apply(is_seen, distances, cast(band.offset, INT32) if isinstance(band.offset, Node) else band.offset)
