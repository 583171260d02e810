"""The ends of detectors, and the scatters that they use, against TensorFlow and LiteRT."""

from dataclasses import replace

import numpy as np
import pytest

from crosskern import verify
from crosskern.errors import RejectedInput
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from crosskern.network import build, one_target
from tests.support.graphs import assert_matches
from tests.support.keras_models import reference
from tests.support.models import crosskern
from tests.support.slow import slow
from tests.support.tflite_cases import Draw
from tests.support.tflite_models import Op, Tensor, fixed, given, serialise
from tests.support.tflite_rare_cases import post_process, serialise_custom

RANDOM = np.random.default_rng(0)
BOXES, SCORES = RANDOM.uniform(-0.2, 1.2, (2, 70, 3, 4)).astype("f4"), RANDOM.random((2, 70, 3), "f4")
COARSE = np.round(SCORES * 8 - 4) / 8  # as in a quantised detector


def detections(tf, boxes, scores):
    image, one, own = tf.image, boxes[0, :, 0], scores[0, :, 0]
    likely = own > 0.6
    some = tf.boolean_mask(one, likely), tf.boolean_mask(own, likely)
    raw = {"boxes": one, "scores": own, "max_output_size": 90}
    padded = {"iou_threshold": 0.3, "score_threshold": 0.2, "pad_to_max_output_size": True}
    found, count = tf.raw_ops.NonMaxSuppressionV4(**raw, **padded)
    places = tf.cast(scores[0, :9, :2] * 3, "int32")
    return [
        tf.raw_ops.NonMaxSuppression(**raw, iou_threshold=0.1),
        tf.raw_ops.NonMaxSuppressionV2(**raw, iou_threshold=own[0]),
        tf.gather(one, image.non_max_suppression(one, own, 5, 0.3, 0.5)),
        image.non_max_suppression(*some, 40),
        *(found, count, found[:count], one[-count:, 1:], tf.slice(one, [2, 1], [count, -1])),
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


def assert_as_litert(content, arrays, folder):
    (path := folder / "m.tflite").write_bytes(content)
    graph, expected = load_graph(path, {}), reference(path, arrays).run(*arrays)
    with build(graph, one_target("native")).start() as runner:
        for found in runner.run(*arrays), evaluate(graph, arrays):
            for actual, wanted in zip(found, expected, strict=True):
                assert_matches(actual, wanted)


@pytest.mark.parametrize(("least", "sigma"), [pytest.param(0.1, 0, marks=slow), (-0.3, 0.5)])
def test_boxes_with_equal_scores_come_in_the_order_of_litert(least, sigma, tmp_path):
    boxes, scores = BOXES.reshape(-1, 4), COARSE.ravel()
    settings = [fixed(60), *(fixed(x, "float32") for x in (0.4, least, sigma))]
    results = [Tensor("int32"), Tensor("float32"), Tensor("int32")]
    op = Op("NON_MAX_SUPPRESSION_V5", [given(boxes), given(scores), *settings], results)
    assert_as_litert(serialise([op]), [boxes, scores], tmp_path)


@pytest.mark.parametrize("slots", [5, *(pytest.param(n, marks=slow) for n in (1, 2, 6, 30))])
def test_classes_with_equal_scores_come_in_the_order_of_litert(slots, tmp_path):
    op, arrays = post_process("", Draw(0, "float32")), [BOXES.reshape(1, -1, 4)[:, :20], COARSE.reshape(1, 20, 21)]
    op = replace(op, inputs=[*map(given, arrays), fixed(np.ones((20, 4)), "float32")])
    op.options.update(use_regular_nms=False, max_classes_per_detection=slots, num_classes=20)
    op.options.update(nms_score_threshold=0.0, nms_iou_threshold=1.0)
    assert_as_litert(serialise_custom(op), arrays, tmp_path)


@pytest.mark.parametrize("is_regular", [False, True])
def test_a_recorded_detector_has_zeros_in_the_slots_that_litert_leaves(is_regular, tmp_path):
    op = post_process("", Draw(0, "float32"))
    op.options.update(use_regular_nms=is_regular, max_classes_per_detection=4, nms_score_threshold=1.5)
    op.options.update(max_detections=20)
    (tmp_path / "m.tflite").write_bytes(serialise_custom(op))
    crosskern("record", tmp_path / "m.tflite", "-o", tmp_path / "suite")
    assert verify(tmp_path / "suite").exit_status == 0
