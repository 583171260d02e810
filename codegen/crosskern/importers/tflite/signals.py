"""TFLite's operators on complex numbers. These are float32 with a last axis of 2, for the real and imaginary part."""

import functools
from typing import Any

from crosskern.importers.model import Converter
from crosskern.importers.tflite import tensors
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops.basic import known_ints
from crosskern.ops.fourier import dft_2d, magnitude
from crosskern.ops.indexing import columns


def _rfft2d(x: Node, lengths: Node) -> Node:
    height, width = known_ints(lengths, "lengths")
    return dft_2d(mv.unsqueeze(x, [-1]), height, width, onesided=True)


def _by_parts(move: Converter) -> Converter:
    @functools.wraps(move)  # its keywords say which options it takes
    def converter(x: Node, *rest: Node, **options: Any) -> Node:
        parts: list[Any] = [move(part, *rest, **options) for part in columns(x)]
        return mv.stack(parts, -1)

    return converter


_MOVES = ("EXPAND_DIMS", "GATHER", "RESHAPE", "SLICE", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE")
CONVERTERS: dict[str, Converter] = {
    **{name: _by_parts(tensors.CONVERTERS[name]) for name in _MOVES},
    "COMPLEX_ABS": magnitude,
    "IMAG": lambda x: columns(x)[1],
    "REAL": lambda x: columns(x)[0],
    "RFFT2D": _rfft2d,
}
