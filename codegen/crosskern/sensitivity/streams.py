"""Simulates the start of a sequence with random rounding errors, which the state carries from step to step."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import islice

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.dtypes import Array
from crosskern.ir.evaluate import advance
from crosskern.ir.graph import Graph
from crosskern.runners.dims import inputs_for
from crosskern.sensitivity.noise import Noise
from crosskern.sensitivity.probe import GAIN, distance

MOST_STEPS = 32
_MOST_VALUES = 1 << 26  # of weights and results, over all the simulated steps
_MOST_GAIN = 2000
_DRAWS = 2


def drifts(graph: Graph, steps: Iterable[Sequence[Array]]) -> Iterator[list[Array]]:
    """Yields how far rounding moves each output, for each of the first steps."""
    return _distances(graph, islice(steps, _simulated(graph)), 1)


def spreads(graph: Graph, steps: Iterable[Sequence[Array]], count: int) -> Iterator[list[Array]]:
    """Likewise for flips. Larger errors make the first steps flip far more ties than all `count` of them would."""
    simulated = min(_simulated(graph), count)
    return _distances(graph, islice(steps, simulated), min(GAIN * count / simulated, _MOST_GAIN))


def _simulated(graph: Graph) -> int:
    values = sum(node.capacity for node in graph.nodes if not isinstance(node.kind, kinds.View))
    return min(max(_MOST_VALUES // max(values, 1), 1), MOST_STEPS)


def _distances(graph: Graph, steps: Iterable[Sequence[Array]], gain: float) -> Iterator[list[Array]]:
    lanes = [graph] * _DRAWS
    for step, arrays in enumerate(steps):
        inputs, noise, found = inputs_for(graph, arrays), Noise(), []
        with np.errstate(all="ignore"):
            base, graph = advance(graph, inputs)
            for draw, lane in enumerate(lanes):
                outputs, lanes[draw] = advance(lane, inputs, noise.draw((step, draw), gain))
                found.append([distance(a if a.shape == b.shape else b, b) for a, b in zip(outputs, base, strict=True)])
        yield [reduce(np.maximum, each) for each in zip(*found, strict=True)]
