"""The step of a Winograd convolution. It works in bands, so that its two transformed tensors stay in the cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from crosskern.ir.dtypes import FLOAT32, INT16, DType
from crosskern.ir.expr import Expr, operand
from crosskern.ir.index import Index, as_index, axes, axis, clamp
from crosskern.ir.sizes import highest
from crosskern.lowering import winograd
from crosskern.lowering.arena import ALIGNMENT
from crosskern.lowering.axes import merge_axes
from crosskern.lowering.contraction import Contraction, Site, derived
from crosskern.lowering.filters import channel_importance
from crosskern.lowering.memory import Buffer, View
from crosskern.lowering.plan import Condition, Loop, Nest, Share, TileKernel
from crosskern.lowering.products import float_product, integer_product
from crosskern.lowering.threads import MIN_CYCLES, divide_loops, whole_parts
from crosskern.lowering.work import multiply_accumulates


@dataclass(frozen=True)
class Banded:
    """Nests that work through scratch memory under shared loops. The fields are those of `Step`."""

    name: str
    nests: tuple[Nest, ...]
    part: Index | None
    thread: Index | None


def thread_axis(site: Site) -> Index:
    """Runs over the threads that a product is worth, each of which gets scratch of its own."""
    return axis(
        site.options.threads if highest(multiply_accumulates(site.node)) > 4 * site.target.lanes * MIN_CYCLES else 1
    )


def winograd_nests(site: Site) -> Banded:
    node, lanes = site.node, site.target.lanes
    assert isinstance(node.kind, winograd.WinogradConv)
    (data, weights), is_float = node.operands, node.dtype == FLOAT32
    plane, source = winograd.sides(node, node.kind.points), site.view(data, 1)
    thread = thread_axis(site)
    *sizes, blocks = winograd.band(node, node.kind.points, site.target, thread.extent)

    pixel, (depth, channel) = axes(node.shape[:-1]), axes(weights.shape[-2:])
    y, x = (pixel[side.axis] for side in plane)
    bands = [axis(-(-side.tiles // size)) for side, size in zip(plane, sizes, strict=True)]
    shared = tuple(Loop(a) for a in (*(a for a in pixel if a not in (y, x)), *bands) if a.extent > 1)
    part = whole_parts(shared, thread.extent) if thread.extent > blocks else axis(blocks)
    shared = divide_loops(shared, part, thread.extent) if part.extent > blocks else shared
    tiles = [
        Loop(a, side.outputs, Share(band, size * side.outputs) if band.extent > 1 else None)
        for a, side, size, band in zip((y, x), plane, sizes, bands, strict=True)
    ]
    tile = y // plane[0].outputs % sizes[0] * sizes[1] + x // plane[1].outputs % sizes[1]  # within its band
    point, row = axis(math.prod(node.kind.points)), axis(math.prod(sizes))
    before = _scratch((thread.extent, point.extent, row.extent, depth.extent), FLOAT32 if is_float else INT16)
    after = _scratch((thread.extent, point.extent, row.extent, channel.extent), node.dtype)

    def transform(name: str, start: Expr, strides: list[int], rows: tuple[Index, ...], reads: Expr) -> TileKernel:
        along = (f"Along<{s.points}, {s.window}, {stride}>" for s, stride in zip(plane, strides, strict=True))
        floats = "EightPoints" if any(side.points == 8 for side in plane) else "FloatPoints"
        parameters = floats if is_float else "IntegerPoints", *along
        return TileKernel(name, "winograd.h", parameters, (start,), (y, x), rows, (reads,))

    patch = source.at((*pixel, depth))
    evaluate = Nest(
        (*tiles, Loop(depth, lanes), Loop(point, point.extent)),
        before.at((thread, point, tile, depth)),
        operand(None, before.buffer.dtype),
        depth,
        transform("winograd_input", patch, [source.strides[s.axis] for s in plane], (point,), patch),
    )
    view = site.view(weights, None)
    shape, transformed = (point.extent, *weights.shape[-2:]), partial(winograd.transformed, plane, is_float)
    factors = derived(view, node.kind.points, shape, before.buffer.dtype, transformed)
    loads = before.at((thread, point, row, depth)), factors.at((point, depth, channel))
    products = Contraction(
        (point,), row, channel, (depth,), loads, after.at((thread, point, row, channel)), operand(None, node.dtype)
    )
    target = site.target
    usual = math.prod(winograd.band(node, node.kind.points, target, 1)) if is_float and thread.extent > 1 else None
    multiply = float_product(products, target, usual) if is_float else integer_product(products, target.words, target)
    (channels,) = (loop for loop in multiply.loops if loop.axis is channel)
    (share,) = divide_loops((channels,), part, blocks) if blocks > 1 else (channels,)
    assert not share.share or share.share.span % lanes == 0
    multiply = replace(multiply, loops=tuple(share if loop is channels else loop for loop in multiply.loops))
    first = after.at((thread, as_index(0), tile, channel))
    strides = [after.strides[1] * plane[1].points, after.strides[1]]
    interpolate = Nest(
        (*tiles, replace(share, tile=lanes)),
        *site.epilogue((*pixel, channel)),
        channel,
        transform("winograd_output", first, strides, (y, x), first),
    )
    direct = [_direct(site, plane, pixel, tiles, share)] if is_float else []
    nests = tuple(replace(nest, shared=shared) for nest in (evaluate, multiply, interpolate, *direct))
    return Banded("winograd", nests, *(a if thread.extent > 1 else None for a in (part, thread)))


def _direct(
    site: Site, plane: Sequence[winograd.Side], pixel: Sequence[Index], tiles: Sequence[Loop], channels: Loop
) -> Nest:
    """Plain sums, which replace the results of the band's tiles whose data is too uneven for the transforms."""
    data, weights = site.node.operands
    source, factors, channel = site.view(data, 1), site.view(weights, None), channels.axis
    *window, depth = taps = axes(weights.shape[:-1])
    seen = source.at((pixel[0], *(p + tap for p, tap in zip(pixel[1:], window, strict=True)), depth))
    merged, loads = merge_axes(taps, [seen, factors.at((*taps, channel))])
    width = math.gcd(2 * site.target.lanes, channels.share.span if channels.share else 0)
    y, x = (loop.axis for loop in tiles)
    sums = Contraction((y,), x, channel, tuple(merged), tuple(loads), *site.epilogue((*pixel, channel)))
    nest = sums.packed(width).nest("dot", "dot.h", (plane[1].outputs, width), "Packed")

    corner, along, by_tile = list(pixel), [], []
    for side, loop in zip(plane, tiles, strict=True):
        number, outputs = axis(side.tiles), min(side.outputs, side.extent)
        by_tile.append(Loop(number, None, loop.share and Share(loop.share.index, loop.share.span // side.outputs)))
        # A short last tile is judged with a part of its neighbour, so that all have one size.
        corner[side.axis] = clamp(number * side.outputs, side.extent - outputs + 1)
        along.append(f"Along<{outputs + side.window - 1}, {side.window}, {source.strides[side.axis]}>")
    importance = derived(factors, "importance", (depth.extent,), FLOAT32, channel_importance)
    operands = source.at((*corner, as_index(0))), importance.at((as_index(0),))
    is_uneven = Condition("is_uneven", "winograd_guard.h", (*along, str(depth.extent)), operands)
    rows, columns = (Share(loop.axis, side.outputs) for loop, side in zip(by_tile, plane, strict=True))
    within = replace(channels, tile=width), Loop(y, None, rows), Loop(x, columns.span, columns)
    return replace(nest, loops=(by_tile[0], replace(by_tile[1], condition=is_uneven), *within))


def _scratch(shape: tuple[int, int, int, int], dtype: DType) -> View:
    """Points lie an odd number of cache lines apart, so that those of one tile do not compete for a set."""
    parts, points, tiles, channels = shape
    line = ALIGNMENT // dtype.itemsize
    pitch = (-(-tiles * channels // line) | 1) * line
    return View(
        Buffer("arena", dtype, parts * points * pitch, is_scratch=True), 0, shape, (points * pitch, pitch, channels, 1)
    )
