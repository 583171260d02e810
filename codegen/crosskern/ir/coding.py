"""A float32 matrix that is kept as the narrow codes from which it follows exactly."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from crosskern.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, INT32, Array, DType

_INTEGERS = {2: np.dtype(ml_dtypes.int2), 4: np.dtype(ml_dtypes.int4), 8: INT8}


@dataclass(frozen=True, eq=False)
class Coding:
    """The matrix is `[channels, depth]`. A code is a float, or an integer that stands for `(code - zero) * scale`."""

    dtype: DType  # of a code
    bits: int
    words: Array  # int32 `[channels, blocks * block / per_word]`, each with neighbours along the depth, lowest first
    depth: int
    block: int  # codes that share a scale and a zero point: a multiple of `per_word`
    scales: Array | None = None  # float32 `[channels, blocks]`
    zero_points: Array | None = None  # int8, likewise

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.block)

    def values(self) -> Array:
        channels = len(self.words)
        if self.scales is None:
            return self.words.view(self.dtype)[:, : self.depth].astype(FLOAT32, copy=False)
        raised = self.words.view(INT8)[..., None] << np.arange(8 - self.bits, -1, -self.bits, dtype=INT8)
        codes = (raised >> (8 - self.bits)).reshape(channels, self.blocks, self.block).astype(INT16)
        steps = codes if self.zero_points is None else codes - self.zero_points[..., None]
        return np.asarray(steps * self.scales[..., None]).reshape(channels, -1)[:, : self.depth]


def as_floats(matrix: Array, dtype: DType) -> Coding:
    per_word, depth = 4 // dtype.itemsize, matrix.shape[1]
    codes = np.ascontiguousarray(_filled(matrix.astype(dtype, copy=False), per_word))
    return Coding(dtype, 8 * dtype.itemsize, codes.view(INT32), depth, codes.shape[1])


def as_halves(matrix: Array) -> Coding | None:
    """Finds a 16-bit type that holds each value, if all are finite. Most matrices fail in their first row."""

    def fits(values: Array, dtype: DType) -> bool:
        with np.errstate(over="ignore"):
            parts = np.array_split(values, values.size // 2**20 + 1)  # or the comparison would take as much again
            return all((part.astype(dtype) == part).all() and np.isfinite(part).all() for part in parts)

    dtype = next((dtype for dtype in (BFLOAT16, FLOAT16) if fits(matrix[0], dtype) and fits(matrix, dtype)), None)
    return None if dtype is None else as_floats(matrix, dtype)


def as_integers(codes: Array, scales: Array, zero_points: Array) -> Coding | None:
    """Packs `(codes - zero_points) * scales`, all of one shape, if the last two are constant over whole words."""
    depth = codes.shape[1]
    changes = ((scales[:, 1:] != scales[:, :-1]) | (zero_points[:, 1:] != zero_points[:, :-1])).any(0)
    run = int(np.gcd.reduce(np.flatnonzero(changes) + 1))  # 0 if nothing changes along the depth
    scales, zero_points = scales[:, :: run or depth], zero_points[:, :: run or depth]
    shifts = [int(zero_points.flat[0])] if (zero_points == zero_points.flat[0]).all() else []
    low, high = int(codes.min()), int(codes.max())
    for bits, dtype in _INTEGERS.items():
        half, per_word = 1 << bits - 1, 32 // bits
        shift = next((n for n in (*shifts, low + half) if -half <= low - n and high - n < half), None)
        if shift is None or run % per_word or not np.array_equal(zeros := zero_points - shift, zeros.astype(INT8)):
            continue
        block = run or depth + -depth % per_word
        fields = _filled((codes.astype(INT16) - shift).astype(np.uint8) & np.uint8(2 * half - 1), block)
        packed = sum(fields[:, n :: 8 // bits] << np.uint8(n * bits) for n in range(8 // bits))
        words, kept = np.ascontiguousarray(packed).view(INT32), zeros.astype(INT8) if zeros.any() else None
        return Coding(dtype, bits, words, depth, block, scales.astype(FLOAT32, order="C"), kept)
    return None


def _filled(matrix: Array, multiple: int) -> Array:
    return np.pad(matrix, [(0, 0), (0, rest)]) if (rest := -matrix.shape[1] % multiple) else matrix
