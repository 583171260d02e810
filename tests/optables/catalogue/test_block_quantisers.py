"""The catalogue's block quantisers, against loops over the blocks and the rounding of ml_dtypes."""

import math
from itertools import pairwise

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2, float8_e8m0fnu

from tests.support.catalogue import check, each, example, uniform

LEAST = 2.0**-127
X = (uniform(34, 66) * 2.0 ** uniform(34, 1, low=-3, high=3, dtype=np.int8)).astype(bfloat16)
EDGES = np.float32([[0, -0.0], [np.inf, 1], [1, np.nan], [3e38, -1e38], [2.0**-126, -(2.0**-130)], [8, -7.96875]])


def to(dtype, most):
    return lambda x: np.nan_to_num(x).clip(-most, most).astype(dtype).astype(float)


E2M1, E4M3, E5M2 = to(float4_e2m1fn, 6), to(float8_e4m3fn, 448), to(float8_e5m2, 57344)


def standard(top):
    return lambda most: max(2.0 ** (math.frexp(most)[1] - 1 - top) * (most > 0), LEAST) if most < np.inf else np.nan


def rounded_up(limit):
    return lambda most: 2.0 ** math.ceil(math.log2(most / limit))


def by_blocks(x, rows, columns, scale_of, cast):
    y, scales = np.zeros(x.shape), np.zeros((-(-len(x) // rows), -(-x.shape[1] // columns)))
    for i, j in np.ndindex(scales.shape):
        block = np.s_[i * rows : (i + 1) * rows, j * columns : (j + 1) * columns]
        scales[i, j] = scale_of(abs(x[block]).max())
        y[block] = cast(x[block] / scales[i, j])
    return y, scales


def paired(scales):
    """Along the rows of a matrix."""
    pairs = np.full((len(scales), (scales.shape[1] + 1) // 2, 2), LEAST)
    for (i, j), scale in np.ndenumerate(scales):
        pairs[i, j // 2, j % 2] = scale
    return pairs


def along_rows(x, scale_of, cast, size=32):
    y, scales = by_blocks(x, 1, size, scale_of, cast)
    return y, paired(scales)


def along_columns(x, scale_of, cast):
    y, scales = along_rows(x.T, scale_of, cast)
    return y.T, scales.swapaxes(0, 1)


def both_ways(scales, shape):
    by_row, by_column = scales.repeat(32, 0)[: shape[0]], scales.repeat(32, 1)[:, : shape[1]]
    return paired(by_row), paired(by_column.T).swapaxes(0, 1)


def square(x):
    y, scales = by_blocks(x, 32, 32, rounded_up(7), E2M1)
    return y, *both_ways(scales, x.shape)


def made_square(x, scales):
    scales = scales.reshape(34, 4)
    shared = np.stack([scales[:32].max(0), scales[32:].max(0)]) / 2**13
    y = x * (scales / shared.repeat(32, 0)[:34]).repeat(32, 1)[:, :66]
    return E5M2(y), *both_ways(shared, x.shape)


def grouped(quantise, span):
    def expected(x, ends):
        y, scales = np.zeros(x.shape), np.ones((len(x) // span + len(ends), *quantise(x)[1].shape[1:]))
        for group, (start, end) in enumerate(pairwise([0, *ends])):
            y[start:end], own = quantise(x[start:end])
            scales[start // span + group :][: len(own)] = own
        return y, scales

    return expected


def mx(x, scale_of, cast, size=32, **attributes):
    return example("dynamic_mx_quant", x, expected=lambda x: along_rows(x, scale_of, cast, size), **attributes)


def quarters(rounding):
    return lambda x: (rounding(x * 4) / 4).clip(-1.75, 1.75)


EXAMPLES = [
    mx(X[:2], standard(2), E2M1),
    mx(EDGES.astype(bfloat16), standard(8), E4M3, dst_type=36),
    mx(X[:2], standard(0), quarters(np.floor), 64, dst_type=41, round_mode="floor", blocksize=64),
    mx(X[:2], standard(0), quarters(lambda x: np.trunc(x + np.sign(x) / 2)), dst_type=41, round_mode="round"),
    mx(X[:4], lambda most: rounded_up(448)(max(most, 1)), E4M3, dst_type=36, scale_alg=1, max_low_bound=1.0),
    example(
        "dynamic_mx_quant",
        X[:, :2],
        axis=0,
        scale_alg=2,
        cells={"output_dtypes": ("float4_e2m1", "float8_e8m0")},
        expected=lambda x: along_columns(x, rounded_up(6), E2M1),
    ),
    example(
        "dynamic_mx_quant_with_dual_axis",
        X,
        dst_type=35,
        expected=lambda x: [*along_rows(x, standard(15), E5M2), *along_columns(x, standard(15), E5M2)],
    ),
    example("dynamic_block_mx_quant", X, scale_alg=2, dst_type_max=7.0, expected=square),
    example(
        "mx_to_block_mx_quant",
        E2M1(X.astype(float)).astype(float8_e4m3fn),
        (2.0 ** uniform(34, 2, 2, low=-30, high=9, dtype=np.int8)).astype(float8_e8m0fnu),
        dst_type=35,
        cells={"input_dtypes": ("float4_e2m1", "float8_e8m0")},
        expected=made_square,
    ),
    example(
        "grouped_dynamic_mx_quant",
        *(uniform(110, 2, dtype=np.float16), np.int32([5, 5, 75, 110])),
        expected=grouped(lambda x: along_columns(x, standard(15), E5M2), 64),
    ),
    example(
        "dynamic_block_quant",
        uniform(3, 130, dtype=np.float16),
        dst_type=2,
        expected=lambda x: by_blocks(x, 1, 128, lambda most: most / 127, np.rint),
    ),
    example(
        "dynamic_block_quant",
        uniform(5, 7, dtype=np.float16),
        dst_type=36,
        row_block_size=2,
        col_block_size=3,
        min_scale=256.0,
        expected=lambda x: by_blocks(x, 2, 3, lambda most: min(most / 448, 1 / 256), E4M3),
    ),
    example(
        "grouped_dynamic_block_quant",
        *(uniform(9, 5, dtype=np.float16), np.int32([3, 4, 9])),
        row_block_size=2,
        col_block_size=4,
        expected=grouped(lambda x: by_blocks(x, 2, 4, lambda most: most / 57344, E5M2), 2),
    ),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)
