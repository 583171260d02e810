"""Operators whose node tests leave cases out, against ONNX Runtime or NumPy."""

import numpy as np
import pytest

from crosskern.importers import load_graph
from tests.importers.test_onnx import check
from tests.support.graphs import Batch
from tests.support.models import node, run_onnxruntime, save_onnx


def einsum(b):
    equation, *shapes = b.pick(
        ("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 2, 5)),
        ("...ij,...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
        ("ij,jk,kl->li", (2, 3), (3, 4), (4, 5)),
        ("iij,k->ki", (3, 3, 2), (4,)),
        ("ij,ij,ij->j", (2, 3), (2, 3), (2, 3)),
        ("cb", (2, 3)),
    )
    return "Einsum", [b.values(shape) for shape in shapes], {"equation": equation}


def top_k(b):
    ties = np.float32(b.between(0, 4, (4, 11, 5)))
    return "TopK", [ties, np.int64([b.between(1, 4)])], {"axis": b.between(-3, 2), "largest": b.between(0, 1)}


def cumsum(b):
    attributes = {"exclusive": b.between(0, 1), "reverse": b.between(0, 1)}
    return "CumSum", [b.values(b.between(1, 19, 2)), np.array(b.between(-2, 1))], attributes


def scatter(b):
    attributes = {"reduction": b.pick("none", "add", "mul", "max", "min")}
    if b.between(0, 1):
        indices = np.int64(b.between(-3, 2, (2, 3)))
        return "ScatterElements", [b.values((3, 4)), indices, b.values((2, 3))], attributes | {"axis": b.between(-1, 1)}
    indices = np.int64([[[0, -1], [2, 1]], [[-2, 0], [0, 2]]])
    return "ScatterND", [b.values((3, 4, 9)), indices, b.values((2, 2, 9))], attributes


def gather_nd(b):
    indices = np.int64(b.between(-3, 2, (3, 2, b.between(1, 2))))
    return "GatherND", [b.values((3, 4, 5)), indices], {"batch_dims": b.between(0, 1)}


def grid_sample(b):
    attributes = {
        "mode": b.pick("nearest", "linear", "cubic"),
        "padding_mode": b.pick("zeros", "border", "reflection"),
        "align_corners": b.between(0, 1),
    }
    return "GridSample", [b.values((2, 3, 4, 5)), b.values((2, 3, 6, 2))], attributes


def dft(b):
    onesided = b.between(0, 1)
    x, attributes = b.values((2, 5, 6, 2 - onesided)), {"onesided": onesided, "inverse": b.between(0, 1 - onesided)}
    return "DFT", [x, np.array(b.between(3, 9)), np.array(b.pick(1, 2, -2))], attributes


def stft(b):
    return "STFT", [b.values((2, 40, 1)), np.array(b.between(1, 9)), b.values(b.between(4, 16))], {}


def resize(b):
    attributes = {
        "mode": b.pick("linear", "cubic"),
        "antialias": 1,
        "exclude_outside": 1,
        "axes": [2, 3],
        "keep_aspect_ratio_policy": b.pick("stretch", "not_larger", "not_smaller"),
    }
    return "Resize", [b.values((1, 2, 9, 12)), None, None, np.int64(b.between(3, 15, 2))], attributes


def crop_and_resize(b):
    box = np.float32([0, 0, *b.random.uniform(-0.3, 0.4, 2), 1, 1, *b.random.uniform(0.6, 1.3, 2)])
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    sizes = np.int64([1, 2, *(b.pick(1, 3, 7, 14) for _ in range(2))])
    return "Resize", [b.values((1, 2, 9, 12)), box, None, sizes], attributes | {"mode": b.pick("nearest", "linear")}


def max_pool_indices(b):
    attributes = {"kernel_shape": b.between(2, 3, 2), "strides": b.between(1, 3, 2), "pads": b.between(0, 1, 4)}
    ties = np.float32(b.between(0, 3, (2, 3, 7, 8)))
    return "MaxPool", [ties], attributes | {"storage_order": b.between(0, 1), "dilations": b.between(1, 2, 2)}


def col2im(b):
    image, block = np.int64(b.between(7, 9, 2)), np.int64(b.between(1, 3, 2))
    strides, dilations, pads = b.between(1, 3, 2), b.between(1, 3, 2), b.between(0, 3, 4)
    counts = (image + pads[:2] + pads[2:] - (block - 1) * dilations - 1) // strides + 1
    x = b.values((2, 2 * block.prod(), counts.prod()))
    return "Col2Im", [x, image, block], {"strides": strides, "dilations": dilations, "pads": pads}


FAMILIES = [
    crop_and_resize,
    max_pool_indices,
    col2im,
    einsum,
    top_k,
    cumsum,
    scatter,
    gather_nd,
    grid_sample,
    dft,
    stft,
    resize,
]


def model(b, family, path):
    """An operand that decides no shape is an input or a constant, by chance."""
    op, operands, attributes = family(b)
    names = ["" if x is None else f"v{n}" for n, x in enumerate(operands)]
    given = {name: x for name, x in zip(names, operands, strict=True) if name}
    feeds = {name: x for name, x in given.items() if name == "v0" or (x.ndim > 1 and b.between(0, 1))}
    outputs = ["y", "z"][: 1 + (op in ("TopK", "MaxPool"))]
    constants = {name: x for name, x in given.items() if name not in feeds}
    save_onnx(path, [node(op, names, outputs, **attributes)], feeds, outputs, constants, opset=20)
    return path, feeds, f"{op} {attributes} {[x for x in constants.values() if x.size < 3]}"


@pytest.mark.parametrize("family", FAMILIES)
def test_random_layers(family, tmp_path):
    b = Batch()
    for _ in range(40):
        check(*model(b, family, tmp_path / "m.onnx"))


@pytest.mark.parametrize("target", ["x86-avx2"], indirect=True)
def test_compiled(target, tmp_path):
    b = Batch(list(target.name.encode()))
    for family in FAMILIES:
        path, feeds, label = model(b, family, tmp_path / "m.onnx")
        b.include(load_graph(path, {}), list(feeds.values()), run_onnxruntime(path, feeds), label)
    b.check(target)


def test_sequences_within_a_model(tmp_path):
    nodes = [
        node("SplitToSequence", ["x", "two"], ["parts"], axis=1),
        node("SequenceAt", ["parts", "last"], ["odd"]),
        node("SequenceErase", ["parts"], ["pairs"]),
        node("SequenceInsert", ["pairs", "odd", "last"], ["mixed"]),
        node("ConcatFromSequence", ["mixed"], ["joined"], axis=-1),
        node("SplitToSequence", ["x"], ["rows"], keepdims=0),
        node("ConcatFromSequence", ["rows"], ["turned"], axis=1, new_axis=1),
        node("SequenceLength", ["mixed"], ["count"]),
    ]
    feeds, constants = {"x": Batch().values((3, 7))}, {"two": np.int64(2), "last": np.int64(-1)}
    check(save_onnx(tmp_path / "m.onnx", nodes, feeds, ["joined", "turned", "count"], constants), feeds)


def test_hyperbolic_functions_over_their_whole_range(tmp_path):
    x = np.float32([0, 1e-20, 1e-4, 0.5, 0.9999, 1, 1.0001, 7, 89, 90, 1e10, 3e38, np.inf, np.nan])
    x, b = np.concatenate([x, -x]), Batch()
    for op in ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh"):
        graph = load_graph(save_onnx(tmp_path / "m.onnx", [node(op, ["x"], ["y"])], {"x": x}, ["y"]), {})
        with np.errstate(all="ignore"):
            b.include(graph, [x], [getattr(np, op.lower())(x.astype(float)).astype(x.dtype)], op)
    b.check(None, rtol=1e-6, atol=0)
