"""Which tile kernel computes a node. The first match wins; a node without one goes to the loop generator."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from crosskern.ir import kinds
from crosskern.ir.dtypes import FLOAT32
from crosskern.ir.graph import Node
from crosskern.ir.index import axis
from crosskern.lowering.contraction import Contraction, Site, contraction, is_depthwise
from crosskern.lowering.plan import Nest
from crosskern.lowering.tiles import dot_tile, window_tile

Kernel: TypeAlias = Callable[[Site], Nest]

_MAX_SLIDING_TAPS = 7
_MAX_CHANNEL_STRIDE = 4  # beyond it, a dense copy of the data is worth its cost


def _weights_layout(c: Contraction) -> str:
    return "Packed" if c.is_packed else "Exact"


def _dot(site: Site) -> Nest:
    is_wide = isinstance(site.node.kind, kinds.Conv) and site.node.operands[0].shape[-1] > kinds.FEW_CHANNELS
    c = contraction(site, _MAX_CHANNEL_STRIDE if is_wide else None)
    tile = dot_tile(c.rows.extent, c.channels.extent, c.depth, site.target)
    c = c.packed(tile[1]).biased()
    return c.nest("dot", "dot.h", tile, _weights_layout(c))


def _sliding(site: Site) -> tuple[Contraction, tuple[int, int]]:
    """The window kernels hold their last tap in registers, so a long one gets a tap of extent 1 after it."""
    c = contraction(site, data_stride=1)
    if c.taps[-1].extent > _MAX_SLIDING_TAPS:
        c = replace(c, taps=(*c.taps, axis(1)))
    width = c.taps[-1].extent
    return c, window_tile(c.rows.extent, c.channels.extent, width, c.depth // width, site.target)


def _depthwise(site: Site) -> Nest:
    c, tile = _sliding(site)
    c = c.packed(tile[1]).biased()
    return c.nest("depthwise", "window.h", tile, _weights_layout(c))


def _pool(site: Site) -> Nest:
    assert isinstance(site.node.kind, kinds.Pool)
    c, tile = _sliding(site)
    return c.nest("pool", "window.h", tile, site.node.kind.op.title())


def _is_float(node: Node) -> bool:
    return all(x.dtype == FLOAT32 for x in (node, *node.operands))


_KERNELS: tuple[tuple[Callable[[Node], bool], Kernel], ...] = (
    (lambda node: _is_float(node) and is_depthwise(node), _depthwise),
    (lambda node: _is_float(node) and isinstance(node.kind, kinds.Conv), _dot),
    # A single column would fill one lane; the loop generator runs its vectors along the sum instead.
    (lambda node: _is_float(node) and isinstance(node.kind, kinds.MatMul) and node.shape[-1] > 1, _dot),
    (lambda node: _is_float(node) and isinstance(node.kind, kinds.Pool), _pool),
)


def kernel_for(node: Node) -> Kernel | None:
    return next((kernel for matches, kernel in _KERNELS if matches(node)), None)
