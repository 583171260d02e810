"""Replaces narrow types with their wider carrier types, except in the graph's own inputs, outputs and states."""

from dataclasses import replace
from functools import partial

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import CARRIERS, carrier, convert
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Graph, Node, standing_for
from crosskern.ir.lineage import note_pass
from crosskern.ops import codec
from crosskern.ops.basic import apply, constant


def use_carriers(graph: Graph) -> Graph:
    if not any(_has_narrow(node) for node in graph.nodes):
        return graph
    done: dict[Node, Node] = {}
    for node in graph.nodes:
        with standing_for(node.sources):
            done[node] = _carried(node, tuple(done[x] for x in node.operands))
    note_pass(done)

    def result(node: Node) -> Node:
        with standing_for(node.sources):
            return apply(partial(codec.encoded, dtype=node.dtype), done[node]) if node.dtype in CARRIERS else done[node]

    carried = graph.replaced(done)
    outputs = tuple(replace(port, node=result(port.node)) for port in graph.outputs)
    states = tuple(replace(state, update=result(state.update)) for state in graph.states)
    return replace(carried, outputs=outputs, states=states)


def _has_narrow(node: Node) -> bool:
    if isinstance(node.kind, kinds.Elementwise | kinds.Compute):
        return any(e.dtype in CARRIERS for e in expr.walk(node.kind.body))
    return node.dtype in CARRIERS


def _carried(node: Node, operands: tuple[Node, ...]) -> Node:
    if not _has_narrow(node):
        return node.with_operands(operands)
    kind, dtype = node.kind, carrier(node.dtype)
    match kind:
        case kinds.Input():
            return apply(codec.decoded, node)
        case kinds.Const(value):
            return constant(convert(value, dtype))
        case kinds.Pad():
            kind = replace(kind, fill=_rewritten(kind.fill))
        case kinds.Elementwise() | kinds.Compute():
            kind = replace(kind, body=_rewritten(kind.body))
            if kind.body.op == "operand" and operands[kind.body.value].shape == node.shape:
                return operands[int(kind.body.value)]
    return replace(node, kind=kind, operands=operands, dtype=dtype)


def _rewritten(body: Expr) -> Expr:
    done: dict[Expr, Expr] = {}
    for e in expr.walk(body):
        done[e] = _in_carriers(e, tuple(done[arg] for arg in e.args))
    return done[body]


def _in_carriers(e: Expr, args: tuple[Expr, ...]) -> Expr:
    is_narrow, dtype = e.dtype in CARRIERS, carrier(e.dtype)
    match e.op:
        case "const" if is_narrow:
            return expr.cast(e, dtype)
        case "operand":
            return expr.operand(e.value, dtype)
        case "load":
            return expr.load(e.value, dtype, args)
        case "select":
            return expr.select(*args)
        case "cast" if not e.value:
            return codec.rounded(args[0], e.dtype) if is_narrow else expr.cast(args[0], dtype)
        case "reinterpret":
            source = e.args[0].dtype
            same = expr.reinterpret(codec.encoded(args[0], source) if source in CARRIERS else args[0], e.dtype)
            return codec.decoded(same) if is_narrow else same
    return e if args == e.args else e.rebuilt(args)
