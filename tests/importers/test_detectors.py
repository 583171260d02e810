"""The ends of detectors, and the scatters that they use, against TensorFlow and LiteRT."""

import numpy as np
import pytest

from crosskern import verify
from crosskern.errors import RejectedInput
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from crosskern.network import build, one_target
from tests.support.graphs import assert_matches
from tests.support.models import crosskern
from tests.support.tflite_cases import Draw
from tests.support.tflite_rare_cases import post_process, serialise_custom

RANDOM = np.random.default_rng(0)
BOXES, SCORES = RANDOM.uniform(-0.2, 1.2, (2, 70, 3, 4)).astype("f4"), RANDOM.random((2, 70, 3), "f4")


def detections(tf, boxes, scores):
    image, one, own = tf.image, boxes[0, :, 0], scores[0, :, 0]
    likely = own > 0.6
    some = tf.boolean_mask(one, likely), tf.boolean_mask(own, likely)
    raw = {"boxes": one, "scores": own, "max_output_size": 90}
    padded = {"iou_threshold": 0.3, "score_threshold": 0.2, "pad_to_max_output_size": True}
    places = tf.cast(scores[0, :9, :2] * 3, "int32")
    return [
        tf.raw_ops.NonMaxSuppression(**raw, iou_threshold=0.1),
        tf.raw_ops.NonMaxSuppressionV2(**raw, iou_threshold=own[0]),
        tf.gather(one, image.non_max_suppression(one, own, 5, 0.3, 0.5)),
        image.non_max_suppression(*some, 40),
        *tf.raw_ops.NonMaxSuppressionV4(**raw, **padded),
        *tf.raw_ops.NonMaxSuppressionV5(
            boxes=some[0], scores=some[1], max_output_size=50, soft_nms_sigma=0.3, **padded
        ),
        *image.non_max_suppression_with_scores(one, own, 9, 0.2),
        *image.non_max_suppression_with_scores(one, own, 9, 0.2, soft_nms_sigma=0.5),
        *image.combined_non_max_suppression(boxes, scores, 4, 20, 0.3, 0.1),
        *image.combined_non_max_suppression(boxes[:, :, :1], scores, 5, 20, 0.3, 0.9, True, clip_boxes=False),
        tf.scatter_nd(places, one[:9], (3, 3, 4)),
        *(getattr(tf, f"tensor_scatter_nd_{op}")(boxes[0], places, one[:9]) for op in ("update", "sub", "max")),
    ]


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    import tensorflow as tf

    module, folder = tf.Module(), tmp_path_factory.mktemp("detector")

    @tf.function(input_signature=[tf.TensorSpec(BOXES.shape), tf.TensorSpec(SCORES.shape)])
    def serve(boxes, scores):
        return {f"{n:02}": y for n, y in enumerate(detections(tf, boxes, scores))}

    tf.saved_model.save(module, folder, serve)
    return load_graph(folder / "saved_model.pb", {}), serve


def test_tensorflows_suppressions(detector):
    graph, serve = detector
    with build(graph, one_target("native")).start() as runner:
        for scores in SCORES, SCORES / 2:
            for found in runner.run(BOXES, scores), evaluate(graph, [BOXES, scores]):
                for actual, (name, expected) in zip(found, serve(BOXES, scores).items(), strict=True):
                    assert_matches(actual, expected.numpy(), name)


def test_a_soft_suppression_would_raise_a_negative_score(detector):
    scores = SCORES.copy()
    scores[0, 20, 0] = -1
    with pytest.raises(RejectedInput, match="negative score"):
        evaluate(detector[0], [BOXES, scores])


@pytest.mark.parametrize("is_regular", [False, True])
def test_a_recorded_detector_has_zeros_in_the_slots_that_litert_leaves(is_regular, tmp_path):
    op = post_process("", Draw(0, "float32"))
    op.options.update(use_regular_nms=is_regular, max_classes_per_detection=4, nms_score_threshold=1.5)
    op.options.update(max_detections=20)
    (tmp_path / "m.tflite").write_bytes(serialise_custom(op))
    crosskern("record", tmp_path / "m.tflite", "-o", tmp_path / "suite")
    assert verify(tmp_path / "suite").exit_status == 0
