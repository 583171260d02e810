"""Translates ATen's attention and recurrent layers into the shared operators."""

from collections.abc import Sequence
from functools import partial

from crosskern.importers.model import Converter
from crosskern.importers.torch.networks import refuse_training
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops import recurrent as rnn
from crosskern.ops.attention import CAUSAL, attention
from crosskern.ops.basic import apply, constant
from crosskern.ops.functions import relu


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
    masks = [attn_mask] if attn_mask else []
    return attention(query, key, value, scale=scale, masks=masks, band=CAUSAL if is_causal else None).output


def _layer(
    kind: str, w_ih: Node, w_hh: Node, b_ih: Node | None = None, b_hh: Node | None = None, w_hr: Node | None = None
) -> tuple[rnn.Linear, rnn.Cell]:
    """Returns the input projection and the cell for one direction of one layer."""
    w_ih, w_hh = mv.matrix_transpose(w_ih), mv.matrix_transpose(w_hh)
    if kind == "gru":
        return rnn.dense(w_ih, b_ih), rnn.gru_cell(w_hh, b_hh, "rzn", reset_after=True)
    if kind == "lstm":
        cell = rnn.lstm_cell(rnn.dense(w_hh), "ifco", projection=rnn.dense(mv.matrix_transpose(w_hr)) if w_hr else None)
    else:
        cell = rnn.rnn_cell(rnn.dense(w_hh), partial(apply, relu if kind == "rnn_relu" else "tanh"))
    return rnn.dense(w_ih, b_ih, b_hh), cell


def _one_step(
    kind: str,
    x: Node,
    hx: Node | list[Node],
    w_ih: Node,
    w_hh: Node,
    b_ih: Node | None = None,
    b_hh: Node | None = None,
) -> Sequence[Node]:
    linear, cell = _layer(kind, w_ih, w_hh, b_ih, b_hh)
    return cell(linear(x), *(hx if isinstance(hx, list) else [hx]))


def _recurrent(
    kind: str,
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
    reversals = (False, True) if bidirectional else (False,)
    initial, time_axis = hx if isinstance(hx, list) else [hx], 1 if batch_first else 0
    per_direction = len(params) // (num_layers * len(reversals))
    final: list[list[Node]] = []
    for _ in range(num_layers):
        halves = []
        for reverse in reversals:
            n = len(final)
            w_ih, w_hh, *rest = params[n * per_direction : (n + 1) * per_direction]
            linear, cell = (
                _layer(kind, w_ih, w_hh, *rest) if has_biases else _layer(kind, w_ih, w_hh, None, None, *rest)
            )
            states = [mv.gather(state, constant(n), 0) for state in initial]
            y, *states = rnn.scan(cell, rnn.project_inputs(linear, x), states, time_axis=time_axis, reverse=reverse)
            halves.append(y)
            final.append(states)
        x = mv.concat(halves, -1)
    return [x, *(mv.stack(parts, 0) for parts in zip(*final, strict=True))]


_KINDS = ("gru", "lstm", "rnn_relu", "rnn_tanh")
CONVERTERS: dict[str, Converter] = {
    **{kind: partial(_recurrent, kind) for kind in _KINDS},
    **{f"{kind}_cell": partial(_one_step, kind) for kind in _KINDS},
    "scaled_dot_product_attention": _attention,
}
