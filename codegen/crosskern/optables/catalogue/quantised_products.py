"""Matrix products of quantised operands, with scales by tensor, channel, token, group or block, or MX scales."""

from typing import Any

from crosskern.errors import InputError
from crosskern.optables.catalogue.entries import Declared, Function, Tensor, mended_by, require
from crosskern.optables.catalogue.products import operands
from crosskern.optables.catalogue.scales import (
    is_packed,
    output_type,
    real,
    redraw_packed,
    requantised,
    require_absent,
    rounded_to,
    spread,
    truncated,
    unpacked,
)
from crosskern.optables.tensors import torch

_MX_GROUP = 32


def _plus(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype)


def _block_sizes(packed: int) -> tuple[int, int, int]:
    """Along m, n and k."""
    packed = max(packed, 0)
    return packed >> 32 & 0xFFFF, packed >> 16 & 0xFFFF, packed & 0xFFFF


def _by_blocks(scale: Tensor, is_transposed: bool, sizes: tuple[int, int], x: Tensor) -> Tensor:
    """A scale for each element of `x`, which is no longer transposed, from one for each block."""
    scale = real(scale).mT if is_transposed else real(scale)
    return spread(spread(scale, -2, sizes[0], x.shape[-2]), -1, sizes[1], x.shape[-1])


def _mx_scaled(x: Tensor, scale: Tensor, is_transposed: bool) -> Tensor:
    """`x` is (..., m, k). Its scales come in pairs, as (..., m, k / 64, 2) or transposed as (..., k / 64, m, 2)."""
    scale = (real(scale).transpose(-3, -2) if is_transposed else real(scale)).flatten(-2)
    padded = x.shape[-1] + -x.shape[-1] % (2 * _MX_GROUP)
    return real(x) * spread(scale, -1, _MX_GROUP, padded)[..., : x.shape[-1]]


def _scaled_after(
    x1: Tensor, x2: Tensor, scale: Tensor, offset: Tensor, bias: Tensor, by_token: Tensor, dtype: Any, bias_type: Any
) -> Tensor:
    """Scales by tensor, channel or token, which apply to the finished sums."""
    is_whole = not x1.is_floating_point()
    y = x1.int() @ x2.int() if is_whole else real(x1) @ real(x2)
    # The cube unit adds a bias before scaling. It takes a float only for float operands with a single scale.
    is_late = bias is not None and bias.is_floating_point() and (is_whole or by_token is not None)
    y = y if is_late else _plus(y, bias)
    if dtype == torch.int32:
        require(is_whole and not is_late, "with an int32 output for float operands or a float bias")
        return y
    if is_packed(scale):  # it holds the offset too
        scale, offset = unpacked(scale)
    elif scale.numel() == 1 and dtype != torch.int8:  # a single scale is applied by the cube unit
        if is_whole and by_token is None and bias_type not in (torch.float32, torch.bfloat16):
            scale = truncated(real(scale))
        elif not is_whole and by_token is not None and by_token.numel() == 1 and not is_late:
            scale, by_token = truncated(rounded_to(real(scale) * real(by_token), torch.float32)), None
    y = real(y) * real(scale)
    if dtype == torch.int8:
        require(by_token is None and not is_late, "with an int8 output and a scale by token or a float bias")
        return requantised(y, offset)
    y = y if by_token is None else y * real(by_token).reshape(-1, 1)
    return _plus(y, bias if is_late else None).to(dtype)


def quantised_product(
    x1: Tensor,
    x2: Tensor,
    x1_scale: Tensor | None,
    x2_scale: Tensor,
    offset: Tensor | None,
    bias: Tensor | None,
    transposes: tuple[bool, bool],
    group_size: int,
    dtypes: tuple[Any, Any, Any],
) -> Tensor:
    """Of operands that are no longer transposed, though their scales are.

    `dtypes` are the types that the row gives `x2_scale`, the bias and the output.
    """
    scale_type, bias_type, dtype = dtypes
    m, n, k = _block_sizes(group_size)
    require(x1.dtype != torch.int32 and x2.dtype != torch.int32, "with operands packed into int32")
    require(offset is None or dtype == torch.int8, "with an offset for an output other than int8")
    if scale_type == torch.float8_e8m0fnu:
        require(x1_scale is not None and k in (0, _MX_GROUP), "with MX scales, unless both have them for groups of 32")
        y = _mx_scaled(x1, x1_scale, transposes[0]) @ _mx_scaled(x2.mT, x2_scale, not transposes[1]).mT
    elif x1_scale is not None and min(x1_scale.ndim, x2_scale.ndim) > 1:
        x1 = real(x1) * _by_blocks(x1_scale, transposes[0], (m, k), x1)
        y = x1 @ (real(x2) * _by_blocks(x2_scale, transposes[1], (k, n), x2))
    else:
        if x2_scale.numel() not in (1, x2.shape[-1]):
            raise InputError(f"the scale has {x2_scale.numel()} values; give one, or one for each of {x2.shape[-1]}")
        return _scaled_after(x1, x2, x2_scale.flatten(), offset, bias, x1_scale, dtype, bias_type)
    require(dtype.is_floating_point, "with scales by block and an integer output")
    require(bias is None or bias.is_floating_point(), "with scales by block and an integer bias")
    return _plus(y, bias).to(dtype)


@mended_by(lambda random, scale: redraw_packed(random, scale))
def _quant_batch_matmul_v3(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    *,
    dtype: int | None = None,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    group_size: int = 0,
    declared: Declared,
) -> Tensor:
    transposes = transpose_x1, transpose_x2
    x1, x2 = operands(x1, x2, transposes, declared)
    dtypes = declared.dtypes[2], declared.dtypes[4], output_type(declared, dtype)
    return quantised_product(x1, x2, pertoken_scale, scale, offset, bias, transposes, group_size, dtypes)


@mended_by(lambda random, x2_scale, y_scale: redraw_packed(random, x2_scale, y_scale))
def _quant_batch_matmul_v4(
    x1: Tensor,
    x2: Tensor,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    y_scale: Tensor | None = None,
    x1_offset: Tensor | None = None,
    x2_offset: Tensor | None = None,
    y_offset: Tensor | None = None,
    x2_table: Tensor | None = None,
    *,
    dtype: int = -1,
    compute_type: int = -1,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    group_size: int = -1,
    declared: Declared,
) -> Tensor:
    require_absent(x1_offset=x1_offset, y_offset=y_offset, x2_table=x2_table)
    require(x2_scale is not None, "without x2_scale")
    transposes, output = (transpose_x1, transpose_x2), output_type(declared, dtype)
    x1, x2 = operands(x1, x2, transposes, declared)
    k = _block_sizes(group_size)[2]
    if y_scale is not None:  # the weights are scaled by group into the type of x1
        require_absent(x1_scale=x1_scale, x2_offset=x2_offset)
        require(x1.is_floating_point() and is_packed(y_scale), "with y_scale, unless it is packed and x1 has floats")
        weights = real(x2) * _by_blocks(x2_scale, transpose_x2, (k or _MX_GROUP, 1), x2)
        weights = rounded_to(rounded_to(weights, declared.dtypes[4]), declared.dtypes[0])
        return _plus(real(x1) @ weights * unpacked(y_scale)[0], bias).to(output)
    if x2_offset is not None:  # this scale and offset are (groups, n) even for transposed weights
        require_absent(bias=bias)
        require(x1_scale is not None and x2_offset.ndim == 2, "with x2_offset, unless it is by group with an x1_scale")
        offset, scale = (_by_blocks(x, False, (k, 1), x2) for x in (x2_offset, x2_scale))
        return (real(x1) @ ((real(x2) - offset) * scale) * real(x1_scale).reshape(-1, 1)).to(output)
    dtypes = declared.dtypes[4], declared.dtypes[2], output
    return quantised_product(x1, x2, x1_scale, x2_scale, None, bias, transposes, group_size, dtypes)


def _nibbles(x: Tensor) -> Tensor:
    """Each int32 holds eight int4 of the last axis, from its lowest bits up."""
    return ((x.long()[..., None] // torch.tensor([16**n for n in range(8)]) + 8) % 16 - 8).flatten(-2)


@mended_by(lambda random, antiquant_scale, quant_scale: redraw_packed(random, antiquant_scale, quant_scale))
def _weight_quant_batch_matmul_v2(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    transpose_x: bool = False,
    transpose_weight: bool = False,
    antiquant_group_size: int = 0,
    dtype: int = -1,
    inner_precise: int = 0,
    declared: Declared,
) -> Tensor:
    require(declared.dtypes[1].itemsize == 1 or weight.dtype == torch.int32, "with weights packed into a float")
    weight = _nibbles(weight) if weight.dtype == torch.int32 else weight
    x, weight = operands(real(x), real(weight), (transpose_x, transpose_weight), declared)
    own, size = declared.dtypes[0], _MX_GROUP if declared.dtypes[2] == torch.float8_e8m0fnu else antiquant_group_size

    def for_each(values: Tensor) -> Tensor:
        values = rounded_to(real(values), own)
        is_grouped = size and values.ndim > 1
        return _by_blocks(values, transpose_weight, (size, 1), weight) if is_grouped else values.flatten()

    # The kernel restores the weights in the type of x, so each step rounds.
    if antiquant_offset is not None and antiquant_offset.numel():
        weight = rounded_to(weight + for_each(antiquant_offset), own)
    if is_packed(antiquant_scale):
        y = _plus(x @ weight * for_each(unpacked(antiquant_scale)[0].flatten()), bias)
    else:
        y = _plus(x @ rounded_to(weight * for_each(antiquant_scale), own), bias)
    output = output_type(declared, dtype, default=own if quant_scale is None else torch.int8)
    require((quant_scale is not None) == (output == torch.int8), "unless quant_scale and an int8 output go together")
    if quant_scale is None:
        return y.to(output)
    scale, offset = unpacked(quant_scale) if is_packed(quant_scale) else (real(quant_scale), quant_offset)
    return requantised(rounded_to(y, own) * scale if own == torch.bfloat16 else y * scale, offset)


OPERATORS: dict[str, Function] = {
    "quant_batch_matmul_v3": _quant_batch_matmul_v3,
    "quant_batch_matmul_v4": _quant_batch_matmul_v4,
    "weight_quant_batch_matmul_v2": _weight_quant_batch_matmul_v2,
}
