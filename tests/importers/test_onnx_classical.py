"""The classical models of `ai.onnx.ml`, against ONNX Runtime, scikit-learn and arithmetic done by hand."""

import math
from itertools import product

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from benchmarks.forests import forest
from crosskern import InputError
from crosskern.build.host import resolve_targets
from crosskern.errors import RejectedInput
from crosskern.fuzzing.classical_graphs import FORESTS, classical_graph, svm
from crosskern.fuzzing.draw import Draw
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from tests.support.graphs import Batch, assert_matches
from tests.support.models import crosskern, node, normal, run_onnxruntime, save_onnx
from tests.support.slow import slow, slow_unless_native

NAN, INF = math.nan, math.inf
SIGNS = np.float32([[-1], [1]])
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}


def ml(op, inputs, outputs, **attributes):
    return node(op, inputs, outputs, domain="com.microsoft" if op == "CDist" else "ai.onnx.ml", **attributes)


def save(path, nodes, feeds, outputs, version=3):
    model = onnx.load(save_onnx(path, nodes, feeds, outputs))
    model.opset_import.extend([helper.make_opsetid("ai.onnx.ml", version), helper.make_opsetid("com.microsoft", 1)])
    path.unlink()
    onnx.save(model, path)
    return path


def single(folder, op, *arrays, version=3, **attributes):
    """A model of one node, and its feeds."""
    feeds, outputs = {f"x{n}": x for n, x in enumerate(arrays)}, ["label", "y"] if "Classifier" in op else ["y"]
    return save(folder / "model.onnx", [ml(op, [*feeds], outputs, **attributes)], feeds, outputs, version), feeds


def evaluated(path, feeds):
    return evaluate(load_graph(path, {}), [*feeds.values()])


def check(path, feeds):
    for actual, expected in zip(evaluated(path, feeds), run_onnxruntime(path, feeds), strict=True):
        assert_matches(actual, expected, rtol=1e-5, atol=1e-5)


def votes(prefix, *ballots):
    """Each ballot is a node of the stump, a target and a weight."""
    columns = dict(zip(("nodeids", "ids", "weights"), map(list, zip(*ballots, strict=True)), strict=True))
    return {f"{prefix}_{name}": values for name, values in (columns | {"treeids": [0] * len(ballots)}).items()}


def stumps(modes, splits, **attributes):
    """A TreeEnsemble whose target n is 1 where test n holds."""
    count = len(modes)
    return {
        "version": 5,
        "n_targets": count,
        "tree_roots": range(count),
        "nodes_modes": numpy_helper.from_array(np.uint8(modes)),
        "nodes_splits": numpy_helper.from_array(splits),
        "nodes_featureids": [0] * count,
        "nodes_truenodeids": range(count),
        "nodes_falsenodeids": range(count, 2 * count),
        "nodes_trueleafs": [1] * count,
        "nodes_falseleafs": [1] * count,
        "leaf_targetids": [*range(count)] * 2,
        "leaf_weights": numpy_helper.from_array(np.repeat([1, 0], count).astype(splits.dtype)),
    } | attributes


TABLE = np.float32([[-3, 1, 0.5], [0, 0, 0], [-2, -1, -4], [1.7, -0.5, 3]])
GAPS = np.float32([[NAN, 1, -0.0], [3, NAN, 7]])
FEATURES = [
    ("Scaler", [TABLE.astype(dtype)], {"offset": [1.0, 2, 3], "scale": [0.5, -1, 2]}) for dtype in ("f", "d", "i8")
] + [
    *(("Normalizer", [x], {"norm": norm}) for norm in ("MAX", "L1", "L2") for x in (TABLE, TABLE[0], GAPS)),
    ("Binarizer", [TABLE], {"threshold": 0.5}),
    ("Imputer", [GAPS], {"imputed_value_floats": [4.0, 5, 6], "replaced_value_float": NAN}),
    ("Imputer", [TABLE.astype("i8")], {"imputed_value_int64s": [9], "replaced_value_int64": -1}),
    *(("OneHotEncoder", [x], {"cats_int64s": [3, 0, -2, 1]}) for x in (TABLE, TABLE.astype("i8"))),
    ("LabelEncoder", [TABLE.astype("i8")], {"keys_int64s": [3, -4, 0, 1, -1], "values_int64s": [5, 6, 7, 8, 9]}),
    ("LabelEncoder", [GAPS], {"keys_floats": [7.0, NAN, 0], "values_floats": [1.0, 2, 3], "version": 4}),
    *(("ArrayFeatureExtractor", [x, np.int64([[2], [0]])], {}) for x in (TABLE, TABLE[0], TABLE[None])),
    ("FeatureVectorizer", [TABLE, TABLE[:, :1]], {"inputdimensions": [2, 3]}),
    *(("CDist", [TABLE, normal(5, 3)], {"metric": metric}) for metric in ("euclidean", "sqeuclidean")),
]


@pytest.mark.parametrize(("op", "arrays", "attributes"), FEATURES, ids=[case[0] for case in FEATURES])
def test_features(op, arrays, attributes, tmp_path):
    check(*single(tmp_path, op, *arrays, **attributes))


def test_a_nan_is_in_no_category(tmp_path):
    """ONNX Runtime casts it to an integer, which gives the category 0 on ARM."""
    (hot,) = evaluated(*single(tmp_path, "OneHotEncoder", np.float32([NAN, 0, 3]), cats_int64s=[3, 0]))
    assert hot.tolist() == [[0, 0], [0, 1], [1, 0]]


def test_an_unknown_category_may_end_the_run(tmp_path):
    with pytest.raises(RejectedInput, match="none of its categories"):
        evaluated(*single(tmp_path, "OneHotEncoder", np.int64([1, 2]), cats_int64s=[1], zeros=0))


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"])
@pytest.mark.parametrize("intercepts", [[0.3], [0.3, 0.0, 0.6]])
def test_transforms(transform, intercepts, tmp_path):
    terms = {"coefficients": [0.2, 0.0, -0.1][: len(intercepts)], "intercepts": intercepts, "post_transform": transform}
    check(*single(tmp_path, "LinearRegressor", SIGNS, targets=len(intercepts), **terms))


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
def test_two_classes(transform, tmp_path):
    ballots = [[(1, n, low), (2, n, 0.7)] for n in (0, 1) for low in (0.2, -0.2)]
    for own, base in product([*ballots, ballots[0] + ballots[3]], (None, [0.1], [0.1, 0.3])):
        if len(base or ()) < 2 or own in ballots[:2]:
            lists = STUMP | votes("class", *own) | {"base_values": base, "post_transform": transform}
            check(*single(tmp_path, "TreeEnsembleClassifier", SIGNS, classlabels_int64s=[5, 9], **lists))
    terms = {"rho": [0.1], "kernel_params": [0.0, 0, 0], "classlabels_ints": [5, 9], "post_transform": transform}
    for weights in [0.2, 0.7], [0.2, -0.7]:  # without support vectors
        check(*single(tmp_path, "SVMClassifier", SIGNS, coefficients=weights, **terms))


def test_a_class_without_a_vote_cannot_win(tmp_path):
    lists = STUMP | votes("class", (1, 1, -1.0), (2, 2, -0.5))
    check(*single(tmp_path, "TreeEnsembleClassifier", SIGNS, classlabels_int64s=[5, 6, 7], **lists))


def test_a_tree_may_be_a_leaf(tmp_path):
    leaf = {name: values[1:2] for name, values in STUMP.items()} | votes("target", (1, 0, 2.5))
    check(*single(tmp_path, "TreeEnsembleRegressor", SIGNS, n_targets=1, **leaf))


def test_tree_ensemble_numbers_its_transforms_as_the_standard_does(tmp_path):
    """ONNX Runtime 1.32 swaps these two."""
    x, share = np.float32([[0]]), math.e / (1 + math.e)
    for number, expected in (1, [share, 1 - share]), (2, [share, 0.5]):
        attributes = stumps([0, 1], np.float32([0, 0]), post_transform=number)
        assert_matches(*evaluated(*single(tmp_path, "TreeEnsemble", x, **attributes)), np.float32([expected]))


def add_edge_values(batch, folder, dtype):
    """Every mode, at thresholds where a rewritten comparison could go wrong, against NumPy's comparisons."""
    tiny, largest = np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max
    edges = np.array(
        [0, -0.0, tiny, -tiny, 0.1, np.nextafter(dtype(0.1), dtype(1)), -2, largest, INF, -INF, NAN], dtype
    )
    tests = np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal
    cases = [(m, t, is_true, test(edges, t)) for m, test in enumerate(tests) for t in edges for is_true in (0, 1)]
    sets = edges[:0], edges[:1], edges[[2, 4, 5, 6, 8]], edges[:-1]
    cases += [(6, 0, is_true, np.isin(edges, members)) for members in sets for is_true in (0, 1)]
    modes, splits, missing, holds = zip(*cases, strict=True)
    members = np.concatenate([np.append(members, dtype(NAN)) for members in sets for _ in (0, 1)])
    more = {"nodes_missing_value_tracks_true": missing, "membership_values": numpy_helper.from_array(members)}
    path, feeds = single(folder, "TreeEnsemble", edges[:, None], **stumps(modes, np.array(splits, dtype), **more))
    expected = np.transpose(holds) | np.outer(np.isnan(edges), missing).astype(bool)
    batch.include(load_graph(path, {}), [*feeds.values()], [expected.astype(dtype)], dtype.__name__)


def add_model(batch, path, content, feeds, label):
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    graph = load_graph(path, {name: x.shape for name, x in feeds.items()})
    batch.include(graph, [*feeds.values()], run_onnxruntime(path, feeds), label)


def add_random(batch, folder, seeds, model=None):
    for seed in seeds:
        made = classical_graph(Draw(seed), model)
        add_model(batch, folder / "random.onnx", made.content, {"x0": made.inputs[0]}, f"seed {seed}")


def test_random_pipelines(tmp_path):
    add_random(batch := Batch(), tmp_path, range(120))
    batch.check(None)


def test_the_kernels(target, tmp_path):
    if target.name != "armv7-neon":  # it takes fewer walks at once
        slow_unless_native(target)
    batch = Batch()
    for dtype in np.float32, np.float64:
        add_edge_values(batch, tmp_path, dtype)
    for model in FORESTS:
        add_random(batch, tmp_path, range(2), model)
    add_random(batch, tmp_path, (1, 7), svm)  # with probabilities for five classes and for two
    for classes in 0, 3:
        model, feeds = forest(
            11, 4 if classes else 9, 13 if target.is_microcontroller else 1100, classes
        )  # several blocks of rows
        add_model(batch, tmp_path / "forest.onnx", model.SerializeToString(), feeds, "forest")
    assert any(getattr(x.kind, "name", "") == "couple" for x in batch.graph.nodes)
    batch.check(None)
    batch.check(target)


@slow
def test_a_tree_too_wide_for_16_bit_distances(tmp_path):
    model, feeds = forest(1, 17, 11)
    add_model(batch := Batch(), tmp_path / "model.onnx", model.SerializeToString(), feeds, "wide")
    assert any(x.dtype == np.uint64 for x in batch.graph.nodes)
    for target in None, *resolve_targets(["native"]):
        batch.check(target)


REGRESSOR = STUMP | votes("target", (1, 0, 1.0), (2, 0, 2.0)) | {"n_targets": 1}
BINARY = STUMP | {"classlabels_int64s": [0, 1]}
REFUSALS = [
    ("LinearClassifier", {"coefficients": [1.0], "classlabels_strings": ["a", "b"]}, "strings .* LabelEncoder"),
    ("TreeEnsembleClassifier", STUMP | {"classlabels_strings": ["a", "b"]}, "strings .* LabelEncoder"),
    ("LabelEncoder", {"keys_floats": [1.0], "values_strings": ["a"]}, "strings .* LabelEncoder"),
    ("LinearRegressor", {"coefficients": [1.0, 2.0]}, "2 values for 1 x 1 features"),
    ("ZipMap", {"classlabels_int64s": [1, 2]}, "2 labels for 1 scores"),
    ("TreeEnsembleRegressor", REGRESSOR | {"nodes_truenodeids": [0, 0, 0]}, "leads back to itself"),
    ("TreeEnsembleRegressor", REGRESSOR | {"nodes_truenodeids": [7, 0, 0]}, "tree 0 has no node 7"),
    ("TreeEnsembleRegressor", REGRESSOR | {"nodes_featureids": [1, 0, 0]}, "the feature 1, but there are only 1"),
    ("TreeEnsembleRegressor", REGRESSOR | {"target_ids": [0, 1]}, "the target 1, but there are only 1"),
    ("TreeEnsembleRegressor", REGRESSOR | {"nodes_values": [0.0]}, "differ in length"),
    ("TreeEnsembleRegressor", REGRESSOR | {"nodes_modes": ["NEAR", "LEAF", "LEAF"]}, "nodes_modes='NEAR'"),
    ("TreeEnsembleRegressor", REGRESSOR | {"pruning": 1}, "attribute 'pruning'"),
    ("TreeEnsemble", stumps([0], np.float32([0]), nodes_truenodeids=[2]), "the leaf 2, but there are only 2"),
    ("TreeEnsembleClassifier", BINARY | votes("class", (1, 0, 1.0), (2, 1, 1.0)), "only some of its leaves"),
    ("TreeEnsembleClassifier", BINARY | votes("class", (1, 0, 1.0)) | {"post_transform": "PROBIT"}, "PROBIT is not"),
    (
        "TreeEnsembleClassifier",
        BINARY | votes("class", (1, 1, 1.0), (2, 1, 1.0)) | {"base_values": [0.0, 1.0]},
        "two base values",
    ),
]


@pytest.mark.parametrize(("op", "attributes", "reason"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_refusals(op, attributes, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        evaluated(*single(tmp_path, op, SIGNS, **attributes))


def test_a_zip_map_gives_its_tensor_to_every_command(tmp_path):
    lists = STUMP | votes("class", (1, 0, 0.25), (2, 0, 0.75)) | {"classlabels_int64s": [5, 9]}
    nodes = [
        ml("TreeEnsembleClassifier", ["x"], ["label", "scores"], **lists),
        ml("ZipMap", ["scores"], ["maps"], classlabels_int64s=[5, 9]),
        node("Identity", ["maps"], ["y"]),
    ]
    model = onnx.load(save(tmp_path / "plain.onnx", nodes, {"x": ("rows", 1)}, ["label", "y"]))
    entry = helper.make_map_type_proto(
        onnx.TensorProto.INT64, helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    )
    model.graph.output[1].type.CopyFrom(helper.make_sequence_type_proto(entry))
    onnx.save(model, path := tmp_path / "model.onnx")
    suite, note = tmp_path / "suite", "'y' is the tensor before its ZipMap, 'scores', with a column for each of the"
    for command in (
        ("generate", path, "-o", tmp_path / "project", "--input", "x=2x1"),
        ("record", path, "-o", suite, "--dim", "rows=1..11"),
        ("verify", suite, "-t", "native", "-t", "onnxruntime"),
    ):
        assert crosskern(*command).count(f"{note} labels 5, 9") == 1
    x, y = (np.load(suite / "case0" / name) for name in ("input_0.npy", "output_1.npy"))
    assert_matches(y, np.where(x > 0, [0.25, 0.75], [0.75, 0.25]).astype(np.float32))
