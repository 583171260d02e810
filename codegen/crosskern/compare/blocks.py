"""Walks arrays block by block, so that a comparison's memory does not grow with their size."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Box: TypeAlias = tuple[slice, ...]

BLOCK = 1 << 16  # elements: a few blocks fit in the processor's cache


def boxes(shape: tuple[int, ...], is_fortran: bool = False) -> Iterator[Box]:
    """Yields slices that cover the shape in memory order, each with at most `BLOCK` elements."""
    if is_fortran:
        yield from (box[::-1] for box in boxes(shape[::-1]))
    elif math.prod(shape) > BLOCK:
        steps = [max(BLOCK // math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))]
        cuts = (
            [slice(n, min(n + step, end)) for n in range(0, end, step)] for end, step in zip(shape, steps, strict=True)
        )
        yield from product(*cuts)
    elif math.prod(shape):
        yield tuple(slice(0, extent) for extent in shape)


def pieces(actual: Array, expected: Array) -> Iterator[tuple[Box, Array, Array]]:
    """Yields the matching blocks of two arrays of one shape, in native byte order."""
    is_fortran = expected.size > BLOCK and np.isfortran(actual) and np.isfortran(expected)
    for box in boxes(expected.shape, is_fortran):
        yield box, native(actual[box]), native(expected[box])


def native(array: Array) -> Array:
    return np.asarray(array) if array.dtype.isnative else np.asarray(array, array.dtype.newbyteorder("="))


def indices(box: Box, positions: Array) -> tuple[Array, ...]:
    """Converts flat positions within a box to indices into the whole array."""
    local = np.unravel_index(positions, [cut.stop - cut.start for cut in box]) if box else ()
    return tuple(along + cut.start for along, cut in zip(local, box, strict=True))


def index(box: Box, position: int) -> tuple[int, ...]:
    found = []
    for cut in reversed(box):
        position, along = divmod(position, cut.stop - cut.start)
        found.append(cut.start + along)
    return tuple(found[::-1])


@lru_cache(maxsize=64)
def sample(size: int, count: int) -> Array:
    """Returns a fixed random sample of flat positions. A regular stride could hit one channel only."""
    return np.arange(size) if size <= count else np.sort(np.random.default_rng(0).integers(0, size, count))


def at(array: Array, positions: Array) -> Array:
    """Returns the values at these flat positions, as float64."""
    return np.asarray(array.flat[positions]).astype(np.float64)
