"""The importer and the evaluator against ONNX Runtime."""

import numpy as np
import pytest

from crosskern import InputError
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from crosskern.passes import optimise
from tests.support.graphs import Batch, assert_matches
from tests.support.models import node, run_onnxruntime, save_onnx


def window(b, pooling=False):
    rank = b.pick(1, 2, 2, 3)
    size = b.between(1, 3, rank)
    attributes = {"kernel_shape": size, "strides": b.between(1, 3, rank)}
    if b.between(0, 2):
        attributes |= {"pads": [b.between(0, n - 1) for n in size * 2], "dilations": b.between(1, 3, rank)}
        attributes |= {"ceil_mode": b.between(0, 1)} if pooling else {}
    else:
        attributes |= {
            "auto_pad": b.pick("SAME_UPPER", "SAME_LOWER", "VALID"),
            "strides": [b.between(1, n) for n in size],
        }
    return attributes, b.between(7, 11, rank)


def conv(b):
    (attributes, space), groups, depth, outputs = window(b), *b.between(1, 3, 3)
    w = b.values((outputs * groups, depth, *attributes["kernel_shape"]))
    return "Conv", [b.values((2, depth * groups, *space)), w, b.values(len(w))], attributes | {"group": groups}


def conv_transpose(b):
    (attributes, space), groups, depth, outputs = window(b), *b.between(1, 3, 3)
    if "pads" in attributes:
        attributes["output_padding"] = [b.between(0, stride - 1) for stride in attributes["strides"]]
    w = b.values((depth * groups, outputs, *attributes["kernel_shape"]))
    return (
        "ConvTranspose",
        [b.values((1, len(w), *space)), w, b.values(outputs * groups)],
        attributes | {"group": groups},
    )


def pool(b):
    attributes, space = window(b, pooling=True)
    op, more = b.pick(("MaxPool", {}), ("AveragePool", {"count_include_pad": b.between(0, 1)}))
    if more.get("count_include_pad") and attributes.get("ceil_mode"):
        del attributes["dilations"]  # refused together: see test_refusals.py
    return op, [b.values((1, 3, *space))], attributes | more


def gemm(b):
    attributes = {
        "transA": b.between(0, 1),
        "transB": b.between(0, 1),
        "alpha": b.pick(1.0, 0.5),
        "beta": b.pick(1.0, 2.0),
    }
    return "Gemm", [b.values((4, 4)), b.values((4, 4)), b.values(b.pick((4,), (4, 1), (1,), (), (4, 4)))], attributes


def matmul(b):
    shapes = b.pick(((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((2, 1, 3, 5), (4, 5, 2)))
    return "MatMul", [b.values(shape) for shape in shapes], {}


def resize(b):
    attributes = {
        "mode": b.pick("nearest", "linear", "cubic"),
        "coordinate_transformation_mode": b.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"),
        "nearest_mode": b.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    }
    scales, sizes = (
        np.float32([1, 1, b.pick(0.5, 1, 1.5, 2, 3), b.pick(0.6, 1.1, 2)]),
        np.int64([1, 2, *b.between(1, 20, 2)]),
    )
    return "Resize", [b.values((1, 2, *b.between(3, 9, 2))), None, *b.pick([scales], [None, sizes])], attributes


def slice_(b):
    bounds = [np.int64([b.pick(-100, -3, -1, 0, 2, 100) for _ in range(2)]) for _ in range(2)]
    return (
        "Slice",
        [b.values((5, 4, 6)), *bounds, np.int64([0, -1]), np.int64([b.pick(1, 2, -1, -3) for _ in range(2)])],
        {},
    )


def pad(b):
    pads = np.int64(
        b.between(0, 2, 6) if (mode := b.pick("constant", "reflect", "edge")) != "constant" else b.between(-1, 2, 6)
    )
    return "Pad", [b.values((3, 4, 5)), pads, np.float32(1.5)], {"mode": mode}


def as_model(path, op, operands, attributes, opset=19):
    """The first operand is the input, and the rest are constants."""
    names = ["" if x is None else f"v{n}" for n, x in enumerate(operands)]
    constants = {name: x for name, x in zip(names[1:], operands[1:], strict=True) if name}
    return save_onnx(path, [node(op, names, ["y"], **attributes)], {"v0": operands[0]}, ["y"], constants, opset)


def check(path, feeds, label=""):
    graph = load_graph(path, {})
    for version in (graph, optimise(graph)):
        for actual, expected in zip(evaluate(version, list(feeds.values())), run_onnxruntime(path, feeds), strict=True):
            assert_matches(actual, expected, label)


@pytest.mark.parametrize("family", [conv, conv_transpose, pool, gemm, matmul, resize, slice_, pad])
def test_random_layers_match_onnxruntime(family, tmp_path):
    b = Batch()
    for _ in range(150):
        op, operands, attributes = family(b)
        label = f"{attributes} {[x if x is None or x.size < 7 else x.shape for x in operands]}"
        check(as_model(tmp_path / "m.onnx", op, operands, attributes), {"v0": operands[0]}, label)


@pytest.mark.parametrize(
    ("opset", "op", "constants", "attributes"),
    [
        (9, "Softmax", [], {}),
        (11, "LogSoftmax", [], {"axis": 2}),
        (9, "Slice", [], {"starts": [1], "ends": [3], "axes": [2]}),
        (9, "Pad", [], {"pads": [0, 0, 1, 2, 0, 0, 2, 1], "value": 2.0}),
        (9, "Clip", [], {"min": -0.5}),
        (9, "Unsqueeze", [], {"axes": [0, 3]}),
        (9, "ReduceSum", [], {"axes": [1, 3], "keepdims": 0}),
        (7, "Upsample", [], {"scales": [1.0, 1.0, 2.0, 3.0]}),
        (9, "Upsample", [np.float32([1, 1, 2, 1.5])], {"mode": "linear"}),
        (10, "Resize", [np.float32([1, 1, 0.6, 0.5])], {}),
        (10, "Resize", [np.float32([1, 1, 0.6, 1.7])], {}),
        (13, "Concat", [np.zeros((0, 3, 4, 5), np.float32)], {"axis": 0}),
    ],
)
def test_older_opsets_match_onnxruntime(opset, op, constants, attributes, tmp_path):
    x = Batch().values((2, 3, 4, 5))
    check(as_model(tmp_path / "m.onnx", op, [x, *constants], attributes, opset), {"v0": x})


@pytest.mark.parametrize("rule", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("mode", ["half_pixel", "asymmetric", "align_corners"])
def test_nearest_cells_at_ties(rule, mode, tmp_path):
    pairs = [(old, new) for old in range(1, 33) for new in range(1, 41)]
    attributes = {"nearest_mode": rule, "coordinate_transformation_mode": mode}
    nodes = [node("Resize", [f"x{old}", "", "", f"s{new}"], [f"{old} to {new}"], **attributes) for old, new in pairs]
    feeds = {f"x{old}": np.arange(old, dtype=np.float32) for old, _ in pairs}
    sizes = {f"s{new}": np.int64([new]) for _, new in pairs}
    path = save_onnx(tmp_path / "m.onnx", nodes, feeds, [n.output[0] for n in nodes], sizes)
    results = zip(
        pairs, evaluate(load_graph(path, {}), list(feeds.values())), run_onnxruntime(path, feeds), strict=True
    )
    assert [pair for pair, actual, expected in results if not np.array_equal(actual, expected)] == []


def test_external_data(tmp_path):
    w = Batch().values((64, 64))
    options = {"save_as_external_data": True, "location": "weights.bin"}
    path = save_onnx(tmp_path / "m.onnx", [node("MatMul", ["x", "w"], ["y"])], {"x": w}, ["y"], {"w": w}, **options)
    check(path, {"x": w})
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(InputError, match="copy the model with its data files"):
        load_graph(path, {})
