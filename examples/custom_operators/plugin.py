"""Two custom operators: one composed of NumPy's functions, and one in C. docs/custom-operators.md explains them."""

import numpy as np

import crosskern


@crosskern.operator(onnx="com.example.Snake", tflite="Snake", torch="example::snake")
def snake(x, *, alpha=1.0):
    return x + np.sin(alpha * x) ** 2 / alpha


@crosskern.operator(onnx="com.example.Envelope", tflite="Envelope", torch="example::envelope", source="envelope.c")
def envelope(c, x, *, decay):
    """Follows the peaks of each row, and counts them."""
    levels = np.empty_like(x)
    peaks = np.empty_like(x, np.int32, shape=x.shape[:-1])
    c.follow_peaks(x, peaks.size, x.shape[-1], decay, levels, peaks)
    return levels, peaks
