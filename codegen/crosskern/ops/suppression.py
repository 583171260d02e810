"""Non-maximum suppression: each trip of a loop picks the best box that is left, and scores the others anew."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from crosskern.errors import InputError
from crosskern.ir.dtypes import INT32, INT64
from crosskern.ir.expr import Expr, call, cast, select
from crosskern.ir.graph import Node
from crosskern.ir.sizes import minimum
from crosskern.ops.basic import apply, broadcast, constant, counting, reshape
from crosskern.ops.control import MAX_TRIPS, Trip, loop
from crosskern.ops.functions import relu
from crosskern.ops.indexing import coordinates, gather_nd
from crosskern.ops.movement import concat, pick, pick_elements, squeeze, take, transpose
from crosskern.ops.reductions import reduce

GONE = -math.inf  # the score of a box that is out of the running


class Picks(NamedTuple):
    """The selected boxes as vectors, best first. Once no box is left, the score is `GONE` and the rest is 0."""

    boxes: Node
    classes: Node
    scores: Node


def suppress(
    corners: Sequence[Node],
    scores: Node,
    count: int,
    rescore: Callable[[Expr, Expr, Expr], Expr],
    per_class: int = MAX_TRIPS,
) -> Picks:
    """`corners` are the vectors of the top, left, bottom and right edges, and `scores` is `[classes, boxes]`.

    `rescore` takes the score of a box in the pick's class, its overlap with the pick, and whether it is the pick.
    Of equal scores the lowest class wins, and then the first box.
    """
    if count < 1:
        raise InputError(f"it picks {count} boxes")
    classes, boxes = scores.shape
    places, rows = reshape(counting(scores.size, INT32), scores.shape), reshape(counting(classes, INT32), (-1, 1))

    def trip(_: int, carried: Sequence[Node]) -> Trip:
        scores, taken = carried
        best = reduce("max", scores, [0, 1])
        equals = apply(lambda s, top, n: select(call("equal", s, top), n, places.size), scores, best, places)
        place = reduce("min", equals, [0, 1])
        box, label = apply("fmod", place, boxes), apply("divide", place, boxes)
        overlap = apply(_overlap, *corners, *(pick(edge, box, 0) for edge in corners))
        changed = apply(lambda s, o, n, pick: rescore(s, o, call("equal", n, pick)), scores, overlap, places, place)
        is_rival = apply("equal", rows, label)
        scores = apply(select, is_rival, changed, scores) if classes != 1 else changed
        if per_class < count:
            taken = apply(lambda n, more: n + cast(more, INT32), taken, is_rival)
            scores = apply(lambda s, n: select(n < per_class, s, GONE), scores, taken)
        return Trip([scores, taken], [box, label, best])

    stacks = loop(trip, [scores, broadcast(constant(0, INT32), (classes, 1))], count).stacks
    return Picks(*(reshape(x, [count]) for x in stacks))


def suppress_each(corners: Sequence[Node], scores: Node, most: int, threshold: Node) -> Node:
    """Suppresses in each class apart. `scores` is `[images, classes, boxes]`, and `corners` broadcast to that.

    Returns a row of image, class and box for each pick, in that order and then best first.
    """
    boxes = scores.shape[-1]
    places = counting(boxes, INT32)

    def is_left(scores: Node) -> Node:
        return apply("less", GONE, reduce("max", scores, range(3), keep=False))

    def trip(_: int, carried: Sequence[Node]) -> Trip:
        (scores,) = carried
        best = reduce("max", scores, [2])
        box = reduce("min", apply(lambda s, top, n: select(call("equal", s, top), n, boxes), scores, best, places), [2])
        picked = (pick_elements(broadcast(edge, scores.shape), box, 2) for edge in corners)
        is_gone = apply(
            lambda o, limit, n, pick: (o > limit) | call("equal", n, pick),
            apply(_overlap, *corners, *picked),
            threshold,
            places,
            box,
        )
        scores = apply(select, is_gone, GONE, scores)
        return Trip([scores], [apply(lambda top, n: select(top > GONE, n, -1), best, box)], is_left(scores))

    (picks,) = loop(trip, [scores], minimum(most, boxes), is_left(scores)).stacks
    picks = transpose(squeeze(picks, [3]), (1, 2, 0))
    found = coordinates(apply("less_equal", 0, picks))
    box = apply(lambda n: cast(n, INT64), gather_nd(picks, found, wraps=False))
    return concat([take(found, {1: slice(2)}), reshape(box, (-1, 1))], 1)


def _overlap(*edges: Expr) -> Expr:
    """Intersection over union, which is 0 if a box is empty."""
    a, b = edges[:4], edges[4:]
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    height, width = (relu(call("min", a[n + 2], b[n + 2]) - call("max", a[n], b[n])) for n in range(2))
    shared = height * width
    return select((first <= 0) | (second <= 0), 0, shared / (first + second - shared))
