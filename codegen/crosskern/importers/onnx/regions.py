"""ONNX's operators that read an image between its pixels, at places that data decides: RoiAlign and DeformConv."""

import math
from functools import reduce
from itertools import product

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.model import Converter, choice
from crosskern.importers.onnx.networks import Ints, biased, padding
from crosskern.ir import expr
from crosskern.ir.dtypes import INT32
from crosskern.ir.expr import Expr, call, fold, select
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, axis, clamp
from crosskern.ops import functions as fn
from crosskern.ops import linear, reductions
from crosskern.ops.basic import apply, broadcast, cast, compute, constant, length, reshape
from crosskern.ops.checks import reject, reject_outside
from crosskern.ops.indexing import columns
from crosskern.ops.movement import channels_first, channels_last, transpose

_MAX_SAMPLES = 4096  # along one side of a bin


def _weighted_corners(x: Node, image: Index, place: list[Expr], channel: Index) -> list[Expr]:
    """The terms of a linear interpolation in a channels-last tensor, which is zero beyond its edges."""
    sides = []
    for position, extent in zip(place, x.shape[1:-1], strict=True):
        position = fn.clip(position, -2, expr.const(extent, position.dtype))
        cell, share = expr.cast(call("floor", position), INT32), position - call("floor", position)
        pairs = (cell, 1 - share), (cell + 1, share)
        sides.append([(clamp(n, extent), select((n >= 0) & (n < extent), weight, 0)) for n, weight in pairs])
    return [
        reduce(Expr.__mul__, (weight for _, weight in corner)) * x.at(image, *(n for n, _ in corner), channel)
        for corner in product(*sides)
    ]


def _roi_align(
    x: Node,
    regions: Node,
    images: Node,
    *,
    opset: int,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Node:
    """In the mode max it takes the largest weighted corner, and not the largest sample, as ONNX defines it."""
    op = choice("mode", mode, {"avg": "add", "max": "max"})
    shifts = {"": 0.5 if opset >= 16 else 0, "half_pixel": 0.5, "output_half_pixel": 0}
    shift = choice("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    reject_outside(images, 0, x.shape[0] - 1, "a batch index")
    x, bins = channels_last(x), (output_height, output_width)
    left, top, right, bottom = columns(apply(lambda v: v * spatial_scale - shift, regions))
    starts = top, left
    sides = [apply("subtract", *pair) for pair in ((bottom, top), (right, left))]
    steps = [apply("divide", side if shift else apply("max", side, 1), n) for side, n in zip(sides, bins, strict=True)]
    counts, most = zip(*(_samples(step, sampling_ratio) for step in steps), strict=True)

    def element(region: Index, row: Index, column: Index, channel: Index) -> Expr:
        samples, place, is_taken, is_inside = [*map(axis, most)], [], [], []
        for a, (cell, sample) in enumerate(zip((row, column), samples, strict=True)):
            step, count, n = steps[a].at(region), counts[a].at(region), expr.cast(sample, x.dtype)
            position = starts[a].at(region) + expr.cast(cell, x.dtype) * step + (n + 0.5) * step / count
            extent = expr.const(x.shape[1 + a], x.dtype)
            place.append(fn.clip(position, 0, extent - 1))
            is_taken.append(n < count)
            is_inside.append((position >= -1) & (position <= extent))
        corners = _weighted_corners(x, clamp(images.at(region), x.shape[0]), place, channel)
        value = select(is_inside[0] & is_inside[1], reduce(lambda a, b: call(op, a, b), corners), 0)
        total = fold(op, select(is_taken[0] & is_taken[1], value, 0 if op == "add" else -math.inf), *samples)
        area = counts[0].at(region) * counts[1].at(region)
        return select(area > 0, total / area if op == "add" else total, 0)

    return channels_first(compute((regions.shape[0], *bins, x.shape[3]), element))


def _samples(bin_size: Node, ratio: int) -> tuple[Node, int]:
    """How many samples each region takes along one side of a bin, and the most that any takes."""
    if not 0 <= ratio <= _MAX_SAMPLES:
        raise InputError(f"its sampling_ratio of {ratio} is not within 0 to {_MAX_SAMPLES}")
    if ratio:
        return broadcast(constant(ratio, bin_size.dtype), bin_size.shape), ratio
    counts = apply(lambda size: fn.relu(fn.ceil(size)), bin_size)
    reject(apply("less", _MAX_SAMPLES, counts), f"a bin of a region is more than {_MAX_SAMPLES} pixels across")
    return counts, length(reductions.reduce("max", cast(counts, INT32), [0]), 1, _MAX_SAMPLES)


def _deform_conv(
    x: Node,
    w: Node,
    offsets: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    """Samples the input for each tap, which leaves a pointwise convolution."""
    x, window = channels_last(x), linear.window(kernel_shape or w.shape[2:], strides, dilations)
    widths, rank, taps = padding(x, window, "NOTSET", pads), len(window.size), math.prod(window.size)
    batch, *space, channels = linear.pool("add", x, window, widths).shape
    if offsets.shape[1:] != (offset_group * taps * rank, *space) or channels % offset_group or channels % group:
        raise InputError(f"offsets of {list(offsets.shape)} do not fit {channels} channels and an output of {space}")
    offsets = reshape(offsets, (batch, offset_group, taps, rank, *space))
    mask = mask and reshape(mask, (batch, offset_group, taps, *space))
    reach = constant(np.array([*np.ndindex(window.size)]) * window.dilations - [n for n, _ in widths], x.dtype)

    def element(image: Index, *rest: Index) -> Expr:
        *cell, tap, part, channel = rest
        place = [
            expr.cast(n * stride, x.dtype) + reach.at(tap, a) + offsets.at(image, part, tap, a, *cell)
            for a, (n, stride) in enumerate(zip(cell, window.strides, strict=True))
        ]
        value = reduce(Expr.__add__, _weighted_corners(x, image, place, part * (channels // offset_group) + channel))
        return value * mask.at(image, part, tap, *cell) if mask else value

    sampled = compute((batch, *space, taps, offset_group, channels // offset_group), element)
    by_group = transpose(reshape(sampled, (batch, -1, taps, group, channels // group)), (0, 1, 3, 2, 4))
    weights = reshape(transpose(w, (*range(2, w.rank), 1, 0)), (*[1] * rank, -1, w.shape[0]))
    y = linear.conv(reshape(by_group, (batch, *space, -1)), weights, linear.window([1] * rank), [(0, 0)] * rank, group)
    return channels_first(biased(y, bias))


CONVERTERS: dict[str, Converter] = {"DeformConv": _deform_conv, "RoiAlign": _roi_align}
