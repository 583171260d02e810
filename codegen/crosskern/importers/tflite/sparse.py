"""Sparse constants, which are stored without their zeros."""

import math
from dataclasses import dataclass

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import INT64, Array, DType, Shape


@dataclass(frozen=True, eq=False)
class Level:
    """An axis of `size` entries. If it is compressed, parent `n` has `indices[segments[n] : segments[n + 1]]`."""

    size: int
    segments: Array | None
    indices: Array | None


@dataclass(frozen=True)
class Sparsity:
    """A sparse layout. The levels follow the axes in `order`; those beyond the rank lie within blocks of `blocked`."""

    order: Shape
    blocked: Shape
    levels: tuple[Level, ...]

    def dense(self, data: Array, shape: Shape, dtype: DType) -> Array:
        if math.prod(shape) >= 2**31 or sorted(self.order) != list(range(len(shape) + len(self.blocked))):
            raise InputError(f"its sparse layout does not fit {list(shape)}; export the model again")
        coordinates: dict[int, Array] = {}
        count = 1
        for axis, level in zip(self.order, self.levels, strict=True):
            if level.segments is None or level.indices is None:
                if count * level.size > math.prod(shape):
                    raise ValueError("a level is larger than the tensor")
                parents, own = np.divmod(np.arange(count * level.size), level.size)
            else:
                parents, own = (
                    np.searchsorted(level.segments, np.arange(level.indices.size), "right") - 1,
                    level.indices,
                )
            coordinates = {key: values[parents] for key, values in coordinates.items()} | {axis: own.astype(INT64)}
            count = own.size
        for inner, axis in enumerate(self.blocked, len(shape)):
            coordinates[axis] = coordinates[axis] * self.levels[self.order.index(inner)].size + coordinates[inner]
        values = np.zeros(shape, dtype)
        values[tuple(coordinates[axis] for axis in range(len(shape)))] = data[: count * dtype.itemsize].view(dtype)
        return values
