"""Looks for a single rounding that explains why a build's outputs differ from a suite's."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from crosskern.compiler.layer_map import LayerMap
from crosskern.debugging.findings import Flip
from crosskern.debugging.stepping import Stepper
from crosskern.ir.dtypes import Array
from crosskern.sensitivity.bounds import Bounds, exactly

_TRIED = 24  # each takes a run


def deciding_flip(
    layers: LayerMap,
    stepper: Stepper,
    inputs: list[Array],
    stored: Mapping[str, Array],
    passes: Callable[[Sequence[Array]], bool],
) -> tuple[str, Flip] | None:
    """Flips each of the values nearest to a rounding boundary in turn. Returns the first that makes the case pass."""
    for name, flip in sorted(_near_ties(layers, inputs, stored), key=lambda tie: tie[1].distance)[:_TRIED]:
        changed = np.array(stored[name])
        changed[flip.index] = flip.expected
        if passes(stepper.outputs_with({name: changed})):
            return name, flip
    return None


def _near_ties(layers: LayerMap, inputs: list[Array], stored: Mapping[str, Array]) -> Iterator[tuple[str, Flip]]:
    known = {node: exactly(value) for node, value in layers.start(inputs).items()}
    sizes = layers.sizes(inputs, stored)
    for name, value in stored.items():
        node = layers.tensors[name].node
        bounds = Bounds(node, known, False, sizes)
        known[node], allowed = exactly(value), bounds.range
        if name not in layers.owners or allowed.origin is None:
            continue
        others = np.where(value < allowed.middle, allowed.high, allowed.low)
        for index in map(tuple, np.argwhere((allowed.origin > 0) & (allowed.low != allowed.high)).tolist()):
            if (crossing := bounds.crossing(index)) and crossing.is_rounding:
                yield name, Flip(index, value[index].item(), others[index].item(), crossing.value, crossing.boundary)
