"""The linear models and support vector machines of `ai.onnx.ml`. They compute in float32, whatever their input."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from crosskern.errors import InputError
from crosskern.importers.model import Converter, choice, require
from crosskern.importers.onnx.scores import (
    TRANSFORMS,
    as_rows,
    best_label,
    both_scores,
    either_label,
    refuse_strings,
    transformed,
)
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, INT32, Array
from crosskern.ir.expr import Expr, call, fold, select
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, axis
from crosskern.ops.basic import apply, compute, constant, power
from crosskern.ops.coupling import coupled
from crosskern.ops.functions import clip, sigmoid
from crosskern.ops.linear import matmul
from crosskern.ops.movement import concat, matrix_transpose, pick, take
from crosskern.ops.reductions import reduce

_LEAST_PROBABILITY = 1e-7  # of a class within a pair, as in LIBSVM


def _columns(values: ArrayLike, count: int, x: Node) -> Node:
    """Stands `count` vectors side by side, each as long as a row of `x`."""
    if (array := np.array(values, FLOAT32)).size != count * x.shape[1]:
        raise InputError(f"it has {array.size} values for {count} x {x.shape[1]} features")
    return constant(array.reshape(count, x.shape[1]).T)


def _affine(x: Node, coefficients: Sequence[float], count: int, intercepts: Sequence[float]) -> Node:
    products = matmul(x, _columns(coefficients, count, x))
    return apply("add", products, constant(intercepts, FLOAT32)) if intercepts else products


def _linear_regressor(
    x: Node,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Node:
    if len(intercepts) not in (0, targets):
        raise InputError(f"it has {len(intercepts)} intercepts for {targets} targets")
    return transformed(_affine(as_rows(x), coefficients, targets, intercepts), post_transform)


def _linear_classifier(
    x: Node,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,  # it only tells how the model was trained
    post_transform: str = "NONE",
) -> list[Node]:
    refuse_strings(classlabels_strings)
    x, labels = as_rows(x), classlabels_ints
    scores = _affine(x, coefficients, len(intercepts) or len(coefficients) // x.shape[1], intercepts)
    if scores.shape[1] > 1:
        return [best_label(scores, labels), transformed(scores, post_transform)]
    result = both_scores(scores, post_transform, True) if len(labels) == 2 else transformed(scores, post_transform)
    return [either_label(scores, 0, labels), result]


def _squared_distances(x: Node, columns: Node) -> Node:
    """From each row to each column. Expanding the square would be quicker, but would lose the small distances."""

    def distance(row: Index, column: Index) -> Expr:
        k = axis(x.shape[1])
        difference = x.at(row, k) - columns.at(k, column)
        return fold("add", difference * difference, k)

    return compute((x.shape[0], columns.shape[1]), distance)


def _cdist(a: Node, b: Node, *, metric: str = "sqeuclidean") -> Node:
    takes_root = choice("metric", metric, {"sqeuclidean": False, "euclidean": True})
    if (a.rank, b.rank) != (2, 2) or a.shape[1] != b.shape[1]:
        raise InputError(f"it needs two matrices of one width, not {list(a.shape)} and {list(b.shape)}")
    squares = _squared_distances(a, matrix_transpose(b))
    return apply("sqrt", squares) if takes_root else squares


def _similarities(x: Node, vectors: Sequence[float], count: int, kernel_type: str, parameters: Sequence[float]) -> Node:
    """The kernel of each row with each support vector."""
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)

    def shifted(columns: Node) -> Node:
        return apply(lambda product: gamma * product + offset, matmul(x, columns))

    kernels: dict[str, Callable[[Node], Node]] = {
        "LINEAR": lambda columns: matmul(x, columns),
        "POLY": lambda columns: power(shifted(columns), constant(degree, FLOAT32)),
        "RBF": lambda columns: apply(lambda d: call("exp", -gamma * d), _squared_distances(x, columns)),
        "SIGMOID": lambda columns: apply("tanh", shifted(columns)),
    }
    kernel: Callable[[Node], Node] = choice("kernel_type", kernel_type, kernels)
    return kernel(_columns(vectors, count, x))


def _svm_regressor(
    x: Node,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Node:
    require("post_transform", post_transform, *(name for name in TRANSFORMS if name != "PROBIT"))  # none acts on one
    x = as_rows(x)
    terms = _similarities(x, support_vectors, n_supports, kernel_type, kernel_params) if n_supports else x
    score = _affine(terms, coefficients, 1, rho[:1])
    return apply(lambda s: select(s > 0, expr.const(1, FLOAT32), -1), score) if one_class else score


def _svm_classifier(
    x: Node,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> list[Node]:
    """With support vectors, each pair of classes has a decision, which is positive for the first of the two."""
    refuse_strings(classlabels_strings)
    x, labels, classes = as_rows(x), classlabels_ints, len(classlabels_ints)
    if not (count := sum(vectors_per_class)):
        scores = _affine(x, coefficients, classes, rho[:1])
        label = best_label(scores, labels)
        if classes == 2 and not prob_a:  # ONNX Runtime then asks only whether the better score is high enough
            best, is_probability = reduce("max", scores, [1], keep=False), min(coefficients) >= 0
            label = apply(lambda b, other: select(b >= 0.5 if is_probability else b > 0, labels[1], other), best, label)
        return [label, transformed(scores, post_transform)]
    if len(vectors_per_class) != classes or len(rho) != classes * (classes - 1) // 2:
        raise InputError(f"its vectors_per_class and rho do not suit {classes} classes")
    similarities = _similarities(x, support_vectors, count, kernel_type, kernel_params)
    weights = np.array(coefficients, FLOAT32).reshape(classes - 1, count)
    decisions = apply("add", _pair_sums(similarities, weights, vectors_per_class), constant(rho, FLOAT32))
    wins = _by_classes(apply(lambda d: expr.cast(d > 0, INT32), decisions), classes)
    label = best_label(reduce("add", wins, [2], keep=False), labels)
    if prob_a:
        line = (constant(values, FLOAT32) for values in (prob_a, prob_b))
        chances = apply(_platt, decisions, *line)
        return [label, transformed(coupled(_by_classes(chances, classes)), post_transform)]
    if classes == 2:
        return [label, both_scores(decisions, post_transform, post_transform != "NONE")]
    return [label, transformed(decisions, post_transform)]


def _platt(decision: Expr, slope: Expr, intercept: Expr) -> Expr:
    return clip(sigmoid(-(decision * slope + intercept)), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)


def _pair_sums(similarities: Node, weights: Array, counts: Sequence[int]) -> Node:
    """Sums over the support vectors of each pair's two classes. A vector has a weight against each other class."""
    others, spans = len(counts) - 1, [slice(*ends) for ends in pairwise(np.cumsum([0, *counts]).tolist())]
    if others == 1:
        return matmul(similarities, constant(weights.T))
    sums = concat([matmul(take(similarities, {1: span}), constant(weights[:, span].T)) for span in spans], 1)
    first, second = np.triu_indices(len(counts), 1)
    return apply("add", *(pick(sums, constant(n), 1) for n in (first * others + second - 1, second * others + first)))


def _by_classes(pairs: Node, classes: int) -> Node:
    """Spreads each row's pairs over a square: the value above the diagonal, 1 less the value below it, and 0 on it."""
    positions = np.zeros((classes, classes), INT32)
    positions[np.triu_indices(classes, 1)] = np.arange(pairs.shape[1])
    sides = constant(np.sign(np.arange(classes) - np.arange(classes)[:, None]), INT32)
    values = pick(pairs, constant(positions + positions.T), 1)
    return apply(lambda value, side: select(side > 0, value, select(side < 0, 1 - value, 0)), values, sides)


CONVERTERS: dict[str, Converter] = {
    "ai.onnx.ml.LinearClassifier": _linear_classifier,
    "ai.onnx.ml.LinearRegressor": _linear_regressor,
    "ai.onnx.ml.SVMClassifier": _svm_classifier,
    "ai.onnx.ml.SVMRegressor": _svm_regressor,
    "com.microsoft.CDist": _cdist,
}
