"""Discrete Fourier transforms, as products with constant matrices."""

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import Array, DType
from crosskern.ir.graph import Node
from crosskern.ops.basic import constant, reshape
from crosskern.ops.linear import matmul
from crosskern.ops.movement import concat, split, take

MAX_LENGTH = 4096  # the matrix grows with its square


def dft(x: Node, length: int, onesided: bool = False, inverse: bool = False) -> Node:
    """Transforms `[..., samples, parts]`, cut or padded with zeros to `length`. Parts are real and any imaginary."""
    x = take(x, {-2: slice(length)})
    *outer, samples, parts = x.shape
    bins = length // 2 + 1 if onesided else length
    cos, sin = _roots(length, (samples, bins), inverse, x.dtype, 1 / length if inverse else 1)
    basis = np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)][:parts], 1)
    product = matmul(reshape(x, (-1, samples * parts)), constant(basis.reshape(samples * parts, -1)))
    return reshape(product, (*outer, bins, 2))


def transform_2d(parts: list[Node], inverse: bool, columns: int) -> list[Node]:
    """The first `columns` of the unscaled transform over the last two axes. A real input has only one part."""
    *_, height, width = parts[0].shape
    cos, sin = _roots(width, (width, columns), inverse, parts[0].dtype)
    along_rows = np.block([[cos, sin], [-sin, cos]][: len(parts)])
    rows = split(matmul(concat(parts, -1), constant(along_rows)), -1, [columns] * 2)
    cos, sin = _roots(height, (height, height), inverse, parts[0].dtype)
    return split(matmul(constant(np.block([[cos, -sin], [sin, cos]])), concat(rows, -2)), -2, [height] * 2)


def _roots(length: int, shape: tuple[int, int], inverse: bool, dtype: DType, scale: float = 1) -> tuple[Array, Array]:
    """The real and imaginary parts of a corner of the transform's matrix. The roots on the axes are exact."""
    if not 0 < length <= MAX_LENGTH or dtype.kind != "f":
        raise InputError(f"it transforms {length} values of {dtype}, and only 1 to {MAX_LENGTH} floats are supported")
    roots = np.exp((2j if inverse else -2j) * np.pi * np.arange(length) / length)
    cos, sin = (np.where(abs(part) < 1e-15, 0, part * scale).astype(dtype) for part in (roots.real, roots.imag))
    chosen = np.outer(*map(np.arange, shape)) % length
    return cos[chosen], sin[chosen]
