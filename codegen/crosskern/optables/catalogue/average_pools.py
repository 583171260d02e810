"""Average and norm pooling, and their gradients."""

import math
from collections.abc import Sequence

from crosskern.optables.catalogue import windows
from crosskern.optables.catalogue.entries import Declared, Function, Ints, Tensor, fused, require
from crosskern.optables.catalogue.windows import Layout, PerAxis, Slide
from crosskern.optables.rows import PLAIN
from crosskern.optables.tensors import torch


def _means(x: Tensor, layout: Layout, slides: list[Slide], counts_padding: bool = False, divisor: int = 0) -> Tensor:
    counted = [slide.cells(counts_padding) for slide in slides]
    return layout.restored(windows.averaged(windows.sums(layout.planes(x), slides), counted, divisor), x.shape)


def _means_grad(
    grad: Tensor, shape: Ints, layout: Layout, slides: list[Slide], counts_padding: bool = False, divisor: int = 0
) -> Tensor:
    layout.check_pooled(shape, windows.counts(slides), grad)
    shares = windows.averaged(layout.planes(grad), [slide.cells(counts_padding) for slide in slides], divisor)
    return layout.restored(windows.spread(shares, [slide.cells() for slide in slides], layout.extents(shape)), shape)


@fused
def _avg_pool(
    x: Tensor, *, ksize: PerAxis, strides: PerAxis, padding: str, data_format: str = "NHWC", declared: Declared
) -> Tensor:
    layout = Layout(2, data_format, declared.formats[0])
    return _means(x, layout, layout.same_or_valid(x.shape, ksize, strides, padding))


@fused
def _avg_pool_grad(
    orig_input_shape: Ints,
    input_grad: Tensor,
    *,
    ksize: PerAxis,
    strides: PerAxis,
    padding: str,
    data_format: str = "NHWC",
) -> Tensor:
    layout, shape = Layout(2, data_format), orig_input_shape
    return _means_grad(input_grad, shape, layout, layout.same_or_valid(shape, ksize, strides, padding))


@fused
def _avg_pool_v2_grad(
    orig_input_shape: Ints,
    input_grad: Tensor,
    *,
    ksize: PerAxis,
    strides: PerAxis,
    padding_mode: str = "CALCULATED",
    pads: PerAxis = 0,
    data_format: str = "NCHW",
    global_pooling: bool = False,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: int = 0,
) -> Tensor:
    layout, shape = Layout(2, data_format), orig_input_shape
    if global_pooling:
        slides = layout.whole(shape)
    else:
        slides = layout.slides(shape, ksize, strides, padding_mode, pads, ceil_mode=ceil_mode)
    return _means_grad(input_grad, shape, layout, slides, not exclusive, divisor_override)


@fused
def _avg_pool3_d(
    x: Tensor,
    *,
    ksize: PerAxis,
    strides: PerAxis,
    pads: PerAxis,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int = 0,
    data_format: str = "NDHWC",
) -> Tensor:
    layout = Layout(3, data_format)
    slides = layout.slides(x.shape, ksize, strides, "CALCULATED", pads, ceil_mode=ceil_mode)
    return _means(x, layout, slides, count_include_pad, divisor_override)


@fused
def _avg_pool3_d_grad(
    orig_input_shape: Ints,
    grads: Tensor,
    *,
    ksize: PerAxis,
    strides: PerAxis,
    pads: PerAxis,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int = 0,
    data_format: str = "NDHWC",
) -> Tensor:
    layout = Layout(3, data_format)
    slides = layout.slides(orig_input_shape, ksize, strides, "CALCULATED", pads, ceil_mode=ceil_mode)
    return _means_grad(grads, orig_input_shape, layout, slides, count_include_pad, divisor_override)


def _adaptive_avg_pool(rank: int, default_format: str) -> Function:
    @fused
    def run(x: Tensor, *, output_size: PerAxis, data_format: str = default_format) -> Tensor:
        """An empty `output_size` keeps the input's."""
        layout = Layout(rank, data_format or default_format)
        require(rank == 3 or layout.data_format == default_format, f"with the data_format {data_format!r}")
        extents, pool = layout.extents(x.shape), getattr(torch.nn.functional, f"adaptive_avg_pool{rank}d")
        return layout.restored(pool(layout.planes(x), layout.per_axis("output_size", output_size or extents)), x.shape)

    return run


def _adaptive_grad(grad: Tensor, shape: Sequence[int], layout: Layout) -> Tensor:
    extents, counts = layout.extents(shape), layout.extents(grad.shape)
    layout.check_pooled(shape, counts, grad)
    bins = [
        [range(k * extent // count, -(-(k + 1) * extent // count)) for k in range(count)]
        for extent, count in zip(extents, counts, strict=True)
    ]
    return layout.restored(windows.spread(windows.averaged(layout.planes(grad), bins), bins, extents), shape)


@fused
def _adaptive_avg_pool2d_grad(input_grad: Tensor, *, orig_input_shape: Sequence[int]) -> Tensor:
    return _adaptive_grad(input_grad, orig_input_shape, Layout(2, "NCHW"))


@fused
def _adaptive_avg_pool3d_grad(y_grad: Tensor, x: Tensor, *, data_format: str = "NDHWC") -> Tensor:
    return _adaptive_grad(y_grad, x.shape, Layout(3, data_format))


@fused
def _global_lp_pool(x: Tensor, *, p: float = 2.0, declared: Declared) -> Tensor:
    require(declared.formats[0] in PLAIN, f"with the format {declared.formats[0]}")
    require(x.ndim > 2 and 0 < p < math.inf, "without spatial axes, or with a p that is not positive and finite")
    return torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), keepdim=True)


OPERATORS: dict[str, Function] = {
    "adaptive_avg_pool2d": _adaptive_avg_pool(2, "NCHW"),
    "adaptive_avg_pool2d_grad": _adaptive_avg_pool2d_grad,
    "adaptive_avg_pool3d": _adaptive_avg_pool(3, "NDHWC"),
    "adaptive_avg_pool3d_grad": _adaptive_avg_pool3d_grad,
    "avg_pool": _avg_pool,
    "avg_pool3_d": _avg_pool3_d,
    "avg_pool3_d_grad": _avg_pool3_d_grad,
    "avg_pool_grad": _avg_pool_grad,
    "avg_pool_v2_grad": _avg_pool_v2_grad,
    "global_lp_pool": _global_lp_pool,
}
