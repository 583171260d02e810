"""The catalogue's average and norm pools, against TensorFlow, loops over the windows and finite differences."""

import math

import numpy as np
import pytest
import tensorflow as tf

from crosskern.errors import InputError
from crosskern.optables.outcomes import Unsupported
from tests.support.catalogue import by_differences, check, each, example, row_and_data, uniform
from tests.support.windows import (
    CEIL,
    CELLS,
    COLUMNS,
    DEEP,
    GRAD,
    IMAGE,
    ROWS,
    SAME,
    SAME_NCHW,
    VALID,
    VOLUME,
    first,
    last,
    over,
)

WITH_PADDING = np.reshape([12, 12, 8], (3, 1, 1))  # the sizes of the windows of DEEP


def over_grad(shape, grad, *windows, reduce=np.mean):
    return by_differences(lambda x: over(x, *windows, reduce=reduce), np.zeros(shape), grad)


def bins(extent, count):
    return [range(math.floor(k * extent / count), math.ceil((k + 1) * extent / count)) for k in range(count)]


def avg_pool_grad(shape, grad):
    return tf.raw_ops.AvgPoolGrad(orig_input_shape=shape, grad=grad, **SAME)


EXAMPLES = [
    example("avg_pool", IMAGE, **SAME, expected=lambda x: tf.raw_ops.AvgPool(value=x, **SAME)),
    example("avg_pool", IMAGE.astype(np.float16), **VALID, expected=lambda x: tf.raw_ops.AvgPool(value=x, **VALID)),
    example("avg_pool", first(IMAGE), **SAME_NCHW, expected=lambda x: first(tf.raw_ops.AvgPool(value=last(x), **SAME))),
    example("avg_pool_grad", np.int32(IMAGE.shape), GRAD, **SAME, expected=avg_pool_grad),
    example(
        "avg_pool_v2_grad",
        *(np.int32([2, 5, 6]), uniform(2, 3, 3)),
        **CEIL,
        expected=lambda shape, grad: over_grad(shape, grad, ROWS, COLUMNS),
    ),
    example(
        "avg_pool_v2_grad",
        *(np.int32([1, 1, 5, 6]), uniform(1, 1, 3, 3)),
        **CEIL,
        exclusive=False,
        expected=lambda shape, grad: over_grad(shape, grad, ROWS, COLUMNS, reduce=np.sum) / 9,
    ),
    example(
        "avg_pool_v2_grad",
        *(np.int32(IMAGE.shape), GRAD),
        ksize=[3, 4],
        strides=[2, 1],
        padding_mode="SAME",
        pads=[1, 9, 0, 0],
        data_format="NHWC",
        ceil_mode=True,
        expected=avg_pool_grad,
    ),
    example(
        "avg_pool_v2_grad",
        *(np.int32([2, 3, 4, 5]), uniform(2, 3, 1, 1)),
        **CEIL,
        global_pooling=True,
        divisor_override=7,
        expected=lambda shape, grad: np.broadcast_to(grad / 7, shape),
    ),
    example(
        "avg_pool3_d", VOLUME, **DEEP, expected=lambda x: last(over(first(x), *CELLS, reduce=np.sum) / WITH_PADDING)
    ),
    example(
        "avg_pool3_d",
        first(VOLUME).astype(np.float16),
        **DEEP,
        count_include_pad=False,
        data_format="NCDHW",
        expected=lambda x: over(x, *CELLS),
    ),
    example(
        "avg_pool3_d",
        VOLUME,
        ksize=[1, 2, 2, 2, 1],
        strides=[1],
        pads=[0],
        divisor_override=4,
        expected=lambda x: 2 * tf.nn.avg_pool3d(np.float32(x), 2, 1, "VALID"),
    ),
    example(
        "avg_pool3_d_grad",
        *(np.int32(VOLUME.shape), uniform(1, 3, 2, 2, 2)),
        **DEEP,
        expected=lambda _, grad: last(over_grad((1, 2, 4, 5, 3), first(grad) / WITH_PADDING, *CELLS, reduce=np.sum)),
    ),
    example("adaptive_avg_pool2d", IMAGE, output_size=[4, 5], expected=lambda x: over(x, bins(6, 4), bins(3, 5))),
    example("adaptive_avg_pool2d", IMAGE[0], output_size=[2], expected=lambda x: over(x, bins(6, 2), bins(3, 2))),
    example("adaptive_avg_pool2d", IMAGE, output_size=[], expected=lambda x: x),
    example(
        "adaptive_avg_pool2d_grad",
        uniform(1, 2, 3, 4),
        orig_input_shape=[1, 2, 5, 3],
        expected=lambda grad: over_grad((1, 2, 5, 3), grad, bins(5, 3), bins(3, 4)),
    ),
    example(
        "adaptive_avg_pool3d",
        VOLUME,
        output_size=[3, 2, 1],
        expected=lambda x: last(over(first(x), bins(4, 3), bins(5, 2), bins(3, 1))),
    ),
    example(
        "adaptive_avg_pool3d",
        VOLUME[0],
        output_size=[2, 2, 2],
        data_format="NCDHW",
        expected=lambda x: over(x, bins(5, 2), bins(3, 2), bins(2, 2)),
    ),
    example(
        "adaptive_avg_pool3d_grad",
        *(uniform(3, 2, 1, 2), VOLUME[0]),
        expected=lambda grad, _: last(over_grad((1, 2, 4, 5, 3), first([grad]), bins(4, 3), bins(5, 2), bins(3, 1)))[0],
    ),
    example("global_lp_pool", IMAGE, expected=lambda x: np.linalg.norm(x, axis=(2, 3), keepdims=True)),
    example("global_lp_pool", VOLUME, p=0.5, expected=lambda x: np.sqrt(abs(x)).sum((2, 3, 4), keepdims=True) ** 2),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize(
    ("x", "changes", "error", "message"),
    [
        (IMAGE, {"data_format": "NCHW"}, Unsupported, "ksize other than 1 for the samples or the chan"),
        (IMAGE, {"strides": [0]}, InputError, "strides must have 1, 2 or 4 positive numbers"),
        (IMAGE, {"padding": "CALCULATED"}, Unsupported, "padding 'CALCULATED'"),
        (VOLUME, {}, InputError, "must have 3 or 4 axes"),
    ],
)
def test_unfit_windows_are_refused(x, changes, error, message, tmp_path):
    with pytest.raises(error, match=message):
        row_and_data(example("avg_pool", x, **SAME | changes, expected=None), tmp_path)
