"""Picks an operator's converter by the types of its tensors."""

from crosskern.importers.model import Converter
from crosskern.importers.tflite import (
    arithmetic,
    codes,
    detection,
    floats,
    images,
    indexing,
    lstm,
    networks,
    random,
    ratios,
    recurrent,
    reductions,
    signals,
    tensors,
    wide,
)
from crosskern.importers.tflite.schema import Operator
from crosskern.ir.dtypes import FLOAT32, INT8, INT16

_FOR_BOTH = {**tensors.CONVERTERS, **networks.CONVERTERS, **images.CONVERTERS, **lstm.CONVERTERS}

# For floats, plain integers and booleans; and for operators that have an int8 or uint8 tensor.
PLAIN: dict[str, Converter] = {**_FOR_BOTH, **tensors.PLAIN, **arithmetic.CONVERTERS, **reductions.PLAIN}
QUANTISED: dict[str, Converter] = {**_FOR_BOTH, **codes.CONVERTERS, **reductions.QUANTISED}

# Operators that have one converter for all the types that they take, and those that take no 8-bit tensors.
GENERAL: dict[str, Converter] = {
    **arithmetic.BITWISE,
    **detection.CONVERTERS,
    **indexing.CONVERTERS,
    **recurrent.CONVERTERS,
    "DENSIFY": lambda x: x,
}
UNQUANTISED: dict[str, Converter] = {**floats.CONVERTERS, **indexing.PLAIN, **networks.FLOAT, **random.CONVERTERS}

CONVERTERS = {**signals.CONVERTERS, **GENERAL, **UNQUANTISED, **PLAIN, **QUANTISED}


def choose(op: Operator) -> tuple[str, Converter | None]:
    """Returns the operator's name and its converter.

    If the types rule it out, the name says so and there is no converter.
    """
    used = [tensor for tensor in (*op.inputs, *op.outputs) if tensor]
    if op.name not in CONVERTERS:
        return op.name, None
    obstacles = {tensor.obstacle for tensor in used} - {""}
    if obstacles == {"complex64"} and op.name in signals.CONVERTERS:
        return op.name, signals.CONVERTERS[op.name]
    # LiteRT's sparse integer kernels round in ways of their own.
    if op.name == "DENSIFY" or not any(tensor.encoding.is_8_bit for tensor in used):
        obstacles -= {"sparse"}
    if op.name == "DEQUANTIZE":
        obstacles -= {"int4"}
    if obstacles:
        return f"{op.name} on {min(obstacles)} tensors", None
    first_and_last = [tensor.encoding for tensor in (*op.inputs[:1], *op.outputs) if tensor]
    if any(e.dtype == INT16 and e.scales.size for e in first_and_last):
        return wide.choose(op, first_and_last)
    narrow = [tensor.encoding.dtype for tensor in used if tensor.encoding.is_8_bit]
    if op.name in ratios.CONVERTERS and narrow and narrow[0] == INT8:
        return op.name, ratios.CONVERTERS[op.name]
    converter = (GENERAL | (QUANTISED if narrow else PLAIN | UNQUANTISED)).get(op.name)
    kind = narrow[0] if narrow else first_and_last[-1].dtype if first_and_last else FLOAT32
    return op.name if converter else f"{op.name} on {kind} tensors", converter
