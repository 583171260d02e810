"""TFLite's operators on int16 codes, whose zero point is 0. Their layers are in `networks`, and tables in `curves`."""

from functools import partial

from tflite import TensorType

from crosskern.errors import InputError
from crosskern.importers.model import Converter, parameter_names
from crosskern.importers.tflite import (
    arithmetic,
    codes,
    curves,
    images,
    indexing,
    lstm,
    networks,
    ratios,
    reductions,
    tensors,
)
from crosskern.importers.tflite.encoding import Encoding, Encodings, activation_bounds
from crosskern.importers.tflite.schema import Operator
from crosskern.ir import expr
from crosskern.ir.dtypes import INT16, INT32, INT64, DType
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply
from crosskern.ops.rescale import rescale, rounding_shift


def _add(
    sign: int,
    a: Node,
    b: Node,
    *,
    ins: Encodings,
    out: Encoding,
    may_shift: bool,
    fused_activation_function: str = "NONE",
) -> Node:
    """Converts ADD or SUB. With `may_shift`, and scales that are all powers of two, one operand is only shifted."""
    exponents = [own.exponent for own in (*ins, out) if own.exponent is not None]
    shifts = [exponents[2] - own for own in exponents[:2]] if may_shift and len(exponents) == 3 else None
    if shifts and (min(shifts) != 0 or max(shifts) > 31):
        raise InputError("with scales that are all powers of two, the larger of its operands' must be its output's")
    gain = codes.factor(2 * float(max(ins[0].scale, ins[1].scale)) / 2**15 / float(out.scale))

    def code(first: Expr, second: Expr) -> Expr:
        if shifts:
            x, y = (rounding_shift(expr.cast(v, INT32), bits) for v, bits in zip((first, second), shifts, strict=True))
        else:
            x, y = codes.on_one_scale(first, second, ins, 15)
        total = x + y if sign > 0 else x - y
        return out.code(total if shifts else rescale(total, *gain), activation_bounds(fused_activation_function))

    return apply(code, a, b)


def _mul(a: Node, b: Node, *, ins: Encodings, out: Encoding, fused_activation_function: str = "NONE") -> Node:
    gain, bounds = codes.factor(ins[0].ratio(out, ins[1].scale)), activation_bounds(fused_activation_function)
    return apply(lambda x, y: out.code(rescale(ins[0].centred(x) * ins[1].centred(y), *gain), bounds), a, b)


def _squared_difference(a: Node, b: Node, *, ins: Encodings, out: Encoding) -> Node:
    """Converts SQUARED_DIFFERENCE as TFLite Micro does. The converter writes it, but LiteRT has no such kernel."""
    unit = 2 * float(max(ins[0].scale, ins[1].scale))

    def code(*operands: Expr) -> Expr:
        x, y = (
            rescale(own.centred(v), *codes.factor(float(own.scale) / unit))
            for v, own in zip(operands, ins, strict=True)
        )
        return out.code(rescale((x - y) * (x - y), *codes.factor(unit * unit / float(out.scale))))

    return apply(code, a, b)


_AS_FOR_8_BITS = (
    *("ABS", "DEQUANTIZE", "LEAKY_RELU", "PRELU", "QUANTIZE", "RELU", "RELU6", "EQUAL", "NOT_EQUAL"),
    *("MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM"),
    *("DYNAMIC_UPDATE_SLICE", "MATRIX_DIAG", "MATRIX_SET_DIAG", "REVERSE_SEQUENCE", "TOPK_V2"),
    *("ARG_MAX", "ARG_MIN", "SCATTER_ND"),  # the converter writes these, though LiteRT has no kernels for them
)
_SHARED = {**codes.CONVERTERS, **indexing.CONVERTERS, **reductions.QUANTISED}
CONVERTERS: dict[str, Converter] = {
    **{name: arithmetic.CONVERTERS[name] for name in arithmetic.COMPARISONS},  # LiteRT orders the codes themselves
    **tensors.CONVERTERS,
    **images.CONVERTERS,
    **lstm.CONVERTERS,
    **networks.CONVERTERS,
    **ratios.CONVERTERS,
    **{name: _SHARED[name] for name in _AS_FOR_8_BITS},
    **curves.CONVERTERS,
    "ADD": partial(_add, 1),
    "MUL": _mul,
    "SQUARED_DIFFERENCE": _squared_difference,
    "SUB": partial(_add, -1),
}


def _sum_type(op: Operator) -> DType:
    """The type in which a layer adds up, which its option or else its bias states. A depthwise layer has only int64."""
    is_narrow = any(x and x.encoding.dtype == INT32 for x in op.inputs[2:]) and op.name != "DEPTHWISE_CONV_2D"
    return INT32 if is_narrow or op.options.get("quantized_bias_type") == TensorType.INT32 else INT64


def choose(op: Operator, ends: Encodings) -> tuple[str, Converter | None]:
    """As `operators.choose`. `ends` are the encodings of the operator's first operand and of its results."""
    converter = CONVERTERS.get(op.name)
    if not converter or (op.name != "QUANTIZE" and any(own.is_8_bit for own in ends)):
        return f"{op.name} on int16 activations", None
    if any(x.encoding.dtype == INT16 and x.encoding.zero_points.any() for x in (*op.inputs, *op.outputs) if x):
        return f"{op.name} on int16 activations whose zero point is not 0", None
    if op.name == "PADV2" and op.inputs[-1] and op.inputs[-1].encoding.dtype != INT16:  # a fault of the converter's
        return f"{op.name} on int16 activations with a {op.inputs[-1].encoding.dtype} fill value", None
    settings = {"may_shift": bool(op.options.get("pot_scale_int16")), "sum_type": _sum_type(op)}
    accepted = parameter_names(converter)
    return op.name, partial(converter, **{name: value for name, value in settings.items() if name in accepted})
