"""Non-maximum suppression through a priority queue, which decides between equal scores as LiteRT's does."""

import heapq
import math
from dataclasses import dataclass, field

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import FLOAT32, INT32, Array
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Routine
from crosskern.ir.sizes import agreed, highest
from crosskern.ops.basic import broadcast, cast, constant, cut
from crosskern.ops.movement import pick, stack
from crosskern.ops.routines import routine
from crosskern.ops.suppression import GONE, Picks, corners_of

_MOST_BOXES = 2**24  # their positions share a tensor of float32 with the scores


def suppress_queued(boxes: Node, scores: Node, most: int, least: float, limit: float, sigma: float) -> Picks:
    """Up to `most` of the boxes that score above `least`. One is dropped if its overlap with a pick reaches `limit`.

    With a positive `sigma`, each smaller overlap lowers its score. An empty box is picked again and again.
    """
    if (count := agreed(boxes.shape[0], scores.size)) is None:
        raise InputError(f"scores of {list(scores.shape)} do not fit boxes of {list(boxes.shape)}")
    if highest(most) < 1 or highest(count) > _MOST_BOXES:
        raise InputError(f"it picks {most} of {count} boxes, but must pick at least 1, of at most {_MOST_BOXES:,}")
    settings = constant([least, limit, -0.5 / sigma if sigma > 0 else 0], FLOAT32)
    kind = Routine("suppress_queued", "suppress_queued.h", (count, most), _picks, lambda _: 12 * highest(count))
    operands = cut(stack(corners_of(boxes), 1), (count, 4)), cut(scores, (count,)), settings
    picks = routine(kind, operands, (2, most), FLOAT32)
    places, kept = (pick(picks, constant(row), 0) for row in range(2))
    return Picks(cast(places, INT32), broadcast(constant(0, INT32), [most]), kept)


def best_queued(scores: Node, k: int) -> Node:
    """The positions of the `k` highest float32 scores along the last axis, best first."""
    *rows, extent = scores.shape
    kind = Routine("best_queued", "suppress_queued.h", (math.prod(rows), extent, k), _best, lambda _: 12 * highest(k))
    return routine(kind, [scores], (*rows, k), INT32)


@dataclass(order=True)
class _Rival:
    """`heapq` moves equal entries as libstdc++ does, so only the score may order them."""

    key: np.float32  # the least is on top
    place: int = field(compare=False)
    compared: int = field(default=0, compare=False)  # with so many of the picks


def _best(rows: int, extent: int, k: int, scores: Array) -> Array:
    places = []
    for row in scores.reshape(rows, extent):
        rivals = [_Rival(score, place) for place, score in enumerate(row)]
        heapq.heapify(kept := rivals[:k])
        for rival in rivals[k:]:
            heapq.heappushpop(kept, rival)
        places.append([heapq.heappop(kept).place for _ in range(k)][::-1])
    return np.array(places)


def _picks(_: int, most: int, edges: Array, scores: Array, settings: Array) -> Array:
    (least, limit, decay), rivals, count = settings, list[_Rival](), 0
    for box in np.flatnonzero(scores > least).tolist():
        heapq.heappush(rivals, _Rival(-scores[box], box))
    picks, due = np.repeat(np.array([[0], [GONE]], FLOAT32), most, 1), min(most, len(rivals))
    while rivals and count < due:
        best = heapq.heappop(rivals)
        overlaps = _overlaps(edges[best.place], edges[picks[0, best.compared : count].astype(int)])[::-1]
        factors = np.exp(decay * overlaps * overlaps) if decay else ()
        steps = np.cumprod([-best.key, *factors], dtype=FLOAT32)
        if (steps > least).all() and not (overlaps >= limit).any():
            heapq.heappush(rivals, _Rival(-steps[-1], best.place, count))
            if steps[-1] == steps[0]:
                picks[:, count] = best.place, steps[0]
                count += 1
    return picks


def _overlaps(box: Array, others: Array) -> Array:
    own, areas = np.prod(box[2:] - box[:2]), np.prod(others[:, 2:] - others[:, :2], 1)
    shared = np.prod(np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0), 1)
    return np.asarray(np.divide(shared, own + areas - shared, out=0 * areas, where=(own > 0) & (areas > 0)))
