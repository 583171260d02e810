"""The types of operands and results that each operator has, among bool, the integers and fp32."""

from collections.abc import Sequence
from itertools import permutations
from typing import TypeAlias

Signature: TypeAlias = tuple[tuple[str, ...], tuple[str, ...]]

_INTEGERS = "int8 int16 int32"
_NUMBERS = f"{_INTEGERS} fp32"
_ACTIVATIONS = "int8 int16 fp32"
_MOVABLE = f"bool {_NUMBERS}"
_ALL = f"{_MOVABLE} int4 int48"

# Operators, their form, and the types that T stands for in it.
_FORMS = [
    ("ARGMAX", "T > int32", _ACTIVATIONS),
    ("AVG_POOL2D", "T T T > T", _ACTIVATIONS),
    ("MAX_POOL2D CLAMP", "T > T", _ACTIVATIONS),
    *(
        ("CONV2D CONV3D DEPTHWISE_CONV2D TRANSPOSE_CONV2D", *form)
        for form in (
            ("int8 T int32 int8 T > int32", "int4 int8"),
            ("int16 T int48 int16 T > int48", "int8"),
            ("T T T T T > T", "fp32"),
        )
    ),
    ("MATMUL", "T T T T > int32", "int8"),
    ("MATMUL", "T T T T > int48", "int16"),
    ("MATMUL", "T T T T > T", "fp32"),
    ("FFT2D", "T T > T T", "fp32"),
    ("RFFT2D", "T > T T", "fp32"),
    ("ERF SIGMOID TANH CEIL COS EXP FLOOR LOG RECIPROCAL RSQRT SIN REDUCE_PRODUCT", "T > T", "fp32"),
    ("ABS REDUCE_SUM", "T > T", "int32 fp32"),
    ("ADD SUB MAXIMUM MINIMUM", "T T > T", "int32 fp32"),
    ("ARITHMETIC_RIGHT_SHIFT LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT", "T T > T", _INTEGERS),
    ("BITWISE_AND BITWISE_OR BITWISE_XOR", "T T > T", _INTEGERS),
    ("BITWISE_NOT", "T > T", _INTEGERS),
    ("CLZ", "T > T", "int32"),
    ("INTDIV", "T T > T", "int32"),
    ("LOGICAL_AND LOGICAL_OR LOGICAL_XOR", "T T > T", "bool"),
    ("LOGICAL_NOT REDUCE_ALL REDUCE_ANY", "T > T", "bool"),
    ("MUL", "T T int8 > int32", _INTEGERS),
    ("MUL", "T T int8 > T", "fp32"),
    ("POW", "T T > T", "fp32"),
    ("TABLE", "T T > T", "int8"),
    ("TABLE", "T T > int32", "int16"),
    ("NEGATE", "T T T > T", _NUMBERS),
    ("SELECT", "bool T T > T", _MOVABLE),
    ("EQUAL GREATER GREATER_EQUAL", "T T > bool", "int32 fp32"),
    ("REDUCE_MAX REDUCE_MIN", "T > T", _NUMBERS),
    ("CONCAT REVERSE TRANSPOSE", "T > T", _MOVABLE),
    ("PAD", "T shape T > T", _MOVABLE),
    ("RESHAPE TILE", "T shape > T", _MOVABLE),
    ("SLICE", "T shape shape > T", _MOVABLE),
    ("GATHER", "T int32 > T", _MOVABLE),
    ("SCATTER", "T int32 T > T", _MOVABLE),
    ("RESIZE", "T shape shape shape > T", _ACTIVATIONS),
    ("RESIZE", "T shape shape shape > int32", "int8"),
    ("RESIZE", "T shape shape shape > int48", "int16"),
    *(("CAST", f"T > {b}", a) for a, b in permutations(_MOVABLE.split(), 2) if {a, b} != {"bool", "fp32"}),
    *(
        ("RESCALE", f"T {multiplier} int8 T {result} > {result}", f"{_INTEGERS} int48")
        for multiplier in ("int16", "int32")
        for result in _INTEGERS.split()
    ),
    ("CONST", "> T", _ALL),
    ("CONST_SHAPE", "> T", "shape"),
    ("IDENTITY VARIABLE_READ VARIABLE_WRITE", "T > T", _ALL),
]


def _signatures() -> dict[str, list[Signature]]:
    found: dict[str, list[Signature]] = {}
    for operators, form, types in _FORMS:
        for kind in types.split():
            operands, results = (tuple(side.split()) for side in form.replace("T", kind).split(">"))
            for name in operators.split():
                found.setdefault(name, []).append((operands, results))
    return found


SIGNATURES = _signatures()


def signature(operator: str, operands: Sequence[str], results: Sequence[str]) -> Signature:
    """Returns these types in the terms of `SIGNATURES`, where CONCAT's list counts as one operand."""
    return tuple(dict.fromkeys(operands) if operator == "CONCAT" else operands), tuple(results)
