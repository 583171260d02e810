"""The operations that Ascend's vector kernels have, and the others in terms of those.

A kernel holds every narrow integer as an int32, so only casts, loads and stores see its width.
"""

from crosskern.ir.dtypes import BOOL, FLOAT32, INT8, INT16, INT32, INT64, UINT8, DType, limits
from crosskern.ir.expr import Expr, call, cast, const, const_value, narrow, select, transform, walk
from crosskern.ir.index import Index
from crosskern.lowering.memory import address

STORED = frozenset({FLOAT32, INT32, INT16, INT8, UINT8})

_FLOAT, _WORDS = frozenset({FLOAT32}), frozenset({FLOAT32, INT32, INT64})
_INTEGERS = STORED - _FLOAT

# The types of each operation's operands.
_OPERATIONS: dict[str, frozenset[DType]] = {
    **dict.fromkeys(("add", "subtract", "multiply"), _WORDS),
    **dict.fromkeys(("max", "min", "at_least", "at_most", "less", "less_equal", "equal", "select"), STORED),
    **dict.fromkeys(("bit_and", "bit_or", "bit_xor"), _INTEGERS | {BOOL}),
    **dict.fromkeys(("shift_left", "shift_right"), _WORDS - _FLOAT),
    **dict.fromkeys(("divide", "negate", "abs", "floor", "sqrt", "exp", "log", "tanh", "erf"), _FLOAT),
}


def values(root: Expr) -> list[Expr]:
    """The subexpressions that a kernel computes on whole tiles: all but addresses and axes."""
    return [e for e in walk(root) if not isinstance(e, Index)]


def lookup_of(load: Expr) -> Index | None:
    """The part of a load's address that comes from data, if it has one."""
    return next((atom for atom in address(load).terms if atom.op == "clamp"), None)


def missing(root: Expr) -> str:
    """Says what an expanded expression needs that the kernels lack, or returns "" if they have all of it."""
    for e in values(root):
        if e.op == "load":
            fault = _load_fault(e)
        elif any(isinstance(x, Index) for x in (e.args[:1] if e.op == "reduce" else e.args)):
            fault = "it computes with positions"
        elif e.dtype not in (*STORED, BOOL, INT64):
            fault = f"it works on {e.dtype}"
        elif e.op == "const":
            fault = ""
        elif e.op == "cast":
            fault = "it converts between float32 and int64" if {e.dtype, e.args[0].dtype} == {FLOAT32, INT64} else ""
        else:
            name, dtype = (e.value, e.dtype) if e.op == "reduce" else (e.op, e.args[-1].dtype)
            has_it = dtype in _OPERATIONS.get(name, ()) and not (e.op == "reduce" and name == "multiply")
            fault = "" if has_it else f"the kernels have no {name} of {dtype}"
        if fault:
            return fault
    return "it computes with positions" if isinstance(root, Index) else ""


def _load_fault(load: Expr) -> str:
    if load.dtype not in STORED:
        return f"it works on {load.dtype}"
    terms, lookup = address(load).terms, lookup_of(load)
    if lookup is not None:
        (code,) = lookup.args
        is_table = terms == {lookup: 1} and not isinstance(code, Index) and code.dtype in _INTEGERS
        return "" if is_table else "it picks elements by a computed index"
    is_strided = all(atom.op == "axis" and step > 0 for atom, step in terms.items())
    return "" if is_strided else "its elements do not lie at rising, even strides"


def expanded(root: Expr) -> Expr:
    """Rewrites an expression with the operations that the kernels have. It gives the same bits."""
    return transform(root, _expansion)


def _expansion(e: Expr) -> Expr | None:
    if e.op == "cast":
        return _cast(e.args[0], e.dtype, is_known_to_fit=bool(e.value))
    if e.op == "rint":
        return _nearest_even(e.args[0])
    if e.dtype.kind != "i":
        return None
    match e.op, e.args:
        case "negate", (x,):
            return 0 - x
        case "abs", (x,):
            return call("max", x, 0 - x)
        case "shift_left" | "shift_right", (x, bits):
            return call(e.op, x, _modulo_32(bits))
        case "high_multiply", (a, b):
            return _high_multiply(a, b)
        case "rescale_up" | "rescale_away", (x, multiplier, shift):
            total = _high_multiply(x, multiplier) + call("shift_left", const(1, INT32), -1 - shift)
            # An arithmetic shift by 31 gives -1 for a negative number.
            return call(
                "shift_right", total + call("shift_right", x, 31) if e.op == "rescale_away" else total, 0 - shift
            )
        case "leading_zeros", (x,):
            return _leading_zeros(x)
    return None


def _nearest_even(x: Expr) -> Expr:
    below = call("floor", x)
    fraction, is_odd = x - below, call("floor", below * 0.5) < below * 0.5
    nearest = select((fraction > 0.5) | (call("equal", fraction, 0.5) & is_odd), below + 1, below)
    return select(call("equal", nearest, 0), x * 0, nearest)  # a zero keeps the sign


def _modulo_32(bits: Expr) -> Expr:
    if bits.op == "const":
        return const(const_value(bits) & 31, bits.dtype)
    return _cast(narrow(bits, INT32) & 31, bits.dtype, is_known_to_fit=True)


def _high_multiply(a: Expr, b: Expr) -> Expr:
    return narrow(call("shift_right", cast(a, INT64) * cast(b, INT64) + 2**30, 31), INT32)


def _leading_zeros(x: Expr) -> Expr:
    rest, length = x, const(0, INT32)
    for bits in (16, 8, 4, 2, 1):
        is_longer = rest > 2**bits - 1
        rest, length = (
            select(is_longer, call("shift_right", rest, bits), rest),
            select(is_longer, length + bits, length),
        )
    return select(x < 0, 0, 32 - length - rest)


def _cast(x: Expr, dtype: DType, is_known_to_fit: bool) -> Expr:
    """Leaves only casts whose value fits, and those from int64 to int32, which wrap."""
    if x.dtype == BOOL:
        return select(x, const(1, dtype), 0)
    if dtype == BOOL:
        return ~call("equal", x, 0)
    if is_known_to_fit or dtype not in _INTEGERS:
        return narrow(x, dtype)
    low, high = limits(dtype)
    if x.dtype == FLOAT32:
        inside = call("min", call("max", x, low), min(high, 2**31 - 128))  # the last float32 below 2^31
        whole = narrow(select(call("equal", x, x), inside, 0), dtype)
        return select(x < 2**31, whole, select(x > 0, const(high, dtype), 0)) if dtype == INT32 else whole
    if dtype == INT32 or (low <= limits(x.dtype)[0] and limits(x.dtype)[1] <= high):
        return narrow(x, dtype)
    return narrow((narrow(x, INT32) - low & int(high - low)) + low, dtype)
