"""ONNX's Resize, and Upsample, which it replaced."""

from collections.abc import Callable, Sequence

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.model import choice, require
from crosskern.ir.dtypes import FLOAT32, INT8, INT32, UINT8, Array, DType
from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Dequantize
from crosskern.ir.sizes import highest, is_open
from crosskern.ops import integer_resize
from crosskern.ops import resize as resample
from crosskern.ops.basic import apply, as_axis, constant, known, known_ints
from crosskern.ops.reductions import along

# Where outputs `i` lie in an axis of `old` cells that becomes `new`. In float32, like ONNX Runtime, since the last
# bit decides which cell is nearest.
_POSITIONS: dict[str, Callable[[Array, np.float32, int, int], Array]] = {
    "asymmetric": lambda i, scale, old, new: i / scale,
    "align_corners": lambda i, scale, old, new: i * (old - 1) / max(new - 1, 1),
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, scale, old, new: old / 2 * (1 - new / (scale * old)) + (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5 if new > 1 else i * 0,
    "tf_half_pixel_for_nn": lambda i, scale, old, new: (i + 0.5) / scale,
}
_COMMON_SCALES = {"stretch": None, "not_larger": min, "not_smaller": max}
_TIE = 1e-6  # how far rounding may have moved a position that lies midway
_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5 - _TIE),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def upsample(x: Node, factors: Node | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()) -> Node:
    return resize(x, factors or constant(scales, FLOAT32), opset=10, mode=mode)


def resize(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    opset: int,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Node:
    require("antialias", antialias, 0, *(() if mode == "nearest" else (1,)))
    common = choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, _COMMON_SCALES)
    require("mode", mode, "nearest", *_modes(x.dtype, antialias))
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if opset < 11:
        scales, coordinate_transformation_mode = roi, "asymmetric"
    require("coordinate_transformation_mode", coordinate_transformation_mode, *_POSITIONS, "tf_crop_and_resize")
    chosen = [as_axis(axis, x.rank) for axis in axes or range(x.rank)]
    extents = [x.shape[axis] for axis in chosen]

    def times(old: int, factor: np.float32, rounding: float = 0.0) -> int:
        return (
            resample.scaled(old, float(factor))
            if is_open(old) and not rounding
            else int(factor * np.float32(old) + rounding)
        )

    if sizes and sizes.size:
        wanted = known_ints(sizes, "sizes")
        factors = np.array([resample.ratio(*pair) for pair in zip(wanted, extents, strict=True)])
        if common:
            factors = np.full_like(factors, common(factors))
            wanted = [times(old, factors[0], 0.5) for old in extents]
    elif scales and scales.size:
        factors = known(scales, "scales")
        wanted = [times(*pair) for pair in zip(extents, factors, strict=True)]
    else:
        raise InputError("it has neither scales nor sizes")
    if wanted == extents and not crops:  # as ONNX Runtime and PyTorch do, even for a scale just above 1
        return x
    a = cubic_coeff_a if mode == "cubic" else None
    # Between dequantised codes, many results lie midway between two codes, and the order of the sum decides those.
    has_codes = x.dtype.kind != "f" or (isinstance(x.kind, Dequantize) and mode == "linear" and not antialias)
    boxes = known(roi, "roi").reshape(2, -1).T if roi and crops else np.tile([0, 1], (len(chosen), 1))
    outside, pending = [], {}
    for axis, scale, new, (start, end) in zip(chosen, factors, wanted, boxes, strict=True):
        if scale == 1 and (start, end) == (0, 1):
            continue
        old, cells = x.shape[axis], np.arange(highest(new), dtype=FLOAT32)
        if crops:
            positions = _in_box(cells, start, end, old, new)
            outside.append(along(constant((positions < 0) | (positions > old - 1)), axis, x.rank))
        else:
            positions = _POSITIONS[coordinate_transformation_mode](cells, scale, old, new)
        if mode == "nearest":
            rule = nearest_mode if opset >= 11 else "floor" if scale > 1 else "ceil"
            x = resample.nearest(x, axis, choice("nearest_mode", rule, _NEAREST)(positions.astype(float)), new)
        elif has_codes:
            pending[axis] = integer_resize.Samples(positions, new, scale)
        elif antialias:
            x = resample.antialiased(x, axis, positions, float(scale), a, bool(exclude_outside))
        elif mode == "linear":
            x = resample.linear(x, axis, positions, new)
        else:
            x = resample.cubic(x, axis, positions, cubic_coeff_a, bool(exclude_outside), new)
    if pending and antialias:
        x = integer_resize.antialiased(x, pending, a, bool(exclude_outside))
    elif pending:
        x = _linear_codes(x, pending)
    for is_outside in outside:
        x = apply(select, is_outside, extrapolation_value, x)
    return x


def _modes(dtype: DType, antialias: int) -> tuple[str, ...]:
    """The modes that interpolate, as far as ONNX Runtime defines how they round this type."""
    if dtype.kind == "f" or (antialias and dtype == UINT8):
        return "linear", "cubic"
    return ("linear",) if dtype in (INT8, UINT8, INT32) and not antialias else ()


def _linear_codes(x: Node, changed: dict[int, integer_resize.Samples]) -> Node:
    """ONNX Runtime guesses the layout from the axes that change, and rounds differently in each."""
    is_channels_last = x.rank == 4 and 1 in changed
    spatial = (1, 2) if is_channels_last else range(2 if x.rank > 3 else 0, x.rank)
    samples = {axis: integer_resize.unchanged(x.shape[axis]) for axis in spatial} | changed
    if is_channels_last and len(samples) == 2 and x.dtype in (INT8, UINT8):
        return integer_resize.linear_in_fixed_point(x, samples)
    return integer_resize.linear_in_floats(x, samples)


def _in_box(i: Array, start: float, end: float, old: int, new: int) -> Array:
    if new == 1:
        return i + (start + end) / 2 * (old - 1)
    return start * (old - 1) + i * (end - start) * (old - 1) / (new - 1)
