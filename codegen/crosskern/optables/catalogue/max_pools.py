"""Maximum pooling, with and without indices, and its gradients."""

import math
from collections.abc import Sequence
from typing import Any

from crosskern.optables.catalogue import windows
from crosskern.optables.catalogue.entries import Declared, Function, Ints, Tensor, dtype_of, fused, mended_by, require
from crosskern.optables.catalogue.windows import Layout, PerAxis, Slide
from crosskern.optables.tensors import torch


def _maxima(x: Tensor, layout: Layout, slides: list[Slide]) -> Tensor:
    return layout.restored(windows.maxima(layout.planes(x), slides), x.shape)


def _max_pool_v2(
    x: Tensor, ksize: Ints, strides: Ints, *, padding: str, data_format: str = "NHWC", declared: Declared
) -> Tensor:
    layout = Layout(2, data_format, declared.formats[0])
    return _maxima(x, layout, layout.same_or_valid(x.shape, ksize, strides, padding))


def _max_pool_v3(
    x: Tensor,
    *,
    ksize: PerAxis,
    strides: PerAxis,
    padding_mode: str = "CALCULATED",
    pads: PerAxis = 0,
    data_format: str = "NCHW",
    global_pooling: bool = False,
    ceil_mode: bool = False,
    declared: Declared,
) -> Tensor:
    layout = Layout(2, data_format, declared.formats[0])
    if global_pooling:
        return _maxima(x, layout, layout.whole(x.shape))
    return _maxima(x, layout, layout.slides(x.shape, ksize, strides, padding_mode, pads, ceil_mode=ceil_mode))


def _max_pool3_d(
    x: Tensor,
    *,
    ksize: PerAxis,
    strides: PerAxis,
    padding: str,
    pads: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: int = 0,
    data_format: str = "NDHWC",
) -> Tensor:
    layout = Layout(3, data_format)
    return _maxima(x, layout, layout.slides(x.shape, ksize, strides, padding, pads, dilation, bool(ceil_mode)))


@fused
def _max_pool_grad(
    x1: Tensor,
    x2: Tensor,
    grad: Tensor,
    *,
    ksize: PerAxis,
    strides: PerAxis,
    padding: str,
    data_format: str = "NHWC",
    declared: Declared,
) -> Tensor:
    """Like the kernel, it finds the maxima anew, and does not read those of `x2`."""
    layout = Layout(2, data_format, declared.formats[0])
    slides, planes = layout.same_or_valid(x1.shape, ksize, strides, padding), layout.planes(x1)
    layout.check_pooled(x1.shape, windows.counts(slides), x2, grad)
    places = windows.maxima_and_places(planes, slides)[1]
    return layout.restored(windows.scattered(layout.planes(grad), places, planes.shape, 2), x1.shape)


def _index_type(code: int) -> Any:
    require(dtype_of(code) in (torch.int32, torch.int64), f"with indices of the type {code}")
    return dtype_of(code)


def _in_sample(places: Tensor, layout: Layout, shape: Sequence[int]) -> Tensor:
    """Turns places in a plane into indices that count through a sample, in the order of its format."""
    depth, area = places.shape[-3], math.prod(layout.extents(shape))
    channels = torch.arange(depth).reshape(depth, 1, 1)
    indices = places * depth + channels if layout.data_format == "NHWC" else channels * area + places
    return layout.restored(indices, shape)


def _max_pool_with_argmax(
    x: Tensor,
    *,
    ksize: PerAxis,
    strides: PerAxis,
    padding: str,
    Targmax: int = 9,
    include_batch_in_index: bool = False,
    data_format: str = "NHWC",
    nan_prop: bool = False,
) -> Any:
    require(not include_batch_in_index, "with include_batch_in_index")
    layout = Layout(2, data_format)
    slides, planes = layout.same_or_valid(x.shape, ksize, strides, padding), layout.planes(x)
    compared = planes if nan_prop else planes.masked_fill(planes.isnan(), -math.inf)
    places = windows.maxima_and_places(compared, slides)[1]
    y = planes.flatten(-2).gather(-1, places.flatten(-2)).reshape(places.shape)
    return layout.restored(y, x.shape), _in_sample(places, layout, x.shape).to(_index_type(Targmax))


def _point_into_windows(
    x: Any, argmax: Any, ksize: PerAxis, strides: PerAxis, padding: str, data_format: str, random: Any
) -> None:
    layout = Layout(2, data_format)
    slides, shape = layout.same_or_valid(x.shape, ksize, strides, padding), layout.planes(torch.tensor(argmax)).shape
    argmax[...] = _in_sample(windows.random_places(shape, slides, random), layout, x.shape).numpy()


@mended_by(_point_into_windows)
@fused
def _max_pool_grad_with_argmax(
    x: Tensor,
    grad: Tensor,
    argmax: Tensor,
    *,
    ksize: PerAxis,
    strides: PerAxis,
    padding: str,
    include_batch_in_index: bool = False,
    data_format: str = "NHWC",
) -> Tensor:
    require(not include_batch_in_index, "with include_batch_in_index")
    layout = Layout(2, data_format)
    layout.check_pooled(x.shape, windows.counts(layout.same_or_valid(x.shape, ksize, strides, padding)), grad, argmax)
    return windows.scattered(grad, argmax, x.shape, 3)


def _own_layout(data_format: str, declared: Declared) -> Layout:
    """The tensor's format counts before the attribute, if it says where the channels are."""
    return Layout(2, declared.formats[0] if declared.formats[0] in ("NCHW", "NHWC") else data_format)


def _max_pool_with_argmax_v3(
    x: Tensor,
    *,
    ksize: PerAxis,
    strides: PerAxis,
    pads: PerAxis,
    dtype: int = 3,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    data_format: str = "NCHW",
    declared: Declared,
) -> Any:
    """An index counts through one plane."""
    layout = _own_layout(data_format, declared)
    slides = layout.slides(x.shape, ksize, strides, "CALCULATED", _symmetric(pads), dilation, ceil_mode)
    y, places = (layout.restored(part, x.shape) for part in windows.maxima_and_places(layout.planes(x), slides))
    return y, places.to(_index_type(dtype))


def _symmetric(pads: PerAxis) -> PerAxis:
    require(isinstance(pads, int) or len(pads) <= 2, "with more than two pads")
    return pads


def _point_into_windows_v3(
    x: Any,
    argmax: Any,
    ksize: PerAxis,
    strides: PerAxis,
    pads: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
    data_format: str,
    declared: Declared,
    random: Any,
) -> None:
    layout = _own_layout(data_format, declared)
    slides = layout.slides(x.shape, ksize, strides, "CALCULATED", pads, dilation, ceil_mode)
    places = windows.random_places(layout.planes(torch.tensor(argmax)).shape, slides, random)
    argmax[...] = layout.restored(places, x.shape).numpy()


@mended_by(_point_into_windows_v3)
@fused
def _max_pool_grad_with_argmax_v3(
    x: Tensor,
    grad: Tensor,
    argmax: Tensor,
    *,
    ksize: PerAxis,
    strides: PerAxis,
    pads: PerAxis,
    dtype: int = 3,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    data_format: str = "NCHW",
    declared: Declared,
) -> Tensor:
    """`dtype` only repeats that of `argmax`."""
    layout = _own_layout(data_format, declared)
    slides = layout.slides(x.shape, ksize, strides, "CALCULATED", _symmetric(pads), dilation, ceil_mode)
    layout.check_pooled(x.shape, windows.counts(slides), grad, argmax)
    planes = windows.scattered(layout.planes(grad), layout.planes(argmax), layout.planes(x).shape, 2)
    return layout.restored(planes, x.shape)


OPERATORS: dict[str, Function] = {
    "max_pool3_d": _max_pool3_d,
    "max_pool_grad": _max_pool_grad,
    "max_pool_grad_with_argmax": _max_pool_grad_with_argmax,
    "max_pool_grad_with_argmax_v3": _max_pool_grad_with_argmax_v3,
    "max_pool_v2": _max_pool_v2,
    "max_pool_v3": _max_pool_v3,
    "max_pool_with_argmax": _max_pool_with_argmax,
    "max_pool_with_argmax_v3": _max_pool_with_argmax_v3,
}
