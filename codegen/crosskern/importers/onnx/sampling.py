"""ONNX's GridSample."""

from functools import partial, reduce
from itertools import product

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import choice, require
from crosskern.ir import expr
from crosskern.ir.dtypes import INT32
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, clamp
from crosskern.ops import functions as fn
from crosskern.ops.basic import apply, cast, compute
from crosskern.ops.indexing import columns

_TAPS = {"nearest": (0,), "linear": (0, 1), "bilinear": (0, 1), "cubic": (-1, 0, 1, 2), "bicubic": (-1, 0, 1, 2)}


def grid_sample(
    x: Node, grid: Node, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Node:
    taps = choice("mode", mode, _TAPS)
    require("padding_mode", padding_mode, "zeros", "border", "reflection")
    if x.dtype.kind != "f":
        raise NotSupported(f"sampling {x.dtype} is not supported")
    if (grid.rank, grid.shape[0], grid.shape[-1]) != (x.rank, x.shape[0], x.rank - 2):
        raise InputError(f"a grid of {list(grid.shape)} does not fit a tensor of {list(x.shape)}")

    def inside(extent: int, p: Expr) -> Expr:
        low, span = (0, extent - 1) if align_corners else (-0.5, extent)
        if padding_mode == "reflection" and span:
            p = span - call("abs", call("fmod", call("abs", p - low), 2 * span) - span) + low
        return p if padding_mode == "zeros" else fn.clip(p, 0, extent - 1)

    def position(extent: int, g: Expr) -> Expr:
        p = (g + 1) / 2 * (extent - 1) if align_corners else ((g + 1) * extent - 1) / 2
        p = p if len(taps) == 4 else inside(extent, p)
        return call("rint", p) if mode == "nearest" else p

    def cell(extent: int, tap: int, p: Expr) -> Expr:
        return expr.cast(inside(extent, call("floor", p) + tap), INT32)

    def weight(tap: int, p: Expr) -> Expr:
        d, a = call("abs", p - call("floor", p) - tap), -0.75
        if len(taps) < 4:
            return 1 - d
        return ((a + 2) * d - (a + 3)) * d * d + 1 if tap in (0, 1) else ((a * d - 5 * a) * d + 8 * a) * d - 4 * a

    neighbours = []  # for each axis and tap, the cells and their weights
    for extent, coordinate in zip(x.shape[2:], reversed(columns(grid)), strict=True):
        p = apply(partial(position, extent), coordinate)
        neighbours.append(
            [(apply(partial(cell, extent, tap), p), cast(apply(partial(weight, tap), p), x.dtype)) for tap in taps]
        )

    def element(n: Index, channel: Index, *place: Index) -> Expr:
        terms = []
        for corner in product(*neighbours):
            cells = [(cells.at(n, *place), extent) for (cells, _), extent in zip(corner, x.shape[2:], strict=True)]
            value = x.at(n, channel, *(clamp(i, extent) for i, extent in cells))
            if padding_mode == "zeros":
                value = select(reduce(Expr.__and__, ((i >= 0) & (i < extent) for i, extent in cells)), value, 0)
            terms.append(reduce(Expr.__mul__, (weights.at(n, *place) for _, weights in corner), value))
        return reduce(Expr.__add__, terms)

    return compute((*x.shape[:2], *grid.shape[1:-1]), element)
