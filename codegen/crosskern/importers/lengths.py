"""Integers that a model computes from its data and then uses as sizes, such as the length of a voice's sound."""

from collections.abc import Mapping, Sequence

from crosskern.errors import InputError
from crosskern.importers.model import Layer
from crosskern.ir.graph import Node
from crosskern.ir.sizes import Symbol, size_of
from crosskern.ir.symbolic import MAX_SIZES
from crosskern.ir.traversal import postorder
from crosskern.ops.basic import constant, reshape
from crosskern.ops.checks import reject_outside


def bounded(x: Node, name: str, low: int, high: int) -> Node:
    """An integer as an open size, with a check of these bounds."""
    if x.size != 1 or x.dtype.kind not in "iu":
        raise InputError(f"the dimension {name!r} needs a layer that gives one integer, but this gives {x}")
    reject_outside(x, low, high, f"the dimension {name!r}")
    return reshape(constant(size_of(Symbol(name, low, high, reshape(x, ()))), x.dtype), x.shape) if x.is_data else x


def sources_of_length(operand: Node, layers: Sequence[Layer], tensors: Mapping[str, Node]) -> list[str]:
    """The layers to bound, so that this operand is a formula of sizes. It is empty if there is no such choice."""
    scalars = {
        x: layer.name
        for layer in reversed(layers)
        if (x := tensors.get(layer.outputs[0])) and x.is_data and x.size == 1 and x.dtype.kind in "iu"
    }
    scalars = {x: name for x, name in scalars.items() if x.operands}

    def inner(x: Node) -> list[Node]:
        is_small = not x.symbols and x.size <= MAX_SIZES
        return [y for y in x.operands if y.is_data] if is_small and x not in scalars else []

    ends = [x for x in postorder([operand], inner) if not inner(x)]
    return [scalars[x] for x in ends] if all(x in scalars for x in ends) else []
