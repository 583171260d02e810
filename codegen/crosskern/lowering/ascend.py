"""For Ascend 910B: which nests become kernels, on which unit, and with which tiles. `emit/mlir.py` writes them.

A kernel is for the cube unit or for the vector unit, never both, so it needs no workspace and no signals between cores.
A nest's tiled loops come last: rows, and then lanes. Every tile is whole, since the last one overlaps its neighbour.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.define import element
from crosskern.ir.dtypes import FLOAT32, INT8, INT16, INT32, INT64, Array
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr, fold, walk
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, axes, axis
from crosskern.lowering.arena import aligned
from crosskern.lowering.ascend_ops import expanded, lookup_of, missing, values
from crosskern.lowering.axes import merge_axes, split_axes
from crosskern.lowering.contraction import Site, derived, is_depthwise
from crosskern.lowering.loops import same_place
from crosskern.lowering.memory import View, address
from crosskern.lowering.plan import Loop, Nest

CORES = {"cube": 20, "vector": 40}  # of the smallest 910B

_CUBE_TILE = 128  # rows and columns: their sums take half of L0C's 128 KiB
_CUBE_DEPTH = 512  # bytes of a row: the two operands, each buffered twice, take half of L1's 512 KiB
_UNIFIED_BUFFER = 160 * 1024  # bytes, of 192 KiB
_BLOCK = 32  # bytes: a row in that buffer starts on a block, and so does each element that is not beside the last
_TILE_COST = 2048  # of starting a tile, as so many bytes of work
_TEMPORARIES = {"tanh": 8, "erf": 8, "log": 2, "max": 4, "min": 4, "at_least": 4, "at_most": 4}  # of the compiler's
_MAX_PARTS = 3  # enough for uint8 weights less their zero point


def takes_weights(weights: Array) -> bool:
    """Whether they are the sum of a few int8 tensors, which the cube unit multiplies one after another."""
    return _parts(weights) <= _MAX_PARTS


def _parts(weights: Array) -> int:
    return max(-(-int(weights.max()) // 127), -(int(weights.min()) // 128), 1)


def _as_bytes(weights: Array) -> Array:
    sums = [np.clip(weights, -128 * n, 127 * n) for n in range(_parts(weights) + 1)]
    return np.diff(sums, axis=0).astype(INT8)


def layer(site: Site) -> Callable[[Sequence[Index]], Expr]:
    """Returns the elements of a convolution, a pooling or a matrix product, with its operands dense in memory."""
    node, x, w = site.node, site.node.operands[0], site.node.operands[-1]
    views, part = {y: site.view(y, 1) for y in node.operands}, []
    is_fitted = (x.dtype, w.dtype) == (INT8, INT16) and isinstance(w.kind, kinds.Const) and not is_depthwise(node)
    if is_fitted and takes_weights(weights := static_value(w)):
        part = [axis(_parts(weights))]
        views[w] = derived(views[w], "parts", (part[0].extent, *w.shape), INT8, _as_bytes)

    def read(y: Node, index: Sequence[Index]) -> Expr:
        return views[y].at(index if y is x else [*part, *index])

    return lambda index: fold("add", element(node, index, read), *part)


def kernel_nest(view: View, elements: Callable[[Sequence[Index]], Expr], is_alone: bool) -> Nest | str | None:
    """The nest that fills a view in a kernel, or the reason that there is none. None if it is filled already.

    Only a nest that is alone in its kernel can be for the cube unit.
    """
    if not view.shape:  # as are the verdicts and the sizes that the host reads
        return "it computes a single value"
    index = axes(view.shape)
    exprs = view.at(index), elements(index)
    if any(e.symbols for e in (*index, *exprs)):
        return "its sizes or addresses change from run to run"
    outer, (destination, value) = merge_axes(*split_axes(index, exprs))
    if same_place(destination, value) or not all(view.shape):
        return None
    if any(isinstance(e, Index) and not e.extent for e in walk(value)):
        return "it reduces no elements"
    if value.op == "reduce":
        term, reduced = reduction(value)
        reduced, (term,) = merge_axes(*split_axes(reduced, [term]))
        value = fold(value.value, term, *reduced)
    if is_alone and (nest := _cube_nest(outer, destination, value)):
        return nest
    value = expanded(value)
    return missing(destination) or missing(value) or _vector_nest(outer or [axis(1)], destination, value)


def reduction(value: Expr) -> tuple[Expr, list[Index]]:
    """The term inside reductions by one operation, and their axes from the outermost on."""
    term, reduced = value, list[Index]()
    while term.op == "reduce" and term.value == value.value and isinstance(along := term.args[1], Index):
        term, reduced = term.args[0], [*reduced, along]
    return term, reduced


def factors(term: Expr) -> tuple[Expr, ...]:
    """The operands of a product, as they are before they are widened."""
    return tuple(x.args[0] if x.op == "cast" else x for x in term.args) if term.op == "multiply" else ()


def stride(access: Expr, along: Index) -> int:
    return address(access).terms.get(along, 0)


def _tile(along: Index, most: int) -> Loop:
    """Tiles of equal size, which overlap as little as they can."""
    return Loop(along, -(-along.extent // -(-along.extent // most)))


def trips(loop: Loop) -> int:
    return -(-loop.axis.extent // (loop.tile or 1))


def _cube_nest(outer: Sequence[Index], destination: Expr, value: Expr) -> Nest | None:
    """A sum of products of two matrices. Of a convolution, the data's rows are windows, and may overlap."""
    term, reduced = reduction(value)
    loads = factors(term)
    if not (reduced and outer and value.value == "add" and loads and all(x.op == "load" for x in loads)):
        return None
    (x, w), depth, columns = loads, reduced[-1], outer[-1]
    if (x.dtype, w.dtype, term.dtype) not in ((FLOAT32,) * 3, (INT8, INT8, INT32)):
        return None
    if any(missing(e) or lookup_of(e) is not None for e in (x, w, destination)):
        return None
    is_dense = stride(w, columns) == stride(destination, columns) == 1 and not stride(x, columns)
    if not (is_dense and stride(w, depth)):
        return None
    if stride(x, depth) != 1:
        depth = axis(1)
        value = fold("add", term, *reduced, depth)
    rows = max((a for a in outer if stride(x, a) and not stride(w, a)), key=lambda a: a.extent, default=axis(1))
    loops = *(Loop(a) for a in outer[:-1] if a is not rows), _tile(rows, _CUBE_TILE), _tile(columns, _CUBE_TILE)
    run = Loop(depth, min(depth.extent, _CUBE_DEPTH // x.dtype.itemsize))
    return Nest(loops, destination, value, columns, run=run, is_product=True)


def _vector_nest(outer: Sequence[Index], destination: Expr, value: Expr) -> Nest | str:
    """Tries the lanes along each axis of the result, and along the last that is reduced."""
    parts, reduced = values(value), reduction(value)[1]
    accesses = [destination, *(e for e in parts if e.op == "load")]
    is_plain_reduction = reduced and value.dtype in (FLOAT32, INT32)
    tensors = 3 + sum(_TEMPORARIES.get(e.op, 1) * (2 if e.dtype == INT64 else 1) for e in parts)
    options: list[tuple[int, Nest]] = []
    for lane, rows in product([*reversed(outer), *(reduced[-1:] if is_plain_reduction else ())], [*outer, None]):
        width = 4 if all(stride(e, lane) <= 1 for e in accesses) else _BLOCK
        room = _UNIFIED_BUFFER // (tensors * width) // _BLOCK * _BLOCK  # elements
        if rows is lane or not room:
            continue
        lanes = _tile(lane, room)
        assert lanes.tile
        row_size, height = aligned(lanes.tile, _BLOCK), 1
        if rows is not None:
            # One transfer takes only rows that rise without overlapping.
            if any(0 < stride(e, rows) < stride(e, lane) * lanes.tile for e in accesses):
                continue
            height = _most_rows(room // row_size, row_size, destination)
        tiled = [_tile(rows, height)] if rows is not None and height > 1 else []
        plain = [Loop(a) for a in outer if a is not lane and not (tiled and a is rows)]
        if lane in outer:
            nest = Nest((*plain, *tiled, lanes), destination, value, lane)
        else:
            nest = Nest((*plain, *(tiled or [Loop(axis(1), 1)])), destination, value, lane, run=lanes)
        count = math.prod(map(trips, (*plain, *tiled, lanes, *(Loop(a) for a in reduced if a is not lane))))
        options.append((count * (_TILE_COST + width * row_size * math.prod(x.tile or 1 for x in tiled)), nest))
    return min(options, key=lambda option: option[0])[1] if options else "it is too long for the unified buffer"


def _most_rows(fitting: int, row_size: int, destination: Expr) -> int:
    """The compiler narrows integers by transposing squares of 32, and so fills the tile up to whole squares."""
    if destination.dtype.itemsize == 4 or 3 * 4 * _BLOCK * row_size <= _UNIFIED_BUFFER // 4:
        return fitting
    return fitting // _BLOCK * _BLOCK
