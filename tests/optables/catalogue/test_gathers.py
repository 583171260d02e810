"""The catalogue's gathers, searches and repeats, against TensorFlow, NumPy and finite differences."""

import numpy as np
import tensorflow as tf

from tests.support.catalogue import by_differences, check, each, example, uniform

X, CUBE = uniform(3, 4), uniform(2, 3, 4)
WIDE, PICKS = np.uint64([2**64 - 1, 5, 5, 2**63]), np.int32([[2, 0, 2], [1, 1, 0]])
BOUNDS, TABLE, RUNS = np.float32([-1, 0, 0, 1]), np.int32([1, 2, 2, 1, 2, 3, 2, 3]), np.int8([[1, 1, 2], [2, 1, 3]])


def gathered(x, indices, axis, **attributes):
    return example(
        "gather_v2",
        *(x, indices, np.int32([axis])),
        **attributes,
        expected=lambda x, i, _: tf.gather(x, i % x.shape[axis], axis=axis, batch_dims=attributes.get("batch_dims", 0)),
    )


def indexed(marks, *indices, expected):
    return example("index", CUBE, np.int64(marks), np.int64([12, 4, 1]), list(indices), expected=expected)


def bucketized(side, **attributes):
    return example(
        "bucketize_v2",
        *(np.float32([[-2, -1, 0, np.nan], [0.5, 1, 2, -0.5]]), BOUNDS),
        **attributes,
        expected=lambda x, bounds: np.searchsorted(bounds, x, side),
    )


def repeat_gradient(repeats, axis):
    return example(
        "repeat_interleave_grad",
        *(uniform(*X.repeat(repeats, axis).shape), np.int32(repeats)),
        axis=axis,
        expected=lambda upstream, _: by_differences(lambda x: x.repeat(repeats, axis), X.astype(float), upstream),
    )


EXAMPLES = [
    bucketized("left"),
    bucketized("right", right=True, out_int32=True),
    example("gather_elements", X, PICKS, dim=-1, expected=lambda x, index: np.take_along_axis(x[:2], index, 1)),
    example("gather_elements", WIDE, np.int64([3, 0]), expected=np.take),
    example("gather_nd", CUBE, np.int32([[[1, 2]], [[0, 1]]]), expected=tf.gather_nd),
    example("gather_nd", X, np.int64([-1, -4]), negative_index_support=True, expected=lambda x, _: x[2, 0]),
    example("gather_nd", CUBE, PICKS[..., None], batch_dims=1, expected=lambda x, i: tf.gather_nd(x, i, 1)),
    example("gather_nd", X, np.zeros((2, 0), np.int32), expected=tf.gather_nd),
    gathered(CUBE, PICKS, -2),
    gathered(WIDE, np.int64(-1), 0, negative_index_support=True),
    gathered(uniform(2, 2, 3, 4), PICKS, 2, batch_dims=1),
    gathered(CUBE, PICKS, 1, batch_dims=-1),
    indexed([0, 1], PICKS, expected=lambda x, *_: x[:, PICKS]),
    indexed([1, 0, 1], np.int64([[1], [-2]]), np.int64([3, 0, -1]), expected=lambda x, _, __, i: x[i[0], :, i[1]]),
    example("map_index", np.int32([2, 3]), TABLE, expected=lambda *_: 2),
    example("map_index", np.int32([2, 2]), TABLE, expected=lambda *_: -1),
    example("masked_select_v3", X, X[0] > X[0].min(), traces=False, expected=lambda x, mask: x[:, mask].ravel()),
    example("repeat_interleave", X, np.int64([2, 0, 3]), axis=-2, expected=lambda x, n: x.repeat(n, 0)),
    example("repeat_interleave", WIDE, np.int32(2), expected=np.repeat),
    repeat_gradient([2, 0, 3], 0),
    repeat_gradient([3], -1),
    example("unique_consecutive", WIDE, traces=False, expected=lambda x: (x[[0, 1, 3]], None, None)),
    example(
        "unique_consecutive",
        RUNS,
        return_idx=True,
        return_counts=True,
        axis=1000,
        traces=False,
        expected=lambda _: (np.int8([1, 2, 1, 3]), np.int64([[0, 0, 1], [1, 2, 3]]), np.int64([2, 2, 1, 1])),
    ),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)
