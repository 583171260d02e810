"""Rewrites layers into the form in which a target's kernels take their operands."""

from dataclasses import replace
from functools import partial

import numpy as np

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import FLOAT32, INT8, INT16, INT32, INT64, UINT8, Array, DType, limits
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Graph, Node
from crosskern.ir.lineage import note_recoding
from crosskern.lowering import winograd
from crosskern.lowering.binary import binary_conv
from crosskern.lowering.contraction import is_depthwise
from crosskern.lowering.hvx import unwidened_bytes
from crosskern.lowering.products import fits_two_bytes, multiplier_for
from crosskern.lowering.rescaling import shorten_rescaling
from crosskern.ops.basic import apply, constant
from crosskern.ops.quantised import weight_sums
from crosskern.options.switches import Options
from crosskern.passes.constants import fold_constants, merge_duplicates
from crosskern.passes.fusion import fuse_elementwise
from crosskern.passes.rewrite import rewrite
from crosskern.targets import Multiplier, Target

DATA_TYPES = (INT8, UINT8, INT16)


def fit_operands(graph: Graph, target: Target, options: Options) -> Graph:
    minimises_weights = options.optimize == "size"
    chosen = winograd.choose(graph, target) if options.winograd and not (minimises_weights or target.has_hvx) else {}

    def rule(node: Node, original: Node) -> Node | None:
        return replace(node, kind=chosen[original]) if original in chosen else _fitted(node, target, minimises_weights)

    fitted = rewrite(graph, rule)
    if fitted != graph:
        fitted = fuse_elementwise(_with_one_coding(merge_duplicates(fold_constants(fitted))))
    return shorten_rescaling(fitted, target)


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
        if target.bytes and target.has_byte_dot and x.dtype != INT16 and fits_two_bytes(weights):
            return _for_multiplier(node, weights, target.bytes)
        return _in_floats(node, weights, (INT8 if _fits(weights, INT8) else INT16) if minimises_weights else FLOAT32)
    by_lookup = target.low_bit == "Vlut" or (target.low_bit == "Lookup" and not minimises_weights)
    if binary := binary_conv(node, weights, by_lookup):
        return binary
    return _for_multiplier(node, weights, multiplier_for(x.dtype, weights, node.size // node.shape[-1], target))


def _for_multiplier(layer: Node, weights: Array, multiplier: Multiplier) -> Node:
    """Gives a layer data of a type that the multiplier takes. If the codes move by 128, the sums move back."""
    x, _ = layer.operands
    dtype = x.dtype if x.dtype.name in multiplier.data else np.dtype(multiplier.data[0])
    shift = _shift(x.dtype, dtype)
    sums = layer.with_operands([_recoded(x, dtype), constant(weights, INT16)])
    return apply("add", sums, constant(-shift * weight_sums(layer, weights), INT32)) if shift else sums


def _fits(values: Array, dtype: DType) -> bool:
    return np.array_equal(values.astype(dtype), values)


def _in_floats(conv: Node, weights: Array, stored_as: DType) -> Node | None:
    """A float holds every integer up to 2^24, and every target multiplies and adds floats at full speed."""
    x = conv.operands[0]
    if max(map(abs, limits(x.dtype))) * weight_sums(conv, np.abs(weights.astype(INT64))).max() > 2**24:
        return None
    sums = replace(conv, operands=(x, constant(weights, stored_as)), dtype=FLOAT32)
    return apply(lambda total: expr.narrow(total, INT32), sums)


def _shift(source: DType, dtype: DType) -> int:
    """How far codes move to keep their order in another type."""
    return int(limits(dtype)[0] - limits(source)[0]) if source.itemsize == dtype.itemsize else 0


def _recoding(code: Expr, dtype: DType) -> Expr:
    shift = _shift(code.dtype, dtype)
    return expr.narrow(expr.cast(code, INT32) + shift if shift else code, dtype)


def _with_one_coding(graph: Graph) -> Graph:
    """Lets elementwise nodes read the recoded form of a tensor too, so that it is the only one that is stored."""
    recodings: dict[Node, DType] = {}
    for codes in graph.nodes:
        readers = graph.consumers[codes]
        if codes.dtype in (INT8, UINT8) and all(x and isinstance(x.kind, kinds.Elementwise) for x in readers):
            own = [x.dtype for x in readers if x and _is_recoding(x)]
            if len(own) == 1 < len(readers):
                recodings[codes] = own[0]
    recoded: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node | None:
        if original in recodings:
            recoded[node] = apply(partial(_recoding, dtype=recodings[original]), node)
        if not any(x in recoded for x in node.operands):
            return None
        if _is_recoding(node):
            return recoded[node.operands[0]]
        return node.with_operands(
            apply(partial(_recoding, dtype=x.dtype), recoded[x]) if x in recoded else x for x in node.operands
        )

    return rewrite(graph, rule) if recodings else graph


def _is_recoding(node: Node) -> bool:
    x = node.operands[0]
    is_same_tensor = len(node.operands) == 1 and x.shape == node.shape and node.dtype in DATA_TYPES
    return is_same_tensor and node.kind == kinds.Elementwise(_recoding(expr.operand(0, x.dtype), node.dtype))


def _recoded(x: Node, dtype: DType) -> Node:
    """The codes in another type. They are converted ahead of padding and views, so that their producer can do that."""
    shift = _shift(x.dtype, dtype)
    moves = []
    while isinstance(x.kind, kinds.Pad | kinds.Reshape | kinds.Transpose) and x.dtype != dtype:
        moves.append(x)
        (x,) = x.operands
    codes, x = x, apply(partial(_recoding, dtype=dtype), x)
    note_recoding(codes, x, shift)
    for move in reversed(moves):
        kind = move.kind
        if isinstance(kind, kinds.Pad):
            kind = kinds.Pad(kind.starts, expr.const(int(expr.const_value(kind.fill)) + shift, dtype))
        x = replace(move, kind=kind, operands=(x,), dtype=dtype)
        note_recoding(move, x, shift)
    return x
