"""ONNX's Fourier transforms, as products with a constant matrix. The last axis is the real and any imaginary part."""

import numpy as np

from crosskern.importers.model import Converter, require
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, as_axis, compute, constant, known, reshape
from crosskern.ops.fourier import dft
from crosskern.ops.movement import take, transpose


def _transform(x: Node, length: int, inverse: bool, onesided: bool) -> Node:
    require("the extent of its last axis", x.shape[-1], *((1,) if onesided else (1, 2)))
    return dft(x, length, onesided, inverse)


def _dft(
    x: Node,
    length: Node | None = None,
    given: Node | None = None,
    *,
    opset: int,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Node:
    axis = as_axis(known(given, "axis").item() if given else axis if opset < 20 else -2, x.rank)
    order = [*(a for a in range(x.rank - 1) if a != axis), axis, x.rank - 1]
    is_to_real, rows = inverse and onesided, transpose(x, order)
    count = known(length, "dft_length").item() if length else 2 * x.shape[axis] - 2 if is_to_real else x.shape[axis]
    result = _to_real(rows, count) if is_to_real else _transform(rows, count, bool(inverse), bool(onesided))
    return transpose(result, np.argsort(order).tolist())


def _to_real(x: Node, length: int) -> Node:
    """The inverse of a one-sided transform. A bin counts twice if it also stands for its mirror image."""
    x = take(x, {-2: slice(length // 2 + 1)})
    counts = constant(np.where(2 * np.arange(x.shape[-2]) % length, 2, 1)[:, None], x.dtype)
    return take(_transform(apply("multiply", x, counts), length, True, False), {-1: slice(1)})


def _stft(x: Node, step: Node, window: Node | None = None, length: Node | None = None, *, onesided: int = 1) -> Node:
    (batch, samples, parts), hop = x.shape, known(step, "frame_step").item()
    size = known(length, "frame_length").item() if length else window.size if window else samples
    frames = compute((batch, (samples - size) // hop + 1, size, parts), lambda n, f, i, p: x.at(n, f * hop + i, p))
    weighted = apply("multiply", frames, reshape(window, (size, 1))) if window else frames
    return _transform(weighted, size, False, bool(onesided))


CONVERTERS: dict[str, Converter] = {"DFT": _dft, "STFT": _stft}
