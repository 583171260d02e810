"""ONNX's Attention against ONNX Runtime. ONNX's own node tests cover its other forms."""

import numpy as np
import pytest

from crosskern.errors import InputError
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from tests.support.graphs import Batch, assert_matches
from tests.support.models import node, run_onnxruntime, save_onnx


def attention(path, shapes, opset=23, **attributes):
    b = Batch()
    feeds = {name: b.values(shape) for name, shape in zip("qkvmpr", shapes, strict=False)}
    return save_onnx(path, [node("Attention", list(feeds), ["y"], **attributes)], feeds, ["y"], opset=opset), feeds


@pytest.mark.parametrize("heads", [1, 2, 4])
def test_grouped_heads_with_a_mask_and_a_softcap(heads, tmp_path):
    shapes = (2, 3, 4 * 5), (2, 3, heads * 5), (2, 3, heads * 2), (3, 3)
    options = {"q_num_heads": 4, "kv_num_heads": heads, "is_causal": 1, "softcap": 0.8, "scale": 0.6}
    path, feeds = attention(tmp_path / "m.onnx", shapes, **options)
    (actual,), (expected,) = evaluate(load_graph(path, {}), list(feeds.values())), run_onnxruntime(path, feeds)
    assert_matches(actual, expected, str(options))


@pytest.mark.parametrize("is_boolean", [True, False])
def test_a_mask_hides_no_nan_unless_it_hides_the_whole_row(is_boolean, tmp_path):
    ones, mask = np.ones((1, 1, 2, 1), "float32"), np.array([[False, False], [True, False]])
    feeds = {"q": ones, "k": ones * np.float32([[1], [np.nan]]), "v": ones}
    feeds["m"] = mask if is_boolean else np.float32(np.where(mask, 0, -np.inf))
    path = save_onnx(tmp_path / "m.onnx", [node("Attention", list(feeds), ["y"])], feeds, ["y"], opset=23)
    for (y,) in evaluate(load_graph(path, {}), list(feeds.values())), run_onnxruntime(path, feeds):
        np.testing.assert_array_equal(y.ravel(), [0, np.nan])


HEADS = (1, 2, 3, 4)


@pytest.mark.parametrize(
    ("shapes", "attributes", "words"),
    [
        ([HEADS] * 3, {"opset": 22}, "opset 23 or later"),
        ([(1, 3, 8)] * 3, {}, "does not fit q_num_heads=None"),
        ([HEADS] * 3, {"kv_num_heads": 1}, "does not fit kv_num_heads=1"),
        ([(1, 3, 3, 4), HEADS, HEADS], {}, "3 query heads are not a multiple of its 2"),
        ([HEADS, HEADS, HEADS, (2, 1, 3, 3)], {}, "does not fit scores of"),
        ([HEADS, HEADS, HEADS, (3, 6), HEADS], {}, "past_key and past_value together"),
        ([HEADS] * 3, {"softcap": -1.0}, "0 or more"),
        ([HEADS] * 3, {"qk_matmul_output_mode": 4}, "qk_matmul_output_mode=4 is not supported"),
    ],
)
def test_refusals(shapes, attributes, words, tmp_path):
    path, _ = attention(tmp_path / "m.onnx", shapes, **attributes)
    with pytest.raises(InputError, match=words):
        load_graph(path, {})
