"""The catalogue's maximum pools, against TensorFlow, loops over the windows and finite differences."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from crosskern.errors import InputError
from crosskern.optables.hooks import Hooks
from crosskern.optables.outcomes import Unsupported
from crosskern.optables.reference import make_inputs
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

TIED = IMAGE.round()
PEAKS, PLACES = (part.numpy() for part in tf.raw_ops.MaxPoolWithArgmax(input=TIED, **SAME))
TIED_GRAD = tf.raw_ops.MaxPoolGrad(orig_input=TIED, orig_output=PEAKS, grad=GRAD, **SAME).numpy()


def blocked(x):
    """NC1HWC0, with the channels in three blocks of two."""
    return np.stack([x, -x if x is GRAD else x], -1).transpose(0, 3, 1, 2, 4)


def argmax(x, rows, columns):
    """The maxima, and the first place of each in its plane."""
    places = np.zeros((*x.shape[:-2], len(rows), len(columns)), np.int64)
    for *plane, i, j in np.ndindex(places.shape):
        row, column = max(itertools.product(rows[i], columns[j]), key=lambda cell: x[(*plane, *cell)])
        places[(*plane, i, j)] = row * x.shape[-1] + column
    return over(x, rows, columns, reduce=np.max), places


DILATED = {"ksize": [2, 3], "strides": [2, 2], "pads": [1, 0], "dilation": [2, 1], "ceil_mode": True}
DILATED_CELLS = [[1], [1, 3], [3]], [[0, 1, 2], [2, 3, 4], [4, 5]]
DILATED_PLACES, DILATED_GRAD = argmax(first(IMAGE), *DILATED_CELLS)[1], uniform(2, 3, 3, 3)
HOLED = np.float32([np.nan, -1, -2, np.nan, -np.inf, -np.inf]).reshape(1, 1, 6, 1)
PAIRS = {"ksize": [1, 1, 2, 1], "strides": [1, 1, 2, 1], "padding": "VALID"}
NCHW_PLACES = first(PLACES) // 3 + first(PLACES) % 3 * 30


def dilated_grad(x, grad):
    return by_differences(lambda v: over(v, *DILATED_CELLS, reduce=np.max), x, grad)


EXAMPLES = [
    *(
        example(
            "max_pool_v2",
            *(uniform(2, 5, 6, 3, low=-100, high=9, dtype=dtype), np.int32([1, 3, 4, 1]), np.int32([1, 2, 1, 1])),
            padding="SAME",
            expected=lambda x, *_: tf.raw_ops.MaxPool(input=np.float32(x), **SAME),
        )
        for dtype in (np.float16, np.int8, np.uint16)
    ),
    example("max_pool_v3", first(IMAGE) - 3, **CEIL, expected=lambda x: over(x, ROWS, COLUMNS, reduce=np.max)),
    example("max_pool_v3", IMAGE, **CEIL, global_pooling=True, expected=lambda x: x.max((2, 3), keepdims=True)),
    example(
        "max_pool_v3",
        IMAGE,
        ksize=[1, 2, 3, 1],
        strides=[1, 2, 2, 1],
        padding_mode="VALID",
        data_format="NHWC",
        expected=lambda x: tf.raw_ops.MaxPool(input=x, **VALID),
    ),
    example("max_pool_v3", IMAGE, ksize=[7, 1], strides=[1], expected=lambda _: np.zeros((2, 5, 0, 3))),
    example(
        "max_pool3_d",
        VOLUME - 3,
        ksize=[2, 3, 2],
        strides=[1, 2, 2],
        padding="SAME",
        expected=lambda x: tf.nn.max_pool3d(np.float32(x), [2, 3, 2], [1, 2, 2], "SAME"),
    ),
    example(
        "max_pool3_d",
        first(VOLUME),
        **DEEP | {"ceil_mode": 1, "dilation": [1, 1, 1, 3, 1], "padding": "CALCULATED", "data_format": "NCDHW"},
        expected=lambda x: over(x, CELLS[0], [[0, 3], [3]], CELLS[2], reduce=np.max),
    ),
    example("max_pool_grad", TIED, 0 * GRAD, GRAD, **SAME, expected=lambda *_: TIED_GRAD),
    example(
        "max_pool_grad",
        *map(blocked, (TIED, PEAKS, GRAD)),
        **SAME,
        cells={"input_formats": ("NC1HWC0",)},
        expected=lambda *_: blocked(TIED_GRAD) * [1, -1],
    ),
    example("max_pool_with_argmax", TIED, **SAME, expected=lambda _: [PEAKS, PLACES]),
    example(
        "max_pool_with_argmax", first(TIED), **SAME_NCHW, Targmax=3, expected=lambda _: [first(PEAKS), NCHW_PLACES]
    ),
    example(
        "max_pool_with_argmax",
        np.full((1, 5, 6, 3), -np.inf, np.float32),
        **SAME,
        expected=lambda x: [x[:, :3], tf.raw_ops.MaxPoolWithArgmax(input=np.zeros(x.shape), **SAME)[1]],
    ),
    *(
        example(
            "max_pool_with_argmax",
            HOLED,
            **PAIRS,
            nan_prop=propagates,
            expected=lambda x, places=places: [x[:, :, places], np.reshape(places, (1, 1, 3, 1))],
        )
        for propagates, places in ((False, [1, 2, 4]), (True, [0, 3, 4]))
    ),
    example("max_pool_grad_with_argmax", TIED, GRAD, PLACES, **SAME, expected=lambda *_: TIED_GRAD),
    example(
        "max_pool_grad_with_argmax",
        *(first(IMAGE), first(GRAD), np.int32(NCHW_PLACES)),
        **SAME_NCHW,
        expected=lambda *_: first(TIED_GRAD),
    ),
    example("max_pool_with_argmax_v3", first(TIED), **DILATED, expected=lambda x: argmax(x, *DILATED_CELLS)),
    example(
        "max_pool_with_argmax_v3",
        TIED,
        **DILATED,
        dtype=9,
        cells={"input_formats": ("NHWC",)},
        expected=lambda x: [last(part) for part in argmax(first(x), *DILATED_CELLS)],
    ),
    example(
        "max_pool_grad_with_argmax_v3",
        *(IMAGE, last(DILATED_GRAD), last(DILATED_PLACES)),
        **DILATED,
        data_format="NHWC",
        expected=lambda x, grad, _: last(dilated_grad(first(x), first(grad))),
    ),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize(
    ("operator", "inputs", "changes", "error", "message"),
    [
        (
            "max_pool_grad",
            [IMAGE, GRAD, IMAGE],
            {},
            InputError,
            r"gives \[2, 3, 6, 3\], but the row has \[2, 5, 6, 3\]",
        ),
        ("max_pool_grad_with_argmax", [IMAGE, GRAD, PLACES - 99], {}, InputError, "out of bounds"),
        ("max_pool_with_argmax", [IMAGE], {"include_batch_in_index": True}, Unsupported, "include_batch_in_index"),
    ],
)
def test_refusal(operator, inputs, changes, error, message, tmp_path):
    with pytest.raises(error, match=message):
        row_and_data(example(operator, *inputs, **SAME | changes, expected=None), tmp_path)


def test_drawn_indices_point_into_their_windows(tmp_path):
    def drawn(*arguments, **attributes):
        row, _ = row_and_data(example(*arguments, **attributes, expected=None), tmp_path)
        return make_inputs(row, Hooks(), 0).storages[2]

    places = drawn("max_pool_grad_with_argmax_v3", first(IMAGE), DILATED_GRAD, DILATED_PLACES, **DILATED)
    for *plane, i, j in np.ndindex(places.shape):
        assert divmod(places[(*plane, i, j)], 6) in itertools.product(DILATED_CELLS[0][i], DILATED_CELLS[1][j])
    indices = drawn("max_pool_grad_with_argmax", TIED, GRAD, PLACES, **SAME)
    (row, column, channel), (_, i, j, k) = np.unravel_index(indices, (5, 6, 3)), np.indices(indices.shape)
    assert (set((row - 2 * i).flat), set((column - j).flat), set((channel - k).flat)) == (
        {-1, 0, 1},
        {-1, 0, 1, 2},
        {0},
    )
