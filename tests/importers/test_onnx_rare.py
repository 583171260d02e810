"""ONNX's rarer operators, beyond their node tests: against ONNX Runtime, or else onnx's reference evaluator."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from crosskern.errors import RejectedInput
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from crosskern.ir.graph import side_by_side
from crosskern.network import build
from tests.support.graphs import Batch, assert_matches
from tests.support.models import node, run_onnxruntime, save_onnx
from tests.support.slow import slow


def roi_align(b):
    corners = b.random.uniform(-3, 14, (4, 2))
    regions = np.float32(np.concatenate([corners, corners + b.random.uniform(0, 16, (4, 2))], 1))
    attributes = {
        "coordinate_transformation_mode": b.pick("half_pixel", "output_half_pixel"),
        "mode": b.pick("avg", "max"),
        "output_height": b.between(1, 3),
        "output_width": b.between(1, 3),
        "sampling_ratio": b.between(0, 2),
        "spatial_scale": b.pick(1.0, 0.5),
    }
    return "RoiAlign", [b.values((2, 5, 9, 11)), regions, np.int64(b.between(0, 1, 4))], attributes


def deform_conv(b):
    size, strides, dilations, pads = (
        np.array(b.between(*limits)) for limits in [(1, 3, 2), (1, 2, 2), (1, 2, 2), (0, 2, 4)]
    )
    space = (np.array([6, 7]) + pads[:2] + pads[2:] - (size - 1) * dilations - 1) // strides + 1
    group, parts = b.between(1, 2), b.between(1, 3)
    offsets, mask = (b.values((2, n * parts * size.prod(), *space)) for n in (2, 1))
    operands = [b.values((2, 6, 6, 7)), b.values((4, 6 // group, *size)), 2 * offsets, b.values(4), mask]
    attributes = {"strides": strides, "dilations": dilations, "pads": pads, "group": group, "offset_group": parts}
    return "DeformConv", operands[: b.between(3, 5)], attributes


def det(b):
    size = b.between(1, 5)
    return "Det", [b.values((2, 3, size, size)) * b.values((2, 3, size, size), "bool")], {}


def unique(b):
    x = np.array(b.between(-1, b.pick(0, 5), (9, 2, 3)), b.pick("float32", "int64"))
    return "Unique", [x], {"sorted": b.between(0, 1)} | b.pick({}, {"axis": 0}, {"axis": -1})


def tf_idf(b):
    pools = [b.random.permutation([*np.ndindex(*[4] * n)])[: b.between(1, 4**n)] for n in (1, 2, 3)]
    count, shortest = sum(map(len, pools)), b.between(1, 3)
    attributes = {
        "mode": b.pick("TF", "IDF", "TFIDF"),
        "min_gram_length": shortest,
        "max_gram_length": b.between(shortest, 3),
        "max_skip_count": b.between(0, 2),
        "ngram_counts": [0, pools[0].size, pools[0].size + pools[1].size],
        "ngram_indexes": b.random.permutation(count).tolist(),
        "pool_int64s": np.concatenate(pools, axis=None).tolist(),
        "weights": b.values(count).tolist(),
    }
    return "TfIdfVectorizer", [np.int32(b.between(-1, 4, b.pick((2, 30), (30,), (1, 3))))], attributes


def max_unpool(b):
    indices = b.random.permutation(50)[:8].reshape(1, 2, 2, 2)
    return (
        "MaxUnpool",
        [b.values((1, 2, 2, 2)), indices, np.int64([1, 2, 5, 5])],
        {"kernel_shape": [2, 2], "strides": [2, 2]},
    )


def mel_weight_matrix(b):
    sizes = np.int64([b.between(5, 80), b.pick(64, 400, 512), 16000])
    return "MelWeightMatrix", [*map(np.array, (*sizes, *np.float32([b.pick(0, 125), b.pick(3800, 8000)])))], {}


FAMILIES = [roi_align, deform_conv, det, unique, tf_idf, max_unpool, mel_weight_matrix]


def model(path, op, operands, attributes, opset=19):
    """The operands that decide a shape are constants."""
    given = {f"x{n}": x for n, x in enumerate(operands)}
    count = {"MaxUnpool": 2, "MelWeightMatrix": 0}.get(op, len(given))
    feeds, constants = dict([*given.items()][:count]), dict([*given.items()][count:])
    outputs = ["y", "firsts", "inverse", "counts"] if op == "Unique" else ["y"]
    return save_onnx(path, [node(op, given, outputs, **attributes)], feeds, outputs, constants, opset), feeds


def results(path, feeds):
    return evaluate(load_graph(path, {}), list(feeds.values()))


@pytest.mark.parametrize("family", FAMILIES)
def test_against_onnx_runtime(family, tmp_path):
    b = Batch()
    for _ in range(16):
        path, feeds = model(tmp_path / "model.onnx", *(drawn := family(b)))
        for actual, expected in zip(results(path, feeds), run_onnxruntime(path, feeds), strict=True):
            assert_matches(actual, expected, str(drawn[2]))


@slow
def test_in_generated_code(target, tmp_path):
    b, graphs, cases = Batch(1), [], []
    for family in 2 * FAMILIES[:-1]:
        path, feeds = model(tmp_path / "model.onnx", *family(b))
        graphs.append(load_graph(path, {}))
        cases.append((feeds.values(), run_onnxruntime(path, feeds)))
    with build(side_by_side(graphs), target).start() as runner:
        actual = runner.run(*(x for inputs, _ in cases for x in inputs))
    for pair in zip(actual, (y for _, outputs in cases for y in outputs), strict=True):
        assert_matches(*pair)


def test_a_region_in_an_image_that_does_not_exist(tmp_path):
    op, (x, regions, _), attributes = roi_align(Batch())
    with pytest.raises(RejectedInput, match="a batch index is not within 0 to 1"):
        results(*model(tmp_path / "model.onnx", op, [x, regions, np.int64([0, 1, 2, 0])], attributes))


BLOCKS = {
    32: {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17},
    256: {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210},
}


@pytest.mark.parametrize(("values", "name"), [(values, name) for values, sizes in BLOCKS.items() for name in sizes])
def test_packed_formats(values, name, tmp_path):
    attributes = {"format": f"gguf:{name}", "shape": [3, 2 * values]}
    operands = [Batch().values(6 * BLOCKS[values][name], "uint8")]
    path, feeds = model(tmp_path / "model.onnx", "DequantizePacked", operands, attributes, opset=29)
    with np.errstate(all="ignore"):
        assert_matches(*results(path, feeds), *ReferenceEvaluator(str(path)).run(None, feeds), rtol=0, atol=0)


def test_a_cast_to_four_bits_takes_only_whole_numbers(tmp_path):
    nodes = [
        node("Cast", ["x"], ["narrow"], to=onnx.TensorProto.INT4),
        node("Cast", ["narrow"], ["y"], to=onnx.TensorProto.INT8),
    ]
    path = save_onnx(tmp_path / "model.onnx", nodes, {"x": [3]}, ["y"], opset=21)
    feeds = {"x": np.float32([-9, 5, 300])}
    assert_matches(*results(path, feeds), *run_onnxruntime(path, feeds))
    for value in (1.5, np.nan, np.inf):
        with pytest.raises(RejectedInput, match="put a Round before the cast"):
            results(path, {"x": np.float32([0, value, 0])})


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_a_scattered_mean_of_integers_does_not_overflow(dtype, tmp_path):
    b = Batch()
    x, indices, updates = b.values(4, dtype), np.int64(b.between(0, 2, 9)), b.values(9, dtype)
    groups = [[int(own), *updates[indices == n].tolist()] for n, own in enumerate(x)]
    path, feeds = model(tmp_path / "model.onnx", "ScatterElements", [x, indices, updates], {"reduction": "mean"}, 29)
    assert_matches(*results(path, feeds), np.array([sum(group) // len(group) for group in groups], dtype))
