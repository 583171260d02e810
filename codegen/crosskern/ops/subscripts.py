"""The strided slice of TensorFlow and TFLite."""

from collections.abc import Sequence
from typing import NamedTuple

from crosskern.ir import kinds
from crosskern.ir.graph import Node
from crosskern.ops.basic import constant, known_ints, length, reshape
from crosskern.ops.movement import from_the_start, pick, take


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
    """TensorFlow's form of Python's subscripts, from their starts, stops and steps. Data may give a plain index."""

    def fixed(bound: Node) -> int:
        return known_ints(bound, "bounds")[0]

    begin, end, steps = map(_entries, bounds)
    slices: dict[int, slice] = {}
    layout: list[int | None] = []  # the axis behind each of the result's, or None for a new one
    axis = 0
    for position, (start, stop, step) in enumerate(zip(begin, end, steps, strict=True)):
        has = {name for name, bits in masks._asdict().items() if bits >> position & 1}
        if "ellipsis" in has:
            later = sum(not masks.new_axis >> p & 1 for p in range(position + 1, len(begin)))
            layout += range(axis, x.rank - later)
            axis = x.rank - later
            continue
        if "new_axis" in has:
            layout.append(None)
            continue
        if "shrink_axis" in has:
            extent = x.shape[axis]
            first = length(from_the_start(start, extent), 0, extent - 1) if start.is_data else fixed(start)
            slices[axis] = slice(first, first + 1 or None)
        else:
            slices[axis] = slice(
                None if "begin" in has else fixed(start), None if "end" in has else fixed(stop), fixed(step)
            )
            layout.append(axis)
        axis += 1
    part = take(x, slices)
    return reshape(part, [1 if a is None else part.shape[a] for a in [*layout, *range(axis, x.rank)]])
