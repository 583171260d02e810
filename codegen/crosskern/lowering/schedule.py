"""Turns each stored node into a step."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from crosskern.ir import kinds
from crosskern.ir.define import element
from crosskern.ir.expr import Expr, operand
from crosskern.ir.graph import Graph, Node, Port
from crosskern.ir.index import Index, axes
from crosskern.ir.traversal import postorder
from crosskern.lowering.arena import pack, plan_arena
from crosskern.lowering.contraction import Site
from crosskern.lowering.kernels import kernel_for
from crosskern.lowering.loops import loop_nest
from crosskern.lowering.memory import Buffer, View, as_view, dense, scratch, stored
from crosskern.lowering.operands import fit_operands
from crosskern.lowering.placement import border, find_epilogues, find_homes, find_inlined, parts
from crosskern.lowering.plan import Nest, Plan, Step
from crosskern.targets import Target


def lower(graph: Graph, target: Target) -> Plan:
    """The graph must have been through `crosskern.passes.optimise`."""
    steps = _Schedule(fit_operands(graph, target), target).steps
    scratch_offsets, arena_size = plan_arena(steps)
    (weight_offsets, weights), (state_offsets, state) = pack(steps, "weights"), pack(steps, "state")
    return Plan(target, tuple(steps), scratch_offsets | weight_offsets | state_offsets, arena_size, weights, state)


def _port_views(space: str, ports: Sequence[Port]) -> list[View]:
    nodes = [port.node for port in ports]
    return [dense(Buffer(space, x.dtype, x.size, n), x.shape) for n, x in enumerate(nodes)]  # type: ignore[arg-type]


class _Schedule:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.target = target
        self.steps: list[Step] = []
        # Where the values that exist so far are.
        self.views = dict(zip((port.node for port in graph.inputs), _port_views("inputs", graph.inputs), strict=True))
        self.epilogues = find_epilogues(graph, target)
        states = [stored(state.initial, "state") for state in graph.states]
        self.views |= zip((state.node for state in graph.states), states, strict=True)
        # A state changes only once everything has read it, so its update waits in the arena.
        updates = [scratch(state.node.shape, state.node.dtype) for state in graph.states]
        results = [*_port_views("outputs", graph.outputs), *updates]
        inlined = find_inlined(graph, self.epilogues, target)
        homes = find_homes(graph, results, inlined)
        computed_by_readers = {*inlined, *self.epilogues.values()}
        for node in graph.nodes:
            if isinstance(node.kind, kinds.Const):
                self.views[node] = stored(node.kind.value)
            elif node not in computed_by_readers and node not in self.views:
                self.store(node, homes.get(node) or scratch(node.shape, node.dtype))
        for node, view in zip(graph.results, results, strict=True):
            if node.size:
                self.add_step("copy", node, [self.loops(view, partial(self.read, node))])
        for state, view, update in zip(graph.states, states, updates, strict=True):
            self.add_step("keep", state.node, [self.loops(view, update.at)])

    def read(self, node: Node, index: Sequence[Index]) -> Expr:
        return self.views[node].at(index) if node in self.views else element(node, index, self.read)

    def strided(self, node: Node, last_stride: int | None = None) -> View:
        """The node as a view, copied first if it is none or its last axis has a larger stride."""
        index = axes(node.shape)
        view = as_view(self.read(node, index), index)
        if view and (last_stride is None or node.shape[-1] == 1 or 0 < view.strides[-1] <= last_stride):
            return view
        view = scratch(node.shape, node.dtype)
        self.add_step("copy", node, [self.loops(view, partial(self.read, node))])
        self.views[node] = view
        return view

    def store(self, node: Node, view: View) -> None:
        heavy = self.epilogues.get(node, node)
        if kernel := kernel_for(heavy, self.target):
            nest = kernel(Site(heavy, self.target, self.strided, partial(self.epilogue, node, heavy, view)))
            assert nest.kernel
            self.add_step(nest.kernel.name, node, [nest])
        elif isinstance(kind := node.kind, kinds.Pad | kinds.Concat):
            nests = [self.loops(part, partial(self.read, x)) for x, part in parts(node, view)]
            if isinstance(kind, kinds.Pad):
                nests += [self.loops(slab, lambda _: kind.fill) for slab in border(node, view)]
            self.add_step(type(kind).__name__.lower(), node, nests)
        else:
            self.add_step(type(kind).__name__.lower(), node, [self.loops(view, partial(self.read, node))])
        self.views[node] = view

    def epilogue(self, node: Node, heavy: Node, view: View, index: Sequence[Index]) -> tuple[Expr, Expr]:
        result = operand(None, heavy.dtype)

        def read(x: Node, position: Sequence[Index]) -> Expr:
            return result if x is heavy else self.strided(x).at(position)

        return view.at(index), result if node is heavy else element(node, index, read)

    def loops(self, view: View, value: Callable[[Sequence[Index]], Expr]) -> Nest | None:
        return loop_nest(view, value, self.target)

    def add_step(self, name: str, node: Node, nests: Iterable[Nest | None]) -> None:
        if work := tuple(nest for nest in nests if nest):
            fused = postorder([node], lambda x: (y for y in x.operands if y not in self.views))
            sources = tuple(dict.fromkeys(source for x in fused for source in x.sources))
            self.steps.append(Step(name, sources, node.dtype, node.shape, work))
