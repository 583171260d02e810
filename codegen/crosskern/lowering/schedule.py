"""Puts a graph's nodes in order as steps, with its loops, branches, checks and states, and makes a plan of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Literal

from crosskern.ir import kinds
from crosskern.ir.dtypes import BOOL, INT32, INT64, Shape
from crosskern.ir.expr import Expr, cast, const, operand
from crosskern.ir.graph import Graph, Node, State, loop_parts
from crosskern.ir.sizes import Symbol, bounds, highest, lowest, symbols_of
from crosskern.ir.traversal import postorder
from crosskern.lowering.arena import pack, peaks, plan_arena, plan_state
from crosskern.lowering.banding import with_chains
from crosskern.lowering.coded import widened
from crosskern.lowering.control import by_loop, find_guards
from crosskern.lowering.in_place import Update, in_place
from crosskern.lowering.memory import Buffer, View, dense, scratch, stored
from crosskern.lowering.operands import fit_operands
from crosskern.lowering.placement import find_destinations, find_inlined, row_of, stacks
from crosskern.lowering.plan import Plan, Store, redirected
from crosskern.lowering.steps import Steps
from crosskern.lowering.threads import divided
from crosskern.ops.functions import clip
from crosskern.options.switches import DEFAULTS, Options
from crosskern.targets import HVX_BYTES, Target

# A window kernel loads a whole vector from any byte, and LLVM may serve neighbouring loads from one vector more.
_HVX_SLACK = 2 * HVX_BYTES


def lower(graph: Graph, target: Target, options: Options = DEFAULTS) -> Plan:
    """Lowers a graph to a plan for one target. The graph must have been through `crosskern.passes.optimise`."""
    if not target.platform.has_threads:
        options = replace(options, threads=1)
    if target.is_microcontroller:
        options = replace(options, optimize="size")
    schedule = _Schedule(fit_operands(graph, target, options), target, options)
    steps, chains = with_chains(schedule.steps, schedule.by_rows, target.alignment)
    steps = [step if step.band else divided(step, options.threads) for step in steps]
    arena_offsets, arena_size = plan_arena(steps, target.alignment, chains)
    weight_offsets, weights = pack(steps, target.alignment)
    state_offsets, state, cleared_size, state_size = plan_state([view.buffer for view in schedule.states])
    if target.has_hvx:
        arena_size, weights = arena_size + _HVX_SLACK, weights + bytes(_HVX_SLACK)
    offsets = arena_offsets | weight_offsets | state_offsets
    plan = Plan(
        target, tuple(steps), offsets, arena_size, weights, state, *peaks(steps, chains), tuple(schedule.stores)
    )
    return replace(plan, chains=chains, state_size=state_size, cleared_size=cleared_size, sizes=schedule.sizes)


def _port_views(space: Literal["inputs", "outputs"], nodes: Sequence[Node], extents: int, first: int) -> list[View]:
    """The caller's tensors, and then the open extents. Those are one more tensor, in which they start at `first`."""
    dims = Buffer(space, INT64, first + extents, len(nodes))
    tensors = (dense(Buffer(space, x.dtype, x.capacity, n), x.shape) for n, x in enumerate(nodes))
    return [*map(_without_idle_strides, tensors), *(View(dims, first + n, (), ()) for n in range(extents))]


def _without_idle_strides(view: View) -> View:
    """An open stride keeps kernels from a view, even along an axis of one element."""
    pairs = zip(view.shape, view.strides, strict=True)
    return replace(view, strides=tuple(highest(stride) if n == 1 else stride for n, stride in pairs))


def _state_view(state: State, graph: Graph) -> View:
    """An update that data lengthens may be written before the check that it fits, so it needs room for all of that."""
    if not state.node.symbols:
        return stored(state.initial, "state")
    is_checked_first = all(graph.source_of(symbol) in graph.of_sizes for symbol in symbols_of(state.update.shape))
    most = bounds(state.node.shape)
    room = scratch(most if is_checked_first else tuple(map(max, most, bounds(state.update.shape))), state.node.dtype)
    return replace(room, buffer=replace(room.buffer, space="state"), shape=state.node.shape)


def _twin(view: View, shape: Shape) -> View:
    """Another buffer of the arena, with the same layout."""
    return View(Buffer("arena", view.buffer.dtype, view.buffer.size), 0, shape, view.strides)


class _Schedule(Steps):
    def __init__(self, graph: Graph, target: Target, options: Options) -> None:
        super().__init__(graph, target, options)
        self._graph, self._bodies, self._guards_of = graph, by_loop(graph), find_guards(graph)
        self._updates: list[Update] = []
        self._checks: dict[Node, int] = {}  # the run would end before any other with the same condition
        for number, check in enumerate(graph.checks):
            self._checks.setdefault(check.fails, number)
        self._symbols: dict[Node, list[Symbol]] = defaultdict(list)
        for symbol in graph.symbols:
            self._symbols[graph.source_of(symbol)].append(symbol)
        inputs, outputs = ([port.node for port in ports] for ports in (graph.inputs, graph.outputs))
        self.states = [_state_view(state, graph) for state in graph.states]
        given = *inputs, *(node for _, node in graph.given), *(state.node for state in graph.states)
        self.views |= zip(given, (*_port_views("inputs", inputs, len(graph.given), 0), *self.states), strict=True)
        for node in given:
            self.note(node, self.views[node])
        # A state changes only once everything has read it, so its update waits in the arena.
        updates = [_twin(view, state.update.shape) for state, view in zip(graph.states, self.states, strict=True)]
        results = [*_port_views("outputs", outputs, len(graph.told), len(graph.given)), *updates]
        inlined = (find_inlined(graph, self.epilogues, target) - self.rows.keys()) | self.in_rows
        self._destinations = find_destinations(graph, results, inlined)
        self._computed_by_readers = {*inlined, *self.epilogues.values()}

        self._add_body(())
        self.enter((), ())
        for node, view in zip(graph.results, results, strict=True):
            self.copy(node, view)
        for state, view, update in zip(graph.states, self.states, updates, strict=True):
            appends = isinstance(state.update.kind, kinds.Concat) and state.update.operands[0] is state.node
            self._keep(state.update, update, view, appends=appends)
        self._merge_updates()

    def _add_body(self, loops: tuple[Symbol, ...]) -> None:
        for node in self._bodies[loops[-1] if loops else None]:
            if isinstance(node.kind, kinds.Const):
                self.views[node] = stored(node.kind.value)
            elif isinstance(node.kind, kinds.Coded):
                self.views[node] = widened(node)
            elif not (node in self._computed_by_readers or isinstance(node.kind, kinds.Carried)):
                self.enter(loops, self._guards_of[node])
                self._add(node)
            if node in self._checks or node in self._symbols:
                self.enter(loops, ())
            if node in self._checks:
                self.copy(node, scratch((), BOOL), "check")
                self.steps[-1] = replace(self.steps[-1], check=self._checks[node])
            for symbol in self._symbols.get(node, ()):
                self._add_size(symbol, node)

    def _add(self, node: Node) -> None:
        match node.kind:
            case kinds.Input() if self._needs_copy(node):
                self.enter((), ())
                self.copy(node, view := scratch(node.shape, node.dtype))
                self.views[node] = view
            case kinds.Input():
                pass
            case kinds.Loop(counter):
                self._add_loop(node, counter)
            case kinds.Result(position):
                carried = loop_parts(node.operands[0])[0]
                view = self.views[carried[position]] if position < len(carried) else self._destinations[node]
                self.views[node] = replace(view, shape=node.shape)
                self.note(node, self.views[node])
            case kinds.Branch():
                view, (condition, *sides) = self._place(node), node.operands
                outer = self.guards
                for side, is_true in zip(sides, (True, False), strict=True):
                    self.enter(self.loops, (*outer, (condition, is_true)))
                    self.copy(side, replace(view, shape=side.shape), "branch")
                self.enter(self.loops, outer)
                self.views[node] = view
                self.note(node, view)
            case _:
                self.store(node, self._place(node))

    def _place(self, node: Node) -> View:
        return self._destinations.get(node) or scratch(node.shape, node.dtype)

    def _needs_copy(self, x: Node) -> bool:
        """Whether an input may be read beyond its end: by HVX, or at a clamped index when it is empty."""
        if self.views[x].buffer.space != "inputs" or not x.shape:
            return False
        if self.target.has_hvx and (x.symbols or len(self._bodies) > 1):
            return True
        readers = postorder(
            [x], lambda y: filter(None, self._graph.consumers[y]) if y is x or y in self._computed_by_readers else ()
        )
        return bool(x.symbols) and lowest(x.size) < 1 and any(isinstance(y.kind, kinds.Compute) for y in readers)

    def _add_size(self, symbol: Symbol, source: Node) -> None:
        """Its value is clipped to its bounds, so no address can leave a buffer."""
        value = cast(clip(cast(operand(0, source.dtype), INT64), symbol.low, symbol.high), INT32)
        self.copy(
            Node(kinds.Elementwise(value), (source,), (), INT32, source.sources), view := scratch((), INT32), "size"
        )
        self.sizes[symbol] = view

    def _add_loop(self, loop: Node, counter: Symbol) -> None:
        (most, goes_on), (carried, updates, _) = loop.operands[:2], loop_parts(loop)
        outer, guards = self.loops, self.guards
        for x in carried:
            self.views[x] = view = _twin(self._destinations[x], x.shape)
            self.copy(x.operands[0], replace(view, shape=x.operands[0].shape))
            self.note(x.operands[0], replace(view, shape=x.operands[0].shape), x)
        count, verdict = scratch((), INT32), scratch((), BOOL)
        self.views[loop] = self.sizes[counter] = count

        def decide(name: str, trips: Expr) -> None:
            asks = count.at(()) < self.read(most, ())
            asks = asks if goes_on.is_static else asks & self.read(goes_on, ())
            self.add_loops(name, loop, [(count, lambda _: trips), (verdict, lambda _: asks)])
            self.steps[-1] = replace(self.steps[-1], goes_on=verdict.buffer, sources=loop.sources)
            self.note(loop, count)

        if guards:
            self.enter(outer, ())
            self.add_loops("skip", loop, [(verdict, lambda _: const(False, BOOL))])
            self.note(loop, count)
            self.enter(outer, guards)
        decide("enter", const(0, INT32))
        self._add_body(inside := (*outer, counter))
        self.enter(inside, ())
        for row, stack in stacks(loop, self._graph):
            self.copy(row, row_of(self._destinations[stack], counter))
        changing = [(x, update) for x, update in zip(carried, updates, strict=True) if update is not x]
        for x, update in changing:
            self.copy(update, self._destinations[x])
        for x, update in changing:
            self._keep(update, self._destinations[x], self.views[x], x)
        decide("repeat", count.at(()) + 1)
        self.enter(outer, guards)

    def _keep(self, update: Node, new: View, old: View, becomes: Node | None = None, appends: bool = False) -> None:
        if update.size:
            self.add_loops("keep", update, [(place := replace(old, shape=new.shape), new.at)])
            self.by_rows.pop(len(self.steps) - 1, None)
            self._updates.append(Update(new.buffer, old.buffer, len(self.steps) - 1, appends))
            self.note(update, place, becomes)

    def _merge_updates(self) -> None:
        steps, merged = in_place(self.steps, self._updates)
        numbers = [*accumulate((bool(step.nests) for step in steps), initial=0)]

        def moved(store: Store) -> Store:
            view = replace(store.view, buffer=merged.get(store.view.buffer, store.view.buffer))
            guards = tuple(redirected(guard, merged) for guard in store.guards)
            return replace(
                store, view=view, steps=range(numbers[store.steps.start], numbers[store.steps.stop]), guards=guards
            )

        if merged:
            self.by_rows = {numbers[n]: rows for n, rows in self.by_rows.items() if steps[n] is self.steps[n]}
            self.steps, self.stores = [step for step in steps if step.nests], [*map(moved, self.stores)]
