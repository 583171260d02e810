"""Estimates with their 95% confidence intervals. They take the samples to be independent."""

import math
from typing import NamedTuple

import numpy as np

from crosskern.ir.dtypes import Array

CONFIDENCE = 0.95
_Z = 1.959963984540054  # the normal quantile for it


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def proportion(hits: Array) -> Estimate:
    """The share of true values, with Wilson's interval."""
    return _wilson(np.count_nonzero(hits) / len(hits), len(hits))


def auc(scores: Array, is_positive: Array) -> Estimate:
    """The area under the ROC curve, in which equal scores count half, with DeLong's interval on the logit scale.

    A sample whose score is NaN loses against every sample of the other class.
    """
    sides = scores[is_positive], scores[~is_positive]
    wins = _share_below(*sides), _share_below(-sides[1], -sides[0])
    area, fewest = float(wins[0].mean()), min(map(len, sides))
    variance = sum(float(x.var(ddof=1)) / len(x) for x in wins) if fewest > 1 else 0
    if not variance:  # as when the classes do not overlap, which is no proof that they never will
        return _wilson(area, fewest)
    logit, reach = math.log(area / (1 - area)), _Z * math.sqrt(variance) / (area * (1 - area))
    return Estimate(area, *(0.5 + math.tanh(x / 2) / 2 for x in (logit - reach, logit + reach)))


def snr(signal: Array, noise: Array) -> Estimate:
    """The ratio of the samples' summed energies in decibels, with the delta method's interval."""
    value = float(decibels(signal.sum(), noise.sum()))
    if not math.isfinite(value):
        return Estimate(value, value, value)
    if len(signal) < 2:
        return Estimate(value, -math.inf, math.inf)
    shares = signal / signal.mean() - noise / noise.mean()
    reach = _Z * 10 / math.log(10) * float(shares.std(ddof=1)) / math.sqrt(len(signal))
    return Estimate(value, value - reach, value + reach)


def decibels(signal: Array, noise: Array) -> Array:
    """It is infinite where there is no noise, and minus infinity where either energy is not finite."""
    with np.errstate(all="ignore"):
        ratio = np.where(noise == 0, np.inf, 10 * np.log10(signal / noise))
    return np.where(np.isfinite(signal) & np.isfinite(noise), ratio, -np.inf)


def _wilson(share: float, count: int) -> Estimate:
    pull = _Z**2 / count
    middle, reach = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = ((middle + side * reach) / (1 + pull) for side in (-1, 1))
    return Estimate(float(share), low if share > 0 else 0.0, high if share < 1 else 1.0)


def _share_below(scores: Array, others: Array) -> Array:
    ordered = np.sort(others[~np.isnan(others)])
    below = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return np.where(np.isnan(scores), 0, below / (2 * len(others)))
