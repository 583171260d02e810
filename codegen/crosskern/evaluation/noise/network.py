"""A model that NumPy runs in parts, from any of its tensors to any later ones."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np

from crosskern.evaluation.noise.encodings import find_encodings, unviewed
from crosskern.importers import Binder, Selection
from crosskern.importers.convert import convert_with_tensors
from crosskern.importers.model import Layer
from crosskern.ir import kinds
from crosskern.ir.dtypes import FLOAT32, Array
from crosskern.ir.evaluate import evaluate_from
from crosskern.ir.graph import Node, Source
from crosskern.ir.traversal import postorder

_PRODUCTS_PER_VALUE = 50  # that NumPy multiplies in the time that it takes to write one


def is_product(node: Node) -> bool:
    return isinstance(node.kind, kinds.Conv | kinds.MatMul)


class Network:
    """A selection, converted for the shapes of one sample. Its state is always the initial one."""

    def __init__(self, selection: Selection, sample: Sequence[Array]) -> None:
        binder = Binder(selection)
        self.selection = selection
        self.graph, tensors = binder.attempt(sample, lambda s: convert_with_tensors(s, binder.shapes(sample)))
        self.tensors = {name: unviewed(node, kinds.Reshape, kinds.Transpose) for name, node in tensors.items()}
        self.encodings = find_encodings(selection, self.tensors)
        self.inputs = [port.node for port in self.graph.inputs]
        self.outputs = [port.node for port in self.graph.outputs]
        self.places: dict[Node, int] = {}  # the nodes that depend on the inputs, in order
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in postorder([*self.inputs, *self.outputs], lambda x: x.operands):
            if node in self.inputs or self.operands(node):
                self.places[node] = len(self.places)
                for operand in self.operands(node):
                    self.readers[operand].append(node)
        self._layers = {layer.source: layer for layer in selection.layers}
        self._fixed = {state.node: state.initial for state in self.graph.states}
        weights = [*{x for node in self.places for x in node.operands if x.is_static}]
        self._fixed |= zip(weights, evaluate_from({}, weights), strict=True)

    @property
    def work(self) -> int:
        """Roughly the time of a run, as the number of values that NumPy could write in it."""
        nodes = [node for node in self.places if not node.symbols]
        depths = ((x, x.operands[1].shape) for x in nodes if is_product(x) and not x.operands[1].symbols)
        products = sum(x.size * (math.prod(w[:-1]) if isinstance(x.kind, kinds.Conv) else w[-2]) for x, w in depths)
        return sum(node.size for node in nodes) + products // _PRODUCTS_PER_VALUE

    def operands(self, node: Node) -> list[Node]:
        """Those of a node's operands that depend on the inputs."""
        return [x for x in dict.fromkeys(node.operands) if x in self.places]

    def behind(self, node: Node, ends: Container[Node]) -> tuple[list[Node], list[Node]]:
        """Goes back from a node to the nearest `ends`. Returns those, and then the nodes on the way, with its own."""
        found = list(postorder([node], lambda x: () if x in ends and x is not node else self.operands(x)))
        return [x for x in found[:-1] if x in ends], [*(x for x in found[:-1] if x not in ends), node]

    def depth(self, nodes: Iterable[Node]) -> int:
        """The most convolutions and matrix products on any path through these nodes, which come operands first."""
        depths: dict[Node, int] = {}
        for node in nodes:
            depths[node] = is_product(node) + max((depths.get(x, 0) for x in node.operands), default=0)
        return max(depths.values(), default=0)

    def ahead(self, starts: Iterable[Node], depth: int) -> list[Node]:
        """The starts, and the nodes that follow from them alone through at most so many products, in order."""
        depths = dict.fromkeys(starts, 0)
        pending = [reader for node in depths for reader in self.readers[node]]
        while pending:
            node = pending.pop()
            own = is_product(node) + max(depths.get(x, depth + 1) for x in self.operands(node))
            if own <= depth and node not in depths:
                depths[node] = own
                pending += self.readers[node]
        return sorted(depths, key=self.places.__getitem__)

    def layers_of(self, nodes: Iterable[Node]) -> list[Layer]:
        sources: Iterable[Source] = dict.fromkeys(source for node in nodes for source in node.sources)
        return [self._layers[source] for source in sources if source in self._layers]

    def run(self, known: Mapping[Node, Array], wanted: Sequence[Node]) -> list[Array]:
        return evaluate_from({**self._fixed, **known}, wanted)

    def real(self, node: Node, stored: Array) -> Array:
        """The numbers that a node's codes stand for."""
        return self.encodings[node].decode(stored) if node in self.encodings else stored

    def stored(self, node: Node, real: Array) -> Array:
        """The nearest that a node can hold to these numbers."""
        return self.encodings[node].encode(real) if node in self.encodings else real.astype(node.dtype, copy=False)

    def rounded(self, node: Node, real: Array) -> Array:
        return self.real(node, self.stored(node, real))

    def is_real(self, node: Node) -> bool:
        """Whether it holds real numbers, as floats or codes, in one fixed shape."""
        is_number = node in self.encodings or node.dtype.kind == "f"
        return is_number and node in self.places and not (node.symbols or node.loops) and node.size > 0


def power(values: Array) -> float:
    """The sum of the squares, in which a NaN counts as infinite."""
    flat = values.astype(np.float64).ravel()
    with np.errstate(all="ignore"):
        total = float(np.einsum("i,i", flat, flat))
    return total if total < math.inf else math.inf


def difference(actual: Array, expected: Array) -> Array:
    """Values that the float model itself makes infinite or NaN, as in a mask, count as right."""
    with np.errstate(all="ignore"):
        return np.where(np.isfinite(expected), np.subtract(actual, expected, dtype=FLOAT32, casting="unsafe"), 0)


def finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)
