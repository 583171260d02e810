"""A convolution, pooling or matrix product as the tile kernels see it: strides along a few kinds of axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.define import Read, element
from crosskern.ir.dtypes import INT8, Array, DType, Shape
from crosskern.ir.expr import Expr, load, substitute, walk
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, affine, as_index, axes, axis
from crosskern.lowering.axes import merge_axes, row_axis
from crosskern.lowering.memory import Buffer, View, address, as_view, deferred, stored
from crosskern.lowering.plan import Loop, Nest, Share, TileKernel
from crosskern.lowering.tiles import CACHE
from crosskern.options.switches import Options
from crosskern.targets import Target

_MIN_BLOCK = 64  # rows, among which to share the fetching or unpacking of weights
_NEAREST_CACHE = 32 * 1024  # bytes

_forms: WeakKeyDictionary[Buffer, dict[Hashable, View]] = WeakKeyDictionary()


def derived(view: View, form: Hashable, shape: Shape, dtype: DType, make: Callable[[Array], Array]) -> View:
    """Returns constant weights in another form, cached so that all the layers that use them share it."""
    forms, key = _forms.setdefault(view.buffer, {}), (view.offset, view.shape, view.strides, form)
    source = replace(view, buffer=replace(view.buffer))  # an entry must not keep its own key alive
    return forms.setdefault(key, deferred(shape, dtype, lambda: make(source.values)))


@dataclass(frozen=True)
class Site:
    """What a kernel may ask of the lowering around its node."""

    node: Node
    target: Target
    view: Callable[[Node, int | None], View]  # an operand in memory, with at most this stride on its last axis
    epilogue: Callable[[Sequence[Index]], tuple[Expr, Expr]]  # an element's destination and final value
    options: Options
    read: Read  # an operand's element, wherever it is
    row: Index | None = None  # for the node's `row_axis`, if that is to stay a loop of its own


@dataclass(frozen=True)
class Contraction:
    outer: tuple[Index, ...]
    rows: Index  # shares the weights
    channels: Index  # lies along the vectors
    taps: tuple[Index, ...]  # are reduced
    operands: tuple[Expr, ...]  # loads of the data and, if there are any, the weights
    destination: Expr
    value: Expr
    is_packed: bool = False  # the weights fill whole vectors
    bias: Expr | None = None  # a load: what the sums start from
    threads: int = 1  # that will divide its outermost loop

    @property
    def depth(self) -> int:
        return math.prod(tap.extent for tap in self.taps)

    @property
    def weights(self) -> Array | None:
        """The weights, if constant, as `[*outer, channels, *taps]`. An axis that they ignore has extent 1."""
        return view.values if (view := self._constant) else None

    @property
    def has_constant_weights(self) -> bool:
        return self._constant is not None

    @property
    def _constant(self) -> View | None:
        index = (*self.outer, self.channels, *self.taps)
        view = as_view(self.operands[-1], index)
        if len(self.operands) < 2 or not view or view.buffer.space != "weights" or self.operands[-1].symbols:
            return None
        shape = (a.extent if step or a not in self.outer else 1 for a, step in zip(index, view.strides, strict=True))
        return replace(view, shape=tuple(shape))

    def packed(
        self, width: int, group: int = 1, recoded: Array | None = None, offset: int | None = None
    ) -> Contraction:
        """With constant weights as `[*outer, blocks, *taps, width, group]`, to be read in one sweep per tile.

        A group is neighbours along the last tap. Zeros fill the last block and the last group. `recoded` stands in
        for `self.weights`. With an `offset`, they are stored as int8, less that.
        """
        if not (weights := self._constant if recoded is None else stored(recoded)):
            return self
        n, last = len(self.outer), len(weights.shape) - 1

        outer, (channels, *taps, run) = weights.shape[:n], weights.shape[n:]
        blocks, groups = -(-channels // width), -(-run // group)

        def pack(values: Array) -> Array:
            whole = np.pad(values, [*[(0, 0)] * n, (0, -channels % width), *[(0, 0)] * len(taps), (0, -run % group)])
            whole = whole if offset is None else (whole - offset).astype(INT8)
            return np.moveaxis(whole.reshape(*outer, blocks, width, *taps, groups, group), n + 1, -2)

        shape, dtype = (*outer, blocks, *taps, groups, width, group), weights.buffer.dtype if offset is None else INT8
        view = derived(weights, (n, width, group, offset), shape, dtype, pack)
        # A tile's first channel is a multiple of `width`, and a group's first tap one of `group`.
        strides = (*view.strides[:n], view.strides[n] // width, *view.strides[n + 1 : last], width)
        index = (*self.outer, self.channels, *self.taps)
        varying = [(a, step) for a, step, size in zip(index, strides, weights.shape, strict=True) if size > 1]
        weight = load(view.buffer, view.buffer.dtype, [affine(varying)])
        return replace(self, operands=(self.operands[0], weight), is_packed=True)

    def biased(self) -> Contraction:
        """If the epilogue starts by adding a value per channel, start the sums from it instead."""
        users = [e for e in walk(self.value) if any(arg.op == "operand" for arg in e.args)]
        if len(users) != 1 or users[0].op != "add":
            return self
        result, bias = sorted(users[0].args, key=lambda arg: arg.op != "operand")
        if bias.op != "load" or self.rows in bias.axes or address(bias).stride(self.channels) != 1:
            return self
        return replace(self, bias=bias, value=substitute(self.value, {users[0]: result}))

    def nest(self, name: str, header: str, tile: tuple[int, int], *parameters: str) -> Nest:
        """The loops around a kernel, whose template arguments are `parameters`, the row stride and the taps."""
        pixels, channels = [*map(Loop, self.outer), Loop(self.rows, tile[0])], Loop(self.channels, tile[1])
        own = [loop for loop in pixels if loop.axis in self.operands[-1].axes]
        streaming = *own, channels, *(loop for loop in pixels if loop not in own)
        strides = [address(operand).terms for operand in self.operands]
        taps = [f"Tap<{', '.join(map(str, (t.extent, *(s.get(t, 0) for s in strides))))}>" for t in self.taps]
        first_tap: dict[Expr, Expr] = dict.fromkeys(self.taps, as_index(0))
        reads = tuple(operand for operand in (*self.operands, self.bias) if operand is not None)
        origins = tuple(substitute(operand, first_tap) for operand in reads)
        arguments = (*parameters, str(strides[0].get(self.rows, 0)), *taps)
        depth = self.taps[-1] if self.taps[-1].symbols else None
        kernel = TileKernel(name, header, arguments, origins, (self.rows,), (self.rows,), reads, depth=depth)
        loops = streaming if self._streams_weights() else (*pixels, channels)
        return Nest(loops, self.destination, self.value, self.channels, kernel)

    def row_blocks(self, height: int) -> tuple[tuple[Loop, ...], Loop]:
        """A loop over blocks of rows that fit the cache, if all of them do not; and the loop over their tiles."""
        tiles = -(-self.rows.extent // height)
        count = -(
            -tiles // max(CACHE // (height * self.depth * self.operands[0].dtype.itemsize), _MIN_BLOCK // height, 1)
        )
        if count < 3 or self.outer:
            return (), Loop(self.rows, height)
        span = -(-tiles // count) * height
        block = axis(-(-self.rows.length // span))
        return (Loop(block),), Loop(self.rows, height, Share(block, span))

    def _streams_weights(self) -> bool:
        """Whether each block of weights should serve all rows before the next, while the data waits in the cache."""
        data, weights = self.operands[0], self.operands[-1]
        if self.channels in data.axes or weights.value.nbytes <= _NEAREST_CACHE:
            return False
        images = data.value.nbytes + self.destination.value.nbytes
        if self.threads > 1 and weights.value.nbytes < min(images, CACHE):  # each keeps its rows from step to step
            return False
        sets = math.prod(a.extent for a in self.outer if a in weights.axes)
        is_spreading = self.destination.value.nbytes > 4 * (weights.value.nbytes + data.value.nbytes)
        if is_spreading and weights.value.nbytes <= CACHE // 4 * sets:  # as attention's scores: best written in order
            return False
        return bool(data.value.nbytes <= max(CACHE * sets, weights.value.nbytes))


def is_depthwise(node: Node) -> bool:
    return type(node.kind) is kinds.Conv and 1 < node.kind.groups == node.shape[-1] == node.operands[0].shape[-1]


def is_planar(node: Node) -> bool:
    """Whether its data has so few channels that they may lie anywhere."""
    return isinstance(node.kind, kinds.Conv) and node.operands[0].shape[-1] <= kinds.FEW_CHANNELS


def product_of_groups(site: Site) -> Contraction:
    """For a kernel in which a lane multiplies a group of neighbouring taps at once: the last tap's data is dense."""
    c = contraction(site, None if is_planar(site.node) else 1)
    return c if address(c.operands[0]).stride(c.taps[-1]) == 1 else replace(c, taps=(*c.taps, axis(1)))


def contraction(site: Site, data_stride: int | None) -> Contraction:
    """Describes a site's node as a `Contraction`. `data_stride` bounds the stride on the last axis of the data."""
    node = site.node
    groups = node.kind.groups if isinstance(node.kind, kinds.Conv) and not is_depthwise(node) else 1
    group, pixels, channels = axis(groups), axes(node.shape[:-1]), axis(node.shape[-1] // groups)
    if site.row is not None:
        pixels = tuple(site.row if n == row_axis(node.shape) else a for n, a in enumerate(pixels))
    index = (*pixels, group * channels.extent + channels)
    views = [site.view(x, data_stride if n == 0 else None if x.is_static else 1) for n, x in enumerate(node.operands)]
    loads: list[Expr] = []

    def read(_: Node, position: Sequence[Index]) -> Expr:
        loads.append(views[len(loads)].at(position))
        return loads[-1]

    total = element(node, index, read)
    reduced = [a for e in walk(total) if e.op == "reduce" and isinstance(a := e.args[1], Index)][::-1]
    reduced.sort(key=lambda tap: -abs(address(loads[0]).terms.get(tap, 0)))
    taps, loads = merge_axes(reduced, loads)
    free = [a for a in (group, *pixels) if a is not site.row]
    outer, (destination, value, *loads) = merge_axes(free, [*site.epilogue(index), *loads])
    sharing = [a for a in outer if not any(a in weight.axes for weight in loads[1:])]
    rows = sharing[-1] if sharing else axis(1)
    others = tuple(a for a in (site.row, *outer) if a is not None and a is not rows)
    return Contraction(
        others,
        rows,
        channels,
        tuple(taps) or (axis(1),),
        tuple(loads),
        destination,
        value,
        threads=site.options.threads,
    )
