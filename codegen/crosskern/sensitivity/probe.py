"""Evaluates a case again and again with random rounding errors, to learn how far each tensor can move.

Every figure is a distance between two evaluations, never one from the reference. So the wrong values of a faulty
importer do not go into the tolerance that is to catch them.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import ml_dtypes
import numpy as np

from crosskern.arrays import storable
from crosskern.errors import InputError
from crosskern.importers import Inputs, Selection
from crosskern.importers.convert import convert_with_tensors
from crosskern.ir.c_calls import CCall
from crosskern.ir.dtypes import FLOAT64, Array
from crosskern.ir.evaluate import Disturb, evaluate_from, size_values, starting_values, static_value
from crosskern.ir.graph import Node
from crosskern.ir.index import Index
from crosskern.ir.sizes import Symbol, highest
from crosskern.ops.control import MAX_TRIPS
from crosskern.runners.dims import inputs_for
from crosskern.sensitivity.bounds import operations
from crosskern.sensitivity.noise import Noise, is_continuous, scrambled
from crosskern.sensitivity.stretches import Stretch, ranked_tensors, stretches
from crosskern.suites.ties import Ties

_Values: TypeAlias = dict[Node, Array]

# A value may flip if a boundary is within so many times the largest error in its tensor, and the largest in itself.
_REACH, _OWN_REACH = 4, 30
GAIN = 20  # as much, in standard deviations, for the errors inside the layer that rounds
_FEW = 32  # values: the largest of fewer errors may be small by chance, so they get more draws
_JUMP = 2.0**-11  # of a float tensor's largest value: a smaller change is no flip
_SLACK = 2.0**-14  # of the same: what rounding may add to a flipped float
_MOST_TERMS = 1 << 27
_MOST_REPEATS = 100_000  # evaluations of the nodes in loops
_WAYS = 4  # in which the operands of a layer that rounds are pushed, if they are more than one value


@dataclass(frozen=True)
class Sensitivity:
    """What probing one case found. `drift` and `spreads` hold absolute distances, an array for each output."""

    drift: list[Array]  # under rounding errors, with no flip
    spreads: list[list[Array]]  # between two evaluations in which the ties fell opposite ways, for each such pair
    ties: dict[str, Ties]  # by tensor


class Probe:
    """Measures the sensitivity of cases that share their input shapes."""

    def __init__(self, selection: Selection, pins: Inputs) -> None:
        self.graph, tensors = convert_with_tensors(selection, pins)
        if any(map(_is_too_large, self.graph.nodes)) or sum(map(_trips, self.graph.nodes)) > _MOST_REPEATS:
            raise InputError("the model is too large to evaluate")
        if any(isinstance(x.kind, CCall) and not x.kind.has_twin for x in self.graph.nodes):
            raise InputError("a C function of the model has no twin")
        self._stretches = list(stretches(self.graph, tensors))
        self._names = {node: name for name, node in reversed(tensors.items())}
        self._reaches: dict[Node, float] = {}
        flipping = [stretch for stretch in self._stretches if stretch.may_flip]
        self.flipping = [stretch.names[0] for stretch in flipping]
        self._ranked = ranked_tensors(self._stretches)
        self.deciding = list(
            dict.fromkeys(self._names[x] for stretch in flipping for x in self._read(stretch) if x in self._names)
        )
        self.is_exact = all(stretch.is_exact for stretch in self._stretches)

    def _read(self, stretch: Stretch) -> list[Node]:
        return [*stretch.sources, *self._ranked.get(stretch.node, ())]

    def may_have_ties(self, reference: Mapping[str, Array]) -> bool:
        """A quick test on the runtime's values of the `deciding` tensors, with the errors of the cases so far."""
        for stretch in (stretch for stretch in self._stretches if stretch.may_flip):
            if any(x.symbols for x in (stretch.node, *stretch.sources)) or stretch.has_inexact_part:
                return True
            values = {x: reference.get(self._names.get(x, "")) for x in stretch.sources}
            known = {x: y.reshape(x.shape) for x, y in values.items() if y is not None and y.size == x.size}
            reaches = {x: _REACH * self._reaches[x] * largest_finite(y) for x, y in known.items() if x in self._reaches}
            if len(known) < len(values) or not reaches:
                return True
            for way in range(_WAYS):
                random = np.random.default_rng(way)
                pushes = {x: reach * random.uniform(-1, 1, x.shape) if way else reach for x, reach in reaches.items()}
                sides = ({x: _moved(known[x], sign * push) for x, push in pushes.items()} for sign in (-1, 1))
                low, high = (evaluate_from(known | side, [stretch.node])[0] for side in sides)
                if (distance(low, high) > (_JUMP * largest_finite(low) if is_continuous(low.dtype) else 0)).any():
                    return True
        return False

    def measure(self, inputs: Sequence[Array], reference: Mapping[str, Array], with_spreads: bool) -> Sensitivity:
        """Probes one case. `reference` has the runtime's values of the `flipping` tensors, as far as it gives them."""
        graph, outputs = self.graph, [port.node for port in self.graph.outputs]
        if self.is_exact:
            return Sensitivity([np.zeros(()) for _ in outputs], [], {})
        start = starting_values(graph, inputs_for(graph, inputs))
        sizes = size_values((symbol for symbol in graph.symbols if not symbol.loops), start)
        draws = 6 if min(node.capacity for node in outputs) < _FEW else 3 if self.flipping else 2
        run = _Run(start, sizes, draws, pairs=2 if with_spreads and self.flipping else 0)
        uses = Counter([*outputs, *(source for stretch in self._stretches for source in self._read(stretch))])
        with np.errstate(all="ignore"):
            for number, stretch in enumerate(self._stretches):
                run.advance(number, stretch, reference.get(stretch.names[0]))
                has_flips = stretch.names[0] in run.ties or stretch.node in run.astray
                for x in self._ranked.get(stretch.node, ()) if has_flips else ():
                    if (name := self._names.get(x, "")) in reference:
                        run.note_ranked(x, name, reference[name])
                uses.subtract(read := self._read(stretch))
                run.forget([source for source in read if not uses[source]])
            self._reaches |= {x: max(reach, self._reaches.get(x, 0)) for x, reach in run.reaches.items()}
            spreads = [[distance(a.get(y), b.get(y)) for y in outputs] for a, b in run.free]
            return Sensitivity(list(map(run.drift, outputs)), spreads, run.ties)


class _Run:
    """Several evaluations side by side. Each keeps only the tensors in which it may differ from the base."""

    def __init__(self, start: _Values, sizes: Mapping[Symbol, int], draws: int, pairs: int) -> None:
        self._sizes = sizes  # no error changes them
        self._base = start  # with no errors, and with the reference's values wherever they may flip
        self._noisy: list[_Values] = [{} for _ in range(draws)]  # with errors, but with the base's side of each tie
        self._ends: tuple[_Values, _Values] = {}, {}  # with every tie at its lowest, and at its highest
        self.free: list[tuple[_Values, _Values]] = [({}, {}) for _ in range(pairs)]  # nothing undoes their flips
        self.ties: dict[str, Ties] = {}
        self.astray: set[Node] = set()  # after a flip that changes a size: the base then lacks the reference's values
        self.reaches: dict[Node, float] = {}  # of what may flip a later tensor, as a share of its largest value

    def drift(self, node: Node) -> Array:
        return reduce(np.maximum, (distance(lane.get(node), self._base.get(node)) for lane in self._noisy))

    def forget(self, nodes: Sequence[Node]) -> None:
        for values in (self._base, *self._noisy, *self._ends, *(lane for pair in self.free for lane in pair)):
            for node in nodes:
                values.pop(node, None)

    def advance(self, number: int, stretch: Stretch, theirs: Array | None) -> None:
        node, noise = stretch.node, Noise()
        known = {x: self._base[x] for x in stretch.sources} | {x: static_value(x) for x in stretch.constants}

        def evaluated(changed: Mapping[Node, Array], disturb: Disturb | None = None) -> Array:
            values = known | {x: changed[x] for x in stretch.sources if x in changed}
            return evaluate_from(values, [node], disturb, self._sizes)[0]

        def pushed(lane: Mapping[Node, Array], sign: int, way: int) -> Array:
            """Evaluates with operands as far off as rounding allows: all alike for way 0, and otherwise at random."""
            random, moved = np.random.default_rng((number, way)), {}
            for x, reach in reaches.items():
                direction = scrambled(self._noisy[0][x], random) if way else 1
                moved[x] = _moved(lane.get(x, known[x]), sign * reach * direction)
            return evaluated({**lane, **moved}, noise.draw((number, way), sign * GAIN) if way else None)

        self._base[node] = value = evaluated({})
        is_resized = stretch.ranks and theirs is not None and theirs.size != value.size
        if is_resized or not self.astray.isdisjoint(stretch.sources):
            self.astray.add(node)
        if stretch.drifts:
            for draw, lane in enumerate(self._noisy):
                lane[node] = evaluated(lane, noise.draw((number, draw)))
        reaches = {x: self._reach(x) for x in stretch.sources if stretch.may_flip and x in self._noisy[0]}
        if stretch.may_flip:
            ways = range(1 if stretch.is_elementwise and len(reaches) == 1 else _WAYS)
            sides = zip((-1, 1), self._ends, strict=True)
            variants = [pushed(end, sign, way) for sign, end in sides for way in ways]
            if theirs is not None and theirs.size == value.size:
                self._base[node] = theirs.reshape(value.shape).astype(node.dtype)
            self._note_ties(stretch, value, variants)
        elif not (stretch.has_product or self._ends[0].keys().isdisjoint(stretch.sources)):
            self._note_ties(stretch, value, [value, *map(evaluated, self._ends)])
        for way, pair in enumerate(self.free):
            for sign, lane in zip((-1, 1), pair, strict=True):
                if stretch.may_flip:
                    lane[node] = pushed(lane, sign, way)
                elif not lane.keys().isdisjoint(stretch.sources):
                    lane[node] = evaluated(lane)

    def note_ranked(self, node: Node, name: str, theirs: Array) -> None:
        """Makes ties of floats whose order may flip. Ties of positions allow only two of the many orders."""
        own = self._base[node]
        if name in self.ties or node not in self._noisy[0] or theirs.size != own.size:
            return
        reach = self._reach(node)
        value, low, high = (storable(x).reshape(-1) for x in (theirs, _moved(own, -reach), _moved(own, reach)))
        if len(positions := np.flatnonzero((low <= value) & (value <= high))):
            self.ties[name] = Ties(positions, np.stack([value, low, high])[:, positions])

    def _reach(self, node: Node) -> Array:
        """How far rounding can move each value. A few draws may all leave one where it is, so it gets two last bits."""
        drift, sizes = self.drift(node), distance(self._base[node], np.zeros(()))
        last_bits = 2 * float(ml_dtypes.finfo(node.dtype).eps) * sizes
        # A 16-bit float's error is mostly that of its own rounding, which is never small by chance.
        own = (_OWN_REACH if node.dtype.itemsize > 2 else _REACH) * drift
        reach = np.maximum(np.minimum(own, _REACH * drift.max(initial=0)), last_bits)
        if largest := float(sizes.max(initial=0)):
            self.reaches[node] = float(reach.max()) / largest
        return np.asarray(reach)

    def _note_ties(self, stretch: Stretch, own: Array, variants: Sequence[Array]) -> None:
        """Generated code may fuse a quantiser with what follows it, so its ties are noted in those tensors too."""
        node, value = stretch.node, storable(self._base[stretch.node])
        low, high = (reduce(extreme, map(storable, variants)) for extreme in (np.minimum, np.maximum))
        largest = largest_finite(value) if is_continuous(node.dtype) else 0
        if stretch.hides_flips:
            radius = largest_finite(distance(high, low)) * 2
            is_tied, low, high = np.isfinite(value), _moved(value, -radius), _moved(value, radius)
        else:
            is_tied = distance(high, low) > (_JUMP * largest if stretch.rounds else 0)
            for end, extreme in zip(self._ends, (low, high), strict=True) if is_tied.any() else ():
                end[node] = np.where(is_tied, extreme, value).astype(node.dtype)
            for lane in self._noisy if largest and stretch.rounds else ():  # these drift from the base, and never flip
                errors = np.where(is_tied, 0, lane.get(node, own).astype(FLOAT64) - own.astype(FLOAT64))
                lane[node] = _moved(value, errors)
            low, high = _moved(low, -_SLACK * largest), _moved(high, _SLACK * largest)
        if node not in self.astray and len(positions := np.flatnonzero(is_tied & (low <= value) & (value <= high))):
            ties = Ties(positions, np.stack([x.reshape(-1)[positions] for x in (value, low, high)]))
            self.ties |= dict.fromkeys(stretch.names, ties)


def _is_too_large(node: Node) -> bool:
    """The evaluator holds every term of a formula's reduction at once."""
    extents = (e.extent for e in operations(node) if isinstance(e, Index) and e.op == "axis")
    return math.prod(extents) > _MOST_TERMS and not node.is_static


def _trips(node: Node) -> int:
    """How often loops repeat a node, as far as they have a bound."""
    trips = [highest(counter.trips or 0) for counter in node.loops]
    return math.prod(n for n in trips if n < MAX_TRIPS) if trips else 0


def _moved(values: Array, by: Array | float) -> Array:
    return np.asarray(values.astype(FLOAT64) + by).astype(values.dtype) if np.any(by) else values


def distance(a: Array | None, b: Array | None) -> Array:
    """The absolute difference, or 0 where a value is missing or not finite."""
    if a is None or b is None:
        return np.zeros(())
    return np.asarray(np.nan_to_num(np.abs(a.astype(FLOAT64) - b.astype(FLOAT64)), posinf=0))


def largest_finite(values: Array) -> float:
    return float(distance(values, np.zeros(())).max(initial=0))
