"""Convolutions of 2-bit data with weights of +1 and -1, as packed operands for templates/kernels/binary.h.

The kernel adds `a` for a weight of +1 and `3 - a` for -1. That is never negative, so bytes can accumulate it, and it
exceeds the true sum by a constant per channel. Zero padding, of pixels or of channels, needs no special case.
"""

from dataclasses import dataclass

import numpy as np

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import INT32, UINT8, UINT16, Array
from crosskern.ir.expr import Expr, call
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, constant, reshape
from crosskern.ops.movement import pad, split
from crosskern.ops.quantised import weight_sums

_TOP = 3  # the highest 2-bit code


@dataclass(frozen=True)
class BinaryConv(kinds.Conv):
    """Its operands have a word of codes, and a byte of sign bits, in place of each group of channels."""

    depth: int = 0  # products in a sum, before they were packed
    group: int = 0  # channels in a word


def _table_offset(*codes: Expr) -> Expr:
    """Four codes select one of 256 rows of 16 bytes."""
    first, *rest = (call("shift_left", code, 2 * n + 4) for n, code in enumerate(codes))
    return sum(rest, first)


def _bit_planes(*codes: Expr) -> Expr:
    """The low bits of eight codes in the low byte, and their high bits in the high byte."""
    first, *rest = (call("shift_left", (code | call("shift_left", code, 7)) & 0x101, n) for n, code in enumerate(codes))
    return sum(rest, first)


def unpacked(kind: BinaryConv, words: Array, signs: Array) -> tuple[Array, Array, Array]:
    """Data and weights for a plain convolution, and what the kernel's totals exceed its sums by."""
    n = np.arange(kind.group, dtype=UINT8)
    words = words[..., None]
    codes = words >> 2 * n + 4 & _TOP if kind.group == 4 else (words >> n & 1) + 2 * (words >> n + 8 & 1)
    negative = (signs[..., None, :] >> n[:, None] & 1).astype(INT32).reshape(*signs.shape[:-2], -1, signs.shape[-1])
    excess = _TOP * negative.reshape(-1, signs.shape[-1]).sum(axis=0)
    return codes.reshape(*words.shape[:-2], -1), 1 - 2 * negative, excess


def binary_conv(conv: Node, weights: Array, by_lookup: bool) -> Node | None:
    kind, x = conv.kind, conv.operands[0]
    if not (isinstance(kind, kinds.Conv) and kind.span and x.dtype == UINT8 and kind.span[1] <= _TOP):
        return None
    if (np.abs(weights) != 1).any() or _TOP * weights[..., 0].size >= 2**16:  # the totals are 16-bit
        return None
    size, word = (4, _table_offset) if by_lookup else (8, _bit_planes)
    depth = weights.shape[-2]
    words = -(-depth // size)
    # Word i holds channels i, i + words, i + 2 words..., so packing reads whole vectors of neighbouring channels.
    grouped = reshape(x, (*x.shape[:-1], kind.groups, depth))
    filled = pad(grouped, [*[(0, 0)] * x.rank, (0, words * size - depth)])
    packed = apply(
        lambda *codes: expr.narrow(word(*(expr.cast(c, INT32) for c in codes)), UINT16),
        *split(filled, -1, [words] * size),
    )
    negative = np.pad(weights < 0, [*[(0, 0)] * (weights.ndim - 2), (0, words * size - depth), (0, 0)])
    bits = np.packbits(negative.reshape(*weights.shape[:-2], size, words, -1), axis=-3, bitorder="little")
    operands = reshape(packed, (*x.shape[:-1], -1)), constant(bits.squeeze(-3))
    packed_kind = BinaryConv(kind.window, kind.groups, depth=weights[..., 0].size, group=size)
    totals = Node(packed_kind, operands, conv.shape, INT32, conv.sources)
    return apply("add", totals, constant(-_TOP * weight_sums(conv, weights < 0), INT32))
