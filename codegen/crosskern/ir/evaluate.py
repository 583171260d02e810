"""The NumPy evaluator: it folds constants, and is the oracle for generated code.

It shares no indexing with `crosskern.ir.define`, so that each checks the other. Sums are taken in 64 bits.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from crosskern.errors import RejectedInput
from crosskern.ir import kinds
from crosskern.ir.dtypes import FLOAT64, INT64, Array, DType, Shape, convert
from crosskern.ir.expr import Expr, const_value, walk
from crosskern.ir.fixing import fixed
from crosskern.ir.graph import Graph, Node, loop_parts, needs
from crosskern.ir.index import Index
from crosskern.ir.scalars import SCALAR_OPS, identity
from crosskern.ir.sizes import Size, Symbol
from crosskern.ir.traversal import postorder

Disturb: TypeAlias = Callable[[Node, list[Array], Array], Array]  # from a node's operands and value, another value


def evaluate(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """The graph's outputs for these inputs, from its initial state."""
    start = starting_values(graph, arrays)
    # Sizes that a check rejects need not fit together, so those checks come first.
    early = [check for check in graph.checks if check.fails in graph.of_sizes]
    for checks, outputs in (early, []), (graph.checks, [port.node for port in graph.outputs]):
        values = _Evaluation(dict(start), None, dict(graph.lengths)).of([*(check.fails for check in checks), *outputs])
        for check, fails in zip(checks, values, strict=False):
            if fails:
                raise RejectedInput(check.message)
    return values[len(graph.checks) :]


def advance(graph: Graph, arrays: Sequence[Array], disturb: Disturb | None = None) -> tuple[list[Array], Graph]:
    """One step of a sequence, without the checks. Returns the outputs, and the graph that starts from the new state."""
    wanted = [*(port.node for port in graph.outputs), *(state.update for state in graph.states)]
    values, count = evaluate_from(starting_values(graph, arrays), wanted, disturb), len(graph.outputs)
    return values[:count], graph.resumed(values[count:])


def starting_values(graph: Graph, arrays: Sequence[Array]) -> dict[Node, Array]:
    """The values of the Input nodes at the start of a case."""
    values = {port.node: array for port, array in zip(graph.inputs, arrays, strict=True)}
    extents = {a: b for node, array in values.items() for a, b in zip(node.shape, np.shape(array), strict=False)}
    given = {node: np.asarray(extents[size], node.dtype) for size, node in graph.given}
    return values | given | {state.node: state.initial for state in graph.states}


def evaluate_from(
    known: Mapping[Node, Array],
    wanted: Sequence[Node],
    disturb: Disturb | None = None,
    sizes: Mapping[Symbol, int] | None = None,
) -> list[Array]:
    """The values of some nodes, given those of others, which may lie anywhere before them."""
    return _Evaluation(dict(known), disturb, sizes={**_shown_sizes(known), **(sizes or {})}).of(wanted)


def size_values(symbols: Iterable[Symbol], known: Mapping[Node, Array]) -> dict[Symbol, int]:
    """The values of dimensions and lengths: as the known arrays' shapes show them, or else computed."""
    shown = _shown_sizes(known)
    others = [symbol for symbol in symbols if symbol not in shown]
    found = evaluate_from(known, [symbol.source for symbol in others])
    return shown | {symbol: _clipped(symbol, value) for symbol, value in zip(others, found, strict=True)}


def _shown_sizes(known: Mapping[Node, Array]) -> dict[Symbol, int]:
    pairs = (pair for x, value in known.items() if x.symbols for pair in zip(x.shape, value.shape, strict=True))
    return {size.symbol: n for size, n in pairs if isinstance(size, Size) and size.symbol and size.symbol.source}


def _clipped(symbol: Symbol, value: Array) -> int:
    return min(max(int(value), symbol.low), symbol.high)


def static_value(node: Node) -> Array:
    """The value of a node that no input reaches."""
    return node.kind.value if isinstance(node.kind, kinds.Const) else _Evaluation({}).of([node])[0]


class _Evaluation:
    def __init__(
        self,
        values: dict[Node, Any],
        disturb: Disturb | None = None,
        sources: Mapping[Symbol, Node] | None = None,
        sizes: Mapping[Symbol, int] | None = None,
    ) -> None:
        self._values, self._disturb, self._sizes = values, disturb, dict(sizes or {})
        self._sources = {**(sources or {}), **dict.fromkeys(self._sizes)}
        self._bodies: dict[Symbol | None, list[Node]] = defaultdict(list)
        self._results: dict[Node, list[Array]] = {}  # of each loop

    def of(self, wanted: Sequence[Node]) -> list[Array]:
        values, needed = self._values, partial(needs, sources=self._sources)
        nodes = [x for x in postorder(wanted, lambda node: () if node in values else needed(node)) if x not in values]
        for node in nodes:
            self._bodies[node.home].append(node)
        uses = Counter([*wanted, *(x for node in nodes for x in needed(node))])
        for node in self._bodies[None]:
            self._compute(node)
            for x in needed(node):
                uses[x] -= 1
                if not uses[x]:
                    values.pop(x, None)
        return [values[node] for node in wanted]

    def _compute(self, node: Node) -> None:
        values = self._values
        match node.kind:
            case kinds.Loop(counter):
                values[node] = np.asarray(self._loop(node, counter), node.dtype)
            case kinds.Result(position):
                values[node] = np.resize(self._results[node.operands[0]][position], self._fixed(node).shape)
            case kinds.Carried():
                pass
            case _:
                values[node] = self._value(self._fixed(node), [values[x] for x in node.operands], node)

    def _value(self, node: Node, operands: list[Array], original: Node) -> Array:
        with np.errstate(all="ignore"):
            result = np.asarray(node_value(node, operands) if node.size else np.empty(node.shape))
            result = result.astype(node.dtype, copy=False)
            result = result if result.shape == node.shape else np.broadcast_to(result, node.shape)
            return self._disturb(original, operands, result) if self._disturb else result

    def _fixed(self, node: Node) -> Node:
        def value(symbol: Symbol) -> int:
            if symbol in self._sizes:
                return self._sizes[symbol]
            return _clipped(symbol, self._values[self._sources.get(symbol) or symbol.source])

        return fixed(node, {symbol: value(symbol) for symbol in node.symbols}) if node.symbols else node

    def _loop(self, loop: Node, counter: Symbol) -> int:
        values, (most, goes_on), (carried, updates, rows) = self._values, loop.operands[:2], loop_parts(loop)
        values.update({x: values[x.operands[0]] for x in carried})
        trips, stacks = 0, [list[Array]() for _ in rows]
        while trips < values[most] and values[goes_on]:
            self._sizes[counter] = trips
            for node in self._bodies[counter]:
                self._compute(node)
            for stack, row in zip(stacks, rows, strict=True):
                stack.append(values[row])
            values.update({x: values[update] for x, update in zip(carried, updates, strict=True)})
            trips += 1
        stacked = (np.array(stack, row.dtype) for stack, row in zip(stacks, rows, strict=True))
        self._results[loop] = [*(values[x] for x in carried), *stacked]
        return trips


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
        case kinds.Routine(sizes=sizes, numpy=numpy):
            return np.reshape(numpy(*sizes, *operands), node.shape)
        case kinds.Branch():
            return operands[1] if operands[0] else operands[2]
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
            source = operands[e.value]  # an open axis may be empty, and then what is read does not matter
            return source[tuple(args)] if source.size else np.zeros(np.broadcast(0, *args).shape, e.dtype)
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
        case "product" | "ratio" | "least":
            return {"product": np.multiply, "ratio": np.floor_divide, "least": np.minimum}[e.op](*args)
        case "clamp":
            return np.clip(args[0], 0, e.value - 1)
    return SCALAR_OPS[e.op].numpy(*args)
