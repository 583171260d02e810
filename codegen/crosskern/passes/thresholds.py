"""Replaces what lies between a low-bit convolution and the next quantiser with integer thresholds per channel.

The thresholds come from evaluating that arithmetic on every sum that can occur, so the codes are the same by
construction, whatever the sign of a scale, and whichever activation the model has there.
"""

from dataclasses import replace

import numpy as np

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import INT32, INT64, UINT8
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Graph, Node
from crosskern.ops.basic import apply, constant, reshape
from crosskern.passes.rewrite import rewrite

_MAX_THRESHOLDS = 7  # beyond three bits, the float arithmetic is shorter
_MAX_SUMS = 2**26  # over all channels


def skip_to_thresholds(graph: Graph) -> Graph:
    """Runs this pass. Elementwise nodes must be fused already."""
    return rewrite(graph, _thresholded)


def _chain(node: Node) -> list[Node]:
    """The node and its ancestors, for as long as each is a function, per channel, of the next one alone."""
    chain = [node]
    while isinstance(node.kind, kinds.Elementwise) and not node.kind.body.symbols:
        variables = [x for x in node.operands if not x.is_static or x.size > x.shape[-1]] if node.rank else []
        if [x.shape for x in variables] != [node.shape]:
            break
        chain.append(node := variables[0])
    return chain


def _thresholded(node: Node, _: Node) -> Node | None:
    *functions, conv = _chain(node) if node.dtype == UINT8 else [node]
    if not (functions and isinstance(conv.kind, kinds.Conv) and conv.kind.span):
        return None
    channels = node.shape[-1]
    w = static_value(conv.operands[1]).reshape(-1, channels)
    ends = np.multiply.outer(conv.kind.span, w.astype(INT64))
    reach = int(max(ends.max(axis=0).sum(axis=0).max(), -ends.min(axis=0).sum(axis=0).min()))
    if 2 * reach * channels > _MAX_SUMS:
        return None
    source, values = conv, constant(np.arange(-reach, reach + 1)[:, None], INT32)
    for function in reversed(functions):
        operands = tuple(values if x is source else reshape(x, (1, -1)) for x in function.operands)
        source, values = function, replace(function, operands=operands, shape=(2 * reach + 1, channels))
    codes = static_value(values)
    falls = codes[0] > codes[-1]
    rising = np.where(falls, codes[::-1], codes)  # by the negated sum, where the codes fall
    if not 1 <= rising.max() <= _MAX_THRESHOLDS or (rising[1:] < rising[:-1]).any():
        return None
    # For each code, the highest sum that does not reach it.
    limits = [constant((rising < code).sum(axis=0) - reach - 1, INT32) for code in range(1, int(rising.max()) + 1)]

    def count(total: Expr, sign: Expr, *below: Expr) -> Expr:
        first, *rest = (limit < (total * sign if falls.any() else total) for limit in below)
        result = expr.cast(first, INT32)
        for code, is_reached in enumerate(rest, 2):
            result = expr.select(is_reached, code, result)
        return expr.narrow(result, UINT8)

    return apply(count, conv, constant(np.where(falls, -1, 1), INT32), *limits)
