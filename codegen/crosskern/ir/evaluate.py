"""The NumPy evaluator: it folds constants, and is the oracle for generated code.

It shares no indexing with `crosskern.ir.define`, so that each checks the other. Sums are taken in 64 bits.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from crosskern.errors import RejectedInput
from crosskern.ir import kinds
from crosskern.ir.dtypes import FLOAT64, INT64, Array, DType, Shape, convert
from crosskern.ir.expr import Expr, const_value, walk
from crosskern.ir.graph import Graph, Node
from crosskern.ir.index import Index
from crosskern.ir.scalars import SCALAR_OPS, identity
from crosskern.ir.traversal import postorder

Disturb: TypeAlias = Callable[[Node, list[Array], Array], Array]  # from a node's operands and value, another value


def evaluate(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """The graph's outputs for these inputs, from its initial state."""
    feeds = {port.node: array for port, array in zip(graph.inputs, arrays, strict=True)}
    wanted = [*(check.fails for check in graph.checks), *(port.node for port in graph.outputs)]
    values = _evaluate(wanted, feeds | {s.node: s.initial for s in graph.states})
    for check, fails in zip(graph.checks, values, strict=False):
        if fails:
            raise RejectedInput(check.message)
    return values[len(graph.checks) :]


def evaluate_from(known: Mapping[Node, Array], wanted: Sequence[Node], disturb: Disturb | None = None) -> list[Array]:
    """The values of some nodes, given those of others, which may lie anywhere before them."""
    return _evaluate(list(wanted), dict(known), disturb)


def static_value(node: Node) -> Array:
    """The value of a node that no input reaches."""
    return _evaluate([node], {})[0]


def _evaluate(wanted: list[Node], values: dict[Node, Array], disturb: Disturb | None = None) -> list[Array]:
    needed = postorder(wanted, lambda node: () if node in values else node.operands)
    nodes = [node for node in needed if node not in values]
    uses = Counter([*wanted, *(operand for node in nodes for operand in node.operands)])
    for node in nodes:
        with np.errstate(all="ignore"):
            operands = [values[x] for x in node.operands]
            result = np.asarray(node_value(node, operands) if node.size else np.empty(node.shape))
            result = result.astype(node.dtype, copy=False)
            result = result if result.shape == node.shape else np.broadcast_to(result, node.shape)
            values[node] = disturb(node, operands, result) if disturb else result
        for operand in node.operands:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]
    return [values[node] for node in wanted]


def node_value(node: Node, operands: list[Array]) -> Any:
    match node.kind:
        case kinds.Const(value):
            return value
        case kinds.Coded():
            return node.kind.values(node.shape)
        case kinds.Elementwise(body):
            return _expression(body, (), operands)
        case kinds.Compute(axes, body):
            return _expression(body, axes, operands)
        case kinds.Reshape():
            return operands[0].reshape(node.shape)
        case kinds.Transpose(perm):
            return operands[0].transpose(perm)
        case kinds.Slice(starts, steps):
            onwards = operands[0][tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
            return onwards[tuple(slice(extent) for extent in node.shape)]
        case kinds.Pad(starts, fill):
            padded = np.full(node.shape, const_value(fill))
            padded[tuple(slice(s, s + n) for s, n in zip(starts, operands[0].shape, strict=True))] = operands[0]
            return padded
        case kinds.Concat(axis):
            return np.concatenate(operands, axis)
        case kinds.Reduce(op, axes):
            return reduced(op, operands[0], axes)
        case kinds.Pool(op, window):
            return reduce(SCALAR_OPS[op].numpy, (x for _, x in _taps(_widened(operands[0]), window, node.shape)))
        case kinds.Conv(window, groups):
            return _product(lambda x, w: _convolve(x, w, window, groups, node.shape), *operands)
        case kinds.MatMul():
            return _product(np.matmul, *operands)
    raise TypeError(f"{node} has no value")


def _wide(dtype: DType) -> DType:
    return dtype if dtype.itemsize == 8 or dtype.kind == "b" else FLOAT64 if dtype.kind == "f" else INT64


def _widened(x: Array) -> Array:
    return x.astype(_wide(x.dtype))


def _product(multiply: Callable[[Array, Array], Array], x: Array, w: Array) -> Array:
    """Multiplies matrices. NumPy is slow on integers, and float64 is exact for 2^29 products of 8 by 16 bits."""
    if x.dtype.kind in "iu" and w.dtype.kind in "iu" and x.itemsize + w.itemsize <= 3:
        return multiply(x.astype(FLOAT64), w.astype(FLOAT64)).astype(INT64)
    return multiply(_widened(x), _widened(w))


def reduced(op: str, x: Array, axes: Shape) -> Any:
    ufunc: Any = SCALAR_OPS[op].numpy
    return ufunc.reduce(x, axes, _wide(x.dtype), keepdims=True, initial=identity(op, x.dtype)).astype(x.dtype)


def _taps(x: Array, window: kinds.Window, shape: Shape) -> Iterator[tuple[Shape, Array]]:
    """For each position in the window, what it sees from every output position."""
    for tap in np.ndindex(window.size):
        spans = zip(tap, window.dilations, window.strides, shape[1:-1], strict=True)
        yield tap, x[(slice(None), *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in spans))]


def _convolve(x: Array, w: Array, window: kinds.Window, groups: int, shape: Shape) -> Array:
    depth = w.shape[-2]
    total: Any = 0
    for tap, seen in _taps(x, window, shape):
        by_group = seen.reshape(-1, groups, depth).transpose(1, 0, 2)
        total = total + by_group @ w[tap].reshape(depth, groups, -1).transpose(1, 0, 2)
    return np.asarray(total).transpose(1, 0, 2).reshape(shape)


def _expression(body: Expr, axes: tuple[Index, ...], operands: list[Array]) -> Any:
    """`body` at every point at once: each axis, reduction axes included, gets an array dimension."""
    dimensions = list(dict.fromkeys([*axes, *(e for e in walk(body) if e.op == "axis")]))
    values: dict[Expr, Any] = {}
    for e in walk(body):
        args = [values[arg] for arg in e.args]
        if e.op == "axis":
            assert isinstance(e, Index)
            value = np.arange(e.extent).reshape([-1 if other is e else 1 for other in dimensions])
        elif e.op == "reduce":
            term, _ = np.broadcast_arrays(*args)
            value = reduced(e.value, term, (dimensions.index(e.args[1]),))
        else:
            value = scalar_value(e, args, operands)
        values[e] = np.asarray(value, e.dtype)
    result = values[body]
    return result.reshape(result.shape[: len(axes)]) if dimensions else result


def scalar_value(e: Expr, args: list[Array], operands: list[Array]) -> Any:
    match e.op:
        case "const":
            return const_value(e)
        case "operand":
            return operands[e.value]
        case "load":
            return operands[e.value][tuple(args)]
        case "cast":
            return convert(args[0], e.dtype)
        case "reinterpret":
            return args[0].view(e.dtype)
        case "select":
            return np.where(*args)
        case "affine":
            return sum(arg * coefficient for arg, coefficient in zip(args, e.value[0], strict=True)) + e.value[1]
        case "quotient":
            return args[0] // e.value
        case "modulo":
            return args[0] % e.value
        case "clamp":
            return np.clip(args[0], 0, e.value - 1)
    return SCALAR_OPS[e.op].numpy(*args)
