"""Puts a long epilogue into a loop over its tile's rows. Unrolled, it would spill registers and be slow to compile."""

from dataclasses import replace

from crosskern.ir.expr import Expr, walk
from crosskern.ir.scalars import SCALAR_OPS
from crosskern.lowering.plan import Nest
from crosskern.targets import Target

_MAX_UNROLLED = 30  # instructions for each vector
_FEWEST = 4  # vectors in a trip, so that codes are packed together


def is_short(epilogue: Expr) -> bool:
    return sum(SCALAR_OPS[e.op].cost if e.op in SCALAR_OPS else e.op == "load" for e in walk(epilogue)) <= _MAX_UNROLLED


def with_rolled_epilogue(nest: Nest, target: Target) -> Nest:
    kernel = nest.kernel
    if not kernel or nest.lane is None or not kernel.has_registers or target.has_hvx:
        return nest
    lengths = {loop.axis: min(loop.tile or 1, loop.axis.extent) for loop in nest.loops}
    rows, *columns = (lengths[a] for a in kernel.rows)
    width = columns[0] if columns else -(-lengths[nest.lane] // target.lanes)
    step = max(_FEWEST // width, 1) if nest.packing else 1
    if is_short(nest.value) or rows < 2 * step:
        return nest
    return replace(nest, kernel=replace(kernel, rows_at_once=step))
