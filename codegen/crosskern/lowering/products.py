"""The nests of matrix products and dense convolutions, once they are a `Contraction`."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from crosskern.ir.dtypes import Array, DType
from crosskern.ir.expr import Expr, load, substitute, walk
from crosskern.ir.index import as_index, axis
from crosskern.lowering.arena import aligned
from crosskern.lowering.contraction import Contraction
from crosskern.lowering.memory import address, stored
from crosskern.lowering.plan import Loop, Nest
from crosskern.lowering.tiles import CACHE, dot_cycles, dot_tile, inner_cycles, paired_tile
from crosskern.targets import Multiplier, Target

FEW_ROWS = 2
_MAX_INNER_DEPTH = 16384  # a longer sum needs the blocks of `dot` to stay accurate
_STREAMS = 4
_MIN_STREAMED_DEPTH, _MAX_STREAMED_DEPTH = 64, 2048  # dot.h takes a longer sum in blocks
_WORTHWHILE = 0.95  # of the cycles of `dot`
_MAX_FETCHED = 12  # elements for each tap
_FETCHING_TILES = 6


def float_product(c: Contraction, target: Target, usual_rows: int | None = None) -> Nest:
    """The kernels round differently. So where the rows depend on the threads, `usual_rows` decide among them."""
    rows, channels = usual_rows or c.rows.extent, c.channels.extent
    if c.taps[-1].symbols:
        return c.nest("open_dot", "open_dot.h", dot_tile(rows, channels, c.depth, target, target.floats))
    plain = dot_cycles(rows, channels, c.depth, target, target.floats)
    has_dense_runs, run = _has_dense_runs(c), c.taps[-1].extent
    paired_rows, paired = paired_tile(rows, channels, c.depth, run, target) if has_dense_runs else (0, math.inf)
    is_narrow = has_dense_runs and channels < target.lanes
    if is_narrow and inner_cycles(rows, channels, c.depth, run, target) < min(plain, paired):
        return _inner(c, target)
    if paired < _WORTHWHILE * plain:
        tile = min(paired_rows, c.rows.extent), aligned(channels, target.lanes)
        c = c.packed(aligned(channels, target.lanes // 2), 2).biased()
        return _with_prefetches(c, c.nest("dot", "dot.h", tile, "Paired"), tile)
    tile = dot_tile(c.rows.extent, channels, c.depth, target, target.floats)
    c = c.packed(tile[1]).biased()
    if rows == 1 and target.lanes > 8:  # narrower vectors lose by it
        c = _in_streams(c)
    nest = c.nest("dot", "dot.h", tile, "Packed" if c.is_packed else "Exact")
    if target.is_microcontroller:
        return nest
    blocks, tiles = c.row_blocks(tile[0])
    if blocks and c.threads == 1 and nest.loops[0].axis is c.channels:
        nest = replace(nest, loops=(*blocks, nest.loops[0], tiles))
    return _with_prefetches(c, nest, tile)


def _in_streams(c: Contraction) -> Contraction:
    """A single row waits for its weights, which arrive sooner if the sum reads from several places at once."""
    *taps, run = c.taps
    if run.extent % _STREAMS or not _MIN_STREAMED_DEPTH <= c.depth <= _MAX_STREAMED_DEPTH:
        return c
    along, stream = axis(run.extent // _STREAMS), axis(_STREAMS)
    operands = tuple(substitute(operand, {run: along + stream * along.extent}) for operand in c.operands)
    return replace(c, taps=(*taps, along, stream), operands=operands)


def _with_prefetches(c: Contraction, nest: Nest, tile: tuple[int, int]) -> Nest:
    """Each tile that uses a block of weights or data fetches a part of the next block."""
    assert nest.kernel
    data, weights, *_ = nest.kernel.operands
    if inner := nest.loops[[loop.axis for loop in nest.loops].index(c.channels) + 1 :]:
        return fetching(c, nest, weights, c.depth * tile[1] if c.is_packed else 0, inner)
    steps = address(c.operands[0]).terms
    block = tile[0] * steps.get(c.rows, 0) if _is_too_large_for_cache(data) else 0
    skip = sum(steps.get(tap, 0) * (tap.extent - 1) for tap in c.taps[:-1])  # only a window's last row is new
    return fetching(c, nest, load(data.value, data.dtype, [address(data) + skip]), block, nest.loops[-1:])


def fetching(c: Contraction, nest: Nest, source: Expr, block: int, inner: Sequence[Loop]) -> Nest:
    """The tiles of the `inner` loops read so many elements from `source` on, and between them fetch the next ones.

    Each also fetches what its epilogue will touch of tensors that are too large for the cache.
    """
    assert nest.kernel
    turn = as_index(0)
    for loop in inner:
        trips = -(-loop.axis.extent // (loop.tile or 1))
        turn = turn * trips + loop.axis // (loop.tile or 1)
    if turn.symbols or inner[-1].share:  # the first tiles fetch it all, since there may be no others
        turn %= min(_FETCHING_TILES, turn.extent)
    own = -(-block // turn.extent)
    first = load(source.value, source.dtype, [address(source) + turn * own + block])
    far = (e for e in walk(c.destination, c.value) if e.op == "load" and _is_too_large_for_cache(e))
    fetched = tuple(e for e in far if address(e).stride(c.channels) == 1 and address(e).stride(c.rows))
    ahead = (own, first) if 0 < own <= _MAX_FETCHED * c.depth else None
    return replace(nest, kernel=replace(nest.kernel, fetched=fetched, ahead=ahead))


def _is_too_large_for_cache(access: Expr) -> bool:
    return bool(access.value.nbytes > CACHE // 4)


def _has_dense_runs(c: Contraction) -> bool:
    is_dense = address(c.operands[0]).stride(c.taps[-1]) == 1 and c.depth <= _MAX_INNER_DEPTH
    return is_dense and c.has_constant_weights


def _inner(c: Contraction, target: Target) -> Nest:
    """Builds the nest of the inner-product kernel. Its result vectors run along pixels, so rows and channels swap."""
    weights = c.weights
    assert weights is not None
    index = (*c.outer, c.channels, *c.taps)
    weight = stored(weights).at([a if extent > 1 else axis(1) for a, extent in zip(index, weights.shape, strict=True)])
    nest = replace(c, operands=(c.operands[0], weight)).nest("inner", "inner.h", (target.lanes, 1))
    assert nest.kernel
    loops = *map(Loop, c.outer), Loop(c.rows, target.lanes), Loop(c.channels, 1)
    return replace(
        nest, loops=loops, lane=c.rows, kernel=replace(nest.kernel, counts=(c.channels,), rows=(c.channels,))
    )


def multiplier_for(data: DType, weights: Array, rows: int, target: Target) -> Multiplier:
    """Chooses how to multiply integers. `rows` is how many share each weight."""
    bytewise = target.bytes
    if not bytewise or data.itemsize > 1:
        return target.words
    if target.byte_kernel:
        return target.words if byte_offset(weights) is None else bytewise
    if target.has_byte_dot:
        return target.words if byte_offset(weights) in (None, 128) else bytewise
    # For so few rows the time goes on fetching weights, so bytes are quicker even where they take more instructions.
    is_taken = byte_offset(weights) == 0 and (weights.min() > -128 or not bytewise.avoids_lowest)
    return bytewise if is_taken and rows <= FEW_ROWS else target.words


def integer_product(c: Contraction, multiplier: Multiplier, target: Target, minimises_weights: bool = False) -> Nest:
    """Builds the nest of an integer product. Weights that span at most 256 values may be stored as bytes."""
    rows, channels, run = c.rows.extent, c.channels.extent, c.taps[-1].extent
    if multiplier.weights == "int8":
        offset = byte_offset(c.weights)
        if (squares := target.byte_matrices) and rows > 1 and run > multiplier.group:
            multiplier = squares
        tile = dot_tile(rows, channels, c.depth // run * -(-run // multiplier.group), target, multiplier, bool(offset))
        c = c.packed(tile[1], multiplier.group, offset=offset).biased()
        if multiplier is squares:
            return c.nest("matrix_dot", "matrix_dot.h", tile, str(offset))
        return c.nest("integer_dot", "integer_dot.h", tile, "ByteProducts", str(offset))
    tile = dot_tile(rows, channels, -(-c.depth // multiplier.group), target, multiplier)
    is_fetching = multiplier.group > 1 and rows * math.prod(a.extent for a in c.outer) <= FEW_ROWS
    offset = byte_offset(c.weights) if minimises_weights or is_fetching else None
    products = "WordProducts" if offset is None else f"Widening<WordProducts, {offset}>"
    c = c.packed(tile[1], multiplier.group, offset=offset).biased()
    return c.nest("integer_dot", "integer_dot.h", tile, products, "0")


def fits_two_bytes(weights: Array) -> bool:
    """Whether each weight is the sum of two values of int8."""
    return bool(weights.min() >= -256 and weights.max() <= 254)


def byte_offset(weights: Array | None) -> int | None:
    """Finds the smallest offset that brings the weights, and the zeros that fill their last block, into int8."""
    assert weights is not None
    low, high = min(int(weights.min()), 0), max(int(weights.max()), 0)
    return int(np.clip(0, high - 127, low + 128)) if high - low < 256 else None
