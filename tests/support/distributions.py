"""Statistical tests of random numbers. A sound generator fails each for about one seed in 100,000."""

import math

import numpy as np

_DEVIATIONS = 4.5


def normal_cdf(x):
    return 0.5 + 0.5 * np.vectorize(math.erf)(x / math.sqrt(2))


def assert_drawn_from(values, cdf):
    """By the test of Kolmogorov and Smirnov."""
    shares = cdf(np.sort(values.astype(float), axis=None))
    assert np.abs(shares - np.linspace(0, 1, shares.size)).max() < 2.5 / math.sqrt(shares.size)


def assert_shares(values, shares):
    """Of the integers from 0. One with a share of 0 or 1 must occur never or always."""
    counts, shares = np.bincount(values.ravel().astype(int), minlength=len(shares)), np.array(shares, float)
    assert (np.abs(counts - values.size * shares) <= _DEVIATIONS * np.sqrt(values.size * shares * (1 - shares))).all()


def assert_unrelated(*samples):
    correlations = np.corrcoef([x.ravel().astype(float) for x in samples]) - np.eye(len(samples))
    assert np.abs(correlations).max() < _DEVIATIONS / math.sqrt(samples[0].size)
