"""Immutable graphs of tensors with static shapes."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from crosskern.ir import expr
from crosskern.ir.dtypes import Array, DType, Shape, describe
from crosskern.ir.index import Index, as_index
from crosskern.ir.kinds import Input, Kind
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

    kind: Kind
    operands: tuple[Node, ...]
    shape: Shape
    dtype: DType
    sources: tuple[Source, ...] = field(default_factory=current_sources)
    is_static: bool = field(init=False)  # no input reaches it

    def __post_init__(self) -> None:
        static = not isinstance(self.kind, Input) and all(operand.is_static for operand in self.operands)
        object.__setattr__(self, "is_static", static)

    def __repr__(self) -> str:
        return f"<{type(self.kind).__name__} {describe(self.dtype, self.shape)}>"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def at(self, *index: Index | int) -> expr.Expr:
        """One element, for the body of a `Compute`."""
        indices = [as_index(i) for i in index]
        for i, extent in zip(indices, self.shape, strict=True):
            if i.low < 0 or i.high >= extent:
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
    """A tensor that survives between runs. `node` is an Input: it holds `initial`, or the last run's `update`."""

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

    @property
    def results(self) -> tuple[Node, ...]:
        """The outputs, then the states' updates."""
        return (*(port.node for port in self.outputs), *(state.update for state in self.states))

    @property
    def bound(self) -> dict[int, Array]:
        """The bound inputs' values, by position."""
        return {n: port.bound for n, port in enumerate(self.inputs) if port.bound is not None}

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node that the results and the checks need, operands first. A check comes as early as it can."""
        places = {node: n for n, node in enumerate(ancestry(self.results))}
        for node in postorder((check.fails for check in self.checks), lambda x: () if x in places else x.operands):
            places.setdefault(node, max((places.get(x, -1) for x in node.operands), default=-1))
        return tuple(sorted(places, key=places.__getitem__))

    @cached_property
    def consumers(self) -> dict[Node, list[Node | None]]:
        """The distinct readers of each node; None stands for the caller."""
        consumers: dict[Node, list[Node | None]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                consumers[operand].append(node)
        for node in (*self.results, *(check.fails for check in self.checks)):
            consumers[node].append(None)
        return consumers

    def only_consumer(self, node: Node) -> Node | None:
        first, *others = self.consumers[node]
        return None if others else first

    def checks_with(self, replacements: dict[Node, Node]) -> tuple[Check, ...]:
        return tuple(replace(check, fails=replacements[check.fails]) for check in self.checks)


def side_by_side(graphs: Sequence[Graph]) -> Graph:
    """One graph with the inputs, outputs, states and checks of all."""
    return Graph(*(tuple(x for graph in graphs for x in getattr(graph, part.name)) for part in fields(Graph)))


def ancestry(nodes: Iterable[Node]) -> Iterator[Node]:
    return postorder(nodes, lambda node: node.operands)


def between(node: Node, known: Container[Node]) -> list[Node]:
    """The nodes that it takes to get from the known ones to this one, and the known ones that they read."""
    return list(postorder([node], lambda x: () if x in known or x.is_static else x.operands))
