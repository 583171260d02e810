"""The nests of matrix products and dense convolutions, once they are a `Contraction`."""

import math
from dataclasses import replace

import numpy as np

from crosskern.ir.dtypes import INT8
from crosskern.ir.index import axis
from crosskern.lowering.contraction import Contraction
from crosskern.lowering.memory import address, stored
from crosskern.lowering.plan import Loop, Nest
from crosskern.lowering.tiles import dot_cycles, dot_tile, inner_cycles
from crosskern.targets import Target

_MAX_INNER_DEPTH = 16384  # a longer sum needs the blocks of `dot` to stay accurate


def float_product(c: Contraction, target: Target) -> Nest:
    rows, channels = c.rows.extent, c.channels.extent
    if _has_dense_runs(c, target):
        along_the_sum = inner_cycles(rows, channels, c.depth, c.taps[-1].extent, target)
        if along_the_sum < dot_cycles(rows, channels, c.depth, target):
            return _inner(c, target)
    tile = dot_tile(rows, channels, c.depth, target)
    c = c.packed(tile[1]).biased()
    return c.nest("dot", "dot.h", tile, "Packed" if c.is_packed else "Exact", fetches_ahead=True)


def _has_dense_runs(c: Contraction, target: Target) -> bool:
    is_dense = address(c.operands[0]).stride(c.taps[-1]) == 1 and c.weights is not None
    return is_dense and c.channels.extent < target.lanes and c.depth <= _MAX_INNER_DEPTH


def _inner(c: Contraction, target: Target) -> Nest:
    """Its vectors of results run along the pixels, so these and the channels change roles."""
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


def integer_product(c: Contraction, target: Target, spares_weights: bool = False) -> Nest:
    """Words of weights that span at most 256 values may be stored as bytes, and widened as they are loaded."""
    is_bytes, weights = c.operands[1].dtype == INT8, c.weights
    assert weights is not None
    group = 4 if is_bytes else 2 if target.multiplies_pairs else 1
    tile = dot_tile(c.rows.extent, c.channels.extent, -(-c.depth // group), target, spare=group == 2)
    products = "ByteProducts" if is_bytes else "WordProducts"
    # With so few rows, the time goes on fetching the weights.
    is_fetching = target.multiplies_pairs and c.rows.extent * math.prod(a.extent for a in c.outer) <= 2
    low, high = min(int(weights.min()), 0), max(int(weights.max()), 0)
    if not is_bytes and (spares_weights or is_fetching) and high - low < 256:
        offset = int(np.clip(0, high - 127, low + 128))
        c, products = c.packed(tile[1], group, offset=offset), f"Widening<{products}, {offset}>"
    else:
        c = c.packed(tile[1], group)
    return c.biased().nest("integer_dot", "integer_dot.h", tile, products)
