"""Python's subscripts, and the strided slice by which TensorFlow and TFLite store them."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

from crosskern.errors import InputError
from crosskern.ir import kinds
from crosskern.ir.dtypes import INT64
from crosskern.ir.expr import const, select
from crosskern.ir.graph import Node
from crosskern.ir.symbolic import symbolic_value
from crosskern.ops.basic import apply, cast, constant, known_ints, length, reshape
from crosskern.ops.checks import reject_outside
from crosskern.ops.movement import from_the_start, pick, span, take

Subscript: TypeAlias = int | Node | slice | EllipsisType | None

_MAX_ENTRIES = 64


class SliceMasks(NamedTuple):
    """Bit `i` of each concerns entry `i` of a strided slice."""

    begin: int
    end: int
    ellipsis: int
    new_axis: int
    shrink_axis: int


def _entries(vector: Node) -> list[Node]:
    """Its scalars. Those that are constant stay so, even if it was joined from them and from data."""
    if vector.capacity > _MAX_ENTRIES:
        raise InputError(f"the bounds of a slice have an entry for each axis, so they cannot be {vector}")
    if isinstance(vector.kind, kinds.Concat):
        return [x for part in vector.operands for x in _entries(part)]
    return [pick(vector, constant(n), 0) for n in range(vector.size)]


def strided_slice(x: Node, bounds: Sequence[Node], masks: SliceMasks) -> Node:
    """TensorFlow's form of Python's subscripts, from their starts, stops and steps."""

    def entry(position: int, start: Node, stop: Node, step: Node) -> Subscript:
        has = {name for name, bits in masks._asdict().items() if bits >> position & 1}
        if has & {"ellipsis", "new_axis"}:
            return ... if "ellipsis" in has else None
        if "shrink_axis" in has:
            return start
        return slice(None if "begin" in has else start, None if "end" in has else stop, step)

    return subscript(x, [entry(n, *parts) for n, parts in enumerate(zip(*map(_entries, bounds), strict=True))])


def _fixed(bound: Any) -> Any:
    return known_ints(bound, "bounds")[0] if isinstance(bound, Node) else bound


def _is_data(bound: Any) -> bool:
    return isinstance(bound, Node) and bound.is_data and symbolic_value(bound) is None


def sized(part: slice, extent: int) -> slice:
    """Turns a slice's scalar tensors into sizes. If data gives one end of a forward slice, its length is open."""
    ends, step = [part.start, part.stop], _fixed(part.step)
    if sum(map(_is_data, ends)) == 1 and (step is None or step > 0):
        ends = [_clipped(end, extent) if _is_data(end) else end for end in ends]
    start, stop = map(_fixed, ends)
    return slice(start, stop, step)


def _clipped(end: Node, extent: int) -> int:
    if end.size != 1 or end.dtype.kind not in "iu":
        raise InputError(f"the end of a slice must be one integer, not {end}")
    return length(apply(lambda n: select(n < 0, n + const(extent, INT64), n), cast(end, INT64)), 0, extent)


def spans(x: Node, begin: Node, size: Node) -> list[slice]:
    """The bounds of TensorFlow's Slice along each axis. Data may give a size, which is then open."""

    def bounds(start: int, count: Node, extent: int) -> slice:
        if not _is_data(count):
            return span(start, known_ints(count, "size")[0], extent)
        rest = span(start, -1, extent).stop - start
        reject_outside(count, -1, rest, "the size of a slice")
        return slice(start, start + length(apply(lambda n: select(n < 0, const(rest, n.dtype), n), count), 0, rest))

    return [bounds(*row) for row in zip(known_ints(begin, "begin"), _entries(size), x.shape, strict=True)]


def subscript(x: Node, key: Sequence[Subscript]) -> Node:
    """`x[key]`. An index or a bound may be a scalar tensor, and data may give an index, or one end of a slice."""
    slices: dict[int, slice] = {}
    layout: list[int | None] = []  # the axis behind each of the result's, or None for a new one
    axis = 0
    for position, entry in enumerate(key):
        if entry is ...:
            later = sum(other is not None for other in key[position + 1 :])
            layout += range(axis, x.rank - later)
            axis = x.rank - later
            continue
        if entry is None:
            layout.append(None)
            continue
        if isinstance(entry, slice):
            slices[axis] = sized(entry, x.shape[axis])
            layout.append(axis)
        else:
            if isinstance(entry, Node) and entry.is_data:
                entry = length(from_the_start(entry, x.shape[axis]), 0, x.shape[axis] - 1)
            slices[axis] = slice(first := _fixed(entry), first + 1 or None)
        axis += 1
    part = take(x, slices)
    return reshape(part, [1 if a is None else part.shape[a] for a in [*layout, *range(axis, x.rank)]])
