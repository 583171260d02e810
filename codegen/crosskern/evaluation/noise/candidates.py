"""Finds the float tensors that a quantised one may stand for, and compares their values."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from crosskern.evaluation.noise.encodings import unviewed
from crosskern.evaluation.noise.network import Network, difference, finite, power
from crosskern.evaluation.noise.pairs import Pair, layouts
from crosskern.ir import kinds
from crosskern.ir.dtypes import Array
from crosskern.ir.graph import Node


@dataclass
class Candidate:
    """A pair, with sums over the samples that it has been tried on. An error is the noise's power over the signal's."""

    pair: Pair
    signal: float = 0
    noise: float = 0
    rounded_signal: float = 0  # once the float tensor has been rounded and clipped as the quantised one is
    rounded_noise: float = 0
    clipped: int = 0
    checksum: int = 0  # of the float values

    @property
    def error(self) -> float:
        return _ratio(self.noise, self.signal)

    @property
    def least_error(self) -> float:
        return min(self.error, _ratio(self.rounded_noise, self.rounded_signal))

    def add(self, quantised: Network, actual: Array, expected: Array) -> None:
        rounded = quantised.rounded(self.pair.node, expected)
        self.signal += power(finite(expected))
        self.noise += power(difference(actual, expected))
        self.rounded_signal += power(finite(rounded))
        self.rounded_noise += power(difference(actual, rounded))
        self.checksum = zlib.crc32(np.ascontiguousarray(expected).view(np.uint8).data, self.checksum)
        if encoding := quantised.encodings.get(self.pair.node):
            self.clipped += encoding.count_clipped(expected)


def _ratio(noise: float, signal: float) -> float:
    return 0 if not noise else noise / signal if 0 < signal < math.inf else math.inf


def find_candidates(
    quantised: Network,
    original: Network,
    node: Node,
    pairs: Mapping[Node, Pair],
    probes: Sequence[Mapping[Node, Array]],
) -> list[Candidate]:
    """The float tensors of a node's size that follow from the same matched inputs, the most alike first.

    Among equals, one of the same name comes first, and then the earliest. Each probe has the float model's values.
    """
    starts, inside = quantised.behind(node, pairs)
    inputs = [pairs[x] for x in starts]
    nodes = _in_place(original, {pair.float_node for pair in inputs}, node.size, quantised.depth(inside))
    found = [Candidate(Pair(node, x, layout)) for x in nodes for layout in layouts(x.shape, node.shape)]
    for known in probes if found else ():
        ours, theirs = on_equal_inputs(quantised, original, inputs, known)
        actual = quantised.real(node, quantised.run(ours, [node])[0])
        results = dict(zip(nodes, map(original.real, nodes, original.run(theirs, nodes)), strict=True))
        for candidate in found:
            x, layout = candidate.pair.float_node, candidate.pair.layout
            if actual.any() or results[x].any():
                candidate.add(quantised, actual, layout.forth(results[x]))
            else:  # the inputs have been rounded away, so all that can tell is whether the codes fit the values
                values = layout.forth(original.real(x, original.run(known, [x])[0]))
                candidate.add(quantised, quantised.rounded(node, values), values)
    names = {source.layer for x in inside for source in x.sources}
    found.sort(key=lambda x: (x.error, names.isdisjoint(source.layer for source in x.pair.float_node.sources)))
    distinct: dict[tuple[Node, int], Candidate] = {}
    for candidate in found:
        source = unviewed(candidate.pair.float_node, kinds.Reshape, kinds.Transpose)
        distinct.setdefault((source, candidate.checksum), candidate)
    return [*distinct.values()]


def _in_place(original: Network, starts: set[Node], size: int, depth: int) -> list[Node]:
    """The nodes of this size that follow from the starts. If any reads them all, as a layer should, only those."""
    ahead = original.ahead(starts, max(2 * depth - 1, 0))  # formats differ in the products of a recurrent cell
    nodes = [x for x in ahead if original.is_real(x) and x.size == size]
    paths = {x: ([x], []) if x in starts else original.behind(x, starts) for x in nodes}
    return [
        x for x, (read, way) in paths.items() if len(read) == len(starts) and bool(original.depth(way)) == bool(depth)
    ] or nodes


def on_equal_inputs(
    quantised: Network, original: Network, inputs: Sequence[Pair], values: Mapping[Node, Array]
) -> tuple[dict[Node, Array], dict[Node, Array]]:
    """Gives a layer's inputs for each model: the float model's `values`, rounded to what the quantised one can hold."""
    ours = {
        x.node: quantised.stored(x.node, x.layout.forth(original.real(x.float_node, values[x.float_node])))
        for x in inputs
    }
    return ours, as_floats(quantised, original, inputs, ours)


def as_floats(
    quantised: Network, original: Network, pairs: Sequence[Pair], values: Mapping[Node, Array]
) -> dict[Node, Array]:
    """Turns values of the quantised model into those of the float model's nodes."""
    real = ((x, x.layout.back(quantised.real(x.node, values[x.node]))) for x in pairs)
    return {x.float_node: original.stored(x.float_node, value) for x, value in real}
