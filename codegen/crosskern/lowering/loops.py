"""The loop generator: any expression as a loop nest, vectorised along the axis where that is cheapest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from crosskern.ir.dtypes import LANE_TYPES
from crosskern.ir.expr import Expr, operand, substitute, walk
from crosskern.ir.index import Index, axes, axis
from crosskern.ir.scalars import SCALAR_OPS
from crosskern.lowering.axes import merge_axes, reorder_extremes, split_axes
from crosskern.lowering.codes import with_packing
from crosskern.lowering.memory import View, address
from crosskern.lowering.plan import Loop, Nest, TileKernel
from crosskern.targets import Target

Fill: TypeAlias = tuple[View, Callable[[Sequence[Index]], Expr]]  # a place, and the value of each of its elements

_MAX_PACKED = 60  # operations


def loop_nest(
    view: View, element: Callable[[Sequence[Index]], Expr], target: Target, row_axis: int | None = None
) -> Nest | None:
    """The loops that fill a view, or None if its elements are in place already. `row_axis` stays a loop of its own."""
    index = axes(view.shape)
    row = None if row_axis is None else index[row_axis]
    nest = nest_over([a for a in index if a is not row], view.at(index), element(index), target)
    return replace(nest, loops=(Loop(row), *nest.loops), row=row) if nest and row is not None else nest


def nest_over(index: Sequence[Index], destination: Expr, value: Expr, target: Target) -> Nest | None:
    """The loops over these axes. The expressions may have others, which belong to loops around them."""
    outer, exprs = merge_axes(*split_axes(index, [destination, reorder_extremes(value)]))
    destination, value = exprs
    if same_place(destination, value):
        return None
    parts = list(walk(*exprs))
    if nest := _transposing(outer, destination, value, parts, target):
        return nest
    reduced = [e.args[1] for e in parts if e.op == "reduce" and e.args[1] in e.args[0].axes]
    candidates = [a for a in (*reversed(outer), *reduced) if isinstance(a, Index) and _runs_along(a, parts)]
    lane = (
        min([*candidates, None], key=lambda lane: _cost(parts, outer, lane, target.lanes)) if target.lanes > 1 else None
    )
    if target.is_microcontroller and target.lanes == 1 and outer and _only_moves(destination, value, outer[-1]):
        lane = outer[-1]  # a register holds several such elements
    is_move = lane is not None and not target.has_hvx and _only_moves(destination, value, lane)
    if lane is not None and not is_move and (nest := _packing(outer, destination, value, lane, parts, target)):
        return nest
    tile = target.lanes * (4 // value.dtype.itemsize if is_move else 1)
    return Nest(tuple(Loop(a, tile if a is lane else None) for a in outer), destination, value, lane, is_move=is_move)


def _packing(
    outer: Sequence[Index], destination: Expr, value: Expr, lane: Index, parts: Sequence[Expr], target: Target
) -> Nest | None:
    """Several vectors at a time, where their results are packed into one and the code for them stays short."""
    length = 4 * target.lanes // destination.dtype.itemsize
    if not outer or lane is not outer[-1] or lane.extent < 2 * target.lanes or any(e.op == "reduce" for e in parts):
        return None
    row = axis(1)
    loops = *map(Loop, outer[:-1]), Loop(row, 1), Loop(lane, length)
    nest = Nest(loops, destination, value, lane, TileKernel("blank", "codes.h", (), (), (row,), (row,), ()))
    is_worthwhile = len(parts) <= _MAX_PACKED and math.prod(a.extent for a in outer) >= 16 * length
    return packed if is_worthwhile and (packed := with_packing(nest, target)).packing else None


def _only_moves(destination: Expr, value: Expr, lane: Index) -> bool:
    is_dense = all(e.op == "const" or (e.op == "load" and address(e).stride(lane) == 1) for e in (destination, value))
    return is_dense and value.dtype.kind in "iu" and value.dtype.itemsize < 4 and value.dtype == destination.dtype


def _transposing(
    outer: Sequence[Index], destination: Expr, value: Expr, parts: Sequence[Expr], target: Target
) -> Nest | None:
    """Square tiles, where one operand is dense along another axis than the destination is."""

    def dense_axis(access: Expr) -> Index | None:
        return next((a for a in outer if address(access).stride(a) == 1), None)

    lane = dense_axis(destination)
    if lane is None or not 1 < target.lanes <= 2 * lane.extent or target.has_hvx or not _runs_along(lane, parts):
        return None
    across = [e for e in parts if e.op == "load" and address(e).stride(lane) not in (0, 1)]
    if len(across) != 1 or any(e.op == "reduce" for e in parts) or (rows := dense_axis(source := across[0])) is None:
        return None
    stride = str(address(source).stride(lane))
    kernel = TileKernel("transposed", "transposed.h", (stride,), (source,), (rows,), (rows,), (source,))
    loops = *(Loop(a) for a in outer if a not in (rows, lane)), Loop(rows, target.lanes), Loop(lane, target.lanes)
    return Nest(loops, destination, substitute(value, {source: operand(None, source.dtype)}), lane, kernel)


def same_place(a: Expr, b: Expr) -> bool:
    if b.op != "load" or a.value is not b.value:
        return False
    difference = address(a) - address(b)
    return difference.low == difference.high == 0


def has_vector_form(e: Expr) -> bool:
    """Whether this one operation, which is not a load, can work on vectors."""
    name = e.value if e.op == "reduce" else e.op
    if name in SCALAR_OPS:
        return e.args[0].dtype in SCALAR_OPS[name].vector
    return all(part.dtype in LANE_TYPES for part in (e, *e.args))


def _runs_along(lane: Index, parts: Sequence[Expr]) -> bool:
    for e in parts:
        if isinstance(e, Index) or not any(lane in arg.axes for arg in e.args):
            continue
        if e.op == "load":
            fits = e.dtype in LANE_TYPES and address(e).stride(lane) is not None
        else:  # there is no vector of the positions themselves
            values = e.args[:1] if e.op == "reduce" else e.args
            fits = has_vector_form(e) and not any(isinstance(arg, Index) and lane in arg.axes for arg in values)
        if not fits:
            return False
    return not (isinstance(parts[-1], Index) and lane in parts[-1].axes)


def instructions(nest: Nest, lanes: int) -> float:
    """Estimates the instructions that a nest executes, without those of its kernel."""
    return _cost(list(walk(nest.destination, nest.value)), [loop.axis for loop in nest.loops], nest.lane, lanes)


def _cost(parts: Sequence[Expr], outer: Sequence[Index], lane: Index | None, lanes: int) -> float:
    """Roughly the instructions that the nest executes."""
    total = 0.0
    for e in parts:
        each = (
            SCALAR_OPS[e.op].cost
            if e.op in SCALAR_OPS
            else 0
            if e.op in ("const", "axis", "affine", "size", "open")
            else 1
        )
        if lane is not None and e.op == "load" and (stride := address(e).stride(lane)) not in (0, 1):
            each = 3 if stride == 2 else 2 * min(lanes, lane.extent)
        elif e.op == "reduce" and e.args[1] is lane:
            each = lanes
        loops: set[Index] = {*outer, *e.axes}  # type: ignore[arg-type]
        total += each * math.prod(-(-a.extent // lanes) if a is lane else a.extent for a in loops)
    return total
