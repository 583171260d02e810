"""Operators that only move values."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import accumulate, chain
from typing import Any

import numpy as np

from crosskern.errors import InputError, NotSupported
from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import INT32, INT64
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, clamp
from crosskern.ir.sizes import OpenSize, agreed, highest, is_open, lowest, maximum, minimum
from crosskern.ir.symbolic import symbolic_value
from crosskern.ops.basic import (
    apply,
    as_axis,
    as_extent,
    as_shape,
    broadcast,
    cast,
    common_extent,
    compute,
    constant,
    counting,
    cut,
    reshape,
)
from crosskern.ops.checks import reject, reject_outside

Pads = Sequence[tuple[int, int]]


def transpose(x: Node, perm: Iterable[int]) -> Node:
    order = tuple(as_axis(axis, x.rank) for axis in perm)
    if sorted(order) != list(range(x.rank)):
        raise InputError(f"{list(order)} is not an order of {x.rank} axes")
    if isinstance(x.kind, kinds.Transpose):
        order, (x,) = tuple(x.kind.perm[axis] for axis in order), x.operands
    if order == tuple(range(x.rank)):
        return x
    return Node(kinds.Transpose(order), (x,), tuple(x.shape[axis] for axis in order), x.dtype)


def channels_last(x: Node) -> Node:
    return transpose(x, (0, *range(2, x.rank), 1))


def channels_first(x: Node) -> Node:
    return transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))


def matrix_transpose(x: Node) -> Node:
    return transpose(x, (*range(x.rank - 2), -1, -2))


def squeeze(x: Node, axes: Iterable[int] | None) -> Node:
    if axes is None and any(is_open(extent) and lowest(extent) <= 1 for extent in x.shape):
        raise OpenSize(f"it drops each axis of 1 from {list(x.shape)}, so its rank is open; give it the axes to drop")
    dropped = {a for a, n in enumerate(x.shape) if n == 1} if axes is None else {as_axis(a, x.rank) for a in axes}
    if any(agreed(x.shape[axis], 1) is None for axis in dropped):
        raise InputError(f"cannot squeeze axes {sorted(dropped)} of shape {list(x.shape)}")
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


def unsqueeze(x: Node, axes: Sequence[int]) -> Node:
    shape = list(x.shape)
    for axis in sorted(as_axis(axis, x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(x.rank) if axis != as_axis(source, x.rank)]
    order.insert(as_axis(destination, x.rank), as_axis(source, x.rank))
    return transpose(x, order)


def take(x: Node, slices: Mapping[int, slice]) -> Node:
    """Slices `x`, with a Python slice for each of some axes."""
    by_axis = {as_axis(axis, x.rank): part for axis, part in slices.items()}
    spans = [_positions(by_axis.get(axis, slice(None)), extent) for axis, extent in enumerate(x.shape)]
    if spans == [(0, 1, extent) for extent in x.shape]:
        return x
    starts, steps, shape = zip(*spans, strict=True)
    return Node(kinds.Slice(starts, steps), (x,), shape, x.dtype)


def _positions(part: slice, extent: int) -> tuple[int, int, int]:
    """The first position, the step and the count of a slice, by Python's rules."""
    if not is_open(extent, part.start, part.stop):
        span = range(extent)[part]
        return span.start if span else 0, span.step if len(span) > 1 else 1, len(span)
    step = 1 if part.step is None else int(part.step)
    ends = (0, extent) if step > 0 else (extent - 1, -1)
    low, high = ends if step > 0 else ends[::-1]
    start, stop = (
        end if given is None else minimum(maximum(given + extent if given < 0 else as_extent(given), low), high)
        for given, end in zip((part.start, part.stop), ends, strict=True)
    )
    return start, step, maximum(-((start - stop) // step), 0)


def as_slice(indices: range) -> slice:
    """Converts a range of indices. One that counts down to 0 stops below it, which a slice would take from the end."""
    return slice(indices.start, indices.stop if indices.stop >= 0 else None, indices.step)


def span(start: int, size: int, extent: int) -> slice:
    """The bounds of TensorFlow's Slice, where a size of -1 takes the rest."""
    stop = extent if size == -1 else start + size
    if is_open(start, size, extent) and highest(least := reduce(minimum, (start, stop - start, extent - stop))) >= 0:
        if lowest(least) < 0:
            reject(apply("less", constant(least), 0), f"a slice does not fit an axis of {extent}")
        count = maximum(stop - start, 0)
        start = maximum(minimum(start, extent - count), 0)
        return slice(start, start + count)
    if not 0 <= start <= stop <= extent:
        raise InputError(f"a slice from {start} to {stop} does not fit an axis of {extent}")
    return slice(start, stop)


def split(x: Node, axis: int, sizes: Sequence[int]) -> list[Node]:
    extent = x.shape[as_axis(axis, x.rank)]
    if any(size < 0 for size in sizes) or agreed(sum(sizes), extent) is None:
        raise InputError(f"cannot split {extent} values into parts of {list(sizes)}")
    return [take(x, {axis: slice(end - size, end)}) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def concat(parts: Sequence[Node], axis: int) -> Node:
    parts = [x for x in parts if x.size] or parts
    axis = as_axis(axis, parts[0].rank)
    is_alike = len({(x.dtype, x.rank) for x in parts}) == 1
    extents = zip(*(x.shape for x in parts), strict=True) if is_alike else ()
    shape: Any = tuple(sum(own) if a == axis else common_extent(own) for a, own in enumerate(extents))
    if not is_alike or None in shape:
        raise InputError(f"cannot join {', '.join(map(repr, parts))} along axis {axis}")
    parts = [cut(x, _replaced(shape, axis, [x.shape[axis]])) for x in parts]
    return parts[0] if len(parts) == 1 else Node(kinds.Concat(axis), tuple(parts), shape, parts[0].dtype)


def stack(parts: Sequence[Node], axis: int) -> Node:
    return concat([unsqueeze(x, [axis]) for x in parts], axis)


def pad(x: Node, pads: Pads, fill: Any = 0, mode: str = "constant") -> Node:
    """Pads with a (before, after) for each axis, where a negative width crops. The modes are NumPy's."""
    if len(pads) != x.rank:
        raise InputError(f"{len(pads)} pairs of pads do not fit a tensor of rank {x.rank}")
    shape = as_shape(extent + sum(widths) for extent, widths in zip(x.shape, pads, strict=True))
    crops = [[maximum(-as_extent(width), 0) for width in widths] for widths in pads]
    x = take(x, {a: slice(before, maximum(x.shape[a] - after, 0)) for a, (before, after) in enumerate(crops)})
    pads = [(maximum(as_extent(before), 0), maximum(as_extent(after), 0)) for before, after in pads]
    if mode != "constant":
        for axis, widths in enumerate(pads):
            x = _extended(x, axis, widths, mode) if any(widths) else x
        return x
    if not x.size:
        return broadcast(constant(fill, x.dtype), shape)
    starts, value = tuple(before for before, _ in pads), expr.const(fill, x.dtype)
    if shape == x.shape:
        return x
    if isinstance(x.kind, kinds.Pad) and x.kind.fill is value:
        starts, (x,) = tuple(a + b for a, b in zip(starts, x.kind.starts, strict=True)), x.operands
    return Node(kinds.Pad(starts, value), (x,), shape, x.dtype)


def _extended(x: Node, axis: int, widths: tuple[int, int], mode: str) -> Node:
    (before, after), extent = widths, x.shape[axis]
    if not is_open(extent, *widths):
        return gather(x, constant(np.pad(np.arange(extent), widths, mode)), axis)  # type: ignore[call-overload]
    if mode == "edge":
        return pick(x, apply("subtract", counting(before + extent + after, INT32), before), axis)
    skipped = int(mode == "reflect")
    if extent < maximum(before, after) + skipped:
        raise InputError(f"it pads an axis of {extent} by more than its length")
    mirror = x if mode == "wrap" else take(x, {axis: slice(None, None, -1)})
    first, last = slice(extent - skipped - before, extent - skipped), slice(skipped, skipped + after)
    return concat([take(mirror, {axis: first}), x, take(mirror, {axis: last})], axis)


def overwritten(x: Node, part: Node, axis: int, start: int) -> Node:
    """`x` with `part` in place of its elements from `start` on. A state or a loop does that without a copy."""
    return concat([take(x, {axis: slice(start)}), part, take(x, {axis: slice(start + part.shape[axis], None)})], axis)


def tile(x: Node, repeats: Sequence[int]) -> Node:
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = broadcast(unsqueeze(x, range(0, 2 * x.rank, 2)), [extent for pair in pairs for extent in pair])
    return reshape(spread, [count * extent for count, extent in pairs])


def repeat(x: Node, axis: int, count: int) -> Node:
    """Repeats each element `count` times along an axis, as `numpy.repeat` does."""
    shape = _replaced(x.shape, axis, [x.shape[axis] * count])
    return compute(shape, lambda *i: x.at(*_replaced(i, axis, [i[axis] // count])))


def gather(x: Node, indices: Node, axis: int, wraps: bool = True) -> Node:
    """`numpy.take`, with the indices that `from_the_start` accepts."""
    return pick(x, from_the_start(indices, x.shape[as_axis(axis, x.rank)], wraps), axis)


def gather_elements(x: Node, indices: Node, axis: int, wraps: bool = True) -> Node:
    """`numpy.take_along_axis`, with the indices that `from_the_start` accepts."""
    return pick_elements(x, from_the_start(indices, x.shape[as_axis(axis, x.rank)], wraps), axis)


def pick(x: Node, indices: Node, axis: int) -> Node:
    """`gather` for indices that need no check. Should one be out of range, it reads the nearer end of the axis."""
    axis = as_axis(axis, x.rank)
    shape = _replaced(x.shape, axis, indices.shape)
    if indices.size == 1 and (value := symbolic_value(indices)) is not None and is_open(value.item(), x.shape[axis]):
        position = maximum(minimum(value.item(), x.shape[axis] - 1), 0)
        if (row := take(x, {axis: slice(position, position + 1)})).shape[axis] == 1:
            return reshape(row, shape)
    if indices.is_static and indices.size and not is_open(x.shape[axis]):
        indices = constant(np.clip(static_value(indices).astype(INT64), 0, x.shape[axis] - 1), INT32)
        values = static_value(indices).ravel()
        first, step = int(values[0]), int(values[min(1, values.size - 1)] - values[0]) or 1
        evenly_spaced = range(first, first + step * values.size, step)
        if np.array_equal(values, first + step * np.arange(values.size)):
            return reshape(take(x, {axis: as_slice(evenly_spaced)}), shape)

    def element(*i: Index) -> expr.Expr:
        end = axis + indices.rank
        return x.at(*i[:axis], clamp(indices.at(*i[axis:end]), x.shape[axis]), *i[end:])

    return compute(shape, element)


def pick_elements(x: Node, indices: Node, axis: int) -> Node:
    """`gather_elements` for indices that need no check."""
    axis = as_axis(axis, x.rank)
    return compute(indices.shape, lambda *i: x.at(*_replaced(i, axis, [clamp(indices.at(*i), x.shape[axis])])))


def from_the_start(indices: Node, extent: int, wraps: bool = True) -> Node:
    """Normalises indices: a negative one counts from the end if the format `wraps`. Out of range is an error."""
    if indices.dtype.kind not in "iu":
        raise NotSupported(f"indices must be integers, not {indices.dtype}")
    least = -extent if wraps else 0
    if not indices.is_static or is_open(extent):
        reject_outside(indices, least, extent - 1, "an index")
        wide = cast(indices, INT64)
        return apply(lambda i: expr.select(i < 0, i + extent, i), wide) if wraps else wide
    values = static_value(indices).astype(INT64)
    if ((values < least) | (values >= extent)).any():
        raise InputError(f"indices from {values.min()} to {values.max()} do not fit an axis of {extent}")
    return constant(values % max(extent, 1), INT32)


def space_to_depth(x: Node, block: int) -> Node:
    """Moves blocks of pixels into the channels, which are last, in the order row, column, channel."""
    n, h, w, c = x.shape
    blocks = transpose(reshape(x, (n, h // block, block, w // block, block, c)), (0, 1, 3, 2, 4, 5))
    return reshape(blocks, (n, h // block, w // block, block * block * c))


def depth_to_space(x: Node, block: int, channel_major: bool = False) -> Node:
    """The inverse of `space_to_depth`; `channel_major` is the order of PyTorch's pixel shuffle."""
    n, h, w, _ = x.shape
    if channel_major:
        blocks = transpose(reshape(x, (n, h, w, -1, block, block)), (0, 1, 4, 2, 5, 3))
    else:
        blocks = transpose(reshape(x, (n, h, w, block, block, -1)), (0, 1, 3, 2, 4, 5))
    return reshape(blocks, (n, h * block, w * block, -1))


def space_to_batch(x: Node, block: Sequence[int], pads: Pads) -> Node:
    count = len(block)
    x = pad(x, [(0, 0), *pads, *[(0, 0)] * (x.rank - count - 1)])
    space, rest = [x.shape[axis + 1] // side for axis, side in enumerate(block)], x.shape[count + 1 :]
    cells = reshape(x, (x.shape[0], *chain(*zip(space, block, strict=True)), -1))
    by_phase = transpose(cells, (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)))
    return reshape(by_phase, (-1, *space, *rest))


def batch_to_space(x: Node, block: Sequence[int], crops: Pads) -> Node:
    count = len(block)
    space, rest = x.shape[1 : count + 1], x.shape[count + 1 :]
    by_phase = reshape(x, (*block, -1, *space, math.prod(rest)))
    cells = transpose(by_phase, (count, *chain(*((count + 1 + axis, axis) for axis in range(count))), -1))
    whole = reshape(cells, (-1, *np.multiply(space, block), *rest))
    return pad(whole, [(0, 0), *((-before, -after) for before, after in crops), *[(0, 0)] * len(rest)])


def _replaced(items: Sequence[Any], position: int, new: Iterable[Any]) -> tuple[Any, ...]:
    return (*items[:position], *new, *items[position + 1 :])
