"""The arithmetic that quantised operators share. It reads no float's bits, since a graph cannot."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.optables.catalogue.entries import Declared, Tensor, dtype_of, require
from crosskern.optables.rows import BLOCKED
from crosskern.optables.tensors import torch

_POWERS = [2.0**n for n in range(-127, 128)]


def real(x: Tensor) -> Tensor:
    """In float32, or in float64 where the reference computes in that."""
    return x if x.dtype == torch.float64 else x.to(torch.get_default_dtype())


def rounded_to(x: Tensor, dtype: Any) -> Tensor:
    """With the precision of a type in which the kernel keeps an intermediate result."""
    return x.to(dtype).to(x.dtype)


def output_type(declared: Declared, code: int | None, output: int = 0, default: Any = None) -> Any:
    """The row's own column comes first, as in CANN's references: its tables often leave a stale code beside it."""
    if not (dtype := declared.dtype(output) or (default if code is None or code < 0 else dtype_of(code))):
        raise InputError("the type of its output is not known; set output_dtypes")
    return dtype


def power_of_two(exponents: Tensor) -> Tensor:
    """Exact on every target, which `exp2` is not. The exponents are held to -127..127."""
    return torch.tensor(_POWERS)[exponents.long().clamp(-127, 127) + 127]


def exponent(x: Tensor) -> Tensor:
    """floor(log2(|x|)), within -127..127. The logarithm alone may be off by one beside a power of two."""
    near = x.abs().log2().nan_to_num().round().clamp(-127, 127)
    return (near - (power_of_two(near) > x.abs()).to(near.dtype)).clamp(min=-127)


def truncated(scale: Tensor) -> Tensor:
    """The cube unit keeps ten bits of a scale's fraction."""
    unit = power_of_two(exponent(scale) - 10)
    return (scale / unit).trunc() * unit


def is_packed(scale: Tensor) -> bool:
    return scale.dtype in (torch.int64, torch.uint64)


def unpacked(scale: Tensor) -> tuple[Tensor, Tensor]:
    """A packed scale has a float32's upper 19 bits in its bits 13 to 31, and a signed offset in bits 37 to 45."""

    def field(first: int, width: int) -> Tensor:
        return real(scale.long() // 2**first % 2**width)

    biased = field(23, 8)
    magnitude = (field(13, 10) / 1024 + biased.clamp(max=1)) * power_of_two(biased.clamp(min=1) - 127)
    return magnitude * (1 - 2 * field(31, 1)), field(37, 8) - 256 * field(45, 1)


def redraw_packed(random: np.random.Generator, *scales: Array | None) -> None:
    """Packed scales from a range of small integers would all stand for zero, and any kernel would pass."""
    for scale in scales:
        if scale is not None and scale.dtype in (np.int64, np.uint64) and (abs(scale) < 2**23).all():
            floats = random.choice([-1, 1], scale.shape) * 2 ** random.uniform(-7, 1, scale.shape)
            scale[...] = np.asarray(floats, np.float32).view(np.uint32) >> 13 << 13
            scale |= scale.dtype.type(1 << 46)  # marks an 8-bit result as signed


def requantised(y: Tensor, offset: Tensor | None) -> Tensor:
    """To int8 as the cube unit does it: the value and the offset are each rounded to nine bits, and then added."""
    y = y.round().clamp(-256, 255)
    return (y if offset is None else y + real(offset).round().clamp(-256, 255)).clamp(-128, 127).to(torch.int8)


def spread(scale: Tensor, axis: int, size: int, extent: int) -> Tensor:
    """Repeats each scale for its group of `size` elements, of `extent` in all. A size of 0 follows from the shapes."""
    count = scale.shape[axis]
    size = size or max(extent // max(count, 1), 1)
    if count != -(-extent // size):
        raise InputError(f"{count} scale(s) do not fit {extent} elements in groups of {size}; check the group size")
    return scale.repeat_interleave(min(size, extent), axis).narrow(axis, 0, extent)


def require_absent(**inputs: Tensor | None) -> None:
    for name, x in inputs.items():
        require(x is None or not x.numel(), f"with the input {name}")


def require_unblocked(formats: Iterable[str]) -> None:
    for name in formats:
        require(name not in BLOCKED, f"with a tensor in the format {name}")


def along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    """Shapes a vector to broadcast along an axis of `x`. A single value, or a tensor with more axes, needs no axis."""
    if values.numel() == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (x.ndim - 1 - range(x.ndim)[axis])) if values.ndim == 1 else values


def group_sizes(ends: Sequence[int], rows: int) -> list[int]:
    sizes = [end - start for start, end in pairwise([0, *ends])]
    if min(sizes, default=-1) < 0 or ends[-1] != rows:
        raise InputError(f"the groups' ends must rise to the number of rows, {rows}, but are {list(ends)!s:.60}")
    return sizes


def mend_ends(ends: Array | None, rows: int) -> None:
    """Makes random ends of groups rise to the number of rows."""
    if ends is not None:
        ends.flat[:] = [*np.sort(ends.ravel()[1:] % (rows + 1)), rows]
