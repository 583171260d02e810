"""Non-maximum suppression, unrolled: each step picks the best box that is left, and scores the others anew."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import INT32
from crosskern.ir.expr import Expr, call, cast, select
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, constant, reshape
from crosskern.ops.functions import relu
from crosskern.ops.movement import concat, pick
from crosskern.ops.reductions import reduce
from crosskern.ops.unrolling import MAX_STEPS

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
    per_class: int = MAX_STEPS,
) -> Picks:
    """`corners` are the vectors of the top, left, bottom and right edges, and `scores` is `[classes, boxes]`.

    `rescore` takes the score of a box in the pick's class, its overlap with the pick, and whether it is the pick.
    Of equal scores the lowest class wins, and then the first box.
    """
    if not 0 < count <= MAX_STEPS:
        raise InputError(f"it picks {count} boxes, and only 1 to {MAX_STEPS} are supported")
    classes, boxes = scores.shape
    places = constant(np.arange(scores.size).reshape(scores.shape), INT32)
    rows, taken = constant(np.arange(classes)[:, None], INT32), constant(np.zeros((classes, 1)), INT32)
    steps = []
    for _ in range(count):
        best = reduce("max", scores, [0, 1])
        equals = apply(lambda s, top, n: select(call("equal", s, top), n, places.size), scores, best, places)
        place = reduce("min", equals, [0, 1])
        box, label = apply("fmod", place, boxes), apply("divide", place, boxes)
        steps.append((box, label, best))
        overlap = apply(_overlap, *corners, *(pick(edge, box, 0) for edge in corners))
        changed = apply(lambda s, o, n, pick: rescore(s, o, call("equal", n, pick)), scores, overlap, places, place)
        is_rival = apply("equal", rows, label)
        scores = apply(select, is_rival, changed, scores) if classes > 1 else changed
        if per_class < count:
            taken = apply(lambda n, more: n + cast(more, INT32), taken, is_rival)
            scores = apply(lambda s, n: select(n < per_class, s, GONE), scores, taken)
    return Picks(*(reshape(concat(part, 0), [count]) for part in zip(*steps, strict=True)))


def _overlap(*edges: Expr) -> Expr:
    """Intersection over union, which is 0 if a box is empty."""
    a, b = edges[:4], edges[4:]
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    height, width = (relu(call("min", a[n + 2], b[n + 2]) - call("max", a[n], b[n])) for n in range(2))
    shared = height * width
    return select((first <= 0) | (second <= 0), 0, shared / (first + second - shared))
