"""Normalisation in NumPy, and its gradients by finite differences."""

import numpy as np

from tests.support.catalogue import by_differences


def statistics(x, axes, epsilon):
    """The mean, the variance and the inverse deviation."""
    variance = x.var(axes, keepdims=True)
    return x.mean(axes, keepdims=True), variance, (variance + epsilon) ** -0.5


def normalised(x, gamma, beta, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon) * gamma + beta


def gradients(function, dy, x, gamma):
    """Those of `function(x, gamma, beta)`, for each of the three."""
    x, gamma, beta = x.astype(float), gamma.astype(float), np.zeros(gamma.shape)
    return [
        by_differences(lambda v: function(v, gamma, beta), x, dy),
        by_differences(lambda v: function(x, v, beta), gamma, dy),
        by_differences(lambda v: function(x, gamma, v), beta, dy),
    ]
