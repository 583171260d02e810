"""ONNX's Fourier transforms. The last axis is the real and any imaginary part."""

from crosskern.errors import InputError
from crosskern.importers.model import Converter, require
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, as_axis, compute, known, reshape
from crosskern.ops.fourier import dft, inverse_real_dft
from crosskern.ops.movement import move_axis, unsqueeze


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
    if axis == x.rank - 1:
        raise InputError("its axis is the last, which holds the real and imaginary parts")
    is_to_real, rows = inverse and onesided, move_axis(x, axis, -2)
    count = known(length, "dft_length").item() if length else 2 * x.shape[axis] - 2 if is_to_real else x.shape[axis]
    result = inverse_real_dft(rows, count) if is_to_real else _transform(rows, count, bool(inverse), bool(onesided))
    return move_axis(result, -2, axis)


def _stft(x: Node, step: Node, window: Node | None = None, length: Node | None = None, *, onesided: int = 1) -> Node:
    x = unsqueeze(x, [2]) if x.rank == 2 else x  # PyTorch leaves the axis of parts out, which ONNX Runtime accepts
    (batch, samples, parts), hop = x.shape, known(step, "frame_step").item()
    size = known(length, "frame_length").item() if length else window.size if window else samples
    frames = compute((batch, (samples - size) // hop + 1, size, parts), lambda n, f, i, p: x.at(n, f * hop + i, p))
    weighted = apply("multiply", frames, reshape(window, (size, 1))) if window else frames
    return _transform(weighted, size, False, bool(onesided))


CONVERTERS: dict[str, Converter] = {"DFT": _dft, "STFT": _stft}
