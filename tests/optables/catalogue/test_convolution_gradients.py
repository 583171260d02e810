"""The gradients of the catalogue's convolutions, against TensorFlow and finite differences."""

import numpy as np
import pytest
import tensorflow as tf

from crosskern.errors import InputError
from tests.support.catalogue import by_differences, check, each, example, row_and_data, uniform
from tests.support.products import convolved

X, W, BIAS = uniform(2, 4, 1, 3, 4), uniform(2, 2, 1, 2, 2), uniform(4)
WINDOW = {"strides": [1, 1, 1, 1, 2], "pads": [0, 0, 1, 0, 0, 1], "dilations": [1, 1, 1, 2, 1], "groups": 2}
WINDOW["data_format"] = "NCDHW"
UPSTREAM = uniform(2, 2, 1, 2, 2, seed=1)
LAST_X, LAST_W, LAST_UPSTREAM = uniform(1, 3, 5, 2, 2), uniform(2, 2, 1, 2, 3), uniform(1, 2, 2, 2, 3)
LAST = {"strides": [1, 1, 2, 1, 1], "pads": [0] * 6}
FOR_TF = {"strides": LAST["strides"], "padding": "VALID"}


def forward(x, w):
    return convolved(x, w, (1, 1, 2), [(0, 0), (1, 0), (0, 1)], (1, 2, 1))


def of_input(w, upstream):
    return by_differences(lambda x: forward(x, w), X.astype(float), upstream, step=1)


def of_last_input(w, upstream):
    return tf.raw_ops.Conv3DBackpropInputV2(input_sizes=LAST_X.shape, filter=w, out_backprop=upstream, **FOR_TF).numpy()


def of_last_filter(x, size, upstream):
    return tf.raw_ops.Conv3DBackpropFilterV2(input=x, filter_sizes=size, out_backprop=upstream, **FOR_TF).numpy()


EXAMPLES = [
    example("conv3d_backprop_input_v2", np.int32(X.shape), W, UPSTREAM, **WINDOW, expected=lambda _, *x: of_input(*x)),
    example(
        "conv3d_backprop_input_v2",
        *(np.int32(LAST_X.shape), LAST_W.astype(np.float16), LAST_UPSTREAM.astype(np.float16)),
        **LAST,
        expected=lambda _, *x: of_last_input(*x),
    ),
    example(
        "conv3d_backprop_filter_v2",
        *(X.astype(np.float16), np.int32(W.shape), UPSTREAM.astype(np.float16)),
        **WINDOW,
        expected=lambda x, _, upstream: by_differences(lambda w: forward(x, w), W.astype(float), upstream, step=1),
    ),
    example(
        "conv3d_backprop_filter_v2", LAST_X, np.int32(LAST_W.shape), LAST_UPSTREAM, **LAST, expected=of_last_filter
    ),
    example(
        "conv3d_transpose_v2",
        *(np.zeros(5, np.int32), UPSTREAM, W, BIAS),
        **WINDOW,
        output_padding=[0, 0, 0, 0, 1],
        expected=lambda _, x, w, bias: of_input(w, x) + bias[:, None, None, None],
    ),
    example(
        "conv3d_transpose_v2",
        *(np.int32(LAST_X.shape), LAST_UPSTREAM, np.moveaxis(LAST_W, -1, 0)),
        **LAST,
        cells={"input_formats": ("ND", "NDHWC", "NDHWC")},
        expected=lambda _, x, w: of_last_input(np.moveaxis(w, 0, -1), x),
    ),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


def test_a_size_must_fit_the_gradient(tmp_path):
    case = example("conv3d_backprop_input_v2", np.int32([2, 4, 1, 3, 9]), W, UPSTREAM, **WINDOW, expected=None)
    with pytest.raises(InputError, match="does not fit the other shapes"):
        row_and_data(case, tmp_path)
