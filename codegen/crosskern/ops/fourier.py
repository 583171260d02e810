"""Fourier transforms of images, as products with constant matrices. A complex tensor is a pair of real ones."""

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import Array, DType
from crosskern.ir.graph import Node
from crosskern.ops.basic import constant
from crosskern.ops.linear import matmul
from crosskern.ops.movement import concat, split

MAX_LENGTH = 2048  # the matrix grows with its square


def transform_2d(parts: list[Node], inverse: bool, columns: int) -> list[Node]:
    """The first `columns` of the unscaled transform over the last two axes. A real input has only one part."""
    *_, height, width = parts[0].shape
    if max(height, width) > MAX_LENGTH:
        raise InputError(f"it transforms {height}x{width} values, and at most {MAX_LENGTH} a side are supported")
    cos, sin = _roots(width, columns, inverse, parts[0].dtype)
    along_rows = np.block([[cos, sin], [-sin, cos]][: len(parts)])
    rows = split(matmul(concat(parts, -1), constant(along_rows)), -1, [columns] * 2)
    cos, sin = _roots(height, height, inverse, parts[0].dtype)
    return split(matmul(constant(np.block([[cos, -sin], [sin, cos]])), concat(rows, -2)), -2, [height] * 2)


def _roots(length: int, count: int, inverse: bool, dtype: DType) -> tuple[Array, Array]:
    """Those on the axes are exact."""
    roots = np.exp((2j if inverse else -2j) * np.pi * np.arange(length) / length).round(15)
    chosen = np.outer(np.arange(length), np.arange(count)) % length
    return roots.real.astype(dtype)[chosen], roots.imag.astype(dtype)[chosen]
