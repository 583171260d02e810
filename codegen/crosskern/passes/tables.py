"""Replaces an elementwise function of one 8-bit tensor with a table of its 256 results, if it is costly."""

from dataclasses import dataclass, replace

from crosskern.ir import kinds
from crosskern.ir.dtypes import INT8, UINT8, Array, limits
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Graph, Node, Source, standing_for
from crosskern.ops.basic import constant
from crosskern.ops.tables import all_codes, lookup
from crosskern.passes.rewrite import rewrite

_FEWEST = 256  # elements


@dataclass(frozen=True)
class _Function:
    """A node as a function of some codes."""

    codes: Node
    table: Array  # its value for each of `all_codes`
    sources: tuple[Source, ...] = ()
    is_costly: bool = False  # it goes through floats or a table; integer arithmetic is best left in an epilogue


def use_tables(graph: Graph) -> Graph:
    functions: dict[Node, _Function] = {}

    def rule(node: Node, _: Node) -> Node | None:
        if node.capacity < _FEWEST or not (function := _as_function(node, functions)):
            return None
        if node.dtype in (INT8, UINT8) and function.is_costly:
            if node.dtype == function.codes.dtype and (function.table == all_codes(node.dtype)).all():
                return function.codes
            with standing_for(function.sources):
                node = lookup(function.codes, function.table)
        functions[node] = function
        return node

    return rewrite(graph, rule)


def _as_function(node: Node, known: dict[Node, _Function]) -> _Function | None:
    parts: dict[Node, _Function] = {}
    is_lookup = isinstance(node.kind, kinds.Lookup)
    if node.is_static or not (is_lookup or (isinstance(node.kind, kinds.Elementwise) and not node.kind.body.symbols)):
        return None
    for x in node.operands:
        if x.is_static and (is_lookup or x.size == 1):
            continue
        if x.is_static or x.shape != node.shape or (x not in known and x.dtype not in (INT8, UINT8)):
            return None
        parts[x] = known.get(x) or _Function(x, all_codes(x.dtype))
    first = next(iter(parts.values()), None)
    if not first or any(other.codes is not first.codes for other in parts.values()):
        return None
    if is_lookup:
        table = static_value(node.operands[1])[first.table.astype(int) - int(limits(first.table.dtype)[0])]
    else:
        operands = (constant(parts[x].table if x in parts else static_value(x).ravel()) for x in node.operands)
        table = static_value(replace(node, operands=tuple(operands), shape=first.table.shape))
    sources = dict.fromkeys([*(source for part in parts.values() for source in part.sources), *node.sources])
    is_costly = is_lookup or node.dtype.kind == "f" or any(part.is_costly for part in parts.values())
    return _Function(first.codes, table, tuple(sources), is_costly)
