"""Images and windows for the tests of pools, and pooling by a plain loop."""

import itertools

import numpy as np

from tests.support.catalogue import uniform

IMAGE, VOLUME = uniform(2, 5, 6, 3), uniform(1, 4, 5, 3, 2)  # with the channels last
SAME = {"ksize": [1, 3, 4, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}  # it pads the last axis unevenly
VALID = {"ksize": [1, 2, 3, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
SAME_NCHW = {"ksize": [1, 1, 3, 4], "strides": [1, 1, 2, 1], "padding": "SAME", "data_format": "NCHW"}
GRAD = uniform(2, 3, 6, 3, seed=1)
# Windows of 3 with a stride of 2 over 5 and 6 cells, with pads of (1, 1) and (1, 0), in ceil_mode.
ROWS, COLUMNS = [[0, 1], [1, 2, 3], [3, 4]], [[0, 1], [1, 2, 3], [3, 4, 5]]
CEIL = {"ksize": [3, 3], "strides": [2], "pads": [1, 1, 1, 0], "ceil_mode": True}
# In ceil_mode the last window of the first axis passes its padding, and one more in the last would start beyond it.
DEEP = {"ksize": [3, 2, 2], "strides": [2, 3, 2], "pads": [1, 1, 0, 0, 1, 1], "ceil_mode": True}
CELLS = [[0, 1], [1, 2, 3], [3]], [[0, 1], [3, 4]], [[0], [1, 2]]


def first(x):
    return np.moveaxis(np.asarray(x), -1, 1)


def last(x):
    return np.moveaxis(x, 1, -1)


def over(x, *windows, reduce=np.mean):
    """Reduces each combination of windows, which list cells of the last axes."""
    y = np.zeros((*x.shape[: -len(windows)], *map(len, windows)), x.dtype)
    for place in itertools.product(*map(range, map(len, windows))):
        cells = np.ix_(*(axis[k] for axis, k in zip(windows, place, strict=True)))
        y[(..., *place)] = reduce(x[(..., *cells)], tuple(range(-len(windows), 0)))
    return y
