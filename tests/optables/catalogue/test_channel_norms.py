"""The catalogue's batch and instance norms, against TensorFlow, NumPy and finite differences."""

import numpy as np
import pytest
import tensorflow as tf

from crosskern.errors import InputError
from crosskern.optables.outcomes import Unsupported
from tests.support.catalogue import check, each, example, row_and_data, uniform
from tests.support.moments import gradients, normalised, statistics

# Axis 1 is as long as the last, so that the wrong one would go unrefused.
X, DY = uniform(2, 4, 3, 4), uniform(2, 4, 3, 4, seed=1)
GAMMA, BETA, MEAN = (uniform(4, seed=seed) for seed in range(3))
VARIANCE = uniform(4, low=0.5)
FIRST, LAST = (0, 2, 3), (0, 1, 2)  # the axes of a channel's values, with the channels first or last
NHWC = {"input_formats": ("NHWC",)}
BLOCKS, STATISTICS = (2, 2, 1, 3, 2, 16), (2, 1, 1, 1, 1, 16)


def up(values):
    return values.reshape(-1, 1, 1)


def saved(x, axes, epsilon):
    return [part.astype(np.float32).ravel() for part in statistics(x.astype(float), axes, epsilon)]


def fused_batch_norm(**attributes):
    """TensorFlow saves the variance where CANN saves the inverse deviation."""

    def expected(x, scale, offset, mean=(), variance=()):
        inputs = {"x": x, "scale": scale, "offset": offset, "mean": mean, "variance": variance}
        y, *running = tf.raw_ops.FusedBatchNormV3(**{k: np.float32(v) for k, v in inputs.items()}, **attributes)[:3]
        if not attributes.get("is_training", True):
            return [y, *running, *running, None]
        return [
            y,
            *running,
            *saved(x, FIRST if "data_format" in attributes else LAST, attributes["epsilon"])[::2],
            None,
        ]

    return expected


def batch_norm(*inputs, **attributes):
    return example("batch_norm", *inputs, expected=fused_batch_norm(**attributes), **attributes)


def trained(x, gamma, beta, mean, variance):
    running = 0.7 * mean + 0.3 * x.mean(LAST), 0.7 * variance + 0.3 * x.var(LAST, ddof=1)
    return normalised(x, gamma, beta, LAST, 0.2), *running, *saved(x, LAST, 0.2)[::2]


def inferred(x, gamma, beta, mean, variance, epsilon):
    return (x - mean) / np.sqrt(variance + epsilon) * gamma + beta


def inference_grads(dy, x, gamma, mean, variance, epsilon):
    return gradients(lambda *v: inferred(*v, mean, variance, epsilon), dy, x, gamma)


def training_grads(dy, x, gamma, *_):
    return gradients(lambda v, w, b: normalised(v, up(w), up(b), FIRST, 0.2), dy, x, gamma)


def gathered(*_):
    """Two devices have one sample each."""
    mean, _, rstd = saved(X, LAST, 0.1)
    return mean, rstd, 0.6 * MEAN + 0.4 * mean, 0.6 * VARIANCE + 0.4 * X.var(LAST, ddof=1)


def block_sums(dy, x, variance, mean):
    return [part.sum((1, 3, 4), keepdims=True) for part in (dy * inferred(x, 1, 0, mean, variance, 1e-6), dy)]


CENTRED = X - X.mean(FIRST, keepdims=True)
MEANS, _, RSTDS = saved(X, FIRST, 0.2)
SMALL = X / 500  # whose variance is near the default epsilons
EXAMPLES = [
    batch_norm(X, GAMMA, BETA, epsilon=0.1),
    batch_norm(X, GAMMA, BETA, MEAN, VARIANCE, epsilon=0.2, exponential_avg_factor=0.3, data_format="NCHW"),
    batch_norm(X, GAMMA, BETA, MEAN, VARIANCE / 1e4, is_training=False),
    example("batch_norm_v3", X, GAMMA, BETA, MEAN, VARIANCE, epsilon=0.2, momentum=0.3, cells=NHWC, expected=trained),
    example(
        "batch_norm_v3",
        *(X.astype(np.float16), GAMMA, BETA, MEAN, VARIANCE / 1e5),
        is_training=False,
        expected=lambda x, *v: [inferred(x, *map(up, v), 1e-5), *v[2:], np.zeros(4), np.zeros(4)],
    ),
    example(
        "batch_norm_grad",
        *(DY, X, GAMMA, MEANS, RSTDS),
        data_format="NCHW",
        expected=lambda *v: [*training_grads(*v), None, None],
    ),
    example(
        "batch_norm_grad",
        *(DY, X, GAMMA, MEAN, VARIANCE, BETA),
        is_training=False,
        epsilon=0.3,
        output_mask=[True, True, False],
        expected=lambda *v: [*inference_grads(*v[:5], 0.3)[:2], None, None, None],
    ),
    example("batch_norm_grad_v3", DY, X, GAMMA, MEAN, VARIANCE, MEANS, RSTDS, expected=training_grads),
    example(
        "batch_norm_grad_v3",
        *(DY, X, GAMMA, MEAN, VARIANCE, MEANS, RSTDS),
        is_training=False,
        epsilon=0.3,
        cells=NHWC,
        expected=lambda *v: [inference_grads(*v[:5], 0.3)[0], None, None],
    ),
    example(
        "bn_training_update_v2",
        *(X, X.sum(FIRST), np.sum(X**2, FIRST), GAMMA, BETA),
        epsilon=0.2,
        expected=lambda x, _, __, w, b: [normalised(x, up(w), up(b), FIRST, 0.2), x.mean(FIRST), x.var(FIRST)],
    ),
    example(
        "bn_training_update_v3",
        *(X, X.sum(LAST), np.sum(X**2, LAST), GAMMA, BETA),
        epsilon=0.2,
        cells=NHWC,
        expected=lambda x, _, __, w, b: (
            normalised(x, w, b, LAST, 0.2),
            *(x.mean(LAST), x.var(LAST, ddof=1), x.mean(LAST), x.var(LAST)),
        ),
    ),
    example(
        "sync_batch_norm_gather_stats",
        *(X.sum((1, 2)), np.sum(X**2, (1, 2)), np.int32([12, 12]), MEAN, VARIANCE),
        momentum=0.4,
        eps=0.1,
        expected=gathered,
    ),
    example(
        "sync_batch_norm_backward_reduce",
        *(DY.sum(FIRST), np.sum(DY * X, FIRST), MEANS, RSTDS),
        expected=lambda *_: [np.sum(DY * CENTRED, FIRST), training_grads(DY, X, GAMMA)[1]],
    ),
    example(
        "sync_batch_norm_backward_elemt",
        *(DY, X),
        *(up(v) + 0 * X for v in (MEANS, RSTDS, GAMMA, DY.mean(FIRST), np.mean(DY * CENTRED, FIRST))),
        expected=lambda dy, x, *_: training_grads(dy, x, GAMMA)[0],
    ),
    example(
        "instance_norm",
        *(SMALL[:, None], GAMMA, BETA),
        expected=lambda x, w, b: [normalised(x, w, b, (1, 2, 3), 1e-6), *statistics(x, (1, 2, 3), 0)[:2]],
    ),
    example(
        "instance_norm",
        *(X, GAMMA, BETA),
        data_format="NCHW",
        epsilon=0.3,
        expected=lambda x, w, b: [normalised(x, up(w), up(b), (2, 3), 0.3), *statistics(x, (2, 3), 0)[:2]],
    ),
    example("instance_norm", X[0, :, 0], GAMMA, BETA, data_format="ND", expected=lambda x, _, b: [0 * x + b, x, 0 * x]),
    example(
        "instance_norm_grad",
        *(DY, SMALL, SMALL.var((1, 2), keepdims=True), SMALL.mean((1, 2), keepdims=True), GAMMA),
        expected=lambda dy, x, _, __, gamma: gradients(lambda *v: normalised(*v, (1, 2), 1e-6), dy, x, gamma),
    ),
    example(
        "in_infer_v2",
        *(X, *(uniform(2, 4, seed=seed) for seed in range(3)), uniform(2, 4, low=0)),
        epsilon=0.2,
        expected=lambda x, *v: [inferred(x, *(part[..., None, None] for part in v), 0.2), *v[2:]],
    ),
    example(
        "in_infer_v2",
        *(X, None, None, uniform(2, 4, 1, 1), uniform(2, 4, 1, 1, low=0, high=1e-4)),
        expected=lambda x, _, __, *v: [inferred(x, 1, 0, *v, 1e-5), *v],
    ),
    example(
        "in_training_update_grad",
        *(uniform(*BLOCKS), uniform(*BLOCKS, seed=1), uniform(*STATISTICS, low=0, high=1e-5), uniform(*STATISTICS)),
        cells={"input_formats": ("NDC1HWC0",)},
        expected=block_sums,
    ),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (batch_norm(X[..., :3], GAMMA, BETA), InputError, "channels on axis 3, needs 3 weights or statistics, not 4"),
        (batch_norm(X, GAMMA, BETA, is_training=False), InputError, "needs the inputs mean and variance"),
        (batch_norm(X, GAMMA, BETA, data_format="HWCN"), Unsupported, "format HWCN"),
    ],
)
def test_refusal(case, error, message, tmp_path):
    with pytest.raises(error, match=message):
        row_and_data(case, tmp_path)
