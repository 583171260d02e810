"""Which nodes are stored, and where.

A tensor that is concatenated, padded or returned is computed straight into its place in the larger tensor or the
caller's buffer. So padding costs only its border, and no kernel has code for edges.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from crosskern.ir import kinds
from crosskern.ir.expr import walk
from crosskern.ir.graph import Graph, Node, loop_parts
from crosskern.ir.sizes import Symbol, bounds, is_open, size_of, symbols_of
from crosskern.lowering.kernels import kernel_for
from crosskern.lowering.lookups import is_translation
from crosskern.lowering.loops import has_vector_form
from crosskern.lowering.memory import View, scratch
from crosskern.lowering.units import scalar_reason_for_types, unit_for
from crosskern.targets import Target

_MAX_INLINE_DEPTH = 16


def find_epilogues(graph: Graph, target: Target) -> dict[Node, Node]:
    """For each elementwise node that a kernel can compute on its way out, that kernel's node."""
    epilogues = {}
    for node in graph.nodes:
        after = graph.only_consumer(node)
        if not (
            after
            and isinstance(after.kind, kinds.Elementwise)
            and (after.shape, after.home) == (node.shape, node.home)
            and kernel_for(node, target)
        ):
            continue
        body = list(walk(after.kind.body))
        # What a vector unit cannot finish, the scalar core does in a step of its own.
        changes_unit = unit_for(node, target).scalar_core and scalar_reason_for_types(e.dtype for e in body)
        if all(map(has_vector_form, body)) and not changes_unit:
            epilogues[after] = node
    return epilogues


def find_inlined(graph: Graph, epilogues: dict[Node, Node], target: Target) -> set[Node]:
    """The nodes that their readers compute: views, and values of which each element is read once."""
    read_once: set[Node] = set()
    for node in reversed(graph.nodes):
        reader = graph.only_consumer(node)
        if not reader:
            is_read_once = isinstance(node.kind, kinds.View) and graph.consumers[node] == [None]
        elif reader.home is not node.home:
            is_read_once = False
        elif isinstance(reader.kind, kinds.View):
            is_read_once = reader in read_once
        elif isinstance(reader.kind, kinds.Elementwise):
            is_read_once = reader.size == node.size and not isinstance(node.kind, kinds.Elementwise)
        elif kernel_for(reader, target):  # it reads a copy, if it cannot read the view in place
            is_read_once = isinstance(node.kind, kinds.View)
        else:
            is_read_once = isinstance(reader.kind, kinds.Reduce | kinds.Concat | kinds.Pad)
        if is_read_once:
            read_once.add(node)
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        is_cheap = isinstance(node.kind, kinds.Elementwise | kinds.Compute) and node in read_once
        is_cheap = (is_cheap and not is_translation(node, target)) or isinstance(node.kind, kinds.Sizes)
        depth = 1 + max((depths.get(x, 0) for x in node.operands), default=0)
        if (is_cheap or isinstance(node.kind, kinds.View)) and node not in epilogues and depth <= _MAX_INLINE_DEPTH:
            depths[node] = depth
    return set(depths)


def find_destinations(graph: Graph, results: Sequence[View], inlined: set[Node]) -> dict[Node, View]:
    """Finds the nodes that can be computed in place, in a result or a larger tensor. A second place gets a copy.

    For what a loop carries, it gives the place of the update.
    """
    destinations: dict[Node, View] = {}
    places = graph.places

    def offer(node: Node, view: View | None, home: Symbol | None) -> None:
        while view and node in inlined and isinstance(node.kind, kinds.Reshape):
            (node,) = node.operands
            view = view.reshaped(node.shape)
        if not view or node in inlined or node.home is not home or isinstance(node.kind, kinds.Carried):
            return
        writer = node.operands[0] if isinstance(node.kind, kinds.Result) else node
        lengths = (graph.source_of(symbol) for symbol in symbols_of([view.offset]) if symbol.source)
        if not is_open(*view.strides) and all(places.get(x, len(places)) < places[writer] for x in lengths):
            destinations.setdefault(node, view)

    for node, view in zip(graph.results, results, strict=True):
        if node.size:
            offer(node, view, None)
    for node in reversed(graph.nodes):
        if isinstance(node.kind, kinds.Concat | kinds.Pad):
            for operand, part in parts(node, destinations.setdefault(node, scratch(node.shape, node.dtype))):
                offer(operand, part, node.home)
        elif isinstance(node.kind, kinds.Loop):
            for x, update in zip(*loop_parts(node)[:2], strict=True):
                room = scratch(
                    tuple(map(max, bounds(x.shape), bounds(update.shape), bounds(x.operands[0].shape))), x.dtype
                )
                destinations[x] = replace(room, shape=update.shape)
                offer(update, destinations[x], node.kind.counter)
            for row, stack in stacks(node, graph):
                whole = destinations.setdefault(stack, scratch(stack.shape, stack.dtype))
                offer(row, row_of(whole, node.kind.counter), node.kind.counter)
    return destinations


def stacks(loop: Node, graph: Graph) -> list[tuple[Node, Node]]:
    """Each row of a loop that is read, with the result that stacks it."""
    carried, _, rows = loop_parts(loop)
    results = (
        (x, x.kind.position - len(carried)) for x in graph.consumers[loop] if x and isinstance(x.kind, kinds.Result)
    )
    return [(rows[n], x) for x, n in results if n >= 0]


def row_of(stack: View, counter: Symbol) -> View:
    return View(stack.buffer, stack.offset + size_of(counter) * stack.strides[0], stack.shape[1:], stack.strides[1:])


def parts(node: Node, whole: View) -> Iterator[tuple[Node, View]]:
    """The operands of a Pad or a Concat, each with its part of the whole."""
    if isinstance(node.kind, kinds.Pad):
        yield node.operands[0], whole.part(node.kind.starts, node.operands[0].shape)
    elif isinstance(node.kind, kinds.Concat):
        joined = node.kind.axis
        for x, start in zip(
            node.operands, accumulate((x.shape[joined] for x in node.operands), initial=0), strict=False
        ):
            yield x, whole.part(tuple(start if a == joined else 0 for a in range(node.rank)), x.shape)


def border(node: Node, whole: View) -> Iterator[View]:
    """Slabs that together cover what a Pad adds."""
    assert isinstance(node.kind, kinds.Pad)
    starts, inner = node.kind.starts, node.operands[0].shape
    for a, extent in enumerate(node.shape):
        for low, high in ((0, starts[a]), (starts[a] + inner[a], extent)):
            if low != high:
                corner = (*starts[:a], low, *[0] * (node.rank - a - 1))
                yield whole.part(corner, (*inner[:a], high - low, *node.shape[a + 1 :]))
