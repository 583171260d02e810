"""The kernels that take bytes as they are on Hexagon's vector unit: templates/kernels/hvx_*.h."""

import math
from dataclasses import replace

import numpy as np

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import INT8, INT16, INT32, UINT8, Array
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Node
from crosskern.lowering.contraction import Contraction, Site, contraction, product_of_groups
from crosskern.lowering.memory import address
from crosskern.lowering.plan import Nest
from crosskern.lowering.tiles import byte_dot_tile, byte_window_tile
from crosskern.targets import HVX_BYTES

BYTES = (INT8, UINT8)
_GROUP = 4  # taps that vrmpy sums in a lane


def _offset(weights: Array) -> int:
    """Returns the smallest offset that makes the weights unsigned."""
    return max(-int(weights.min()), 0)


def has_byte_operands(product: Node) -> bool:
    x, w = product.operands
    if not (product.dtype == INT32 and x.dtype in BYTES and w.is_static and w.dtype == INT16):
        return False
    weights = static_value(w)
    return max(int(weights.max()), 0) + _offset(weights) <= 255


def byte_dot(site: Site) -> Nest:
    c = product_of_groups(site)
    weights = c.weights
    assert weights is not None
    offset, data = _offset(weights), address(c.operands[0])
    # The data is in the arena, or is copied there, so its buffer starts on a vector.
    alignment = math.gcd(_GROUP, data.offset, *(step for a, step in data.terms.items() if a is not c.taps[-1]))
    tile = byte_dot_tile(c.rows.extent, c.channels.extent, -(-c.depth // _GROUP), site.target)
    c = c.packed(tile[1], _GROUP, (weights + offset).astype(UINT8)).biased()
    return c.nest("byte_dot", "hvx_dot.h", tile, str(offset), str(alignment))


def _shared_loads(site: Site) -> tuple[Contraction, tuple[int, int], int]:
    """Returns the contraction, its tile, and how many of the tile's rows one load takes in."""
    c = contraction(site, data_stride=1)
    channels, stride = c.channels.extent, address(c.operands[0]).terms.get(c.rows, 0)
    fitting = (HVX_BYTES - channels) // stride + 1 if channels <= min(stride, HVX_BYTES) else 1
    rows, share = byte_window_tile(c.rows.extent, channels, fitting, site.target)
    return c, (rows, HVX_BYTES), share


def byte_depthwise(site: Site) -> Nest:
    c, tile, share = _shared_loads(site)
    weights, n = c.weights, len(c.outer)
    assert weights is not None
    if share > 1:  # they repeat as the rows lie in a vector
        row, channel = np.divmod(np.arange(HVX_BYTES), address(c.operands[0]).terms[c.rows])
        weights = weights.take(np.where(row < share, channel, 0), n, mode="clip")
    return c.packed(HVX_BYTES, 1, weights).biased().nest("byte_depthwise", "hvx_window.h", tile, str(share))


def byte_pool(site: Site) -> Nest:
    assert isinstance(site.node.kind, kinds.Pool)
    c, tile, share = _shared_loads(site)
    totals = "ByteMaxima" if site.node.kind.op == "max" else "ByteSums"
    return c.nest("byte_pool", "hvx_window.h", tile, totals, str(share))


def unwidened_bytes(x: Node) -> Node | None:
    """The bytes of which `x` is the int32 copy, if it is one. The pooling kernel sums those."""
    if isinstance(x.kind, kinds.Pad) and expr.const_value(x.kind.fill) == 0:
        codes = unwidened_bytes(x.operands[0])
        return codes and replace(
            x, kind=kinds.Pad(x.kind.starts, expr.const(0, codes.dtype)), operands=(codes,), dtype=codes.dtype
        )
    if not (isinstance(x.kind, kinds.Elementwise) and x.kind.body.op == "cast"):
        return None
    (code,) = x.kind.body.args
    if code.dtype not in BYTES:
        return None
    if code.op == "operand" and x.operands[code.value].shape == x.shape:
        return x.operands[int(code.value)]
    return replace(x, kind=kinds.Elementwise(code), dtype=code.dtype)
