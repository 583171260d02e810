"""Splits a graph into stretches: for each tensor of the model, the nodes that compute it from earlier tensors."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from crosskern.ir import kinds
from crosskern.ir.graph import Graph, Node, needs
from crosskern.ir.sizes import Symbol
from crosskern.ir.traversal import postorder
from crosskern.sensitivity.bounds import operations
from crosskern.sensitivity.noise import has_rounding_error, is_continuous, is_inexact

# Most operators that compare inside, such as LeakyRelu, are continuous. These are not.
_WITH_STEPS = re.compile(r"\b(sign|sgn|hardmax|heaviside)|threshold|shrink", re.IGNORECASE)


@dataclass(frozen=True)
class Stretch:
    node: Node
    names: tuple[str, ...]  # the model's, for that node
    sources: tuple[Node, ...]  # the inputs, states and earlier tensors that it reads
    constants: tuple[Node, ...]
    is_exact: bool  # all correct implementations agree to the bit, as long as nothing flips before it
    rounds: bool  # it has a quantiser, a comparison or the like, so that a value on a boundary may flip
    hides_flips: bool  # a product mixes its rounded values, so that a flip moves many of its results a little
    ranks: bool  # it orders floats, so that two nearly equal ones may change places
    has_product: bool
    is_extreme: bool  # it only picks the largest or the least values
    has_inexact_part: bool  # between its sources and its result
    is_elementwise: bool
    is_view: bool

    @property
    def may_flip(self) -> bool:
        return self.rounds and not self.is_exact

    @property
    def drifts(self) -> bool:
        """Whether it differs in its last bits even when every flip has been undone."""
        return is_continuous(self.node.dtype) and not (self.is_exact or self.hides_flips)


def stretches(graph: Graph, tensors: Mapping[str, Node]) -> Iterator[Stretch]:
    """Yields the stretches in dependency order, without those that only the next state or a check needs."""
    names: dict[Node, list[str]] = {}
    for name, node in tensors.items():
        names.setdefault(node, []).append(name)
    known = {
        *(port.node for port in graph.inputs),
        *(state.node for state in graph.states),
        *dict(graph.given).values(),
    }
    drifting: set[Node] = set()
    outputs = [port.node for port in graph.outputs]
    for node in postorder(outputs, lambda x: () if x.is_static else x.operands):
        if node in names and node not in known and not node.is_static:
            stretch = _stretch(node, tuple(names[node]), known, drifting)
            known.add(node)
            if stretch.drifts:
                drifting.add(node)
            yield stretch


def _stretch(node: Node, names: tuple[str, ...], known: set[Node], drifting: set[Node]) -> Stretch:
    def needed(x: Node) -> Sequence[Node]:
        """The lengths outside loops are found once for a case."""
        return () if x in known or x.is_static else needs(x) if x.loops else x.operands

    nodes = list(postorder([node], needed))
    inner = [x for x in nodes if x not in known and not x.is_static]
    sources = tuple(x for x in nodes if x in known)
    after_rounding: set[Node] = set()
    for x in inner:
        if _rounds(x) or after_rounding.intersection(x.operands):
            after_rounding.add(x)
    products = {x for x in inner if isinstance(x.kind, kinds.Conv | kinds.MatMul)}
    computed = [x.kind for x in inner if not isinstance(x.kind, kinds.View)]
    is_discrete = not is_continuous(node.dtype)
    rounds = bool(after_rounding) or (is_discrete and any(is_continuous(x.dtype) for x in (*sources, *inner)))
    # Implementations keep to a quantiser's formula, where they would rearrange another.
    is_exact = drifting.isdisjoint(sources) and not any(map(is_inexact if rounds else has_rounding_error, inner))
    return Stretch(
        node,
        names,
        sources,
        constants=tuple(x for x in nodes if x.is_static),
        is_exact=is_exact,
        rounds=rounds,
        hides_flips=not is_discrete and not after_rounding.isdisjoint(products),
        ranks=any(map(_ranks, inner)),
        has_product=bool(products),
        is_extreme=bool(computed) and all(isinstance(k, kinds.Reduce) and k.op in ("max", "min") for k in computed),
        has_inexact_part=any(map(is_inexact, inner)),
        is_elementwise=all(isinstance(kind, kinds.Elementwise) for kind in computed),
        is_view=not computed,
    )


def ranked_tensors(found: Sequence[Stretch]) -> dict[Node, list[Node]]:
    """For each stretch whose order may flip, the floats that decide it.

    A view may not be stored, and a tensor whose size comes from data can have no ties, so their sources count too.
    Of a maximum only the source counts: an ArgMax may share it, and would not find a value that had been replaced.
    """
    extremes = {x.node for x in found if x.is_extreme}
    made_from = {
        x.node: x.sources for x in found if x.is_view or x.is_extreme or any(map(_is_from_data, x.node.symbols))
    }

    def deciding(stretch: Stretch) -> list[Node]:
        reached = postorder(stretch.sources, lambda x: made_from.get(x, ()))
        return [x for x in reached if is_continuous(x.dtype) and x not in extremes]

    return {stretch.node: deciding(stretch) for stretch in found if stretch.ranks and stretch.may_flip}


def _is_from_data(symbol: Symbol) -> bool:
    return symbol.source is not None and not isinstance(symbol.source.kind, kinds.Input)


def _ranks(node: Node) -> bool:
    has_floats = any(is_continuous(x.dtype) for x in node.operands)
    return isinstance(node.kind, kinds.Routine) and has_floats and not is_continuous(node.dtype)


def _rounds(node: Node) -> bool:
    """Whether its result jumps as a float changes."""
    has_steps = any(_WITH_STEPS.search(source.op) for source in node.sources[:1])
    return any(
        e.op in ("rint", "floor", "fmod")
        or (e.op == "cast" and e.dtype.kind in "iu")
        or (has_steps and e.op in ("less", "less_equal", "equal"))
        for e in operations(node)
        if e.args and e.args[0].dtype.kind == "f"
    )
