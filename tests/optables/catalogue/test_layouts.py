"""The catalogue's changes of layout, against TensorFlow and loops over the formats' definitions."""

import numpy as np
import tensorflow as tf

from tests.support.catalogue import check, each, example, uniform

IMAGES, FIRST, LAST = uniform(2, 4, 6, 8), (0, 3, 1, 2), (0, 2, 3, 1)
BLOCK, MARGINS = np.int32([2, 3]), np.int32([[1, 1], [0, 3]])


def by_channel(x):
    """Mode CRD, in NCHW."""
    y = np.zeros((len(x), x.shape[1] // 4, x.shape[2] * 2, x.shape[3] * 2))
    for n, c, h, w in np.ndindex(y.shape):
        y[n, c, h, w] = x[n, c * 4 + h % 2 * 2 + w % 2, h // 2, w // 2]
    return y


def patches(x, padding, strides=(1, 1), rates=(1, 1)):
    return tf.image.extract_patches(x, [1, 2, 3, 1], [1, *strides, 1], [1, *rates, 1], padding).numpy()


def planar_patches(x, pads):
    """In NCHW, where each channel's patch stays together."""
    planes = [np.pad(x[:, c], ((0, 0), *pads))[..., None] for c in range(x.shape[1])]
    return np.concatenate([patches(plane, "VALID", (2, 2), (2, 1)) for plane in planes], -1).transpose(FIRST)


def columns(layout, expected, **attributes):
    return example("im2col", IMAGES, ksizes=[2, 3], **attributes, cells={"input_formats": (layout,)}, expected=expected)


def both_ways(plain, blocked, x, shape, place):
    """`place` maps an index of the plain tensor to one of the blocked."""
    y = np.zeros(shape, x.dtype)
    for index in np.ndindex(x.shape):
        y[place(*index)] = x[index]
    return [
        example("trans_data", a, src_format=old, dst_format=new, cells=cells, expected=lambda _, b=b: b)
        for a, b, old, new in ((x, y, plain, blocked), (y, x, blocked, plain))
        for cells in [{"output_shapes": (b.shape,)} if b is x or shape[-1] == 8 else {}]
    ]


HALVES, BYTES = uniform(2, 18, 1, 3, dtype=np.float16), uniform(2, 17, 35, low=-99, high=99, dtype=np.int8)
EXAMPLES = [
    example("space_to_batch_nd", IMAGES, BLOCK, MARGINS, expected=tf.space_to_batch_nd),
    example("batch_to_space_nd", uniform(12, 3, 2, 2), BLOCK, MARGINS, expected=tf.batch_to_space),
    example("depth_to_space", IMAGES, block_size=2, expected=lambda x: tf.nn.depth_to_space(x, 2)),
    example("depth_to_space", uniform(2, 8, 2, 3), block_size=2, mode="CRD", data_format="NCHW", expected=by_channel),
    example("space_to_depth", IMAGES, block_size=2, expected=lambda x: tf.nn.space_to_depth(x, 2)),
    example(
        "space_to_depth",
        IMAGES,
        block_size=2,
        data_format="NCHW",
        expected=lambda x: tf.nn.space_to_depth(x.transpose(LAST), 2).numpy().transpose(FIRST),
    ),
    columns("NHWC", lambda x: patches(x, "SAME", (3, 2)), strides=[3, 2], padding_mode="SAME"),
    columns("NHWC", lambda x: patches(x, "VALID", rates=(2, 2)), dilations=[2], padding_mode="VALID", pads=[1]),
    columns("NCHW", lambda x: planar_patches(x, ((1, 0), (2, 3))), strides=[2], dilations=[2, 1], pads=[1, 0, 2, 3]),
    columns("ND", lambda x: planar_patches(x, ((1, 1), (2, 2))), strides=[2], dilations=[2, 1], pads=[1, 2]),
    *both_ways("NCHW", "NC1HWC0", HALVES, (2, 2, 1, 3, 16), lambda n, c, h, w: (n, c // 16, h, w, c % 16)),
    *both_ways("ND", "FRACTAL_NZ", BYTES, (2, 2, 2, 16, 32), lambda b, r, c: (b, c // 32, r // 16, r % 16, c % 32)),
    *both_ways("ND", "FRACTAL_NZ", uniform(3, 9), (2, 1, 16, 8), lambda r, c: (c // 8, 0, r, c % 8)),
    *both_ways("ND", "FRACTAL_NZ_C0_32", uniform(3, 9), (1, 1, 16, 32), lambda r, c: (0, 0, r, c)),
    *both_ways(
        *("HWCN", "FRACTAL_Z", uniform(2, 3, 17, 18), (12, 2, 16, 16)),
        lambda h, w, c, n: (c // 16 * 6 + h * 3 + w, n // 16, n % 16, c % 16),
    ),
    *both_ways(
        *("NDHWC", "NDC1HWC0", uniform(2, 2, 1, 3, 9), (2, 2, 2, 1, 3, 8)),
        lambda n, d, h, w, c: (n, d, c // 8, h, w, c % 8),
    ),
    *both_ways(
        *("NCDHW", "FRACTAL_Z_3D", uniform(2, 17, 2, 1, 3), (12, 1, 16, 16)),
        lambda n, c, d, h, w: ((d * 2 + c // 16) * 3 + w, 0, n, c % 16),
    ),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)
