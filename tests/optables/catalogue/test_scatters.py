"""The catalogue's scatters, against TensorFlow, NumPy and loops."""

from functools import partial

import ml_dtypes
import numpy as np
import tensorflow as tf

from tests.support.catalogue import check, each, example, uniform

X, CUBE, CACHE = uniform(3, 4), uniform(2, 3, 4), uniform(3, 2, 5, 4)
WIDE, NEW = np.uint64([2**64 - 1, 5, 2**63, 9]), np.uint64([3, 2**63 + 1, 2**64 - 2])
ROWS, PLACES, ALONG = np.int32([2, 0, 2]), np.int32([[1, 2], [0, 0], [1, 2]]), np.int64([[3, -1, 0], [1, 2, 1]])
MASK, SCALES = np.array([True, False, True, True]), np.float32([0.01, 0.5, -0.03, 0.002])


def updated(x, index, values, ufunc=None):
    result = x.copy()
    if ufunc:
        ufunc.at(result, index, values)
    else:
        result[index] = values
    return result


def along(ufunc, x, index, values):
    return updated(x, (np.arange(2)[:, None], index), values[:2, :3], ufunc)


def elements(operator, ufunc, **attributes):
    return example(operator, X, ALONG, uniform(3, 5), axis=-1, **attributes, expected=partial(along, ufunc))


def into_cache(var, indices, updates, axis):
    result = var.copy()
    for n, index in enumerate(indices):
        item, start = index if indices.ndim == 2 else (n, index)
        np.moveaxis(result, axis, 1)[item, start : start + updates.shape[axis]] = np.moveaxis(updates, axis, 1)[n]
    return result


def quantised(var, indices, updates, scales, zeros):
    steps = np.rint(updates.astype(np.float32) / scales.astype(np.float32) + zeros.astype(np.float32))
    return into_cache(var, indices, np.clip(steps, -128, 127), -2)


def put(marks, subscript, values, **attributes):
    indices = [np.int64(x) for x in subscript if not isinstance(x, slice)]
    return example(
        "index_put_v2",
        *(CUBE, values, np.int64(marks), np.int64([12, 4, 1]), indices),
        **attributes,
        expected=lambda x, values, *_: updated(x, subscript, values, np.add if attributes else None),
    )


def put_sorted(marks, offsets, order, values, expected, **attributes):
    inputs = (CUBE, np.int64(offsets), np.int32(order), values)
    return example("index_put_with_sort_v2", *inputs, indexed_sizes=marks, **attributes, expected=expected)


def masked(x, mask, updates):
    return updated(x, np.broadcast_to(mask, x.shape), updates.ravel()[:9])


EXAMPLES = [
    example(
        "index_fill", X, np.int32([-1, 1]), np.float32([7]), dim=1, expected=lambda x, i, n: updated(x, (..., i), n)
    ),
    example("index_fill_d", X, np.float32([1, 0, -1, 2]), -X, dim=1, expected=lambda x, *_: x * [1, -1, -1, 1]),
    put([1, 0, 1], np.s_[[1, 0], :, [-1, 2]], uniform(2, 3)),
    put([0, 1], np.s_[:, [2, 0, 2]], uniform(2, 3, 4, seed=1), accumulate=True),
    put_sorted(
        *([0, 1, 0], [0, 8, 8], [1, 0, 2], -CUBE),
        lambda x, _, __, new: updated(x, np.s_[:, [2, 0]], new[:, :2]),
    ),
    put_sorted(
        *([1, 0, 1], [2, 15, 15], [2, 0, 1], uniform(3, 3)),
        lambda x, _, __, new: updated(x, np.s_[[1, 1, 0], :, [3, 3, 2]], new, np.add),
        accumulate=True,
    ),
    example("inplace_add", X, np.int32([-1, 4]), X[:2], expected=lambda x, i, v: tf.raw_ops.InplaceAdd(x=x, i=i, v=v)),
    example("inplace_sub", WIDE, np.int32([1, 7, 0]), NEW, expected=lambda x, i, v: updated(x, i % 4, v, np.subtract)),
    example(
        "inplace_index_add",
        *(X, ROWS, uniform(3, 3), np.float32([-0.5])),
        axis=1,
        expected=lambda x, i, new, alpha: updated(x, (..., i), new * alpha, np.add),
    ),
    example("masked_scatter", X, MASK, uniform(2, 5), expected=masked),
    example(
        "masked_scatter_with_position",
        *(X, MASK, np.int64([1, 1, 2, 3]), uniform(2, 5)),
        expected=lambda x, mask, _, updates: masked(x, mask, updates),
    ),
    example(
        "quant_update_scatter",
        *(CACHE.astype(np.int8), np.int32([3, 0, 1]), CACHE[:, :, :2].astype(np.float16), SCALES, ROWS[[0, 1, 1, 0]]),
        reduce="update",
        expected=quantised,
    ),
    example(
        "quant_update_scatter",
        *(CUBE.astype(ml_dtypes.float8_e4m3fn), np.int32([[1, 2]]), np.float16([[[1, 460, 480, -3]]])),
        np.float32([1.1, 1, 1, 0.5]),
        reduce="update",
        reciprocal_scale=True,
        expected=lambda var, *_: updated(var, (1, 2), [1.125, 448, np.nan, -1.5]),
    ),
    example(
        "scatter", CACHE, ROWS, uniform(3, 2, 3, 4), reduce="update", axis=-2, expected=partial(into_cache, axis=2)
    ),
    example("scatter", CACHE, PLACES[:2], uniform(2, 2, 5, 2), reduce="none", expected=partial(into_cache, axis=3)),
    example("scatter_add", X, ROWS, -X, use_locking=True, expected=partial(updated, ufunc=np.add)),
    example("scatter_add", WIDE, PLACES, np.uint64(2), expected=partial(updated, ufunc=np.add)),
    example(
        "scatter_add_with_sorted",
        *(X, uniform(4, 4), np.int32([0, 2, 2, 3]), np.int32([1, 3, 0, 2])),
        expected=lambda x, new, rows, order: updated(x, rows[:3], new[order[:3]], np.add),
    ),
    elements("scatter_elements", None),
    elements("scatter_elements", np.multiply, reduction="mul"),
    elements("scatter_elements_v2", np.add, reduction="add"),
    elements("scatter_elements_v2", np.minimum, reduction="min"),
    example(
        "scatter_elements_v2",
        *(X[0], ROWS, X[1, :3]),
        reduction="add",
        include_self=False,
        expected=lambda x, i, new: updated(updated(x, i, 0), i, new, np.add),
    ),
    example("scatter_nd", PLACES, X, np.int32([2, 3, 4]), expected=tf.scatter_nd),
    example("scatter_nd_add", CUBE, PLACES, X, expected=tf.tensor_scatter_nd_add),
    example(
        "scatter_nd_add",
        *(CUBE, np.int32([[0, 4], [-1, 2], [1, 3]]), X),
        expected=lambda x, _, new: updated(x, (1, 1), new[0], np.add),
    ),
    example("scatter_nd_max", CUBE, PLACES, X, expected=tf.tensor_scatter_nd_max),
    example("scatter_nd_min", CUBE, PLACES, X, expected=tf.tensor_scatter_nd_min),
    example("scatter_nd_max", WIDE, ROWS[:, None], NEW, expected=lambda x, _, new: updated(x, ROWS, new, np.maximum)),
    example("scatter_nd_update", CUBE, PLACES, X, expected=tf.tensor_scatter_nd_update),
    example("scatter_update", X, ROWS, uniform(3, 4, seed=1), expected=updated),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)
