"""Fast Fourier transforms. A tensor's last axis has the real part, and any imaginary one."""

import math
from functools import partial

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import FLOAT32, FLOAT64, Array
from crosskern.ir.expr import call
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Routine
from crosskern.ir.sizes import highest, is_open
from crosskern.ops.basic import apply, cast, constant
from crosskern.ops.indexing import columns
from crosskern.ops.movement import move_axis, pad, stack, take
from crosskern.ops.routines import routine

MAX_LENGTH = 2**24  # a damaged length must not fill the memory with roots
_LARGEST_RADIX = 61  # a pass takes time in proportion to its radix
_CACHED = 2**14  # elements, of all the rows that are transformed together


def dft(x: Node, length: int, onesided: bool = False, inverse: bool = False) -> Node:
    """Transforms `[..., samples, parts]`, cut or padded with zeros to `length`. Only the inverse is scaled."""
    bins = _transform(x, length, length // 2 + 1 if onesided else length, inverse)
    return apply("multiply", bins, 1 / length) if inverse else bins


def inverse_real_dft(x: Node, length: int) -> Node:
    """The inverse of a one-sided transform, with one part. A bin counts twice if it stands for its mirror image."""
    x = take(x, {-2: slice(length // 2 + 1)})
    counts = constant(np.where(2 * np.arange(x.shape[-2]) % length, 2, 1)[:, None], x.dtype)
    return take(dft(apply("multiply", x, counts), length, inverse=True), {-1: slice(1)})


def dft_2d(x: Node, height: int, width: int, onesided: bool, inverse: bool = False) -> Node:
    """The unscaled transform of `[..., rows, columns, parts]`, cut or padded with zeros."""
    rows = _transform(take(x, {-3: slice(height)}), width, width // 2 + 1 if onesided else width, inverse)
    return rows if height == 1 else move_axis(_transform(move_axis(rows, -3, -2), height, height, inverse), -2, -3)


def magnitude(x: Node) -> Node:
    """Computes the absolute value in float64, where the squares neither overflow nor vanish."""
    return cast(apply(lambda a, b: call("sqrt", a * a + b * b), *columns(cast(x, FLOAT64))), x.dtype)


def _transform(x: Node, length: int, bins: int, inverse: bool) -> Node:
    if is_open(length):
        raise InputError(f"its length, {length}, must be fixed")
    if length > MAX_LENGTH:
        raise InputError(f"it needs a transform of {length:,} values, and at most {MAX_LENGTH:,} are supported")
    if length < 1 or x.dtype not in (FLOAT32, FLOAT64):
        raise InputError(f"it cannot transform {length} values of {x.dtype}")
    x = take(x, {-2: slice(length)})
    if max(_factors(length), default=1) > _LARGEST_RADIX:
        return _as_convolution(x, length, bins, inverse)
    x = pad(x, [*[(0, 0)] * (x.rank - 2), (0, length - x.shape[-2]), (0, 0)])
    *outer, _, parts = x.shape
    rows, planar = math.prod(outer), length // 2 if parts == 1 and length % 2 == 0 else length
    together = min(highest(rows), 2 ** max(_CACHED // planar, 1).bit_length() // 2)
    kind = Routine(
        f"fourier<{length}, {parts}, {str(inverse).lower()}>",
        "fourier.h",
        (rows, bins, together),
        lambda _, bins, __, x, ___: _parts(_unscaled(x, inverse)[..., :bins]),
        lambda lanes: 4 * (planar + 1) * min(together, lanes) * x.dtype.itemsize,
        partial(_error, bins, inverse),
    )
    roots = constant(_roots(np.arange(length), length, inverse), x.dtype)
    return routine(kind, [x, roots], (*outer, bins, 2), x.dtype)


def _as_convolution(x: Node, length: int, bins: int, inverse: bool) -> Node:
    """Bluestein's way for a length with a large prime factor: two transforms of a power of two, between chirps."""
    size, steps = 1 << (length + bins - 2).bit_length(), np.arange(length, dtype=np.int64)
    exact, response = _roots(steps**2 % (2 * length), 2 * length, inverse), np.zeros((size, 2))
    response[:bins], response[size - length + 1 :] = exact[:bins], exact[:0:-1]
    spectrum = constant(_parts(_unscaled(response * [1, -1], False)) / size, x.dtype)
    chirp = constant(exact, x.dtype)
    spread = _transform(_product(x, take(chirp, {0: slice(x.shape[-2])})), size, size, False)
    return _product(_transform(_product(spread, spectrum), size, bins, True), take(chirp, {0: slice(bins)}))


def _product(a: Node, b: Node) -> Node:
    if a.shape[-1] == 1:
        return apply("multiply", a, b)
    parts = *columns(a), *columns(b)
    return stack([apply(lambda p, q, r, s: p * r - q * s, *parts), apply(lambda p, q, r, s: p * s + q * r, *parts)], -1)


def _factors(length: int) -> list[int]:
    """Its prime factors, up to the largest radix, and then what is left."""
    found = []
    for prime in range(2, _LARGEST_RADIX + 1):
        while length % prime == 0:
            found.append(prime)
            length //= prime
    return [*found, length] if length > 1 else found


def _roots(powers: Array, order: int, inverse: bool) -> Array:
    """Powers of a root of unity. Those on the axes are exact."""
    roots = _parts(np.exp((2j if inverse else -2j) * np.pi * powers / order))
    return np.where(abs(roots) < 1e-15, 0, roots)


def _parts(z: Array) -> Array:
    return np.stack([z.real, z.imag], -1)


def _unscaled(x: Array, inverse: bool) -> Array:
    z = x.astype(FLOAT64, "C").view(np.complex128)[..., 0] if x.shape[-1] == 2 else x[..., 0].astype(FLOAT64)
    return np.fft.ifft(z, norm="forward") if inverse else np.fft.fft(z)


def _error(bins: int, inverse: bool, x: Array, _: Array) -> Array:
    """Each pass spreads its rounding errors over all the bins of a row, and a strong bin has its own besides."""
    level = np.sqrt(np.square(x, dtype=FLOAT64).sum((-2, -1)))[..., None] + abs(_unscaled(x, inverse)[..., :bins])
    return np.repeat(np.finfo(x.dtype).eps / 4 * math.sqrt(sum(_factors(x.shape[-2]))) * level, 2, -1)
