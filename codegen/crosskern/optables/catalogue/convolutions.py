"""Convolutions in two and three dimensions, of floats or quantised."""

from collections.abc import Sequence
from typing import Any

from crosskern.optables.catalogue.codings import CODINGS
from crosskern.optables.catalogue.entries import Declared, Function, Ints, Tensor, mended_by, require
from crosskern.optables.catalogue.filters import Window, layout_of, padded, pads_for, window_of, working
from crosskern.optables.catalogue.scales import (
    along,
    is_packed,
    output_type,
    real,
    redraw_packed,
    requantised,
    require_absent,
    require_unblocked,
    unpacked,
)
from crosskern.optables.tensors import torch

F = torch.nn.functional


def _sums(inputs: Sequence[Tensor], window: Window, mode: str, offset_x: int, dtype: Any, d: Declared) -> Tensor:
    """The convolution of images, filters and a bias, with its channels first."""
    require_unblocked([*d.formats, *d.output_formats])
    require(not offset_x or (d.dtypes[0] == torch.int8 and len(window.layout) == 4), "with this offset_x")
    require(dtype != torch.int32, "with an int32 output")
    x, filters, bias = working(dtype, *inputs)
    x, filters = window.planar(x, window.layout), window.planar(filters, layout_of(d.formats, 1, window.filter_layout))
    pads = pads_for(window, mode.upper(), x, filters)
    convolve = F.conv2d if x.ndim == 4 else F.conv3d
    return convolve(padded(x, pads, offset_x), filters, bias, window.strides, 0, window.dilations, window.groups)


def _finished(y: Tensor, scale: Tensor | None, dtype: Any, window: Window, layout: str, relu: bool = False) -> Tensor:
    offset = None
    if scale is not None:
        scale, offset = [along(x, 1, y) for x in unpacked(scale)] if is_packed(scale) else (along(scale, 1, y), None)
        y = real(y) * scale
    y = y.relu() if relu else y
    if dtype == torch.int8:
        y = requantised(y, offset)
    elif dtype.itemsize == 1:
        y = CODINGS[str(dtype).removeprefix("torch.")].encode(y)
    return window.stored(y, layout).to(dtype)


# As for matrix products, enable_hf32 and op_impl_mode_enum leave the reference as precise as it is.
def _conv3d(
    x: Tensor,
    filter: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    offset_w: Tensor | None = None,
    *,
    strides: Ints,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    groups: int = 1,
    data_format: str = "NCDHW",
    offset_x: int = 0,
    pad_mode: str = "SPECIFIC",
    enable_hf32: bool = False,
    declared: Declared,
) -> Tensor:
    require_absent(offset=offset, offset_w=offset_w)
    require(scale is None or bias is None, "with both a scale and a bias")  # CANN's sources differ on their order
    layout = layout_of(declared.formats, 0, data_format)
    window = window_of(layout, strides, pads, dilations, groups)
    dtype = output_type(declared, None, default=declared.dtypes[0] if x.is_floating_point() else None)
    y = _sums((x, filter, bias), window, pad_mode, offset_x, dtype, declared)
    return _finished(y, scale, dtype, window, layout_of(declared.output_formats, 0, layout))


def _conv2d(
    x: Tensor,
    filter: Tensor,
    bias: Tensor | None = None,
    offset_w: Tensor | None = None,
    *,
    strides: Ints,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    groups: int = 1,
    data_format: str = "NCHW",
    offset_x: int = 0,
    pad_mode: str = "SPECIFIC",
    enable_hf32: bool = False,
    declared: Declared,
) -> Tensor:
    require_absent(offset_w=offset_w)
    window = window_of(layout_of(declared.formats, 0, data_format), strides, pads, dilations, groups)
    dtype = declared.dtype(0, declared.dtypes[0])
    y = _sums((x, filter, bias), window, pad_mode, offset_x, dtype, declared)
    return _finished(y, None, dtype, window, layout_of(declared.output_formats, 0, window.layout))


@mended_by(lambda random, scale0, scale1: redraw_packed(random, scale0, scale1))
def _extend_conv2d(
    x: Tensor,
    filter: Tensor,
    bias: Tensor | None = None,
    offset_w: Tensor | None = None,
    scale0: Tensor | None = None,
    relu_weight0: Tensor | None = None,
    clip_value0: Tensor | None = None,
    scale1: Tensor | None = None,
    relu_weight1: Tensor | None = None,
    clip_value1: Tensor | None = None,
    *,
    strides: Ints,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    groups: int = 1,
    data_format: str = "NCHW",
    offset_x: int = 0,
    round_mode: str = "rint",
    pad_mode: str = "SPECIFIC",
    enable_hf32: bool = False,
    enable_relu0: bool = False,
    enable_relu1: bool = False,
    dual_output: bool = False,
    dtype0: int = -1,
    dtype1: int = -1,
    declared: Declared,
) -> list[Tensor | None]:
    require_absent(offset_w=offset_w, clip_value0=clip_value0, clip_value1=clip_value1)
    require_absent(relu_weight0=relu_weight0, relu_weight1=relu_weight1)
    require(round_mode == "rint", f"with the round_mode {round_mode!r}")
    window = window_of(layout_of(declared.formats, 0, data_format), strides, pads, dilations, groups)
    y = _sums((x, filter, bias), window, pad_mode, offset_x, torch.float32, declared)

    def output(n: int, scale: Tensor | None, code: int, relu: bool) -> Tensor:
        dtype = output_type(declared, code, n, declared.dtypes[0])
        return _finished(y, scale, dtype, window, layout_of(declared.output_formats, n, window.layout), relu)

    return [output(0, scale0, dtype0, enable_relu0), output(1, scale1, dtype1, enable_relu1) if dual_output else None]


@mended_by(lambda random, scale: redraw_packed(random, scale))
def _quant_conv3d(
    x: Tensor,
    filter: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
    *,
    dtype: int | None = None,
    strides: Ints,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    groups: int = 1,
    data_format: str = "NCDHW",
    offset_x: int = 0,
    round_mode: str = "rint",
    pad_mode: str = "SPECIFIC",
    enable_hf32: bool = False,
    declared: Declared,
) -> Tensor:
    require_absent(offset=offset)
    require(round_mode == "rint", f"with the round_mode {round_mode!r}")
    require(is_packed(scale), "with a scale that is not packed into 64 bits")
    window = window_of(layout_of(declared.formats, 0, data_format), strides, pads, dilations, groups)
    y = _sums((x, filter, bias), window, pad_mode, offset_x, torch.float32, declared)
    return _finished(
        y, scale, output_type(declared, dtype), window, layout_of(declared.output_formats, 0, window.layout)
    )


OPERATORS: dict[str, Function] = {
    "conv2d_v2": _conv2d,
    "conv2dv2": _conv2d,
    "conv3d_v2": _conv3d,
    "conv3dv2": _conv3d,
    "extend_conv2d": _extend_conv2d,
    "quant_conv3d": _quant_conv3d,
}
