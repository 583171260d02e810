"""Changes of loop variables that leave the visited elements as they are."""

from collections.abc import Sequence

from crosskern.ir.dtypes import Shape
from crosskern.ir.expr import Expr, fold, substitute, transform, walk
from crosskern.ir.index import Index, as_index, axis
from crosskern.lowering.memory import address


def row_axis(shape: Shape) -> int | None:
    """The axis along which a chain goes through a tensor: the first that has any length, unless that is the last."""
    return next((n for n, extent in enumerate(shape[:-1]) if extent != 1), None)


def split_axes(axes: Sequence[Index], exprs: Sequence[Expr]) -> tuple[list[Index], list[Expr]]:
    """Where an axis is divided by one of its factors, loop over quotient and remainder instead."""
    axes, exprs = list(axes), list(exprs)
    while True:
        for e in walk(*exprs):
            if e.op in ("quotient", "modulo") and e.args[0] in axes and not e.args[0].symbols:
                position = axes.index(e.args[0])
                count, rest = divmod(axes[position].extent, e.value)
                if not rest:
                    break
        else:
            return axes, exprs
        outer, inner = axes[position : position + 1] = axis(count), axis(e.value)
        exprs = [substitute(root, {e.args[0]: outer * inner.extent + inner}) for root in exprs]


def merge_axes(axes: Sequence[Index], exprs: Sequence[Expr]) -> tuple[list[Index], list[Expr]]:
    """Drop axes of extent 1, and join neighbours that every address runs through as one."""
    units: dict[Expr, Expr] = {a: as_index(0) for a in axes if a.length == 1}
    exprs = [substitute(root, units) for root in exprs]
    merged: list[Index] = []
    for inner in (a for a in axes if a not in units):
        if merged and not inner.symbols and _contiguous(merged[-1], inner, exprs):
            outer, merged[-1] = merged[-1], axis(merged[-1].length * inner.extent)
            exprs = [substitute(root, {outer: as_index(0), inner: merged[-1]}) for root in exprs]
        else:
            merged.append(inner)
    return merged, exprs


def reorder_extremes(value: Expr) -> Expr:
    """Lets each maximum and minimum go through memory in order, in runs that are as long as they can be."""

    def reordered(e: Expr) -> Expr | None:
        if e.op != "reduce" or e.value not in ("max", "min"):
            return None
        term, reduced = e, list[Index]()
        while term.op == "reduce" and term.value == e.value and isinstance(along := term.args[1], Index):
            term, reduced = term.args[0], [*reduced, along]
        loads = [part for part in walk(term) if part.op == "load" and part.axes.intersection(reduced)]
        if len(loads) != 1 or not all(a.extent for a in reduced):
            return None
        reduced, (term, load) = split_axes(reduced, [term, *loads])
        reduced.sort(key=lambda a: -abs(address(load).terms.get(a, 0)))
        reduced, (term,) = merge_axes(reduced, [term])
        return fold(e.value, term, *reduced)

    return transform(value, reordered)


def _contiguous(outer: Index, inner: Index, exprs: Sequence[Expr]) -> bool:
    used = [*exprs, *(arg for e in walk(*exprs) if e.op != "affine" for arg in e.args)]
    return all(e.terms.get(outer, 0) == e.terms.get(inner, 0) * inner.extent for e in used if isinstance(e, Index))
