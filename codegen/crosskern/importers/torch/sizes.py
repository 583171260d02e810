"""Symbolic sizes, and the conditions that a program puts on them. Their text is interpreted, never executed."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any

from crosskern.errors import InputError
from crosskern.ir.dtypes import Shape
from crosskern.ir.index import dense_strides
from crosskern.ir.sizes import highest, is_open, lowest, maximum, minimum

Size = int | str  # a number, or a formula as SymPy's `srepr` prints it


def _power(base: Any, exponent: Any) -> Any:
    if abs(exponent) > 64 or abs(base) > 2**64:
        raise OverflowError("a power is too large")
    return base**exponent


def _equal(a: Any, b: Any) -> Any:
    """An open size must give one answer for all its values."""
    return not (a < b or a > b) if is_open(a, b) else a == b


def _extreme(of_sizes: Callable[[int, int], int], of_numbers: Callable[..., Any], *values: Any) -> Any:
    return reduce(of_sizes, values) if is_open(*values) else of_numbers(*values)


def _whole(rounding: Callable[[Any], int], value: Any) -> Any:
    return value if is_open(value) else rounding(value)


# Python's operators and functions on sizes, by their names in a graph, in a guard and in SymPy.
_SYNONYMS: dict[str, Callable[..., Any]] = {
    "add Add": lambda *terms: sum(terms),
    "mul Mul Mult": lambda *factors: math.prod(factors),
    "sub Sub": operator.sub,
    "neg USub": operator.neg,
    "pos UAdd Identity": operator.pos,
    "floordiv FloorDiv CleanDiv": operator.floordiv,
    "CeilDiv": lambda a, b: -(-a // b),
    "truediv Div IntTrueDiv FloatTrueDiv": operator.truediv,
    "mod Mod PythonMod": operator.mod,
    "pow Pow PowByNatural FloatPow": _power,
    "lshift LShift": lambda a, bits: a * _power(2, bits),
    "rshift RShift": operator.rshift,
    "eq Eq Equality": _equal,
    "ne NotEq Unequality": lambda a, b: not _equal(a, b),
    "lt Lt StrictLessThan": operator.lt,
    "le LtE LessThan": operator.le,
    "gt Gt StrictGreaterThan": operator.gt,
    "ge GtE GreaterThan": operator.ge,
    "and_ BitAnd": operator.and_,
    "or_ BitOr": operator.or_,
    "And": lambda *conditions: all(conditions),
    "Or": lambda *conditions: any(conditions),
    "sym_not Not": operator.not_,
    "sym_ite": lambda condition, a, b: a if condition else b,
    "sym_max max Max": partial(_extreme, maximum, max),
    "sym_min min Min": partial(_extreme, minimum, min),
    "sym_int int trunc Integer TruncToInt": partial(_whole, int),
    "sym_float float ToFloat": float,
    "Float": lambda digits: float(digits),
    "Rational": Fraction,
    "floor FloorToInt": math.floor,
    "ceil ceiling CeilToInt": math.ceil,
    "round RoundToInt": round,
    "abs Abs": abs,
    "sqrt sym_sqrt _sym_sqrt OpaqueUnaryFn_sqrt": math.sqrt,
}
FUNCTIONS = {name: function for names, function in _SYNONYMS.items() for name in names.split()}
_CONSTANTS = {"true": True, "false": False, "inf": math.inf}
_PROPERTIES: dict[str, Callable[[Shape], Any]] = {"size": tuple, "stride": dense_strides, "storage_offset": lambda _: 0}


def symbols_of(size: Size) -> list[str]:
    return list(dict.fromkeys(re.findall(r"Symbol\('(\w+)'", str(size))))


def value_of(formula: Size, names: Mapping[str, Any]) -> Any:
    """Evaluates a size or a condition. `names` has the symbols' values, and the inputs' shapes."""
    return formula if isinstance(formula, int) else _value(ast.parse(formula, mode="eval").body, names)


def _value(tree: ast.expr, names: Mapping[str, Any]) -> Any:
    def call(function: str, *arguments: ast.expr) -> Any:
        values = [_value(argument, names) for argument in arguments]
        if function != "Float" and any(isinstance(value, str | bytes | tuple) for value in values):
            raise ValueError(f"{function} takes numbers")
        return FUNCTIONS[function](*values)

    match tree:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return _CONSTANTS[name]
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            return names[name]
        case ast.Call(ast.Attribute(tensor, name), []) if name in _PROPERTIES:
            return _PROPERTIES[name](names[_input_name(tensor)])
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), arguments):
            return call(name, *arguments)
        case ast.Subscript(ast.Call() as extents, index):
            return _value(extents, names)[_value(index, names)]
        case ast.UnaryOp(op, operand):
            return call(type(op).__name__, operand)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return call(type(op).__name__, left, right)
        case ast.BoolOp(op, operands):
            return (all if isinstance(op, ast.And) else any)(_value(operand, names) for operand in operands)
        case ast.IfExp(condition, if_true, if_false):
            return _value(if_true if _value(condition, names) else if_false, names)
    return names[_input_name(tree)]


def _input_name(path: ast.expr) -> str:
    """Turns a guard's `L['batch']['ids']` into the name that the graph has for that input, `batch_ids`."""
    match path:
        case ast.Name("L"):
            return ""
        case ast.Subscript(owner, ast.Constant(key)) | ast.Attribute(owner, key):
            return "_".join(filter(None, (_input_name(owner), re.sub(r"[^a-z0-9]", "_", str(key).lower()))))
    raise ValueError(f"{ast.unparse(path)} is not understood")


def readable(size: Size) -> Size:
    """Formats an input's size, which is a number or linear in one symbol."""
    if len(symbols := symbols_of(size)) != 1:
        return size if isinstance(size, int) else "?"
    slope, offset = _line(size, symbols[0])
    term = symbols[0] if slope == 1 else f"{slope}*{symbols[0]}"
    return f"{term}{offset:+}" if offset else term


def _line(size: Size, symbol: str) -> tuple[int, int]:
    offset = value_of(size, {symbol: 0})
    return value_of(size, {symbol: 1}) - offset, offset


@dataclass(frozen=True)
class Constraints:
    sizes: Mapping[str, Sequence[Size]]  # of every input
    constants: Mapping[str, Any]  # the arguments that are not tensors
    ranges: Mapping[str, tuple[int | None, int | None]]  # by symbol
    conditions: Sequence[str]

    @property
    def dynamic(self) -> tuple[str, ...]:
        return tuple(name for name, sizes in self.sizes.items() if any(map(symbols_of, sizes)))

    def check(self, shapes: Mapping[str, Shape]) -> None:
        """Refuses shapes that break a guard: the graph holds only the traced path, and they may take another."""
        symbols = self._solve(shapes)
        fixed = {name: tuple(sizes) for name, sizes in self.sizes.items() if name not in self.dynamic}
        names = {**self.constants, **fixed, **shapes, **symbols}
        for condition in self.conditions:
            if not symbols.keys() >= set(symbols_of(condition)):  # it concerns values, not shapes
                continue
            try:
                holds = value_of(condition, names)
            except ZeroDivisionError:
                holds = False
            except (ArithmeticError, LookupError, SyntaxError, TypeError, ValueError):
                raise InputError(f"its guard {condition} cannot be checked; export it with static shapes") from None
            if not holds:
                given = ", ".join(f"{name!r} {list(shape)}" for name, shape in shapes.items())
                raise InputError(
                    f"it was exported for shapes with {condition}, which {given} break; pin others, or export it again"
                )

    def _solve(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        symbols: dict[str, int] = {}
        axes = [
            (name, *pair) for name in shapes for pair in enumerate(zip(self.sizes[name], shapes[name], strict=True))
        ]
        for name, axis, (size, extent) in sorted(axes, key=lambda item: len(symbols_of(item[2][0]))):
            where = f"axis {axis} of input {name!r} is {extent}"
            if len(own := symbols_of(size)) == 1 and (symbol := own[0]) not in symbols:
                slope, offset = _line(size, symbol)
                symbols[symbol] = (extent - offset) // slope
                low, high = self.ranges.get(symbol, (None, None))
                low = low if low and low > 2 else 0  # tracing assumes 2 or more, but PyTorch runs 0 and 1 too
                if lowest(symbols[symbol]) < low or (high is not None and highest(symbols[symbol]) > high):
                    ends = f"{max(low * slope + offset, 0)} " + (
                        "up" if high is None else f"to {high * slope + offset}"
                    )
                    raise InputError(f"{where}, but it was exported for sizes from {ends}; pin one of those")
            if (wanted := value_of(size, symbols)) != extent:
                raise InputError(f"{where}, but it was exported as {readable(size)}; pin it to {wanted}")
        return symbols
