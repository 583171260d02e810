"""Products of bytes on Cortex-M cores: templates/kernels/byte_sums.h, with dsp_dot.h or helium_dot.h."""

from dataclasses import replace

import numpy as np

from crosskern.ir.dtypes import INT8, INT16, INT64, Array
from crosskern.ir.expr import load
from crosskern.ir.index import affine, axis
from crosskern.lowering.contraction import Contraction
from crosskern.lowering.epilogues import is_short
from crosskern.lowering.memory import stored
from crosskern.lowering.plan import Nest
from crosskern.lowering.products import byte_offset
from crosskern.targets import Target

_SHORT_RUN = 16  # taps
_MOST_SUMS = 160  # in a tile, which is on the stack
_MOST_ROWS = 8
_MOST_GATHERED = 512  # bytes, on the stack too


def byte_product(c: Contraction, target: Target) -> Nest | None:
    """Returns None for a deep layer of short runs, whose patches would take too much of the stack."""
    weights, offset, n = c.weights, byte_offset(c.weights), len(c.outer)
    assert weights is not None and offset is not None
    has_helium, run = target.byte_kernel == "helium_dot", c.taps[-1].extent
    group, width = (16, 4) if has_helium else (4, 2)
    if c.rows.extent == 1 and c.channels.extent > width:  # the second row's registers take more channels
        width *= 2
    is_gathered = run < _SHORT_RUN and (c.depth > run or run % group > 0) and c.depth <= _MOST_GATHERED
    if run < group and not is_gathered:
        return None
    runs = _in_groups(weights.reshape(*weights.shape[: n + 1], -1, c.depth if is_gathered else run), group, is_gathered)
    runs = np.pad(runs, [*[(0, 0)] * n, (0, -c.channels.extent % width), (0, 0), (0, 0)]).astype(INT64) - offset
    blocks = runs.reshape(*runs.shape[:n], -1, width, runs.shape[-2], group).swapaxes(-2, -3)
    products, packed = (f"Vmladava<{width}, {offset}>", blocks.astype(INT8)) if has_helium else _paired(blocks, offset)
    view = stored(packed)
    # A tile's first channel is a multiple of the width.
    strides = zip((*c.outer, c.channels), (*view.strides[:n], view.strides[n] // width), view.shape, strict=False)
    first = load(view.buffer, INT8, [affine((a, step) for a, step, size in strides if size > 1)])
    c = replace(c, operands=(c.operands[0], first), is_packed=True).biased()
    most_rows = max(_MOST_GATHERED // c.depth, 1) if is_gathered else _MOST_ROWS
    tile = _tile(c.rows.extent, c.channels.extent, width, min(most_rows, _MOST_ROWS), is_gathered)
    flags = (str(flag).lower() for flag in (is_gathered, is_short(c.value)))
    nest = c.nest("byte_sums", f"{target.byte_kernel}.h", tile, products, *flags)
    assert nest.kernel
    every = view.buffer.at(axis(view.buffer.size))
    reads = tuple(every if e is first else e for e in nest.kernel.reads)
    return replace(nest, kernel=replace(nest.kernel, reads=reads, has_registers=False))


def _in_groups(runs: Array, group: int, is_gathered: bool) -> Array:
    """Turns `[..., runs, taps]` into `[..., groups, group]`. Zeros end a gathered run, or start a last group."""
    taps = runs.shape[-1]
    filled = np.insert(runs, [taps if is_gathered else taps // group * group] * (-taps % group), 0, -1)
    return filled.reshape(*runs.shape[:-2], -1, group)


def _paired(blocks: Array, offset: int) -> tuple[str, Array]:
    """Arranges `[..., groups, width, 4]` as dsp_dot.h describes, and names that form."""
    first, second = blocks[..., 0::2, :], blocks[..., 1::2, :]
    stacked = 256 * second + first
    # The second channel's sum has 24 bits of its register.
    is_stacked = not offset and stacked.min() >= -(2**15) and 128 * np.abs(second).sum((-3, -1)).max() < 2**23
    halves = (stacked if is_stacked else 256 * second + first % 256).astype(INT16)
    form = f"Smlad<{blocks.shape[-2]}, {offset}, {str(bool(is_stacked)).lower()}>"
    return form, np.ascontiguousarray(halves[..., [0, 2, 1, 3]]).view(INT8)


def _tile(rows: int, channels: int, width: int, most_rows: int, is_gathered: bool) -> tuple[int, int]:
    """Chooses by the instructions outside the products. Each further size of tile costs code."""

    def cost(tile: tuple[int, int]) -> float:
        down, across = -(-rows // tile[0]), -(-channels // tile[1])
        odd_rows = rows // tile[0] * (tile[0] % 2) + rows % tile[0] % 2
        each = 40 * down * across + 3 * down * channels + 10 * odd_rows * channels + 30 * is_gathered * rows * across
        return each * (1.2 if rows % tile[0] else 1) * (1.2 if across > 1 and channels % tile[1] else 1)

    widths = range(width, min(channels + width, _MOST_SUMS + 1), width)
    return min(((r, c) for r in range(1, min(rows, most_rows) + 1) for c in widths if r * c <= _MOST_SUMS), key=cost)
