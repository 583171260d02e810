"""The catalogue's matrix products, against NumPy, SciPy and TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from ml_dtypes import bfloat16
from scipy.special import erf

from crosskern.errors import InputError
from crosskern.optables.outcomes import Unsupported
from tests.support.catalogue import check, each, example, row_and_data, uniform

A, B, BIAS, THIRD = uniform(3, 5), uniform(5, 4), uniform(4), uniform(3, 4)
AT, VALUES, SHAPE = np.int32([[0, 4], [2, 1], [0, 4], [1, 0]]), uniform(4), np.int64([3, 5])


def tiled(matrix, rows=4, columns=2):
    """In FRACTAL_NZ, with ones as padding."""
    tiles = np.ones((-(-matrix.shape[1] // columns), -(-matrix.shape[0] // rows), rows, columns), matrix.dtype)
    for (i, j), value in np.ndenumerate(matrix):
        tiles[j // columns, i // rows, i % rows, j % columns] = value
    return tiles


def fusing(name, function):
    return example("fused_mat_mul", A, B, BIAS, fused_op_type=name, expected=lambda a, b, c: function(a @ b + c))


def sparse(x2, **adjoints):
    def expected(at, values, shape, b):
        return tf.raw_ops.SparseTensorDenseMatMul(a_indices=at, a_values=values, a_shape=shape, b=b, **adjoints).numpy()

    return example("sparse_tensor_dense_mat_mul", AT, VALUES, SHAPE, x2, expected=expected, **adjoints)


EXAMPLES = [
    example("mat_mul", A, B, expected=np.matmul),
    example("mat_mul", np.int32([[1, -2]]), np.int32([[3], [4]]), np.int32([7]), expected=lambda *_: np.int32([[2]])),
    example("mat_mul_v3", A.T, B, BIAS, transpose_x1=True, opImplMode=64, expected=lambda a, b, c: a.T @ b + c),
    example("mat_mul_v3", A.astype(bfloat16), B.astype(bfloat16), BIAS, expected=lambda a, b, c: a @ b + c),
    example(
        "mat_mul_v3",
        *(x.astype(np.float16) for x in (A, B)),
        cells={"output_dtypes": ("float32",)},
        expected=np.matmul,
    ),
    example(
        "mat_mul_v3",
        A,
        tiled(B[:, :3].T),
        transpose_x2=True,
        cells={"input_formats": ("ND", "FRACTAL_NZ"), "output_shapes": ((3, 3),)},
        expected=lambda a, _: a @ B[:, :3],
    ),
    example(
        "batch_mat_mul_v3",
        *(uniform(2, 1, 5, 3), uniform(3, 4, 5), BIAS),
        adj_x1=True,
        adj_x2=True,
        expected=lambda a, b, c: np.einsum("izkm,jnk->ijmn", a, b) + c,
    ),
    example("batch_mat_mul_v3", uniform(2, 3, 0), uniform(2, 0, 4), expected=lambda *_: np.zeros((2, 3, 4))),
    fusing("", lambda y: y),
    fusing("relu", lambda y: np.maximum(y, 0)),
    fusing("gelu_erf", lambda y: y / 2 * (1 + erf(y / 2**0.5))),
    fusing("sigmoid", lambda y: 1 / (1 + np.exp(-y))),
    fusing("gelu_tanh", lambda y: tf.nn.gelu(y, approximate=True).numpy()),
    example("fused_mat_mul", A, B, None, THIRD, fused_op_type="mul", expected=lambda a, b, _, c: a @ b * c),
    example(  # the product, 2049, is rounded to float16 before the sum
        "fused_mat_mul",
        *(np.float16([[2048, 1]]), np.float16([[1, 1]]), None, np.float16([[-2040]])),
        transpose_x2=True,
        fused_op_type="add",
        expected=lambda *_: np.float64([[8]]),
    ),
    sparse(B),
    sparse(uniform(4, 3), adjoint_a=True, adjoint_b=True),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (example("mat_mul_v3", A, B, offset_x=1, expected=None), Unsupported, "offset_x"),
        (example("mat_mul_v3", A, B, cells={"input_formats": ("FRACTAL_NZ", "ND")}, expected=None), Unsupported, "NZ"),
        (example("fused_mat_mul", A, B, fused_op_type="add", expected=None), InputError, "takes x3"),
        (example("sparse_tensor_dense_mat_mul", -AT, VALUES, SHAPE, B, expected=None), InputError, "refuses"),
    ],
)
def test_refused(case, error, message, tmp_path):
    with pytest.raises(error, match=message):
        row_and_data(case, tmp_path)
