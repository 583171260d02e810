"""Matches the tensors of a quantised model with those of the float model, by their place in the graph and their values.

Each layer is run on the float model's values of the tensors that have been matched before it. So a layer that ruins
its result does not hide the likeness of those after it.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from crosskern.evaluation.noise.candidates import Candidate, find_candidates
from crosskern.evaluation.noise.network import Network, is_product
from crosskern.evaluation.noise.pairs import DifferentNetworks, Pair
from crosskern.evaluation.noise.segments import layer_ends
from crosskern.importers.model import Layer
from crosskern.ir.dtypes import Array
from crosskern.ir.graph import Node

# Errors are the noise's power over the signal's.
_CLOSE = 0.01
_ALIKE = 0.3
_HYPOTHESES = 12  # the most counterparts of one tensor that are tested on the next layer
_TOGETHER = 3  # layers with weights that may agree only as a whole, as when their channels have been equalised
_LOST = 6  # layers with weights in a row that have no match, after which it looks no further

Pairs: TypeAlias = Mapping[Node, Pair]


def match_layers(
    quantised: Network, original: Network, inputs: Sequence[Pair], probes: Sequence[Mapping[Node, Array]]
) -> dict[Node, Pair]:
    """Returns the pairs by the quantised model's nodes, in order. Each probe has the float model's inputs."""
    matcher = _Matcher(quantised, original, inputs, probes)
    for _ in range(2):  # a ruined layer may be recognised only once its neighbours have been
        for node in matcher.ends:
            if node not in matcher.pairs:
                matcher.match(node)
    matcher.require_agreement()
    return {node: matcher.pairs[node] for node in (*quantised.inputs, *matcher.ends) if node in matcher.pairs}


class _Matcher:
    def __init__(
        self, quantised: Network, original: Network, inputs: Sequence[Pair], probes: Sequence[Mapping[Node, Array]]
    ) -> None:
        self._quantised, self._original = quantised, original
        self.ends = layer_ends(quantised)
        self.pairs = {pair.node: pair for pair in inputs}
        self._values = [dict(probe) for probe in probes]  # of the float model's matched nodes
        self._errors: dict[Node, float] = {}

    def match(self, node: Node) -> None:
        candidates = self._candidates(node, self.pairs, self._values)
        if candidates and (chosen := self._choose(node, candidates)) and self._fits(chosen.pair):
            self._values = self._extended(chosen.pair)
            self.pairs[node] = chosen.pair
            self._errors[node] = chosen.least_error

    def require_agreement(self) -> None:
        """Half of the layers with weights must agree. Like outputs are not enough, since retraining gives those too."""
        network, agreeing = self._quantised, set[Layer]()
        for node, error in self._errors.items():
            own = self._weighted(network.behind(node, self.pairs)[1])
            if error < (_ALIKE if len(own) == 1 else _CLOSE) and len(own) <= _TOGETHER:
                agreeing.update(own)
        if 2 * len(agreeing) < (count := len(self._weighted(network.places))):
            reason = f"only {len(agreeing)} of the {count} layers with weights compute the same in both"
            raise DifferentNetworks(network.selection, self._original.selection, reason)
        if min(self._errors.values(), default=math.inf) >= _ALIKE:
            raise DifferentNetworks(network.selection, self._original.selection, "no layer computes the same in both")

    def _fits(self, pair: Pair) -> bool:
        """Whether the later float tensors that are already matched still follow from the inputs of their layers."""
        quantised, original, pairs = self._quantised, self._original, self.pairs | {pair.node: pair}
        for later in (x for x in self.pairs.values() if quantised.places[x.node] > quantised.places[pair.node]):
            starts = {pairs[x].float_node for x in quantised.behind(later.node, pairs)[0]}
            needed = original.behind(later.float_node, {*starts, *original.inputs})[0]
            if later.float_node not in starts and not starts.issuperset(needed):
                return False
        return True

    def _weighted(self, nodes: Iterable[Node]) -> list[Layer]:
        return self._quantised.layers_of(filter(is_product, nodes))

    def _choose(self, node: Node, candidates: list[Candidate]) -> Candidate | None:
        """A tensor that is close to none is either ruined or has no counterpart. The next layer shows which."""
        if (best := candidates[0]).error < _CLOSE:
            return best
        starts = {self.pairs[x].float_node for x in self._quantised.behind(node, self.pairs)[0]}
        taken = {pair.float_node for pair in self.pairs.values()} - starts
        free = [x for x in candidates if x.pair.float_node not in taken]
        free = ([x for x in free if x.least_error < _CLOSE] or free)[:_HYPOTHESES]
        if free and (later := self._next_layer(node)):
            unpaired = self._error(later, self.pairs, self._values)
            errors = [self._error(later, self.pairs | {node: x.pair}, self._extended(x.pair)) for x in free]
            if min(errors) < min(unpaired / 2, _ALIKE):
                equals = (x for x, error in zip(free, errors, strict=True) if error <= 1.1 * min(errors))
                return min(equals, key=lambda x: x.clipped)  # the one after a ReLU that the codes' range stands for
            if unpaired < _CLOSE <= free[0].least_error:
                return None
        elif outputs := [x for x in free if self._is_returned(x.pair.float_node, starts)]:
            return outputs[0]
        return next((x for x in free if x.least_error < _ALIKE), None)

    def _is_returned(self, float_node: Node, starts: set[Node]) -> bool:
        return float_node in self._original.outputs and float_node not in starts

    def _next_layer(self, node: Node) -> Node | None:
        """The end of the first layer after a node that has weights, or else of the last layer after it."""
        network, last = self._quantised, None
        is_weighted = {node: False}
        for later in [*network.places][network.places[node] + 1 :]:
            if operands := [x for x in later.operands if x in is_weighted]:
                is_weighted[later] = is_product(later) or any(is_weighted[x] for x in operands)
                if later in self.ends:
                    last = later
                    if is_weighted[later] or later in self.pairs:
                        break
        return last

    def _error(self, node: Node, pairs: Pairs, values: Sequence[Mapping[Node, Array]]) -> float:
        return min((x.least_error for x in self._candidates(node, pairs, values)), default=math.inf)

    def _extended(self, pair: Pair) -> list[dict[Node, Array]]:
        return [known | {pair.float_node: self._original.run(known, [pair.float_node])[0]} for known in self._values]

    def _candidates(self, node: Node, pairs: Pairs, values: Sequence[Mapping[Node, Array]]) -> list[Candidate]:
        if len(self._weighted(self._quantised.behind(node, pairs)[1])) > _LOST and self._next_layer(node):
            return []
        return find_candidates(self._quantised, self._original, node, pairs, values)
