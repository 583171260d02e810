"""Blueoil's quantisers: calls of library functions whose results are recognised as low-bit codes.

A function's body decides every value, ties and zeros included. Its name only says what to look for, and a body that
turns out to do something else stays as ordinary float arithmetic.
"""

from functools import partial

import numpy as np

from crosskern.importers.model import Converter
from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import FLOAT32, INT8, UINT8
from crosskern.ir.evaluate import evaluate, static_value
from crosskern.ir.graph import Graph, Node, Port
from crosskern.ir.traversal import postorder
from crosskern.ops.basic import apply, constant, placeholder
from crosskern.ops.functions import clip
from crosskern.ops.quantised import dequantized


def _weights(body: Converter, w: Node) -> Node:
    result = _call(body, w)
    if not (result.is_static and result.dtype == FLOAT32 and result.rank and result.size):
        return result
    values = static_value(result)
    scale = np.abs(values).reshape(-1, result.shape[-1]).max(axis=0)
    if not (np.isfinite(scale).all() and np.array_equal(np.sign(values) * scale, values)):
        return result
    signs = constant(np.where(scale > 0, np.sign(values), 1), INT8)
    value = apply(lambda sign, size: expr.cast(sign, FLOAT32) * size, signs, constant(scale))
    return dequantized(value, scale, np.array(0), (-1, 1), is_low_bit=True)


def _activations(body: Converter, x: Node, bits: Node, highest: Node) -> Node:
    result = _call(body, x, bits, highest)
    if not all(operand.is_static and operand.size == 1 for operand in (bits, highest)) or x.dtype != FLOAT32:
        return result
    width, top = static_value(bits).item(), np.float32(static_value(highest).item())
    if x.is_static or width not in range(1, 9) or not 0 < top < np.inf:
        return result
    steps = 2 ** int(width) - 1
    # Try the body on every level, beside each, and beyond both ends.
    levels = np.arange(steps + 1, dtype=FLOAT32)
    probe = np.concatenate(
        [(levels + shift) / steps * top for shift in (-0.3, 0, 0.3)] + [[-3e38, 3e38]], dtype=FLOAT32
    )
    expected = np.concatenate([levels] * 3 + [[0, steps]], dtype=FLOAT32)
    trial = placeholder(probe.shape, FLOAT32)
    tried = _call(body, trial, bits, highest)
    rounding, own = _rounding(tried, trial), _rounding(result, x)
    if not (rounding and own):
        return result
    codes, values = evaluate(Graph((Port("", trial),), (Port("", rounding), Port("", tried))), [probe])
    if not (np.array_equal(codes, expected) and np.array_equal(values, expected / steps * top)):
        return result
    stored = apply(lambda code: expr.narrow(expr.select(code > 0, clip(code, None, steps), 0), UINT8), own)  # NaN is 0
    value = apply(lambda code: expr.cast(code, FLOAT32) / steps * float(top), stored)
    return dequantized(value, np.asarray(top / np.float32(steps)), np.array(0), (0, steps), is_low_bit=True)


def _call(body: Converter, *operands: Node) -> Node:
    (result,) = body(*operands)  # type: ignore[misc]
    return result


def _rounding(result: Node, x: Node) -> Node | None:
    """Returns the node between `x` and `result` that rounds, if there is exactly one."""
    nodes = postorder([result], lambda node: () if node is x or node.is_static else node.operands)
    found = [
        node
        for node in nodes
        if node is not x and not node.is_static
        if isinstance(node.kind, kinds.Elementwise) and node.kind.body.op in ("rint", "floor")
    ]
    return found[0] if len(found) == 1 and found[0].shape == result.shape else None


_RECOGNISERS: dict[str, Converter] = {
    "QTZ_binary_mean_scaling": _weights,
    "QTZ_binary_channel_wise_mean_scaling": _weights,
    "QTZ_linear_mid_tread_half": _activations,
    "BinaryMeanScalingQuantizer": _weights,
    "BinaryChannelWiseMeanScalingQuantizer": _weights,
    "LinearMidTreadHalfQuantizer": _activations,
}


def recognised(name: str, body: Converter) -> Converter:
    """Wraps a function's converter if the name starts with a quantiser's, to which TensorFlow may append a hash."""
    return next(
        (partial(recognise, body) for prefix, recognise in _RECOGNISERS.items() if name.startswith(prefix)), body
    )
