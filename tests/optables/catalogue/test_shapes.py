"""The catalogue's operators that join, reorder, fill and clip, against TensorFlow and NumPy."""

import ml_dtypes
import numpy as np
import tensorflow as tf

from tests.support.catalogue import check, each, example, uniform

ops = tf.raw_ops
X, Y, CUBE = uniform(3, 4), uniform(3, 4, seed=1), uniform(2, 3, 4)
WIDE = np.uint64([[2**64 - 1, 5, 2**63], [7, 2**63 + 9, 0]])
BYTES = X.astype(ml_dtypes.float8_e4m3fn)
LOW, HIGH = np.float32([-1, 0, 1, 0.5]), np.float32([[0.2], [1.5], [-0.3]])  # they cross in places
SHAPES = [np.int32([2, 3, 5]), np.int32([2, 1, 5]), np.int32([2, 7, 5])]


def gradient_args(x1, x2):
    return example(
        "broadcast_gradient_args",
        *(np.int64(x1), np.int64(x2)),
        expected=lambda a, b: tuple(ops.BroadcastGradientArgs(s0=a, s1=b)),
    )


def set_diag(shape, diagonals, k):
    return example(
        "matrix_set_diag_v2",
        *(uniform(*shape), uniform(*diagonals, seed=1), np.int32(k)),
        expected=lambda x, diagonal, k: ops.MatrixSetDiagV2(input=x, diagonal=diagonal, k=k),
    )


def confusion(perm, shape, first, expected):
    return example("confusion_transpose_d", CUBE, perm=perm, shape=shape, transpose_first=first, expected=expected)


EXAMPLES = [
    gradient_args([2, 1, 1, 5], [3, 1, 1]),
    gradient_args([1, 4], [1, 4]),
    gradient_args([1, 4], [4]),
    gradient_args([], [1, 0]),
    example("broadcast_to", HIGH, shape=[2, 3, 4], expected=lambda x: np.broadcast_to(x, (2, 3, 4))),
    example(
        "clip_by_norm_no_div_sum",
        *(X * 2, np.float32([0.5]), Y, LOW),
        expected=lambda x, zeros, _, least: np.maximum(np.where(x > zeros, np.sqrt(x), x), least),
    ),
    example("clip_by_value", X, LOW, HIGH, expected=lambda x, low, high: np.maximum(np.minimum(x, high), low)),
    example("clip_by_value_v2", X, LOW, HIGH, expected=np.clip),
    example("clip_by_value_v2", WIDE, np.uint64(6), np.uint64(2**63 + 1), expected=np.clip),
    example("concat", np.int32([-1]), [X, HIGH], N=2, expected=lambda _, x: np.concatenate(x, 1)),
    example("concat", np.int64(0), [*LOW], N=4, expected=lambda _, x: np.array(x)),
    example("concat_d", [X, X[:, :0], HIGH], concat_dim=-1, N=3, expected=lambda x: np.concatenate(x, 1)),
    example("concat_d", WIDE, WIDE[:1], concat_dim=0, expected=lambda *x: np.concatenate(x)),
    example("concat_offset", np.int32(-2), SHAPES, N=3, expected=lambda a, x: ops.ConcatOffset(concat_dim=a, shape=x)),
    confusion([2, 0, 1], [8, 3], True, lambda x: x.transpose(2, 0, 1).reshape(8, 3)),
    confusion([1, 0], [8, 3], False, lambda x: x.reshape(8, 3).T),
    example("diag", X, expected=lambda x: ops.Diag(diagonal=x)),
    example("diag_flat", WIDE, diagonal=-2, expected=lambda x: np.diagflat(x, -2)),
    example("diag_v2", X, diagonal=2, expected=lambda x: np.diag(x, 2)),
    example("diag_v2", LOW, diagonal=1, expected=lambda x: np.diag(x, 1)),
    example("fill", np.int32([2, 3]), np.float16([1.5]), expected=np.full),
    example("fills", X, value=0.1, expected=lambda x: np.full(x.shape, 0.1)),
    example("fills", X.astype(np.int8), value=-2.7, expected=lambda x: np.full(x.shape, -2)),
    example("masked_fill", X, LOW > 0, np.float32([7]), expected=lambda x, mask, value: np.where(mask, value, x)),
    example("matrix_set_diag", CUBE, uniform(2, 3), expected=lambda x, d: ops.MatrixSetDiag(input=x, diagonal=d)),
    set_diag((2, 3, 4), (2, 4, 3), [-1, 2]),
    set_diag((5, 3), (2,), -3),
    example("pack", [X, Y], axis=-2, N=2, expected=lambda x: np.stack(x, -2)),
    example("reverse_v2", WIDE, np.int32([-1]), expected=np.flip),
    example("reverse_v2", CUBE, axis=[0, 2], expected=lambda x: x[::-1, :, ::-1]),
    example("roll", CUBE, shifts=[5, -1], dims=[-1, 1], expected=lambda x: np.roll(x, (5, -1), (-1, 1))),
    example("roll", X, shifts=[5], expected=lambda x: np.roll(x, 5)),
    example("split", np.int32(-1), X, num_split=2, expected=lambda axis, x: np.split(x, 2, axis)),
    example(
        "split_v",
        *(CUBE, np.int32([1, -1, 0]), np.int32(-1)),
        num_split=3,
        expected=lambda x, sizes, axis: ops.SplitV(value=x, size_splits=sizes, axis=axis, num_split=3),
    ),
    example("tensor_move", X > 0, expected=np.copy),
    example("transpose", CUBE, np.int64([1, 2, 0]), expected=np.transpose),
    example("transpose", CUBE, expected=np.transpose),
    example("tril", CUBE, diagonal=-1, expected=lambda x: np.tril(x, -1)),
    example("tril", BYTES, expected=np.tril),
    example("triu", WIDE, diagonal=1, expected=lambda x: np.triu(x, 1)),
    example("unpack", CUBE, num=3, axis=-2, expected=lambda x: tf.unstack(x, axis=1)),
    example("zeros_like", WIDE, expected=np.zeros_like),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)
