"""Random pipelines of `ai.onnx.ml`: some steps that prepare features, and then a forest, a linear model or an SVM."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from crosskern.fuzzing.draw import Draw, RandomModel
from crosskern.fuzzing.onnx_builder import Builder, Value
from crosskern.ir.dtypes import FLOAT32, Array, Shape
from crosskern.options.sizing import Sizing

_DOMAIN = "ai.onnx.ml"
_MODES = "BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"
_MEMBER = len(_MODES)
_TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC"  # the others have poles


class Pipeline(Builder):
    def step(self, op: str, *operands: Value, width: int = 0, count: int = 1, **attributes: Any) -> list[Value]:
        """Adds a node whose last result has rows of this width, or as wide as its first operand's."""
        name, shape = f"{op.lower()}{len(self._nodes)}", (operands[0].shape[0], width or operands[0].shape[1])
        outputs = [f"{name}_{n}" for n in range(count)]
        lists = {key: x.tolist() if isinstance(x, np.ndarray) else x for key, x in attributes.items()}
        self._nodes.append(helper.make_node(op, [x.name for x in operands], outputs, name, domain=_DOMAIN, **lists))
        self._types |= dict.fromkeys(outputs, onnx.TypeProto())
        self._types[outputs[-1]] = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
        return [Value(y, shape) for y in outputs]

    def grid(self, shape: Shape) -> Array:
        """Multiples of a half, so that features often equal thresholds."""
        return np.asarray(np.rint(2 * self.normal(shape)) / 2)

    def features(self, shape: Shape, has_gaps: bool, is_open: bool) -> Value:
        values = np.where(self.draw.random.random(shape) < 0.7, self.grid(shape), self.normal(shape))
        x = self._feed(np.where(self.draw.random.random(shape) < 0.1 * has_gaps, np.nan, values).astype(FLOAT32))
        if is_open:
            self._types[x.name].tensor_type.shape.dim[0].dim_param = "rows"
        return x

    def labels(self, count: int) -> list[int]:
        return [3 * n - 2 for n in self.draw.order(count)]

    def finished(self, outputs: list[Value], version: int) -> RandomModel:
        made = self.finish(outputs)
        (model := onnx.load_from_string(made.content)).opset_import.add(domain=_DOMAIN, version=version)
        return replace(made, content=model.SerializeToString())


def _prepared(b: Pipeline, x: Value) -> Value:
    d, width = b.draw, x.shape[1]
    match d.between(0, 6):
        case 0:
            each = (d.pick(1, width),)
            return b.step("Scaler", x, offset=b.grid(each), scale=d.random.choice([0.5, 1, -1], each))[0]
        case 1:
            return b.step("Normalizer", x, norm=d.pick("L1", "L2"))[0]
        case 2:
            return b.step("Binarizer", x, threshold=b.grid(()))[0]
        case 3:
            chosen = d.random.integers(width, size=d.between(1, width + 1))
            return b.step("ArrayFeatureExtractor", x, b.constant(chosen), width=len(chosen))[0]
        case 4:
            widths = [d.between(1, width + 2) for _ in range(2)]
            return b.step("FeatureVectorizer", x, x, width=sum(widths), inputdimensions=widths)[0]
        case 5:
            keys = np.unique(b.grid((d.between(1, 12),)) + 0.0)
            return b.step("LabelEncoder", x, keys_floats=keys, values_floats=b.grid(keys.shape), default_float=0.5)[0]
    categories = [n - 1 for n in d.order(d.between(1, 3))]
    (coded,) = b.step("OneHotEncoder", x, cats_int64s=categories)
    return b.step("FeatureVectorizer", coded, width=(size := width * len(categories)), inputdimensions=[size])[0]


def _grown(b: Pipeline, modes: int) -> tuple[list[int], Array]:
    """Grows trees of uneven shapes. Returns their roots, and rows of tree, mode, true node and false node."""
    d, branches, leaves = b.draw, list[list[int]](), 0
    depth, used = d.pick(1, 3, 5, 8), d.pick(*([mode] for mode in range(modes)), *[[*range(modes)]] * 3)

    def grow(tree: int, level: int) -> int:
        nonlocal leaves
        if level == depth or (level and d.chance(0.3)):
            leaves += 1
            return -leaves
        branches.append(branch := [tree, d.pick(*used)])
        position = len(branches) - 1
        branch += [grow(tree, level + 1), grow(tree, level + 1)]
        return position

    return [grow(tree, 0) for tree in range(d.pick(1, 2, 7, 8, 9, 21))], np.array(branches).T


def _tests(b: Pipeline, x: Value, count: int) -> dict[str, Array]:
    gaps = b.draw.random.random(count) < b.draw.pick(0, 0.5)
    return {
        "nodes_featureids": b.draw.random.integers(x.shape[1], size=count),
        "nodes_missing_value_tracks_true": gaps.astype(int),
    }


def tree_ensemble(b: Pipeline, x: Value) -> list[Value]:
    """ONNX Runtime 1.32 confuses this operator's transforms, and finds 1.5 in some sets that hold 1."""
    d, (roots, (_, modes, yes, no)) = b.draw, _grown(b, _MEMBER + 1)
    leaves, targets = len(modes) + len(roots), d.pick(1, 2, 5)
    sets = [
        [*np.unique(np.rint(b.normal((d.between(1, 5),))) + 0.0), math.nan] for _ in range((modes == _MEMBER).sum())
    ]
    tensors = {"nodes_modes": modes.astype(np.uint8), "nodes_splits": b.grid(modes.shape)}
    tensors |= {"leaf_weights": b.normal((leaves,))}
    tensors |= {"membership_values": np.concatenate(sets, dtype=FLOAT32)} if sets else {}
    attributes: dict[str, Any] = {name: numpy_helper.from_array(values) for name, values in tensors.items()}
    for side, nodes in ("true", yes), ("false", no):
        attributes[f"nodes_{side}nodeids"] = np.maximum(nodes, ~nodes)
        attributes[f"nodes_{side}leafs"] = (nodes < 0).astype(int)
    attributes |= _tests(b, x, len(modes)) | {"leaf_targetids": d.random.integers(targets, size=leaves)}
    attributes |= {"aggregate_function": d.between(0, 3), "n_targets": targets}
    x = replace(b.node("Round", x), shape=x.shape) if sets else x
    return b.step("TreeEnsemble", x, tree_roots=roots, **attributes)


def _listed(b: Pipeline, x: Value, votes: str, targets: int) -> dict[str, Any]:
    """The attributes of the older operators. A leaf votes for each target, or for its tree's, or for any one."""
    d, (roots, (trees, modes, yes, no)) = b.draw, _grown(b, _MEMBER)
    count = len(modes) + (leaves := len(modes) + len(roots))
    owners = np.append(trees, np.zeros(leaves, int))  # a leaf's node is negative, so the leaves count from the end
    owners[yes] = owners[no] = trees
    nothing, order = np.zeros(leaves, int), np.argsort(owners, stable=True)
    nodes = {
        "nodes_treeids": owners,
        "nodes_nodeids": np.arange(count),
        "nodes_modes": np.array([*_MODES, "LEAF"])[np.append(modes, nothing - 1)],
        "nodes_truenodeids": np.append(yes % count, nothing),
        "nodes_falsenodeids": np.append(no % count, nothing),
        "nodes_values": b.grid((count,)),
    }
    voters = np.arange(len(modes), count)
    voters, chosen = d.pick(
        (voters.repeat(targets), np.tile(np.arange(targets), leaves)),
        (voters, owners[voters] % targets),
        (voters, d.random.integers(targets, size=leaves)),
    )
    weights = b.normal(voters.shape) * (d.random.random(voters.shape) < d.pick(1, 0.6)) / len(roots)
    ballots = {"treeids": owners[voters], "nodeids": voters, "ids": chosen, "weights": d.pick(weights, abs(weights))}
    attributes: dict[str, Any] = {name: values[order] for name, values in (nodes | _tests(b, x, count)).items()}
    attributes |= {f"{votes}_{name}": values for name, values in ballots.items()}
    if d.chance() and (votes == "class" or len(voters) == leaves * targets):  # ONNX Runtime drops it without a vote
        attributes["base_values"] = b.normal((targets,))
    return attributes | {"post_transform": d.pick(*_TRANSFORMS)}


def tree_regressor(b: Pipeline, x: Value) -> list[Value]:
    targets, aggregate = b.draw.pick(1, 1, 2, 5), b.draw.pick("SUM", "SUM", "AVERAGE", "MIN", "MAX")
    lists = _listed(b, x, "target", targets)
    return b.step("TreeEnsembleRegressor", x, n_targets=targets, aggregate_function=aggregate, **lists)


def tree_classifier(b: Pipeline, x: Value) -> list[Value]:
    lists = _listed(b, x, "class", 1 if (classes := b.draw.pick(2, 2, 3, 10)) == 2 else classes)
    return b.step("TreeEnsembleClassifier", x, count=2, classlabels_int64s=b.labels(classes), **lists)


def linear_model(b: Pipeline, x: Value) -> list[Value]:
    d, width = b.draw, x.shape[1]
    scores = d.pick(1, 2, 3, 17)
    terms: dict[str, Any] = {"coefficients": b.normal((scores * width,)) / math.sqrt(width)}
    terms |= {"intercepts": b.normal((scores,)), "post_transform": d.pick(*_TRANSFORMS)}
    if d.chance():
        return b.step("LinearRegressor", x, targets=scores, **terms)
    return b.step("LinearClassifier", x, count=2, classlabels_ints=b.labels(max(scores, 2)), **terms)


def svm(b: Pipeline, x: Value) -> list[Value]:
    d, width = b.draw, x.shape[1]
    counts = [d.between(1, 20) for _ in range(d.pick(1, 2, 2, 3, 5))]
    vectors, pairs = sum(counts), math.comb(len(counts), 2)
    terms: dict[str, Any] = {
        "kernel_type": d.pick("LINEAR", "POLY", "RBF", "SIGMOID"),
        "kernel_params": [1 / width, d.pick(0.0, 0.5), d.pick(2.0, 3.0, 4.0)],
        "support_vectors": b.normal((vectors * width,)) / 2,
        "coefficients": b.normal((vectors * max(len(counts) - 1, 1),)) / math.sqrt(vectors),
        "rho": b.normal((pairs or 1,)) / 2,
    }
    if not pairs:
        return b.step("SVMRegressor", x, n_supports=vectors, one_class=d.pick(0, 0, 1), **terms)
    terms |= {"prob_a": -abs(b.normal((pairs,))), "prob_b": b.normal((pairs,)) / 4} if d.chance() else {}
    terms |= {"post_transform": d.pick("NONE", *_TRANSFORMS), "classlabels_ints": b.labels(len(counts))}
    return b.step("SVMClassifier", x, count=2, vectors_per_class=counts, **terms)


FORESTS = tree_ensemble, tree_regressor, tree_classifier


def classical_graph(d: Draw, model: Callable[[Pipeline, Value], list[Value]] | None = None) -> RandomModel:
    b, model, is_open = Pipeline(d), model or d.pick(*FORESTS, linear_model, svm), d.chance(0.3)
    rows, width, has_gaps = d.pick(1, 1, 3, 8, 13, 37, 70), d.pick(1, 2, 5, 16, 17, 40), d.chance()
    x, steps = b.features((rows, width), has_gaps, is_open), d.pick(0, 0, 1, 2, 3)
    if has_gaps and (steps or model not in FORESTS):
        (x,) = b.step("Imputer", x, imputed_value_floats=b.grid((d.pick(1, width),)), replaced_value_float=math.nan)
    for _ in range(steps):
        x = _prepared(b, x)
    made = b.finished(model(b, x), 5 if model is tree_ensemble else 3)
    return replace(made, sizing=Sizing({"rows": (1, rows + d.between(0, 9))})) if is_open else made
