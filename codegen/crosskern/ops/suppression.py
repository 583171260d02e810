"""Non-maximum suppression. Boxes are given as `corners`: their top, left, bottom and right edges, each a tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import FLOAT32, INT32, Array
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Routine
from crosskern.ir.sizes import agreed, highest, maximum, minimum
from crosskern.ops.basic import apply, broadcast, cast, constant, counting, cut, reshape
from crosskern.ops.control import Trip, loop
from crosskern.ops.functions import relu
from crosskern.ops.indexing import columns
from crosskern.ops.movement import pad, pick, pick_elements, stack
from crosskern.ops.reductions import reduce
from crosskern.ops.routines import routine
from crosskern.ops.sorting import top_k

GONE = -math.inf  # the score of a box that is out of the running


class Picks(NamedTuple):
    """The selected boxes along the last axis, best first. After the last one, the score is `GONE`."""

    boxes: Node
    classes: Node
    scores: Node

    @property
    def found(self) -> Node:
        """How many boxes there are."""
        return reduce("add", cast(apply("less", GONE, self.scores), INT32), [-1], keep=False)

    def or_zero(self, values: Node) -> Node:
        """Clears what follows the last box."""
        return apply(lambda value, score: select(score > GONE, value, 0), values, self.scores)


def corners_of(boxes: Node) -> list[Node]:
    """Of boxes whose last axis has any two opposite corners."""
    a, b, c, d = columns(boxes)
    return [apply(op, *ends) for op in ("min", "max") for ends in ((a, c), (b, d))]


def suppress_each(corners: Sequence[Node], scores: Node, most: int, least: Node, overlap: Node) -> Node:
    """For each row of `[images, classes, boxes]`, up to `most` boxes that score above `least`, best first, and then -1.

    A box is dropped if its intersection over union with a better one exceeds `overlap`, which is not negative. Of equal
    scores the first box wins. The edges have the shape of the scores, or a single class.
    """
    images, classes, boxes = scores.shape
    most, is_shared = minimum(most, boxes), corners[0].shape[1] == 1
    sizes = images * classes, classes if is_shared else 1, boxes, most
    needed = images, 1 if is_shared else classes, boxes
    if any(agreed(*pair) is None for pair in zip(corners[0].shape, needed, strict=True)):
        raise InputError(f"scores of {list(scores.shape)} do not fit boxes of {list(corners[0].shape)}")
    edges = stack([cut(edge, needed) for edge in corners], 3)
    work = 4096 + 16 * highest(boxes) + 20 * highest(most)
    kind = Routine("suppress", "suppress.h", sizes, _suppressed, lambda lanes: work + 20 * lanes)
    operands = [cast(x, FLOAT32) for x in (edges, scores, least, overlap)]
    return routine(kind, operands, (images, classes, most), INT32)


def _suppressed(rows: int, sharing: int, boxes: int, most: int, *operands: Array) -> Array:
    edges, scores, least, overlap = operands
    picks = np.full((rows, most), -1)
    for row, own in enumerate(scores.reshape(rows, boxes)):
        lows, highs = edges.reshape(-1, boxes, 4)[row // sharing].T.reshape(2, 2, boxes)
        areas, order = np.prod(highs - lows, 0), np.argsort(-own, stable=True)
        left = order[own[order] > least.item()]
        for count in range(most):
            if not left.size:
                break
            best, left = left[:1], left[1:]
            sides = np.minimum(highs[:, left], highs[:, best]) - np.maximum(lows[:, left], lows[:, best])
            shared, are_real = np.prod(np.maximum(sides, 0), 0), (areas[left] > 0) & (areas[best] > 0)
            left = left[~(are_real & (shared / (areas[left] + areas[best] - shared) > overlap.item()))]
            picks[row, count] = best[0]
    return picks


def best_of_all_classes(picks: Node, scores: Node, count: int) -> Picks:
    """The `count` best of what `suppress_each` picked in each image. Of equal scores the lowest class wins."""
    images, classes, most = picks.shape
    own = apply(lambda box, score: select(box < 0, GONE, score), picks, pick_elements(scores, picks, 2))
    spare = [(0, 0), (0, maximum(count - classes * most, 0))]
    best, places = top_k(pad(reshape(own, (images, classes * most)), spare, GONE), count, 1, largest=True)
    boxes = pick_elements(reshape(picks, (images, classes * most)), places, 1)
    return Picks(boxes, apply("divide", cast(places, INT32), constant(most, INT32)), best)


def suppress_softly(corners: Sequence[Node], scores: Node, count: int, least: Node, sigma: float) -> Picks:
    """Picks the best of the scores above `least`, `count` times. Each pick lowers the scores that overlap it."""
    scores = apply(_above, broadcast(scores, corners[0].shape), least)
    corners, places = [cut(edge, scores.shape) for edge in corners], counting(scores.size, INT32)

    def rescore(score: Expr, overlap: Expr, is_pick: Expr, least: Expr) -> Expr:
        return select(is_pick, GONE, _above(score * call("exp", -0.5 / sigma * overlap * overlap), least))

    def trip(_: int, carried: Sequence[Node]) -> Trip:
        (scores,) = carried
        best = reduce("max", scores, [0])
        equals = apply(lambda s, top, n: select(call("equal", s, top), n, places.size), scores, best, places)
        box = reduce("min", equals, [0])
        overlap = apply(_overlap, *corners, *(pick(edge, box, 0) for edge in corners))
        return Trip([apply(rescore, scores, overlap, apply("equal", places, box), least)], [box, best])

    boxes, best = (reshape(x, [count]) for x in loop(trip, [scores], count).stacks)
    return Picks(boxes, broadcast(constant(0, INT32), [count]), best)


def _above(score: Expr, least: Expr) -> Expr:
    return select(score > least, score, GONE)


def _overlap(*edges: Expr) -> Expr:
    """Intersection over union, which is 0 if a box is empty."""
    a, b = edges[:4], edges[4:]
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    height, width = (relu(call("min", a[n + 2], b[n + 2]) - call("max", a[n], b[n])) for n in range(2))
    shared = height * width
    return select((first <= 0) | (second <= 0), 0, shared / (first + second - shared))
