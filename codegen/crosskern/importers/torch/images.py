"""ATen's pooling, resampling and patches. Channels come before the spatial axes, and the batch axis is optional."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from crosskern.errors import NotSupported
from crosskern.importers.model import Converter, choice, require
from crosskern.importers.onnx.sampling import grid_sample
from crosskern.importers.torch.promotion import is_float
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT64, Array
from crosskern.ir.expr import call, select
from crosskern.ir.graph import Node
from crosskern.ir.index import dense_strides
from crosskern.ir.kinds import Window
from crosskern.ir.sizes import highest, is_open
from crosskern.ops import functions as fn
from crosskern.ops import linear as la
from crosskern.ops import movement as mv
from crosskern.ops import reductions as rd
from crosskern.ops import resize
from crosskern.ops.basic import apply, constant, reshape

Ints = int | Sequence[int]


def per_axis(values: Ints, count: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * count if len(listed) == 1 else listed


def spatially(x: Node, n: int, change: Callable[[Node], Node]) -> Node:
    """Applies `change` in channels-last layout: it sees a batch axis, `n` spatial axes and then the channels."""
    added = [0] if x.rank == n + 1 else []
    return mv.squeeze(mv.channels_first(change(mv.channels_last(mv.unsqueeze(x, added)))), added)


def _pool_pads(x: Node, window: Window, padding: Ints, ceil_mode: bool) -> mv.Pads:
    """Returns a pool's padding. `ceil_mode` adds a window, unless that would start beyond the input."""
    n, pads = len(window.size), []
    for extent, span, stride, width in zip(
        x.shape[-n:], window.span, window.strides, per_axis(padding, n), strict=True
    ):
        last = (extent + 2 * width - span + (stride - 1 if ceil_mode else 0)) // stride
        if ceil_mode and last * stride >= extent + width:
            last -= 1
        pads.append((width, max(last * stride + span - extent - width, 0)))
    return pads


def _windows(x: Node, cells: Sequence[Array]) -> Node:
    """Gathers windows. Each spatial axis becomes two, as in its table: the windows, and the cells of each."""
    for axis, table in enumerate(cells, -len(cells)):
        x = mv.gather(x, constant(table), axis)
    return x


def _max_pool(
    n: int,
    x: Node,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Node:
    window = la.window(*(per_axis(part, n) for part in (kernel_size, stride or kernel_size, dilation)))
    return spatially(x, n, lambda image: la.pool("max", image, window, _pool_pads(x, window, padding, ceil_mode)))


def _max_pool_with_indices(
    n: int,
    x: Node,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> list[Node]:
    peaks, cells = _max_pool(n, x, kernel_size, stride, padding, dilation, ceil_mode), []
    settings = (per_axis(part, n) for part in (kernel_size, stride or kernel_size, padding, dilation))
    for extent, count, size, step, width, gap in zip(x.shape[-n:], peaks.shape[-n:], *settings, strict=True):
        table = np.arange(count)[:, None] * step - width + np.arange(size) * gap
        inside = (table >= 0) & (table < extent)
        cells.append(np.where(inside, table, np.where(inside, table, 0).max(axis=1, keepdims=True)))
    return [peaks, _largest(x, cells)[1]]


def _largest(x: Node, cells: Sequence[Array]) -> list[Node]:
    """Each window's maximum and its position in the plane: that of the first, but of the last NaN."""
    n, seen = len(cells), _windows(x, cells)
    steps = (table * stride for table, stride in zip(cells, dense_strides(x.shape[-n:]), strict=True))
    places, taps = constant(reduce(np.add.outer, steps), INT64), range(1 - 2 * n, 0, 2)
    peaks = rd.reduce("max", seen, taps)
    keys = apply(lambda v, m, i: select(fn.is_nan(v), i, select(call("equal", v, m), -i, -x.size)), seen, peaks, places)
    return [mv.squeeze(peaks, taps), apply("abs", rd.reduce("max", keys, taps, False))]


def _avg_pool(
    n: int,
    x: Node,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Node:
    window = la.window(per_axis(kernel_size, n), per_axis(stride or kernel_size, n))
    pads, counted = _pool_pads(x, window, padding, ceil_mode), [(w, w) for w in per_axis(padding, n)]
    if divisor_override:
        return spatially(x, n, lambda image: apply("divide", la.pool("add", image, window, pads), divisor_override))
    return spatially(x, n, lambda image: la.average_pool(image, window, pads, counted if count_include_pad else None))


def _bins(extent: int, count: int) -> list[range]:
    return [range(i * extent // count, -(-(i + 1) * extent // count)) for i in range(count)]


def _adaptive_avg_pool(n: int, x: Node, output_size: Ints) -> Node:
    pairs = list(zip(x.shape[-n:], per_axis(output_size, n), strict=True))
    if all(count == 1 for _, count in pairs):
        return spatially(x, n, lambda image: rd.reduce("mean", image, range(1, n + 1)))
    if not any(extent % count for extent, count in pairs):
        return _avg_pool(n, x, [extent // count for extent, count in pairs])
    for axis, (extent, count) in enumerate(pairs, -n):
        parts = (mv.take(x, {axis: slice(cells.start, cells.stop)}) for cells in _bins(extent, count))
        x = mv.concat([rd.reduce("mean", part, [axis]) for part in parts], axis)
    return x


def _adaptive_max_pool(n: int, x: Node, output_size: Ints) -> list[Node]:
    tables = []
    for bins in map(_bins, x.shape[-n:], per_axis(output_size, n)):
        taps = np.arange(max(map(len, bins)))
        tables.append(np.array([np.minimum(cells.start + taps, cells[-1]) for cells in bins]))
    return _largest(x, tables)


def _upsample(
    mode: str,
    x: Node,
    output_size: Sequence[int] | None,
    align_corners: bool = False,
    scale_factors: Sequence[float] | None = None,
    scales: float | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Node:
    """Converts interpolation.

    As in PyTorch, positions have the tensor's own precision: the last bit can decide a cell.
    """
    n, real = x.rank - 2, (FLOAT64 if x.dtype == FLOAT64 else FLOAT32).type
    if not (is_float(x.dtype) or mode.startswith("nearest")):
        raise NotSupported(f"interpolating {x.dtype} is not supported")
    if mode.endswith("aa"):
        require("align_corners", align_corners, False)
    named = [scales] if n == 1 else [scales_d, scales_h, scales_w][-n:]
    factors = scale_factors or named
    pairs = zip(x.shape[2:], scale_factors or (), strict=True)
    sizes = output_size or [resize.scaled(old, factor) if is_open(old) else int(old * factor) for old, factor in pairs]

    def resampled(image: Node) -> Node:
        for axis, (old, new, factor) in enumerate(zip(x.shape[2:], sizes, factors, strict=True), 1):
            count = new
            if is_open(old, new):  # the positions for the largest size serve for all, if the ratio stays
                require("align_corners", align_corners, False)
                factor = factor or float(resize.ratio(new, old))
                old, new = highest(old), highest(new)
            step, outputs = real(1 / factor) if factor else real(old) / real(new), np.arange(new, dtype=real)
            corners = outputs * (real(old - 1) / real(max(new - 1, 1)))
            positions = corners if align_corners else (outputs + 0.5) * step - 0.5
            if mode == "nearest":
                # PyTorch's kernel for small images ignores the factor where the size stays or doubles.
                is_special = n > 1 and new in (old, 2 * old) and step != real(old / new) and sum(sizes) <= 128
                step = real(old / new) if is_special else step
                image = resize.nearest(image, axis, np.floor(outputs * step), count)
            elif mode == "nearest-exact":
                image = resize.nearest(
                    image, axis, np.floor(((outputs.astype(FLOAT64) + 0.5) * step).astype(FLOAT32)), count
                )
            elif mode == "cubic":
                image = resize.cubic(image, axis, positions, -0.75, False, count)
            elif new != old and mode == "linear":
                image = resize.linear(image, axis, positions, count)
            elif new != old:
                image = resize.antialiased(image, axis, positions, 1 / float(step), _FILTERS[mode], True)
        return image

    return spatially(x, n, resampled)


_FILTERS = {"linear-aa": None, "cubic-aa": -0.5}


def _grid_sampler(x: Node, grid: Node, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Node:
    mode = choice("interpolation_mode", interpolation_mode, {0: "linear", 1: "nearest", 2: "cubic"})
    outside = choice("padding_mode", padding_mode, {0: "zeros", 1: "border", 2: "reflection"})
    return grid_sample(x, grid, align_corners=align_corners, mode=mode, padding_mode=outside)


def _patch_cells(extents: Sequence[int], *settings: Ints) -> list[Array]:
    """For each axis of the padded image, the cell that each tap of each window covers."""
    tables = []
    for extent, size, gap, width, step in zip(extents, *(per_axis(part, 2) for part in settings), strict=True):
        tables.append(np.arange(size)[:, None] * gap + np.arange(0, extent + 2 * width - (size - 1) * gap, step))
    return tables


def _im2col(x: Node, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Node:
    padded = mv.pad(x, [*[(0, 0)] * (x.rank - 2), *((width, width) for width in per_axis(padding, 2))])
    seen = _windows(padded, _patch_cells(x.shape[-2:], kernel_size, dilation, padding, stride))
    seen = mv.transpose(seen, (*range(x.rank - 2), -4, -2, -3, -1))
    return reshape(seen, (*x.shape[:-3], math.prod(seen.shape[-5:-2]), math.prod(seen.shape[-2:])))


def _col2im(x: Node, output_size: Ints, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Node:
    extents = per_axis(output_size, 2)
    rows, columns = _patch_cells(extents, kernel_size, dilation, padding, stride)
    x = reshape(x, (*x.shape[:-2], -1, len(rows), len(columns), rows.shape[1], columns.shape[1]))
    x = mv.transpose(x, (*range(x.rank - 4), -4, -2, -3, -1))
    for table, extent, width in zip((rows, columns), extents, per_axis(padding, 2), strict=True):
        # For each tap and cell, the window that adds to it. One past the last stands for none.
        sources = np.full((len(table), extent + 2 * width), table.size)
        np.put_along_axis(sources, table, np.arange(table.size).reshape(table.shape), 1)
        axis = x.rank - (4 if table is rows else 2)
        flat = reshape(x, (*x.shape[:axis], table.size, *x.shape[axis + 2 :]))
        flat = mv.pad(flat, [(0, 1 if a == axis else 0) for a in range(flat.rank)])
        x = rd.reduce("add", mv.gather(flat, constant(sources[:, width : width + extent]), axis), [axis], False)
    return x


def _pixel_shuffle(x: Node, upscale_factor: int) -> Node:
    image = mv.channels_last(reshape(x, (math.prod(x.shape[:-3]), *x.shape[-3:])))
    y = mv.channels_first(mv.depth_to_space(image, upscale_factor, channel_major=True))
    return reshape(y, (*x.shape[:-3], *y.shape[1:]))


def _pixel_unshuffle(x: Node, downscale_factor: int) -> Node:
    (*outer, channels, height, width), side = x.shape, downscale_factor
    blocks = mv.transpose(reshape(x, (-1, height // side, side, width // side, side)), (0, 2, 4, 1, 3))
    return reshape(blocks, (*outer, channels * side * side, height // side, width // side))


def _channel_shuffle(x: Node, groups: int) -> Node:
    return reshape(mv.transpose(reshape(x, (x.shape[0], groups, x.shape[1] // groups, -1)), (0, 2, 1, 3)), x.shape)


_POOLS: dict[str, Converter] = {
    "adaptive_avg_pool{n}d _adaptive_avg_pool{n}d": _adaptive_avg_pool,
    "adaptive_max_pool{n}d": _adaptive_max_pool,
    "avg_pool{n}d": _avg_pool,
    "max_pool{n}d": _max_pool,
    "max_pool{n}d_with_indices": _max_pool_with_indices,
}
_MODES = {
    "_upsample_bicubic2d_aa": "cubic-aa",
    "_upsample_bilinear2d_aa": "linear-aa",
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": "nearest-exact",
    "upsample_bicubic2d": "cubic",
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": "linear",
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": "nearest",
}
CONVERTERS: dict[str, Converter] = {
    **{names.format(n=n): partial(pool, n) for names, pool in _POOLS.items() for n in (1, 2, 3)},
    **{names: partial(_upsample, mode) for names, mode in _MODES.items()},
    "channel_shuffle": _channel_shuffle,
    "col2im": _col2im,
    "grid_sampler grid_sampler_2d grid_sampler_3d": _grid_sampler,
    "im2col": _im2col,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
}
