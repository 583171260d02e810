"""Chooses the size of a register tile, by a cost model of a core that issues two multiplies and two loads a cycle."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache

from crosskern.targets import Multiplier, Target

CACHE = 512 * 1024  # bytes that a core can count on keeping near

_LATENCY = 4  # cycles before an accumulator can be used again
_STREAMED = 26  # bytes of weights that arrive in a cycle
_MAX_ROWS = 12
_MAX_VECTORS = 8
_MAX_HVX_RESULTS = 16  # vectors: the epilogue is unrolled for each, and needs registers of its own
_BY_LANE_SPARE = 4  # registers: two of weights, and two without which GCC spills sums
_PAIR_SUMS = 1.5  # cycles for a vector of results
_TYPICAL_DEPTH = 256
_TILE_OVERHEAD = 12  # cycles to enter and leave a tile


def dot_tile(
    rows: int, channels: int, depth: int, target: Target, multiplier: Multiplier, sums_data: bool = False
) -> tuple[int, int]:
    """Chooses a tile's rows and channels. `depth` is in groups. With `sums_data`, each row has one more sum."""
    return _best_dot(rows, channels, depth, target, multiplier, sums_data)[0]


def dot_cycles(rows: int, channels: int, depth: int, target: Target, multiplier: Multiplier) -> float:
    share = (1 + multiplier.instructions) / 2 / multiplier.group  # an add has more ports than a multiply
    return _best_dot(rows, channels, depth, target, multiplier, False)[1] * share


def paired_tile(rows: int, channels: int, depth: int, run: int, target: Target) -> tuple[int, float]:
    """The rows of a tile with two lanes for each channel, and the layer's cycles. One tile must hold all channels."""
    if target.lanes < 8:
        return 0, math.inf
    (height, width), cycles = _best_dot(rows, 2 * channels, depth // run * -(-run // 2), target, target.floats, False)
    if width < 2 * channels:
        return 0, math.inf
    return height, cycles + _PAIR_SUMS * rows * -(-channels // target.lanes)


def inner_cycles(rows: int, channels: int, depth: int, run: int, target: Target) -> float:
    """Estimates the cycles of the inner-product kernel, which does an unaligned load for each multiply."""
    whole, rest = divmod(run, target.lanes)
    vectors = depth // run * (whole + 2 if rest else whole)  # a partial vector costs as much as two
    each = vectors * max(0.75 * (min(rows, target.lanes) + 1), _LATENCY) + 2 * target.lanes + _TILE_OVERHEAD
    return channels * -(-rows // target.lanes) * each


@lru_cache(4096)
def _best_dot(
    rows: int, channels: int, depth: int, target: Target, multiplier: Multiplier, sums_data: bool
) -> tuple[tuple[int, int], float]:
    spare, own = multiplier.instructions - 1, 1 if sums_data else 0
    is_float = multiplier is target.floats

    def whole(r: int) -> int:
        return -(-r // multiplier.rows) * multiplier.rows

    def registers(r: int, v: int) -> int:
        weights = _BY_LANE_SPARE if multiplier.by_lane and not is_float else 1 if r == 1 else v
        sums = whole(r) * v + own * (whole(r) // multiplier.rows + 1)
        return sums + weights + spare + (whole(r) if multiplier.by_lane else 1)

    def cycles(r: int, v: int) -> float:
        products = whole(r) * (v + own)
        if multiplier.by_lane and not is_float:  # a load has four groups of data, or two vectors of weights
            return depth * max((products + r / 4 + v / 2 + 1) / 2, _LATENCY)
        streaming = 4 * v * target.lanes / _STREAMED if is_float else 0
        loads = (r + v) / 8 if target.lanes > 8 else 0  # those of a whole cache line are never quite hidden
        return depth * (max(products / 2, (r + v) / 2, (products + r + v + 2) / 4, _LATENCY, streaming) + loads)

    shapes = ((r, v) for r in range(1, _MAX_ROWS + 1) for v in range(1, _MAX_VECTORS + 1))
    return _cheapest((s for s in shapes if registers(*s) <= target.registers), rows, channels, cycles, target.lanes)


def coded_tile(rows: int, channels: int, target: Target) -> tuple[int, int]:
    """Rows and channels. Each vector of weights takes a register for its codes, and one for its zero points."""

    def cycles(r: int, v: int) -> float:
        return _TYPICAL_DEPTH * max((r + 3) * v / 2 + r / 4, _LATENCY)

    shapes = [(r, v) for r in range(1, 9) for v in range(1, 5) if (r + 2) * v + 3 <= target.registers]
    return _cheapest(shapes, rows, channels, cycles, target.lanes)[0]


def binary_tile(rows: int, channels: int, depth: int, width: int, target: Target, spare: int) -> tuple[int, int]:
    """Rows and channels, with a channel in each byte. A step is a lookup and an add, after two loads for its row.

    Up to `width` rows share those loads. Steps are so short that fetching the weights from the second-level
    cache counts too.
    """

    def cycles(r: int, v: int) -> float:
        loads = 2 * (r + width - 1) / width + v
        return depth * max(r * v * 2 / 3, loads / 2, (2 * r * v + loads + 2) / 4 + v / 2)

    shapes = ((r, v) for r in range(1, 9) for v in range(1, 5) if (r + width) * v + spare <= target.registers)
    return _cheapest([*shapes] or [(1, 1)], rows, channels, cycles, 4 * target.lanes)[0]


def window_tile(rows: int, channels: int, width: int, depth: int, target: Target) -> tuple[int, int]:
    """Rows and channels, for a kernel that keeps `width` taps in registers and slides along a row."""

    def cycles(r: int, _: int) -> float:
        return depth * max(r * width / 2, (r + 2 * width) / 2, _LATENCY * width)

    most = min(_MAX_ROWS, max(target.registers - width - 2, 1))
    return _cheapest(((r, 1) for r in range(1, most + 1)), rows, channels, cycles, target.lanes)[0]


def interleaved_tile(rows: int, channels: int, factors: int, target: Target) -> tuple[int, int]:
    """Rows and channels for a depthwise kernel on bytes, which holds `factors` vectors of weights for each of sums.

    A tile is two vectors wide if the registers allow, except that 8 lanes interleave only one.
    """

    def cycles(r: int, v: int) -> float:
        return (r + 2) * (v + 5) / 2 + r * v * factors / 2

    shapes = ((r, v) for r in range(1, 17) for v in ((1,) if target.lanes == 8 else (1, 2)))
    fitting = [(r, v) for r, v in shapes if (r + factors + 1) * v + 4 <= target.registers] or [(1, 1)]
    return _cheapest(fitting, rows, channels, cycles, target.lanes)[0]


def byte_dot_tile(rows: int, channels: int, depth: int, target: Target) -> tuple[int, int]:
    """Rows and channels for HVX, which loads one vector a cycle. Each row has an accumulator beyond its channels."""

    def cycles(r: int, v: int) -> float:
        return depth * max(r * (v + 1) / 2, v + r / 2, 2)

    shapes = ((r, v) for r in range(1, 9) for v in range(1, _MAX_VECTORS + 1) if r * v <= _MAX_HVX_RESULTS)
    fitting = ((r, v) for r, v in shapes if (r + 1) * (v + 1) + 2 <= target.registers)
    return _cheapest(fitting, rows, channels, cycles, target.lanes)[0]


def byte_window_tile(rows: int, channels: int, fitting: int, target: Target) -> tuple[int, int]:
    """The rows of a tile, and how many share a load, if `fitting` of them lie within a vector.

    Each load has four registers of sums.
    """
    most = min(rows, _MAX_HVX_RESULTS // min(-(-channels // target.lanes), 4))
    share = min(fitting, most)
    return min(most // share, 4) * share, share


def _cheapest(
    shapes: Iterable[tuple[int, int]], rows: int, channels: int, cycles: Callable[[int, int], float], lanes: int
) -> tuple[tuple[int, int], float]:
    """Returns the cheapest of the tile shapes, and its cycles."""
    vectors = -(-channels // lanes)

    def total(shape: tuple[int, int]) -> tuple[float, int]:
        kinds = [(n * m, r, v) for n, r in _tile_counts(rows, shape[0]) for m, v in _tile_counts(vectors, shape[1])]
        return sum(count * (cycles(r, v) + _TILE_OVERHEAD) for count, r, v in kinds), len(kinds)

    r, v = min((s for s in shapes if s[0] <= rows and s[1] <= vectors), key=total)
    return (r, v * lanes), total((r, v))[0]


def _tile_counts(extent: int, tile: int) -> list[tuple[int, int]]:
    """How many tiles there are of each size."""
    return [(count, size) for count, size in ((extent // tile, tile), (1, extent % tile)) if size]
