"""QONNX's quantisers, which Brevitas exports. Each rounds floats to a few levels, and leaves them floats."""

from collections.abc import Callable

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.model import Converter, choice, require
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, INT32, Array
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, cast, constant, known
from crosskern.ops.functions import ceil, clip
from crosskern.ops.levels import from_levels

Rounding = Callable[[Expr], Expr]

DOMAINS = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")
_EXPONENT = 0x7F800000  # its bits in a float32


def _floor(x: Expr) -> Expr:
    return call("floor", x)


def _nearest(x: Expr) -> Expr:
    return call("rint", x)


def _of_magnitude(rounding: Rounding) -> Rounding:
    return lambda x: select(x < 0, -rounding(-x), rounding(x))


_ROUNDINGS: dict[str, Rounding] = {
    **dict.fromkeys(("ROUND", "HALF_EVEN"), _nearest),
    "CEIL": ceil,
    "FLOOR": _floor,
    "UP": _of_magnitude(ceil),
    **dict.fromkeys(("DOWN", "ROUND_TO_ZERO"), _of_magnitude(_floor)),
    "HALF_UP": _of_magnitude(lambda x: _floor(x + 0.5)),
    "HALF_DOWN": _of_magnitude(lambda x: ceil(x - 0.5)),
    "DPU": lambda x: select((x < 0) & call("equal", x - _floor(x), 0.5), ceil(x), _nearest(x)),
}


def _rounding(mode: str) -> Rounding:
    return choice("rounding_mode", mode.upper(), _ROUNDINGS)  # type: ignore[no-any-return]


def _floats(x: Node, *parameters: Node) -> list[Node]:
    require("the type of its input", x.dtype.name, "float32")
    return [cast(values, FLOAT32) for values in parameters]


def _whole(count: Node, role: str, least: int) -> Array:
    values = known(count, role).astype(float)
    if not (values.size and (values == np.clip(np.rint(values), least, 64)).all()):
        raise InputError(f"its {role} is not a whole number from {least} to 64")
    return values


def _steps(x: Node, scale: Node, zero_point: Node) -> Node:
    steps = apply("divide", x, scale)
    is_zero = zero_point.is_static and not known(zero_point, "zero point").any()
    return steps if is_zero else apply("add", steps, zero_point)


def _clipped(levels: Node, bits: Array, signed: int, narrow: int) -> tuple[Node, tuple[int, int]]:
    """Clips to the levels that so many bits give. It also returns the lowest and the highest of those."""
    low = bool(narrow) - 2 ** (bits - 1) if signed else np.zeros_like(bits)
    high = 2 ** (bits - 1) - 1 if signed else 2**bits - 1 - bool(narrow)
    ends = (constant(end, FLOAT32) if end.ndim else float(end) for end in (low, high))
    return apply(clip, levels, *ends), (int(low.min()), int(high.max()))


def _signs(x: Node) -> Node:
    return apply(lambda value: select(value >= 0, expr.const(1, FLOAT32), -1), x)


def _bipolar(x: Node, scale: Node) -> Node:
    (scale,) = _floats(x, scale)
    return from_levels(_signs(x), scale, constant(0, FLOAT32), (-1, 1))


def _integer(
    x: Node,
    scale: Node,
    zero_point: Node,
    bits: Node,
    *,
    signed: int = 1,
    narrow: int = 0,
    rounding_mode: str = "ROUND",
) -> Node:
    scale, zero_point = _floats(x, scale, zero_point)
    steps, width = _steps(x, scale, zero_point), _whole(bits, "bit width", 1)
    if signed and (width == 1).all():
        return from_levels(_signs(steps), scale, zero_point, (-1, 1))
    levels, span = _clipped(apply(_rounding(rounding_mode), steps), width, signed, narrow)
    return from_levels(levels, scale, zero_point, span)


def _truncated(
    x: Node,
    scale: Node,
    zero_point: Node,
    input_bits: Node,
    *output: Node,
    signed: int = 1,
    narrow: int = 0,
    rounding_mode: str = "FLOOR",
) -> Node:
    """Drops an integer's low bits. Version 1 keeps the scale and does not clip; version 2 is given the new scale."""
    require("the number of its inputs", 4 + len(output), 5, 6)
    scale, zero_point, *output_scale = _floats(x, scale, zero_point, *output[:-1])
    whole, bits = apply("rint", _steps(x, scale, zero_point)), _whole(output[-1], "output bit width", 1)
    if output_scale:
        dropped = np.rint(np.log2(known(output_scale[0], "output scale") / known(scale, "scale")))
    else:
        dropped = _whole(input_bits, "input bit width", 1) - bits
    divisor, rounding = constant(2**dropped, FLOAT32), _rounding(rounding_mode)
    # The quotient is exact and often a tie. As a node of its own, it would be thought to have a rounding error.
    levels = apply(lambda value, power: rounding(value / power), whole, divisor)
    if not output_scale:
        return apply(lambda level, zero, step: (level - zero) * step, levels, zero_point, scale)
    levels, span = _clipped(levels, bits, signed, narrow)
    return from_levels(levels, output_scale[0], apply("divide", zero_point, divisor), span)


def _minifloat(
    x: Node,
    scale: Node,
    exponent_bits: Node,
    mantissa_bits: Node,
    exponent_bias: Node,
    max_val: Node,
    *,
    has_inf: int = 0,
    has_nan: int = 0,
    has_subnormal: int = 1,
    saturation: int = 1,
    rounding_mode: str = "ROUND",
) -> Node:
    """As in QONNX's executor and in Brevitas, there are subnormal numbers whatever `has_subnormal` says."""
    if not (saturation or has_inf or has_nan):
        raise InputError("it does not saturate, but has neither an infinity nor a NaN to give instead")
    (scale,), rounding = _floats(x, scale), _rounding(rounding_mode)
    unit, bias = 2 ** -_whole(mantissa_bits, "mantissa's width", 0), known(exponent_bias, "exponent bias").astype(float)
    largest = (2 - unit) * 2 ** (2 ** _whole(exponent_bits, "exponent's width", 0) - 1 - bias)
    limits = unit, unit * 2 ** (1 - bias), np.minimum(largest, known(max_val, "largest value"))

    def nearest(value: Expr, last_place: Expr, least_step: Expr, top: Expr) -> Expr:
        power = expr.reinterpret(expr.reinterpret(call("abs", value), INT32) & _EXPONENT, FLOAT32)
        step = call("max", power * last_place, least_step)
        result = rounding(value / step) * step
        if saturation:
            return clip(result, -top, top)
        return select(call("abs", result) > top, result * (np.inf if has_inf else np.nan), result)

    steps = apply(nearest, apply("divide", x, scale), *(constant(values, FLOAT32) for values in limits))
    return apply("multiply", steps, scale)


_OPERATORS: dict[str, Converter] = {
    "BipolarQuant": _bipolar,
    "FloatQuant": _minifloat,
    "IntQuant": _integer,
    "Quant": _integer,
    "Trunc": _truncated,
}
CONVERTERS: dict[str, Converter] = {f"{x}.{name}": convert for x in DOMAINS for name, convert in _OPERATORS.items()}
