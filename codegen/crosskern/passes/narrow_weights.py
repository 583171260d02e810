"""Keeps the large weights of float layers as narrow as the model has them, and stores tied weights once."""

import math

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.coding import Coding, as_floats, as_halves, as_integers
from crosskern.ir.dtypes import FLOAT32, Array
from crosskern.ir.evaluate import node_value, static_value
from crosskern.ir.graph import Graph, Node
from crosskern.passes.rewrite import rewrite

MIN_WEIGHTS = 4096  # fewer are not worth the code that unpacks them


def keep_narrow(graph: Graph) -> Graph:
    """A table has a channel in each row, and a layer's weights one in each column. Tied ones get equal codes."""
    places = {node: place for node in graph.nodes if (place := _weights(node))}
    tables = [x for x, is_table in places.values() if is_table]
    coded: dict[tuple[Node, bool], Node] = {}
    tied: dict[Node, Coding] = {}

    def coding(x: Node, is_table: bool) -> Coding | None:
        if (parts := _quantised(x)) and (found := as_integers(*(_matrix(part, is_table) for part in parts))):
            return found
        if found := as_halves(matrix := _matrix(static_value(x), is_table)):
            return found
        twin = next((table for table in tables if _holds(table, matrix)), None)
        if twin and not is_table and twin not in tied:
            tied[twin] = as_floats(matrix, FLOAT32)
        return tied.get(twin) if twin else None

    # The layers come first, since they show which tables are tied.
    for x, is_table in sorted(dict.fromkeys(places.values()), key=lambda place: place[1]):
        if found := coding(x, is_table):
            coded[x, is_table] = Node(kinds.Coded(found, is_table), (), x.shape, FLOAT32, x.sources)

    def rule(node: Node, original: Node) -> Node | None:
        if not (place := places.get(original)) or place not in coded:
            return None
        return node.with_operands(coded[place] if x is place[0] else x for x in node.operands)

    return rewrite(graph, rule) if coded else graph


def _weights(node: Node) -> tuple[Node, bool] | None:
    """The node's large constant matrix, if it has one, and whether it looks rows up in it."""
    match node.kind:
        case kinds.Conv(groups=1):
            x, is_table = node.operands[1], False
        case kinds.MatMul() if node.operands[1].size == math.prod(node.operands[1].shape[-2:]):
            x, is_table = node.operands[1], False
        case kinds.Compute(_, body) if body.op == "load" and len(body.args) == 2 and body.args[0].op == "clamp":
            x, is_table = node.operands[body.value], True
        case _:
            return None
    is_wanted = x.is_static and not node.is_static and x.dtype == FLOAT32 and x.size >= MIN_WEIGHTS
    return (x, is_table) if is_wanted and node.size else None


def _matrix(values: Array, is_table: bool) -> Array:
    rows = values.reshape(-1, values.shape[-1])
    return rows if is_table else rows.T


def _quantised(x: Node) -> list[Array] | None:
    """The code, the scale and the zero point of each element."""
    if isinstance(x.kind, kinds.View):
        parts = _quantised(x.operands[0])
        return parts and [node_value(x, [part]) for part in parts]
    if isinstance(x.kind, kinds.Dequantize) and not x.kind.is_low_bit:
        return [
            np.broadcast_to(part, x.shape) for part in (static_value(x.operands[0]), x.kind.scale, x.kind.zero_point)
        ]
    return None


def _holds(table: Node, matrix: Array) -> bool:
    if table.shape != matrix.shape:
        return False
    rows = static_value(table)
    return rows[0].tobytes() == matrix[0].tobytes() and np.array_equal(rows.view("u4"), matrix.view("u4"))
