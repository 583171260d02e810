"""ONNX's pooling and unpooling operators."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.model import Converter, require
from crosskern.importers.onnx.networks import Ints, padding
from crosskern.ir.define import window_index
from crosskern.ir.dtypes import INT64
from crosskern.ir.expr import Expr, call, fold, select
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, axes
from crosskern.ir.kinds import Window
from crosskern.ir.sizes import maximum
from crosskern.ops import indexing, linear, reductions
from crosskern.ops.basic import apply, broadcast, compute, constant, known_ints, power, reshape
from crosskern.ops.functions import is_nan
from crosskern.ops.movement import Pads, channels_first, channels_last, gather, pad, pick, unsqueeze


def _pool(
    op: str,
    x: Node,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    x, window = channels_last(x), linear.window(kernel_shape, strides, dilations)
    stated = padding(x, window, auto_pad, pads)
    widths = rounded_up(x, window, stated) if ceil_mode else stated
    if op != "mean":
        return channels_first(linear.pool(op, x, window, widths))
    if count_include_pad and max(window.dilations) > 1 and any(w > s for w, s in zip(widths, stated, strict=True)):
        raise InputError(
            "ONNX's own tests and ONNX Runtime disagree on dilations with ceil_mode and count_include_pad; "
            "pad the input instead of using ceil_mode"
        )
    return channels_first(linear.average_pool(x, window, widths, stated if count_include_pad else None))


def _lp_norm(x: Node, p: float, total: Callable[[Node], Node]) -> Node:
    return apply("pow", total(power(apply("abs", x), constant(p))), 1 / p)


def _lp_pool(
    x: Node,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    total = partial(_pool, "add", kernel_shape=kernel_shape, auto_pad=auto_pad, ceil_mode=ceil_mode)
    return _lp_norm(x, p, partial(total, dilations=dilations, pads=pads, strides=strides))


def rounded_up(x: Node, window: Window, pads: Pads) -> Pads:
    """Adds the padding that `ceil_mode` needs for a last, partial window, unless that would start beyond the input."""
    widths = []
    for extent, span, stride, (before, after) in zip(x.shape[1:-1], window.span, window.strides, pads, strict=True):
        last = -(-(before + extent + after - span) // stride) * stride
        if last >= before + extent:
            last -= stride
        widths.append((before, maximum(last + span - before - extent, 0)))
    return widths


def _max_pool(
    x: Node,
    *,
    output_count: int,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> list[Node]:
    require("storage_order", storage_order, 0, 1)
    x, window = channels_last(x), linear.window(kernel_shape, strides, dilations)
    stated = padding(x, window, auto_pad, pads)
    widths = rounded_up(x, window, stated) if ceil_mode else stated
    best = linear.pool("max", x, window, widths)
    if output_count == 1:
        return [channels_first(best)]
    batch, *space, channels = x.shape
    places = _first_places(x, best, window, widths)
    if storage_order:
        by_columns = np.arange(math.prod(space)).reshape(space[::-1]).T
        places = pick(constant(by_columns.ravel(), INT64), places, 0)
    planes = np.arange(batch * channels).reshape(batch, *[1] * len(space), channels) * math.prod(space)
    return [channels_first(best), channels_first(apply("add", places, constant(planes, INT64)))]


def _first_places(x: Node, best: Node, window: Window, pads: Pads) -> Node:
    """Returns the index, within its plane, at which each window's maximum first occurs."""
    count = math.prod(x.shape[1:-1])
    places = pad(constant(np.arange(count).reshape(x.shape[1:-1]), INT64), pads, count)
    x = pad(x, [(0, 0), *pads, (0, 0)])

    def element(*i: Index) -> Expr:
        taps = axes(window.size)
        cell = window_index(window, i[1:-1], taps)
        value = x.at(i[0], *cell, i[-1])
        return fold("min", select(call("equal", value, best.at(*i)) | is_nan(value), places.at(*cell), count), *taps)

    return compute(best.shape, element)


def _max_unpool(
    x: Node, indices: Node, shape: Node | None = None, *, kernel_shape: Ints, pads: Ints = (), strides: Ints = ()
) -> Node:
    window = linear.window(kernel_shape, strides)
    sides = zip(x.shape[2:], window.strides, window.span, padding(x, window, "NOTSET", pads), strict=True)
    inferred = [*x.shape[:2], *((n - 1) * stride + span - sum(widths) for n, stride, span, widths in sides)]
    full = known_ints(shape, "output_shape") if shape else inferred
    zeros = broadcast(constant(0, x.dtype), (math.prod(full), 1))
    targets = indexing.flat_positions([reshape(indices, [x.size])], zeros.shape[:1], wraps=False)
    return reshape(indexing.scatter(zeros, targets, reshape(x, (-1, 1))), full)


def _col2im(x: Node, image: Node, block: Node, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()) -> Node:
    space, window = (
        known_ints(image, "image_shape"),
        linear.window(known_ints(block, "block_shape"), strides, dilations),
    )
    widths = padding(x, window, "NOTSET", pads)
    sides = zip(space, widths, window.span, window.strides, strict=True)
    counts = [(extent + sum(both) - span) // stride + 1 for extent, both, span, stride in sides]
    taps = reshape(x, (x.shape[0], x.shape[1] // math.prod(window.size), math.prod(window.size), *counts))

    def placed(number: int, tap: Ints) -> Node:
        cells = unsqueeze(gather(taps, constant(number), 2), range(3, 2 * len(space) + 2, 2))
        spread = pad(cells, [(0, 0), (0, 0), *(gap for s in window.strides for gap in ((0, 0), (0, s - 1)))])
        spread = reshape(spread, (*taps.shape[:2], *np.multiply(counts, window.strides)))
        starts = [t * dilation - before for t, dilation, (before, _) in zip(tap, window.dilations, widths, strict=True)]
        ends = np.subtract(space, starts) - spread.shape[2:]
        return _shifted(spread, list(zip(starts, ends.tolist(), strict=True)))

    return reduce(partial(apply, "add"), (placed(*pair) for pair in enumerate(np.ndindex(window.size))))


def _shifted(x: Node, pads: Pads) -> Node:
    """Pads the spatial axes, and only then crops them, since a crop may be wider than `x`."""
    for limit in (max, min):
        x = pad(x, [(0, 0), (0, 0), *((limit(before, 0), limit(after, 0)) for before, after in pads)])
    return x


def _over_space(op: str, x: Node) -> Node:
    return reductions.reduce(op, x, range(2, x.rank))


CONVERTERS: dict[str, Converter] = {
    "AveragePool": partial(_pool, "mean"),
    "Col2Im": _col2im,
    "GlobalAveragePool": partial(_over_space, "mean"),
    "GlobalLpPool": lambda x, p=2: _lp_norm(x, p, partial(_over_space, "add")),
    "GlobalMaxPool": partial(_over_space, "max"),
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
