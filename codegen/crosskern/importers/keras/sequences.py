"""Translates Keras' recurrent layers and MultiHeadAttention into the shared operators."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from crosskern.errors import NotSupported
from crosskern.importers.keras.activations import Activation, listed
from crosskern.importers.keras.weights import Weights, biased, expect
from crosskern.importers.model import Converter, require
from crosskern.ir.dtypes import FLOAT32
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops import recurrent as rnn
from crosskern.ops.attention import CAUSAL, attention, merge_heads, split_heads
from crosskern.ops.basic import broadcast, cast, constant, reshape
from crosskern.ops.linear import matmul

_GATES = {"SimpleRNN": 1, "GRU": 3, "LSTM": 4}


def _recurrent(
    layer: str,
    x: Node | list[Node],
    *,
    weights: Weights,
    units: int,
    activation: Activation,
    use_bias: bool,
    return_sequences: bool,
    return_state: bool,
    go_backwards: bool,
    recurrent_activation: Activation | None = None,
    reset_after: bool = False,
    initial_state: Node | Sequence[Node] = (),
) -> list[Node]:
    if isinstance(x, list):  # as Keras 2 passes the states
        x, *initial_state = x
    batch, _, depth = x.shape
    width = _GATES[layer] * units
    shapes = [(depth, width), (units, width)]
    bias_shape = (2, width) if reset_after else (width,)
    w, u, *bias = expect(weights, *shapes, bias_shape) if use_bias else expect(weights, *shapes)
    recurrent_bias = None
    if reset_after and bias:
        bias[0], recurrent_bias = mv.split(bias[0], 0, [1, 1])
    states = [broadcast(constant(0, FLOAT32), (batch, units))]
    if layer == "SimpleRNN":
        cell = rnn.rnn_cell(rnn.dense(u), activation)
    elif not (gate := recurrent_activation):
        raise NotSupported(
            f"it lacks the setting recurrent_activation of Keras' own {layer}, so it may be a custom layer"
        )
    elif layer == "GRU":
        cell = rnn.gru_cell(
            u, recurrent_bias, "zrn", reset_after=reset_after, gate_activation=gate, candidate_activation=activation
        )
    else:
        cell = rnn.lstm_cell(
            rnn.dense(u), "ifco", gate_activation=gate, candidate_activation=activation, output_activation=activation
        )
        states *= 2
    states = [initial_state] if isinstance(initial_state, Node) else list(initial_state) or states
    projected = rnn.project_inputs(rnn.dense(w, *bias), cast(x, FLOAT32))
    if go_backwards:  # Keras leaves the outputs in the order in which it computes them
        projected = mv.take(projected, {1: slice(None, None, -1)})
    outputs, *states = rnn.scan(cell, projected, states, time_axis=1)
    y = outputs if return_sequences else states[0]
    return [y, *states] if return_state else [y]


def _attention(
    query: Node,
    value: Node,
    key: Node | None = None,
    *,
    weights: Weights,
    num_heads: int,
    key_dim: int,
    value_dim: int | None,
    use_bias: bool,
    output_shape: Any = None,
    attention_axes: Any = None,
    use_causal_mask: bool = False,
    return_attention_scores: bool = False,
) -> list[Node]:
    require("the rank of its query", query.rank, 3)
    require("attention_axes", tuple(listed(attention_axes)), (), (1,))
    sources, depths = (query, key or value, value), (key_dim, key_dim, value_dim or key_dim)
    final = listed(output_shape) or [query.shape[-1]]
    pairs = [([x.shape[-1], num_heads, n], [num_heads, n]) for x, n in zip(sources, depths, strict=True)]
    pairs.append(([num_heads, depths[2], *final], final))
    per_projection = 2 if use_bias else 1
    expect(weights, *(shape for pair in pairs for shape in pair[:per_projection]))

    def project(x: Node, number: int) -> Node:
        w, *bias = weights[number * per_projection : (number + 1) * per_projection]
        return biased(matmul(x, reshape(w, (x.shape[-1], -1))), [reshape(b, (-1,)) for b in bias])

    q, k, v = (split_heads(project(cast(x, FLOAT32), number), num_heads) for number, x in enumerate(sources))
    result = attention(q, k, v, band=CAUSAL if use_causal_mask else None)
    y = reshape(project(merge_heads(result.output), 3), (*query.shape[:2], *final))
    return [y, result.weights] if return_attention_scores else [y]


CONVERTERS: dict[str, Converter] = {
    **{layer: partial(_recurrent, layer) for layer in _GATES},
    "MultiHeadAttention": _attention,
}
