"""torchao's three affine operators, written with PyTorch's own, so that a model runs where torchao is not installed.

The parameters have the names and the order of the operators' schemas.
"""

from collections.abc import Sequence
from typing import Any

import torch


def _blocks(x: Any, block: Sequence[int]) -> Any:
    """Views each axis as two: the blocks, and the places within one."""
    return x.reshape([n for extent, size in zip(x.shape, block, strict=True) for n in (extent // size, size)])


def _per_block(values: Any, blocks: Any) -> Any:
    return values.reshape([n for count in blocks.shape[::2] for n in (count, 1)])


def _span(dtype: Any, low: int | None, high: int | None) -> tuple[int, int]:
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min if low is None else low, info.max if high is None else high


def quantize_affine(
    input: Any,
    block_size: Sequence[int],
    scale: Any,
    zero_point: Any,
    output_dtype: Any,
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> Any:
    blocks = _blocks(input, block_size)
    levels = (blocks * _per_block(1.0 / scale, blocks)).round()
    if zero_point is not None:
        levels = levels + _per_block(zero_point, blocks)
    return levels.clamp(*_span(output_dtype, quant_min, quant_max)).reshape(input.shape).to(output_dtype)


def dequantize_affine(
    input: Any,
    block_size: Sequence[int],
    scale: Any,
    zero_point: Any,
    input_dtype: Any,
    quant_min: int | None = None,
    quant_max: int | None = None,
    output_dtype: Any = torch.float32,
) -> Any:
    steps = _blocks(input, block_size).to(output_dtype)
    if zero_point is not None:
        steps = steps - _per_block(zero_point, steps).to(output_dtype)
    return (steps * _per_block(scale, steps)).reshape(input.shape).to(output_dtype)


def choose_qparams_affine(
    input: Any,
    mapping_type: str,
    block_size: Sequence[int],
    target_dtype: Any,
    quant_min: int | None = None,
    quant_max: int | None = None,
    eps: float | None = None,
    scale_dtype: Any = None,
    zero_point_dtype: Any = None,
    keepdim: bool = False,
) -> tuple[Any, Any]:
    (lowest, highest), blocks = _span(target_dtype, quant_min, quant_max), _blocks(input, block_size)
    within = list(range(1, blocks.ndim, 2)) if set(block_size) != {1} else []  # which means all
    low, high = blocks.amin(within).clamp(max=0), blocks.amax(within).clamp(min=0)
    downwards, upwards = low / float(lowest), high / float(highest)
    scale = {
        "ASYMMETRIC": (high - low) / float(highest - lowest),
        "SYMMETRIC": torch.maximum(-low, high) / ((highest - lowest) / 2),
        "SYMMETRIC_NO_CLIPPING_ERR": torch.where(downwards > upwards, downwards, upwards),
    }[mapping_type].clamp(min=torch.finfo(input.dtype).smallest_normal if eps is None else eps)
    if mapping_type == "ASYMMETRIC":
        zero = (lowest - (low / scale).round()).clamp(lowest, highest).to(zero_point_dtype or torch.int32)
    else:
        zero = torch.full_like(scale, int((lowest + highest + 1) / 2)).to(zero_point_dtype or scale.dtype)
    if within and not keepdim:
        whole = [axis for axis, size in enumerate(block_size) if size == input.shape[axis] != 1]
        scale, zero = scale.squeeze(whole), zero.squeeze(whole)
    elif keepdim:
        scale, zero = scale.reshape(blocks.shape[::2]), zero.reshape(blocks.shape[::2])
    return scale.to(scale_dtype or input.dtype), zero


OPERATORS = {
    f"torch.ops.torchao.{function.__name__}.default": function
    for function in (quantize_affine, dequantize_affine, choose_qparams_affine)
}
