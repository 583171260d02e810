"""Builds random forests as ONNX models, of the sizes that the benchmarks ask for."""

import numpy as np
import onnx
from onnx import helper

FEATURES = 32


def forest(trees: int, depth: int, rows: int, classes: int = 0) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Returns a regressor of full trees, or a classifier if it has `classes`, and its input."""
    random, size = np.random.default_rng(0), 2 ** (depth + 1) - 1
    tree, node = np.divmod(np.arange(trees * size), size)
    is_branch = node < size // 2
    # Thresholds near the middle of the data keep most paths in use, as training does.
    attributes = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_modes": np.where(is_branch, "BRANCH_LEQ", "LEAF"),
        "nodes_featureids": random.integers(FEATURES, size=node.size) * is_branch,
        "nodes_values": random.normal(0, 0.5, node.size) * is_branch,
        "nodes_truenodeids": (2 * node + 1) * is_branch,
        "nodes_falsenodeids": (2 * node + 2) * is_branch,
    }
    votes, width = "class" if classes else "target", classes or 1
    leaves = np.repeat(np.flatnonzero(~is_branch), width)
    attributes |= {
        f"{votes}_treeids": tree[leaves],
        f"{votes}_nodeids": node[leaves],
        f"{votes}_ids": np.arange(leaves.size) % width,
        f"{votes}_weights": random.random(leaves.size) / trees,
    }
    attributes |= {"classlabels_int64s": np.arange(classes)} if classes else {"n_targets": np.array(1)}
    outputs = [helper.make_tensor_value_info("label", onnx.TensorProto.INT64, [rows])] if classes else []
    outputs.append(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [rows, width]))
    op = "TreeEnsembleClassifier" if classes else "TreeEnsembleRegressor"
    ensemble = helper.make_node(op, ["x"], [y.name for y in outputs], domain="ai.onnx.ml")
    ensemble.attribute.extend(helper.make_attribute(name, values.tolist()) for name, values in attributes.items())
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [rows, FEATURES])
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("ai.onnx.ml", 3)]
    model = helper.make_model(helper.make_graph([ensemble], "forest", [x], outputs), opset_imports=opsets, ir_version=9)
    return model, {"x": random.standard_normal((rows, FEATURES), np.float32)}
