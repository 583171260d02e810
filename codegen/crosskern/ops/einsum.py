"""Einstein summation, as matrix products from left to right."""

import math
import re
from collections.abc import Sequence

from crosskern.errors import InputError
from crosskern.ir.graph import Node
from crosskern.ops.basic import broadcast, broadcast_shapes, compute, reshape
from crosskern.ops.linear import matmul
from crosskern.ops.movement import transpose
from crosskern.ops.reductions import reduce

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_Labels = Sequence[str]


def einsum(equation: str, operands: Sequence[Node]) -> Node:
    """`numpy.einsum`."""
    equation = equation.replace(" ", "")
    left, arrow, right = equation.partition("->")
    if not re.fullmatch(rf"{_TERM}(,{_TERM})*(->{_TERM})?", equation) or left.count(",") + 1 != len(operands):
        raise InputError(f"{equation!r} is not an equation for {len(operands)} operand(s)")
    terms = [_labels(term, x.rank - len(term) + 3) for term, x in zip(left.split(","), operands, strict=True)]
    extents: dict[str, int] = {}
    for term, x in zip(terms, operands, strict=True):
        for label, extent in zip(term, x.shape, strict=True):
            (extents[label],) = broadcast_shapes([extents.get(label, 1)], [extent])
    once = "".join(sorted(label for label in extents if label.isalpha() and left.count(label) == 1))
    wanted = _labels(right if arrow else f"...{once}", sum(not label.isalpha() for label in extents))
    (x, have), *rest = (_distinct(x, term, extents) for x, term in zip(operands, terms, strict=True))
    for n, (y, labels) in enumerate(rest, 2):
        needed = {*wanted, *(label for term in terms[n:] for label in term)}
        batch = [a for a in have if a in labels and a in needed]
        summed = [a for a in have if a in labels and a not in needed]
        rows, columns = ([a for a in own if a in needed and a not in batch] for own in (have, labels))
        product = matmul(_grouped(x, have, batch, rows, summed), _grouped(y, labels, batch, summed, columns))
        have = [*batch, *rows, *columns]
        x = reshape(product, [extents[a] for a in have])
    return _grouped(x, have, *([label] for label in wanted))


def _labels(term: str, unnamed: int) -> list[str]:
    """Lists the label of each axis. The axes of an ellipsis are numbered from its end."""
    before, dots, after = term.partition("...")
    return [*before, *map(str, range(unnamed, 0, -1) if dots else ()), *after]


def _distinct(x: Node, labels: _Labels, extents: dict[str, int]) -> tuple[Node, list[str]]:
    """Brings an operand to its full extents, and takes the diagonal for a label that occurs twice."""
    full, own = broadcast(x, [extents[a] for a in labels]), list(dict.fromkeys(labels))
    if len(own) == len(labels):
        return full, own
    return compute([extents[a] for a in own], lambda *i: full.at(*(i[own.index(a)] for a in labels))), own


def _grouped(x: Node, labels: _Labels, *groups: _Labels) -> Node:
    """Gives an operand one axis for each group of labels, and sums over the labels that are in no group."""
    kept = [labels.index(label) for group in groups for label in group]
    others = [axis for axis in range(x.rank) if axis not in kept]
    shape = [math.prod(x.shape[labels.index(label)] for label in group) for group in groups]
    return reshape(transpose(reduce("add", x, others), [*kept, *others]), shape)
