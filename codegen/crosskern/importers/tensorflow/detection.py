"""TensorFlow's non-maximum suppression."""

from functools import partial

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.model import Converter, require
from crosskern.ir.dtypes import FLOAT32, INT32
from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ir.sizes import highest, minimum
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, cast, constant, known, known_ints, length, reshape, with_rank
from crosskern.ops.checks import reject
from crosskern.ops.functions import clip
from crosskern.ops.indexing import columns
from crosskern.ops.suppression import GONE, Picks, best_of_all_classes, corners_of, suppress_each, suppress_softly


def _check(boxes: Node, overlap: Node) -> None:
    require("the type of its boxes", boxes.dtype.name, "float32")
    reject(apply(lambda limit: (limit < 0) | (limit > 1), overlap), "its iou_threshold is not within 0 to 1")


def _hard_picks(boxes: Node, scores: Node, most: int, least: Node, overlap: Node) -> Picks:
    edges = [with_rank(edge, 3) for edge in corners_of(boxes)]
    picks = reshape(suppress_each(edges, with_rank(scores, 3), most, least, overlap), [most])
    return Picks(picks, picks, apply(lambda n, score: select(n < 0, GONE, score), picks, mv.pick(scores, picks, 0)))


def _suppression(
    version: int,
    boxes: Node,
    scores: Node,
    size: Node,
    overlap: Node | None = None,
    least: Node | None = None,
    sigma: Node | None = None,
    *,
    iou_threshold: float = 0.5,
    pad_to_max_output_size: bool = False,
) -> list[Node]:
    """Gives the indices; from version 4 on their count too, and in version 5 their scores before that."""
    overlap, least = overlap or constant(iou_threshold, FLOAT32), least or constant(np.finfo(FLOAT32).min)
    _check(boxes, overlap)
    most, softness = length(size, 0, scores.size), known(sigma, "soft_nms_sigma").item() if sigma else 0
    if softness < 0:
        raise InputError("its soft_nms_sigma is negative")
    if softness and highest(most):
        reject(apply(lambda s, limit: (limit < s) & (s < 0), scores, least), "a soft suppression has a negative score")
        picks = suppress_softly(corners_of(boxes), scores, most, least, softness)  # `overlap` plays no part
    else:
        picks = _hard_picks(boxes, scores, most, least, overlap)
    results, count = [picks.or_zero(picks.boxes), picks.or_zero(picks.scores)], picks.found
    if pad_to_max_output_size:
        results = [mv.pad(x, [(0, known_ints(size, "max_output_size")[0] - most)]) for x in results]
    else:
        found = length(count, 0, most)
        results = [mv.take(x, {0: slice(found)}) for x in results]
    return [*results, count] if version == 5 else [results[0], count]


def _combined(
    boxes: Node,
    scores: Node,
    per_class: Node,
    total: Node,
    overlap: Node,
    least: Node,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> list[Node]:
    """From `[images, boxes, 1 or classes, 4]` and `[images, boxes, classes]` to boxes, scores, classes and counts."""
    _check(boxes, overlap)
    (most,), (count,) = known_ints(per_class, "max_output_size_per_class"), known_ints(total, "max_total_size")
    if min(most, count) < 1:
        raise InputError("it allows no detections")
    boxes, scores = mv.transpose(boxes, (0, 2, 1, 3)), mv.matrix_transpose(scores)
    images, kinds, extent, _ = boxes.shape
    count = minimum(count, most * scores.shape[1]) if pad_per_class else count
    each = suppress_each(corners_of(boxes), scores, minimum(most, count), least, overlap)
    picks = best_of_all_classes(each, scores, count)
    places = picks.boxes
    if kinds != 1:
        places = apply(lambda box, label, n: label * n + box, places, picks.classes, constant(extent, INT32))
    edges = (mv.pick_elements(reshape(edge, (images, kinds * extent)), places, 1) for edge in columns(boxes))
    found = mv.stack([picks.or_zero(apply(clip, edge, 0, 1) if clip_boxes else edge) for edge in edges], 2)
    return [found, picks.or_zero(picks.scores), cast(picks.or_zero(picks.classes), FLOAT32), picks.found]


CONVERTERS: dict[str, Converter] = {
    "CombinedNonMaxSuppression": _combined,
    "NonMaxSuppression": partial(_suppression, 1),
    **{f"NonMaxSuppressionV{version}": partial(_suppression, version) for version in range(2, 6)},
}
