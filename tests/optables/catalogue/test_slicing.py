"""The catalogue's slices and padding, against TensorFlow, NumPy and finite differences."""

import numpy as np
import tensorflow as tf

from tests.support.catalogue import by_differences, check, each, example, uniform

X, CUBE, WIDE = uniform(3, 4), uniform(4, 5, 6), np.uint64([2**64 - 1, 5, 2**63, 7])
PADS = np.int32([[2, 0], [1, 3]])


def strided(x, begin, end, strides, **masks):
    return example(
        "strided_slice",
        *(x, np.int64(begin), np.int64(end), np.int64(strides)),
        **masks,
        expected=lambda x, *_: tf.raw_ops.StridedSlice(input=x, begin=begin, end=end, strides=strides, **masks),
    )


def assigned(var, value, index=np.s_[1:4:2, :, -5:100:2]):
    result = var.copy()
    result[index] = value
    return result


def gradient(name, mode, paddings=PADS, pad=None, **attributes):
    pad = pad or (lambda x: np.pad(x, PADS, mode))
    return example(
        "pad_v3_grad",
        *(uniform(*pad(X).shape), paddings),
        mode=name,
        **attributes,
        expected=lambda upstream, _: by_differences(pad, X.astype(float), upstream),
    )


def cropped(x):
    return np.pad(x, ((0, 2), (1, 0)), "edge")[1:, :-2]


EXAMPLES = [
    example("slice", CUBE, np.int32([1, 0, 2]), np.int32([2, -1, -1]), expected=tf.slice),
    example("slice", X, offsets=[3, 1], size=[0, 2], expected=lambda x: x[3:, 1:3]),
    strided(CUBE, [1, -1, 9], [99, -9, 1], [2, -2, -3]),
    strided(CUBE, [2, 2], [3, 3], [-1, 1], begin_mask=1, end_mask=3),
    strided(CUBE, [0, 0, -2, 0, 1], [0, 0, 0, 0, 5], [1] * 5, ellipsis_mask=2, new_axis_mask=9, shrink_axis_mask=4),
    strided(X, [2, 1], [1, 3], [1, -1]),
    strided(X, [2, -1], [3, 0], [1, 1], shrink_axis_mask=3, begin_mask=1),
    strided(WIDE, [-1], [0], [-1]),
    example(
        "strided_slice_v2",
        CUBE,
        begin=[4, 1],
        end=[0, 3],
        axes=[-1, 0],
        strides=[-2, 1],
        end_mask=1,
        expected=lambda x: x[1:, :, 4:0:-2],
    ),
    example("strided_slice_v3", CUBE, np.int32([1, -3]), np.int32([3, 99]), expected=lambda x, *_: x[1:3, -3:]),
    example(
        "strided_slice_assign_v2",
        *(CUBE, uniform(2, 5, 3)),
        begin=[-5, 1],
        end=[100, 4],
        strides=[2, 2],
        axes=[2, 0],
        expected=assigned,
    ),
    example(
        "strided_slice_assign_v2",
        *(uniform(4, 7), uniform(2, 3)),
        begin=[1, -2],
        end=[3, -99],
        strides=[1, -2],
        expected=lambda var, value: assigned(var, value, np.s_[1:3, -2::-2]),
    ),
    example("pad", X > 0, PADS, expected=np.pad),
    example("pad_v2", X, PADS, np.float32([7]), expected=lambda x, pads, value: tf.pad(x, pads, "CONSTANT", value[0])),
    example("pad_v2", WIDE, np.int32([[1, -2]]), WIDE[:1], expected=lambda x, *_: x[[0, 0, 1]]),
    *(
        example("mirror_pad", X, PADS, mode=mode, expected=lambda x, pads, mode=mode: tf.pad(x, pads, mode))
        for mode in ("REFLECT", "SYMMETRIC")
    ),
    example("pad_v3", X, PADS.T.ravel(), paddings_contiguous=False, expected=lambda x, _: np.pad(x, PADS)),
    example("pad_v3", X, PADS[1], X[0, 0], expected=lambda x, _, n: np.pad(x, ((0, 0), (1, 3)), constant_values=n)),
    example("pad_v3", WIDE, PADS[1], mode="circular", expected=lambda x, pads: np.pad(x, pads, "wrap")),
    example("pad_v3", X, paddings=[-1, 2, 1, -2], mode="edge", expected=cropped),
    *(gradient(mode, mode) for mode in ("constant", "reflect", "symmetric")),
    gradient("circular", "wrap", PADS.T, paddings_contiguous=False),
    gradient("edge", "edge", np.int32([-1, 2, 1, -2]), cropped),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)
