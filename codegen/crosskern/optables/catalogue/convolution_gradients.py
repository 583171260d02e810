"""The gradients of a convolution in three dimensions, and its transpose."""

from collections.abc import Sequence

from crosskern.errors import InputError
from crosskern.optables.catalogue.entries import Declared, Function, Ints, Tensor, require
from crosskern.optables.catalogue.filters import Window, layout_of, padded, spatial, window_of, working
from crosskern.optables.catalogue.scales import along, real, require_absent
from crosskern.optables.tensors import torch

F = torch.nn.functional


def _planar_shape(name: str, shape: Sequence[int], layout: str) -> list[int]:
    if len(shape) != len(layout):
        raise InputError(f"{name} needs a number for each axis of {layout}, not {list(shape)}")
    return [shape[layout.index(axis)] for axis in "NCDHW"]


def _misfit(name: str, shape: Sequence[int]) -> InputError:
    return InputError(f"{name} is {list(shape)}, which does not fit the other shapes; give it as an attribute")


def _conv3d_transpose(
    input_size: Ints,
    x: Tensor,
    filter: Tensor,
    bias: Tensor | None = None,
    offset_w: Tensor | None = None,
    *,
    strides: Ints,
    pads: Ints,
    dilations: Ints | None = None,
    groups: int = 1,
    data_format: str = "NDHWC",
    output_padding: Ints | None = None,
    offset_x: int = 0,
    enable_hf32: bool = False,
    op_impl_mode_enum: int = 0,
    padding: str = "",
    declared: Declared,
) -> Tensor:
    require_absent(offset_w=offset_w)
    require(not offset_x and not padding, "with an offset_x or a padding")
    window = window_of(layout_of(declared.formats, 1, data_format), strides, pads, dilations, groups)
    filter = window.planar(filter, layout_of(declared.formats, 2, window.filter_layout))
    extra = spatial(output_padding or [0] * 5, window.layout, idle=0)
    return _transposed(input_size, x, filter, bias, extra, window, declared)


def _conv3d_backprop_input(
    input_size: Ints,
    filter: Tensor,
    out_backprop: Tensor,
    *,
    strides: Ints,
    pads: Ints,
    dilations: Ints | None = None,
    groups: int = 1,
    data_format: str = "NDHWC",
    enable_hf32: bool = False,
    op_impl_mode_enum: int = 0,
    padding: str = "",
    declared: Declared,
) -> Tensor:
    require(not padding, "with a padding")
    window = window_of(layout_of(declared.formats, 2, data_format), strides, pads, dilations, groups)
    filter = window.planar(filter, layout_of(declared.formats, 1, window.filter_layout))
    return _transposed(input_size, out_backprop, filter, None, [0] * 3, window, declared)


def _transposed(
    size: Ints, x: Tensor, filters: Tensor, bias: Tensor | None, extra: Ints, window: Window, declared: Declared
) -> Tensor:
    """Spreads `x` in full, and then cuts it to `size`. If that is all zeros, the pads and `extra` give it."""
    require(x.is_floating_point(), "for integers")
    dtype, layout = declared.dtype(0, declared.dtypes[1]), layout_of(declared.output_formats, 0, window.layout)
    x, filters, bias = working(dtype, window.planar(x, window.layout), filters, bias)
    y = F.conv_transpose3d(x, filters, None, window.strides, 0, 0, window.groups, window.dilations)
    implied = [
        *y.shape[:2],
        *(n - sum(pads) + more for n, pads, more in zip(y.shape[2:], window.pads, extra, strict=True)),
    ]
    shape = _planar_shape("input_size", size, layout) if any(size) else implied
    if shape != implied and not window.fits(shape, filters.shape, x.shape):
        raise _misfit("input_size", size)
    sides = zip(window.pads, shape[2:], y.shape[2:], strict=True)
    y = padded(y, [(-before, wanted + before - n) for (before, _), wanted, n in sides])
    return window.stored(y if bias is None else y + along(bias, 1, y), layout).to(dtype)


def _conv3d_backprop_filter(
    x: Tensor,
    filter_size: Ints,
    out_backprop: Tensor,
    *,
    strides: Ints,
    pads: Ints,
    dilations: Ints | None = None,
    groups: int = 1,
    data_format: str = "NDHWC",
    enable_hf32: bool = False,
    op_impl_mode_enum: int = 0,
    padding: str = "",
    declared: Declared,
) -> Tensor:
    """In float32, whatever the inputs' type."""
    require(not padding, "with a padding")
    window = window_of(layout_of(declared.formats, 0, data_format), strides, pads, dilations, groups)
    layout = layout_of(declared.output_formats, 0, window.filter_layout)
    x = window.planar(real(x), window.layout)
    upstream = window.planar(real(out_backprop), layout_of(declared.formats, 2, window.layout))
    if not window.fits(x.shape, shape := _planar_shape("filter_size", filter_size, layout), upstream.shape):
        raise _misfit("filter_size", filter_size)
    x = padded(x, window.pads)
    if x.device.type != "cpu":
        y = torch.nn.grad.conv3d_weight(x, shape, upstream, window.strides, 0, window.dilations, groups)
    else:  # as a convolution that sums over the batch, which a generated target takes too
        by_channel = x.unflatten(1, (groups, -1)).permute(2, 1, 0, 3, 4, 5).flatten(1, 2)
        y = F.conv3d(by_channel, upstream.transpose(0, 1), None, window.dilations, 0, window.strides, groups)
        y = y.transpose(0, 1)[..., : shape[2], : shape[3], : shape[4]]
    return window.stored(y, layout)


OPERATORS: dict[str, Function] = {
    "conv3d_backprop_filter_v2": _conv3d_backprop_filter,
    "conv3d_backprop_input_v2": _conv3d_backprop_input,
    "conv3d_transpose_v2": _conv3d_transpose,
}
