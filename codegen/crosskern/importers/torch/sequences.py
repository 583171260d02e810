"""ATen's attention and recurrent layers. A recurrent layer becomes one copy of its cell for each step."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.model import Converter
from crosskern.importers.torch.networks import linear, refuse_training
from crosskern.importers.torch.reductions import safe_softmax
from crosskern.ir.dtypes import BOOL
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, cast, constant
from crosskern.ops.functions import relu, sigmoid
from crosskern.ops.linear import matmul
from crosskern.ops.reductions import softmax
from crosskern.ops.unrolling import MAX_STEPS

# The next state, from the products with the input and with the hidden state, and from the last state.
_Cell: TypeAlias = Callable[[Node, Node, Sequence[Node]], list[Node]]


def _attention(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Node:
    refuse_training(dropout_p)
    if enable_gqa:
        key, value = (mv.repeat(x, x.rank - 3, query.shape[-3] // x.shape[-3]) for x in (key, value))
    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = apply("multiply", matmul(query, mv.matrix_transpose(key)), factor)
    if is_causal:
        scores = apply(select, constant(np.tri(*scores.shape[-2:], dtype=BOOL)), scores, -math.inf)
    if not attn_mask:
        return matmul(softmax(scores, [-1]), value)
    if attn_mask.dtype == BOOL:
        scores = apply(select, attn_mask, scores, -math.inf)
    else:
        scores = apply("add", scores, cast(attn_mask, scores.dtype))
    return matmul(safe_softmax(scores, -1), value)


def _gates(x: Node, count: int) -> list[Node]:
    return mv.split(x, -1, [x.shape[-1] // count] * count)


def _lstm(fresh: Node, fed_back: Node, state: Sequence[Node]) -> list[Node]:
    admit, keep, candidate, show = _gates(apply("add", fresh, fed_back), 4)
    cell = apply(lambda i, f, g, c: sigmoid(f) * c + sigmoid(i) * call("tanh", g), admit, keep, candidate, state[1])
    return [apply(lambda o, c: sigmoid(o) * call("tanh", c), show, cell), cell]


def _gru(fresh: Node, fed_back: Node, state: Sequence[Node]) -> list[Node]:
    def hidden(xr: Expr, xz: Expr, xn: Expr, hr: Expr, hz: Expr, hn: Expr, h: Expr) -> Expr:
        new = call("tanh", xn + sigmoid(xr + hr) * hn)
        return (h - new) * sigmoid(xz + hz) + new

    return [apply(hidden, *_gates(fresh, 3), *_gates(fed_back, 3), state[0])]


def _plain(activation: Callable[[Expr], Expr], fresh: Node, fed_back: Node, state: Sequence[Node]) -> list[Node]:
    return [apply(lambda a, b: activation(a + b), fresh, fed_back)]


def _one_step(
    cell: _Cell,
    x: Node,
    hx: Node | list[Node],
    w_ih: Node,
    w_hh: Node,
    b_ih: Node | None = None,
    b_hh: Node | None = None,
) -> list[Node]:
    state = hx if isinstance(hx, list) else [hx]
    return cell(linear(x, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)


def _recurrent(
    cell: _Cell,
    x: Node,
    hx: Node | list[Node],
    params: Sequence[Node],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Node]:
    refuse_training(train and dropout and num_layers > 1)
    order, ways = (1, 0, 2) if batch_first else (0, 1, 2), (1, -1) if bidirectional else (1,)
    x, starts = mv.transpose(x, order), hx if isinstance(hx, list) else [hx]
    if x.shape[0] > MAX_STEPS:
        raise InputError(f"it has {x.shape[0]} steps, and at most {MAX_STEPS} are unrolled")
    each, ends = len(params) // (num_layers * len(ways)), list[list[Node]]()
    for _ in range(num_layers):
        halves = []
        for way in ways:
            w_ih, w_hh, *more = params[len(ends) * each : (len(ends) + 1) * each]
            b_ih, b_hh = more[:2] if has_biases else (None, None)
            fresh, state = linear(x, w_ih, b_ih), [mv.gather(start, constant(len(ends)), 0) for start in starts]
            feedback, projections = mv.matrix_transpose(w_hh), [mv.matrix_transpose(w) for w in more[2 * has_biases :]]
            steps = []
            for time in range(x.shape[0])[::way]:
                fed_back = matmul(state[0], feedback)
                state = cell(
                    mv.gather(fresh, constant(time), 0), apply("add", fed_back, b_hh) if b_hh else fed_back, state
                )
                state[0] = matmul(state[0], projections[0]) if projections else state[0]
                steps.append(state[0])
            halves.append(mv.stack(steps[::way], 0))
            ends.append(state)
        x = mv.concat(halves, -1)
    return [mv.transpose(x, order), *(mv.stack(parts, 0) for parts in zip(*ends, strict=True))]


_CELLS: dict[str, _Cell] = {
    "gru": _gru,
    "lstm": _lstm,
    "rnn_relu": partial(_plain, relu),
    "rnn_tanh": partial(_plain, partial(call, "tanh")),
}
CONVERTERS: dict[str, Converter] = {
    **{name: partial(_recurrent, cell) for name, cell in _CELLS.items()},
    **{f"{name}_cell": partial(_one_step, cell) for name, cell in _CELLS.items()},
    "scaled_dot_product_attention": _attention,
}
