"""Stores 8-bit codes in the type that the layers which read them multiply, so that no step only converts them."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import INT8, INT16, INT32, UINT8, DType, limits
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Graph, Node
from crosskern.ir.lineage import note_recoding
from crosskern.ops.basic import apply, constant
from crosskern.ops.tables import lookup
from crosskern.passes.rewrite import rewrite


def code_shift(source: DType, dtype: DType) -> int:
    """How far codes move to keep their order in another type."""
    return int(limits(dtype)[0] - limits(source)[0]) if source.itemsize == dtype.itemsize else 0


def recoded(x: Node, dtype: DType) -> Node:
    return apply(partial(_recoding, dtype=dtype), x)


def _recoding(code: Expr, dtype: DType) -> Expr:
    shift = code_shift(code.dtype, dtype)
    return expr.narrow(expr.cast(code, INT32) + shift if shift else code, dtype)


def store_recoded(graph: Graph) -> Graph:
    """Moves each `recoded` back to what computes the codes, through padding, concatenation, views and the like.

    Whatever else reads those codes converts them back as it goes.
    """
    types = _stored_types(graph)
    stored: dict[Node, Node] = {}  # what stands for a node in the other type

    def rule(node: Node, original: Node) -> Node | None:
        if _is_recoding(original) and types.get(original.operands[0]) == node.dtype:
            return stored[node.operands[0]]
        dtype = types.get(original)
        if dtype is not None and (moved := _moved(node)):
            operands = [(stored.get(x) or recoded(x, dtype)) if x in moved else x for x in node.operands]
            new = _with_type(node, operands, dtype)
        else:
            node = _reading(node, stored)
            if dtype is None:
                return node
            if isinstance(node.kind, kinds.Lookup):
                new = lookup(node.operands[0], static_value(recoded(node.operands[1], dtype)))
            else:
                new = recoded(node, dtype)
        if node.is_static:
            new = constant(static_value(new))
        old = recoded(new, node.dtype) if node.operands and not isinstance(node.kind, kinds.Carried) else node
        stored[old] = new
        note_recoding(old, new, code_shift(node.dtype, dtype))
        return old

    return rewrite(graph, rule) if types else graph


def _stored_types(graph: Graph) -> dict[Node, DType]:
    """Tensors that only move each other's codes form a group. All take the type that their readers agree on."""
    groups: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.dtype in (INT8, UINT8):
            joined = {id(groups[x]): groups[x] for x in _moved(node)}
            group, *others = sorted(joined.values(), key=len, reverse=True) or [[]]
            for member in (node, *(member for other in others for member in other)):
                group.append(member)
                groups[member] = group
    wanted: dict[int, set[DType]] = defaultdict(set)
    for node in filter(_is_recoding, graph.nodes):
        wanted[id(groups[node.operands[0]])].add(node.dtype)
    agreed = {group: dtypes.pop() for group, dtypes in wanted.items() if len(dtypes) == 1}
    return {node: agreed[id(group)] for node, group in groups.items() if id(group) in agreed and not _is_recoding(node)}


def _moved(node: Node) -> tuple[Node, ...]:
    """The operands whose elements the node only copies or picks from."""
    match node.kind:
        case kinds.Reshape() | kinds.Transpose() | kinds.Slice() | kinds.Pad() | kinds.Concat() | kinds.Pool("max"):
            return node.operands
        case kinds.Lookup():
            return ()
        case kinds.Compute(_, body) if body.op == "load":
            x = node.operands[body.value]
            is_index = any(e.op == "load" and node.operands[e.value] is x for e in expr.walk(*body.args))
            return () if is_index else (x,)
    return ()


def _with_type(move: Node, operands: list[Node], dtype: DType) -> Node:
    kind = move.kind
    if isinstance(kind, kinds.Pad):
        kind = replace(kind, fill=expr.const(int(expr.const_value(kind.fill)) + code_shift(move.dtype, dtype), dtype))
    elif isinstance(kind, kinds.Compute):
        kind = replace(kind, body=expr.load(kind.body.value, dtype, kind.body.args))
    return replace(move, kind=kind, operands=tuple(operands), dtype=dtype)


def _reading(node: Node, stored: dict[Node, Node]) -> Node:
    """Lets a node read the stored form of its first operand or, if it is elementwise, convert any of them itself."""
    if isinstance(node.kind, kinds.Elementwise):
        return node.with_operands(replace(x) if x in stored and _is_recoding(x) else x for x in node.operands)
    if not node.operands or not (data := stored.get(node.operands[0])):
        return node
    if isinstance(node.kind, kinds.Lookup) and data.dtype != INT16:
        return lookup(data, static_value(node.operands[1]))
    if isinstance(node.kind, kinds.Conv) and data.dtype == INT16 and node.dtype.kind == "f":
        return node.with_operands([data, node.operands[1]])
    return node


def _is_recoding(node: Node) -> bool:
    if len(node.operands) != 1 or node.dtype not in (INT8, UINT8, INT16):
        return False
    (x,) = node.operands
    is_same_tensor = x.shape == node.shape and x.dtype in (INT8, UINT8)
    return is_same_tensor and node.kind == kinds.Elementwise(_recoding(expr.operand(0, x.dtype), node.dtype))
