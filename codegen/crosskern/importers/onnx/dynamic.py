"""ONNX Runtime's operators that give floats from quantised weights."""

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.model import Converter, choice, require
from crosskern.importers.onnx.networks import biased
from crosskern.importers.onnx.quantised import dequantize, dynamic_product, scaled_product
from crosskern.importers.onnx.transformers import MASK_FILTER_VALUE, embed_layer_normalization, self_attention
from crosskern.ir.dtypes import FLOAT32, UINT8
from crosskern.ir.graph import Node
from crosskern.ops import linear
from crosskern.ops.basic import constant, known
from crosskern.ops.movement import matrix_transpose
from crosskern.ops.precision import in_float32

# What each 4-bit code of bitsandbytes stands for, as a share of the largest magnitude in its block.
_FP4 = np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).ravel() / 12
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def _matmul_integer_to_float(
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    return biased(scaled_product(a, a_scale, a_zero, b, b_scale, b_zero), bias)


def _dynamic_quantize_matmul(
    x: Node, w: Node, scale: Node, zero_point: Node | None = None, bias: Node | None = None
) -> Node:
    return biased(dynamic_product(x, w, scale, zero_point), bias)


def _attention(
    x: Node,
    w: Node,
    bias: Node,
    x_scale: Node,
    w_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    w_zero: Node | None = None,
    past: Node | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = MASK_FILTER_VALUE,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Node]:
    """Only the projection is in integers."""
    require("do_rotary", do_rotary, 0)
    require("past_present_share_buffer", past_present_share_buffer, 0)
    projected = biased(scaled_product(x, x_scale, x_zero, w, w_scale, w_zero), bias)
    return self_attention(
        projected,
        mask,
        past,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


def _embed_layer_normalization(
    words: Node, segments: Node | None, *operands: Node | None, epsilon: float = 1e-12
) -> list[Node]:
    """The other operands are the codes of five weights, the mask, the five scales and the five zero points."""
    codes, mask, scales, zero_points = operands[:5], operands[5], operands[6:11], operands[11:]
    word_table, position_table, segment_table, gamma, beta = (
        x and scale and dequantize(x, scale, zero) for x, scale, zero in zip(codes, scales, zero_points, strict=True)
    )
    if not (word_table and position_table and gamma and beta):
        raise InputError("it lacks a weight or its scale")
    weights = word_table, position_table, segment_table, gamma, beta
    return embed_layer_normalization(words, segments, *weights, mask, epsilon=epsilon)[:2]


def _matmul_bnb4(
    x: Node,
    packed: Node,
    largest: Node,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Node:
    """The blocks run on from row to row, and each byte has its first code in its high bits."""
    require("training_mode", training_mode, 0)
    require("transB", transB, 1)
    levels = np.array(choice("quant_type", quant_type, {0: _FP4, 1: _NF4}), FLOAT32)
    if block_size < 1 or packed.dtype != UINT8 or packed.size * 2 < N * K or largest.size * block_size < N * K:
        raise InputError(f"its weights do not hold {N} by {K} codes of 4 bits in blocks of {block_size}")
    pairs = np.stack(np.divmod(known(packed, "quantised weights").ravel(), 16), -1)
    scales = known(largest, "absmax").ravel().repeat(block_size)
    weights = constant((levels[pairs.ravel()[: N * K]] * scales[: N * K]).reshape(N, K))
    return linear.matmul(x, matrix_transpose(weights))


CONVERTERS: dict[str, Converter] = {
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "com.microsoft.MatMulBnb4": in_float32(_matmul_bnb4),
    "com.microsoft.MatMulIntegerToFloat": in_float32(_matmul_integer_to_float, typed_by=2),
    "com.microsoft.QAttention": in_float32(_attention, typed_by=2),
    "com.microsoft.QEmbedLayerNormalization": _embed_layer_normalization,
}
