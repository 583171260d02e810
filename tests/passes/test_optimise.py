"""The passes keep values, and remove the work that they are meant to."""

from collections import Counter

import numpy as np
import pytest

from crosskern.importers import load_graph
from crosskern.ir import kinds
from crosskern.ir.evaluate import evaluate
from crosskern.lowering import lower
from crosskern.ops import linear
from crosskern.ops.basic import apply, constant
from crosskern.passes import optimise
from crosskern.targets import TARGETS
from tests.support.graphs import Batch, assert_matches
from tests.support.models import node, run_onnxruntime, save_onnx


@pytest.fixture
def block(tmp_path):
    b = Batch()
    nodes = [
        node("Conv", ["x", "w1", "b"], ["c1"], "conv1", pads=[1] * 4),
        node("BatchNormalization", ["c1", "b", "b", "b", "v"], ["n"], "norm"),
        node("Relu", ["n"], ["r"], "relu"),
        node("Conv", ["r", "w2"], ["c2"], "conv2", pads=[1] * 4),
        node("Add", ["c2", "r"], ["s"], "skip"),
        node("Concat", ["s", "r"], ["j"], "join", axis=1),
        node("MaxPool", ["j"], ["p"], "pool", kernel_shape=[6, 6]),
        node("Flatten", ["p"], ["y"], "flat"),
    ]
    constants = {"w1": b.values((8, 3, 3, 3)), "w2": b.values((8, 8, 3, 3)), "b": b.values(8), "v": abs(b.values(8))}
    x = b.values((1, 3, 6, 6))
    return save_onnx(tmp_path / "m.onnx", nodes, {"x": x}, ["y"], constants), x


def test_a_residual_block(block):
    path, x = block
    graph = optimise(load_graph(path, {}))
    assert_matches(evaluate(graph, [x])[0], run_onnxruntime(path, {"x": x})[0])
    counts = Counter(type(node.kind).__name__ for node in graph.nodes)
    assert (counts["Transpose"], counts["Elementwise"]) == (2, 2)  # at the two ends; one after each convolution
    steps = lower(graph, TARGETS["x86-avx2"]).steps
    kernels = [[source.layer for source in step.sources] for step in steps if step.name == "dot"]
    assert kernels == [["conv1", "norm", "relu"], ["conv2", "skip"]]


def test_a_scale_is_folded_only_where_that_is_safe_and_saves_work():
    def weights_after(scale, also_returned):
        b = Batch()
        product = linear.matmul(b.input((2, 3)), constant(np.ones((3, 2), np.float32)))
        b.output(apply("multiply", product, constant(np.float32(scale))), "scaled")
        if also_returned:
            b.output(product, "plain")
        (matmul,) = (node for node in optimise(b.graph).nodes if type(node.kind).__name__ == "MatMul")
        return matmul.operands[1].kind.value[0].tolist()

    assert weights_after([2, 3], also_returned=False) == [2, 3]
    assert weights_after([2, 3], also_returned=True) == [1, 1]
    assert weights_after([2, np.inf], also_returned=False) == [1, 1]
    assert weights_after([[2], [3]], also_returned=False) == [1, 1]


@pytest.mark.parametrize(("off", "weight", "is_lookup"), [(0, 1, True), (0.5, 1, False), (0, np.inf, False)])
def test_a_product_with_one_hot_rows_is_a_lookup(off, weight, is_lookup, tmp_path):
    """An index outside the depth gives a row of zeros."""
    nodes = [node("OneHot", ["x", "depth", "values"], ["hot"]), node("MatMul", ["hot", "w"], ["y"])]
    w, x = Batch().values((5, 7)), np.array([[0, 4, 2, 5], [-1, -6, 3, 2**40]])
    w[1, 2] = weight
    constants = {"depth": np.array(5), "values": np.float32([off, 1]), "w": w}
    path = save_onnx(tmp_path / "m.onnx", nodes, {"x": x}, ["y"], constants)
    graph = optimise(load_graph(path, {}))
    assert any(isinstance(n.kind, kinds.MatMul) for n in graph.nodes) != is_lookup
    with np.errstate(invalid="ignore"):
        assert_matches(evaluate(graph, [x])[0], run_onnxruntime(path, {"x": x})[0])
