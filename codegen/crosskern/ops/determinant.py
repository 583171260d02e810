"""Determinants, by Gaussian elimination with partial pivoting."""

from crosskern.errors import InputError
from crosskern.ir.dtypes import INT64
from crosskern.ir.expr import call, select
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, broadcast, constant, counting, reshape
from crosskern.ops.movement import pick_elements, take
from crosskern.ops.reductions import arg_reduce


def determinant(x: Node) -> Node:
    """Of the matrices in the last two axes. Each column takes a few steps of its own, so they should be small."""
    if x.rank < 2 or x.shape[-2] != x.shape[-1]:
        raise InputError(f"a tensor of {list(x.shape)} does not hold square matrices")
    batch = x.shape[:-2]
    product = broadcast(constant(1, x.dtype), (*batch, 1, 1))
    for size in range(x.shape[-1], 0, -1):
        best = arg_reduce("max", apply("abs", take(x, {-1: slice(1)})), -2, keep=True)
        chosen = pick_elements(x, broadcast(best, (*batch, 1, size)), -2)
        pivot, pivot_row = take(chosen, {-1: slice(1)}), take(chosen, {-1: slice(1, None)})
        product = apply(lambda total, p, n: total * select(n > 0, -p, p), product, pivot, best)
        # The first row takes the place of the chosen one.
        later = reshape(apply("add", counting(size - 1, INT64), 1), (size - 1, 1))
        x = apply(
            lambda n, b, first, own: select(call("equal", n, b), first, own),
            later,
            best,
            take(x, {-2: slice(1)}),
            take(x, {-2: slice(1, None)}),
        )
        factors = apply(lambda v, p: select(call("equal", p, 0), 0, v / p), take(x, {-1: slice(1)}), pivot)
        x = apply(lambda v, f, above: v - f * above, take(x, {-1: slice(1, None)}), factors, pivot_row)
    return reshape(product, batch)
