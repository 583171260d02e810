"""Activation functions in NumPy, for expected values."""

import math

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def swish(x, slope=1):
    return x * sigmoid(slope * x)


def gelu(x):
    return x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def softmax(x, axes=-1):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)
