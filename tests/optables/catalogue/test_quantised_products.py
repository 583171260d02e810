"""The catalogue's quantised products, against their formulas in NumPy."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn, float8_e5m2, float8_e8m0fnu

from crosskern.errors import InputError
from crosskern.optables.hooks import Hooks
from crosskern.optables.reference import make_inputs
from tests.support.catalogue import check, each, example, row_and_data, uniform
from tests.support.products import packed

A, B = uniform(3, 5, low=-20, high=20, dtype=np.int8), uniform(5, 4, low=-20, high=20, dtype=np.int8)
A8, B8 = uniform(3, 5).astype(float8_e4m3fn), uniform(5, 4).astype(float8_e5m2)
SUMS = A.astype(int) @ B
SCALE, BIAS, BY_TOKEN, WHOLE_BIAS = uniform(4), uniform(4, seed=1), uniform(3), np.int32([100, -7, 0, 31])
SHORT, OFFSETS = np.float32([0.5, -1.25, 0.046875, 2**-7]), np.array([-200, 3, 0, -1])
X, HALVES = uniform(3, 5, dtype=np.float16), uniform(4, dtype=np.float16)


def cut(x):
    return (np.float32(x).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def blocks(scale, rows, columns, x):
    return x * np.kron(scale, np.ones((rows, columns)))[: x.shape[0], : x.shape[1]]


def powers(*shape):
    return (2.0 ** uniform(*shape, low=-3, high=4, dtype=np.int8)).astype(float8_e8m0fnu)


def half(x):
    return x.astype(np.float16).astype(float)


def mx(a, b, b_scale, _, __, a_scale):
    """For scales of (m, pairs, 2) and (pairs, n, 2)."""
    terms = (
        np.outer(a[:, k] * a_scale[:, k // 64, k // 32 % 2], b[k] * b_scale[k // 64, :, k // 32 % 2]) for k in range(70)
    )
    return sum(terms)


LONG_A, LONG_B = uniform(2, 70).astype(float8_e4m3fn), uniform(70, 3).astype(float8_e4m3fn)
V3, V4, WEIGHTS = "quant_batch_matmul_v3", "quant_batch_matmul_v4", "weight_quant_batch_matmul_v2"
EXAMPLES = [
    example(V3, A, B, SCALE, None, WHOLE_BIAS, dtype=3, expected=lambda *_: SUMS + WHOLE_BIAS),
    example(V3, A, B, packed(SHORT), None, WHOLE_BIAS, dtype=0, expected=lambda *_: (SUMS + WHOLE_BIAS) * SHORT),
    example(
        V3,
        *(A, B, packed(SHORT, OFFSETS), np.float32(OFFSETS)),
        dtype=1,
        cells={"output_dtypes": ("int8",)},
        expected=lambda *_: np.clip(np.clip(np.rint(SUMS * SHORT), -256, 255) + OFFSETS, -128, 127),
    ),
    example(V3, A, B, np.float32([-1.9999]), dtype=0, expected=lambda *_: SUMS * cut(-1.9999)),
    example(
        V3,
        *(A.T, B.T, SCALE, None, BIAS, BY_TOKEN),
        dtype=0,
        transpose_x1=True,
        transpose_x2=True,
        expected=lambda *_: SUMS * SCALE * BY_TOKEN[:, None] + BIAS,
    ),
    example(V3, A8, B8, packed(SHORT), None, BIAS, dtype=0, expected=lambda a, b, *_: (a @ b + BIAS) * SHORT),
    example(
        V3,
        *(A8, B8, np.float32([0.7]), None, None, np.float32([1.3])),
        dtype=0,
        expected=lambda a, b, *_: a @ b * cut(0.7 * 1.3),
    ),
    example(
        V3,
        *(A8, B8.T, uniform(2, 3), None, None, uniform(3, 3)),
        dtype=0,
        transpose_x2=True,
        group_size=1 << 32 | 3 << 16 | 2,
        expected=lambda a, b, s, _, __, t: blocks(t, 1, 2, a) @ blocks(s, 3, 2, b).T,
    ),
    example(V3, LONG_A, LONG_B, powers(2, 3, 2), None, None, powers(2, 2, 2), dtype=0, expected=mx),
    example(
        V4,
        *(LONG_A.T, LONG_B.T, BY_TOKEN, powers(2, 2, 2), powers(3, 2, 2)),
        dtype=0,
        transpose_x1=True,
        transpose_x2=True,
        group_size=32,
        expected=lambda a, b, c, t, s: mx(a.T, b.T, s.swapaxes(0, 1), None, None, t.swapaxes(0, 1)) + c,
    ),
    example(
        V4,
        *(A8, B8, None, None, uniform(2, 4, dtype=np.float16), packed(SHORT)[None]),
        dtype=0,
        group_size=3,
        expected=lambda a, b, _, __, s, ___: a @ half(blocks(s, 3, 1, b)).astype(float8_e4m3fn).astype(float) * SHORT,
    ),
    example(
        V4,
        *(A, B.T, None, BY_TOKEN[:, None], uniform(2, 4), None, None, uniform(2, 4, dtype=np.float16, seed=1)),
        dtype=0,
        transpose_x2=True,
        group_size=3,
        expected=lambda a, b, _, t, s, __, ___, o: t * (a @ blocks(s, 3, 1, b.T - blocks(o, 3, 1, np.ones((5, 4))))),
    ),
    example(
        WEIGHTS,
        *(X, B, HALVES, HALVES[::-1], None, None, BIAS),
        cells={"output_dtypes": ("float32",)},  # shows the rounding of each step
        expected=lambda x, w, s, o, *_: x @ half(half(w + o) * s) + BIAS,
    ),
    example(
        WEIGHTS,
        *(X.T, B.T, uniform(4, 2, dtype=np.float16)),
        transpose_x=True,
        transpose_weight=True,
        antiquant_group_size=3,
        expected=lambda x, w, s: x.T @ blocks(s, 1, 3, w).T,
    ),
    example(
        WEIGHTS,
        *(LONG_A.astype(np.float16), LONG_B, powers(3, 3)),
        expected=lambda x, w, s: x @ blocks(s, 32, 1, w),
    ),
    example(WEIGHTS, X, B, packed(SHORT), WHOLE_BIAS, expected=lambda x, w, _, o: x @ (w + o) * SHORT),
    example(
        WEIGHTS,
        *(X, B, np.float16([0.5]), None, packed(SHORT, OFFSETS)),
        expected=lambda x, w, *_: np.clip(np.rint(x @ w / 2 * SHORT) + OFFSETS, -128, 127),
    ),
    example(
        WEIGHTS,
        *(np.float32([[1, 10]]), np.uint32([[0xFEDCBA98], [0x76543210]]).view(np.int32), np.float32([0.5])),
        expected=lambda x, _, scale: x @ np.arange(-8, 8).reshape(2, 8) * scale,
    ),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


def test_packed_scales_from_a_small_range_are_redrawn_so_that_the_output_is_not_all_zeros(tmp_path):
    row, _ = row_and_data(EXAMPLES[1], tmp_path)
    scales = make_inputs(row, Hooks(), 0).storages[2].astype(np.uint32).view(np.float32)
    assert len(set(scales)) == 4 and (abs(scales) >= 2**-7).all() and (abs(scales) <= 2).all()


def test_scales_must_fit_their_groups(tmp_path):
    case = example(WEIGHTS, X, B, uniform(3, 4, dtype=np.float16), antiquant_group_size=3, expected=None)
    with pytest.raises(InputError, match="do not fit 5 elements in groups of 3"):
        row_and_data(case, tmp_path)
