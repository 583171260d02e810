"""ONNX's DequantizePacked, which decodes GGUF's formats. A decoder takes the bytes of the blocks as rows."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.model import Converter, choice
from crosskern.importers.onnx.values import element_type
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, cast, constant, reshape
from crosskern.ops.movement import concat, pick, repeat, split, take

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_SIZES = (0, 1, 2, 3, 4, 6, 8, 12)  # twice what the codes stand for, as the scales are halved


def _bytes(blocks: Node, start: int, count: int) -> Node:
    first = start % blocks.shape[1]
    return take(blocks, {1: slice(first, first + count)})


def _half(blocks: Node, start: int) -> Node:
    low, high = (cast(_bytes(blocks, n, 1), np.dtype(np.uint16)) for n in (start, start + 1))
    return cast(apply(lambda a, b: expr.reinterpret(a + b * 256, FLOAT16), low, high), FLOAT32)


def _fields(blocks: Node, start: int, count: int, bits: int, run: int) -> Node:
    """Unpacks `count` bytes. Each run of bytes gives its lowest fields first, then the next ones, and so on."""
    runs = reshape(_bytes(blocks, start, count), (blocks.shape[0], count // run, 1, run))
    units = constant(1 << np.arange(0, 8, bits)[:, None], UINT8)
    fields = apply(lambda byte, unit: byte / unit & (1 << bits) - 1, runs, units)
    return reshape(cast(fields, INT32), (blocks.shape[0], count * 8 // bits))


def _joined(low: Node, high: Node, bits: int, offset: int = 0) -> Node:
    return apply(lambda a, b: a + b * (1 << bits) - offset, low, high)


def _scaled(codes: Node, scale: Node, own_scales: Node | None = None) -> Node:
    """Multiplies by the block's scale, and by that of each of its equal parts."""
    if own_scales:
        scale = repeat(_scaled(own_scales, scale), 1, codes.shape[1] // own_scales.shape[1])
    return apply("multiply", cast(codes, FLOAT32), scale)


def _less_minima(values: Node, scale: Node, minima: Node) -> Node:
    return apply("subtract", values, repeat(_scaled(minima, scale), 1, values.shape[1] // minima.shape[1]))


def _nibbles(blocks: Node) -> Node:
    return _fields(blocks, -16, 16, 4, 16)


def _uniform(bits: int, has_minimum: bool, blocks: Node) -> Node:
    codes = _joined(_nibbles(blocks), _fields(blocks, -20, 4, 1, 1), 4) if bits == 5 else _nibbles(blocks)
    if has_minimum:
        return apply("add", _scaled(codes, _half(blocks, 0)), _half(blocks, 2))
    return _scaled(apply("subtract", codes, 2 ** (bits - 1)), _half(blocks, 0))


def _q8(blocks: Node) -> Node:
    return _scaled(cast(_bytes(blocks, -32, 32), INT8), _half(blocks, 0))


def _iq4_nl(blocks: Node) -> Node:
    return _scaled(pick(constant(_IQ4_LEVELS, FLOAT32), _nibbles(blocks), 0), _half(blocks, 0))


def _mxfp4(blocks: Node) -> Node:
    levels = constant([*_FP4_SIZES, *(-size for size in _FP4_SIZES)], FLOAT32)
    scales = constant(2.0 ** (np.arange(256) - 128), FLOAT32)
    return _scaled(pick(levels, _nibbles(blocks), 0), pick(scales, _bytes(blocks, 0, 1), 0))


def _q2_k(blocks: Node) -> Node:
    scales, minima = split(_fields(blocks, 0, 16, 4, 16), 1, [16, 16])
    return _less_minima(_scaled(_fields(blocks, 16, 64, 2, 32), _half(blocks, 80), scales), _half(blocks, 82), minima)


def _q3_k(blocks: Node) -> Node:
    codes = _joined(_fields(blocks, 32, 64, 2, 32), _fields(blocks, 0, 32, 1, 32), 2, offset=4)
    scales = _joined(_fields(blocks, 96, 8, 4, 8), _fields(blocks, 104, 4, 2, 4), 4, offset=32)
    return _scaled(codes, _half(blocks, 108), scales)


def _q4_or_q5_k(bits: int, blocks: Node) -> Node:
    """The scales and minima have six bits. The last four of each keep their top two in the bytes of the first four."""
    codes = _fields(blocks, -128, 128, 4, 32)
    codes = _joined(codes, _fields(blocks, 16, 32, 1, 32), 4) if bits == 5 else codes
    shared = split(cast(_bytes(blocks, 4, 8), INT32), 1, [4, 4])
    scales, minima = (
        concat([apply("bit_and", first, 63), _joined(last, apply("divide", first, 64), 4)], 1)
        for first, last in zip(shared, split(_fields(blocks, 12, 4, 4, 4), 1, [4, 4]), strict=True)
    )
    return _less_minima(_scaled(codes, _half(blocks, 0), scales), _half(blocks, 2), minima)


def _q6_k(blocks: Node) -> Node:
    codes = _joined(_fields(blocks, 0, 128, 4, 64), _fields(blocks, 128, 64, 2, 32), 4, offset=32)
    return _scaled(codes, _half(blocks, 208), cast(_bytes(blocks, 192, 16), INT8))


# The values in a block, its bytes, and its decoder.
_FORMATS: dict[str, tuple[int, int, Callable[[Node], Node]]] = {
    "gguf:q4_0": (32, 18, partial(_uniform, 4, False)),
    "gguf:q4_1": (32, 20, partial(_uniform, 4, True)),
    "gguf:q5_0": (32, 22, partial(_uniform, 5, False)),
    "gguf:q5_1": (32, 24, partial(_uniform, 5, True)),
    "gguf:q8_0": (32, 34, _q8),
    "gguf:q8_1": (32, 36, _q8),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, partial(_q4_or_q5_k, 4)),
    "gguf:q5_k": (256, 176, partial(_q4_or_q5_k, 5)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:iq4_nl": (32, 18, _iq4_nl),
    "gguf:mxfp4": (32, 17, _mxfp4),
}


def _dequantize_packed(x: Node, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Node:
    values, size, decode = choice("format", format, _FORMATS)
    count = math.prod(shape) // values
    if x.dtype != UINT8 or shape[-1] % values or x.shape != (count * size,):
        raise InputError(f"its input is not the bytes of {list(shape)} values in blocks of {values}")
    decoded = reshape(decode(reshape(x, (count, size))), shape) if count else constant(np.zeros(shape), FLOAT32)
    return cast(decoded, element_type(output_dtype))


CONVERTERS: dict[str, Converter] = {"DequantizePacked": _dequantize_packed}
