"""Quantisers with given scales, or with scales that they find for each row."""

import math

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.optables.catalogue.codings import CODINGS, coding_of
from crosskern.optables.catalogue.entries import Declared, Function, Ints, Tensor, in_own_types, mended_by, require
from crosskern.optables.catalogue.scales import along, group_sizes, mend_ends, require_unblocked
from crosskern.optables.tensors import torch

_AXES = {"pertoken": -1, "perchannel": -2, "pertensor": None}


def _ends_inside(x: Array, group_index: Array | None) -> None:
    mend_ends(group_index, math.prod(x.shape[:-1]))


def _rounding(round_mode: str) -> str:
    """For these operators, "round" takes a tie to the even number."""
    return round_mode.lower().replace("round", "rint")


def _ascend_quant(
    x: Tensor,
    *,
    scale: float,
    offset: float,
    sqrt_mode: bool = False,
    round_mode: str = "Round",
    dst_type: int = 2,
    declared: Declared,
) -> Tensor:
    y = x.float() * scale
    return coding_of(declared, dst_type).encode((y * scale if sqrt_mode else y) + offset, _rounding(round_mode))


def _ascend_quant_v2(
    x: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    *,
    sqrt_mode: bool = False,
    round_mode: str = "round",
    dst_type: int = 2,
    axis: int = -1,
    declared: Declared,
) -> Tensor:
    require_unblocked(declared.formats if scale.numel() > 1 else ())
    scale = along(scale.float(), axis, x)
    y = x.float() * (scale * scale if sqrt_mode else scale)
    y = y if offset is None else y + along(offset.float(), axis, x)
    return coding_of(declared, dst_type).encode(y, _rounding(round_mode))


def _quantize(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    dtype: str | int | None = None,
    axis: int = 1,
    declared: Declared,
) -> Tensor:
    require_unblocked(declared.formats)
    coding, y = coding_of(declared, dtype), x.float() / along(scales.float(), axis, x)
    y = y if zero_points is None else y + along(zero_points.float().reshape(scales.shape), axis, x)
    return coding.encode(y, saturates=coding.dtype == torch.float8_e5m2)  # as CANN's reference has it


def _quant_max(
    x: Tensor, scale: Tensor, *, round_mode: str = "rint", dst_type: int = 35, declared: Declared
) -> tuple[Tensor, Tensor]:
    y = coding_of(declared, dst_type).encode(x.float() * scale.float().reshape(()), round_mode, saturates=True)
    return y, x.abs().amax().reshape(1)


# dst_type_max bears only on hifloat8, which PyTorch lacks.
@mended_by(_ends_inside)
def _dynamic_quant_v2(
    x: Tensor,
    smooth_scales: Tensor | None = None,
    group_index: Ints | None = None,
    *,
    dst_type: int = 2,
    is_symmetrical: bool = False,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
    declared: Declared,
) -> tuple[Tensor, Tensor, Tensor | None]:
    require(quant_mode.lower() in _AXES, f"with the quant_mode {quant_mode!r}")
    coding, axis, x = coding_of(declared, dst_type), _AXES[quant_mode.lower()], x.float()
    if group_index is not None:
        require(smooth_scales is not None and axis != -2, "with a group_index by channel or without smooth_scales")
        x = x * _by_row(smooth_scales, group_sizes(group_index, math.prod(x.shape[:-1]))).reshape(x.shape)
    elif smooth_scales is not None:
        x = x * along(smooth_scales.float(), -2 if axis == -2 else -1, x)

    def reduced(values: Tensor) -> Tensor:
        return values.reshape(1) if axis is None else values.squeeze(axis)

    if is_symmetrical:
        scale = x.abs().amax(axis, keepdim=True) * (1 / coding.most)
        return coding.encode(x / scale), reduced(scale), None
    most = x.amax(axis, keepdim=True)
    scale = (most - x.amin(axis, keepdim=True)) * (1 / (coding.most - coding.least))
    offset = coding.most - most / scale
    return coding.encode(x / scale + offset), reduced(scale), reduced(offset)


@mended_by(_ends_inside)
def _dynamic_quant(
    x: Tensor,
    smooth_scales: Tensor | None = None,
    group_index: Ints | None = None,
    *,
    dst_type: int = 2,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
    declared: Declared,
) -> tuple[Tensor, Tensor]:
    return _dynamic_quant_v2(
        x, smooth_scales, group_index, dst_type=dst_type, is_symmetrical=True, quant_mode=quant_mode, declared=declared
    )[:2]


def _by_row(by_group: Tensor, sizes: Ints) -> Tensor:
    return by_group.index_select(0, torch.tensor(np.repeat(range(len(sizes)), sizes).tolist(), dtype=torch.int64))


def _places_inside(var: Array, indices: Array, updates: Array, axis: int, random: np.random.Generator) -> None:
    """Leaves room for each update, and gives each a batch of its own."""
    starts = indices[:, 1] if indices.ndim == 2 else indices
    starts %= max(var.shape[axis] - updates.shape[axis] + 1, 1)
    if indices.ndim == 2:
        indices[:, 0] = np.resize(random.permutation(len(var)), len(indices))


@mended_by(_places_inside)
def _dynamic_quant_update_scatter(
    var: Tensor,
    var_scale: Tensor,
    indices: Ints,
    updates: Tensor,
    smooth_scales: Tensor | None = None,
    *,
    reduce: str = "update",
    axis: int = 0,
) -> tuple[Tensor, Tensor]:
    """`indices` has a start along `axis` for each update, or a batch and a start."""
    require(reduce in ("update", "none", ""), f"with the reduction {reduce!r}")
    require(0 < (axis := range(var.ndim)[axis]) < var.ndim - 1, "along the first or the last axis")
    places = np.reshape(indices, (-1, 2)).tolist() if len(indices) > len(updates) else list(enumerate(indices))
    count, numbered = updates.shape[axis], np.arange(math.prod(var.shape[:-1])).reshape(var.shape[:-1])
    if not all(0 <= batch < len(var) and 0 <= start <= var.shape[axis] - count for batch, start in places):
        raise InputError(f"the indices {indices!s:.60} put an update outside var")
    rows = np.ravel([numbered[batch].take(range(start, start + count), axis - 1) for batch, start in places]).tolist()
    require(len(set(rows)) == len(rows), "with updates that overlap")
    x = updates.float().flatten(0, -2) * (1 if smooth_scales is None else smooth_scales.float().flatten())
    most = x.abs().amax(1, keepdim=True)
    factor = torch.full_like(most, 127) / most  # infinite for a row of zeros, which gets zeros and the scale 0

    def updated(old: Tensor, new: Tensor) -> Tensor:
        return old.reshape(numbered.size, -1).index_copy(0, torch.tensor(rows), new).reshape(old.shape)

    return updated(var, CODINGS["int8"].encode((x * factor).clamp(min=-127))), updated(var_scale, 1 / factor)


def _dynamic_quant_update_scatter_v2(
    x: Tensor, indices: Tensor, var: Tensor, var_scale: Tensor, var_offset: Tensor, *, declared: Declared
) -> list[Tensor]:
    """To int4, at one position in each batch. An index out of range writes nothing."""
    x = x.float().reshape(len(var), 1, -1)
    most = x.amax(2, keepdim=True)
    scale = ((most - x.amin(2, keepdim=True)) / 15).clamp(min=1e-12)
    offset = 7 - most / scale
    y = (((x * scale.reciprocal() + offset).round().long() + 8) % 16 - 8).to(var.dtype)
    is_chosen = (indices.reshape(-1, 1) == torch.arange(var.shape[1]))[..., None]
    return [
        torch.where(is_chosen, new, old.reshape(*var.shape[:2], -1)).reshape(declared.shape(n) or old.shape)
        for n, (old, new) in enumerate([(var, y), (var_scale, scale), (var_offset, -offset)])
    ]


def _counts_inside(x: Array, group_index: Array | None, random: np.random.Generator) -> None:
    rows = math.prod(x.shape[:-1])
    if group_index is not None and (group_index.min() < 0 or not 0 < group_index.sum() <= rows):
        group_index.flat[:] = random.multinomial(rows, np.full(group_index.size, 1 / group_index.size))


def _swiglu(gate: Tensor, linear: Tensor, mode: int, limit: float, alpha: float, bias: float) -> Tensor:
    if mode in (1, 2):
        gate = gate.clamp(max=limit)
        return gate / (1 + torch.exp(-alpha * gate)) * (linear.clamp(-limit, limit) + bias)
    gate = gate / (1 + torch.exp(-gate))
    return gate.clamp(max=limit) * linear.clamp(-limit, limit) if mode == 3 else gate * linear


@mended_by(_counts_inside)
def _dequant_swiglu_quant(
    x: Tensor,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Ints | None = None,
    *,
    activate_left: bool = False,
    quant_mode: str | int = "static",
    dst_type: int = 2,
    round_mode: str = "rint",
    activate_dim: int = -1,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
    declared: Declared,
) -> tuple[Tensor, Tensor]:
    """`group_index` counts each group's rows. Rows after the last group give zeros."""
    coding, is_last, rows = coding_of(declared, dst_type), activate_dim in (-1, x.ndim - 1), math.prod(x.shape[:-1])
    require(swiglu_mode in range(4) and str(quant_mode).lower() in ("static", "dynamic", "0", "1"), "in this mode")
    require(is_last or group_index is None, "with groups and an activate_dim other than the last")
    sizes = [rows] if group_index is None else [max(n, 0) for n in group_index]
    if (used := sum(sizes)) > rows:
        raise InputError(f"group_index counts {used} rows, but x has {rows}")

    def each(values: Tensor | None, default: int) -> Tensor:
        if values is None:
            return default
        if len(sizes) == 1 or len(values) != len(sizes):
            return values.reshape(-1)
        by_row = _by_row(values.reshape(len(sizes), -1), [*sizes[:-1], sizes[-1] + rows - used])
        return by_row.reshape(*x.shape[:-1], -1)

    if not x.is_floating_point():  # floats need no dequantising, so CANN does not read its inputs for them
        is_late = bias is not None and bias.is_floating_point()
        x = (x + each(None if is_late else bias, 0)).float() * each(weight_scale, 1)
        x = x if activation_scale is None else x * activation_scale.reshape(*x.shape[:-1], 1)
        x = x + each(bias, 0) if is_late else x
    first, second = x.float().unflatten(activate_dim, (2, -1)).unbind(range(x.ndim)[activate_dim])
    gate, linear = (first, second) if activate_left else (second, first)
    if swiglu_mode == 1 and is_last:
        gate, linear = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    y = _swiglu(gate, linear, swiglu_mode, clamp_limit, glu_alpha, glu_bias)
    if str(quant_mode).lower() in ("static", "0"):
        y, scale = y / each(quant_scale, 1) + each(quant_offset, 0), torch.zeros_like(y[..., :1])
    else:
        most = (y := y * each(quant_scale, 1)).abs().amax(-1, keepdim=True)
        y = y / (scale := torch.where(most > 0, most / coding.most, 1))
    if used < rows:
        y, scale = (torch.where(torch.arange(rows).reshape(scale.shape) < used, z, 0) for z in (y, scale))
    return coding.encode(y, round_mode if coding.dtype.is_floating_point else _rounding(round_mode)), scale.squeeze(-1)


# The order of their float32 operations decides which way a value rounds.
OPERATORS: dict[str, Function] = {
    "ascend_quant": in_own_types(_ascend_quant),
    "ascend_quant_v2": in_own_types(_ascend_quant_v2),
    "dequant_swiglu_quant": in_own_types(_dequant_swiglu_quant),
    "dynamic_quant": in_own_types(_dynamic_quant),
    "dynamic_quant_update_scatter": in_own_types(_dynamic_quant_update_scatter),
    "dynamic_quant_update_scatter_v2": in_own_types(_dynamic_quant_update_scatter_v2),
    "dynamic_quant_v2": in_own_types(_dynamic_quant_v2),
    "quant_max": in_own_types(_quant_max),
    "quantize": in_own_types(_quantize),
}
