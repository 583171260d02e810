"""Measures the noise of matched layers, one sample at a time.

A layer's own noise is what it differs by from the float layer when both get the same inputs. Those are the float
model's values, rounded to the input's codes. So neither that rounding nor any earlier error counts against the layer.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from crosskern.evaluation.noise.candidates import as_floats, on_equal_inputs
from crosskern.evaluation.noise.network import Network, difference, finite, power
from crosskern.evaluation.noise.pairs import Pair
from crosskern.ir.dtypes import Array
from crosskern.ir.graph import Node

_SPREAD = 20  # dB


@dataclass
class Ratio:
    """The powers of the signal and of the noise, for each sample."""

    signals: list[float] = field(default_factory=list)
    noises: list[float] = field(default_factory=list)

    def add(self, signal: Array, noise: Array) -> None:
        self.signals.append(power(finite(signal)))
        self.noises.append(power(noise))

    @property
    def decibels(self) -> float:
        """The mean of the samples' ratios, since one outlier would decide the ratio of the sums.

        None counts as further than `_SPREAD` from that, or else a silent or an exact sample would decide the mean.
        """
        if not math.isfinite(whole := _decibels(sum(self.signals), sum(self.noises))):
            return whole
        ratios = (_decibels(*pair) for pair in zip(self.signals, self.noises, strict=True) if any(pair))
        return fmean(min(max(ratio, whole - _SPREAD), whole + _SPREAD) for ratio in ratios)


def _decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal and noise < math.inf else -math.inf


@dataclass
class Tally:
    """The sums for the layer that turns `inputs` into `result`. An input of the model has no `inputs`."""

    result: Pair
    inputs: Sequence[Pair]
    own: Ratio = field(default_factory=Ratio)
    inherited: Ratio = field(default_factory=Ratio)
    total: Ratio = field(default_factory=Ratio)
    outputs: list[Ratio] = field(default_factory=list)
    count: int = 0
    clipped: int = 0
    least: float = 0
    most: float = 0


@dataclass(frozen=True)
class Meter:
    quantised: Network
    original: Network
    pairs: Mapping[Node, Pair]

    def tally(self, node: Node) -> Tally:
        starts = [] if node in self.quantised.inputs else self.quantised.behind(node, self.pairs)[0]
        return Tally(self.pairs[node], [self.pairs[x] for x in starts])

    def measure(self, tallies: Sequence[Tally], ours: Mapping[Node, Array], theirs: Mapping[Node, Array]) -> None:
        """Adds one sample, which is given as the inputs of each model."""
        quantised, original = self.quantised, self.original
        stored, floats = dict(zip(self.pairs, quantised.run(ours, [*self.pairs]), strict=True)), self._floats(theirs)
        for tally in tallies:
            pair = tally.result
            expected = self._float_result(pair, floats)
            handed_on = as_floats(quantised, original, tally.inputs, stored) or floats
            tally.own.add(expected, self._own_noise(tally, floats))
            tally.inherited.add(expected, difference(self._float_result(pair, handed_on), expected))
            tally.total.add(expected, difference(quantised.real(pair.node, stored[pair.node]), expected))
            if encoding := quantised.encodings.get(pair.node):
                values = finite(expected)
                tally.count += values.size
                tally.clipped += encoding.count_clipped(values)
                tally.least, tally.most = min(tally.least, float(values.min())), max(tally.most, float(values.max()))

    def propagate(self, tallies: Sequence[Tally], theirs: Mapping[Node, Array]) -> None:
        """Adds each layer's own noise, and no other, to a run of the float model, and measures that at the outputs."""
        original, floats = self.original, self._floats(theirs)
        outputs = [node for node in original.outputs if original.is_real(node)]
        expected = [*map(original.real, outputs, original.run(floats, outputs))]
        for tally in tallies:
            node, noise = tally.result.float_node, self._own_noise(tally, floats)
            earlier = {x: value for x, value in floats.items() if original.places[x] < original.places[node]}
            noisy = original.stored(node, original.real(node, floats[node]) + tally.result.layout.back(noise))
            tally.outputs = tally.outputs or [Ratio() for _ in outputs]
            actual = original.run({**theirs, **earlier, node: noisy}, outputs)
            for output, ratio, got, wanted in zip(outputs, tally.outputs, actual, expected, strict=True):
                ratio.add(wanted, difference(original.real(output, got), wanted))

    def _floats(self, inputs: Mapping[Node, Array]) -> dict[Node, Array]:
        nodes = [pair.float_node for pair in self.pairs.values()]
        return dict(zip(nodes, self.original.run(inputs, nodes), strict=True))

    def _float_result(self, pair: Pair, known: Mapping[Node, Array]) -> Array:
        return pair.layout.forth(self.original.real(pair.float_node, self.original.run(known, [pair.float_node])[0]))

    def _own_noise(self, tally: Tally, floats: Mapping[Node, Array]) -> Array:
        pair = tally.result
        ours, theirs = on_equal_inputs(self.quantised, self.original, tally.inputs or [pair], floats)
        actual = self.quantised.real(pair.node, self.quantised.run(ours, [pair.node])[0])
        true = self._float_result(pair, floats)
        expected = self._float_result(pair, theirs) if tally.inputs else true
        if encoding := self.quantised.encodings.get(pair.node):
            # Badly rounded inputs can drive the result out of its range, and clipping that is not this layer's fault.
            low, high = encoding.ends
            expected = np.where((low <= true) & (true <= high), np.clip(expected, low, high), expected)
        return difference(actual, expected)
