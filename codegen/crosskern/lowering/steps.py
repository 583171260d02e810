"""Writes the step that stores a node, and keeps track of where each value is."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from crosskern.ir import kinds
from crosskern.ir.define import element
from crosskern.ir.dtypes import FLOAT32
from crosskern.ir.expr import Expr, operand, walk
from crosskern.ir.graph import Graph, Node
from crosskern.ir.index import Index, axes, axis
from crosskern.ir.sizes import Symbol, highest
from crosskern.ir.traversal import postorder
from crosskern.lowering import ascend
from crosskern.lowering.axes import row_axis
from crosskern.lowering.bands import Banded
from crosskern.lowering.chains import ByRows
from crosskern.lowering.coded import table_element
from crosskern.lowering.contraction import Site
from crosskern.lowering.control import Guards
from crosskern.lowering.epilogues import with_rolled_epilogue
from crosskern.lowering.kernels import Kernel, kernel_for
from crosskern.lowering.lookups import is_translation, translation
from crosskern.lowering.loops import Fill, loop_nest
from crosskern.lowering.memory import Buffer, View, as_view, dense, scratch
from crosskern.lowering.placement import border, find_epilogues, parts
from crosskern.lowering.plan import Nest, Step, Store
from crosskern.lowering.routines import dense_scratch, is_dense, routine_nest
from crosskern.lowering.row_nests import attention_nests, norm_nests
from crosskern.lowering.rows import find_rows
from crosskern.lowering.units import is_caller_owned, scalar_reason, scalar_reason_for_types, unit_for
from crosskern.lowering.work import multiply_accumulates
from crosskern.ops.control import MAX_TRIPS
from crosskern.options.switches import Options
from crosskern.targets import Target


class Steps:
    """The steps so far. `enter` says in which loops and branches the next ones are."""

    def __init__(self, graph: Graph, target: Target, options: Options) -> None:
        self.target, self.options = target, options
        self.steps: list[Step] = []
        self.stores: list[Store] = []
        self.by_rows: dict[int, ByRows] = {}  # the steps that could be part of a chain, in the form that it needs
        chaining = {"auto": target.is_microcontroller, "on": not target.can_offload, "off": False}
        self.has_chains = chaining[options.banding]
        self.views: dict[Node, View] = {}  # where the values that exist so far are
        self.sizes: dict[Symbol, View] = {}  # likewise
        self.copies: dict[Buffer, Buffer] = {}  # in the arena, of the caller's buffers as they are now
        # An Ascend kernel has one unit, so a product's sums are stored, and its epilogue is a step of its own.
        epilogues = {} if target.has_device else find_epilogues(graph, target)
        self.rows = {} if target.has_device else find_rows(graph, epilogues)
        self.in_rows = {node for group in self.rows.values() for node in group.nodes}
        self.epilogues = {node: heavy for node, heavy in epilogues.items() if self.in_rows.isdisjoint((node, heavy))}
        self.loops: tuple[Symbol, ...] = ()
        self.guards: Guards = ()
        self._made_here: dict[Node, View | None] = {}  # the copies that a run may skip, with the views that they hide

    def enter(self, loops: tuple[Symbol, ...], guards: Guards) -> None:
        if (loops, guards) == (self.loops, self.guards):
            return
        for node, view in self._made_here.items():
            del self.views[node]
            self.views.update({node: view} if view else {})
        self.loops, self.guards, self._made_here, self.copies = loops, guards, {}, {}

    @property
    def conditions(self) -> tuple[Expr, ...]:
        values = ((self.read(node, ()), is_true) for node, is_true in self.guards)
        return tuple(value if is_true else ~value for value, is_true in values)

    def note(self, node: Node, view: View, becomes: Node | None = None) -> None:
        done = self.stores[-1].steps.stop if self.stores else 0
        self.stores.append(Store(node, view, range(done, len(self.steps)), self.conditions, becomes))

    def copy(self, node: Node, view: View, name: str = "copy") -> None:
        if node.size:
            self.add_loops(name, node, [(view, partial(self.read, node))])
            self.note(node, view)

    def read(self, node: Node, index: Sequence[Index]) -> Expr:
        if isinstance(node.kind, kinds.Coded) and node.kind.is_table:
            return table_element(node, index, self.target)
        return self.views[node].at(index) if node in self.views else element(node, index, self.read)

    def strided(self, node: Node, last_stride: int | None = None) -> View:
        """The node as a view, copied first if it is none or its last axis has a larger stride."""
        index = axes(node.shape)
        view = as_view(self.read(node, index), index)
        if view and (last_stride is None or node.shape[-1] == 1 or 0 < view.strides[-1] <= last_stride):
            return view
        self.copy(node, view := scratch(node.shape, node.dtype))
        if self.loops or self.guards:
            self._made_here.setdefault(node, self.views.get(node))
        self.views[node] = view
        return view

    def store(self, node: Node, view: View) -> None:
        heavy = self.epilogues.get(node, node)
        group = self.rows.get(heavy)
        unit = self.target.scalar_core or self.target if group else unit_for(heavy, self.target)
        site = Site(heavy, unit, self.strided, partial(self.epilogue, node, heavy, view), self.options, self.read)
        reason = "" if unit is self.target else scalar_reason_for_types([FLOAT32 if group else heavy.dtype])
        if group:
            made = attention_nests(group, site) if group.scores else norm_nests(group, view, site)
            self.add_banded(made, node, sum(multiply_accumulates(x) for x in (heavy, group.scores) if x), reason)
        elif kernel := kernel_for(heavy, self.target):
            self.add_kernel(kernel, site, node, view, reason)
        elif is_translation(node, self.target) and (
            nest := translation(node, self.strided(node.operands[0]), view, self.target)
        ):
            self.add_step("lookup", node, [nest], 0, "")
        elif isinstance(node.kind, kinds.Routine):
            self.add_routine(node, node.kind, view)
        elif isinstance(kind := node.kind, kinds.Pad | kinds.Concat):
            fills: list[Fill] = [(part, partial(self.read, x)) for x, part in parts(node, view)]
            if isinstance(kind, kinds.Pad):
                fills += [(slab, lambda _: kind.fill) for slab in border(node, view)]
            self.add_loops(type(kind).__name__.lower(), node, fills, whole=view)
        else:
            fill = view, partial(self.read, node)
            self.add_loops(type(kind).__name__.lower(), node, [fill], multiply_accumulates(node))
        self.views[node] = view
        self.note(node, view)

    def add_kernel(self, kernel: Kernel, site: Site, node: Node, view: View, reason: str) -> None:
        products = multiply_accumulates(site.node)
        if self.target.has_device:
            reason = self.offload(type(node.kind).__name__.lower(), node, [(view, ascend.layer(site))], products)
            if not reason:
                return
        if isinstance(nests := kernel(site), Nest):
            assert nests.kernel
            self.add_step(nests.kernel.name, node, [nests], products, reason)
            if (along := self.row_axis(view)) is not None:
                by_rows = kernel(replace(site, row=(row := axis(node.shape[along]))))
                assert isinstance(by_rows, Nest)
                self.offer_rows([replace(by_rows, row=row)], view.strides[along])
        else:
            self.add_banded(nests, node, products, reason)

    def offload(self, name: str, node: Node, fills: Sequence[Fill], products: int) -> str:
        """Adds the fills as one Ascend kernel, or returns the reason that they must stay on the host."""
        if self.guards:
            return "it is in a branch"
        if isinstance(nests := ascend.kernel_nests(fills), str):
            return nests
        if nests:
            self.add_step(name, node, nests, products, "")
        return ""

    def dense(self, node: Node) -> View:
        """The node without gaps between its elements, copied first if it has any."""
        index = axes(node.shape)
        view = self.views.get(node) or as_view(self.read(node, index), index)
        if not (view and is_dense(view)):
            self.copy(node, view := dense_scratch(node.shape, node.dtype))
        return view

    def add_routine(self, node: Node, kind: kinds.Routine, view: View) -> None:
        operands = [self.dense(x) for x in node.operands]
        result = view if is_dense(view) else dense_scratch(node.shape, node.dtype)
        nest = routine_nest(kind, operands, result, (self.target.scalar_core or self.target).lanes)
        reason = "it is scalar code" if self.target.can_offload else ""
        self.add_step(kind.name.partition("<")[0], node, [nest], 0, reason)
        if result is not view:
            self.note(node, result)
            self.add_loops("copy", node, [(view, result.at)])

    def add_banded(self, made: Banded, node: Node, products: int, reason: str) -> None:
        self.add_step(made.name, node, made.nests, products, reason)
        self.steps[-1] = replace(self.steps[-1], part=made.part, thread=made.thread)

    def epilogue(self, node: Node, heavy: Node, view: View, index: Sequence[Index]) -> tuple[Expr, Expr]:
        result = operand(None, heavy.dtype)

        def read(x: Node, position: Sequence[Index]) -> Expr:
            return result if x is heavy else self.strided(x).at(position)

        return view.at(index), result if node is heavy else element(node, index, read)

    def add_loops(
        self, name: str, node: Node, fills: Sequence[Fill], products: int = 0, whole: View | None = None
    ) -> None:
        """Adds a step of plain loops, or two if a vector unit can do only some of the fills of the `whole`."""
        core, on_host = self.target.scalar_core, ""
        if self.target.has_device and not (on_host := self.offload(name, node, fills, products)):
            return
        kept: list[Nest] = []
        refused: list[tuple[Nest, str]] = []
        for fill in fills:
            if not (nest := loop_nest(*fill, self.target)):
                continue
            if core and (reason := scalar_reason(nest)):
                refused.append((loop_nest(*fill, core) or nest, reason))
            else:
                kept.append(nest)
        if refused:
            self.add_step(name, node, [nest for nest, _ in refused], products, refused[0][1])
        if kept:
            self.add_step(name, node, kept, products, on_host)
            if (along := self.row_axis(whole := whole or fills[0][0])) is not None:
                nests = (loop_nest(*fill, self.target, along) for fill in fills)
                self.offer_rows([nest for nest in nests if nest], whole.strides[along])

    def row_axis(self, view: View) -> int | None:
        """A state is written only after all that reads it, so never in a chain. Nor is a step whose work varies."""
        is_plain = self.has_chains and not (self.loops or self.guards or self.steps[-1].sizes)
        return row_axis(view.shape) if is_plain and view.buffer.space != "state" else None

    def offer_rows(self, nests: Sequence[Nest], pitch: int) -> None:
        rolled = tuple(with_rolled_epilogue(nest, self.target) for nest in nests)
        self.by_rows[len(self.steps) - 1] = ByRows(rolled, pitch)

    def add_step(self, name: str, node: Node, nests: Sequence[Nest], products: int, reason: str) -> None:
        """Adds a step. `reason` is empty, or says why the step runs on the scalar core or the host."""
        unit = self.target.scalar_core if reason and self.target.scalar_core else self.target
        if unit.has_device:
            unit = replace(unit, unit="host" if reason else "cube" if nests[0].is_product else "vector")
        if unit.scalar_core:
            nests = [self.with_inputs_in_arena(nest) for nest in nests]
        nests = [with_rolled_epilogue(nest, unit) for nest in nests]
        fused = postorder([node], lambda x: (y for y in x.operands if y not in self.views))
        sources = tuple(dict.fromkeys(source for x in fused for source in x.sources))
        step = Step(name, sources, node.dtype, node.shape, tuple(nests), unit, products, reason)
        guards = self.conditions
        symbols = frozenset[Symbol]().union(*(x.symbols for x in nests), *(x.symbols for x in guards))
        sizes = tuple((symbol, self.sizes[symbol].at(())) for symbol in sorted(symbols, key=lambda x: x.number))
        trips = math.prod(counter.high + 1 for counter in self.loops if highest(counter.trips or 0) < MAX_TRIPS)
        self.steps.append(replace(step, guards=guards, sizes=sizes, trips=trips))
        for nest in nests:
            self.copies.pop(nest.destination.value, None)

    def with_inputs_in_arena(self, nest: Nest) -> Nest:
        """Copies what a nest reads of the caller's memory into the arena, since HVX loads whole vectors."""
        for e in walk(*(nest.kernel.operands if nest.kernel else ()), nest.value):
            if e.op == "load" and is_caller_owned(buffer := e.value) and buffer not in self.copies:
                whole = Node(kinds.Input(), (), (buffer.size,), buffer.dtype, ())
                copy = scratch(whole.shape, whole.dtype)
                self.add_loops("copy", whole, [(copy, dense(buffer, whole.shape).at)])
                self.copies[buffer] = copy.buffer
        return nest.redirected(self.copies, writes=False)
