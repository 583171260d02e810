"""The narrow types, in expressions over float32 and int32: one codec, for any widths of exponent and fraction.

Magnitudes are compared as bits, which orders them too, because ARMv7's vectors take a subnormal float for zero.
"""

from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from crosskern.ir.dtypes import CARRIERS, E8M0, FLOAT32, FLOAT64, INT32, DType
from crosskern.ir.expr import Expr, call, cast, narrow, reinterpret, select

_SIGN, _MAGNITUDE, _INFINITY, _NAN = -(2**31), 2**31 - 1, 0x7F800000, 0x7FC00000


def _bits(value: float) -> int:
    return int(np.float32(value).view(INT32))


@dataclass(frozen=True)
class _Format:
    width: int
    dropped: int  # the bits of a float32's fraction that it lacks
    rebias: int  # what its exponent is short of a float32's, in place
    least_normal: float
    quantum: float  # of its subnormals
    largest: float
    beyond: float  # what becomes of larger values: infinity, NaN or the largest
    nan: int | None  # the code that NaN gets
    has_negative_zero: bool  # or else that code is its NaN

    @property
    def sign(self) -> int:
        return 1 << self.width - 1

    def code(self, magnitude: float) -> int:
        return _bits(magnitude) - self.rebias >> self.dropped


@cache
def _format(dtype: DType) -> _Format:
    info = ml_dtypes.finfo(dtype)
    with np.errstate(all="ignore"):
        beyond, nan, zero = samples = np.array([np.inf, np.nan, -0.0], FLOAT32).astype(dtype)
    return _Format(
        width=info.bits,
        dropped=23 - info.nmant,
        rebias=126 + info.minexp << 23,
        least_normal=2.0**info.minexp,
        quantum=2.0 ** (info.minexp - info.nmant),
        largest=float(info.max),
        beyond=abs(float(beyond)),
        nan=int(samples.view(_storage(dtype))[1]) if np.isnan(nan) else None,
        has_negative_zero=bool(np.signbit(zero)),
    )


def _storage(dtype: DType) -> DType:
    return np.dtype(f"uint{8 * dtype.itemsize}")


def _left(x: Expr, bits: int) -> Expr:
    return call("shift_left", x, bits)


def _right(x: Expr, bits: int) -> Expr:
    return call("shift_right", x, bits)


def rounded(x: Expr, dtype: DType) -> Expr:
    """`x` cast to a narrow type, in that type's carrier."""
    if CARRIERS[dtype] != FLOAT32:
        return _wrapped(cast(x, INT32), dtype)
    if dtype == E8M0:
        return power_of_two(x, "nearest", saturate=False)
    bits, form = _float_bits(x), _format(dtype)
    size = bits & _MAGNITUDE
    near = size + ((1 << form.dropped - 1) - 1) + (_right(size, form.dropped) & 1) & -(1 << form.dropped)
    if form.rebias:  # adding so much leaves no bit below the quantum
        step = form.quantum * 2**23
        small = reinterpret(reinterpret(size, FLOAT32) + step - step, INT32)
        near = select(size < _bits(form.least_normal), small, near)
    near = select(near > _bits(form.largest), _bits(form.beyond), near)
    signed = near | bits & _SIGN
    if not form.has_negative_zero:
        signed = select(near > 0, signed, 0)
    nan = ~bits & _SIGN if form.nan is None else bits & _SIGN | _NAN  # a zero of the other sign, as in ml_dtypes
    return reinterpret(select(size > _INFINITY, nan, signed), FLOAT32)


def power_of_two(x: Expr, mode: str, saturate: bool) -> Expr:
    """Rounds the magnitude to a power of two: up, down, or to the nearest with ties up.

    The result is at least 2^-127, and infinity gives NaN.
    """
    size, least = _float_bits(x) & _MAGNITUDE, 1 << 22
    carry = {"down": 0, "nearest": 1 << 22, "up": (1 << 23) - 1}[mode]
    near = select(size < 2 * least, call("max", size + carry // 2 & -least, least), size + carry & -2 * least)
    near = call("min", near, _bits(2.0**127)) if saturate else select(near < _INFINITY, near, _NAN)
    return reinterpret(select(size < _INFINITY, near, _NAN), FLOAT32)


def _float_bits(x: Expr) -> Expr:
    """A float64 is rounded to odd, so that rounding it again is as good as rounding once."""
    bits = reinterpret(near := cast(x, FLOAT32), INT32)
    if x.dtype != FLOAT64:
        return bits
    exact, got = call("abs", x), call("abs", cast(near, FLOAT64))
    return bits - cast(got > exact, INT32) | cast(~call("equal", got, exact), INT32)


def _wrapped(whole: Expr, dtype: DType) -> Expr:
    info = ml_dtypes.iinfo(dtype)
    return narrow((whole - int(info.min) & (1 << info.bits) - 1) + int(info.min), CARRIERS[dtype])


def encoded(value: Expr, dtype: DType) -> Expr:
    """Encodes a carrier's value, which the narrow type must have. A type of under 8 bits fills a byte's low bits."""
    if CARRIERS[dtype] != FLOAT32:
        code = cast(value, INT32) & (1 << ml_dtypes.iinfo(dtype).bits) - 1
    elif dtype == E8M0:
        code = _right(reinterpret(value, INT32), 23) & 0xFF
    else:
        code = _float_code(reinterpret(value, INT32), _format(dtype))
    return reinterpret(narrow(code, _storage(dtype)), dtype)


def _float_code(bits: Expr, form: _Format) -> Expr:
    size = bits & _MAGNITUDE
    code = _right(size - form.rebias, form.dropped)
    if form.rebias:
        step = form.quantum * 2**23
        small = reinterpret(reinterpret(size, FLOAT32) + step, INT32) - _bits(step)
        code = select(size < _bits(form.least_normal), small, code)
        if form.beyond == np.inf:
            code = call("min", code, form.code(form.largest) + 1)
    if form.nan is not None:
        code = select(size > _INFINITY, form.nan, code)
    return code | _right(bits, 31) & form.sign


def decoded(stored: Expr) -> Expr:
    """Decodes a value of a narrow type into its carrier type."""
    dtype = stored.dtype
    code = cast(reinterpret(stored, _storage(dtype)), INT32)
    if CARRIERS[dtype] != FLOAT32:
        return _wrapped(code, dtype)
    if dtype == E8M0:
        return reinterpret(select(code < 0xFF, call("max", _left(code, 23), 1 << 22), _NAN), FLOAT32)
    form = _format(dtype)
    if not form.rebias:
        return reinterpret(_left(code, form.dropped), FLOAT32)
    size, last = code & form.sign - 1, form.code(form.largest)
    small = reinterpret(cast(size, FLOAT32) * form.quantum, INT32)
    bits = select(size < form.code(form.least_normal), small, _left(size, form.dropped) + form.rebias)
    if form.beyond == np.inf:
        bits = select(size > last + 1, _NAN, select(size > last, _INFINITY, bits))
    elif form.nan is not None:
        bits = select(size > last if form.has_negative_zero else call("equal", code, form.nan), _NAN, bits)
    return reinterpret(bits | _left(code, 32 - form.width) & _SIGN, FLOAT32)
