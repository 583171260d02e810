"""The catalogue's convolutions, against TensorFlow and a loop over windows."""

import numpy as np
import pytest
import tensorflow as tf
from ml_dtypes import float8_e4m3fn

from crosskern.errors import InputError
from crosskern.optables.outcomes import Unsupported
from tests.support.catalogue import check, each, example, row_and_data, uniform
from tests.support.products import convolved, packed

X, W, BIAS = uniform(2, 4, 5, 6), uniform(4, 2, 2, 3), uniform(4)
X3, W3 = uniform(1, 2, 3, 4, 5), uniform(4, 2, 2, 1, 3)
CODES, CODED_W = (uniform(*shape, low=-9, high=9, dtype=np.int8) for shape in [(1, 2, 3, 4), (4, 2, 2, 2)])
SCALES, OFFSETS, WHOLE_BIAS = np.float32([0.5, -1.25, 3, 2**-4]), np.array([5, -3, 0, 100]), np.int32([9, -7, 0, 31])
UNIT = [1, 1, 1, 1]


def by_channel(values):
    return values[:, None, None]


def both_outputs(x, w, bias, *_):
    sums = convolved(np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)], constant_values=-5), w) + by_channel(bias)
    codes = np.rint(np.maximum(sums * by_channel(SCALES), 0)) + by_channel(OFFSETS)
    return np.clip(codes, -128, 127), sums * by_channel(SCALES[::-1])


EXAMPLES = [
    example(
        "conv2dv2",
        *(X, W, BIAS),
        strides=[1, 1, 2, 1],
        pads=[1, 0, 2, 3],
        dilations=[1, 1, 1, 2],
        groups=2,
        expected=lambda x, w, b: convolved(x, w, (2, 1), [(1, 0), (2, 3)], (1, 2)) + by_channel(b),
    ),
    example(
        "conv2d_v2",
        *(uniform(1, 5, 6, 3, dtype=np.float16), uniform(2, 3, 3, 4, dtype=np.float16)),
        strides=[1, 3, 2, 1],
        pad_mode="SAME",
        cells={"input_formats": ("NHWC", "HWCN")},
        expected=lambda x, w: tf.nn.conv2d(x, w, [3, 2], "SAME").numpy(),
    ),
    example(
        "conv2dv2",
        *(X[:, :2], W),
        strides=UNIT,
        pad_mode="SAME_LOWER",
        expected=lambda x, w: convolved(x, w, pads=[(1, 0), (1, 1)]),
    ),
    example(
        "conv3dv2",
        *(uniform(1, 3, 4, 5, 2), uniform(2, 1, 3, 2, 4), BIAS),
        strides=[1, 1, 2, 1, 1],
        pads=[9] * 6,
        pad_mode="VALID",
        data_format="NDHWC",
        expected=lambda x, w, b: tf.nn.conv3d(x, w, [1, 1, 2, 1, 1], "VALID").numpy() + b,
    ),
    example(
        "conv3d_v2",
        *(CODES[:, :, None], CODED_W[:, :, None], None, BIAS),
        strides=[1] * 5,
        cells={"output_dtypes": ("float32",)},
        expected=lambda x, w, _, scale: convolved(x, w) * by_channel(scale)[..., None],
    ),
    example(
        "extend_conv2d",
        *(CODES, CODED_W, WHOLE_BIAS, None, packed(SCALES, OFFSETS), None, None, packed(SCALES[::-1].copy())),
        strides=UNIT,
        pads=[1, 0, 0, 2],
        offset_x=-5,
        enable_relu0=True,
        dual_output=True,
        dtype0=2,
        dtype1=0,
        expected=both_outputs,
    ),
    example(
        "extend_conv2d",
        *(CODES.astype(float8_e4m3fn), CODED_W.astype(float8_e4m3fn), None, None, packed(SCALES * 4)),
        strides=UNIT,
        expected=lambda x, w, *_: [(convolved(x, w) * by_channel(SCALES * 4)).astype(float8_e4m3fn), None],
    ),
    example(
        "quant_conv3d",
        *(X3.astype(float8_e4m3fn), W3.astype(float8_e4m3fn), packed(SCALES).view(np.int64), BIAS),
        strides=[1, 1, 1, 1, 2],
        pads=[1, 0, 0, 1, 2, 2],
        dtype=0,
        expected=lambda x, w, _, b: (
            ((convolved(x, w, (1, 1, 2), [(1, 0), (0, 1), (2, 2)]).T + b[:, None]) * SCALES[:, None]).T
        ),
    ),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ({"strides": [1, 2, 2, 1]}, InputError, "with 1 for N and C"),
        ({"strides": UNIT, "offset_x": 3}, Unsupported, "offset_x"),
        ({"strides": UNIT, "cells": {"input_formats": ("NCHW", "FRACTAL_Z")}}, Unsupported, "FRACTAL_Z"),
    ],
)
def test_refused(attributes, error, message, tmp_path):
    with pytest.raises(error, match=message):
        row_and_data(example("conv2dv2", X, W, groups=2, expected=None, **attributes), tmp_path)
