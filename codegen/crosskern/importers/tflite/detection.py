"""TFLite's non-maximum suppression. Results have a fixed length, with zeros after the last box."""

from collections.abc import Sequence

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.model import Converter, require
from crosskern.importers.tflite.codes import dequantize
from crosskern.importers.tflite.encoding import Encodings
from crosskern.importers.tflite.schema import POST_PROCESS
from crosskern.ir.dtypes import FLOAT32, FLOAT64
from crosskern.ir.expr import call, select
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, broadcast, cast, constant, known, reshape, with_rank
from crosskern.ops.indexing import columns
from crosskern.ops.queued_suppression import best_queued, suppress_queued
from crosskern.ops.reductions import reduce
from crosskern.ops.suppression import GONE, Picks, best_of_all_classes, suppress_each


def _suppression(boxes: Node, scores: Node, *settings: Node) -> list[Node]:
    """Converts NON_MAX_SUPPRESSION.

    Version 5 has one more setting, for a soft suppression, and gives the scores too.
    """
    require("the type of its boxes", boxes.dtype.name, "float32")
    count, limit, threshold, *soft = (known(x, "size and thresholds").item() for x in settings)
    picks = suppress_queued(boxes, scores, count, threshold, limit, soft[0] if soft else 0)
    return [picks.or_zero(picks.boxes), *[picks.or_zero(picks.scores)] * len(soft), picks.found]


def _decoded(offsets: Sequence[Node], anchors: Sequence[Node], scales: Sequence[float]) -> list[Node]:
    """Decodes boxes from a centre and a size, relative to an anchor's, to corners. LiteRT works in float64 here."""
    lows, highs = [], []
    for n in range(2):
        shift, growth = (apply("divide", cast(offsets[m], FLOAT64), float(np.float32(scales[m]))) for m in (n, n + 2))
        origin, size = cast(anchors[n], FLOAT64), cast(anchors[n + 2], FLOAT64)
        centre = cast(apply(lambda d, s, o: d * s + o, shift, size, origin), FLOAT32)
        half = cast(apply(lambda g, s: 0.5 * call("exp", g) * s, growth, size), FLOAT32)
        lows.append(apply("subtract", centre, half))
        highs.append(apply("add", centre, half))
    return lows + highs


def _post_process(
    *operands: Node,
    ins: Encodings,
    max_detections: int,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    max_classes_per_detection: int = 1,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> list[Node]:
    """Gives an SSD's boxes, classes, scores and count.

    Without regular suppression, boxes compete with their best class, and each then gets a slot for each of its best.
    """
    if min(max_detections, max_classes_per_detection, detections_per_class if use_regular_nms else 1) < 1:
        raise InputError("it allows no detections")
    if not 0 < nms_iou_threshold <= 1:
        raise InputError(f"its nms_iou_threshold, {nms_iou_threshold}, is not above 0 and at most 1")
    offsets, scores, anchors = (
        dequantize(x, ins=[own]) if own.is_8_bit else x for x, own in zip(operands, ins, strict=True)
    )
    require("the number of its scores beyond num_classes", scores.shape[-1] - num_classes, 0, 1)
    corners = _decoded(columns(mv.squeeze(offsets, [0])), columns(anchors), (y_scale, x_scale, h_scale, w_scale))
    by_box = mv.take(scores, {2: slice(-num_classes, None)})
    rivals = mv.matrix_transpose(by_box if use_regular_nms else reduce("max", by_box, [2]))
    least = np.nextafter(np.float32(nms_score_threshold), np.float32(GONE))  # a score at the threshold counts
    most = min(detections_per_class, max_detections) if use_regular_nms else max_detections
    edges = [with_rank(edge, 3) for edge in corners]
    each = suppress_each(edges, rivals, most, constant(least), constant(nms_iou_threshold, FLOAT32))
    picks = best_of_all_classes(each, rivals, max_detections)
    count, slots = picks.found, max_detections * max_classes_per_detection
    if use_regular_nms:
        picks = Picks(
            *(mv.pad(x, [(0, 0), (0, slots - max_detections)], GONE if x.dtype == FLOAT32 else 0) for x in picks)
        )
    else:
        picks = _best_classes(picks, mv.squeeze(by_box, [0]), max_classes_per_detection)
    boxes = mv.stack([picks.or_zero(mv.pick(edge, picks.boxes, 0)) for edge in corners], 2)
    return [cast(x, FLOAT32) for x in (boxes, picks.or_zero(picks.classes), picks.or_zero(picks.scores), count)]


def _best_classes(picks: Picks, by_box: Node, slots: int) -> Picks:
    """Gives each pick so many slots, for its best classes."""
    classes = best_queued(by_pick := mv.pick(by_box, picks.boxes, 0), min(slots, by_box.shape[1]))
    scores = mv.pick_elements(by_pick, classes, 2)
    scores = apply(lambda own, best: select(best > GONE, own, GONE), scores, mv.unsqueeze(picks.scores, [2]))
    parts = broadcast(mv.unsqueeze(picks.boxes, [2]), scores.shape), classes, scores
    spare = [(0, 0), (0, 0), (0, slots - scores.shape[2])]
    return Picks(*(reshape(mv.pad(x, spare, GONE if x is scores else 0), (1, -1)) for x in parts))


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"), _suppression),
    POST_PROCESS: _post_process,
}
