"""Sorting, and the top values along an axis."""

import math
from functools import partial
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import INT64, Array, Shape, carrier
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Routine
from crosskern.ir.sizes import highest, lowest, minimum
from crosskern.ir.symbolic import symbolic_value
from crosskern.ops.basic import apply, as_axis, as_extent, constant, length
from crosskern.ops.checks import reject, reject_outside
from crosskern.ops.movement import move_axis, pick_elements
from crosskern.ops.routines import routine

_FEW = 48  # so few top values are found sooner with a heap than with radix sorts
_CANDIDATES = 3  # that are sorted at a time, for each top value


def top_k(x: Node, k: int, along_axis: int, largest: bool) -> tuple[Node, Node]:
    """Returns the top `k` values and their indices, sorted. Ties keep their order, and a NaN is above all others."""
    a = as_axis(along_axis, x.rank)
    extent = x.shape[a]
    if k < 0 or highest(extent - k) < 0:
        raise InputError(f"an axis of {extent} has no top {k}")
    if lowest(extent - k) < 0:
        reject(apply("less", constant(extent - k), 0), f"an axis is too short for its top {k}")
        k = minimum(k, extent)
    rows, entry = move_axis(x, a, -1), 16 if x.dtype.itemsize == 8 else 8
    sizes: Shape = math.prod(rows.shape[:-1]), extent, k
    if highest(k) <= _FEW:
        name, work = "heap_select", entry * highest(k)
    else:
        room = min(_CANDIDATES * highest(k), highest(extent))
        name, sizes, work = "radix_select", (*sizes, room), 512 * entry + 2 * entry * room
    kind = Routine(f"{name}<{str(bool(largest)).lower()}>", "sort.h", sizes, partial(_first, largest), lambda _: work)
    indices = move_axis(routine(kind, [rows], (*rows.shape[:-1], k), INT64), -1, a)
    return pick_elements(x, indices, a), indices


def top_count(k: Node, extent: int) -> int:
    """An operand that says how many values to take from an axis. If data decides that, it is an open size."""
    if (value := symbolic_value(k)) is not None:
        return as_extent(value.item())
    reject_outside(k, 0, extent, "the number of top values")
    return length(k, 0, extent)


def _first(largest: bool, _: int, extent: int, k: int, *others: Any) -> Array:
    x = others[-1].astype(carrier(others[-1].dtype), copy=False)
    if largest:  # a stable sort of the reversed row, reversed again, has the ties in their order
        return np.asarray(extent - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1][..., :k])
    return np.argsort(x, stable=True)[..., :k]
