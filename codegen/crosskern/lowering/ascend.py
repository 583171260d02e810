"""For Ascend 910B: which nests become kernels, on which unit, and with which tiles. `emit/mlir.py` writes them.

A kernel is for the cube unit or for the vector unit, never both, so it needs no workspace and no signals between cores.
A nest's tiled loops come last: rows, and then lanes. Every tile is whole, since the last one overlaps its neighbour.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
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
from crosskern.lowering.loops import Fill, same_place
from crosskern.lowering.memory import View, address
from crosskern.lowering.plan import Loop, Nest
from crosskern.lowering.work import multiply_accumulates
from crosskern.ops.basic import apply
from crosskern.ops.movement import take

CORES = {"cube": 20, "vector": 40}  # of the smallest 910B

_CUBE_TILE = 128  # rows and columns: their sums take half of L0C's 128 KiB
_CUBE_DEPTH = 512  # bytes of a row: the two operands, each buffered twice, take half of L1's 512 KiB
_UNIFIED_BUFFER, _SPARE = 144 * 1024, 48 * 1024  # bytes: for a tile's tensors, and for what the compiler adds
_BLOCK = 32  # bytes: a row in that buffer starts on a block
_TILE_COST = 2048  # of starting a tile, as so many bytes of work
_TEMPORARIES = {
    "reduce": 3,
    "tanh": 8,
    "erf": 8,
    "log": 2,
    "max": 4,
    "min": 4,
    "at_least": 4,
    "at_most": 4,
}  # of the compiler's
_LONG_SUM, _PIECE = 16384, 4096  # products
_MAX_OPERANDS = 64
_MAX_PARTS = 3  # enough for uint8 weights less their zero point


def takes_weights(weights: Array) -> bool:
    """Whether they are the sum of a few int8 tensors, which the cube unit multiplies one after another."""
    return _parts(weights) <= _MAX_PARTS


def _parts(weights: Array) -> int:
    return max(-(-int(weights.max()) // 127), -(int(weights.min()) // 128), 1)


def _as_bytes(weights: Array) -> Array:
    sums = [np.clip(weights, -128 * n, 127 * n) for n in range(_parts(weights) + 1)]
    return np.diff(sums, axis=0).astype(INT8)


def in_pieces(layer: Node) -> Node | None:
    """The cube unit adds each product to one running sum. So a long float product becomes a sum of shorter ones."""
    (x, w), is_grouped = layer.operands, isinstance(layer.kind, kinds.Conv) and layer.kind.groups > 1
    if is_grouped or layer.symbols or x.symbols or not layer.size:
        return None
    if (depth := multiply_accumulates(layer) // layer.size) <= _LONG_SUM:
        return None
    channels = x.shape[-1]
    step = max(channels * _PIECE // depth, 1)
    runs = [slice(start, start + step) for start in range(0, channels, step)]
    pieces = [layer.with_operands([take(x, {-1: run}), take(w, {-2: run})]) for run in runs]
    return reduce(partial(apply, "add"), pieces) if len(pieces) > 1 else None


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


def kernel_nests(fills: Sequence[Fill]) -> list[Nest] | str:
    """The nests of one kernel that makes all the fills, or the reason that there can be no such kernel."""
    made = [_nest(*fill, may_multiply=len(fills) == 1) for fill in fills]
    if reasons := [x for x in made if isinstance(x, str)]:
        return reasons[0]
    nests = [x for x in made if isinstance(x, Nest)]
    buffers = {e.value for nest in nests for e in (nest.destination, *nest.reads)}
    return nests if len(buffers) <= _MAX_OPERANDS else "it has too many operands for one launch"


def _nest(view: View, elements: Callable[[Sequence[Index]], Expr], may_multiply: bool) -> Nest | str | None:
    """Returns None if the view is filled already."""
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
    if may_multiply and (nest := _cube_nest(outer, destination, value)):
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
    tensors = 3 + sum(_TEMPORARIES.get(e.op, 1) * (2 if e.dtype == INT64 else 1) for e in parts)
    folded = reduced[-1:] if value.dtype in (FLOAT32, INT32) else []
    options: list[tuple[int, Nest]] = []
    for lane, rows in product([*reversed(outer), *folded], [*outer, None]):
        width, granule = _element_layout(accesses, lane)
        room = _UNIFIED_BUFFER // (tensors * width) // granule * granule  # elements
        if rows is lane or not room:
            continue
        lanes = _tile(lane, room)
        assert lanes.tile
        row_size, tiled = aligned(lanes.tile, granule), []
        if rows is not None and _stacks(accesses, rows, lanes) and room >= 2 * row_size:
            tiled = [_tile(rows, room // row_size)]
        plain = [Loop(a) for a in outer if a is not lane and not (tiled and a is rows)]
        if lane in outer:
            nest = Nest((*plain, *tiled, lanes), destination, value, lane)
        else:
            nest = Nest((*plain, *(tiled or [Loop(axis(1), 1)])), destination, value, lane, run=lanes)
        count = math.prod(map(trips, (*plain, *tiled, lanes, *(Loop(a) for a in reduced if a is not lane))))
        options.append((count * (_TILE_COST + width * row_size * math.prod(x.tile or 1 for x in tiled)), nest))
    return min(options, key=lambda option: option[0])[1] if options else "it is too long for the unified buffer"


def _element_layout(accesses: Sequence[Expr], lane: Index) -> tuple[int, int]:
    """The bytes that an element of a tensor may take in the unified buffer, and the elements that a row rounds up to.

    An element that is not beside the last gets a block of its own, which then widens with it.
    """
    if all(stride(e, lane) <= 1 for e in accesses):
        return 4, _BLOCK
    return 4 * _BLOCK // min(e.dtype.itemsize for e in accesses), 1


def _stacks(accesses: Sequence[Expr], rows: Index, lanes: Loop) -> bool:
    """Whether a tile may have several rows.

    One transfer takes only rows that rise without overlapping. And the compiler narrows integers by transposing
    squares of 32, for which it fills a few tensors up to 32 rows.
    """
    length, (destination, *_) = lanes.tile or 1, accesses
    if any(0 < stride(e, rows) < stride(e, lanes.axis) * length for e in accesses):
        return False
    width = _element_layout(accesses, lanes.axis)[0]
    return destination.dtype.itemsize == 4 or 3 * _BLOCK * width * aligned(length, _BLOCK) <= _SPARE
