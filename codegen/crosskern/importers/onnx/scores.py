"""What the classifiers and regressors of `ai.onnx.ml` share: rows of features, labels, and the transforms of scores.

The standard says little about one score and two classes. Exporters write for ONNX Runtime, so this follows that.
"""

import math
from collections.abc import Callable, Sequence

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import choice, refuse_setting
from crosskern.ir.dtypes import FLOAT32, INT64, DType
from crosskern.ir.expr import Expr, call, const, select
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, cast, constant, reshape
from crosskern.ops.functions import sigmoid
from crosskern.ops.movement import concat, pick
from crosskern.ops.reductions import arg_reduce, reduce, softmax

NO_STRINGS = (
    "strings are not supported; number the labels or categories, as with scikit-learn's LabelEncoder or "
    "OrdinalEncoder, and train and export the model again"
)


def refuse_strings(*attributes: Sequence[str]) -> None:
    if any(attributes):
        refuse_setting(NO_STRINGS)


def as_rows(x: Node, dtype: DType = FLOAT32) -> Node:
    """A vector is one row."""
    if x.dtype.hasobject:
        raise NotSupported(NO_STRINGS)
    if x.rank not in (1, 2):
        raise InputError(f"its input must have one axis or two, not {x.rank}")
    return cast(x if x.rank == 2 else reshape(x, (1, x.size)), dtype)


def _probit(p: Expr) -> Expr:
    """By Winitzki's inverse of erf, as in ONNX's reference and in ONNX Runtime. It is within 0.2% of the true one."""
    x, a = 2 * p - 1, 0.147
    log = call("log", (1 - x) * (1 + x))
    middle = 2 / (math.pi * a) + log / 2
    size = math.sqrt(2) * call("sqrt", call("sqrt", middle * middle - log * (1 / a)) - middle)
    return select(x < 0, -size, size)


def _softmax_zero(scores: Node) -> Node:
    """A softmax in which a score of about zero stays so."""
    peak = reduce("max", scores, [1])
    is_zero = apply(lambda s: call("abs", s) <= 1e-7, scores)
    powers = apply(
        lambda s, top, zero: select(zero, s * call("exp", -top), call("exp", s - top)), scores, peak, is_zero
    )
    return apply("divide", powers, reduce("add", apply(lambda p, zero: select(zero, 0, p), powers, is_zero), [1]))


# In the order of TreeEnsemble's numbers.
TRANSFORMS: dict[str, Callable[[Node], Node]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: softmax(scores, [1]),
    "LOGISTIC": lambda scores: apply(sigmoid, scores),
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": lambda scores: apply(_probit, scores),
}


def transformed(scores: Node, post_transform: str) -> Node:
    """Only PROBIT acts on a single score."""
    transform: Callable[[Node], Node] = choice("post_transform", post_transform, TRANSFORMS)
    return transform(scores) if scores.shape[1] > 1 or post_transform == "PROBIT" else scores


def both_scores(score: Node, post_transform: str, is_probability: bool) -> Node:
    """The scores of two classes, from that of the second."""
    choice("post_transform", post_transform, TRANSFORMS)
    if post_transform == "PROBIT":
        refuse_setting("PROBIT is not defined for two classes with one score; export it with post_transform NONE")
    is_logistic = post_transform == "LOGISTIC"
    pair = concat([apply(lambda s: 1 - s if is_probability and not is_logistic else -s, score), score], 1)
    return apply(sigmoid, pair) if is_logistic else pair


def best_label(scores: Node, labels: Sequence[int]) -> Node:
    """The label of the first of the highest scores."""
    if len(labels) != scores.shape[1]:
        raise InputError(f"it has {len(labels)} labels for {scores.shape[1]} classes")
    return pick(constant(labels, INT64), arg_reduce("max", scores, 1, keep=False), 0)


def either_label(score: Node, threshold: float, labels: Sequence[int]) -> Node:
    """The second of two labels where a column of scores exceeds the threshold. Without two labels they are 0 and 1."""
    no, yes = (const(label, INT64) for label in (labels if len(labels) == 2 else (0, 1)))
    return apply(lambda s: select(s > threshold, yes, no), reshape(score, score.shape[:1]))
