"""ONNX's quantised operators. They requantise in float32, with ties to even."""

from collections.abc import Sequence

from crosskern.importers.model import Converter, require
from crosskern.importers.onnx.casts import converted
from crosskern.importers.onnx.networks import Geometry, convolution
from crosskern.importers.onnx.values import element_type
from crosskern.ir import expr
from crosskern.ir.dtypes import CARRIERS, E8M0, FLOAT32, UINT8, carrier, limits
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import call, select
from crosskern.ir.graph import Node
from crosskern.ops import quantised
from crosskern.ops.basic import apply, as_axis, cast, constant, reshape
from crosskern.ops.functions import clip
from crosskern.ops.movement import repeat, take, unsqueeze
from crosskern.ops.precision import widened
from crosskern.ops.reductions import along, reduce


def _spread(values: Node, x: Node, axis: int, block_size: int) -> Node:
    """Reshapes a scale or zero point to broadcast.

    There is one for the tensor, for each slice of `axis`, or for each block.
    """
    if values.size == 1:
        return reshape(values, ())
    if not block_size:
        return along(values, axis, x.rank)
    axis = as_axis(axis, x.rank)
    return take(repeat(values, axis, block_size), {axis: slice(x.shape[axis])})


def _quantize(
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Node:
    zero_point = zero_point or constant(0, element_type(output_dtype) if output_dtype else UINT8)
    dtype = zero_point.dtype
    if dtype.itemsize > 1:
        require("the type of its result", dtype.name, "int16", "uint16")
    divided_in = element_type(precision) if precision else x.dtype if scale.dtype == E8M0 else scale.dtype
    scale, zero_point = (_spread(values, x, axis, block_size) for values in (scale, zero_point))
    steps = widened(cast(apply("divide", *(widened(cast(v, divided_in)) for v in (x, scale))), divided_in))
    if carrier(dtype).kind == "f":
        return converted(apply("add", steps, cast(zero_point, steps.dtype)), dtype, saturate)
    codes = quantised.saturated(steps, widened(zero_point), carrier(dtype))
    return cast(apply(clip, codes, *limits(dtype)), dtype) if dtype in CARRIERS else codes


def dequantize(
    x: Node, scale: Node, zero_point: Node | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Node:
    if x.dtype.itemsize > 1:
        require("the type of its input", x.dtype.name, "int16", "uint16", "int32")
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    codes, zero_point = widened(x), widened(zero_point or constant(0, x.dtype))
    if block_size > 0 and scale.size > 1 and x.shape[axis := as_axis(axis, x.rank)] == scale.shape[axis] * block_size:
        # With an axis within the blocks, no scale is repeated.
        codes = reshape(codes, (*scale.shape[: axis + 1], block_size, *scale.shape[axis + 1 :]))
        scale, zero_point = (unsqueeze(v, [axis + 1]) if v.size > 1 else reshape(v, ()) for v in (scale, zero_point))
        scale = widened(scale)
    else:
        scale, zero_point = (_spread(values, x, axis, block_size) for values in (widened(scale), zero_point))
    if codes.dtype.kind == "f":
        return cast(reshape(apply(lambda q, s, z: (q - z) * s, codes, scale, zero_point), x.shape), dtype)
    return cast(reshape(quantised.dequantize(codes, scale, zero_point), x.shape), dtype)


def _dynamic_quantize(x: Node) -> Sequence[Node]:
    low, high = (apply(op, reduce(op, x, range(x.rank), keep=False), 0) for op in ("min", "max"))
    scale = apply(lambda a, b: select(a < b, (b - a) / 255, 1), low, high)
    zero_point = apply(lambda a, s: expr.cast(call("rint", clip(-a / s, 0, 255)), UINT8), low, scale)
    return quantised.quantize(x, scale, zero_point, UINT8), scale, zero_point


def _require_codes(*operands: Node | None) -> None:
    for x in filter(None, operands):
        require("the type of its codes", x.dtype.name, "int8", "uint8")


def _centred(w: Node, zero_point: Node | None) -> Node:
    return quantised.centred(w, zero_point) if zero_point else w


def _conv_integer(geometry: Geometry, x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None) -> Node:
    _require_codes(x, w, x_zero, w_zero)
    w = _centred(w, w_zero)
    if x_zero and not x_zero.is_static:
        return quantised.conv(x, reshape(x_zero, ()), w, *geometry)
    return quantised.conv(x, int(static_value(x_zero).item()) if x_zero else 0, w, *geometry)


def matmul_integer(a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    _require_codes(a, b, a_zero, b_zero)
    return quantised.matmul(a, _by_row(a_zero) if a_zero else 0, _centred(b, b_zero))


def scaled_product(a: Node, a_scale: Node, a_zero: Node | None, b: Node, b_scale: Node, b_zero: Node | None) -> Node:
    """The real matrix product of two tensors of codes, summed in integers."""
    return apply("multiply", cast(matmul_integer(a, b, a_zero, b_zero), FLOAT32), apply("multiply", a_scale, b_scale))


def dynamic_product(x: Node, w: Node, w_scale: Node, w_zero: Node | None) -> Node:
    """Quantises all of `x` by its own range, and multiplies it by quantised weights."""
    codes, scale, zero_point = _dynamic_quantize(x)
    return scaled_product(codes, scale, zero_point, w, w_scale, w_zero)


def _by_row(values: Node) -> Node:
    return reshape(values, ()) if values.size == 1 else unsqueeze(values, [1]) if values.rank == 1 else values


def _requantised(sums: Node, x_scale: Node, w_scale: Node, scale: Node, zero_point: Node) -> Node:
    require("the type of its result", zero_point.dtype.name, "int8", "uint8")
    factor = apply(lambda a, b, c: a * b / c, *map(widened, (_by_row(x_scale), w_scale, _by_row(scale))))
    return quantised.saturated(apply("multiply", cast(sums, FLOAT32), factor), _by_row(zero_point), zero_point.dtype)


def _qlinear_conv(geometry: Geometry, *operands: Node) -> Node:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero_point, *bias = filter(None, operands)
    sums = _conv_integer(geometry, x, w, x_zero, w_zero)
    return _requantised(apply("add", sums, *bias) if bias else sums, x_scale, w_scale, scale, zero_point)


def _qlinear_matmul(a: Node, a_scale: Node, a_zero: Node, b: Node, b_scale: Node, b_zero: Node, *result: Node) -> Node:
    return _requantised(matmul_integer(a, b, a_zero, b_zero), a_scale, b_scale, *result)


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": convolution(_conv_integer, weights_at=1),
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": matmul_integer,
    "QLinearConv": convolution(_qlinear_conv, weights_at=3),
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize,
    # ONNX Runtime's copies, which had 16 and 4 bits before ONNX did.
    "com.microsoft.DequantizeLinear": dequantize,
    "com.microsoft.QuantizeLinear": _quantize,
}
