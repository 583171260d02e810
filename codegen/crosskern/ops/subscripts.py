"""Python's subscripts, and the strided slice by which TensorFlow and TFLite store them."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

from crosskern.ir import kinds
from crosskern.ir.graph import Node
from crosskern.ops.basic import constant, known_ints, length, reshape
from crosskern.ops.movement import from_the_start, pick, take

Subscript: TypeAlias = int | Node | slice | EllipsisType | None


class SliceMasks(NamedTuple):
    """Bit `i` of each concerns entry `i` of a strided slice."""

    begin: int
    end: int
    ellipsis: int
    new_axis: int
    shrink_axis: int


def _entries(vector: Node) -> list[Node]:
    """Its scalars. Those that are constant stay so, even if it was joined from them and from data."""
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


def subscript(x: Node, key: Sequence[Subscript]) -> Node:
    """`x[key]`. An index or a bound may be a scalar tensor, and data may give an index."""

    def fixed(bound: Any) -> Any:
        return known_ints(bound, "bounds")[0] if isinstance(bound, Node) else bound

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
            slices[axis] = slice(*map(fixed, (entry.start, entry.stop, entry.step)))
            layout.append(axis)
        else:
            if isinstance(entry, Node) and entry.is_data:
                entry = length(from_the_start(entry, x.shape[axis]), 0, x.shape[axis] - 1)
            slices[axis] = slice(first := fixed(entry), first + 1 or None)
        axis += 1
    part = take(x, slices)
    return reshape(part, [1 if a is None else part.shape[a] for a in [*layout, *range(axis, x.rank)]])
