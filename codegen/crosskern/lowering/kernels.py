"""Which tile kernel computes a node. The first match wins; a node without one goes to the loop generator."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.dtypes import BOOL, FLOAT32, INT8, INT16, INT32, LANE_TYPES
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Node
from crosskern.ir.index import axis
from crosskern.ir.sizes import is_open
from crosskern.lowering import hvx
from crosskern.lowering.arena import ALIGNMENT
from crosskern.lowering.bands import Banded, winograd_nests
from crosskern.lowering.binary import BinaryConv
from crosskern.lowering.coded import coded_product
from crosskern.lowering.codes import with_packing
from crosskern.lowering.contraction import Contraction, Site, contraction, is_depthwise, is_planar, product_of_groups
from crosskern.lowering.memory import address
from crosskern.lowering.microcontrollers import byte_product
from crosskern.lowering.narrow import widened_depthwise, widened_product
from crosskern.lowering.plan import Nest
from crosskern.lowering.products import fits_two_bytes, float_product, integer_product, multiplier_for
from crosskern.lowering.tiles import binary_tile, interleaved_tile, window_tile
from crosskern.lowering.winograd import WinogradConv
from crosskern.targets import Target

Kernel: TypeAlias = Callable[[Site], Nest | Banded]

_MAX_SLIDING_TAPS = 7
_MAX_COVERED = 40 * 1024  # bytes
_OVERLAPS = 2, 3  # beyond them, the weights take the registers of the sums
_MAX_CHANNEL_STRIDE = 4  # beyond it, a dense copy of the data is worth its cost


def _for_integers(target: Target) -> Target:
    return replace(target, registers=target.integer_registers) if target.integer_registers else target


def _dot(site: Site) -> Nest | Banded:
    if coded := coded_product(site):
        return coded
    is_free = is_planar(site.node) or isinstance(site.node.kind, kinds.MatMul)
    nest = float_product(contraction(site, None if is_free else _MAX_CHANNEL_STRIDE), site.target)
    return with_packing(nest, site.target)


def _integer_dot(site: Site) -> Nest:
    x, w = site.node.operands
    multiplier = multiplier_for(x.dtype, static_value(w), site.node.capacity // site.node.shape[-1], site.target)
    c = product_of_groups(site)
    if site.target.byte_kernel and multiplier is site.target.bytes:
        return byte_product(c, site.target) or integer_product(c, site.target.words, _for_integers(site.target), True)
    c = c if site.target.is_microcontroller else widened_product(c, site.target.lanes)  # it enlarges the weights
    nest = integer_product(c, multiplier, _for_integers(site.target), site.options.optimize == "size")
    return with_packing(nest, site.target)


def _binary(site: Site) -> Nest:
    assert isinstance(site.node.kind, BinaryConv)
    c = contraction(site, data_stride=1)
    method = site.target.low_bit if site.node.kind.group == 4 else "Popcount"
    width = _overlap(c) if method == "Lookup" else 1
    spare = 8 if method == "Popcount" else 4 if width == 1 else 2
    tile = binary_tile(c.rows.extent, c.channels.extent, c.depth, width, _for_integers(site.target), spare)
    nest = c.packed(tile[1]).nest("binary", f"binary_{method.lower()}.h", tile, method, str(width))
    return replace(nest, kernel=nest.kernel and replace(nest.kernel, has_registers=False))


def _overlap(c: Contraction) -> int:
    """How many neighbouring rows read each word along the last tap, if that is the same few for all."""
    data, run = address(c.operands[0]), c.taps[-1]
    step = data.stride(c.rows) or 0
    return next((n for n in _OVERLAPS if data.stride(run) == 1 and run.extent == n * step), 1)


def _sliding(site: Site) -> tuple[Contraction, tuple[int, int]]:
    """The window kernels hold their last tap in registers, so a long one gets a tap of extent 1 after it."""
    c = widened_depthwise(contraction(site, data_stride=1), site.target.lanes)
    if c.taps[-1].extent > _MAX_SLIDING_TAPS:
        c = replace(c, taps=(*c.taps, axis(1)))
    width, unit = c.taps[-1].extent, site.target if site.node.dtype == FLOAT32 else _for_integers(site.target)
    return c, window_tile(c.rows.extent, c.channels.extent, width, c.depth // width, unit)


def _depthwise(site: Site) -> Nest:
    c, tile = _sliding(site)
    c = c.packed(tile[1]).biased()
    if site.node.dtype == INT32:
        return _window_nest(c, site, "widening_depthwise", tile)
    return _window_nest(c, site, "depthwise", tile, "Packed" if c.is_packed else "Exact")


def _window_nest(c: Contraction, site: Site, name: str, tile: tuple[int, int], *parameters: str) -> Nest:
    """Where the window's rows overflow the nearest cache, tiles go down the image, so each line is fetched once.

    That needs tiles that use whole cache lines. Threads keep to their own rows instead.
    """
    nest, data = c.nest(name, "window.h", tile, *parameters), c.operands[0]
    covered = max(tap.extent * address(data).terms.get(tap, 0) for tap in c.taps) * data.dtype.itemsize
    if c.outer and c.threads == 1 and tile[1] * data.dtype.itemsize >= ALIGNMENT and covered > _MAX_COVERED:
        *others, down, across, channels = nest.loops
        nest = replace(nest, loops=(*others, across, channels, down))
    return with_packing(nest, site.target)


def _integer_depthwise(site: Site) -> Nest:
    """Orders the taps as integer_window.h has them. A long row of the window is interleaved rather than slid along."""
    c = widened_depthwise(contraction(site, data_stride=1), site.target.lanes)
    *taps, last = c.taps
    if taps and last.extent <= _MAX_SLIDING_TAPS:
        across, down = last, taps.pop()
    else:
        across, down = axis(1), last
    weights = replace(c, taps=(*taps, across, axis(1), down)).weights
    assert weights is not None
    halves = np.clip(weights, -128, 127)
    if not np.array_equal(halves, weights):
        halves = np.concatenate([halves, weights - halves], -2)
    c = replace(c, taps=(*taps, across, axis(halves.shape[-2]), down))
    tile = interleaved_tile(c.rows.extent, c.channels.extent, across.extent * halves.shape[-2], site.target)
    c = c.packed(tile[1], 4, halves.astype(INT8)).biased()
    return with_packing(c.nest("integer_depthwise", "integer_window.h", tile), site.target)


def _pool(site: Site) -> Nest:
    assert isinstance(site.node.kind, kinds.Pool)
    c, tile = _sliding(site)
    return _window_nest(c, site, "pool", tile, site.node.kind.op.title())


def _is_product(node: Node) -> bool:
    # A single column would fill one lane; the loop generator runs its vectors along the sum instead.
    return isinstance(node.kind, kinds.Conv) or (isinstance(node.kind, kinds.MatMul) and node.shape[-1] != 1)


def _is_integer_product(node: Node, target: Target) -> bool:
    """In one of the forms that `crosskern.lowering.operands` gives."""
    x, w = node.operands
    is_taken = any(multiplier and x.dtype.name in multiplier.data for multiplier in (target.words, target.bytes))
    return node.dtype == INT32 and w.is_static and w.dtype == INT16 and is_taken and not is_depthwise(node)


def _is_interleaved_depthwise(node: Node, target: Target) -> bool:
    if not (target.bytes and target.has_byte_dot and _is_byte_depthwise(node)):
        return False
    x, w = node.operands
    return x.dtype.name in target.bytes.data and fits_two_bytes(static_value(w))


def _is_widening_depthwise(node: Node, target: Target) -> bool:
    if target.has_hvx or not (is_depthwise(node) and node.dtype == INT32):
        return False
    x, w = node.operands
    return x.dtype in (*hvx.BYTES, INT16) and w.dtype in (INT8, INT16) and isinstance(w.kind, kinds.Const)


def _is_lane_pool(node: Node) -> bool:
    if not isinstance(node.kind, kinds.Pool) or is_open(node.shape[-1]):
        return False
    return node.dtype in (LANE_TYPES - {BOOL} if node.kind.op == "max" else (FLOAT32, INT32))


def _has_float_weights(node: Node) -> bool:
    return node.dtype == node.operands[1].dtype == FLOAT32


def _is_byte_depthwise(node: Node) -> bool:
    if not is_depthwise(node):
        return False
    x, w = node.operands
    return node.dtype == INT32 and x.dtype in hvx.BYTES and w.dtype == INT16 and isinstance(w.kind, kinds.Const)


def _is_byte_pool(node: Node) -> bool:
    return _is_lane_pool(node) and node.operands[0].dtype in hvx.BYTES


def _is_byte_product(node: Node) -> bool:
    return isinstance(node.kind, kinds.Conv | kinds.MatMul) and not is_depthwise(node) and hvx.has_byte_operands(node)


_KERNELS: tuple[tuple[Callable[[Node, Target], bool], Kernel], ...] = (
    (lambda node, _: isinstance(node.kind, BinaryConv), _binary),
    (lambda node, _: isinstance(node.kind, WinogradConv), winograd_nests),
    (lambda node, target: target.has_hvx and _is_byte_product(node), hvx.byte_dot),
    (lambda node, target: target.has_hvx and _is_byte_depthwise(node), hvx.byte_depthwise),
    (lambda node, target: target.has_hvx and _is_byte_pool(node), hvx.byte_pool),
    (_is_interleaved_depthwise, _integer_depthwise),
    (_is_widening_depthwise, _depthwise),
    (lambda node, _: is_depthwise(node) and node.dtype == FLOAT32, _depthwise),
    (lambda node, _: _is_product(node) and _has_float_weights(node), _dot),
    (lambda node, target: _is_product(node) and _is_integer_product(node, target), _integer_dot),
    (lambda node, _: _is_lane_pool(node), _pool),
)


def kernel_for(node: Node, target: Target) -> Kernel | None:
    if isinstance(node.kind, kinds.Conv) and is_open(*node.operands[1].shape):
        return None
    return next((kernel for matches, kernel in _KERNELS if matches(node, target)), None)
