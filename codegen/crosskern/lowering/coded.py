"""Layers whose weights stay narrow. A few rows unpack them in registers; many share a panel that is unpacked once.

The codes have one layout for all their readers, so that tied weights are stored once: `[vectors, words, lanes]`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from crosskern.ir import expr, kinds
from crosskern.ir.coding import Coding
from crosskern.ir.dtypes import FLOAT32, INT32, UINT16, Array
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr, call, substitute
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, affine, as_index, axes, axis
from crosskern.ir.sizes import highest, lowest
from crosskern.lowering.bands import Banded, thread_axis
from crosskern.lowering.codes import with_packing
from crosskern.lowering.contraction import Contraction, Site, contraction
from crosskern.lowering.memory import Buffer, View, address, deferred, dense
from crosskern.lowering.plan import Loop, Nest, Share, TileKernel
from crosskern.lowering.products import fetching
from crosskern.lowering.threads import divide_loops, whole_parts
from crosskern.lowering.tiles import coded_tile, dot_tile
from crosskern.ops import codec
from crosskern.targets import Target

_MAX_FEW_ROWS = 8
_MAX_SINGLE_ROWS = 2  # of an open number: each unpacks the weights for itself
_MAX_WIDENED = 16384  # weights: as floats these stay in the cache, where that is faster

_stored: WeakKeyDictionary[Coding, dict[int, list[View]]] = WeakKeyDictionary()


def widened(node: Node) -> View:
    """Coded weights as plain floats, for a kernel that cannot unpack them."""
    return deferred(node.shape, FLOAT32, partial(static_value, node))


def table_element(node: Node, index: Sequence[Index], target: Target) -> Expr:
    assert isinstance(node.kind, kinds.Coded) and node.kind.is_table
    (channel, k), coding, lanes = index, node.kind.coding, (target.scalar_core or target).lanes
    return _weight(coding, lanes, channel // lanes, k, channel % lanes)


def coded_product(site: Site) -> Nest | Banded | None:
    """Returns None if the layer has no coded weights, or is better off with floats."""
    node, weights = site.node, site.node.operands[1]
    if not isinstance(weights.kind, kinds.Coded) or (weights.size < _MAX_WIDENED and site.options.optimize == "speed"):
        return None
    if site.target.is_microcontroller and math.prod(weights.shape[:-2]) > 1:  # a panel would take its RAM
        return None
    c, coding = contraction(site, None if isinstance(node.kind, kinds.MatMul) else 1).biased(), weights.kind.coding
    rows = node.size // node.shape[-1]
    if len(c.taps) == 1 and (highest(rows) <= _MAX_FEW_ROWS or site.target.is_microcontroller):
        return with_packing(_in_registers(c, coding, site.target, c.rows.extent), site.target)
    panels = _in_panels(c, coding, site)
    if len(c.taps) > 1 or lowest(rows) > _MAX_SINGLE_ROWS:
        return panels
    is_few, few = (
        expr.const(rows, INT32) <= _MAX_SINGLE_ROWS,
        with_packing(_in_registers(c, coding, site.target, 1), site.target),
    )
    loops = few.loops if panels.part is None else divide_loops(few.loops, panels.part, site.options.threads)
    nests = replace(few, loops=loops, guard=is_few), *(replace(nest, guard=~is_few) for nest in panels.nests)
    return replace(panels, name="coded_rows", nests=nests)


def _views(coding: Coding, lanes: int) -> list[View]:
    """The words and, if there are any, the scales and the zero points. Each is `[vectors, positions, lanes]`."""

    def by_vector(rows: Array) -> View:
        shape = -(-len(rows) // lanes), rows.shape[1], lanes

        def make() -> Array:
            whole = np.pad(rows, [(0, rest), (0, 0)]) if (rest := -len(rows) % lanes) else rows
            return whole.reshape(-1, lanes, shape[1]).swapaxes(1, 2)

        return deferred(shape, rows.dtype, make)

    parts = coding.words, coding.scales, coding.zero_points
    return _stored.setdefault(coding, {}).setdefault(lanes, [by_vector(x) for x in parts if x is not None])


def _weight(coding: Coding, lanes: int, vector: Index, k: Index, lane: Index) -> Expr:
    """One weight, as templates/kernels/coded_dot.h unpacks it."""
    words, *by_block = _views(coding, lanes)
    word, rest = words.at((vector, k // coding.per_word, lane)), 32 - coding.bits
    if not rest:
        return expr.reinterpret(word, FLOAT32)
    code = call("shift_right", call("shift_left", word, (k % coding.per_word) * -coding.bits + rest), rest)
    if not by_block:
        return codec.decoded(expr.reinterpret(expr.narrow(code & 0xFFFF, UINT16), coding.dtype))
    scale, *zero = (view.at((vector, k // coding.block, lane)) for view in by_block)
    return expr.cast(code - expr.cast(zero[0], INT32) if zero else code, FLOAT32) * scale


def _in_registers(c: Contraction, coding: Coding, target: Target, most_rows: int) -> Nest:
    (k,), data, views = c.taps, c.operands[0], _views(coding, target.lanes)
    # A tile's first channel is a multiple of the lanes.
    firsts = [view.buffer.at(c.channels * view.shape[1]) for view in views]
    reads = [view.buffer.at(c.channels * view.shape[1] + axis(view.shape[1])) for view in views]
    strides, bias = address(data).terms, [] if c.bias is None else [c.bias]
    codes = f"Codes<{coding.dtype.name.title()}, {coding.depth}, {coding.block}, {len(views)}>"
    operands = substitute(data, {k: as_index(0)}), *firsts, *bias
    parameters = codes, str(strides.get(c.rows, 0)), str(strides.get(k, 0))
    kernel = TileKernel("coded_dot", "coded_dot.h", parameters, operands, (c.rows,), (c.rows,), (data, *reads, *bias))
    height, width = coded_tile(most_rows, c.channels.extent, target)
    loops = Loop(c.channels, width), *map(Loop, c.outer), Loop(c.rows, height)
    return Nest(loops, c.destination, c.value, c.channels, kernel)


def _in_panels(c: Contraction, coding: Coding, site: Site) -> Banded:
    target, lanes, channels = site.target, site.target.lanes, c.channels.extent
    height, width = dot_tile(c.rows.extent, channels, c.depth, target, target.floats)
    thread = thread_axis(site)
    panel = axis(-(-channels // width))
    shared: tuple[Loop, ...] = (Loop(panel),)
    part = whole_parts(shared, thread.extent)
    is_divided = min(thread.extent, part.extent) > 1
    shared, thread = (divide_loops(shared, part, thread.extent), thread) if is_divided else (shared, axis(1))
    shape = thread.extent, coding.blocks * coding.block, width
    floats = dense(Buffer("arena", FLOAT32, math.prod(shape), is_scratch=True), shape)

    vector, lane = axes((-(-channels // lanes), lanes))
    block, word, code = axes((coding.blocks, coding.block // coding.per_word, coding.per_word))
    k, count = block * coding.block + word * coding.per_word + code, width // lanes
    vectorised = [Loop(lane, lanes)] if lanes > 1 else []
    unpack = Nest(
        (Loop(block), Loop(word), Loop(vector, None, Share(panel, count)), Loop(code), *vectorised),
        floats.at((thread, k, vector % count * lanes + lane)),
        _weight(coding, lanes, vector, k, lane),
        lane if vectorised else None,
    )
    along = affine((tap, address(c.operands[1]).terms.get(tap, 0) // channels) for tap in c.taps)
    products = replace(c, operands=(c.operands[0], floats.at((thread, along, as_index(0)))))
    blocks, tiles = c.row_blocks(height)
    loops = Loop(c.channels, width, Share(panel, width)), *map(Loop, c.outer), tiles
    multiply = with_packing(replace(products.nest("dot", "dot.h", (height, width), "Packed"), loops=loops), target)
    if not target.is_microcontroller:
        words = _views(coding, lanes)[0]
        multiply = fetching(
            c, multiply, words.buffer.at(panel * width * words.shape[1]), width * words.shape[1], loops[1:]
        )
    nests = tuple(replace(nest, shared=(*blocks, *shared)) for nest in (unpack, multiply))
    return Banded("coded_panels", nests, *(a if is_divided else None for a in (part, thread)))
