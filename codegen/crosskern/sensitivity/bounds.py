"""Interval arithmetic: the values that a correct implementation may give a node.

Integers and IEEE operations on exact operands have one right answer. Sums in another order and approximate functions
have a range, and where a range reaches across a rounding boundary, both codes are right.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT64, Array, DType, carrier, limits
from crosskern.ir.evaluate import node_value, reduced, scalar_value, static_value
from crosskern.ir.expr import Expr, walk
from crosskern.ir.fixing import fixed, fixed_shape
from crosskern.ir.graph import Node, between
from crosskern.ir.index import Index
from crosskern.ir.sizes import Symbol
from crosskern.lowering.binary import BinaryConv, unpacked
from crosskern.lowering.winograd import is_eligible
from crosskern.sensitivity.blocks import in_blocks

_UNIT = 2.0**-24  # the relative error of one rounding in float32
_FEW = 8 * _UNIT
ARITHMETIC = ("add", "subtract", "multiply", "divide", "sqrt")
_RELATIVE = ("exp", "pow", "tan", "erfc")  # approximate to a few units in the last place
_ABSOLUTE = ("tanh", "erf", "log", "log1p", "expm1", "sin", "cos", "asin", "acos", "atan")  # and near 0, of 1's
APPROXIMATE = frozenset(_RELATIVE + _ABSOLUTE)
_MANY_SUMS = 4
_ROUTINE_ERRORS = 16  # how many times its typical error a routine may be off
_CHAIN_ERROR, _ROUNDED_CHAIN_ERROR = 1e-3, 0.05  # of the largest value; the second if the chain quantises on its way
_COMPARISONS = ("less", "less_equal", "equal")


@dataclass(frozen=True)
class Range:
    """An interval for each element. A bound that is NaN allows anything."""

    low: Array
    high: Array  # the same object, if the value is exact
    origin: Array | None = None  # for each element, the number of a crossing that it depends on, from 1; or 0

    @property
    def ends(self) -> tuple[Array, ...]:
        return (self.low,) if self.low is self.high else (self.low, self.high)

    @property
    def middle(self) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray((self.low.astype(FLOAT64) + self.high) / 2)

    @property
    def width(self) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray(np.nan_to_num(self.high.astype(FLOAT64) - self.low, posinf=np.inf))

    @property
    def magnitude(self) -> Array:
        return np.asarray(reduce(np.maximum, (np.abs(end.astype(FLOAT64)) for end in self.ends)))


def exactly(value: Array) -> Range:
    return Range(value, value)


_FORGOTTEN = exactly(np.zeros(()))


def hull(values: Sequence[Any], dtype: DType) -> Range:
    arrays = [np.asarray(value).astype(dtype, copy=False) for value in values]
    return Range(reduce(np.minimum, arrays), reduce(np.maximum, arrays))


@dataclass(frozen=True)
class Crossing:
    """A value whose range holds a boundary."""

    node: Node
    value: float
    boundary: float
    is_rounding: bool  # or else a comparison


class Bounds:
    """The range of a node, from those of earlier ones.

    With `is_literal`, the arithmetic is done as the nodes have it, as in generated code. Without, it may have been
    rearranged, as by a pass or by another runtime.
    """

    def __init__(
        self, node: Node, known: Mapping[Node, Range], is_literal: bool, sizes: Mapping[Symbol, int] | None = None
    ) -> None:
        nodes = between(node, known)
        inner = [x for x in nodes if x not in known and not x.is_static]
        controls = [x for x in inner if isinstance(x.kind, kinds.Result | kinds.Loop | kinds.Branch)]
        self._crossings: list[tuple[Node, Array, Array, bool]] = []
        self._count = 0
        self._rounding = 0.0 if is_literal else _FEW
        rounds = any(e.op in ("rint", "floor") or e.dtype != FLOAT32 for x in inner for e in operations(x) if e.args)
        self._is_rounded = bool(controls) and any(e.op in ("rint", "floor") for x in inner for e in operations(x))
        given = {x: _unbounded(x, sizes or {}) for x in controls if not x.loops} | dict(known)
        node, ranges = _fixed(node, given, sizes or {})
        if not (rounds or node in ranges):  # blocks would lose track of the crossings
            node = in_blocks(node, ranges, is_result=True)
        nodes = between(node, ranges)
        # A bias may be where a sum starts, and then it takes part in each of the sum's roundings.
        sums = [
            x for x in nodes if x not in ranges and not x.is_static and isinstance(x.kind, kinds.Conv | kinds.MatMul)
        ]
        self._adding = max([self._rounding, *map(_product_error, sums)])
        self._is_chain = (
            bool(controls) or sum(isinstance(x.kind, kinds.Conv | kinds.MatMul) for x in inner) > _MANY_SUMS
        )
        uses = Counter(operand for x in nodes for operand in x.operands)
        with np.errstate(all="ignore"):
            for x in (x for x in nodes if x not in ranges):
                if x.is_static or not x.size:
                    ranges[x] = exactly(static_value(x) if x.size else np.empty(x.shape, x.dtype))
                    continue
                found = self._node(x, [ranges[operand] for operand in x.operands])
                ranges[x] = _rearranged(found, lambda array, x=x: np.broadcast_to(array, x.shape))  # type: ignore[misc]
                uses.subtract(x.operands)
                for operand in {operand for operand in x.operands if not uses[operand]}:
                    ranges[operand] = _FORGOTTEN
        self.range = ranges[node]

    def leeway(self, expected: Array) -> Array:
        """How far apart two right results may be. Along a recurrence the ranges explode and real errors do not."""
        if not self._is_chain:
            return self.range.width
        is_rounded = self._is_rounded or any(is_rounding for *_, is_rounding in self._crossings)
        largest = np.abs(np.nan_to_num(expected.astype(FLOAT64), posinf=0, neginf=0)).max()
        most = largest * (_ROUNDED_CHAIN_ERROR if is_rounded else _CHAIN_ERROR)
        return np.asarray(np.where(np.isfinite(self.range.middle), np.minimum(self.range.width, most), most))

    def crossing(self, index: tuple[int, ...]) -> Crossing | None:
        """Finds the crossing that makes an element uncertain. After a sum, it is the one nearest to its boundary."""
        if self.range.origin is None:
            nearest = [
                Crossing(node, float(values[n]), float(boundaries[n]), True)
                for node, values, boundaries, is_rounding in self._crossings
                if is_rounding
                for n in [np.argmin(np.abs(values - boundaries))]
            ]
            return min(nearest, key=lambda crossing: abs(crossing.value - crossing.boundary), default=None)
        number = int(self.range.origin[index])
        for node, values, boundaries, is_rounding in self._crossings if number else ():
            if number <= len(values):
                return Crossing(node, float(values[number - 1]), float(boundaries[number - 1]), is_rounding)
            number -= len(values)
        return None

    def _node(self, node: Node, operands: list[Range]) -> Range:
        kind = node.kind
        if isinstance(kind, kinds.Elementwise | kinds.Compute):
            return self._expression(node, kind.body, kind.axes if isinstance(kind, kinds.Compute) else (), operands)
        if isinstance(kind, kinds.Conv | kinds.MatMul):
            return _product(node, *operands)
        if isinstance(kind, kinds.View):
            return _rearranged(operands[0], lambda array: node_value(node, [array]))
        sides = range(max(len(x.ends) for x in operands))
        result = hull([node_value(node, [x.ends[-side] for x in operands]) for side in sides], node.dtype)
        if isinstance(kind, kinds.Pool | kinds.Reduce) and kind.op in ("add", "multiply") and node.dtype.kind == "f":
            terms = math.prod(kind.window.size) if isinstance(kind, kinds.Pool) else operands[0].low.size // node.size
            return _widened(result, _sum_error(terms) * node_value(node, [operands[0].magnitude]))
        if isinstance(kind, kinds.Routine) and kind.error:
            return _widened(result, _ROUTINE_ERRORS * np.reshape(kind.error(*(x.high for x in operands)), node.shape))
        return result

    def _expression(self, node: Node, body: Expr, axes: tuple[Index, ...], operands: list[Range]) -> Range:
        dimensions = list(dict.fromkeys([*axes, *(e for e in walk(body) if e.op == "axis")]))
        ranges: dict[Expr, Range] = {}
        for e in walk(body):
            args = [ranges[arg] for arg in e.args]
            if isinstance(e, Index) and e.op == "axis":
                ranges[e] = exactly(
                    np.arange(e.extent, dtype=e.dtype).reshape([-1 if a is e else 1 for a in dimensions])
                )
            elif e.op == "reduce":
                ranges[e] = _reduction(e, args[0], args[1].low, dimensions.index(e.args[1]))
            elif e.op == "operand":
                ranges[e] = operands[e.value]
            elif e.op == "load":
                source, indices = operands[e.value], [tuple(i.ends[-side] for i in args) for side in (0, 1)]
                indices = indices[: max((len(i.ends) for i in args), default=1)]
                if not source.low.size:  # an open axis is empty, and then what is read does not matter
                    source = exactly(np.zeros([max(n, 1) for n in source.low.shape], e.dtype))
                found = hull([end[index] for end in source.ends for index in indices], e.dtype)
                origins = [None if source.origin is None else source.origin[indices[0]], *(i.origin for i in args)]
                ranges[e] = replace(found, origin=_any_origin(origins))
            else:
                ranges[e] = self._operation(node, e, args)
        if not dimensions:
            return ranges[body]
        return _rearranged(ranges[body], lambda array: np.reshape(array, np.shape(array)[: len(axes)]))

    def _operation(self, node: Node, e: Expr, args: list[Range]) -> Range:
        result = hull([scalar_value(e, list(corner), []) for corner in product(*(x.ends for x in args))], e.dtype)
        origin = _any_origin([x.origin for x in args])
        if len(result.ends) > 1:
            result = _with_inner_extremes(e.op, result, args)
            if e.args[0].dtype.kind == "f":
                origin = self._crossed(node, e, args, result, origin)
        if e.dtype.kind == "f":
            if e.op in ("add", "subtract") and self._adding:
                result = _widened(result, self._adding * (args[0].magnitude + args[1].magnitude))
            elif e.op in ARITHMETIC and self._rounding:
                result = _widened(result, self._rounding * result.magnitude)
            elif e.op in APPROXIMATE:
                result = _widened(result, 4 * _FEW * result.magnitude + (_FEW if e.op in _ABSOLUTE else 1e-37))
        return replace(result, origin=origin)

    def _crossed(self, node: Node, e: Expr, args: list[Range], result: Range, origin: Array | None) -> Array | None:
        """Numbers the elements that first become uncertain here."""
        if e.op in _COMPARISONS:
            boundaries = args[1].middle
        elif e.op in ("rint", "floor"):
            boundaries = result.middle if e.op == "rint" else result.high
        elif e.op == "cast" and e.dtype.kind in "iu":
            boundaries = np.where(result.low < 0, result.low, result.high)
        else:
            return origin
        earlier = np.zeros((), INT64) if origin is None else origin
        is_new = np.asarray((result.low != result.high) & (earlier == 0) & np.isfinite(args[0].middle))
        if not is_new.any():
            return origin
        values, boundaries = (np.broadcast_to(x, is_new.shape)[is_new] for x in (args[0].middle, boundaries))
        self._crossings.append((node, values, boundaries, e.op not in _COMPARISONS))
        numbers = np.broadcast_to(earlier, is_new.shape).copy()
        numbers[is_new] = self._count + 1 + np.arange(len(values))
        self._count += len(values)
        return numbers


def _unbounded(node: Node, sizes: Mapping[Symbol, int]) -> Range:
    """For what a loop or a branch gives, whose steps are judged one by one."""
    ends = (-np.inf, np.inf) if carrier(node.dtype).kind == "f" else limits(node.dtype)
    low, high = (np.broadcast_to(np.asarray(end).astype(node.dtype), fixed_shape(node.shape, sizes)) for end in ends)
    return Range(low, high)


def _fixed(node: Node, known: Mapping[Node, Range], sizes: Mapping[Symbol, int]) -> tuple[Node, dict[Node, Range]]:
    """The node with numbers for its sizes, and the ranges that it starts from."""
    twins: dict[Node, Node] = {}
    ranges: dict[Node, Range] = {}
    for x in between(node, known):
        if x in known:
            twins[x] = Node(kinds.Input(), (), fixed_shape(x.shape, sizes), x.dtype) if x.symbols else x
            ranges[twins[x]] = known[x]
        else:
            twins[x] = x if x.is_static else in_blocks(fixed(x, sizes, [twins[y] for y in x.operands]), ranges, False)
            if twins[x].is_static and not x.is_static:  # a run computes what follows from sizes, and rounds it
                value, twins[x] = static_value(twins[x]), Node(kinds.Input(), (), twins[x].shape, x.dtype)
                ranges[twins[x]] = exactly(value)
    return twins[node], ranges


def operations(node: Node) -> list[Expr]:
    return list(walk(node.kind.body)) if isinstance(node.kind, kinds.Elementwise | kinds.Compute) else []


def _rearranged(x: Range, move: Callable[[Array], Array]) -> Range:
    low, *others = map(move, x.ends)
    shape = np.broadcast_shapes(np.shape(x.low), () if x.origin is None else np.shape(x.origin))
    return Range(
        low, others[0] if others else low, None if x.origin is None else move(np.broadcast_to(x.origin, shape))
    )


def _any_origin(origins: Sequence[Array | None]) -> Array | None:
    present = [origin for origin in origins if origin is not None]
    return reduce(np.maximum, present) if present else None


def _widened(x: Range, error: Any) -> Range:
    error = np.nan_to_num(error, posinf=0)  # an infinity stays what it is
    return Range(np.asarray(x.low - error, x.low.dtype), np.asarray(x.high + error, x.low.dtype))


def _with_inner_extremes(op: str, corners: Range, args: list[Range]) -> Range:
    """Corrects the range of an operation that is not monotonic, and so is not bounded by its corners."""
    if op == "equal":
        return Range(corners.low, np.asarray((args[0].low <= args[1].high) & (args[1].low <= args[0].high)))
    if op == "abs":
        return Range(np.where((args[0].low < 0) & (args[0].high > 0), 0, corners.low), corners.high)
    if op == "divide" and corners.low.dtype.kind == "f":
        has_pole = (args[1].low < 0) & (args[1].high > 0)
        return Range(np.where(has_pole, -np.inf, corners.low), np.where(has_pole, np.inf, corners.high))
    return corners


def _sum_error(terms: int) -> float:
    """A sum's error relative to the sum of magnitudes. Up to 256 terms it is the worst case; longer sums use blocks."""
    return _FEW + _UNIT * min(terms, 16 * math.sqrt(terms))


def _reduction(e: Expr, term: Range, positions: Array, axis: int) -> Range:
    def fold(op: str, array: Array) -> Array:
        return np.asarray(reduced(op, np.broadcast_arrays(array, positions)[0], (axis,)))

    result = hull([fold(e.value, end) for end in term.ends], e.dtype)
    if e.dtype.kind == "f" and e.value in ("add", "multiply"):
        result = _widened(result, _sum_error(positions.size) * fold(e.value, term.magnitude))
    return replace(result, origin=None if term.origin is None else fold("max", term.origin))


def _product_error(node: Node) -> float:
    x, w = node.operands
    if x.dtype.kind != "f":  # integers, even where floats hold their sums
        return 0.0
    return _sum_error(w.size // max(w.shape[-1], 1) if isinstance(node.kind, kinds.Conv) else x.shape[-1])


def _largest_nearby(conv: Node, magnitudes: Array) -> Array:
    """Winograd's method spreads the rounding errors of each value over a tile, up to five places away."""
    for axis, size in enumerate(conv.operands[1].shape[:-2], 1):
        if size > 1:
            padded = np.pad(magnitudes, [(5, 5) if a == axis else (0, 0) for a in range(conv.rank)])
            magnitudes = np.lib.stride_tricks.sliding_window_view(padded, 11, axis).max(-1)
    return magnitudes


def _product(node: Node, x: Range, w: Range) -> Range:
    """Bounds a convolution or matrix product, in float64 where that is exact: NumPy's integer products are slow."""
    error, is_exact = _product_error(node), len(x.ends) == len(w.ends) == 1
    if isinstance(node.kind, BinaryConv):
        codes, signs, excess = unpacked(node.kind, x.low, w.low)
        return hull([node_value(node, [codes.astype(FLOAT64), signs.astype(FLOAT64)]) + excess], node.dtype)
    if is_exact and node.dtype.kind != "f" and x.low.itemsize + w.low.itemsize > 4:
        return hull([node_value(node, [x.low, w.low])], node.dtype)
    centre = node_value(node, [x.middle, w.middle])
    if is_exact and not error:
        return hull([centre.astype(INT64)], node.dtype)
    reach = node_value(node, [x.magnitude, w.magnitude])
    scope = (
        node_value(node, [_largest_nearby(node, x.magnitude), w.magnitude]) if error and is_eligible(node) else reach
    )
    radius = error * scope + (0 if is_exact else reach - node_value(node, [np.abs(x.middle), np.abs(w.middle)]))
    if node.dtype.kind != "f":
        return hull([np.rint(centre - radius), np.rint(centre + radius)], node.dtype)
    is_finite = scope < np.finfo(node.dtype).max  # or else the result depends on the order of the terms
    return hull([np.where(is_finite, centre + sign * radius, sign * np.inf) for sign in (-1, 1)], node.dtype)
