"""Packs decision trees into the tables that templates/kernels/forest.h describes and walks."""

from functools import partial
from typing import NamedTuple

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import INT32, INT64, Array, DType, limits
from crosskern.ir.expr import Expr, call, cast, select
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Routine
from crosskern.ir.scalars import SCALAR_OPS, identity
from crosskern.ops.basic import apply, constant
from crosskern.ops.functions import is_nan
from crosskern.ops.movement import pick
from crosskern.ops.routines import routine
from crosskern.ops.splits import Trees, as_splits, key, key_type

_WALKS = 1 << 18  # that NumPy takes at once


class _Format(NamedTuple):
    op: str
    is_listed: bool
    column_bits: int


def forest(op: str, x: Node, trees: Trees, targets: int) -> Node:
    """For each row of floats, joins the votes for each target by add, min or max. One with no vote gets 0."""
    _check(trees, x.shape[1], targets)
    splits, start = as_splits(trees, x.dtype), np.array(identity(op, x.dtype), x.dtype)
    count = len(splits.bounds)
    # From here on the leaves are numbered after the splits.
    roots, low, high = (np.where(n < 0, count + ~n, n) for n in (trees.roots, splits.low, splits.high))
    levels, owners = _levels(roots, low, high, count + trees.leaf_count)

    # Each tree has a slot for its root, and then a pair of slots for the children of each split.
    order = np.concatenate([roots[:0], *levels])
    order = order[np.argsort(owners[order], stable=True)]
    pairs = np.zeros(len(owners), INT64)
    pairs[order] = 2 * np.arange(len(order)) + owners[order] + 1
    tops = 2 * np.searchsorted(owners[order], np.arange(len(roots))) + np.arange(len(roots))
    nodes = np.empty(2 * len(order) + len(roots), INT64)
    nodes[tops], nodes[pairs[order]], nodes[pairs[order] + 1] = roots, low[order], high[order]
    slots, is_leaf = np.arange(len(nodes)), nodes >= count

    # A column is a feature and the side of its NaN, after the column that is always lowest.
    columns, column_of = np.unique(np.append(-1, 2 * splits.features + splits.is_nan_low), return_inverse=True)
    column_bits, at_splits = (len(columns) - 1).bit_length(), nodes[~is_leaf]
    table = np.zeros((len(nodes), 2), INT64)
    table[~is_leaf, 0] = splits.bounds[at_splits]
    table[~is_leaf, 1] = (pairs[at_splits] - slots[~is_leaf]) << column_bits | column_of[at_splits + 1]

    tree_targets, leaves = _sole_targets(trees, levels, low, high)[roots], nodes[is_leaf] - count
    if is_listed := bool((tree_targets < 0).any()):
        votes, firsts = _listed(trees, start)
        table[is_leaf, 0] = len(table) + firsts[leaves] - slots[is_leaf]
        table = np.concatenate([table, votes])
    else:
        weights = np.empty(trees.leaf_count, x.dtype)
        weights[trees.voters] = trees.weights
        table[is_leaf, 0] = weights[leaves].view(key_type(x.dtype))

    word = key_type(x.dtype) if table[:, 1].max(initial=0) < 2**31 else INT64
    layout, sizes = _Format(op, is_listed, column_bits), (x.shape[0], len(roots), targets)
    name = f"forest<{op.title()}, {str(is_listed).lower()}, {len(columns)}, {column_bits}>"
    error = partial(_error, layout, targets) if op == "add" and len(roots) > 1 else None
    tables = constant(np.stack([tops, tree_targets], 1), INT32), constant(table.astype(word)), constant(start)
    kind = Routine(name, "forest.h", sizes, partial(_scores, layout), error=error)
    scores = routine(kind, [_keys(x, columns, word), *tables], (x.shape[0], targets), x.dtype)
    return scores if op == "add" else apply(lambda s: select(call("equal", s, start.item()), 0, s), scores)


def _check(trees: Trees, features: int, targets: int) -> None:
    """The kernel checks no position."""
    nodes = np.concatenate([trees.roots, trees.if_true, trees.if_false])
    for role, positions, count in (
        ("feature", trees.features, features),
        ("target", trees.targets, targets),
        ("branch", nodes[nodes >= 0], len(trees.modes)),
        ("leaf", np.append(~nodes[nodes < 0], trees.voters), trees.leaf_count),
    ):
        if (wrong := positions[(positions < 0) | (positions >= count)]).size:
            raise InputError(f"a tree has the {role} {wrong[0]}, but there are only {count}")


def _levels(roots: Array, low: Array, high: Array, total: int) -> tuple[list[Array], Array]:
    """Groups the splits that the roots lead to, each after its parents. Also gives the last tree to reach each node."""
    owners, waiting = np.full(total, -1), np.bincount(np.append(low, high), minlength=total)
    np.maximum.at(owners, roots, np.arange(len(roots)))
    levels, level = [], np.flatnonzero(waiting[: len(low)] == 0)
    while level.size:
        levels.append(level[owners[level] >= 0])
        children = np.append(low[level], high[level])
        np.maximum.at(owners, children, np.tile(owners[level], 2))
        np.subtract.at(waiting, children, 1)
        level = np.unique(children[(waiting[children] == 0) & (children < len(low))])
    if waiting.any():
        raise InputError("a tree has a branch that leads back to itself")
    return levels, owners


def _sole_targets(trees: Trees, levels: list[Array], low: Array, high: Array) -> Array:
    """For each node, the target for which each leaf below it has its one vote, or -1."""
    found = np.full(len(low) + trees.leaf_count, -1)
    found[len(low) + trees.voters] = np.where(np.bincount(trees.voters)[trees.voters] == 1, trees.targets, -1)
    for level in reversed(levels):
        found[level] = np.where(found[low[level]] == found[high[level]], found[low[level]], -1)
    return found


def _listed(trees: Trees, start: Array) -> tuple[Array, Array]:
    """The table of votes, and each leaf's first. A vote that changes nothing is kept only if a leaf has no other."""
    counts = trees.weights != start
    idle = np.flatnonzero(np.bincount(trees.voters[counts], minlength=trees.leaf_count) == 0)
    order = np.argsort(voters := np.append(trees.voters[counts], idle), stable=True)
    weights = np.append(trees.weights[counts], np.full(len(idle), start)).astype(start.dtype)[order]
    targets, voters = np.append(trees.targets[counts], np.zeros_like(idle))[order], voters[order]
    goes_on = np.diff(voters, append=-1) == 0
    votes = np.stack([weights.view(key_type(start.dtype)), 2 * targets + goes_on], 1)
    return votes, np.searchsorted(voters, np.arange(trees.leaf_count))


def _keys(x: Node, columns: Array, word: DType) -> Node:
    def column(value: Expr, if_nan: Expr, is_fixed: Expr) -> Expr:
        return select(is_nan(value) | is_fixed, if_nan, cast(key(value), word))

    if_nan = np.array(limits(word), word)[1 - columns % 2]
    return apply(column, pick(x, constant(columns // 2), 1), constant(if_nan), constant(columns < 0))


def _scores(layout: _Format, rows: int, count: int, targets: int, *operands: Array, squared: bool = False) -> Array:
    keys, trees, table, start = operands
    scores, (bounds, links) = np.full((rows, targets), start), table.T
    for first in range(0, count, step := _WALKS // max(rows, 1) + 1):
        slots, target = np.repeat(trees[first : first + step].astype(INT64), rows, 0).T.copy()
        row, walking = np.arange(len(slots)) % max(rows, 1), np.arange(len(slots))
        while (walking := walking[links[slots[walking]] != 0]).size:
            distance, column = np.divmod(links[slots[walking]], 1 << layout.column_bits)
            slots[walking] += distance + (keys[row[walking], column] > bounds[slots[walking]])
        if layout.is_listed:
            slots += bounds[slots]
            ends = np.flatnonzero(links % 2 == 0)
            lengths = ends[np.searchsorted(ends, slots)] + 1 - slots
            slots = np.repeat(slots - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
            row, target = np.repeat(row, lengths), links[slots] >> 1
        weights = bounds[slots].astype(key_type(start.dtype)).view(start.dtype)
        SCALAR_OPS[layout.op].numpy.at(scores, (row, target), weights**2 if squared else weights)  # type: ignore[attr-defined]
    return scores


def _error(layout: _Format, targets: int, keys: Array, trees: Array, table: Array, start: Array) -> Array:
    """Each addition rounds a partial sum, and those stray as far as a random walk of the votes."""
    scores = partial(_scores, layout, len(keys), len(trees), targets, keys, trees, table, start)
    size = np.hypot(scores(), np.sqrt(scores(squared=True)))
    return np.asarray(np.finfo(start.dtype).eps / 4 * np.sqrt(len(trees)) * size)
