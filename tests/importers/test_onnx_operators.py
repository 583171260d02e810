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


FAMILIES = [einsum, top_k, cumsum, scatter, gather_nd, grid_sample, dft, stft, resize]


def model(b, family, path):
    """An operand that decides no shape is an input or a constant, by chance."""
    op, operands, attributes = family(b)
    names = ["" if x is None else f"v{n}" for n, x in enumerate(operands)]
    given = {name: x for name, x in zip(names, operands, strict=True) if name}
    feeds = {name: x for name, x in given.items() if name == "v0" or (x.ndim > 1 and b.between(0, 1))}
    outputs = ["y", "z"][: 1 + (op == "TopK")]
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


def test_hyperbolic_functions_over_their_whole_range(tmp_path):
    x = np.float32([0, 1e-20, 1e-4, 0.5, 0.9999, 1, 1.0001, 7, 89, 90, 1e10, 3e38, np.inf, np.nan])
    x, b = np.concatenate([x, -x]), Batch()
    for op in ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh"):
        graph = load_graph(save_onnx(tmp_path / "m.onnx", [node(op, ["x"], ["y"])], {"x": x}, ["y"]), {})
        with np.errstate(all="ignore"):
            b.include(graph, [x], [getattr(np, op.lower())(x.astype(float)).astype(x.dtype)], op)
    b.check(None, rtol=1e-6, atol=0)
