"""Layers that draw random numbers, in ways that give the same result whichever numbers are drawn."""

import numpy as np
from onnx import TensorProto

from crosskern.fuzzing.onnx_builder import Builder, Value


def _silenced(b: Builder, x: Value) -> Value:
    """Noise with a scale of zero, as a voice is verified."""
    return b.node("Add", x, b.node("Mul", b.node("RandomNormalLike", x), 0.0))


def _within_range(b: Builder, x: Value) -> Value:
    low = float(b.draw.between(-3, 3))
    drawn = b.node("RandomUniform", shape=x.shape, low=low, high=low + 2)
    is_inside = b.node("And", b.node("GreaterOrEqual", drawn, low), b.node("LessOrEqual", drawn, low + 2))
    return b.node("Where", is_inside, x, 9.0)


def _certain(b: Builder, x: Value) -> Value:
    """Probabilities of 0 and 1. Runtimes differ on which of the two Bernoulli gives, so only their sum is kept."""
    chances = b.draw.random.integers(0, 2, x.shape[-1:]).astype(float)
    return b.node("Mul", x, b.node("Add", b.node("Bernoulli", chances), b.node("Bernoulli", 1 - chances)))


def _undone_dropout(b: Builder, x: Value) -> Value:
    ratio = b.draw.pick(0.25, 0.5, 0.75)
    y, is_kept = b.nodes("Dropout", x, ratio, True, count=2)
    return b.node("Where", is_kept, b.node("Mul", y, 1 - ratio), b.node("Add", y, x))


def _only_class(b: Builder, x: Value) -> Value:
    classes = x.shape[-1]
    logits = np.where(np.arange(classes) == b.draw.between(0, classes - 1), 0.0, -1e4)
    drawn = b.node("Multinomial", logits[None], sample_size=b.draw.between(1, 3), dtype=TensorProto.INT64)
    return b.node("Gather", x, b.node("Reshape", drawn, [-1]), axis=-1)


def noise(b: Builder, x: Value) -> Value | None:
    return b.draw.pick(_silenced, _within_range, _certain, _undone_dropout, _only_class)(b, x) if x.rank else None
