"""The catalogue's losses against their formulas in NumPy, and their gradients against finite differences."""

import itertools
from functools import partial

import numpy as np
import pytest

from tests.support.activations import softmax
from tests.support.catalogue import by_differences, check, each, example, uniform
from tests.support.tables import assert_all_pass, row, verdicts

X, Y, DY, ONE = uniform(4, 3), uniform(4, 3, seed=1), uniform(4, 3, seed=2), np.float32([1.5])
P, Q = uniform(4, 3, low=0.1, high=0.9), uniform(4, 3, low=0, high=1, seed=1)
TARGET, WEIGHT = np.int32([2, 1, 0, 2]), np.float32([0.5, 2, 1.25])
IMAGES, PIXELS = uniform(2, 3, 2, 4), uniform(2, 2, 4, low=0, high=3, dtype=np.int64)
REDUCE = {"none": np.positive, "mean": np.mean, "sum": np.sum}


def binary_cross_entropy(x, y, weight=1):
    return -weight * (y * np.log(x) + (1 - y) * np.log(1 - x))


def smooth_l1(x, y):
    return np.where(abs(x - y) < 0.7, (x - y) ** 2 / 1.4, abs(x - y) - 0.35)


def pointwise(reduction):
    """The examples of the losses that compare element with element."""
    reduce, dy = REDUCE[reduction], DY if reduction == "none" else ONE
    case = partial(example, reduction=reduction)

    def gradient(loss, at):
        return lambda *_: by_differences(lambda x: reduce(loss(x)), at.astype(float), dy)

    return [
        case("binary_cross_entropy", P, Q, X, expected=lambda *inputs: reduce(binary_cross_entropy(*inputs))),
        case("binary_cross_entropy_grad", P, Q, dy, X, expected=gradient(lambda x: binary_cross_entropy(x, Q, X), P)),
        case("kl_div_loss_grad", dy, X, P, expected=gradient(lambda x: P * (np.log(P) - x), X)),
        case("lp_loss", X, Y, p=1, expected=lambda x, y: reduce(abs(x - y))),
        case("l1_loss_grad", dy, X, Y, expected=gradient(lambda x: abs(x - Y), X)),
        case("mse_loss", X, Y, expected=lambda x, y: reduce((x - y) ** 2)),
        case("mse_loss_grad", X, Y, dy, expected=gradient(lambda x: (x - Y) ** 2, X)),
        case("smooth_l1_loss_v2", X, Y, sigma=0.7, expected=lambda x, y: reduce(smooth_l1(x, y))),
        case("smooth_l1_loss_grad_v2", X, Y, dy, sigma=0.7, expected=gradient(lambda x: smooth_l1(x, Y), X)),
    ]


def likelihood(x, target, reduction, smoothing=0):
    """The loss of log-probabilities with WEIGHT, and the targets' weights in all. Class 1 is ignored."""
    losses, total = np.zeros(target.shape), 0
    for index in np.ndindex(target.shape):
        if target[index] != 1:
            terms = -np.moveaxis(x, 1, -1)[index] * WEIGHT
            losses[index] = (1 - smoothing) * terms[target[index]] + smoothing * terms.mean()
            total += float(WEIGHT[target[index]])
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / total}[reduction], total


def of_classes(reduction):
    dy = uniform(4) if reduction == "none" else ONE
    case = partial(example, reduction=reduction, ignore_index=1)
    loss, total = likelihood(X.astype(float), TARGET, reduction)

    def cross_entropy(x):
        return likelihood(np.log(softmax(x)), TARGET, reduction, 0.3)[0].reshape(-1)

    return [
        case("nll_loss", X, TARGET, WEIGHT, expected=lambda *_: (loss, None if reduction == "none" else total)),
        case(
            "nll_loss_grad",
            *(X, dy, TARGET, WEIGHT, np.float32(total)),
            expected=lambda x, *_: by_differences(lambda x: likelihood(x, TARGET, reduction)[0], x, dy),
        ),
        case(
            "cross_entropy_loss",
            *(X, TARGET, WEIGHT),
            label_smoothing=0.3,
            expected=lambda x, *_: (cross_entropy(x), np.log(softmax(x)), None, None),
        ),
        case(
            "cross_entropy_loss_grad",
            *(dy, np.log(softmax(X)), TARGET, WEIGHT),
            label_smoothing=0.3,
            expected=lambda *_: by_differences(cross_entropy, X.astype(float), dy),
        ),
    ]


def with_logits(x, labels):
    """TensorFlow's second output is the gradient only where the labels sum to 1."""
    x, labels = np.broadcast_arrays(x, labels)
    return -(labels * np.log(softmax(x))).sum(-1), softmax(x) - labels


def by_alignments(log_probs, targets):
    """Sums over each path that spells the target, once repeats and then the blank, 2, are dropped."""
    losses = []
    for n, (steps, target) in enumerate(targets):
        paths = itertools.product(range(3), repeat=steps)
        spelt = [path for path in paths if [c for c, _ in itertools.groupby(path) if c != 2] == target]
        losses.append(-np.log(sum(np.exp(log_probs[range(steps), n, path].sum()) for path in spelt)))
    return np.array(losses), None


def chamfer(first, second):
    distances = np.array(
        [abs((x + 1j * y)[:, None] - u - 1j * v) ** 2 for x, y, u, v in zip(*first, *second, strict=True)]
    )
    return distances.min(2), distances.min(1), distances.argmin(2), distances.argmin(1)


def shard(x, _, largest):
    shifted = x - largest[:, None]
    predicted = np.r_[0, shifted[1, 0], shifted[2, 2], 0]
    return predicted, np.exp(shifted).sum(1), np.exp(shifted), np.r_[0, 0, 2, 0], np.r_[1, 0, 0, 1]


EXAMPLES = [
    *(case for reduction in REDUCE for case in (*pointwise(reduction), *of_classes(reduction))),
    example("binary_cross_entropy", np.float32([0, 1, 1]), np.float32([1, 0.5, 1]), expected=lambda *_: 50.0),
    example("binary_cross_entropy_grad", P, Q, ONE, expected=lambda x, y, dy: dy * (x - y) / (x - x * x) / 12),
    example(
        "kl_div_loss_grad",
        *(ONE, X, Y[0]),
        reduction="batchmean",
        log_target=True,
        expected=lambda dy, x, y: by_differences(lambda x: (np.exp(y) * (y - x)).sum() / 4, x, dy),
    ),
    example("l2_loss", X.astype(np.float16), expected=lambda x: np.sum(x**2) / 2),
    example("lp_loss", X[:0], Y[:0], reduction="sum", expected=lambda *_: 0.0),
    example("nll_loss", X[0], np.uint8([2]), expected=lambda x, _: (-x[2], 1.0)),
    example(
        "nll_loss", IMAGES, PIXELS, WEIGHT, ignore_index=1, expected=lambda x, target, _: likelihood(x, target, "mean")
    ),
    example(
        "nll_loss_grad",
        *(IMAGES, ONE, PIXELS, WEIGHT, ONE),
        reduction="sum",
        ignore_index=1,
        expected=lambda x, dy, *_: by_differences(lambda x: likelihood(x, PIXELS, "sum")[0], x, dy),
    ),
    example(
        "nll_loss_grad",
        *(X[:3], ONE, np.int32([3, -1, 1]), WEIGHT, ONE),
        expected=lambda *_: np.array([[0, 0, 0], [0, 0, 0], [0, -2, 0]]),
    ),
    example(
        "cross_entropy_loss_grad",
        *(ONE, np.log(softmax(X)), np.int64([2, -100, 0, 2])),
        expected=lambda dy, *_: (softmax(X) - np.eye(3)[TARGET]) * np.c_[[1, 0, 1, 1]] * dy / 3,
    ),
    example("softmax_cross_entropy_with_logits", X, Y, expected=with_logits),
    example("softmax_cross_entropy_with_logits", X[:, :1], Y[:1], expected=with_logits),
    example("sparse_softmax_cross_entropy_with_logits", X, TARGET, expected=lambda x, n: with_logits(x, np.eye(3)[n])),
    example(
        "cross_entropy_sum_exp_and_index_logit",
        *(X.astype(np.float16), np.int32([2, 3, 5, 6]), uniform(4).astype(np.float16)),
        vocab_start_index=3,
        vocab_end_index=6,
        expected=shard,
    ),
    example(
        "fused_cross_entropy_loss_with_max_sum",
        *(X.max(1), np.exp(X - X.max(1, keepdims=True)).sum(1), X[:, 0] - X.max(1), None, None, X),
        expected=lambda *_: (-np.log(softmax(X)[:, 0]), softmax(X)),
    ),
    example("fused_cross_entropy_loss_with_max_sum", ONE, ONE, ONE, expected=lambda x, *_: (np.log(x) - x, None)),
    example(
        "ctc_loss_v2",
        *(
            np.log(softmax(uniform(4, 3, 3))),
            np.int32([[1, 1], [0, 9], [0, 0]]),
            np.int32([4, 3, 2]),
            np.int32([2, 1, 2]),
        ),
        blank=2,
        zero_infinity=True,
        traces=False,
        expected=lambda x, *_: by_alignments(x, [(4, [1, 1]), (3, [0]), (2, [0, 0])]),
    ),
    example("chamfer_distance", uniform(2, 2, 260), uniform(2, 2, 260, seed=1), expected=chamfer),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


LENGTHS = {"input_lengths": [4], "target_lengths": [2]}


def classified(operator, *shapes, **attributes):
    return row(operator, operator, *shapes, dtypes=("fp32", "int64"), attributes=attributes)


def test_drawn_targets_are_classes(tmp_path):
    names = ("nll_loss", "cross_entropy_loss", "sparse_softmax_cross_entropy_with_logits")
    gradient = row("grad", "cross_entropy_loss_grad", (1,), (20, 2), (20,), dtypes=("fp32", "fp32", "int32"))
    sequence = classified("ctc_loss_v2", (4, 1, 3), (2,), **LENGTHS) | {"input_data_ranges": ((-2, 0), (4, 5))}
    assert_all_pass(verdicts(tmp_path, *(classified(name, (20, 2), (20,)) for name in names), gradient, sequence))


@pytest.mark.parametrize(
    ("cells", "status", "words"),
    [
        (row("a", "mse_loss", (3,), (3,), attributes={"reduction": "max"}), "GOLDEN_FAILURE", "no reduction 'max'"),
        (row("a", "lp_loss", (3,), (3,), attributes={"p": 2}), "UNSUPPORTED", "with p = 2"),
        (classified("nll_loss", (2, 3), (2,), target=[0, 3]), "GOLDEN_FAILURE", "out of bounds"),
        (classified("ctc_loss_v2", (4, 1, 3), (2,), targets=[1, 3], **LENGTHS), "GOLDEN_FAILURE", "from 0 to 2"),
    ],
)
def test_a_row_without_a_reference_is_refused(tmp_path, cells, status, words):
    (found,) = verdicts(tmp_path, cells).values()
    assert found.status == status and words in found.result.message
