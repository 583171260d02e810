"""Rewrites layers into the form in which a target's kernels take their operands."""

from dataclasses import replace

import numpy as np

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import FLOAT32, INT8, INT16, INT32, INT64, UINT8, Array, DType, limits
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Graph, Node
from crosskern.ir.sizes import highest
from crosskern.lowering import ascend, winograd
from crosskern.lowering.binary import binary_conv
from crosskern.lowering.contraction import is_depthwise
from crosskern.lowering.hvx import unwidened_bytes
from crosskern.lowering.products import fits_two_bytes, multiplier_for
from crosskern.lowering.recoding import code_shift, recoded, store_recoded
from crosskern.lowering.rescaling import narrow_early, shorten_rescaling
from crosskern.lowering.work import multiply_accumulates
from crosskern.ops.basic import apply, cast, constant
from crosskern.ops.quantised import weight_sums
from crosskern.options.switches import Options
from crosskern.passes.constants import fold_constants, merge_duplicates
from crosskern.passes.fusion import fuse_elementwise
from crosskern.passes.rewrite import rewrite
from crosskern.targets import Multiplier, Target

DATA_TYPES = (INT8, UINT8, INT16)


def fit_operands(graph: Graph, target: Target, options: Options) -> Graph:
    minimises_weights = options.optimize == "size"
    has_winograd = options.winograd and not (minimises_weights or target.can_offload)
    chosen = winograd.choose(graph, target) if has_winograd else {}

    def rule(node: Node, original: Node) -> Node | None:
        return replace(node, kind=chosen[original]) if original in chosen else _fitted(node, target, minimises_weights)

    fitted = rewrite(graph, rule)
    if fitted != graph:
        fitted = fuse_elementwise(store_recoded(merge_duplicates(fold_constants(fitted))))
    return shorten_rescaling(narrow_early(fitted) if target.is_microcontroller else fitted, target)


def _fitted(node: Node, target: Target, minimises_weights: bool) -> Node | None:
    sums_bytes = target.has_hvx or target.is_microcontroller
    if sums_bytes and isinstance(node.kind, kinds.Pool) and node.kind.op == "add" and node.dtype == INT32:
        codes = unwidened_bytes(node.operands[0])
        return codes and node.with_operands([codes])
    if target.has_device and isinstance(node.kind, kinds.Conv | kinds.MatMul) and node.dtype == FLOAT32:
        return ascend.in_pieces(node)
    if not isinstance(node.kind, kinds.Conv | kinds.MatMul) or node.dtype != INT32:
        return None
    x, w = node.operands
    if not w.is_static and not sums_bytes:
        return _computed_weights_in_floats(node)
    if x.dtype not in DATA_TYPES or not w.is_static or not _fits(weights := static_value(w), INT16):
        return None
    if is_depthwise(node):
        if target.can_offload:
            return node.with_operands([x, constant(weights, INT16)])
        if target.is_microcontroller:
            return node.with_operands([x, constant(weights, INT8 if _fits(weights, INT8) else INT16)])
        if target.bytes and target.has_byte_dot and x.dtype != INT16 and fits_two_bytes(weights):
            return _for_multiplier(node, weights, target.bytes)
        return _in_floats(node, weights, (INT8 if _fits(weights, INT8) else INT16) if minimises_weights else FLOAT32)
    if target.has_device and x.dtype != INT16 and ascend.takes_weights(weights):
        return _for_multiplier(node, weights, Multiplier(("int8",), "int8"))
    by_lookup = target.low_bit == "Vlut" or (target.low_bit == "Lookup" and not minimises_weights)
    if binary := binary_conv(node, weights, by_lookup):
        return binary
    return _for_multiplier(node, weights, multiplier_for(x.dtype, weights, node.capacity // node.shape[-1], target))


def _for_multiplier(layer: Node, weights: Array, multiplier: Multiplier) -> Node:
    """Gives a layer data of a type that the multiplier takes. If the codes move by 128, the sums move back."""
    x, _ = layer.operands
    dtype = x.dtype if x.dtype.name in multiplier.data else np.dtype(multiplier.data[0])
    shift = code_shift(x.dtype, dtype)
    sums = layer.with_operands([recoded(x, dtype), constant(weights, INT16)])
    return apply("add", sums, constant(-shift * weight_sums(layer, weights), INT32)) if shift else sums


def _computed_weights_in_floats(layer: Node) -> Node | None:
    """The integer kernels need constant weights. Other codes are multiplied as floats, where that is exact."""
    (x, w), depth = layer.operands, highest(multiply_accumulates(layer) // layer.size)
    if depth * _magnitude(x) * _magnitude(w) > 2**24:
        return None
    sums = replace(layer, operands=(cast(x, FLOAT32), cast(w, FLOAT32)), dtype=FLOAT32)
    return apply(lambda total: expr.narrow(total, INT32), sums)


def _magnitude(x: Node) -> float:
    """The largest that its elements can have. It sees through `quantised.centred`, which gives bytes in int16."""
    while isinstance(x.kind, kinds.View):
        (x,) = x.operands
    if not isinstance(x.kind, kinds.Elementwise):
        return max(map(abs, limits(x.dtype)))

    def largest(e: Expr) -> float:
        own = max(map(abs, limits(e.dtype)))
        if e.op == "const":
            return abs(float(expr.const_value(e)))
        if e.op == "subtract" or (e.op == "cast" and e.args[0].dtype.kind in "iu" and e.dtype.kind == "i"):
            return min(sum(map(largest, e.args)), own)
        return own

    return largest(x.kind.body)


def _fits(values: Array, dtype: DType) -> bool:
    return np.array_equal(values.astype(dtype), values)


def _in_floats(conv: Node, weights: Array, stored_as: DType) -> Node | None:
    """A float holds every integer up to 2^24, and every target multiplies and adds floats at full speed."""
    x = conv.operands[0]
    if max(map(abs, limits(x.dtype))) * weight_sums(conv, np.abs(weights.astype(INT64))).max() > 2**24:
        return None
    sums = replace(conv, operands=(x, constant(weights, stored_as)), dtype=FLOAT32)
    return apply(lambda total: expr.narrow(total, INT32), sums)
