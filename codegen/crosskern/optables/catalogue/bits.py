"""Operators on the bits of integers."""

from collections.abc import Sequence

from crosskern.errors import InputError
from crosskern.optables.catalogue.elementwise import binary, unary
from crosskern.optables.catalogue.entries import Function, Tensor, require
from crosskern.optables.catalogue.unsigned import signed, wrapping
from crosskern.optables.tensors import torch

LOWEST_FIRST = tuple(2**n for n in range(8))


def packed(bits: Tensor, weights: Sequence[int] = LOWEST_FIRST) -> Tensor:
    """A byte for every eight booleans."""
    return (bits.reshape(-1, 8) * torch.tensor(weights, dtype=torch.int32)).sum(1).to(torch.uint8)


def _right_shift(x: Tensor, y: Tensor, *, neg_mode: int = 0) -> Tensor:
    """The count is clamped to the type's width. With `neg_mode` 1, a negative one is the largest, and not 0.

    It divides, which a graph can, and twice, since 2^63 is no int64.
    """
    require(neg_mode in (0, 1), f"with negMode = {neg_mode}")
    last, count = 8 * x.element_size() - 1, y.long()
    count = torch.where(count < 0, 0 if y.dtype.is_signed and not neg_mode else last, count.clamp(max=last))
    half = x.long() // 2
    if not x.dtype.is_signed:
        half = half & (2**63 - 1)
    return torch.where(count == 0, x.long(), half // 2 ** (count - 1).clamp(min=0)).to(x.dtype)


def _population_count(x: Tensor) -> Tensor:
    last = 8 * x.element_size() - 1
    bits = [2**n for n in range(last)] + [-(2**last) if x.dtype.is_signed or last == 63 else 2**last]
    return sum(((signed(x) & bit) != 0).to(torch.uint8) for bit in bits)


def _sign_bits_pack(x: Tensor, *, size: int = 1) -> Tensor:
    """As in CANN's reference, a bit is set for a negative value and for padding, and a byte starts at its top bit."""
    bits = torch.cat([x.flatten() < 0, torch.ones(-x.numel() % 8, dtype=torch.bool)])
    if size < 1 or len(bits) // 8 % size:
        raise InputError(f"the attribute size is {size}, which does not divide the {len(bits) // 8} byte(s)")
    return packed(bits, LOWEST_FIRST[::-1]).reshape(size, len(bits) // 8 // size)


OPERATORS: dict[str, Function] = {
    **{name: binary(getattr(torch, name)) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "gcd")},
    "invert": wrapping(unary(torch.bitwise_not)),
    "population_count": _population_count,
    "right_shift": _right_shift,
    "sign_bits_pack": _sign_bits_pack,
}
