"""Scalar expressions.

Expressions are interned, so `is` compares structure. Besides the operations of `SCALAR_OPS` there are:

    const    value: its bytes
    size     value: an open size
    operand  value: which operand of an elementwise node, or None for the result of a tile kernel
    load     value: what is read (a node, an operand's position or a buffer); args: the indices
    cast     args: the value; value: True if it is known to fit
    reinterpret  args: the value, whose bits it keeps
    select   args: condition, if true, if false. Both are evaluated: no operation traps and no load is out of range.
    reduce   value: the scalar operation; args: the term, and the axis that it runs over

and the index operations of `crosskern.ir.index`, which have `bounds`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import BOOL, CARRIERS, INT64, Array, DType, convert
from crosskern.ir.scalars import SCALAR_OPS
from crosskern.ir.sizes import Size, Symbol, symbols_of
from crosskern.ir.traversal import postorder


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    value: Any
    axes: frozenset[Expr]  # the axes that it depends on
    symbols: frozenset[Symbol]  # of the open sizes that it depends on

    def __add__(self, other: Scalar) -> Expr:
        return call("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return call("add", self, other)

    def __sub__(self, other: Scalar) -> Expr:
        return call("subtract", self, other)

    def __rsub__(self, other: float) -> Expr:
        return call("subtract", other, self)

    def __mul__(self, other: Scalar) -> Expr:
        return call("multiply", self, other)

    def __rmul__(self, other: float) -> Expr:
        return call("multiply", self, other)

    def __truediv__(self, other: Scalar) -> Expr:
        return call("divide", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return call("divide", other, self)

    def __neg__(self) -> Expr:
        return call("negate", self)

    def __lt__(self, other: Scalar) -> Expr:
        return call("less", self, other)

    def __le__(self, other: Scalar) -> Expr:
        return call("less_equal", self, other)

    def __gt__(self, other: Scalar) -> Expr:
        return call("less", other, self)

    def __ge__(self, other: Scalar) -> Expr:
        return call("less_equal", other, self)

    def __and__(self, other: Scalar) -> Expr:
        return call("bit_and", self, other)

    def __or__(self, other: Scalar) -> Expr:
        return call("bit_or", self, other)

    def __invert__(self) -> Expr:
        return call("bit_xor", self, ~self.dtype.type(0))

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until it runs; use select()")

    def rebuilt(self, args: tuple[Expr, ...]) -> Expr:
        """The same operation on other arguments."""
        if self.op in SCALAR_OPS:
            return call(self.op, *args)
        return _expr(self.op, self.dtype, args, self.value)


Scalar: TypeAlias = Expr | float

_interned: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


def intern(cls: type[Any], op: str, dtype: DType, args: tuple[Expr, ...], value: Hashable, *extra: Any) -> Any:
    """Returns the one expression object that has this structure."""
    key = (op, dtype, args, value)
    found = _interned.get(key)
    if found is None:
        axes = frozenset[Expr]().union(*(arg.axes for arg in args))
        own = symbols_of([value])
        symbols = own.union(*(arg.symbols for arg in args))
        free = axes - {args[1]} if op == "reduce" else axes
        found = _interned[key] = cls(op, dtype, args, value, free, symbols, *extra)
    return found


def _expr(op: str, dtype: DType, args: tuple[Expr, ...] = (), value: Hashable = None) -> Expr:
    found: Expr = intern(Expr, op, dtype, args, value)
    return found


def const(value: Any, dtype: DType) -> Expr:
    if isinstance(value, Size):
        return cast(_expr("size", INT64, value=value), dtype)
    # Bytes tell -0 from 0, and make NaN equal to itself.
    return _expr("const", dtype, value=np.asarray(value, dtype).tobytes())


def const_value(expr: Expr) -> Array:
    return np.frombuffer(expr.value, expr.dtype).reshape(())


def operand(position: int | None, dtype: DType) -> Expr:
    return _expr("operand", dtype, value=position)


def load(source: Hashable, dtype: DType, indices: Iterable[Expr]) -> Expr:
    return _expr("load", dtype, tuple(indices), source)


def cast(x: Expr, dtype: DType) -> Expr:
    if x.op == "const":
        return const(convert(const_value(x), dtype), dtype)
    return x if x.dtype == dtype else _expr("cast", dtype, (x,))


def narrow(x: Expr, dtype: DType) -> Expr:
    """A cast to an integer type of a value that is known to fit, which needs no saturation and no wrapping."""
    return x if x.dtype == dtype else _expr("cast", dtype, (x,), True)


def reinterpret(x: Expr, dtype: DType) -> Expr:
    """The same bits, as another type of that size."""
    if x.op == "reinterpret":
        (x,) = x.args
    if x.dtype.kind in "iu" and dtype.kind in "iu":
        return cast(x, dtype)
    return x if x.dtype == dtype else _expr("reinterpret", dtype, (x,))


def _of_one_type(name: str, args: Iterable[Scalar]) -> tuple[Expr, ...]:
    args = tuple(args)
    dtype, *others = dict.fromkeys(arg.dtype for arg in args if isinstance(arg, Expr))
    if others:
        raise InputError(f"{name} needs operands of one type, not {dtype} and {others[0]}")
    if dtype.kind in "iu" and (fractions := [x for x in args if isinstance(x, float) and x % 1 > 0]):
        raise InputError(f"{name} with {fractions[0]} is not defined for {dtype}")
    return tuple(arg if isinstance(arg, Expr) else const(arg, dtype) for arg in args)


def call(name: str, *operands: Scalar) -> Expr:
    """One of `SCALAR_OPS`. Python numbers take the type of the other operands."""
    op, args = SCALAR_OPS[name], _of_one_type(name, operands)
    dtype = args[0].dtype
    if dtype.kind not in op.kinds or dtype in CARRIERS:
        raise InputError(f"{name} is not defined for {dtype}")
    if len(args) == 2 and args[1].op == "const" and (shorter := _with_constant(name, *args)) is not None:
        return shorter
    if name in ("max", "min"):
        x, bound = sorted(args, key=lambda arg: arg.op == "const")
        if bound.op == "const" and not np.isnan(const_value(bound)):
            return _expr("at_least" if name == "max" else "at_most", dtype, (x, bound))
    return _expr(name, BOOL if op.predicate else dtype, args)


def _with_constant(name: str, x: Expr, constant: Expr) -> Expr | None:
    """Simplifies an operation with a constant operand, if a cheaper expression gives the very same bits."""
    is_float, value = x.dtype.kind == "f", const_value(constant).item()
    if constant is const(0, x.dtype) and (name == "subtract" or (not is_float and name in ("add", "shift_left"))):
        return x
    if value == 1 and name in ("multiply", "divide"):
        return x
    if is_float and name == "divide" and math.frexp(value)[0] == 0.5 and 2**-100 < value < 2**100:
        return x * float(1 / value)
    return None


def select(condition: Expr, if_true: Scalar, if_false: Scalar) -> Expr:
    if condition.dtype != BOOL:
        raise InputError(f"a condition must be bool, not {condition.dtype}")
    args = _of_one_type("select", (if_true, if_false))
    return _expr("select", args[0].dtype, (condition, *args))


def fold(op: str, term: Expr, *axes: Expr) -> Expr:
    """Reduce `term` over the axes by add, multiply, max or min."""
    for axis in reversed(axes):
        term = _expr("reduce", term.dtype, (term, axis), op)
    return term


def walk(*roots: Expr) -> Iterator[Expr]:
    """Visits each subexpression once, arguments first."""
    return postorder(roots, lambda expr: expr.args)


def transform(root: Expr, change: Callable[[Expr], Expr | None]) -> Expr:
    """Rebuild from the leaves up. `change` sees each expression with its new arguments, and may replace it."""
    done: dict[Expr, Expr] = {}
    for expr in walk(root):
        args = tuple(done[arg] for arg in expr.args)
        rebuilt = expr if args == expr.args else expr.rebuilt(args)
        # A rebuilt index can collapse into one of its own new arguments, which must not be changed twice.
        changed = change(rebuilt) if rebuilt.op == expr.op else None
        done[expr] = rebuilt if changed is None else changed
    return done[root]


def substitute(root: Expr, replacements: dict[Expr, Expr]) -> Expr:
    """Replace leaves, all at once; or one subexpression."""
    return transform(root, replacements.get)
