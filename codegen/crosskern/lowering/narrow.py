"""Puts several neighbouring pixels into one vector, for a layer whose channels fill at most half of it."""

from dataclasses import replace

import numpy as np

from crosskern.ir.dtypes import Array
from crosskern.ir.expr import Expr, substitute, transform, walk
from crosskern.ir.index import Index, axis
from crosskern.lowering.contraction import Contraction
from crosskern.lowering.memory import address, as_view, stored


def widened_depthwise(c: Contraction, lanes: int) -> Contraction:
    """The data of neighbouring pixels must lie side by side, as it does with a stride of 1."""
    if not (count := _pixels(c, lanes)) or address(c.operands[0]).stride(c.rows) != c.channels.extent:
        return c
    assert c.weights is not None
    return _widened(c, count, c.taps, np.concatenate([c.weights] * count, len(c.outer)), shares_data=False)


def widened_product(c: Contraction, lanes: int) -> Contraction:
    """For integers only. The pixels share one longer run of taps, with weights of zero outside their own windows."""
    *taps, run = c.taps
    step = address(c.operands[0]).stride(c.rows)
    if not (count := _pixels(c, lanes)) or not step or not 0 < step <= run.extent:
        return c
    if address(c.operands[0]).stride(run) != 1:
        return c
    assert c.weights is not None
    others = [(0, 0)] * (c.weights.ndim - 1)
    moved = [np.pad(c.weights, [*others, (n * step, (count - 1 - n) * step)]) for n in range(count)]
    longer = axis(moved[0].shape[-1])
    return _widened(c, count, (*taps, longer), np.concatenate(moved, len(c.outer)), shares_data=True)


def _pixels(c: Contraction, lanes: int) -> int:
    """How many pixels fit a vector and divide the rows evenly, or 0 if no two do."""
    place, channels = address(c.destination), c.channels.extent
    if 2 * channels > lanes or place.stride(c.rows) != channels or c.weights is None or c.rows.symbols:
        return 0
    return next((n for n in range(lanes // channels, 1, -1) if c.rows.extent % n == 0), 0)


def _widened(c: Contraction, count: int, taps: tuple[Index, ...], weights: Array, shares_data: bool) -> Contraction:
    """Returns `c` itself if its epilogue reads something that would no longer be a whole vector."""
    width = c.channels.extent
    rows, channels = axis(c.rows.extent // count), axis(count * width)

    def repeated(e: Expr) -> Expr | None:
        if (
            e.axes == {c.channels}
            and not e.symbols
            and (view := as_view(e, [c.channels]))
            and view.buffer.space == "weights"
        ):
            return stored(np.tile(view.values, count)).at([channels])
        return None

    places: dict[Expr, Expr] = {c.rows: rows * count + channels // width, c.channels: channels % width}
    destination, value = substitute(c.destination, places), substitute(transform(c.value, repeated), places)
    data = substitute(c.operands[0], {c.rows: rows * count, c.taps[-1]: taps[-1]} if shares_data else places)
    if any(e.op == "load" and address(e).stride(channels) not in (0, 1) for e in walk(destination, value, data)):
        return c
    index = zip((*c.outer, channels, *taps), weights.shape, strict=True)
    weight = stored(weights).at([a if extent > 1 else axis(1) for a, extent in index])
    return replace(
        c, rows=rows, channels=channels, taps=taps, operands=(data, weight), destination=destination, value=value
    )
