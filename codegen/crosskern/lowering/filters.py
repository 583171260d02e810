"""Judges from a float convolution's weights which rounding errors its results can bear.

Weights are `[*window, channels, outputs]`.
"""

import numpy as np

from crosskern.ir.dtypes import FLOAT32, Array

_GRID = 2**10  # steps up to a filter's largest weight: on so coarse a grid, sums of whole numbers are exact
_NEGLIGIBLE = 1 / 64  # of a filter's typical weight
_MAX_NEGLIGIBLE_SHARE = 1 / 4
_UNUSED = 2.0**-60  # the least importance: even a channel without weights must not overflow a transform


def looks_trained(weights: Array) -> bool:
    """Whether each filter's plain sum errs in proportion to its whole window, so that another method may do so too.

    A designed filter does better than that, and a model can depend on it. A count of mask pixels is exact, a blur of
    squares is never negative, and an edge detector ignores whatever lies under its zeros.
    """
    if not np.isfinite(weights).all():
        return False
    filters = _normalised(weights)
    if not filters.size:
        return False
    has_both_signs = (filters.min((0, 1)) < 0) & (filters.max((0, 1)) > 0)
    is_on_a_grid = (np.rint(filters * _GRID) == filters * _GRID).all((0, 1))
    used = (importance := channel_importance(weights)) > _UNUSED
    energies = np.square(filters[:, used] / importance[used, None])
    negligible = (energies < _NEGLIGIBLE**2 * energies.mean((0, 1))).mean((0, 1))
    return bool((has_both_signs & ~is_on_a_grid & (negligible <= _MAX_NEGLIGIBLE_SHARE)).all())


def channel_importance(weights: Array) -> Array:
    """The root mean square of each channel's weights, where all filters count alike."""
    return np.asarray(np.maximum(np.sqrt(np.square(_normalised(weights)).mean((0, 2))), _UNUSED), FLOAT32)


def _normalised(weights: Array) -> Array:
    """As `[taps, channels, outputs]`, without the filters of zeros. A power of two brings each to just below 1."""
    filters = weights.reshape(-1, *weights.shape[-2:])
    largest = np.abs(filters).max((0, 1))
    return np.asarray(np.ldexp(filters[..., largest > 0], -np.frexp(largest[largest > 0])[1]))
