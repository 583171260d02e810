"""Turns each stored node into a step."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from crosskern.ir import kinds
from crosskern.ir.define import element
from crosskern.ir.expr import Expr, operand, walk
from crosskern.ir.graph import Graph, Node, Port
from crosskern.ir.index import Index, axes, axis
from crosskern.ir.traversal import postorder
from crosskern.lowering.arena import pack, peaks, plan_arena
from crosskern.lowering.axes import row_axis
from crosskern.lowering.banding import with_chains
from crosskern.lowering.chains import ByRows
from crosskern.lowering.coded import table_element, widened
from crosskern.lowering.contraction import Site
from crosskern.lowering.epilogues import with_rolled_epilogue
from crosskern.lowering.kernels import kernel_for
from crosskern.lowering.lookups import is_translation, translation
from crosskern.lowering.loops import loop_nest
from crosskern.lowering.memory import Buffer, View, as_view, dense, scratch, stored
from crosskern.lowering.operands import fit_operands
from crosskern.lowering.placement import border, find_destinations, find_epilogues, find_inlined, parts
from crosskern.lowering.plan import Nest, Plan, Step, Store
from crosskern.lowering.threads import divided
from crosskern.lowering.units import is_caller_owned, redirect_loads, scalar_reason, scalar_reason_for_types, unit_for
from crosskern.lowering.work import multiply_accumulates
from crosskern.options.switches import DEFAULTS, Options
from crosskern.targets import HVX_BYTES, Target

# A window kernel loads a whole vector from any byte, and LLVM may serve neighbouring loads from one vector more.
_HVX_SLACK = 2 * HVX_BYTES

_Fill: TypeAlias = tuple[View, Callable[[Sequence[Index]], Expr]]  # a place, and the value of each of its elements


def lower(graph: Graph, target: Target, options: Options = DEFAULTS) -> Plan:
    """Lowers a graph to a plan for one target. The graph must have been through `crosskern.passes.optimise`."""
    if not target.platform.has_threads:
        options = replace(options, threads=1)
    if target.is_microcontroller:
        options = replace(options, optimize="size")
    schedule = _Schedule(fit_operands(graph, target, options), target, options)
    steps, chains = with_chains(schedule.steps, schedule.by_rows, target.alignment)
    steps = [step if step.band else divided(step, options.threads) for step in steps]
    scratch_offsets, arena_size = plan_arena(steps, target.alignment, chains)
    (weight_offsets, weights), (state_offsets, state) = pack(steps, "weights", target.alignment), pack(steps, "state")
    if target.has_hvx:
        arena_size, weights = arena_size + _HVX_SLACK, weights + bytes(_HVX_SLACK)
    offsets = scratch_offsets | weight_offsets | state_offsets
    sizes = peaks(steps, chains)
    return Plan(target, tuple(steps), offsets, arena_size, weights, state, *sizes, tuple(schedule.stores), chains)


def _port_views(space: str, ports: Sequence[Port]) -> list[View]:
    nodes = [port.node for port in ports]
    return [dense(Buffer(space, x.dtype, x.size, n), x.shape) for n, x in enumerate(nodes)]  # type: ignore[arg-type]


class _Schedule:
    def __init__(self, graph: Graph, target: Target, options: Options) -> None:
        self.target, self.options = target, options
        self.steps: list[Step] = []
        self.by_rows: dict[int, ByRows] = {}  # the steps that could be part of a chain, in the form that it needs
        self.has_chains = {"auto": target.is_microcontroller, "on": not target.has_hvx, "off": False}[options.banding]
        # Where the values that exist so far are.
        self.views = dict(zip((port.node for port in graph.inputs), _port_views("inputs", graph.inputs), strict=True))
        self.copies: dict[Buffer, Buffer] = {}  # in the arena, of the caller's buffers as they are now
        self.epilogues = find_epilogues(graph, target)
        states = [stored(state.initial, "state") for state in graph.states]
        self.views |= zip((state.node for state in graph.states), states, strict=True)
        self.stores = [Store(node, view, range(0)) for node, view in self.views.items()]
        # A state changes only once everything has read it, so its update waits in the arena.
        updates = [scratch(state.node.shape, state.node.dtype) for state in graph.states]
        results = [*_port_views("outputs", graph.outputs), *updates]
        inlined = find_inlined(graph, self.epilogues, target)
        destinations = find_destinations(graph, results, inlined)
        computed_by_readers = {*inlined, *self.epilogues.values()}
        checks = defaultdict(list)
        for number, check in enumerate(graph.checks):
            checks[check.fails].append(number)
        for node in graph.nodes:
            if isinstance(node.kind, kinds.Const):
                self.views[node] = stored(node.kind.value)
            elif isinstance(node.kind, kinds.Coded):
                self.views[node] = widened(node)
            elif node not in computed_by_readers and node not in self.views:
                self.store(node, destinations.get(node) or scratch(node.shape, node.dtype))
            for number in checks.get(node, [])[:1]:  # the run would end before any other with that condition
                self.add_check(node, number)
        for node, view in zip(graph.results, results, strict=True):
            if node.size:
                self.add_loops("copy", node, [(view, partial(self.read, node))])
                self.note(node, view)
        for state, view, update in zip(graph.states, states, updates, strict=True):
            self.add_loops("keep", state.node, [(view, update.at)])
            self.note(state.update, view)

    def add_check(self, fails: Node, number: int) -> None:
        verdict = scratch(fails.shape, fails.dtype)
        self.add_loops("check", fails, [(verdict, partial(self.read, fails))])
        self.steps[-1] = replace(self.steps[-1], check=number)
        self.note(fails, verdict)

    def note(self, node: Node, view: View) -> None:
        done = self.stores[-1].steps.stop if self.stores else 0
        self.stores.append(Store(node, view, range(done, len(self.steps))))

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
        view = scratch(node.shape, node.dtype)
        self.add_loops("copy", node, [(view, partial(self.read, node))])
        self.views[node] = view
        self.note(node, view)
        return view

    def store(self, node: Node, view: View) -> None:
        heavy = self.epilogues.get(node, node)
        if kernel := kernel_for(heavy, self.target):
            unit = unit_for(heavy, self.target)
            epilogue = partial(self.epilogue, node, heavy, view)
            made = kernel(site := Site(heavy, unit, self.strided, epilogue, self.options))
            reason = "" if unit is self.target else scalar_reason_for_types([heavy.dtype])
            if isinstance(made, Nest):
                assert made.kernel
                self.add_step(made.kernel.name, node, [made], multiply_accumulates(heavy), reason)
                if (along := self.row_axis(view)) is not None:
                    by_rows = kernel(replace(site, row=(row := axis(node.shape[along]))))
                    assert isinstance(by_rows, Nest)
                    self.offer_rows([replace(by_rows, row=row)], view.strides[along])
            else:
                self.add_step(made.name, node, made.nests, multiply_accumulates(heavy), reason)
                self.steps[-1] = replace(self.steps[-1], part=made.part, thread=made.thread)
        elif is_translation(node, self.target) and (
            nest := translation(node, self.strided(node.operands[0]), view, self.target)
        ):
            self.add_step("lookup", node, [nest], 0, "")
        elif isinstance(kind := node.kind, kinds.Pad | kinds.Concat):
            fills: list[_Fill] = [(part, partial(self.read, x)) for x, part in parts(node, view)]
            if isinstance(kind, kinds.Pad):
                fills += [(slab, lambda _: kind.fill) for slab in border(node, view)]
            self.add_loops(type(kind).__name__.lower(), node, fills, whole=view)
        else:
            fill = view, partial(self.read, node)
            self.add_loops(type(kind).__name__.lower(), node, [fill], multiply_accumulates(node))
        self.views[node] = view
        self.note(node, view)

    def epilogue(self, node: Node, heavy: Node, view: View, index: Sequence[Index]) -> tuple[Expr, Expr]:
        result = operand(None, heavy.dtype)

        def read(x: Node, position: Sequence[Index]) -> Expr:
            return result if x is heavy else self.strided(x).at(position)

        return view.at(index), result if node is heavy else element(node, index, read)

    def add_loops(
        self, name: str, node: Node, fills: Sequence[_Fill], products: int = 0, whole: View | None = None
    ) -> None:
        """Adds a step of plain loops, or two if a vector unit can do only some of the fills of the `whole`."""
        core = self.target.scalar_core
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
            self.add_step(name, node, kept, products, "")
            if (along := self.row_axis(whole := whole or fills[0][0])) is not None:
                nests = (loop_nest(*fill, self.target, along) for fill in fills)
                self.offer_rows([nest for nest in nests if nest], whole.strides[along])

    def row_axis(self, view: View) -> int | None:
        """A state is written only after all that reads it, so never in a chain."""
        return row_axis(view.shape) if self.has_chains and view.buffer.space != "state" else None

    def offer_rows(self, nests: Sequence[Nest], pitch: int) -> None:
        rolled = tuple(with_rolled_epilogue(nest, self.target) for nest in nests)
        self.by_rows[len(self.steps) - 1] = ByRows(rolled, pitch)

    def add_step(self, name: str, node: Node, nests: Sequence[Nest], products: int, reason: str) -> None:
        """Adds a step. `reason` is empty, or says why the step runs on the scalar core."""
        unit = self.target.scalar_core if reason and self.target.scalar_core else self.target
        if unit.scalar_core:
            nests = [self.with_inputs_in_arena(nest) for nest in nests]
        nests = [with_rolled_epilogue(nest, unit) for nest in nests]
        fused = postorder([node], lambda x: (y for y in x.operands if y not in self.views))
        sources = tuple(dict.fromkeys(source for x in fused for source in x.sources))
        self.steps.append(Step(name, sources, node.dtype, node.shape, tuple(nests), unit, products, reason))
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
        return redirect_loads(nest, self.copies)
