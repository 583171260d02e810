"""Winograd's convolution, in floats and in exact integers: which layers get it, their weights, their bands."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT8, INT16, INT32, UINT8, Array, Shape
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Graph, Node
from crosskern.lowering.filters import looks_trained
from crosskern.lowering.tiles import CACHE, dot_cycles
from crosskern.targets import Target

MIN_CHANNELS = 8
_MAX_GROWTH = 64 << 20  # bytes that the weights of a whole model may grow by
_WORTHWHILE = 0.85  # of the plain convolution's cycles
_FIRST_READ, _REREAD = 6, 20  # bytes a cycle, for weights that the cache does not hold
_TRANSFORMS = 3.0, 3.0  # cycles for a vector at one point, of the data and of the products

# As templates/kernels/winograd.h has them, without infinity.
_FLOAT_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5), 8: (0, 0.5, -0.5, 2, -2, 1, -1)}
_INTEGER_POINTS = {4: (0, 1, -1), 6: (0, 1, -1, 2, -2)}
_INTEGER_SCALES = {1: (1,), 4: (2, 2, 2, 2), 6: (24, 24, 24, 24, 24, 12)}


@dataclass(frozen=True)
class WinogradConv(kinds.Conv):
    points: Shape = ()  # for each of its `sides`


@dataclass(frozen=True)
class Side:
    """One of the two axes of a layer's result that tiles span."""

    axis: int
    extent: int
    window: int
    points: int

    @property
    def outputs(self) -> int:
        return self.points - self.window + 1

    @property
    def tiles(self) -> int:
        return -(-self.extent // self.outputs)


def is_eligible(node: Node) -> bool:
    if not isinstance(kind := node.kind, kinds.Conv) or kind.groups > 1 or kind.span or node.symbols:
        return False
    windows = [size for size in kind.window.size if size > 1]
    is_dense = {*kind.window.strides, *kind.window.dilations} == {1} and 0 < len(windows) <= 2 and max(windows) < 8
    return is_dense and node.operands[1].is_static and min(node.operands[1].shape[-2:]) >= MIN_CHANNELS


def sides(node: Node, points: Sequence[int]) -> list[Side]:
    """The axes that the window spans. If it spans only one, the longest other axis joins it."""
    windows = (1, *node.operands[1].shape[:-2])
    plane = sorted(range(len(windows)), key=lambda a: (windows[a] == 1, -node.shape[a]))[:2]
    return [Side(a, node.shape[a], windows[a], count) for a, count in zip(sorted(plane), points, strict=True)]


def choose(graph: Graph, target: Target) -> dict[Node, WinogradConv]:
    """Picks the layers that gain from Winograd. Weights may grow only so much, so the best gain per byte is first."""
    candidates = [candidate for node in graph.nodes if is_eligible(node) for candidate in _candidates(node, target)]
    taken: dict[Node, _Candidate] = {}
    users: Counter[tuple[Node, Shape]] = Counter()  # of each form of the weights
    room, is_trained = _MAX_GROWTH, cache(lambda weights: looks_trained(static_value(weights)))
    for candidate in sorted(candidates, key=lambda candidate: -candidate.saving / candidate.growth):
        former = taken.get(candidate.node)
        freed = former.growth if former and users[former.form] == 1 else 0
        growth = (0 if users[candidate.form] else candidate.growth) - freed
        is_better = growth <= room and (not former or candidate.saving > former.saving)
        if is_better and (
            is_trained(candidate.form[0])
            if candidate.node.dtype == FLOAT32
            else _is_exact(candidate.node, candidate.points)
        ):
            taken[candidate.node], room = candidate, room - growth
            users[candidate.form] += 1
            if former:
                users[former.form] -= 1
    return {node: candidate.kind for node, candidate in taken.items()}


@dataclass(frozen=True)
class _Candidate:
    node: Node
    points: Shape
    saving: float  # cycles
    growth: int  # bytes

    @property
    def form(self) -> tuple[Node, Shape]:
        return self.node.operands[1], self.points

    @property
    def kind(self) -> WinogradConv:
        assert isinstance(self.node.kind, kinds.Conv)
        return WinogradConv(self.node.kind.window, 1, points=self.points)


def _candidates(node: Node, target: Target) -> Iterator[_Candidate]:
    x, w = node.operands
    is_float = x.dtype == w.dtype == node.dtype == FLOAT32
    if not (is_float or (x.dtype in (INT8, UINT8) and node.dtype == INT32 and not target.has_byte_dot)):
        return
    size = w.size * (4 if is_float else 2)
    rows, channels = next((extent for extent in node.shape[-2::-1] if extent > 1), 1), w.shape[-1]
    each = dot_cycles(rows, channels, w.size // channels, target, target.floats if is_float else target.words)
    plain = max(each * node.size / channels / rows, size / _FIRST_READ)
    windows = [side.window for side in sides(node, (1, 1))]
    allowed = (4, 6, 8) if is_float and 1 in windows else (4, 6)  # eight on one axis err as six on two do
    counts = [[n for n in allowed if n > window] if window > 1 else [1] for window in windows]
    for points in product(*counts):
        if (cost := min(_bands(node, points, target))[0]) < _WORTHWHILE * plain:
            yield _Candidate(node, points, plain - cost, size // math.prod(w.shape[:-2]) * math.prod(points) - size)


def _is_exact(node: Node, points: Shape) -> bool:
    """Whether integer results are exact: the transformed weights must fit int16, and the scaled sums int32."""
    weights = static_value(node.operands[1])
    largest = 255 * np.abs(weights.astype(FLOAT64)).reshape(-1, weights.shape[-1]).sum(0).max()
    if largest * 2 ** sum(max(count - 3, 0) for count in points) >= 2**31:
        return False
    return all(np.abs(plane).max() < 2**15 for plane in _at_points(weights, sides(node, points), is_float=False))


def band(node: Node, points: Shape, target: Target, parts: int) -> tuple[int, int, int]:
    """Chooses a band: its tiles along each side, and into how many parts the channels are divided."""
    return min(_bands(node, points, target, parts))[1]


def _bands(node: Node, points: Shape, target: Target, parts: int = 1) -> Iterator[tuple[float, tuple[int, int, int]]]:
    """Yields the cycles and size of each possible band. Small ones stay in the cache; large ones read weights less."""
    (y, x), (depth, channels), is_integer = sides(node, points), node.operands[1].shape[-2:], node.dtype == INT32
    count, images, item = math.prod(points), node.size // (y.extent * x.extent * channels), 2 if is_integer else 4
    for rows, columns in {*((n, x.tiles) for n in _even_sizes(y.tiles)), *((1, n) for n in _even_sizes(x.tiles))}:
        for blocks in (1, parts) if parts > 1 and channels > target.lanes else (1,):  # each takes whole vectors
            tiles, own = rows * columns, -(-channels // blocks)
            grid = images, -(-y.tiles // rows), -(-x.tiles // columns)
            bands = min(math.prod(grid) // n * -(-n * blocks // parts) for n in grid)
            weights, scratch = count * depth * own * item, count * tiles * (depth * item + own * 4)
            products = (
                bands * count * dot_cycles(tiles, own, depth, target, target.words if is_integer else target.floats)
            )
            fetches = weights / _FIRST_READ
            if weights > CACHE:
                fetches += (bands - 1) * weights / _REREAD
            vectors = -(-depth // target.lanes), -(-own // target.lanes)
            transforms = bands * count * tiles * (vectors[0] * _TRANSFORMS[0] + vectors[1] * _TRANSFORMS[1])
            if is_integer:
                transforms *= 1.5
            transforms += bands * scratch / _REREAD * min(scratch / CACHE, 2)
            # Neighbouring steps divide rows, so dividing channels moves the data and the results between cores.
            moves = (node.operands[0].size * item + node.size * 4) / _FIRST_READ if blocks > 1 else 0
            yield max(products, fetches) + min(products, fetches) / 4 + transforms + moves, (rows, columns, blocks)


def _even_sizes(count: int) -> Iterable[int]:
    """Returns the part sizes that divide `count` most evenly."""
    return {-(-count // -(-count // size)) for size in range(1, min(count, 96) + 1)}


def transformed(plane: Sequence[Side], is_float: bool, weights: Array) -> Array:
    """Transforms the weights, into `[points, channels, outputs]`."""
    result = np.empty((math.prod(side.points for side in plane), *weights.shape[-2:]), FLOAT32 if is_float else INT16)
    for n, values in enumerate(_at_points(weights, plane, is_float)):
        result[n] = values
    return result


def _at_points(weights: Array, plane: Sequence[Side], is_float: bool) -> Iterator[Array]:
    taps = weights.reshape(-1, *weights.shape[-2:]).astype(FLOAT64)
    for row in reduce(np.kron, (_matrix(side, is_float) for side in plane)):
        yield np.tensordot(row, taps, 1)


def _matrix(side: Side, is_float: bool) -> Array:
    """Evaluates a window at each point, over the denominator of that point's Lagrange polynomial."""
    if side.points == 1:
        return np.ones((1, 1))
    points = np.array((_FLOAT_POINTS if is_float else _INTEGER_POINTS)[side.points], FLOAT64)
    denominators = (points[:, None] - points + np.eye(len(points))).prod(1, keepdims=True)
    rows = np.vstack([points[:, None] ** np.arange(side.window) / denominators, np.eye(side.window)[-1]])
    return rows if is_float else np.rint(rows * np.array(_INTEGER_SCALES[side.points])[:, None])
