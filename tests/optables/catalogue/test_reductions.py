"""The catalogue's reductions, against NumPy and SciPy."""

import numpy as np
import pytest
from scipy import special
from scipy.spatial import distance

from crosskern.errors import InputError
from tests.support.catalogue import check, each, example, row_and_data, uniform
from tests.support.tables import assert_all_pass, row, verdicts

X, M, EMPTY, AXES = uniform(2, 3, 4), uniform(5, 3), uniform(2, 0), np.int32([-1, 0, 2])
TIES, TOP = np.float32([[1, 3, 3, 1], [2, 2, -1, -1]]), np.uint64([[2**64 - 1, 5], [2**63, 2**63 - 1]])
TARGET = np.maximum(uniform(5, 3, seed=1), 0)
PLAIN = {name: getattr(np, name) for name in ("sum", "mean", "max", "min", "prod")} | {"log_sum_exp": special.logsumexp}


def kept(shape):
    return {"output_shapes": (shape,), "output_dtypes": ("float32",)}


def divergence(x, target):
    return special.xlogy(target, target) - target * x


def grouped(grad_y, _):
    return np.array([grad_y[:2].sum(0), np.zeros(3), grad_y[2:].sum(0)])


EXAMPLES = [
    *(example(f"reduce_{name}", X, AXES, expected=lambda x, _, f=f: f(x, (0, 2))) for name, f in PLAIN.items()),
    *(
        example(f"reduce_{name}", X, axes=[1], keep_dims=True, expected=lambda x, f=f: f(x, 1, keepdims=True))
        for name, f in PLAIN.items()
    ),
    *(example(f"reduce_{x}", TOP, axes=[1], expected=lambda x, f=PLAIN[x]: f(x, 1)) for x in ("sum", "max", "min")),
    example("reduce_sum", X, np.int32([]), expected=lambda x, _: x),
    example("reduce_sum", X, axes=[], noop_with_empty_axes=False, expected=np.sum),
    example("reduce_sum", X, axes=[1], keep_dims=False, cells=kept((2, 1, 4)), expected=lambda x: x.sum(1)[:, None]),
    example("reduce_sum", np.int8([100, 100, 3]), expected=lambda x: x.sum(dtype=np.int8)),
    example("reduce_sum", X.astype(np.float16), axes=[1], expected=lambda x: x.sum(1)),
    example("cumsum", M.astype(np.float16), expected=lambda x: x.cumsum(0)),
    example("reduce_mean", np.float32(3), axes=[0], expected=np.copy),
    example("reduce_max", EMPTY, axes=[1], expected=lambda x: x.max(1, initial=-np.inf)),
    example("reduce_min", EMPTY.astype(np.int8), axes=[1], expected=lambda x: x.min(1, initial=127)),
    example("reduce_all", X > -1.5, AXES, expected=lambda x, _: x.all((0, 2))),
    example("reduce_any", X > 1, axes=[1], keep_dims=True, expected=lambda x: x.any(1, keepdims=True)),
    example("reduce_any", TARGET, axes=[], expected=lambda x: x != 0),
    example("reduce_var", X, expected=lambda x: (x.var(ddof=1), x.mean())),
    example("reduce_var", X, dim=(0, -1), correction=0, is_mean_out=False, expected=lambda x: (x.var((0, 2)), None)),
    example(
        "reduce_std_v2",
        X,
        dim=[2],
        correction=2,
        keepdim=True,
        expected=lambda x: (x.std(2, ddof=2, keepdims=True), x.mean(2, keepdims=True)),
    ),
    example("arg_max_v2", TIES, np.int32(-1), expected=np.argmax),
    example("arg_max_v2", TOP, dimension=1, dtype=3, expected=lambda x: x.argmax(1)),
    example("arg_min", TIES, np.int64(1), expected=np.argmin),
    example("arg_max_with_value", TIES, dimension=1, expected=lambda x: (x.argmax(1), x.max(1))),
    example(
        "arg_min_with_value", M, dimension=0, keep_dims=True, expected=lambda x: (x.argmin(0)[None], x.min(0)[None])
    ),
    example("cumsum", X, np.int32(1), expected=np.cumsum),
    example("cumsum", X, axis=-1, exclusive=True, expected=lambda x: x.cumsum(2) - x),
    example("cumsum", M, axis=0, reverse=True, expected=lambda x: x[::-1].cumsum(0)[::-1]),
    example("cumsum", TOP, axis=0, exclusive=True, reverse=True, expected=lambda x: x[::-1].cumsum(0)[::-1] - x),
    example("cumsum", np.float32(3), axis=0, exclusive=True, expected=np.zeros_like),
    example("square_sum_v1", X.astype(np.float16), axis=[0, -1], expected=lambda x: (x**2).sum((0, 2))),
    example("square_sum_v1", X, axis=[], expected=lambda x: (x**2).sum()),
    example("square_sum_all", X, X + 1, expected=lambda *pair: [np.array([np.sum(x**2)]) for x in pair]),
    example("bias_add_grad", X, expected=lambda x: x.sum((0, 1))),
    example("bias_add_grad", X, data_format="NCHW", expected=lambda x: x.sum((0, 2))),
    example("grouped_bias_add_grad", X, expected=lambda x: x.sum(1)),
    example("grouped_bias_add_grad", M, np.int32([2, 2, 5]), expected=grouped),
    example("grouped_bias_add_grad", M, np.int64([2, 0, 3]), group_idx_type=1, expected=grouped),
    example("dot", M[0], M[1], expected=np.dot),
    example("dot", np.int8([100, -3]), np.int8([100, 5]), expected=lambda *_: np.int32(9985)),
    example("ger", M[0], M[:, 1], expected=np.outer),
    example("cdist", M, M[:2] + 1, expected=distance.cdist),
    example(
        "cdist", M[None], M[None, :2], p=1.5, expected=lambda x, y: distance.cdist(*x, *y, "minkowski", p=1.5)[None]
    ),
    example("kl_div_v2", M, TARGET, expected=lambda *x: divergence(*x).mean()),
    example("kl_div_v2", M, TARGET, reduction="none", expected=divergence),
    example("kl_div_v2", M, TARGET, reduction="batchmean", expected=lambda *x: divergence(*x).sum() / 5),
    example(
        "kl_div_v2", M, TARGET, reduction="sum", log_target=True, expected=lambda x, t: divergence(x, np.exp(t)).sum()
    ),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (example("reduce_sum", X, axes=[3], expected=None), "rank 3"),
        (example("reduce_mean", TOP, expected=None), "for integers"),
        (example("reduce_log_sum_exp", X, axes=[], expected=None), "empty list"),
        (example("grouped_bias_add_grad", M, np.int32([3, 2]), expected=None), "in order"),
    ],
)
def test_refusal(case, words, tmp_path):
    with pytest.raises(InputError, match=words):
        row_and_data(case, tmp_path)


def test_random_groups_are_put_in_order(tmp_path):
    cells = {"dtypes": ("float32", "int32"), "input_data_ranges": ((1, 2), (-3, 9))}
    rows = (
        row(f"t{n}", "grouped_bias_add_grad", (6, 2), (9,), attributes={"group_idx_type": n}, **cells) for n in (0, 1)
    )
    assert_all_pass(verdicts(tmp_path, *rows))
