"""Parses the text of a table's cells. Nothing is ever evaluated, and a bad cell raises `ValueError`."""

import ast
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from crosskern.ir.dtypes import DType, Shape

Number: TypeAlias = int | float
Layout: TypeAlias = Sequence[int | None]  # for each argument, the length of its list, or None for a single one

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf, "nan": math.nan}
_TRUTHS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2212", "''\"\"-")  # NFKC mends the full-width forms
_ALIASES = {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "float": "float32",
    "fp64": "float64",
    "double": "float64",
    "float8_e8m0": "float8_e8m0fnu",
    "c32": "complex32",
    "c64": "complex64",
    "c128": "complex128",
    "long": "int64",
}
_TYPES = (
    *(
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e8m0fnu",
        "complex64",
        "complex128",
        "bool",
    ),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
# PyTorch computes on none of these, so their values are held in a wider type.
STAND_INS = {"int4": "int8", "uint1": "uint8", "uint4": "uint8", "complex32": "complex64"}
STAND_INS |= {"float4_e2m1": "float8_e4m3fn", "float4_e1m2": "float8_e4m3fn"}


def literal(text: str, bare_words: bool = False) -> Any:
    """Parses a Python literal. `torch.float16` and the like become strings, as does any name if `bare_words`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for form in (text, unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)):
            with suppress(SyntaxError, RecursionError, MemoryError):
                return _value(ast.parse(form.strip(), mode="eval").body, bare_words)
    raise ValueError("it is not a Python literal; check its brackets and quotes")


def _value(node: ast.AST | None, bare_words: bool) -> Any:
    match node:
        case ast.Constant(None | int() | float() | complex() | str() as value):
            return value
        case ast.Tuple(items):
            return tuple(_value(item, bare_words) for item in items)
        case ast.List(items):
            return [_value(item, bare_words) for item in items]
        case ast.Dict(keys, values) if all(isinstance(k, ast.Constant) and isinstance(k.value, str) for k in keys):
            return {_value(k, bare_words): _value(v, bare_words) for k, v in zip(keys, values, strict=True)}
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand) if is_number(value := _value(operand, False)):
            return -value if isinstance(sign, ast.USub) else value
        case ast.Name(word) if word.lower() in _WORDS or bare_words:
            return _WORDS.get(word.lower(), word)
        case ast.Attribute(ast.Name("torch"), name):
            return f"torch.{name}"
        case ast.Call(ast.Name("float"), [ast.Constant(str() as word)], []):
            return float(word)
    raise ValueError(f"{ast.unparse(node) if node else '**'!s:.40} is not a literal, and a cell is never evaluated")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list)


def is_plain(value: Any) -> bool:
    return not is_sequence(value)


def is_flat(value: Any) -> bool:
    return is_plain(value) or all(map(is_plain, value))


def is_shape(value: Any) -> bool:
    """Tells a shape from a list of shapes. A sequence that holds None, an absent tensor, is a list."""
    return is_plain(value) or all(map(is_number, value))


def truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ValueError("it is neither True nor False")
    return _TRUTHS[text.lower()]


def integer(text: str) -> int:
    """Parses a whole number, but not as a literal: to a spreadsheet 1.000 may be a thousand, and (2) is -2."""
    if not (match := re.fullmatch(r"([-+]?\d{1,99})([.,]00?)?", text.translate(_TYPOGRAPHY))):
        raise ValueError("it is not a whole number; write it like 2 or -1000")
    return int(match[1])


def whole(value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not is_number(value) or value % 1 or value < least:
        raise ValueError(f"{value!r} is not a whole number of at least {least}")
    return int(value)


def shape(value: Any, least: int = 0) -> Shape:
    if not is_sequence(value):
        raise ValueError(f"{value!r} is not a tuple; write one axis as ({value},)")
    if len(value) > 32:
        raise ValueError("a tensor can have 32 axes at most")
    return tuple(whole(extent, least) for extent in value)


def amount(value: Any, most: float = math.inf) -> float:
    if not is_number(value) or not 0 <= value <= most or value > 1e308:
        raise ValueError(f"{value!r} is not a " + ("fraction from 0 to 1" if most == 1 else "number of at least 0"))
    return float(value)


def type_name(value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    return _ALIASES.get(name, name)


def dtype(value: Any) -> DType:
    if (name := type_name(value)) not in _TYPES:
        raise ValueError(f"{value!r} is not a type; choose from {', '.join(_TYPES)}")
    return np.dtype(getattr(ml_dtypes, name, name))


def layout_of(value: Any, is_item: Callable[[Any], bool]) -> tuple[Layout, list[Any]]:
    """Returns the layout of a cell that has an entry for each argument, and its items as a flat list."""
    slots = [value] if is_plain(value) or (value and is_item(value) and is_item is not is_plain) else value
    items = [item for slot in slots for item in ([slot] if is_item(slot) else slot)]
    return [None if is_item(slot) else len(slot) for slot in slots], items


def spread(value: Any, layout: Layout, is_item: Callable[[Any], bool], may_be_short: bool = True) -> list[Any]:
    """Expands a cell to one item, or None, for each tensor. A single item applies to all, or to all of a list."""
    count = sum(1 if length is None else length for length in layout)
    slots = [value] if is_item(value) else list(value)
    if len(slots) == 1 and is_item(slots[0]):
        return slots * count
    if len(slots) == count and all(map(is_item, slots)):
        return slots
    if len(slots) == 1 and len(slots[0]) == 1:
        slots *= len(layout)
    if len(slots) > len(layout) or (len(slots) < len(layout) and not may_be_short):
        raise ValueError(f"it has {len(slots)} items for {len(layout)} arguments; give one for each, or one for all")
    items = []
    for position, length in enumerate(layout):
        slot: Any = slots[position] if position < len(slots) else None
        length = 1 if length is None else length
        inner = [slot] if is_item(slot) else list(slot)
        if len(inner) not in (1, length) or not all(map(is_item, inner)):
            raise ValueError(f"its item {position} does not fit that argument, which has {length} tensor(s)")
        items += inner * length if len(inner) == 1 else inner
    return items


def grouped(items: Sequence[Any], layout: Layout) -> list[Any]:
    """Groups a flat list of items into one value, or one list, for each argument."""
    rest = iter(items)
    return [next(rest) if length is None else [next(rest) for _ in range(length)] for length in layout]


def flattened(value: Any) -> list[Any]:
    return [item for inner in value for item in flattened(inner)] if is_sequence(value) else [value]
