"""The distinct rows of a tensor. How many there are is an open size."""

import math
from typing import NamedTuple

from crosskern.ir.dtypes import INT64
from crosskern.ir.expr import call, select
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, cast, counting, reshape
from crosskern.ops.indexing import columns, running, true_positions
from crosskern.ops.movement import pick
from crosskern.ops.precision import widened
from crosskern.ops.reductions import reduce
from crosskern.ops.sorting import top_k


class Unique(NamedTuple):
    firsts: Node  # where each distinct row first occurs
    inverse: Node  # for each row, its position among the distinct ones
    counts: Node


def unique_rows(x: Node, is_sorted: bool) -> Unique:
    """The rows come in lexicographic order, or else in that of their first occurrence. No NaN equals another."""
    count = x.shape[0]
    rows, places = reshape(widened(x), (count, math.prod(x.shape[1:]))), counting(count, INT64)
    order = places
    for column in reversed(columns(rows)):  # the sort is stable, so the last one decides and the others break ties
        order = pick(order, _sorting_order(pick(column, order, 0)), 0)
    ordered = pick(rows, order, 0)
    differs = apply(lambda a, b: ~call("equal", a, b), ordered, pick(ordered, apply("subtract", places, 1), 0))
    is_new = apply(lambda other, n: other | (n < 1), reduce("max", differs, [1], keep=False), places)
    starts = true_positions(is_new)
    groups = apply("subtract", running("add", cast(is_new, INT64), 0, False, False), 1)
    following = apply("add", counting(starts.size, INT64), 1)
    ends = apply(lambda n, start: select(n < starts.size, start, count), following, pick(starts, following, 0))
    found = Unique(pick(order, starts, 0), pick(groups, _sorting_order(order), 0), apply("subtract", ends, starts))
    if is_sorted:
        return found
    by_time = _sorting_order(found.firsts)
    return Unique(
        pick(found.firsts, by_time, 0), pick(_sorting_order(by_time), found.inverse, 0), pick(found.counts, by_time, 0)
    )


def _sorting_order(x: Node) -> Node:
    return top_k(x, x.size, 0, largest=False)[1]
