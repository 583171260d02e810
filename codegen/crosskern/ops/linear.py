"""Matrix products, and the windowed operators: convolution and pooling. Channels are last throughout."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from crosskern.errors import InputError
from crosskern.ir import kinds
from crosskern.ir.dtypes import Array, DType, Shape
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Window
from crosskern.ir.scalars import identity
from crosskern.ir.sizes import agreed, is_open, maximum
from crosskern.ops.basic import apply, broadcast, broadcast_shapes, constant, cut, fitted, reshape
from crosskern.ops.movement import Pads, as_slice, concat, pad, repeat, squeeze, take, transpose, unsqueeze


def window(size: Sequence[int], strides: Sequence[int] | None = None, dilations: Sequence[int] | None = None) -> Window:
    parts = [tuple(int(n) for n in part or [1] * len(size)) for part in (size, strides, dilations)]
    if not size or any(len(part) != len(size) or min(part) < 1 for part in parts):
        raise InputError("window {}, strides {} and dilations {} do not fit together".format(*map(list, parts)))
    return Window(*parts)


def same_pads(x: Node, window: Window, extra_first: bool = False) -> Pads:
    """The padding that gives one output per stride. An odd cell goes last, unless `extra_first`."""
    spans = zip(x.shape[1:-1], window.span, window.strides, strict=True)
    totals = [maximum((-(-extent // stride) - 1) * stride + span - extent, 0) for extent, span, stride in spans]
    halves = [(total // 2, total - total // 2) for total in totals]
    return [(larger, smaller) for smaller, larger in halves] if extra_first else halves


def _positions(x: Node, window: Window) -> Shape:
    if x.rank != len(window.size) + 2:
        raise InputError(f"a {len(window.size)}-D window does not fit a tensor of rank {x.rank}")
    spans = zip(x.shape[1:-1], window.span, window.strides, strict=True)
    positions = tuple((extent - span) // stride + 1 for extent, span, stride in spans)
    if any(count < 1 for count in positions):
        raise InputError(f"a window of {list(window.span)} is larger than its padded input of {list(x.shape[1:-1])}")
    return (x.shape[0], *positions)


def _sum_type(x: Node, w: Node, dtype: DType | None) -> DType:
    if dtype is None and x.dtype != w.dtype:
        raise InputError(f"cannot multiply {x.dtype} by {w.dtype}")
    return x.dtype if dtype is None else dtype


def matmul(a: Node, b: Node, dtype: DType | None = None) -> Node:
    """`numpy.matmul`, summed in `dtype` if one is given."""
    row_axis, column_axis = [-2] if a.rank == 1 else [], [-1] if b.rank == 1 else []  # added to a vector
    x, w = unsqueeze(a, row_axis), unsqueeze(b, column_axis)
    if min(x.rank, w.rank) < 2 or (depth := agreed(x.shape[-1], w.shape[-2])) is None:
        raise InputError(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    shape = (*broadcast_shapes(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-1])
    x, w = cut(x, (*x.shape[:-1], depth)), cut(w, (*w.shape[:-2], depth, w.shape[-1]))
    operands = tuple(fitted(y, (*shape[:-2], *y.shape[-2:])) for y in (x, w))
    product = Node(kinds.MatMul(), operands, shape, _sum_type(x, w, dtype))
    return squeeze(product, row_axis + column_axis)


def conv(x: Node, w: Node, window: Window, pads: Pads, groups: int = 1, dtype: DType | None = None) -> Node:
    """Correlate with `w`, which is `[*window, channels / groups, outputs]`."""
    depth, outputs = w.shape[-2:]
    if groups < 1 or w.shape[:-2] != window.size or x.shape[-1] != depth * groups or outputs % groups:
        raise InputError(
            f"weights for {depth * groups} channels in {groups} group(s), with a window of {list(w.shape[:-2])}, "
            f"do not fit {x.shape[-1]} channels and a window of {list(window.size)}"
        )
    if depth == 1 and 1 < groups < outputs:  # a depth multiplier: widen the input, and it is plain depthwise
        x, groups = repeat(x, x.rank - 1, outputs // groups), outputs
    x = pad(x, [(0, 0), *pads, (0, 0)])
    return Node(kinds.Conv(window, groups), (x, w), (*_positions(x, window), outputs), _sum_type(x, w, dtype))


class _Phases(NamedTuple):
    """Along one axis of a transposed convolution: phases of the stride, and the taps that they use."""

    phases: range
    taps: range


def _phases_with_equal_taps(size: int, stride: int, dilation: int) -> list[_Phases]:
    cells, step = [divmod(k * dilation, stride) for k in range(size)], dilation // math.gcd(stride, dilation)
    runs = []
    for taps, group in groupby(range(stride), lambda phase: [tap for tap, own in cells if own == phase]):
        phases = list(group)
        runs.append(_Phases(range(phases[0], phases[-1] + 1), range(taps[0], taps[-1] + 1, step) if taps else range(0)))
    return runs


def _by_phase(w: Node, window: Window, taps: Sequence[int], groups: int) -> Node:
    """The weights as `[*taps, depth, groups, *phases, outputs]`, with zeros where a phase lacks a tap."""
    n, depth, outputs = len(taps), w.shape[-2], w.shape[-1] // groups
    gaps = [widths for dilation in window.dilations for widths in ((0, 0), (0, dilation - 1))]
    w = pad(unsqueeze(w, range(1, 2 * n, 2)), [*gaps, (0, 0), (0, 0)])
    w = reshape(w, (*np.multiply(window.size, window.dilations), depth, -1))
    missing = np.multiply(taps, window.strides) - w.shape[:n]
    w = pad(w, [*((0, int(count)) for count in missing), (0, 0), (0, 0)])
    w = reshape(w, (*chain(*zip(taps, window.strides, strict=True)), depth, groups, outputs))
    return transpose(w, (*range(0, 2 * n, 2), 2 * n, 2 * n + 1, *range(1, 2 * n, 2), -1))


def conv_transpose(
    x: Node, w: Node, window: Window, crops: Pads, groups: int = 1, convolve: Callable[..., Node] = conv
) -> Node:
    """Scatter each input through `w`, laid out as for `conv`, and crop the result. A negative crop adds zeros.

    Outputs at the same phase of the stride use the same taps. So it is made of ordinary convolutions with channels for
    each phase, which then move into space. `convolve` stands in for `conv` there. Integers take a single one, whose
    missing taps are zeros. Floats cannot, since a NaN times zero would reach outputs that the input has no part in.
    """
    n, strides = len(window.size), window.strides
    taps = [-(-span // stride) for span, stride in zip(window.span, strides, strict=True)]
    w, margins = _by_phase(w, window, taps, groups), [0] * n
    if w.dtype.kind in "iu":
        runs = [[_Phases(range(stride), range(count))] for stride, count in zip(strides, taps, strict=True)]
    else:
        runs = list(map(_phases_with_equal_taps, window.size, strides, window.dilations))
        margins = [count - 1 for count in taps]  # padded once, for all the convolutions to crop
        x = pad(x, [(0, 0), *zip(margins, margins, strict=True), (0, 0)])

    def part(chosen: Sequence[_Phases]) -> Node:
        """`[batch, *space, groups, *phases, outputs]`"""
        slices = {axis: as_slice(run.taps[::-1]) for axis, run in enumerate(chosen)}
        own = take(w, slices | {n + 2 + axis: as_slice(run.phases) for axis, run in enumerate(chosen)})
        inner = Window(own.shape[:n], (1,) * n, tuple(run.taps.step for run in chosen))
        sides = zip(chosen, taps, margins, strict=True)
        pads = [(run.taps[-1] - margin, count - 1 - run.taps[0] - margin) for run, count, margin in sides]
        sums = convolve(x, reshape(own, (*own.shape[: n + 1], -1)), inner, pads, groups)
        return reshape(sums, (*sums.shape[:-1], *own.shape[n + 1 :]))

    def joined(chosen: Sequence[_Phases]) -> Node:
        if len(chosen) == n:
            return part(chosen)
        axis = n + 2 + len(chosen)
        parts: list[Node] = []
        for run in runs[len(chosen)]:
            if run.taps:
                parts.append(joined([*chosen, run]))
            else:  # never the first phase
                shape = (*parts[0].shape[:axis], len(run.phases), *parts[0].shape[axis + 1 :])
                parts.append(broadcast(constant(0, parts[0].dtype), shape))
        return concat(parts, axis)

    y = joined([])
    space = y.shape[1 : n + 1]
    y = transpose(y, (0, *chain(*((1 + axis, n + 2 + axis) for axis in range(n))), n + 1, -1))
    y = reshape(y, (x.shape[0], *map(operator.mul, space, strides), -1))
    spare = [count * stride - span for count, stride, span in zip(taps, strides, window.span, strict=True)]
    return pad(
        y, [(0, 0), *((-before, -after - more) for (before, after), more in zip(crops, spare, strict=True)), (0, 0)]
    )


def pool(op: str, x: Node, window: Window, pads: Pads) -> Node:
    """The max or the sum (`add`) of each window."""
    x = pad(x, [(0, 0), *pads, (0, 0)], identity(op, x.dtype))
    return Node(kinds.Pool(op, window), (x,), (*_positions(x, window), x.shape[-1]), x.dtype)


def window_counts(x: Node, window: Window, pads: Pads, counted: Pads | None = None) -> Array:
    """How many cells of each window lie in `x` or in the `counted` part of its padding, shaped to broadcast."""
    counts = []
    for axis, (before, after) in enumerate(pads):
        extent, (low, high) = x.shape[axis + 1], counted[axis] if counted else (0, 0)
        starts = np.arange(-before, extent + after - window.span[axis] + 1, window.strides[axis])
        cells = starts[:, None] + np.arange(window.size[axis]) * window.dilations[axis]
        counts.append(((cells >= -low) & (cells < extent + high)).sum(axis=1))
    if all((count == size).all() for count, size in zip(counts, window.size, strict=True)):
        return np.array(math.prod(window.size))
    return np.asarray(reduce(np.multiply.outer, counts))[..., None]


def average_pool(x: Node, window: Window, pads: Pads, counted: Pads | None = None) -> Node:
    """Averages each window. Padding stays out of the divisor, except for its `counted` part."""
    total = pool("add", x, window, pads)
    if is_open(*x.shape[1:-1]):
        counted = counted or [(0, 0)] * len(pads)
        rest = [(before - low, after - high) for (before, after), (low, high) in zip(pads, counted, strict=True)]
        ones = broadcast(
            constant(1, x.dtype), (1, *(n + sum(own) for n, own in zip(x.shape[1:-1], counted, strict=True)), 1)
        )
        return apply(
            "divide", total, pool("add", ones, window, rest) if any(map(any, rest)) else math.prod(window.size)
        )
    return apply("divide", total, constant(window_counts(x, window, pads, counted), x.dtype))


def local_response_norm(x: Node, reach: tuple[int, int], bias: float, alpha: float, beta: float) -> Node:
    """Divide by a power of the sum of squares over the channels within `reach` before and after."""
    squares = reshape(apply("multiply", x, x), (-1, x.shape[-1], 1))
    sums = reshape(pool("add", squares, window([sum(reach) + 1]), [reach]), x.shape)
    return apply("divide", x, apply("pow", apply(lambda total: bias + alpha * total, sums), beta))
