"""Rewrites layers into the form in which a target's kernels take their operands."""

from dataclasses import replace

import numpy as np

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import FLOAT32, INT8, INT16, INT32, INT64, UINT8, Array, DType, limits
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Graph, Node
from crosskern.ir.lineage import note_recoding
from crosskern.lowering import winograd
from crosskern.lowering.binary import binary_conv
from crosskern.lowering.contraction import is_depthwise
from crosskern.lowering.hvx import unwidened_bytes
from crosskern.lowering.products import FEW_ROWS
from crosskern.ops.basic import apply, constant
from crosskern.ops.quantised import weight_sums
from crosskern.options.switches import Options
from crosskern.passes.constants import fold_constants, merge_duplicates
from crosskern.passes.fusion import fuse_elementwise
from crosskern.passes.rewrite import rewrite
from crosskern.targets import Target

DATA_TYPES = (INT8, UINT8, INT16)


def fit_operands(graph: Graph, target: Target, options: Options) -> Graph:
    minimises_weights = options.optimize == "size"
    chosen = winograd.choose(graph, target) if options.winograd and not (minimises_weights or target.has_hvx) else {}

    def rule(node: Node, original: Node) -> Node | None:
        return replace(node, kind=chosen[original]) if original in chosen else _fitted(node, target, minimises_weights)

    fitted = rewrite(graph, rule)
    return graph if fitted == graph else fuse_elementwise(merge_duplicates(fold_constants(fitted)))


def _fitted(node: Node, target: Target, minimises_weights: bool) -> Node | None:
    if target.has_hvx and isinstance(node.kind, kinds.Pool) and node.kind.op == "add" and node.dtype == INT32:
        codes = unwidened_bytes(node.operands[0])
        return codes and node.with_operands([codes])
    if not isinstance(node.kind, kinds.Conv | kinds.MatMul) or node.dtype != INT32:
        return None
    x, w = node.operands
    if x.dtype not in DATA_TYPES or not w.is_static or not _fits(weights := static_value(w), INT16):
        return None
    if is_depthwise(node):
        if target.has_hvx:
            return node.with_operands([x, constant(weights, INT16)])
        return _in_floats(node, weights, (INT8 if _fits(weights, INT8) else INT16) if minimises_weights else FLOAT32)
    if binary := binary_conv(node, weights, target.has_hvx or (target.has_byte_lookup and not minimises_weights)):
        return binary
    # For so few rows the time goes on fetching weights, so bytes are quicker even where they take more instructions.
    prefers_bytes = target.multiplies_pairs and node.size <= FEW_ROWS * node.shape[-1] and weights.min() > -128
    if not ((target.has_byte_dot or prefers_bytes) and x.dtype != INT16 and _fits(weights, INT8)):
        return node.with_operands([_recoded(x, INT16) if target.multiplies_pairs else x, constant(weights, INT16)])
    if x.dtype == INT8:
        return node.with_operands([x, constant(weights, INT8)])
    # The instruction wants both sides signed, so the data moves down by 128 and the sums move back up.
    sums = node.with_operands([_recoded(x, INT8, -128), constant(weights, INT8)])
    return apply("add", sums, constant(128 * weight_sums(node, weights), INT32))


def _fits(values: Array, dtype: DType) -> bool:
    return np.array_equal(values.astype(dtype), values)


def _in_floats(conv: Node, weights: Array, stored_as: DType) -> Node | None:
    """A float holds every integer up to 2^24, and every target multiplies and adds floats at full speed."""
    x = conv.operands[0]
    if max(map(abs, limits(x.dtype))) * weight_sums(conv, np.abs(weights.astype(INT64))).max() > 2**24:
        return None
    sums = replace(conv, operands=(x, constant(weights, stored_as)), dtype=FLOAT32)
    return apply(lambda total: expr.narrow(total, INT32), sums)


def _recoded(x: Node, dtype: DType, shift: int = 0) -> Node:
    """`x + shift` in another type. It is converted ahead of padding and views, so that its producer can do that."""
    moves = []
    while isinstance(x.kind, kinds.Pad | kinds.Reshape | kinds.Transpose) and x.dtype != dtype:
        moves.append(x)
        (x,) = x.operands
    codes, x = x, apply(lambda value: expr.narrow(expr.cast(value, INT32) + shift if shift else value, dtype), x)
    note_recoding(codes, x, shift)
    for move in reversed(moves):
        kind = move.kind
        if isinstance(kind, kinds.Pad):
            kind = kinds.Pad(kind.starts, expr.const(int(expr.const_value(kind.fill)) + shift, dtype))
        x = replace(move, kind=kind, operands=(x,), dtype=dtype)
        note_recoding(move, x, shift)
    return x
