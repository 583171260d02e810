"""ONNX's conversions between element types."""

import ml_dtypes

from crosskern.errors import NotSupported
from crosskern.importers.model import Converter, require
from crosskern.importers.onnx.values import element_type
from crosskern.ir import expr
from crosskern.ir.dtypes import BOOL, CARRIERS, E8M0, FLOAT64, UINT8, DType, carrier
from crosskern.ir.graph import Node
from crosskern.ops import codec
from crosskern.ops.basic import apply, cast
from crosskern.ops.checks import reject
from crosskern.ops.functions import clip
from crosskern.ops.precision import widened


def converted(x: Node, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Node:
    """Casts as ONNX does. `saturate` applies to the 8-bit floats, and `round_mode` to the one with only an exponent."""
    if carrier(x.dtype).kind == "f" and dtype in CARRIERS and carrier(dtype).kind != "f":
        reject(
            apply(
                lambda v: ~(expr.call("equal", v, expr.call("floor", v)) & (expr.call("abs", v) < 2**31)), widened(x)
            ),
            f"a value is not a whole number of 32 bits, and ONNX and ONNX Runtime disagree on its cast to {dtype}; "
            "put a Round before the cast, or use QuantizeLinear",
        )
    if x.dtype == dtype or not dtype.name.startswith("float8"):
        return cast(x, dtype)
    x = x if x.dtype == FLOAT64 else cast(widened(x), CARRIERS[dtype])
    if dtype == E8M0:
        require("round_mode", round_mode, "up", "down", "nearest")
        return cast(apply(lambda v: codec.power_of_two(v, round_mode, bool(saturate)), x), dtype)
    largest = float(ml_dtypes.finfo(dtype).max)
    return cast(apply(clip, x, -largest, largest) if saturate else x, dtype)


def _width(dtype: DType) -> int:
    if dtype not in CARRIERS:
        return 8 * dtype.itemsize
    return int((ml_dtypes.finfo if CARRIERS[dtype].kind == "f" else ml_dtypes.iinfo)(dtype).bits)


def _bit_cast(x: Node, *, to: int) -> Node:
    dtype = element_type(to)
    if _width(dtype) != _width(x.dtype) or dtype == BOOL != x.dtype:
        raise NotSupported(f"the bits of {x.dtype} cannot be read as {dtype}")
    source = cast(x, UINT8) if x.dtype == BOOL != dtype else x
    return apply(lambda v: expr.reinterpret(v, dtype), source)


CONVERTERS: dict[str, Converter] = {
    "BitCast": _bit_cast,
    "Cast": lambda x, to, saturate=1, round_mode="up": converted(x, element_type(to), saturate, round_mode),
    "CastLike": lambda x, like, saturate=1, round_mode="up": converted(x, like.dtype, saturate, round_mode),
}
