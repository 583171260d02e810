"""Changes random arrays in place into indices that an operator accepts. Values that are valid already stay."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from crosskern.ir.dtypes import Array


def columns_of(indices: Array) -> list[Array]:
    return [indices[..., k] for k in range(indices.shape[-1])]


def confine(indices: Array, extent: int, from_end: bool = False) -> None:
    """Wraps indices around. With `from_end`, a negative one is valid too."""
    if extent > 0:
        is_valid = (indices >= (-extent if from_end else 0)) & (indices < extent)
        indices[...] = np.where(is_valid, indices, indices.astype(np.int64) % extent)


def confine_each(columns: Sequence[Array], extents: Sequence[int], from_end: bool = False) -> None:
    for column, extent in zip(columns, extents, strict=False):
        confine(column, int(extent), from_end)


def make_distinct(columns: Sequence[Array], extents: Sequence[int], random: Generator) -> None:
    """Redraws positions if two are the same and there is room, since a device may apply updates in any order."""
    extents, shape = [int(n) for n in extents[: len(columns)]], columns[0].shape
    if all(column.shape == shape for column in columns):
        flat = np.ravel_multi_index(tuple(columns), extents, mode="wrap")
        if np.unique(flat).size < flat.size <= math.prod(extents):
            drawn = np.unravel_index(random.choice(math.prod(extents), shape, replace=False), extents)
            for column, values in zip(columns, drawn, strict=True):
                column[...] = values


def make_distinct_along(indices: Array, axis: int, extent: int, random: Generator) -> None:
    """`make_distinct`, for each line along an axis."""
    lines = np.moveaxis(indices, axis, -1)
    if lines.shape[-1] <= extent and not np.diff(np.sort(lines % extent)).all():
        steps = random.choice(extent, lines.shape[-1], replace=False)
        lines[...] = (steps + random.integers(extent, size=(*lines.shape[:-1], 1))) % extent


def make_sorted(values: Array) -> None:
    values[...] = np.sort(values, axis=None).reshape(values.shape)


def make_permutation(positions: Array, random: Generator) -> None:
    if not np.array_equal(np.sort(positions, axis=None), np.arange(positions.size)):
        positions[...] = random.permutation(positions.size).reshape(positions.shape)


def make_total(counts: Array, total: int, random: Generator) -> None:
    if counts.sum() != total or (counts < 0).any():
        counts[...] = random.multinomial(total, np.full(counts.size, 1 / counts.size)).reshape(counts.shape)
