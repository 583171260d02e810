"""Decision trees, and the rewriting of all their tests as one: whether an integer key exceeds a bound.

Keys are in the order of the floats that they stand for, so the rewriting is exact, even where a processor flushes tiny
numbers to zero. The key of a NaN is the lowest or the highest, whichever sends it the right way.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from crosskern.ir.dtypes import INT64, Array, DType, limits
from crosskern.ir.expr import Expr, call, reinterpret, select


class Mode(IntEnum):
    """How a branch compares a feature with its threshold, or with its set."""

    LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)


@dataclass(frozen=True)
class Trees:
    """Branches, and the votes of leaves. A node is the position of a branch, or `~position` of a leaf."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    is_nan_true: Array  # otherwise a NaN passes only NEQ
    leaf_count: int
    voters: Array  # the leaf of each vote
    targets: Array
    weights: Array
    sets: Mapping[int, Array] = field(default_factory=dict)  # by branch


class Splits(NamedTuple):
    """Each leads to its high node if the key exceeds its bound, and otherwise to its low one."""

    features: Array
    is_nan_low: Array
    bounds: Array
    low: Array
    high: Array


def key_type(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def key(x: Expr) -> Expr:
    """The key of a float that is not NaN. Both zeros have the same."""
    bits = reinterpret(x, key_type(x.dtype))
    return select(bits < 0, -call("bit_and", bits, limits(bits.dtype)[1]), bits)


def _keys(values: Array) -> Array:
    magnitudes = np.abs(values).view(key_type(values.dtype)).astype(INT64)
    return np.where(np.signbit(values), -magnitudes, magnitudes)


def as_splits(trees: Trees, dtype: DType) -> Splits:
    """Each branch keeps its position. One that asks for equality becomes a search, whose further splits come last."""
    modes, thresholds = trees.modes, trees.thresholds.astype(dtype)
    is_true_low = modes <= Mode.LT
    splits = Splits(
        trees.features.copy(),
        trees.is_nan_true == is_true_low,
        _keys(thresholds) - np.isin(modes, (Mode.LT, Mode.GTE)),
        np.where(is_true_low, trees.if_true, trees.if_false),
        np.where(is_true_low, trees.if_false, trees.if_true),
    )
    further: list[Sequence[int]] = []
    infinity = _keys(np.array(np.inf, dtype)).item()

    def search(feature: int, bounds: Sequence[int], ends: Sequence[int]) -> Sequence[int]:
        """The first split of a bisection, which leads to the end that lies between the bounds around the key."""
        half, children = len(bounds) // 2, []
        for own, own_ends in (bounds[:half], ends[: half + 1]), (bounds[half + 1 :], ends[half + 1 :]):
            if own:
                further.append(search(feature, own, own_ends))
            children.append(len(modes) + len(further) - 1 if own else own_ends[0])
        return feature, False, bounds[half], *children

    for n in np.flatnonzero((modes >= Mode.EQ) | np.isnan(thresholds)).tolist():
        values = trees.sets[n].astype(dtype) if modes[n] == Mode.MEMBER else thresholds[n : n + 1]
        inside, outside = (trees.if_true[n], trees.if_false[n])[:: -1 if modes[n] == Mode.NEQ else 1]
        members = np.unique(_keys(values[~np.isnan(values)])).tolist()
        bounds = [bound for member in members for bound in (member - 1, member)]
        ends = [*[outside, inside] * len(members), outside]
        if trees.is_nan_true[n] or not members:
            bounds, ends = [*bounds, infinity], [*ends, trees.if_true[n] if trees.is_nan_true[n] else outside]
        for column, value in zip(splits, search(trees.features[n], bounds, ends), strict=True):
            column[n] = value
    columns = np.array(further, INT64).reshape(-1, len(splits)).T
    return Splits(*(np.append(old, new.astype(old.dtype)) for old, new in zip(splits, columns, strict=True)))
