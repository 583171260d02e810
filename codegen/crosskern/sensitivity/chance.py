"""Finds the tensors of a case that random numbers change. No two runtimes agree on those."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from crosskern.ir.dtypes import FLOAT64, Array
from crosskern.ir.evaluate import evaluate_from, starting_values
from crosskern.ir.graph import Graph, Node, ancestry, needs
from crosskern.ir.seeds import seed_of

ADVICE = (
    "Set the scale of the noise to zero in the inputs, take the outputs from before the random layers, or export the "
    "model for inference."
)
_FEW = 64  # values


def repeats(arrays: Sequence[Array]) -> int:
    """How many more runs it takes to show that chance changes these. A few values may agree by luck."""
    return 16 if any(x.size < _FEW for x in arrays) else 1


def spreads(graph: Graph, inputs: Sequence[Array], tensors: Mapping[str, Node]) -> dict[str, float]:
    """The tensors that change with the seed, each with its largest change. A noise that is scaled to 0 changes none."""
    if not (seed := seed_of(graph)):
        return {}
    reached = {seed}
    for node in ancestry(tensors.values()):
        if not reached.isdisjoint(needs(node)):
            reached.add(node)
    wanted = {name: node for name, node in tensors.items() if node in reached}

    def values(number: int, names: Sequence[str]) -> dict[str, Array]:
        start = starting_values(graph, inputs) | {seed: np.asarray(number, seed.dtype)}
        return dict(zip(names, evaluate_from(start, [wanted[name] for name in names]), strict=True))

    first, found = values(0, [*wanted]), dict[str, float]()
    for number in range(1, 1 + repeats([*first.values()])):
        for name, other in values(number, [name for name, x in first.items() if number <= repeats([x])]).items():
            if change := _distance(first[name], other):
                found[name] = max(change, found.get(name, 0))
    return found


def _distance(a: Array, b: Array) -> float:
    if a.shape != b.shape:
        return math.inf
    a, b = a.astype(FLOAT64), b.astype(FLOAT64)
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    return float(np.nan_to_num(np.abs(a[differs] - b[differs]), nan=math.inf, posinf=math.inf).max(initial=0))
