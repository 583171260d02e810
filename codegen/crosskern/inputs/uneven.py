"""Adds zero regions and outliers to seeded inputs, which expose kernels that mix neighbouring values."""

from collections.abc import Iterator, Sequence

import numpy as np

from crosskern.inputs.feed import Feed
from crosskern.inputs.samples import Recipe, extremes
from crosskern.inputs.slots import Slot
from crosskern.ir.dtypes import Array

_MIN_SIZE = 16  # values: a smaller input is more likely a setting than a signal
_MIN_EXTENT = 6
_OUTLIERS = 9999.5, 999.5, 99.5, 9.5  # not whole, or they would be taken for counts and never nudged


def uneven_cases(feed: Feed, n: int) -> Iterator[list[Array]]:
    """Yields inputs to try, most extreme first. Of four cases, the third has zero regions and the last outliers."""
    if n % 4 < 2:
        return
    arrays = feed.case(n)
    seeded = {k: slot for k, slot in enumerate(feed.slots) if slot.name in feed.recipes and arrays[k].size >= _MIN_SIZE}
    if n % 4 == 2:
        signals = [k for k, slot in seeded.items() if _takes_zeros(slot, feed.recipes[slot.name])]
        random = np.random.default_rng([feed.seed, n])
        if signals:
            yield [_with_zeros(x, seeded[k], random) if k in signals else x for k, x in enumerate(arrays)]
    elif free := [k for k, slot in seeded.items() if feed.recipes[slot.name].is_guess]:
        k = max(free, key=lambda k: arrays[k].size)
        for outlier in _OUTLIERS:
            if outlier < extremes(seeded[k].dtype)[1]:
                yield [*arrays[:k], _with_outliers(arrays[k], outlier, (feed.seed, n)), *arrays[k + 1 :]]


def _takes_zeros(slot: Slot, recipe: Recipe) -> bool:
    return not recipe.is_mask and recipe.low <= slot.zero_point <= recipe.high and recipe.low < recipe.high


def _with_zeros(x: Array, slot: Slot, random: np.random.Generator) -> Array:
    """Zeroes a third of each long axis at one of its ends, as letterboxing or silence would."""
    x = x.copy()
    for axis, extent in enumerate(x.shape):
        if extent >= min(_MIN_EXTENT, max(x.shape)):
            x.swapaxes(0, axis)[:: random.choice([1, -1])][: -(-extent // 3)] = slot.zero_point
    return x


def _with_outliers(x: Array, outlier: float, seed: Sequence[int]) -> Array:
    """Plants one outlier of each sign."""
    x = x.copy()
    x.flat[np.random.default_rng(seed).choice(x.size, 2, replace=False)] = outlier, -outlier
    return x
