"""TensorFlow's scatters."""

from functools import partial

from crosskern.importers.model import Converter, require
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, broadcast, constant, known_ints
from crosskern.ops.indexing import scatter_nd


def _scatter(op: str | None, x: Node, indices: Node, updates: Node, *, bad_indices_policy: str = "") -> Node:
    require("bad_indices_policy", bad_indices_policy, "", "DEFAULT", "ERROR")
    if op == "subtract":
        op, updates = "add", apply("negate", updates)
    return scatter_nd(x, indices, updates, op, wraps=False)


def _into_zeros(indices: Node, updates: Node, shape: Node, *, bad_indices_policy: str = "") -> Node:
    zeros = broadcast(constant(0, updates.dtype), known_ints(shape, "shape"))
    op = "max" if updates.dtype.kind == "b" else "add"
    return _scatter(op, zeros, indices, updates, bad_indices_policy=bad_indices_policy)


_RULES = {"Add": "add", "Max": "max", "Min": "min", "Sub": "subtract", "Update": None}
CONVERTERS: dict[str, Converter] = {
    "ScatterNd": _into_zeros,
    **{f"TensorScatter{name}": partial(_scatter, op) for name, op in _RULES.items()},
}
