"""The tree ensembles of `ai.onnx.ml`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from inspect import Parameter, Signature, signature
from typing import Any

import numpy as np

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import Converter, choice
from crosskern.importers.onnx.scores import (
    TRANSFORMS,
    as_rows,
    best_label,
    both_scores,
    either_label,
    refuse_strings,
    transformed,
)
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT64, Array
from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, cast, constant
from crosskern.ops.forests import forest
from crosskern.ops.movement import pad, take
from crosskern.ops.precision import narrowed
from crosskern.ops.splits import Mode, Trees

_AGGREGATES = {"AVERAGE": "mean", "SUM": "add", "MIN": "min", "MAX": "max"}  # in the order of TreeEnsemble's numbers
_LEAF = -1
_MODES = {"LEAF": _LEAF} | {f"BRANCH_{mode.name}": mode.value for mode in Mode if mode != Mode.MEMBER}
_NODE_LISTS = ("treeids", "nodeids", "featureids", "modes", "truenodeids", "falsenodeids", "missing_value_tracks_true")
_TWO_CLASSES = "export it with one score, for class 0, or as a regressor"


def _aggregated(op: str, x: Node, trees: Trees, targets: int) -> Node:
    if op == "mean":
        return apply("divide", forest("add", x, trees, targets), len(trees.roots))
    return forest(op, x, trees, targets)


def _of_one_length(*lists: Any) -> list[Array]:
    if len(set(map(len, lists))) > 1:
        raise InputError("its lists of nodes, or of their votes, differ in length")
    return [x if isinstance(x, np.ndarray) else np.array(x, INT64) for x in lists]


def _tree_ensemble(
    x: Node,
    *,
    tree_roots: Sequence[int],
    nodes_modes: Array,
    nodes_featureids: Sequence[int],
    nodes_splits: Array,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    n_targets: int = 0,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Array | None = None,  # only a hint for speed
    membership_values: Array | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Node:
    op = choice("aggregate_function", aggregate_function, dict(enumerate(_AGGREGATES.values())))
    transform = choice("post_transform", post_transform, dict(enumerate(TRANSFORMS.values())))
    for mode in np.unique(nodes_modes).tolist():
        choice("nodes_modes", mode, dict(enumerate(Mode)))
    missing = nodes_missing_value_tracks_true or [0] * len(nodes_modes)
    children = nodes_truenodeids, nodes_trueleafs, nodes_falsenodeids, nodes_falseleafs
    modes, features, thresholds, is_nan_true, yes, yes_is_leaf, no, no_is_leaf = _of_one_length(
        nodes_modes, nodes_featureids, nodes_splits, missing, *children
    )
    targets, weights = _of_one_length(leaf_targetids, leaf_weights)
    if min(0, *tree_roots, yes.min(initial=0), no.min(initial=0)) < 0:
        raise InputError("a tree has a node at a negative position")
    values = np.zeros(0) if membership_values is None else membership_values
    askers = np.flatnonzero(modes == Mode.MEMBER)
    sets = np.split(values, np.flatnonzero(np.isnan(values)))  # a NaN ends each set, and is a member of none
    if len(sets) < len(askers):
        raise InputError(f"its membership_values have fewer than {len(askers)} sets")
    trees = Trees(
        roots=np.array(tree_roots, INT64),
        modes=modes,
        features=features,
        thresholds=thresholds,
        if_true=np.where(yes_is_leaf, ~yes, yes),
        if_false=np.where(no_is_leaf, ~no, no),
        is_nan_true=is_nan_true != 0,
        leaf_count=len(weights),
        voters=np.arange(len(weights)),
        targets=targets,
        weights=weights,
        sets=dict(zip(askers.tolist(), sets, strict=False)),
    )
    scores = _aggregated(op, _rows(x, trees), trees, n_targets or int(targets.max()) + 1)
    return narrowed(transform(scores), x.dtype)


def _rows(x: Node, trees: Trees) -> Node:
    return as_rows(x, FLOAT64 if FLOAT64 in (x.dtype, trees.thresholds.dtype) else FLOAT32)


def _with_lists(votes: str) -> Callable[[Converter], Converter]:
    """Declares the attributes that the two older operators share, which their converters take as `**lists`."""
    floats = "nodes_values", "nodes_hitrates", "base_values", f"{votes}_weights"
    names = [f"nodes_{name}" for name in _NODE_LISTS] + [f"{votes}_{name}" for name in ("treeids", "nodeids", "ids")]
    names += [name + suffix for name in floats for suffix in ("", "_as_tensor")]

    def declare(converter: Any) -> Any:
        *own, _ = signature(converter).parameters.values()
        converter.__signature__ = Signature([*own, *(Parameter(x, Parameter.KEYWORD_ONLY, default=()) for x in names)])
        return converter

    return declare


def _floats(lists: Mapping[str, Any], name: str) -> Array:
    found: Array = lists.get(f"{name}_as_tensor", np.array(lists.get(name, ()), FLOAT32))
    return found


def _listed_trees(lists: Mapping[str, Any], votes: str) -> tuple[Trees, Array]:
    """Reads nodes that are named by a tree and a number in it. Also gives the tree of each leaf."""
    for name in set(lists["nodes_modes"]):
        choice("nodes_modes", name, _MODES)
    modes = np.fromiter(map(_MODES.__getitem__, lists["nodes_modes"]), INT64)
    given = {f"nodes_{_NODE_LISTS[-1]}": np.zeros_like(modes)} | {name: x for name, x in lists.items() if len(x)}
    tree, number, features, modes, yes, no, is_nan_true, thresholds = _of_one_length(
        *(modes if name == "modes" else given[f"nodes_{name}"] for name in _NODE_LISTS), _floats(lists, "nodes_values")
    )
    voting_tree, voting_number, targets, weights = _of_one_length(
        *(lists.get(f"{votes}_{name}", ()) for name in ("treeids", "nodeids", "ids")),
        _floats(lists, f"{votes}_weights"),
    )
    is_leaf = modes == _LEAF
    is_branch = ~is_leaf
    nodes = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(is_branch) - 1)
    order = np.argsort(names := tree << 32 | number, stable=True)
    if not np.diff(names := names[order]).all():
        raise InputError("a tree has two nodes with one number")

    def found(in_tree: Array, numbers: Array) -> Array:
        places = np.searchsorted(names, wanted := in_tree << 32 | numbers).clip(max=len(names) - 1)
        if (absent := np.flatnonzero(names[places] != wanted)).size:
            raise InputError(f"tree {in_tree[absent[0]]} has no node {numbers[absent[0]]}")
        return np.asarray(nodes[order[places]])

    voters = found(voting_tree, voting_number)
    counts = voters < 0  # no walk ends at a branch, so its votes never count
    trees = Trees(
        roots=nodes[np.sort(np.unique(tree, return_index=True)[1])],
        modes=modes[is_branch],
        features=features[is_branch],
        thresholds=thresholds[is_branch],
        if_true=found(tree[is_branch], yes[is_branch]),
        if_false=found(tree[is_branch], no[is_branch]),
        is_nan_true=is_nan_true[is_branch] != 0,
        leaf_count=int(is_leaf.sum()),
        voters=~voters[counts],
        targets=targets[counts],
        weights=weights[counts],
    )
    return trees, tree[is_leaf]


def _shifted(scores: Node, base: Array) -> Node:
    if base.size not in (0, scores.shape[1]):
        raise InputError(f"it has {base.size} base values for {scores.shape[1]} scores")
    return apply("add", scores, constant(base, scores.dtype)) if base.size else scores


@_with_lists("target")
def _regressor(
    x: Node, *, n_targets: int = 1, aggregate_function: str = "SUM", post_transform: str = "NONE", **lists: Any
) -> Node:
    op, (trees, _) = choice("aggregate_function", aggregate_function, _AGGREGATES), _listed_trees(lists, "target")
    scores = _shifted(_aggregated(op, _rows(x, trees), trees, n_targets), _floats(lists, "base_values"))
    return cast(transformed(scores, post_transform), FLOAT32)


@_with_lists("class")
def _classifier(
    x: Node,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **lists: Any,
) -> list[Node]:
    refuse_strings(classlabels_strings)
    if not classlabels_int64s:
        raise InputError("it has no labels")
    (trees, owners), labels, base = _listed_trees(lists, "class"), classlabels_int64s, _floats(lists, "base_values")
    x, is_certain = _rows(x, trees), _always_voted(trees, owners, len(labels))
    if len(labels) == 2:
        label, result = _two_classes(x, trees, base, labels, is_certain[1], post_transform)
        return [label, cast(result, FLOAT32)]
    ranked = scores = _shifted(forest("add", x, trees, len(labels)), base)
    if not (base.size or is_certain.all()):  # a class that gets no vote cannot win
        votes = forest("max", x, replace(trees, weights=np.ones_like(trees.weights)), len(labels))
        ranked = apply(lambda score, vote: select(vote > 0, score, -np.inf), scores, votes)
    label = best_label(ranked, labels) if len(labels) > 1 else either_label(scores, 0, labels)
    return [label, cast(transformed(scores, post_transform), FLOAT32)]


def _always_voted(trees: Trees, owners: Array, classes: int) -> Array:
    """For each class, whether some tree votes for it in every leaf."""
    _, tree, leaves = np.unique(owners, return_inverse=True, return_counts=True)
    leaf, target = np.divmod(np.unique(trees.voters * classes + trees.targets.clip(0, classes - 1)), classes)
    pairs, votes = np.unique(tree[leaf] * classes + target, return_counts=True)
    return np.isin(np.arange(classes), pairs[votes == leaves[pairs // classes]] % classes)


def _two_classes(
    x: Node, trees: Trees, base: Array, labels: Sequence[int], has_second: bool, post_transform: str
) -> tuple[Node, Node]:
    """Follows ONNX Runtime, except where that drops the votes for a class, which is refused."""
    has_first, is_probability = bool((trees.targets == 0).any()), bool((trees.weights >= 0).all())
    threshold = 0.5 if is_probability else 0
    if not trees.targets.any():  # the usual case: the score of the second class is filed under the first
        score = _shifted(forest("add", x, trees, 1), base[:1])
        label = either_label(score, threshold, labels)
        if base.size < 2:
            return label, both_scores(score, post_transform, is_probability)
        return label, transformed(pad(score, [(0, 0), (0, 1)]), post_transform)
    if not has_second:
        raise NotSupported(f"only some of its leaves vote for the second of two classes; {_TWO_CLASSES}")
    if base.size > 1:
        raise NotSupported(f"two base values and votes for the second of two classes have no meaning; {_TWO_CLASSES}")
    scores = _shifted(forest("add", x, trees, 2), np.append(base, 0) if has_first and base.size else base[:0])
    second = take(scores, {1: slice(1, 2)})
    label = either_label(second, 0, (0, 1)) if has_first else either_label(second, threshold, labels)
    return label, transformed(scores, post_transform)


CONVERTERS: dict[str, Converter] = {
    "ai.onnx.ml.TreeEnsemble": _tree_ensemble,
    "ai.onnx.ml.TreeEnsembleClassifier": _classifier,
    "ai.onnx.ml.TreeEnsembleRegressor": _regressor,
}
