"""Puts a long epilogue into a loop over its tile's rows. Unrolled, it would spill registers and be slow to compile."""

from dataclasses import replace

from crosskern.ir.expr import walk
from crosskern.ir.scalars import SCALAR_OPS
from crosskern.lowering.plan import Nest
from crosskern.targets import Target

_MAX_UNROLLED = 30  # instructions for each vector
_FEWEST = 4  # vectors in a trip, so that codes are packed together


def with_rolled_epilogue(nest: Nest, target: Target) -> Nest:
    kernel = nest.kernel
    if not kernel or nest.lane is None or kernel.name == "binary" or target.has_hvx:  # those have other tiles
        return nest
    lengths = {loop.axis: min(loop.tile or 1, loop.axis.extent) for loop in nest.loops}
    rows, *columns = (lengths[a] for a in kernel.rows)
    width = columns[0] if columns else -(-lengths[nest.lane] // target.lanes)
    each = sum(SCALAR_OPS[e.op].cost if e.op in SCALAR_OPS else e.op == "load" for e in walk(nest.value))
    step = max(_FEWEST // width, 1) if nest.packing else 1
    if each <= _MAX_UNROLLED or rows < 2 * step:
        return nest
    return replace(nest, kernel=replace(kernel, rows_at_once=step))
