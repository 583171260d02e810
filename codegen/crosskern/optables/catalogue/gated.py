"""Gated linear units with their gradients, and activations that quantise their result."""

import math

from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.optables.catalogue.codings import Coding, coding_of
from crosskern.optables.catalogue.entries import Declared, Function, Tensor, fused, mended_by, require
from crosskern.optables.catalogue.scales import exponent, power_of_two, real, rounded_to
from crosskern.optables.tensors import torch

_aten, _functional = torch.ops.aten, torch.nn.functional
_BLOCK_SIZES = {0: 128, 1: 32}  # by quant_mode
_LEAST_MAXIMUM = 1e-4  # of a block, which keeps its scale above zero


def _halves(x: Tensor, dim: int, *, swapped: bool = False) -> tuple[Tensor, Tensor]:
    if x.shape[dim] % 2:
        raise InputError(f"a gated unit halves axis {dim}, whose extent of {x.shape[dim]} is odd")
    first, second = x.tensor_split(2, dim)
    return (second, first) if swapped else (first, second)


def _gelu_form(approximate: int) -> str:
    require(approximate in (0, 1), f"with approximate = {approximate!r}")
    return "tanh" if approximate else "none"


@fused
def _ge_glu_v2(x: Tensor, *, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> tuple[Tensor, Tensor]:
    linear, gate = _halves(x, dim, swapped=activate_left)
    gelu = _functional.gelu(gate, approximate=_gelu_form(approximate))
    return linear * gelu, gelu


@fused
def _ge_glu_grad_v2(
    dy: Tensor, x: Tensor, gelu: Tensor, *, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> Tensor:
    linear, gate = _halves(x, dim, swapped=activate_left)
    parts = [dy * gelu, _aten.gelu_backward(dy * linear, gate, approximate=_gelu_form(approximate))]
    return torch.cat(parts[::-1] if activate_left else parts, dim)


@fused
def _swi_glu(x: Tensor, *, dim: int = -1) -> Tensor:
    gate, linear = _halves(x, dim)
    return _functional.silu(gate) * linear


@fused
def _swi_glu_grad(y_grad: Tensor, x: Tensor, *, dim: int = -1) -> Tensor:
    gate, linear = _halves(x, dim)
    return torch.cat([_aten.silu_backward(y_grad * linear, gate), y_grad * _functional.silu(gate)], dim)


def _weighted_swiglu(x: Tensor, weight: Tensor, clamp_limit: float) -> Tensor:
    require(clamp_limit == -1 or clamp_limit > 0, f"with clamp_limit = {clamp_limit}")
    gate, linear = _halves(real(x), -1)
    if clamp_limit > 0:
        gate, linear = gate.clamp(max=clamp_limit), linear.clamp(-clamp_limit, clamp_limit)
    y = _functional.silu(gate) * linear
    return y if weight is None else y * weight.reshape(*x.shape[:-1], 1)


def _in_groups(y: Tensor, group_index: Tensor) -> Tensor:
    """`group_index` counts each group's rows. The kernel skips those that follow, which are zero here."""
    if group_index is None:
        return y
    rows = torch.arange(y.shape[:-1].numel()).reshape(*y.shape[:-1], 1)
    return torch.where(rows < group_index.sum(), y, 0)


def _cover_rows(x: Array, group_index: Array | None) -> None:
    if group_index is not None:
        group_index[group_index < 0] = 0
        group_index[-1] += max(math.prod(x.shape[:-1]) - group_index.sum(), 0)


@mended_by(_cover_rows)
@fused
def _swiglu_group(x: Tensor, weight: Tensor = None, group_index: Tensor = None, *, clamp_limit: float = -1.0) -> Tensor:
    return _in_groups(_weighted_swiglu(x, weight, clamp_limit), group_index)


@mended_by(_cover_rows)
def _swiglu_group_quant(
    x: Tensor,
    weight: Tensor = None,
    group_index: Tensor = None,
    scale: Tensor = None,
    *,
    dst_type: int = 36,
    quant_mode: int = 0,
    block_size: int = 0,
    round_scale: bool = False,
    clamp_limit: float = -1.0,
    dst_type_max: float = 15.0,
    output_origin: bool = False,
    declared: Declared,
) -> tuple[Tensor, Tensor, Tensor]:
    """`scale` and `dst_type_max` serve only the modes that give hifloat8."""
    require(quant_mode in _BLOCK_SIZES, f"with quant_mode = {quant_mode}")
    coding = coding_of(declared, dst_type)
    require(coding.dtype.is_floating_point and (quant_mode or not coding.is_float4), f"with dst_type = {dst_type}")
    require(block_size in (0, size := _BLOCK_SIZES[quant_mode]), f"with block_size = {block_size}")
    require(round_scale or quant_mode == 0, "with quant_mode = 1 and without round_scale")
    y = _weighted_swiglu(x, weight, clamp_limit)
    blocks = _functional.pad(y, (0, -y.shape[-1] % size)).unflatten(-1, (-1, size))
    sizes = blocks.abs() if quant_mode else torch.where(blocks.isfinite(), blocks.abs(), 0)
    scales = _block_scales(sizes.amax(-1), coding, round_scale)
    quantised = coding.encode(_in_groups((blocks / scales[..., None]).flatten(-2)[..., : y.shape[-1]], group_index))
    scales = _in_groups(scales, group_index)
    if quant_mode:
        pairs = _functional.pad(scales, (0, scales.shape[-1] % 2)).unflatten(-1, (-1, 2))
        scales = pairs.clamp(min=2.0**-127).to(torch.float8_e8m0fnu)  # a type that has no zero
    # The specification has the third output before the weights, and Huawei's reference after them.
    return quantised, scales, _in_groups(y, group_index).to(x.dtype) if output_origin and weight is None else None


def _block_scales(most: Tensor, coding: Coding, are_powers: bool) -> Tensor:
    """4-bit floats get the MX standard's scale, from a maximum in bfloat16. For the others it is rounded up."""
    if coding.is_float4:
        return power_of_two(exponent(rounded_to(most, torch.bfloat16)) - coding.top_exponent)
    needed = most.clamp(min=_LEAST_MAXIMUM) / coding.most
    below = power_of_two(exponent(needed))
    return torch.where(below < needed, 2 * below, below) if are_powers else needed


def _gelu_quant(
    x: Tensor,
    input_scale: Tensor = None,
    input_offset: Tensor = None,
    *,
    approximate: str = "none",
    quant_mode: str = "dynamic",
    dst_type: int = 2,
    round_mode: str = "rint",
    declared: Declared,
) -> tuple[Tensor, Tensor]:
    require(round_mode == "rint", f"with round_mode = {round_mode!r}")
    require(quant_mode in ("static", "dynamic"), f"with quant_mode = {quant_mode!r}")
    coding, y = coding_of(declared, dst_type), _functional.gelu(real(x), approximate=approximate)
    y = y if input_scale is None else y * input_scale
    if quant_mode == "static":
        require(input_scale is not None, "in the static mode without input_scale")
        y, scale = y if input_offset is None else y + input_offset, None
    else:
        scale = y.abs().amax(-1) / coding.most
        y = y / torch.where(scale == 0, 1, scale)[..., None]
    return coding.encode(y.clamp(coding.least, coding.most)), scale


OPERATORS: dict[str, Function] = {
    "ge_glu_grad_v2": _ge_glu_grad_v2,
    "ge_glu_v2": _ge_glu_v2,
    "gelu_quant": _gelu_quant,
    "glu": lambda x, *, dim=-1: _functional.glu(x, dim),
    "swi_glu": _swi_glu,
    "swi_glu_grad": _swi_glu_grad,
    "swiglu_group": _swiglu_group,
    "swiglu_group_quant": _swiglu_group_quant,
}
