"""The catalogue's segments, embeddings and sparse tensors, against TensorFlow, loops and finite differences."""

from itertools import pairwise

import numpy as np
import tensorflow as tf

from tests.support.catalogue import by_differences, check, each, example, uniform

ops = tf.raw_ops
X, WEIGHT, GRAD = uniform(4, 3), uniform(5, 3), uniform(2, 3, 4)
SORTED, UNSORTED = np.int32([0, 2, 2, 3]), np.int64([2, -1, 0, 2])
WORDS, PLACES = np.int32([[4, 1, 4], [2, 0, 1]]), np.int64([[0, 1], [1, 0], [1, 3], [2, 2]])
STITCHED = [np.int32([[3], [0]]), np.int32([2, 0, 1])], [uniform(2, 1, 3), uniform(3, 3)]


def bags(indices, offsets, edges, scales=None, mode="mean", padding_idx=-1, **attributes):
    """`edges` has the start of each bag among the flat indices, and their end."""

    def expected(weight, *_):
        words, y, sizes, largest = indices.ravel(), [], [], []
        for start, end in pairwise(edges):
            kept = [n for n in range(start, end) if words[n] != padding_idx]
            rows = np.array([weight[words[n]] * (scales[n] if mode == "sum" else 1) for n in kept] or [[0.0] * 3])
            y.append(getattr(rows, mode)(0))
            sizes.append(len(kept))
            largest.append(words[kept][rows.argmax(0)] if kept else [0] * 3)
        owners = np.arange(len(sizes)).repeat(np.diff(edges))
        return np.array(y), owners, np.array(sizes), np.array(largest) if mode == "max" else None

    inputs = (WEIGHT, indices, np.int32(offsets), scales)
    return example("embedding_bag", *inputs, mode=mode, padding_idx=padding_idx, **attributes, expected=expected)


def word_gradient(upstream, scales=1):
    return by_differences(lambda weight: weight[WORDS], np.zeros((6, 4)), upstream) * scales


EXAMPLES = [
    example("segment_sum", X, SORTED, expected=tf.math.segment_sum),
    example("sparse_segment_mean", X, np.int64([3, 0, 1, 3]), SORTED, expected=tf.sparse.segment_mean),
    example("unsorted_segment_sum", X, UNSORTED, np.int32(4), expected=tf.math.unsorted_segment_sum),
    example(
        "unsorted_segment_sum", GRAD, WORDS, num_segments=5, expected=lambda *x: tf.math.unsorted_segment_sum(*x, 5)
    ),
    example(
        "unsorted_segment_min",
        *(X.astype(np.float16), UNSORTED, np.int32(3)),
        expected=lambda x, *_: np.array([x[2], [65504] * 3, np.minimum(x[0], x[3])]),
    ),
    example("unsorted_segment_min", X.astype(np.int32), UNSORTED, np.int32(3), expected=tf.math.unsorted_segment_min),
    example(
        "unsorted_segment_min",
        *(np.uint64([2**63, 1, 2**63 + 1, 7]), UNSORTED, np.int32(3)),
        expected=lambda *_: np.uint64([2**63 + 1, 2**64 - 1, 7]),
    ),
    example("dynamic_stitch", *STITCHED, N=2, cells={"output_shapes": ((4, 3),)}, expected=tf.dynamic_stitch),
    example("dynamic_stitch", *STITCHED, traces=False, expected=tf.dynamic_stitch),
    bags(WORDS.ravel(), [0, 3, 3, 4], [0, 3, 3, 4, 6], padding_idx=1),
    bags(WORDS.ravel(), [0, 2, 6], [0, 2, 6], uniform(6), "sum", include_last_offset=True),
    bags(WORDS.ravel(), [0, 1, 2, 6], [0, 1, 2, 6, 6], mode="max", padding_idx=1),
    bags(WORDS, [0], [0, 3, 6], uniform(6), "max"),
    example("embedding_dense_grad", GRAD, WORDS, num_weights=6, expected=lambda grad, _: word_gradient(grad)),
    example(
        "embedding_dense_grad_v2",
        *(GRAD, np.sort(WORDS, None), np.argsort(WORDS, None).astype(np.int32)),
        num_weights=6,
        padding_idx=2,
        scale_grad_by_freq=True,
        expected=lambda grad, *_: word_gradient(grad, np.array([1, 0.5, 0, 1, 0.5, 1])[:, None]),
    ),
    *(
        example(
            "sparse_to_dense",
            *(indices, np.int64(shape), values, np.float32(9)),
            expected=lambda i, shape, x, rest: ops.SparseToDense(
                sparse_indices=i, output_shape=shape, sparse_values=x, default_value=rest
            ),
        )
        for indices, shape, values in ((PLACES, [3, 4], X[:, 0]), (PLACES[2], [5], X[0, 0]))
    ),
    example(
        "sparse_slice",
        *(PLACES, X[:, 0], np.int64([3, 4]), np.int64([1, 1]), np.int64([5, 2])),
        traces=False,
        expected=lambda i, x, shape, at, size: tuple(
            ops.SparseSlice(indices=i, values=x, shape=shape, start=at, size=size)
        ),
    ),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)
