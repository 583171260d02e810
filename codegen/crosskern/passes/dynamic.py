"""Keeps dynamically quantised layers in integers: those whose data has a scale that is only known at run time."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from crosskern.ir.graph import Graph, Node
from crosskern.ops import quantised
from crosskern.ops.basic import apply, broadcast, cast, constant, reshape
from crosskern.ops.movement import Pads, pad, transpose
from crosskern.passes.integers import integer_weights
from crosskern.passes.rewrite import rewrite


class _Coded(NamedTuple):
    """A tensor as `(codes - zero_point) * scale`. The codes and the zero point have one 8-bit type."""

    codes: Node
    scale: Node
    zero_point: Node


def sum_dynamic_codes(graph: Graph) -> Graph:
    """A convolution's data must have one scale, and a matrix product's may have one for each row."""
    return rewrite(graph, lambda node, _: _layer(node) if isinstance(node.kind, kinds.Conv | kinds.MatMul) else None)


def _layer(layer: Node) -> Node | None:
    x, w = layer.operands
    if not (layer.size and (data := _coded(x)) and (weights := integer_weights(w))):
        return None
    codes, scales = weights
    is_product = isinstance(layer.kind, kinds.MatMul)
    if any((values.shape[-1] if is_product else values.size) != 1 for values in (data.scale, data.zero_point)):
        return None
    if 255 * int(quantised.weight_sums(layer, np.abs(codes)).max()) >= 2**31:
        return None
    sums = replace(layer, operands=(data.codes, constant(codes)), dtype=INT32)
    totals = constant(quantised.weight_sums(layer, codes), INT32)

    def value(total: expr.Expr, zero: expr.Expr, weight: expr.Expr, step: expr.Expr, size: expr.Expr) -> expr.Expr:
        return expr.cast(total - zero * weight, FLOAT32) * step * size

    return apply(value, sums, cast(data.zero_point, INT32), totals, data.scale, constant(scales, FLOAT32))


def _coded(x: Node) -> _Coded | None:
    """Looks back through views and zero padding for a dequantiser of bytes that `keep_integers` has left."""
    if _is_dynamic(x):
        return _Coded(*x.operands)
    if not (isinstance(x.kind, kinds.View | kinds.Pad) and (inner := _coded(x.operands[0]))):
        return None
    if not ((scale := _moved(inner.scale, x)) and (zero_point := _moved(inner.zero_point, x))):
        return None
    if not isinstance(x.kind, kinds.Pad):
        return _Coded(replace(x, operands=(inner.codes,), dtype=inner.codes.dtype), scale, zero_point)
    if expr.const_value(x.kind.fill) != 0:
        return None
    sides = zip(x.kind.starts, inner.codes.shape, x.shape, strict=True)
    pads = [(start, total - extent - start) for start, extent, total in sides]
    return _Coded(_padded(inner.codes, pads, zero_point), scale, zero_point)


def _padded(codes: Node, pads: Pads, zero_point: Node) -> Node:
    """A Pad's fill is constant, so the zero point replaces it afterwards.

    Subtracting it first would save that step, but then no step would store the codes, whose ties `verify` corrects.
    """
    extents = [1 if widths == (0, 0) else extent for widths, extent in zip(pads, codes.shape, strict=True)]
    is_inside = pad(broadcast(constant(True), extents), pads, False)
    return apply(expr.select, is_inside, pad(codes, pads), zero_point)


def _is_dynamic(x: Node) -> bool:
    if type(x.kind) is not kinds.Elementwise or x.is_static or len(x.operands) != 3:
        return False
    codes, scale, zero_point = x.operands
    if codes.dtype not in (INT8, UINT8) or (scale.dtype, zero_point.dtype) != (FLOAT32, codes.dtype):
        return False
    return codes.shape == x.shape and x.kind == quantised.dequantize(codes, scale, zero_point).kind


def _moved(values: Node, move: Node) -> Node | None:
    """Shapes a scale or a zero point to broadcast over the result of a view, as it did over its operand."""
    before = move.operands[0].shape
    if values.size == 1:
        return reshape(values, (1,) * move.rank)
    if isinstance(move.kind, kinds.Transpose):
        return transpose(values, move.kind.perm)
    if isinstance(move.kind, kinds.Reshape) and values.shape == (*before[:-1], 1) and move.shape[-1:] == before[-1:]:
        return reshape(values, (*move.shape[:-1], 1))
    return None
