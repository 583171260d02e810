"""The operators of quantisation-aware training, which round floats to a quantiser's levels and leave them floats."""

import numpy as np

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import Converter, require
from crosskern.importers.torch.promotion import is_float, tensor
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT32
from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ops.basic import Operand, apply, cast, constant, known, reshape
from crosskern.ops.functions import clip
from crosskern.ops.levels import from_levels
from crosskern.ops.reductions import along

Span = tuple[int, int]
_LEAST_SCALE = np.float32(6.1e-5)  # that the fused observer chooses


def _rounded(x: Node, scale: Node, zero_point: Node, span: Span, is_late: bool = False) -> list[Node]:
    """The result, and where it is not clipped. If it `is_late`, it rounds after adding the zero point."""
    require("the type of its input", x.dtype.name, "float32")
    scale, zero = cast(scale, FLOAT32), cast(zero_point, FLOAT32)
    steps = apply("multiply", x, apply("divide", 1.0, scale))
    levels = apply("rint", apply("add", steps, zero)) if is_late else apply("add", apply("rint", steps), zero)
    low, high = span
    kept = apply(clip, levels, low, high)
    if high - low > 255 or is_late or not zero.is_static:  # codes would make a NaN the lowest level themselves
        kept = apply(lambda level: select(level >= low, level, low), kept)
    return [from_levels(kept, scale, zero, span), apply(lambda level: (level >= low) & (level <= high), levels)]


def _per_tensor(
    x: Node, scale: Operand, zero_point: Operand, quant_min: int, quant_max: int, fake_quant_enabled: Node | None = None
) -> list[Node]:
    if fake_quant_enabled:
        require("its switch", int(known(fake_quant_enabled, "switch").item()), 1)
    scale, zero = reshape(tensor(scale, FLOAT32), ()), reshape(tensor(zero_point, INT32), ())
    return _rounded(x, scale, zero, (quant_min, quant_max))


def _per_channel(x: Node, scale: Node, zero_point: Node, axis: int, quant_min: int, quant_max: int) -> list[Node]:
    parameters = along(scale, axis, x.rank), along(zero_point, axis, x.rank)
    return _rounded(x, *parameters, (quant_min, quant_max), is_late=is_float(zero_point.dtype))


def _decomposed(x: Node, scales: Node, zero_points: Node, axis: int, quant_min: int, quant_max: int) -> list[Node]:
    return _per_channel(x, scales, cast(zero_points, INT32), axis, quant_min, quant_max)


def _learnable(
    x: Node,
    scale: Node,
    zero_point: Node,
    quant_min: int,
    quant_max: int,
    axis: int | None = None,
    grad_factor: float = 1,
) -> list[Node]:
    zero = cast(apply(clip, apply("rint", cast(zero_point, FLOAT32)), quant_min, quant_max), INT32)
    if axis is None:
        return _per_tensor(x, scale, zero, quant_min, quant_max)
    return _per_channel(x, scale, zero, axis, quant_min, quant_max)


def _observed(
    x: Node,
    observer_on: Node,
    fake_quant_on: Node,
    running_min: Node,
    running_max: Node,
    scale: Node,
    zero_point: Node,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> list[Node]:
    """It passes over the stored scale and zero point, and chooses them again from the range that it has seen."""
    if known(observer_on, "observer's switch").any():
        raise NotSupported(
            "its observer is on, so each run would change its scale; "
            "call convert_pt2e(), or apply disable_observer to the model, before exporting it"
        )
    if not known(fake_quant_on, "switch").any():
        return [x]
    lows, highs = (known(end, "observed range").ravel() for end in (running_min, running_max))
    if not (lows.size and np.isfinite([lows, highs]).all()):
        raise InputError("its observer has seen no data; run the model on some before exporting it")
    chosen = [_chosen(*ends, (quant_min, quant_max), symmetric_quant) for ends in zip(lows, highs, strict=True)]
    scales, zeros = (constant(values) for values in zip(*chosen, strict=True))
    if per_row_fake_quant:
        return _per_channel(x, scales, zeros, ch_axis, quant_min, quant_max)
    return _per_tensor(x, scales, zeros, quant_min, quant_max)


def _chosen(low: np.float32, high: np.float32, span: Span, is_symmetric: bool) -> tuple[np.float32, int]:
    """FBGEMM's scale and zero point for a range, with each step in its precision."""
    count, single, double = span[1] - span[0], FLOAT32.type, FLOAT64.type
    if is_centred := is_symmetric and low < 0 < high:
        below, above = count // 2 + 1, count // 2
        step = double(max(-low / single(below), high / single(above)))
        low, high = single(-step * below), single(step * above)
    low, high = min(low, single(0)), max(high, single(0))
    scale = single((double(high) - double(low)) / count)
    if scale <= 1 / double(np.finfo(FLOAT32).max):
        scale = single(0.1)
    if scale < _LEAST_SCALE:
        if low and high:
            low, high = low * (_LEAST_SCALE / scale), high * (_LEAST_SCALE / scale)
        else:
            low, high = (-_LEAST_SCALE * single(count), high) if low else (low, _LEAST_SCALE * single(count))
        scale = _LEAST_SCALE
    down, up = double(low) / double(scale), double(high) / double(scale)
    zero = span[0] - down if abs(span[0]) - down < abs(span[1]) + up else span[1] - up
    return scale, int(np.rint(np.clip(sum(span) / 2 if is_centred else zero, *span)))


CONVERTERS: dict[str, Converter] = {
    "_fake_quantize_learnable_per_channel_affine _fake_quantize_learnable_per_tensor_affine": _learnable,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _per_tensor,
    "fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask": _per_channel,
    "fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask": _per_tensor,
    "fused_moving_avg_obs_fake_quant": _observed,
    "quantized_decomposed.fake_quant_per_channel": _decomposed,
}
