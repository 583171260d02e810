"""Keeps quantised layers in integers.

A dequantisation sinks past everything that only moves values. Where it reaches a convolution or a matrix product whose
weights are quantised too, the layer sums integers, and one scale per channel follows it.
"""

from dataclasses import replace

import numpy as np

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import FLOAT32, INT16, INT32, Array
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Graph, Node
from crosskern.ops.basic import apply, constant, reshape
from crosskern.ops.quantised import weight_sums
from crosskern.options.switches import Options
from crosskern.passes.requantising import shortened
from crosskern.passes.rewrite import rewrite


def keep_integers(graph: Graph, options: Options) -> Graph:
    bounds: dict[Node, float] = {}

    def coding(node: Node) -> kinds.Dequantize | None:
        """Returns the node's kind, if it dequantises data with one positive scale."""
        kind = node.kind
        if not isinstance(kind, kinds.Dequantize) or node.is_static or node.operands[0].shape != node.shape:
            return None
        is_wanted = options.hard_quantize if kind.is_low_bit else options.fuse_qdq
        return (
            kind
            if is_wanted and kind.scale.size == kind.zero_point.size == 1 and 0 < kind.scale.item() < np.inf
            else None
        )

    def rule(node: Node, _: Node) -> Node | None:
        if not node.operands or not node.size:
            return None
        if (x := node.operands[0]) in bounds:
            return shortened(node, bounds)
        if isinstance(node.kind, kinds.Pool) and node.kind.op == "max":
            inner = x.operands[0] if isinstance(x.kind, kinds.Pad) else x
            return _max_pool(node, inner, kind) if (kind := coding(inner)) else None
        if not (kind := coding(x)):
            return None
        match node.kind:
            case kinds.Conv() | kinds.MatMul():
                return _integer_layer(node, kind, bounds)
            case kinds.Pad(_, fill) if expr.const_value(fill) == 0:
                return _decoded(x, _padded(node, x.operands[0], kind.zero_point.item()))
            case kinds.Concat() if all(_same(kind, coding(part)) for part in node.operands):
                return _decoded(x, _with_operands(node, *(part.operands[0] for part in node.operands)))
            case kinds.Reshape() | kinds.Transpose() | kinds.Slice():
                return _decoded(x, _with_operands(node, x.operands[0]))
            case kinds.Compute(axes, body) if body.op == "load" and len(node.operands) == 1:
                moved = kinds.Compute(axes, expr.load(0, x.operands[0].dtype, body.args))
                return _decoded(x, replace(_with_operands(node, x.operands[0]), kind=moved))
        return None

    return rewrite(graph, rule)


def _same(a: kinds.Dequantize, b: kinds.Dequantize | None) -> bool:
    return bool(
        b
        and (a.body, a.span, a.scale.item(), a.zero_point.item())
        == (b.body, b.span, b.scale.item(), b.zero_point.item())
    )


def _with_operands(node: Node, *operands: Node) -> Node:
    """Applies the node's operation to other operands, and takes their type."""
    return replace(node, operands=operands, dtype=operands[0].dtype)


def _padded(pad: Node, codes: Node, fill: int) -> Node:
    assert isinstance(pad.kind, kinds.Pad)
    return replace(_with_operands(pad, codes), kind=kinds.Pad(pad.kind.starts, expr.const(fill, codes.dtype)))


def _decoded(like: Node, codes: Node) -> Node:
    """Dequantises `codes` with the scale and zero point of `like`."""
    parameters = (reshape(x, (1,) * codes.rank) for x in like.operands[1:])
    return replace(like, operands=(codes, *parameters), shape=codes.shape)


def _max_pool(pool: Node, x: Node, kind: kinds.Dequantize) -> Node | None:
    """Pools the codes instead. The lowest code stands for a border of -inf, unless a window sees nothing else."""
    (padded,), codes = pool.operands, x.operands[0]
    if isinstance(padded.kind, kinds.Pad):
        if padded.symbols:
            return None
        lowest = pool.with_operands([padded.with_operands([constant(np.zeros(x.shape, FLOAT32))])])
        if expr.const_value(padded.kind.fill) != -np.inf or static_value(lowest).any():
            return None
        codes = _padded(padded, codes, kind.span[0])
    return _decoded(x, _with_operands(pool, codes))


def integer_weights(w: Node) -> tuple[Array, Array] | None:
    """The codes less their zero point, and the scale of each output channel."""
    views = []
    while isinstance(w.kind, kinds.View):
        views.append(w)
        (w,) = w.operands
    if not (w.is_static and isinstance(w.kind, kinds.Dequantize)):
        return None
    arrays = static_value(w.operands[0]).astype(INT16) - w.kind.zero_point.astype(INT16), w.kind.scale
    nodes = [constant(np.broadcast_to(array, w.shape)) for array in arrays]
    for view in reversed(views):
        nodes = [_with_operands(view, node) for node in nodes]
    codes, scales = map(static_value, nodes)
    scale = scales[(0,) * (scales.ndim - 1)]
    return (codes, scale) if (scales == scale).all() else None


def _integer_layer(layer: Node, data: kinds.Dequantize, bounds: dict[Node, float]) -> Node | None:
    x, w = layer.operands
    if not (weights := integer_weights(w)):
        return None
    codes, scale = weights
    if (largest := 255 * int(weight_sums(layer, np.abs(codes)).max())) >= 2**31:
        return None
    kind = _low_bit(layer, data.span) if data.is_low_bit else layer.kind
    sums = replace(layer, kind=kind, operands=(x.operands[0], constant(codes)), dtype=INT32)
    if zero_point := data.zero_point.item():
        sums = apply("add", sums, constant(-zero_point * weight_sums(layer, codes), INT32))
    steps = np.asarray(data.scale.item() * scale, FLOAT32)
    result = apply(lambda total, step: expr.cast(total, FLOAT32) * step, sums, constant(steps))
    if not data.is_low_bit and np.isfinite(steps).all():
        bounds[result] = largest * float(np.abs(steps).max())
    return result


def _low_bit(layer: Node, span: tuple[int, int]) -> kinds.Kind:
    """Only convolutions have a 1-bit kernel and thresholds, so a product with one matrix of weights becomes one."""
    if isinstance(layer.kind, kinds.Conv):
        return replace(layer.kind, span=span)
    ones = (1,) * (layer.rank - 2)
    return kinds.Conv(kinds.Window(ones, ones, ones), 1, span) if layer.operands[1].shape[:-2] == ones else layer.kind


def merge_offsets(graph: Graph) -> Graph:
    """Integer constants that are added one after the other, such as a zero point's and a bias, become one."""

    def offset(node: Node) -> Node | None:
        body = node.kind.body if isinstance(node.kind, kinds.Elementwise) else None
        is_sum = body is expr.operand(0, INT32) + expr.operand(1, INT32)
        return (
            node.operands[1] if is_sum and node.operands[1].is_static and node.operands[0].shape == node.shape else None
        )

    def rule(node: Node, original: Node) -> Node | None:
        if (
            (second := offset(node))
            and (first := offset(node.operands[0]))
            and graph.only_consumer(original.operands[0])
        ):
            return apply("add", node.operands[0].operands[0], apply("add", first, second))
        return None

    return rewrite(graph, rule)
