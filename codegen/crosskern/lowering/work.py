"""How much a step computes and moves."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from crosskern.ir import kinds
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Node
from crosskern.ir.index import Index
from crosskern.ir.sizes import Symbol, highest, resolved
from crosskern.lowering.binary import BinaryConv
from crosskern.lowering.memory import Buffer, address
from crosskern.lowering.plan import Nest, Step


def multiply_accumulates(node: Node) -> int:
    """Counts the products of a convolution or matrix product by its shapes, without a kernel's padding."""
    match node.kind:
        case BinaryConv(depth=depth):
            return node.size * depth
        case kinds.Conv():
            return node.size * math.prod(node.operands[1].shape[:-1])
        case kinds.MatMul():
            return node.size * node.operands[0].shape[-1]
    return 0


def bytes_read(step: Step, sizes: Mapping[Symbol, int]) -> int:
    """Counts the bytes of data and weights that a call reads. An element counts once, however often it is loaded."""
    return _footprint({e for nest in _nests(step) for e in nest.reads if not e.value.is_scratch}, sizes)


def bytes_written(step: Step, sizes: Mapping[Symbol, int]) -> int:
    return _footprint((nest.destination for nest in _nests(step) if not nest.destination.value.is_scratch), sizes)


def _nests(step: Step) -> tuple[Nest, ...]:
    return step.band.whole if step.band else step.usual_nests


def _footprint(accesses: Iterable[Expr], sizes: Mapping[Symbol, int]) -> int:
    """Counts the bytes that accesses touch: an upper bound where they overlap or skip, and otherwise exact."""
    elements: Counter[Buffer] = Counter()
    for access in accesses:
        positions = math.prod(highest(resolved(a.length, sizes)) for a in access.axes if isinstance(a, Index))
        elements[access.value] += min(positions, address(access).extent)
    return sum(min(count, buffer.size) * buffer.dtype.itemsize for buffer, count in elements.items())
