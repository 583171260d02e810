"""Spells QONNX's quantisers out in standard operators, which ONNX Runtime can run.

It shares no arithmetic with the importer, so that it stays a reference. It keeps to opset 9, as Brevitas's first
exports do, and so has neither Round nor Equal for floats.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import onnx
from onnx import TensorProto, helper

from crosskern.errors import InputError
from crosskern.importers.onnx.qonnx import DOMAINS

# Adds a node, whose operands are names or numbers, and gives the name of its result.
_Add: TypeAlias = Callable[..., str]
_WHOLE = 2.0**23  # from here on, a float32 has no fraction


def spell_out(graph: Any) -> bool:
    """Rewrites a graph or a function, with the graphs in it. Returns whether it had any of QONNX's operators."""
    nodes: list[onnx.NodeProto] = []
    inner = [spell_out(entry.g) for node in graph.node for entry in node.attribute if entry.HasField("g")]
    if not any(map(_is_known, graph.node)):
        return any(inner)
    for node in graph.node:
        if not _is_known(node):
            nodes.append(node)
            continue
        add = partial(_added, nodes, node.output[0])
        operands = [add("Cast", name, to=TensorProto.FLOAT) for name in node.input]
        attributes = {x.name: x.s.decode().upper() if x.HasField("s") else x.i for x in node.attribute}
        _OPERATORS[node.op_type](add, *operands, **attributes)
        nodes[-1].output[0] = node.output[0]
    graph.ClearField("node")
    graph.node.extend(nodes)
    return True


def _is_known(node: onnx.NodeProto) -> bool:
    return node.domain in DOMAINS and node.op_type in _OPERATORS


def _added(nodes: list[onnx.NodeProto], stem: str, op: str, *operands: str | float, **attributes: Any) -> str:
    names = [x if isinstance(x, str) else _added(nodes, stem, "Constant", value=_scalar(x)) for x in operands]
    nodes.append(helper.make_node(op, names, [name := f"{stem}/crosskern/{len(nodes)}"], **attributes))
    return name


def _scalar(value: float) -> TensorProto:
    return helper.make_tensor("", TensorProto.FLOAT, [], [value])


def _if_less(add: _Add, a: str | float, b: str | float, then: str | float, otherwise: str | float) -> str:
    return add("Where", add("Less", a, b), then, otherwise)


def _rounded(add: _Add, x: str, mode: str) -> str:
    size, sign = add("Abs", x), add("Sign", x)
    match mode:
        case "CEIL" | "FLOOR":
            return add(mode.title(), x)
        case "ROUND" | "HALF_EVEN":
            size = _if_less(add, size, _WHOLE, add("Sub", add("Add", size, _WHOLE), _WHOLE), size)
        case "UP":
            size = add("Ceil", size)
        case "DOWN" | "ROUND_TO_ZERO":
            size = add("Floor", size)
        case "HALF_UP":
            size = add("Floor", add("Add", size, 0.5))
        case "HALF_DOWN":
            size = add("Ceil", add("Sub", size, 0.5))
        case "DPU":  # a negative tie goes up
            nearest, fraction = _rounded(add, x, "ROUND"), add("Sub", x, add("Floor", x))
            negative = _if_less(add, 0, add("Abs", add("Sub", fraction, 0.5)), nearest, add("Ceil", x))
            return _if_less(add, x, 0, negative, nearest)
        case _:
            raise InputError(f"QONNX's rounding mode {mode!r} is not supported")
    return add("Mul", sign, size)


def _within(add: _Add, x: str, low: str | float, high: str) -> str:
    return _if_less(add, x, low, low, _if_less(add, high, x, high, x))


def _clipped(add: _Add, x: str, bits: str, signed: int, narrow: int) -> str:
    count = add("Pow", 2, add("Sub", bits, 1) if signed else bits)
    if signed:
        return _within(add, x, add("Sub", narrow, count), add("Sub", count, 1))
    return _within(add, x, 0, add("Sub", count, 1 + narrow))


def _bipolar(add: _Add, x: str, scale: str | float) -> str:
    return add("Mul", _if_less(add, x, 0, -1, 1), scale)


def _integer(
    add: _Add, x: str, scale: str, zero: str, bits: str, signed: int = 1, narrow: int = 0, rounding_mode: str = "ROUND"
) -> str:
    steps = add("Add", add("Div", x, scale), zero)
    levels = _rounded(add, _clipped(add, steps, bits, signed, narrow), rounding_mode)
    if signed:
        levels = _if_less(add, bits, 1.5, _bipolar(add, steps, 1), levels)
    return add("Mul", add("Sub", levels, zero), scale)


def _log2(add: _Add, x: str) -> str:
    return add("Div", add("Log", x), math.log(2))


def _truncated(
    add: _Add,
    x: str,
    scale: str,
    zero: str,
    bits: str,
    *output: str,
    signed: int = 1,
    narrow: int = 0,
    rounding_mode: str = "FLOOR",
) -> str:
    whole = _rounded(add, add("Add", add("Div", x, scale), zero), "ROUND")
    if len(output) == 1:
        steps = add("Div", whole, add("Pow", 2, add("Sub", bits, *output)))
    else:
        divisor = add("Pow", 2, _rounded(add, _log2(add, add("Div", output[0], scale)), "ROUND"))
        steps = _clipped(add, add("Div", whole, divisor), output[1], signed, narrow)
        scale, zero = output[0], add("Div", zero, divisor)
    return add("Mul", add("Sub", _rounded(add, steps, rounding_mode), zero), scale)


def _minifloat(add: _Add, x: str, scale: str, exponent: str, mantissa: str, bias: str, most: str, **given: Any) -> str:
    x, unit = add("Div", x, scale), add("Pow", 2, add("Neg", mantissa))
    size = add("Max", add("Abs", x), add("Pow", 2, add("Sub", 1, bias)))
    near = add("Pow", 2, _rounded(add, _log2(add, size), "ROUND"))
    step = add("Mul", _if_less(add, size, near, add("Div", near, 2), near), unit)
    result = add("Mul", _rounded(add, add("Div", x, step), given.get("rounding_mode", "ROUND")), step)
    highest_power = add("Pow", 2, add("Sub", add("Sub", add("Pow", 2, exponent), 1), bias))
    top = add("Min", add("Mul", add("Sub", 2, unit), highest_power), most)
    beyond = top if given.get("saturation", 1) else math.inf if given.get("has_inf") else math.nan
    return add("Mul", _if_less(add, top, add("Abs", result), add("Mul", add("Sign", x), beyond), result), scale)


_OPERATORS: dict[str, Callable[..., str]] = {
    "BipolarQuant": _bipolar,
    "FloatQuant": _minifloat,
    "IntQuant": _integer,
    "Quant": _integer,
    "Trunc": _truncated,
}
