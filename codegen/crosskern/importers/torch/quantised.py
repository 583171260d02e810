"""The quantisers that `convert_pt2e` and torchao write.

PyTorch defines them in Python, so each step here has the type that promotion gives it there. They multiply by the
scale's reciprocal where ONNX divides, which rounds some values the other way.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from crosskern.importers.model import Converter, as_results, choice
from crosskern.importers.torch import networks, qparams
from crosskern.importers.torch.promotion import converted, pointwise, promoted, real, result_type, tensor
from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, carrier, convert, limits
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Node
from crosskern.ops import linear, quantised
from crosskern.ops.basic import Operand, cast, constant, known, reshape, with_rank
from crosskern.ops.functions import clip
from crosskern.ops.movement import matrix_transpose
from crosskern.ops.precision import widened
from crosskern.ops.reductions import along

_ZERO = constant(0, INT32)
# The operators that `out_dtype` may hold.
_WIDENED: dict[str, Converter] = {
    "add": partial(pointwise, "add"),
    "convolution": networks.CONVERTERS["conv1d conv2d conv3d convolution"],
    "div": partial(real, "divide"),
    "linear": networks.linear,
    "mm": linear.matmul,
    "mul": partial(pointwise, "multiply"),
}


def _codes(x: Node, inverse: Node, zero: Operand, span: Sequence[Operand], dtype: DType, is_late: bool = False) -> Node:
    """If it `is_late`, it rounds after adding the zero point, so that an odd one sends ties the other way."""
    steps = pointwise("multiply", x, inverse)
    if is_late:
        levels = pointwise("rint", pointwise("add", steps, zero))
    else:
        levels = pointwise("add", pointwise("rint", steps), zero)
    ends = tuple(known(end, "range").item() if isinstance(end, Node) else end for end in span)
    is_saturating = ends == limits(dtype)  # as the cast is
    return cast(widened(levels if is_saturating else pointwise(clip, levels, *ends)), dtype)


def _values(codes: Node, scale: Node, zero: Node, dtype: DType, centred_in: DType | None = None) -> Node:
    """`(codes - zero) * scale` as `dtype`. The difference has the type `centred_in`, or else the promoted one."""
    centred_in = result_type(codes, zero) if centred_in is None else centred_in
    is_rounded_once = dtype == FLOAT32 and promoted(centred_in, scale.dtype) in (FLOAT32, FLOAT64)
    if is_rounded_once and _is_exact(codes, zero, centred_in) and _holds(FLOAT32, scale) and _holds(codes.dtype, zero):
        return quantised.dequantize(codes, cast(scale, FLOAT32), cast(widened(zero), codes.dtype))
    steps = pointwise("subtract", converted(codes, centred_in), converted(zero, centred_in))
    return converted(pointwise("multiply", steps, scale), dtype)


def _is_exact(codes: Node, zero: Node, centred_in: DType) -> bool:
    """Whether these are integers of up to 16 bits, whose differences neither wrap nor round."""
    if codes.dtype.kind not in "iu" or codes.dtype.itemsize > 2:
        return False
    if centred_in.itemsize > codes.dtype.itemsize:
        return True
    if not (zero.is_static and centred_in == codes.dtype):
        return False
    low, high = (static_value(codes).min(), static_value(codes).max()) if codes.is_static else limits(codes.dtype)
    zeros = static_value(zero).astype(INT64)
    return _holds(centred_in, constant([low - zeros.max(), high - zeros.min()]))


def _holds(dtype: DType, x: Node) -> bool:
    """Whether a type has every value that `x` can have."""
    if x.is_static:
        return np.array_equal(convert(static_value(x), dtype), static_value(x))
    if np.can_cast(x.dtype, dtype):
        return True
    if isinstance(x.kind, kinds.Elementwise) and len(x.operands) == 1:
        source = x.operands[0]
        is_widened = x.kind.body is expr.cast(expr.operand(0, source.dtype), x.dtype)
        return is_widened and np.can_cast(source.dtype, x.dtype) and _holds(dtype, source)
    return isinstance(x.kind, kinds.View) and _holds(dtype, x.operands[0])


def _inverse(scale: Node) -> Node:
    return real("divide", 1.0, scale)


def _single(value: Operand, dtype: DType) -> Node:
    """A number, or a tensor of one, as Python holds it."""
    return reshape(tensor(value, dtype), ())


def _quantize_per_tensor(
    x: Node, scale: Operand, zero_point: Operand, quant_min: Operand, quant_max: Operand, dtype: DType
) -> Node:
    zero = reshape(zero_point, ()) if isinstance(zero_point, Node) else zero_point
    return _codes(widened(x), _inverse(_single(scale, FLOAT64)), zero, (quant_min, quant_max), dtype)


def _dequantize_per_tensor(
    x: Node,
    scale: Operand,
    zero_point: Operand,
    quant_min: Operand,
    quant_max: Operand,
    dtype: DType,
    out_dtype: DType | None = None,
) -> Node:
    result = FLOAT32 if out_dtype is None else out_dtype
    zero = reshape(zero_point, ()) if isinstance(zero_point, Node) else constant(zero_point)
    return _values(x, with_rank(_single(scale, carrier(result)), x.rank), zero, result, result)


def _quantize_per_channel(
    x: Node, scales: Node, zero_points: Node, axis: int, quant_min: int, quant_max: int, dtype: DType
) -> Node:
    inverse, zero = (along(values, axis, x.rank) for values in (_inverse(scales), zero_points))
    return _codes(widened(x), inverse, zero, (quant_min, quant_max), dtype)


def _dequantize_per_channel(
    x: Node,
    scales: Node,
    zero_points: Node | None,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: DType,
    out_dtype: DType | None = None,
) -> Node:
    zero = along(zero_points, axis, x.rank) if zero_points else _ZERO
    return _values(x, along(scales, axis, x.rank), zero, FLOAT32 if out_dtype is None else out_dtype)


def _quantize_per_token(x: Node, scales: Node, zero_points: Node, quant_min: int, quant_max: int, dtype: DType) -> Node:
    return _codes(x, _inverse(scales), zero_points, (quant_min, quant_max), dtype, is_late=True)


def _dequantize_per_token(
    x: Node, scales: Node, zero_points: Node, quant_min: int, quant_max: int, dtype: DType, output_dtype: DType
) -> Node:
    return _values(x, scales, zero_points, output_dtype)


def _in_groups(x: Node, size: int, *parameters: Node) -> list[Node]:
    return _in_blocks(x, [*[1] * (x.rank - 1), min(size, x.shape[-1])], *parameters)


def _quantize_per_group(
    x: Node, scales: Node, zero_points: Node, quant_min: int, quant_max: int, dtype: DType, group_size: int
) -> Node:
    groups, scale, zero = _in_groups(x, group_size, scales, zero_points)
    return reshape(_quantize_per_token(groups, scale, zero, quant_min, quant_max, dtype), x.shape)


def _dequantize_per_group(
    x: Node,
    scales: Node,
    zero_points: Node | None,
    quant_min: int,
    quant_max: int,
    dtype: DType,
    group_size: int,
    output_dtype: DType,
) -> Node:
    groups, scale, zero = _in_groups(x, group_size, scales, zero_points or _ZERO)
    return reshape(_values(groups, scale, zero, output_dtype), x.shape)


def _in_blocks(x: Node, block: Sequence[int], *parameters: Node) -> list[Node]:
    """`x` with axes within its blocks, and then each parameter shaped to broadcast over those."""
    blocks, within = qparams.in_blocks(x, block)
    shape = [1 if axis in within else extent for axis, extent in enumerate(blocks.shape)]
    return [blocks, *(values if values is _ZERO else reshape(values, shape) for values in parameters)]


def _quantize_affine(
    x: Node,
    block_size: Sequence[int],
    scale: Node,
    zero_point: Node | None,
    output_dtype: DType,
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> Node:
    blocks, scale, zero = _in_blocks(x, block_size, scale, zero_point or _ZERO)
    span = qparams.span_of(output_dtype, quant_min, quant_max)
    return reshape(_codes(blocks, _inverse(scale), zero, span, output_dtype), x.shape)


def _dequantize_affine(
    x: Node,
    block_size: Sequence[int],
    scale: Node,
    zero_point: Node | None,
    input_dtype: DType,
    quant_min: int | None = None,
    quant_max: int | None = None,
    output_dtype: DType = FLOAT32,
) -> Node:
    blocks, scale, zero = _in_blocks(x, block_size, scale, zero_point or _ZERO)
    return reshape(_values(blocks, scale, zero, output_dtype, output_dtype), x.shape)


def _out_dtype(operator: str, dtype: DType, operands: Sequence[Any]) -> Node:
    """Computes an operator in a type at least as wide as `dtype`, as the reference form of `convert_pt2e` does."""
    name = operator.removeprefix("torch.ops.aten.").partition(".")[0]
    tensors = [x for x in operands if isinstance(x, Node)]
    wide = result_type(constant([0], dtype), *tensors, *(x for x in operands if isinstance(x, float)))
    if name in ("linear", "mm") and wide == INT32:  # the kernels take narrow integers as they are
        x, w, *bias = tensors
        sums = linear.matmul(x, matrix_transpose(w) if name == "linear" else w, INT32)
        return converted(pointwise("add", sums, *bias) if bias else sums, dtype)
    compute = choice("the operator in it", name, _WIDENED)
    (result,) = as_results(compute(*(converted(x, wide) if isinstance(x, Node) else x for x in operands)))
    return converted(result, dtype)


CONVERTERS: dict[str, Converter] = {
    "_int_mm": lambda x, mat2: linear.matmul(x, mat2, INT32),
    "higher_order.out_dtype": _out_dtype,
    "quantized_decomposed.convert_element_type": converted,
    "quantized_decomposed.dequantize_per_channel": _dequantize_per_channel,
    "quantized_decomposed.dequantize_per_channel_group": _dequantize_per_group,
    "quantized_decomposed.dequantize_per_tensor": _dequantize_per_tensor,
    "quantized_decomposed.dequantize_per_token": _dequantize_per_token,
    "quantized_decomposed.quantize_per_channel": _quantize_per_channel,
    "quantized_decomposed.quantize_per_channel_group": _quantize_per_group,
    "quantized_decomposed.quantize_per_tensor": _quantize_per_tensor,
    "quantized_decomposed.quantize_per_token": _quantize_per_token,
    "torchao.dequantize_affine": _dequantize_affine,
    "torchao.quantize_affine": _quantize_affine,
}
