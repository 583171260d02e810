"""The catalogue's group norms, against NumPy and finite differences."""

import numpy as np
import pytest

from crosskern.errors import InputError
from crosskern.optables.outcomes import Unsupported
from tests.support.catalogue import check, each, example, row_and_data, uniform
from tests.support.moments import gradients, normalised, statistics

X, DY = uniform(2, 4, 3, 4), uniform(2, 4, 3, 4, seed=1)
GAMMA, BETA = uniform(4), uniform(4, seed=1)
SMALL = X / 500  # whose variance is less than the default epsilons
NHWC = {"input_formats": ("NHWC",)}


def grouped(x, gamma, beta, epsilon, spread=2):
    groups = x.reshape(2, 2, -1)
    found = statistics(groups, 2, epsilon)
    y = normalised(groups, 1, 0, 2, epsilon).reshape(x.shape) * gamma[:, None, None] + beta[:, None, None]
    return [y, found[0][..., 0], found[spread][..., 0]]


def silu(y, mean, rstd):
    return y / (1 + np.exp(-y)), mean.ravel(), rstd.ravel()


EXAMPLES = [
    example("group_norm", SMALL, GAMMA, BETA, num_groups=2, expected=lambda *v: grouped(*v, 1e-4, spread=1)),
    example(
        "group_norm_v2",
        *(SMALL, GAMMA, BETA),
        num_groups=2,
        data_format="NHWC",
        is_training=False,
        expected=lambda *v: grouped(*v, 1e-5),
    ),
    example(
        "group_norm_silu",
        *(X, GAMMA, BETA),
        num_groups=2,
        eps=0.3,
        cells={"output_shapes": (X.shape, (4,), (4,))},
        expected=lambda *v: silu(*grouped(*v, 0.3)),
    ),
    example(
        "group_norm_silu",
        *(X, None, BETA),
        num_groups=2,
        activate_silu=False,
        expected=lambda x, _, beta: grouped(x, np.ones(4), beta, 1e-5),
    ),
    example(
        "group_norm_silu",
        X[:, :, :0],
        num_groups=2,
        expected=lambda x: [x, None, np.full((2, 2), np.nan)],
    ),
    example(
        "group_norm_grad",
        *(DY, *grouped(X, GAMMA, BETA, 0.3)[1:], X, GAMMA),
        num_groups=2,
        expected=lambda dy, _, __, x, gamma: gradients(lambda *v: grouped(*v, 0.3)[0], dy, x, gamma),
    ),
    example(
        "group_norm_grad",
        *(DY, *grouped(X, GAMMA, BETA, 0.3)[1:], X, GAMMA),
        num_groups=2,
        dx_is_require=False,
        dgamma_is_require=False,
        expected=lambda dy, *_: [None, None, dy.sum((0, 2, 3))],
    ),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (example("group_norm", X, GAMMA, BETA, num_groups=3, expected=None), InputError, "does not divide"),
        (example("group_norm", X, GAMMA, BETA, num_groups=2, cells=NHWC, expected=None), Unsupported, "format NHWC"),
    ],
)
def test_refusal(case, error, message, tmp_path):
    with pytest.raises(error, match=message):
        row_and_data(case, tmp_path)
