"""TFLite's non-maximum suppression. Results have a fixed length, with zeros after the last box."""

from collections.abc import Sequence

import numpy as np

from crosskern.errors import NotSupported
from crosskern.importers.model import Converter, require
from crosskern.importers.tflite.codes import dequantize
from crosskern.importers.tflite.encoding import Encodings
from crosskern.importers.tflite.schema import POST_PROCESS
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT32
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, cast, constant, known, reshape
from crosskern.ops.indexing import columns
from crosskern.ops.reductions import arg_reduce, reduce
from crosskern.ops.suppression import GONE, Picks, suppress


def _count(scores: Node) -> Node:
    return reduce("add", apply(lambda score: expr.cast(score > GONE, INT32), scores), range(scores.rank), keep=False)


def _or_zero(values: Node, picks: Picks) -> Node:
    return apply(lambda value, score: select(score > GONE, value, 0), values, picks.scores)


def _suppression(boxes: Node, scores: Node, *settings: Node) -> list[Node]:
    """Converts NON_MAX_SUPPRESSION.

    Version 5 has one more setting, for a soft suppression, and gives the scores too.
    """
    require("the type of its boxes", boxes.dtype.name, "float32")
    count, limit, threshold, *soft = (known(x, "size and thresholds").item() for x in settings)
    sigma = soft[0] if soft else 0
    if sigma > 0 and threshold < 0:
        raise NotSupported("a soft suppression would raise negative scores; give it a score threshold of 0 or more")

    def kept(score: Expr) -> Expr:
        return select(score > threshold, score, GONE)

    def rescore(score: Expr, overlap: Expr, _: Expr) -> Expr:
        """Lowers the scores that overlap a pick.

        An empty box does not overlap itself, so it is picked again, as in LiteRT.
        """
        decayed = kept(score * call("exp", -0.5 / sigma * overlap * overlap)) if sigma > 0 else score
        return select(overlap >= limit, GONE, decayed)

    y1, x1, y2, x2 = columns(boxes)
    corners = [apply(op, *ends) for op in ("min", "max") for ends in ((y1, y2), (x1, x2))]
    rivals = reshape(apply(kept, scores), (1, y1.size))
    picks = suppress(corners, rivals, count, rescore)
    is_due = apply("less", constant(np.arange(count), INT32), _count(rivals))  # no more picks than there were boxes
    picks = picks._replace(scores=apply(select, is_due, picks.scores, GONE))
    return [_or_zero(picks.boxes, picks), *[_or_zero(picks.scores, picks)] * len(soft), _count(picks.scores)]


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
    """Gives an SSD's boxes, classes, scores and count. Without regular suppression, a box has only its best class."""
    require("max_classes_per_detection", max_classes_per_detection, 1)
    offsets, scores, anchors = (
        dequantize(x, ins=[own]) if own.is_8_bit else x for x, own in zip(operands, ins, strict=True)
    )
    require("the number of its scores beyond num_classes", scores.shape[-1] - num_classes, 0, 1)
    corners = _decoded(columns(mv.squeeze(offsets, [0])), columns(anchors), (y_scale, x_scale, h_scale, w_scale))
    by_box = mv.take(mv.squeeze(scores, [0]), {1: slice(-num_classes, None)})
    rivals = mv.matrix_transpose(by_box if use_regular_nms else reduce("max", by_box, [1]))
    picks = suppress(
        corners,
        apply(lambda score: select(score >= nms_score_threshold, score, GONE), rivals),
        max_detections,
        lambda score, overlap, is_pick: select(is_pick | (overlap > nms_iou_threshold), GONE, score),
        detections_per_class if use_regular_nms else max_detections,
    )
    classes = picks.classes if use_regular_nms else arg_reduce("max", mv.pick(by_box, picks.boxes, 0), 1, keep=False)
    boxes = mv.stack([_or_zero(mv.pick(edge, picks.boxes, 0), picks) for edge in corners], 1)
    results = boxes, _or_zero(classes, picks), _or_zero(picks.scores, picks), _count(picks.scores)
    return [mv.unsqueeze(cast(x, FLOAT32), [0]) for x in results]


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"), _suppression),
    POST_PROCESS: _post_process,
}
