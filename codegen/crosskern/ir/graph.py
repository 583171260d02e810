"""Immutable graphs of tensors, whose extents are numbers or open sizes."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from crosskern.ir import expr, kinds
from crosskern.ir.c_calls import CCall
from crosskern.ir.dtypes import Array, DType, Shape, describe
from crosskern.ir.index import Index, as_index
from crosskern.ir.sizes import Size, Symbol, bounds, highest, symbols_of
from crosskern.ir.traversal import postorder


@dataclass(frozen=True)
class Source:
    """A layer of the source model."""

    layer: str
    op: str
    tensor: str  # its first output


_sources: ContextVar[tuple[Source, ...]] = ContextVar("sources", default=())


@contextmanager
def standing_for(sources: Iterable[Source]) -> Iterator[None]:
    """Records these layers as the sources of every node that is made inside the context."""
    token = _sources.set(tuple(dict.fromkeys(sources)))
    try:
        yield
    finally:
        _sources.reset(token)


def current_sources() -> tuple[Source, ...]:
    return _sources.get()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A tensor, and how it is computed."""

    kind: kinds.Kind
    operands: tuple[Node, ...]
    shape: Shape
    dtype: DType
    sources: tuple[Source, ...] = field(default_factory=current_sources)
    symbols: frozenset[Symbol] = field(init=False)  # that its shape and its kind use
    loops: frozenset[Symbol] = field(init=False)  # the counters of those in which it varies
    is_static: bool = field(init=False)  # it has one value, which can be found when the code is generated
    is_data: bool = field(init=False)  # it depends on more than constants and open sizes

    def __post_init__(self) -> None:
        kind, symbols = self.kind, symbols_of(self.shape)
        if isinstance(kind, kinds.Elementwise | kinds.Compute):
            symbols |= kind.body.symbols
        elif isinstance(kind, kinds.Slice | kinds.Pad):
            symbols |= symbols_of(kind.starts)
        elif isinstance(kind, kinds.Routine):
            symbols |= symbols_of(kind.sizes)
        elif isinstance(kind, kinds.Carried):
            symbols |= {kind.counter}
        loops = frozenset[Symbol]().union(*(x.loops for x in self.operands), *(symbol.loops for symbol in symbols))
        is_run = isinstance(kind, kinds.Input | kinds.Carried | kinds.Loop | CCall)  # only a run has its value
        is_data = is_run or any(x.is_data for x in self.operands)
        derived = {
            "symbols": symbols,
            "loops": loops - {kind.counter} if isinstance(kind, kinds.Loop) else loops,
            "is_static": not (is_data or symbols) and all(x.is_static for x in self.operands),
            "is_data": is_data,
        }
        vars(self).update(derived)

    @property
    def home(self) -> Symbol | None:
        """The counter of the innermost loop in which it is computed."""
        return max(self.loops, key=lambda counter: counter.number, default=None)

    def __repr__(self) -> str:
        return f"<{type(self.kind).__name__} {describe(self.dtype, self.shape)}>"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def capacity(self) -> int:
        """The most elements that it can have."""
        return math.prod(bounds(self.shape))

    def at(self, *index: Index | int) -> expr.Expr:
        """One element, for the body of a `Compute`."""
        indices = [as_index(i) for i in index]
        for i, extent in zip(indices, self.shape, strict=True):
            if not i.symbols and (i.low < 0 or i.high >= highest(extent)):
                raise IndexError(f"indices {i.low} to {i.high} leave an axis of {self}")
        return expr.load(self, self.dtype, indices)

    def with_operands(self, operands: Iterable[Node]) -> Node:
        operands = tuple(operands)
        return self if operands == self.operands else replace(self, operands=operands)


@dataclass(frozen=True)
class Port:
    """An input or output of a graph. A quantised one stands for `(value - zero_point) * scale`.

    The graph does not read a `bound` input: it was made for that value, and is wrong for any other.
    """

    name: str
    node: Node
    scale: float = 0.0
    zero_point: int = 0
    bound: Array | None = field(default=None, compare=False)


@dataclass(frozen=True, eq=False)
class State:
    """A tensor that survives between runs. `node` is an Input: it holds `initial`, or the last run's `update`.

    If its shape is open, it starts empty and grows. Its length is then another state, and until that changes, the
    elements of `update` that lie beyond it are no part of the state.
    """

    node: Node
    update: Node
    initial: Array


@dataclass(frozen=True)
class Check:
    """A run ends with an error, and leaves the state as it was, if the boolean scalar `fails` is true."""

    fails: Node
    message: str  # it names the layer


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    states: tuple[State, ...] = ()
    checks: tuple[Check, ...] = ()
    given: tuple[tuple[Size, Node], ...] = ()  # for each open extent of the inputs, the scalar Input that states it
    told: tuple[tuple[Size, Node], ...] = ()  # for each other one of the outputs, the scalar that the caller gets
    lengths: tuple[tuple[Symbol, Node], ...] = ()  # what the passes have made of the symbols' sources

    @property
    def results(self) -> tuple[Node, ...]:
        """The outputs, then their open extents, then the states' updates."""
        outputs = (port.node for port in self.outputs)
        return *outputs, *(node for _, node in self.told), *(state.update for state in self.states)

    @cached_property
    def _sources(self) -> dict[Symbol, Node]:
        return dict(self.lengths)

    def source_of(self, symbol: Symbol) -> Node:
        return self._sources.get(symbol, symbol.source)

    def needs(self, node: Node) -> tuple[Node, ...]:
        return needs(node, self._sources)

    @property
    def bound(self) -> dict[int, Array]:
        """The bound inputs' values, by position."""
        return {n: port.bound for n, port in enumerate(self.inputs) if port.bound is not None}

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node that the results and the checks need, operands first. A check comes as early as it can."""
        # A state can be written in place only after the last check.
        roots = *(check.fails for check in self.checks if self.states), *self.results
        places = {node: n for n, node in enumerate(postorder(roots, self.needs))}
        for node in postorder((check.fails for check in self.checks), lambda x: () if x in places else self.needs(x)):
            places.setdefault(node, max((places.get(x, -1) for x in self.needs(node)), default=-1))
        return tuple(sorted(places, key=lambda node: (node not in self.of_sizes, places[node])))

    @cached_property
    def places(self) -> dict[Node, int]:
        """Each node's position in `nodes`."""
        return {node: n for n, node in enumerate(self.nodes)}

    @cached_property
    def of_sizes(self) -> set[Node]:
        """The scalars that follow from the sizes of the inputs and states. They come first, and so do their checks."""
        found = {node for _, node in self.given}
        found.update(symbol.source for state in self.states for symbol in state.node.symbols)
        for node in postorder((*self.results, *(check.fails for check in self.checks)), self.needs) if found else ():
            own = [x for x in self.needs(node) if not isinstance(x.kind, kinds.Const)]
            if own and not (node.loops or node.shape) and found.issuperset(own):
                found.update((node, *node.operands))
        return found

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The dimensions and lengths that its nodes use."""
        used = frozenset[Symbol]().union(*(node.symbols for node in self.nodes))
        return tuple(sorted((symbol for symbol in used if symbol.source), key=lambda symbol: symbol.number))

    @cached_property
    def consumers(self) -> dict[Node, list[Node | None]]:
        """The distinct readers of each node; None stands for the caller, and for the users of a length."""
        consumers: dict[Node, list[Node | None]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                consumers[operand].append(node)
        for node in (*self.results, *(check.fails for check in self.checks), *map(self.source_of, self.symbols)):
            consumers[node].append(None)
        return consumers

    def only_consumer(self, node: Node) -> Node | None:
        first, *others = self.consumers[node]
        return None if others else first

    def resumed(self, values: Sequence[Array]) -> Graph:
        """The graph whose states start with these values."""
        return replace(self, states=tuple(replace(x, initial=y) for x, y in zip(self.states, values, strict=True)))

    def replaced(self, nodes: Mapping[Node, Node]) -> Graph:
        """The graph in which these nodes stand for its results, its checks and the sources of its symbols."""
        return replace(
            self,
            outputs=tuple(replace(port, node=nodes[port.node]) for port in self.outputs),
            states=tuple(replace(state, update=nodes[state.update]) for state in self.states),
            checks=tuple(replace(check, fails=nodes[check.fails]) for check in self.checks),
            told=tuple((size, nodes[node]) for size, node in self.told),
            lengths=tuple((symbol, nodes[self.source_of(symbol)]) for symbol in self.symbols),
        )


def side_by_side(graphs: Sequence[Graph]) -> Graph:
    """One graph with the inputs, outputs, states and checks of all."""
    return Graph(*(tuple(x for graph in graphs for x in getattr(graph, part.name)) for part in fields(Graph)))


def needs(node: Node, sources: Mapping[Symbol, Node | None] | None = None) -> tuple[Node, ...]:
    """What must be computed before a node: its operands, and its symbols' sources unless those are given as None."""
    if not node.symbols:
        return node.operands
    symbols = sorted((symbol for symbol in node.symbols if symbol.source), key=lambda symbol: symbol.number)
    lengths = filter(None, ((sources or {}).get(symbol, symbol.source) for symbol in symbols))
    # What only a side of a branch needs must follow its condition.
    return (*node.operands, *lengths) if isinstance(node.kind, kinds.Branch) else (*lengths, *node.operands)


def ancestry(nodes: Iterable[Node]) -> Iterator[Node]:
    return postorder(nodes, needs)


def loop_parts(loop: Node) -> tuple[tuple[Node, ...], ...]:
    """A loop's `Carried` nodes, their updates, and its rows."""
    assert isinstance(loop.kind, kinds.Loop)
    rest, count = loop.operands[2:], loop.kind.carried
    return rest[:count], rest[count : 2 * count], rest[2 * count :]


def between(node: Node, known: Container[Node]) -> list[Node]:
    """The nodes that it takes to get from the known ones to this one, and the known ones that they read."""
    return list(postorder([node], lambda x: () if x in known or x.is_static else x.operands))
