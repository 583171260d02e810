"""The operators of dynamic quantisation, which choose a scale and a zero point from a tensor's range."""

from collections.abc import Iterable, Sequence

import ml_dtypes

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import Converter, require
from crosskern.importers.torch.promotion import pointwise, typed
from crosskern.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, DType, limits
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, broadcast, cast, constant, reshape
from crosskern.ops.functions import clip
from crosskern.ops.precision import narrowed, widened
from crosskern.ops.reductions import reduce

Span = tuple[int, int]


def span_of(dtype: DType, low: int | None, high: int | None) -> Span:
    """The lowest and the highest code. By default they are the type's."""
    if dtype.kind not in "iu":
        raise NotSupported(f"codes of type {dtype} are not supported; quantise to integers")
    return int(limits(dtype)[0] if low is None else low), int(limits(dtype)[1] if high is None else high)


def in_blocks(x: Node, block: Sequence[int]) -> tuple[Node, list[int]]:
    """Splits each axis that has several blocks of several values. It also gives the axes that lie within a block."""
    shape: list[int] = []
    within = []
    for extent, size in zip(x.shape, block, strict=True):
        if size not in (1, extent) and extent % size != 0:
            raise InputError(f"blocks of {list(block)} do not divide a tensor of shape {list(x.shape)}")
        shape += [extent] if size in (1, extent) else [extent // size, size]
        if size != 1:
            within.append(len(shape) - 1)
    return reshape(x, shape), within


def _range(x: Node, axes: Iterable[int], keep: bool) -> tuple[Node, Node]:
    """The lowest and the highest value, widened to take in zero."""
    axes = list(axes)
    low, high = (narrowed(apply(op, reduce(op, widened(x), axes, keep), 0), x.dtype) for op in ("min", "max"))
    return low, high


def _over(x: Node, number: float) -> Node:
    """PyTorch does not round a number to a narrow float before it divides by it."""
    return narrowed(apply("divide", widened(x), float(number)), x.dtype)


def _scale(low: Node, high: Node, span: Span, is_symmetric: bool) -> Node:
    if is_symmetric:
        return _over(pointwise(lambda a, b: call("max", -a, b), low, high), (span[1] - span[0]) / 2)
    return _over(pointwise("subtract", high, low), span[1] - span[0])


def _zero_point(low: Node, scale: Node, span: Span, dtype: DType) -> Node:
    """It has the type of the codes, which shows a later layer that integer sums cannot overflow."""
    steps = pointwise("subtract", span[0], pointwise("rint", pointwise("divide", low, scale)))
    return cast(widened(pointwise(clip, steps, *span)), dtype)


def _per_tensor(is_symmetric: bool) -> Converter:
    def choose(x: Node, quant_min: int, quant_max: int, eps: float, dtype: DType) -> list[Node]:
        (low, high), span = _range(x, range(x.rank), keep=False), span_of(dtype, quant_min, quant_max)
        scale = pointwise("max", _scale(low, high, span, is_symmetric), constant([eps], FLOAT32))
        zero = constant([128 if dtype == UINT8 else 0]) if is_symmetric else _zero_point(low, scale, span, dtype)
        return [cast(scale, FLOAT64), cast(zero, INT64)]

    return choose


def _per_token(x: Node, dtype: DType) -> list[Node]:
    require("the type of its codes", dtype.name, "int8")
    largest = cast(reduce("max", apply("abs", widened(x)), [-1]), FLOAT32 if x.dtype == FLOAT16 else x.dtype)
    scale = _over(pointwise("max", largest, 1e-5), 127)
    return [scale, cast(broadcast(constant(0, INT8), scale.shape), scale.dtype)]


def _per_token_asymmetric(x: Node, dtype: DType) -> list[Node]:
    """It counts the zero point from the end that gives the smaller rounding error."""
    (low, high), span = _range(x, [-1], keep=True), span_of(INT8, None, None)
    scale = pointwise("max", _scale(low, high, span, is_symmetric=False), float(ml_dtypes.finfo(FLOAT32).eps))
    steps = [pointwise("divide", end, scale) for end in (low, high)]
    errors, zeros = ([pointwise(op, *pair) for pair in zip(span, steps, strict=True)] for op in ("add", "subtract"))

    def zero_point(error: Expr, from_low: Expr, from_high: Expr) -> Expr:
        return call("rint", clip(select(error > 0, from_low, from_high), *span))

    zero = widened(pointwise(zero_point, pointwise("add", *errors), *zeros))
    return [cast(scale, FLOAT64), cast(cast(zero, INT8), INT64)]


def _affine(
    x: Node,
    mapping_type: str,
    block_size: Sequence[int],
    target_dtype: DType,
    quant_min: int | None = None,
    quant_max: int | None = None,
    eps: float | None = None,
    scale_dtype: DType | None = None,
    zero_point_dtype: DType | None = None,
    keepdim: bool = False,
) -> list[Node]:
    require("mapping_type", mapping_type, "ASYMMETRIC", "SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR")
    span, (blocks, within) = span_of(target_dtype, quant_min, quant_max), in_blocks(x, block_size)
    low, high = _range(blocks, within or range(x.rank), keep=False)  # to PyTorch, no axes mean all
    if mapping_type == "SYMMETRIC_NO_CLIPPING_ERR":
        scale = pointwise(lambda a, b: select(a > b, a, b), _over(low, span[0]), _over(high, span[1]))
    else:
        scale = _scale(low, high, span, mapping_type == "SYMMETRIC")
    scale = typed("max", x.dtype, scale, float(ml_dtypes.finfo(x.dtype).smallest_normal) if eps is None else eps)
    if mapping_type == "ASYMMETRIC":
        zero, usual = _zero_point(low, scale, span, target_dtype), INT32
    else:
        zero, usual = broadcast(constant(int((sum(span) + 1) / 2), target_dtype), scale.shape), x.dtype
    results = [cast(scale, scale_dtype or x.dtype), cast(zero, zero_point_dtype or usual)]
    counts = [1 if size == extent else extent // size for extent, size in zip(x.shape, block_size, strict=True)]
    return [reshape(values, counts) for values in results] if keepdim else results


CONVERTERS: dict[str, Converter] = {
    "quantized_decomposed.choose_qparams": _per_tensor(is_symmetric=False),
    "quantized_decomposed.choose_qparams_per_token": _per_token,
    "quantized_decomposed.choose_qparams_per_token_asymmetric": _per_token_asymmetric,
    "quantized_decomposed._choose_qparams_per_token_asymmetric_impl": _per_token_asymmetric,
    "quantized_decomposed.choose_qparams_symmetric": _per_tensor(is_symmetric=True),
    "torchao.choose_qparams_affine": _affine,
}
