"""Defines one element of each kind of node as an expression, which is all that the loop generator needs."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from crosskern.ir import kinds
from crosskern.ir.dtypes import Shape
from crosskern.ir.expr import Expr, cast, fold, transform
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, as_index, axes, axis, reshaped

Read: TypeAlias = Callable[[Node, Sequence[Index]], Expr]


def broadcast_index(index: Sequence[Index], shape: Shape) -> list[Index]:
    return [i if extent != 1 else as_index(0) for i, extent in zip(index, shape, strict=True)]


def window_index(window: kinds.Window, position: Sequence[Index], taps: Sequence[Index]) -> list[Index]:
    return [
        p * stride + tap * dilation
        for p, tap, stride, dilation in zip(position, taps, window.strides, window.dilations, strict=True)
    ]


def element(node: Node, index: Sequence[Index], read: Read) -> Expr:
    """The element of `node` at `index`, given how to `read` its operands. Pad and Concat are copies, and have none."""
    kind, operands = node.kind, node.operands
    match kind:
        case kinds.Elementwise(body):
            values = [read(x, broadcast_index(index, x.shape)) for x in operands]
            return transform(body, lambda e: values[e.value] if e.op == "operand" else None)
        case kinds.Compute(own, body):
            # Each use gets reduction axes of its own, so that one use can be nested in another.
            renamed: dict[Expr, Expr] = dict(zip(own, index, strict=True))

            def place(e: Expr) -> Expr | None:
                if e.op == "axis":
                    return renamed.setdefault(e, axis(e.length))  # type: ignore[attr-defined]
                return read(operands[e.value], e.args) if e.op == "load" else None  # type: ignore[arg-type]

            return transform(body, place)
        case kinds.Reshape():
            return read(operands[0], reshaped(index, node.shape, operands[0].shape))
        case kinds.Transpose(perm):
            return read(operands[0], [index[perm.index(a)] for a in range(node.rank)])
        case kinds.Slice(starts, steps):
            return read(operands[0], [i * step + start for i, start, step in zip(index, starts, steps, strict=True)])
        case kinds.Reduce(op, reduced):
            inner = {a: axis(operands[0].shape[a]) for a in reduced}
            return fold(op, read(operands[0], [inner.get(a, i) for a, i in enumerate(index)]), *inner.values())
        case kinds.Pool(op, window):
            taps = list(axes(window.size))
            return fold(op, read(operands[0], [index[0], *window_index(window, index[1:-1], taps), index[-1]]), *taps)
        case kinds.Conv(window, groups):
            x, w = operands
            *taps, k = axes(w.shape[:-1])
            channel = index[-1] // (node.shape[-1] // groups) * k.extent + k
            a = read(x, [index[0], *window_index(window, index[1:-1], taps), channel])
            return fold("add", cast(a, node.dtype) * cast(read(w, [*taps, k, index[-1]]), node.dtype), *taps, k)
        case kinds.MatMul():
            x, w = operands
            k = axis(x.shape[-1])
            a = read(x, broadcast_index([*index[:-1], k], x.shape))
            b = read(w, broadcast_index([*index[:-2], k, index[-1]], w.shape))
            return fold("add", cast(a, node.dtype) * cast(b, node.dtype), k)
    raise TypeError(f"{node} has no element expression")
