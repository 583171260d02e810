"""Finds the layers whose noise comes from the scale of the layer before them, so that the blame goes there."""

import math
from collections.abc import Iterator, Sequence

from crosskern.evaluation.noise.network import Network, is_product
from crosskern.importers.model import Layer
from crosskern.ir.graph import Node

# How the names end of TFLite's operators that do not rescale their operand, and of those that have a bias.
_UNSCALED = ("POOL_2D", "RESHAPE", "PAD", "PADV2", "SQUEEZE", "TRANSPOSE", "SLICE", "_BILINEAR", "_NEIGHBOR")
_BIASED = ("CONV_2D", "FULLY_CONNECTED")
_MISFIT = math.log(1.5)  # between two scales that should be equal


def input_at_fault(network: Network, source: Node, nodes: Sequence[Node], range_used: float) -> str:
    """Says why the scale of `source` is to blame for the noise of the nodes that read it, or nothing if it is not.

    Where two scales should agree and do not, the range that the source uses tells which of them is wrong.
    """
    encoding = network.encodings[source]
    for layer in network.layers_of(nodes):
        for factor, remark in _misfits(layer, encoding.scale):
            if abs(math.log(factor)) > _MISFIT:
                is_source_wrong = range_used > 0 and abs(math.log(range_used * factor)) < abs(math.log(range_used))
                return remark if is_source_wrong else ""
    if network.encodings.get(nodes[-1]) == encoding and not any(map(is_product, nodes)):
        return "It keeps the scale of its input."
    return ""


def _misfits(layer: Layer, scale: float) -> Iterator[tuple[float, str]]:
    """Gives an input's scale over the one that a TFLite layer counts on, with a sentence that says so."""
    if "out" not in (facts := layer.facts or {}):
        return
    *operands, result = (float(x.scales.max(initial=0)) if x else 0 for x in (*facts["ins"], facts["out"]))
    if layer.op.endswith(_UNSCALED) and result:
        factor = scale / result
        yield factor, f"It passes on codes whose scale is {factor:.3g} times its own."
    elif layer.op.endswith(_BIASED) and len(operands) == 3 and all(operands):
        factor = scale * operands[1] / operands[2]
        yield factor, f"Its input's scale is {factor:.3g} times the one that its bias was quantised for."
