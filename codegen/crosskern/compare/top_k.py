"""Implements the method top-k, which checks that the largest values of each row are in the right places."""

from collections.abc import Iterator

import numpy as np

from crosskern.compare.blocks import Array, boxes, index
from crosskern.compare.records import Index


def as_rows(array: Array) -> Array:
    """Drops trailing axes of extent 1, so that an array of shape [1, C, 1, 1] is one row."""
    while array.ndim > 1 and array.shape[-1] == 1:
        array = array[..., 0]
    return np.atleast_1d(array)


def wrong_rows(actual: Array, expected: Array, k: int) -> Iterator[tuple[int, Index]]:
    """Yields, block by block, the number of incorrect rows and the index at which the first of them starts.

    Values that are expected to tie may come in any order. A tie that is not expected is taken in its worst order,
    so a constant earns nothing.
    """
    a, e = as_rows(actual), as_rows(expected)
    earlier: list[Array] = []  # the leaders so far of a row that is longer than a block
    for box in boxes(e.shape):
        width = box[-1].stop - box[-1].start
        got, wanted = (_keys(side[box]).reshape(-1, width) for side in (a, e))
        parts = [got, wanted, wanted]
        if box[-1].start:
            parts = [np.hstack(pair) for pair in zip(earlier, parts, strict=True)]
        if len(got) == 1 and width > k:  # sorting a long row whole would be slow
            contending = parts[0][0] >= np.partition(parts[0][0], -k)[-k]
            parts[:2] = (part[:, contending] for part in parts[:2])
        order = np.lexsort((~parts[1] if parts[1].dtype.kind != "f" else -parts[1], parts[0]))[:, -k:]
        earlier = [*(np.take_along_axis(part, order, 1) for part in parts[:2]), np.sort(parts[2])[:, -k:]]
        if box[-1].stop == e.shape[-1] and len(wrong := np.flatnonzero((earlier[1] != earlier[2]).any(axis=1))):
            first = index(box[:-1], int(wrong[0]))
            yield len(wrong), (*first, *[0] * (expected.ndim - len(first)))


def _keys(values: Array) -> Array:
    """Returns the sort keys, with NaN ranked last."""
    if values.dtype.kind in "biu":
        return values
    wide = values.astype(np.float64)
    return np.where(np.isnan(wide), -np.inf, wide)
