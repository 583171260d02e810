"""Looks 8-bit codes up in a table a whole vector at a time, on targets whose SIMD header has a `ByteTable`."""

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.dtypes import INT8, INT16, UINT8, Array, limits
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Node
from crosskern.ir.index import as_index, axes
from crosskern.lowering.axes import merge_axes
from crosskern.lowering.memory import View, address, stored
from crosskern.lowering.plan import Loop, Nest
from crosskern.targets import Target

_FEWEST = 64  # elements, for which it pays to load the table


def is_translation(node: Node, target: Target) -> bool:
    is_lookup = isinstance(node.kind, kinds.Lookup) and node.capacity >= _FEWEST
    return is_lookup and target.low_bit == "Lookup" and _entries(node) is not None


def translation(node: Node, codes: View, destination: View, target: Target) -> Nest | None:
    """Returns None if the runs of neighbouring elements are too short for vectors."""
    index, entries = axes(node.shape), _entries(node)
    outer, (to, source) = merge_axes(index, [destination.at(index), codes.at(index)])
    lane = outer[-1]
    if entries is None or lane.extent < target.lanes or {address(e).stride(lane) for e in (to, source)} != {1}:
        return None
    by_bits = stored(np.roll(entries, int(limits(source.dtype)[0])))
    loops = *map(Loop, outer[:-1]), Loop(lane, 4 * target.lanes)
    return Nest(loops, to, source, lane, is_move=True, table=by_bits.at([as_index(0)]))


def _entries(node: Node) -> Array | None:
    """The table as bytes, if it fits them."""
    if node.dtype not in (INT8, UINT8, INT16):
        return None
    table = static_value(node.operands[1])
    return next((table.astype(dtype) for dtype in (INT8, UINT8) if (table.astype(dtype) == table).all()), None)
