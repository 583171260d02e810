"""Packs decision trees into the tables that templates/kernels/forest.h describes and walks."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import C_TYPES, INT32, INT64, UINT16, UINT32, UINT64, Array, DType, limits
from crosskern.ir.expr import Expr, call, cast, select
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Routine
from crosskern.ir.scalars import SCALAR_OPS, identity
from crosskern.ops.basic import apply, constant
from crosskern.ops.functions import is_nan
from crosskern.ops.movement import pick
from crosskern.ops.routines import routine
from crosskern.ops.splits import Trees, as_splits, key, key_type

_GROUP = 8  # the most trees that the kernel walks at once
_WALKS = 1 << 18  # that NumPy takes at once


class _Format(NamedTuple):
    op: str
    is_listed: bool
    targets: int


def forest(op: str, x: Node, trees: Trees, targets: int) -> Node:
    """For each row of floats, joins the votes for each target by add, min or max. One with no vote gets 0."""
    _check(trees, x.shape[1], targets)
    splits, start = as_splits(trees, x.dtype), np.array(identity(op, x.dtype), x.dtype)
    # From here on the leaves are numbered after the splits. One more leaf, with a vote that changes nothing, is the
    # root of the trees that fill up the last group.
    count, fillers = len(splits.bounds), np.full(-len(trees.roots) % _GROUP, ~trees.leaf_count)
    roots, low, high = (np.where(n < 0, count + ~n, n) for n in (np.append(trees.roots, fillers), *splits[-2:]))
    trees = replace(
        trees,
        leaf_count=trees.leaf_count + 1,
        voters=np.append(trees.voters, trees.leaf_count),
        targets=np.append(trees.targets, 0),
        weights=np.append(trees.weights.astype(x.dtype), start),
    )
    levels, owners = _levels(roots, low, high, count + trees.leaf_count)
    nodes, tops, pairs = _slots(roots, low, high, levels, owners)
    at_splits, at_leaves = np.flatnonzero(nodes < count), np.flatnonzero(nodes >= count)

    # A column is a feature and the side of its NaN. The first is always lowest.
    columns, column_of = np.unique(np.append(-1, 2 * splits.features + splits.is_nan_low), return_inverse=True)
    table, own = np.zeros((3, len(nodes)), INT64), nodes[at_splits]
    table[:, at_splits] = splits.bounds[own], column_of[own + 1], pairs[own] - at_splits

    tree_targets, leaves = _sole_targets(trees, levels, low, high)[roots], nodes[at_leaves] - count
    if is_listed := bool((tree_targets < 0).any()):
        votes, firsts = _listed(trees, start)
        table[0, at_leaves] = len(nodes) + firsts[leaves] - at_leaves
        table = np.concatenate([table, votes], 1)
    else:
        weights = np.zeros(trees.leaf_count, x.dtype)
        weights[trees.voters] = trees.weights
        table[0, at_leaves] = weights[leaves].view(key_type(x.dtype))

    word, half = (UINT32, UINT16) if x.dtype.itemsize == 4 and table[1:].max() < 2**16 else (UINT64, UINT32)
    words = np.stack([table[0].astype(word), table[1:].T.astype(half, order="C").view(word)[:, 0]], 1)
    words[at_splits, 0] += _zero_key(word)
    tables = constant(np.stack([tops, tree_targets], 1), INT32), constant(words), constant(start)
    layout, tree_count = _Format(op, is_listed, targets), len(roots) - len(fillers)
    arguments = op.title(), str(is_listed).lower(), C_TYPES[half], len(levels), len(columns), targets
    kind = Routine(
        f"forest<{', '.join(map(str, arguments))}>",
        "forest.h",
        (x.shape[0], tree_count),
        partial(_scores, layout),
        error=partial(_error, layout, tree_count) if op == "add" and tree_count > 1 else None,
    )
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


def _slots(roots: Array, low: Array, high: Array, levels: list[Array], owners: Array) -> tuple[Array, Array, Array]:
    """Each tree has a slot for its root, and then, level by level, a pair of slots for the children of each split.

    Returns the node in each slot, the slot of each root, and the pair of each split.
    """
    order = np.concatenate([roots[:0], *levels])
    order = order[np.argsort(owners[order], stable=True)]
    pairs = np.zeros(len(low), INT64)
    pairs[order] = 2 * np.arange(len(order)) + owners[order] + 1
    tops = 2 * np.searchsorted(owners[order], np.arange(len(roots))) + np.arange(len(roots))
    nodes = np.empty(2 * len(order) + len(roots), INT64)
    nodes[tops], nodes[pairs[order]], nodes[pairs[order] + 1] = roots, low[order], high[order]
    return nodes, tops, pairs


def _sole_targets(trees: Trees, levels: list[Array], low: Array, high: Array) -> Array:
    """For each node, the target for which each leaf below it has its one vote, or -1."""
    found = np.full(len(low) + trees.leaf_count, -1)
    found[len(low) + trees.voters] = np.where(np.bincount(trees.voters)[trees.voters] == 1, trees.targets, -1)
    for level in reversed(levels):
        found[level] = np.where(found[low[level]] == found[high[level]], found[low[level]], -1)
    return found


def _listed(trees: Trees, start: Array) -> tuple[Array, Array]:
    """The slots of the votes, and each leaf's first. A vote that changes nothing is only for a leaf with no other."""
    counts = trees.weights != start
    idle = np.flatnonzero(np.bincount(trees.voters[counts], minlength=trees.leaf_count) == 0)
    order = np.argsort(voters := np.append(trees.voters[counts], idle), stable=True)
    weights = np.append(trees.weights[counts], np.full(len(idle), start))[order]
    targets, voters = np.append(trees.targets[counts], np.zeros_like(idle))[order], voters[order]
    votes = np.stack([weights.view(key_type(start.dtype)), targets, np.diff(voters, append=-1) == 0])
    return votes, np.searchsorted(voters, np.arange(trees.leaf_count))


def _zero_key(word: DType) -> Any:
    """The kernel's keys have no sign, since a processor adds the carry of their comparison in one instruction."""
    return word.type(1 << 8 * word.itemsize - 1)


def _keys(x: Node, columns: Array, word: DType) -> Node:
    def column(value: Expr, if_nan: Expr, is_fixed: Expr) -> Expr:
        return select(is_nan(value) | is_fixed, if_nan, cast(key(value), word) + _zero_key(word))

    if_nan = np.array(limits(word), word)[1 - columns % 2]
    return apply(column, pick(x, constant(columns // 2), 1), constant(if_nan), constant(columns < 0))


def _scores(layout: _Format, rows: int, count: int, *operands: Array, squared: bool = False) -> Array:
    keys, trees, table, start = operands
    _, _, columns, distances = np.ascontiguousarray(table).view(f"u{table.itemsize // 2}").T
    scores, bounds, join = np.full((rows, layout.targets), start), table[:, 0], SCALAR_OPS[layout.op].numpy
    last_votes = np.flatnonzero(distances == 0)
    for first in range(0, count, step := _WALKS // max(rows, 1) + 1):
        slots, target = np.repeat(trees[:count][first : first + step].astype(INT64), rows, 0).T.copy()
        row, walking = np.arange(len(slots)) % max(rows, 1), np.arange(len(slots))
        while (walking := walking[distances[slots[walking]] != 0]).size:
            at = slots[walking]
            slots[walking] = at + distances[at] + (bounds[at] < keys[row[walking], columns[at]])
        if layout.is_listed:
            slots += bounds[slots].astype(INT64)
            lengths = last_votes[np.searchsorted(last_votes, slots)] + 1 - slots
            slots = np.repeat(slots - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
            row, target = np.repeat(row, lengths), columns[slots]
        weights = bounds[slots].astype(key_type(start.dtype)).view(start.dtype)
        join.at(scores, (row, target), weights**2 if squared else weights)  # type: ignore[attr-defined]
    return scores


def _error(layout: _Format, count: int, keys: Array, trees: Array, table: Array, start: Array) -> Array:
    """Each addition rounds a partial sum, and those stray as far as a random walk of the votes."""
    scores = partial(_scores, layout, len(keys), count, keys, trees, table, start)
    size = np.hypot(scores(), np.sqrt(scores(squared=True)))
    return np.asarray(np.finfo(start.dtype).eps / 4 * np.sqrt(count) * size)
