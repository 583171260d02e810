"""Quantisers that find a scale for each block: a float32, or a power of two in the MX formats."""

import math
from collections.abc import Callable

from crosskern.errors import InputError
from crosskern.optables.catalogue.codings import CODINGS, Coding, coding_of
from crosskern.optables.catalogue.entries import Declared, Function, Ints, Tensor, in_own_types, mended_by, require
from crosskern.optables.catalogue.scales import exponent, group_sizes, mend_ends, power_of_two, rounded_to, spread
from crosskern.optables.tensors import torch

_BLOCK = 32
_LEAST_SCALE = 2.0**-127


def _in_blocks(x: Tensor, axis: int, size: int, fill: float) -> Tensor:
    """Splits an axis, which counts from the end, into blocks and their elements."""
    if size < 1:
        raise InputError(f"a block has at least one element, not {size}")
    x = torch.nn.functional.pad(x, [0, 0] * (-axis - 1) + [0, -x.shape[axis] % size], value=fill)
    return x.unflatten(axis, (x.shape[axis] // size, size))


def _largest(x: Tensor, sizes: dict[int, int]) -> Tensor:
    """The largest magnitude in each block, whose sizes are given by axis."""
    x = x.float().abs()
    for axis, size in sizes.items():
        x = _in_blocks(x, axis, size, 0).amax(axis)
    return x


def _divided(x: Tensor, scale: Tensor, sizes: dict[int, int]) -> Tensor:
    for axis, size in sizes.items():
        scale = spread(scale, axis, size, x.shape[axis])
    return x.float() / scale


def _paired(scale: Tensor, axis: int) -> Tensor:
    """MX scales are stored with each two neighbours along their axis side by side, in a new last axis."""
    return _in_blocks(scale, axis, 2, _LEAST_SCALE).movedim(axis, -1)


def _stored(scale: Tensor) -> Tensor:
    return scale.to(torch.float8_e8m0fnu)


def _mx_scale(most: Tensor, coding: Coding, algorithm: int, limit: float, low_bound: float = 0) -> Tensor:
    """Algorithm 0 is the MX standard's, which may clip a block's largest values. The others round the scale up."""
    require(algorithm in range(3) and coding.dtype.is_floating_point, f"with the scale_alg {algorithm} for this type")
    if algorithm == 0 or (algorithm == 1 and coding.is_float4):
        exponents = exponent(most) - coding.top_exponent
    else:
        needed = most.clamp(min=low_bound) / coding.most if algorithm == 1 else most / (limit or coding.most)
        exponents = exponent(needed)
        exponents = exponents + ((power_of_two(exponents) < needed) & ((exponents > -127) | (algorithm == 1)))
    return torch.where(most.isfinite(), torch.where(most == 0, _LEAST_SCALE, power_of_two(exponents)), math.nan)


def _dynamic_mx_quant(
    x: Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: int = 40,
    blocksize: int = _BLOCK,
    scale_alg: int = 0,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
    declared: Declared,
) -> tuple[Tensor, Tensor]:
    coding, axis = coding_of(declared, dst_type), range(-x.ndim, 0)[axis]
    scale = _mx_scale(_largest(x, {axis: blocksize}), coding, scale_alg, dst_type_max, max_low_bound)
    y = coding.encode(_divided(x, scale, {axis: blocksize}), round_mode, saturates=True)
    return y, _stored(_paired(scale, axis))


def _dynamic_mx_quant_with_dual_axis(
    x: Tensor,
    *,
    round_mode: str = "rint",
    dst_type: int = 40,
    scale_alg: int = 0,
    dst_type_max: float = 0.0,
    declared: Declared,
) -> list[tuple[Tensor, Tensor]]:
    return [
        _dynamic_mx_quant(
            x,
            axis=axis,
            round_mode=round_mode,
            dst_type=dst_type,
            scale_alg=scale_alg,
            dst_type_max=dst_type_max,
            declared=declared,
        )
        for axis in (-1, -2)
    ]


def _for_both_axes(scale: Tensor, x: Tensor) -> list[Tensor]:
    """The scales of square blocks, as those of blocks along the rows and of blocks along the columns."""
    by_row = spread(scale, -2, _BLOCK, x.shape[-2])
    by_column = spread(scale[..., : -(-x.shape[-1] // _BLOCK)], -1, _BLOCK, x.shape[-1])
    return [_stored(_paired(by_row, -1)), _stored(_paired(by_column, -2))]


def _dynamic_block_mx_quant(
    x: Tensor,
    *,
    round_mode: str = "rint",
    dst_type: int = 40,
    scale_alg: int = 0,
    dst_type_max: float = 0.0,
    declared: Declared,
) -> list[Tensor]:
    coding, sizes = coding_of(declared, dst_type), {-1: _BLOCK, -2: _BLOCK}
    scale = _mx_scale(_largest(x, sizes), coding, scale_alg, dst_type_max)
    return [coding.encode(_divided(x, scale, sizes), round_mode, saturates=True), *_for_both_axes(scale, x)]


def _mx_to_block_mx_quant(x: Tensor, mxscale: Tensor, *, dst_type: int = 36, declared: Declared) -> list[Tensor]:
    """From 4-bit floats in blocks along the rows, to 8-bit ones in square blocks."""
    require(declared.narrow_inputs[0].startswith("float4"), "unless x has 4-bit floats")
    coding, given = coding_of(declared, dst_type), mxscale.float().flatten(-2)
    old = torch.where(given.isnan(), 128, exponent(given))  # CANN's reference reads NaN's code as an exponent
    new = _in_blocks(old, -2, _BLOCK, -127).amax(-2) - coding.top_exponent
    new = new + CODINGS[declared.narrow_inputs[0]].top_exponent
    factors = power_of_two(old - spread(new, -2, _BLOCK, x.shape[-2]))[..., : -(-x.shape[-1] // _BLOCK)]
    y = coding.encode(x.float() * spread(factors, -1, _BLOCK, x.shape[-1]))
    return [y, *_for_both_axes(power_of_two(new), x)]


def _by_groups(
    x: Tensor, ends: Ints, span: int, quantise: Callable[[Tensor], tuple[Tensor, Tensor]], axis: int
) -> tuple[Tensor, Tensor]:
    """Quantises each group of rows alone. Along `axis`, the scales of group g start at start // span + g.

    CANN leaves the gaps between them unwritten. Here they hold ones.
    """
    outputs, scales = [], []
    for part, end in zip(x.split(group_sizes(ends, x.shape[-2]), -2), ends, strict=True):
        y, scale = quantise(part)
        gap = end // span - (end - part.shape[-2]) // span + 1 - scale.shape[axis]
        outputs.append(y)
        scales.append(torch.nn.functional.pad(scale, [0, 0] * (-axis - 1) + [0, gap], value=1))
    return torch.cat(outputs, -2), torch.cat(scales, axis)


@mended_by(lambda x, group_index: mend_ends(group_index, len(x)))
def _grouped_dynamic_mx_quant(
    x: Tensor,
    group_index: Ints,
    *,
    round_mode: str = "rint",
    dst_type: int = 35,
    blocksize: int = _BLOCK,
    scale_alg: int = 0,
    dst_type_max: float = 0.0,
    declared: Declared,
) -> tuple[Tensor, Tensor]:
    require(x.ndim == 2 and blocksize == _BLOCK, "unless x is a matrix, in blocks of 32")
    coding = coding_of(declared, dst_type)

    def quantise(part: Tensor) -> tuple[Tensor, Tensor]:
        # Unlike the other MX operators, it finds the usual limits in bfloat16, and drops a block at the least scale.
        most = _largest(part, {-2: _BLOCK})
        if scale_alg == 2 and (dst_type_max or coding.most) in (1.875, 6, 7):
            most = rounded_to(most, torch.bfloat16)
        scale = _mx_scale(most, coding, scale_alg, dst_type_max)
        return _divided(part, torch.where(scale == _LEAST_SCALE, math.inf, scale), {-2: _BLOCK}), _paired(scale, -2)

    y, scale = _by_groups(x, group_index, 2 * _BLOCK, quantise, -3)
    return coding.encode(y, round_mode, saturates=True), _stored(scale)


def _block_scaled(x: Tensor, coding: Coding, min_scale: float, sizes: dict[int, int]) -> tuple[Tensor, Tensor]:
    """The README has the scale upside down. In the kernel, `min_scale` bounds the inverse of a finite scale."""
    scale = _largest(x, sizes) / coding.most
    scale = torch.where(scale.isfinite(), scale.clamp(max=1 / min_scale), scale) if min_scale else scale
    return _divided(x, scale, sizes), scale


# dst_type_max bears only on hifloat8 here, which PyTorch lacks.
def _dynamic_block_quant(
    x: Tensor,
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: int = 35,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dst_type_max: float = 0.0,
    declared: Declared,
) -> tuple[Tensor, Tensor]:
    coding = coding_of(declared, dst_type)
    y, scale = _block_scaled(x, coding, min_scale, {-1: col_block_size, -2: row_block_size})
    return coding.encode(y, round_mode, saturates=True), scale


@mended_by(lambda x, group_list: mend_ends(group_list, x.shape[-2]))
def _grouped_dynamic_block_quant(
    x: Tensor,
    group_list: Ints,
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: int = 35,
    row_block_size: int = 1,
    col_block_size: int = 128,
    group_list_type: int = 0,
    dst_type_max: float = 0.0,
    declared: Declared,
) -> tuple[Tensor, Tensor]:
    require(group_list_type == 0, "unless group_list has the groups' ends")
    coding, sizes = coding_of(declared, dst_type), {-1: col_block_size, -2: row_block_size}
    y, scale = _by_groups(x, group_list, row_block_size, lambda part: _block_scaled(part, coding, min_scale, sizes), -2)
    return coding.encode(y, round_mode, saturates=True), scale


OPERATORS: dict[str, Function] = {
    "dynamic_block_mx_quant": in_own_types(_dynamic_block_mx_quant),
    "dynamic_block_quant": in_own_types(_dynamic_block_quant),
    "dynamic_mx_quant": in_own_types(_dynamic_mx_quant),
    "dynamic_mx_quant_with_dual_axis": in_own_types(_dynamic_mx_quant_with_dual_axis),
    "grouped_dynamic_block_quant": in_own_types(_grouped_dynamic_block_quant),
    "grouped_dynamic_mx_quant": in_own_types(_grouped_dynamic_mx_quant),
    "mx_to_block_mx_quant": in_own_types(_mx_to_block_mx_quant),
}
