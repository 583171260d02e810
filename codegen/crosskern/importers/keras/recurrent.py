"""Translates Keras' recurrent layers and their cells into the shared operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from crosskern.errors import NotSupported
from crosskern.importers.keras.activations import Activation
from crosskern.importers.keras.images import convolved
from crosskern.importers.keras.operands import leaves
from crosskern.importers.keras.signatures import with_settings_of
from crosskern.importers.keras.weights import Weights, biased, expect, expect_with_bias
from crosskern.importers.model import Converter, require
from crosskern.ir.dtypes import FLOAT32
from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops import recurrent as rnn
from crosskern.ops.basic import apply, broadcast, cast, constant, reshape

_GATES = {"SimpleRNN": 1, "GRU": 3, "LSTM": 4}


class _Recurrence(NamedTuple):
    cell: rnn.Cell
    projected: Node  # the inputs of all steps, times their weights
    zeros: list[Node]  # the states to start from


def sequence_and_states(x: Any, initial_state: Any) -> tuple[Node, list[Node]]:
    """Keras 2 saves the initial states as further operands, and Keras 3 as a keyword."""
    sequence, *states = leaves(x)
    return sequence, [cast(state, FLOAT32) for state in states or leaves(initial_state)]


def _lstm(recurrent: rnn.Linear, gate: Activation, activation: Activation) -> rnn.Cell:
    return rnn.lstm_cell(
        recurrent, "ifco", gate_activation=gate, candidate_activation=activation, output_activation=activation
    )


def _dense(
    layer: str,
    x: Node,
    *,
    weights: Weights,
    units: int,
    activation: Activation,
    use_bias: bool,
    recurrent_activation: Activation | None = None,
    reset_after: bool = False,
) -> _Recurrence:
    batch, _, depth = x.shape
    width = _GATES[layer] * units
    shapes = [(depth, width), (units, width)]
    bias_shape = (2, width) if reset_after else (width,)
    w, u, *bias = expect(weights, *shapes, bias_shape) if use_bias else expect(weights, *shapes)
    recurrent_bias = None
    if reset_after and bias:
        bias[0], recurrent_bias = mv.split(bias[0], 0, [1, 1])
    zeros = [broadcast(constant(0, FLOAT32), (batch, units))]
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
        cell, zeros = _lstm(rnn.dense(u), gate, activation), zeros * 2
    return _Recurrence(cell, rnn.project_inputs(rnn.dense(w, *bias), x), zeros)


def _convolutional(
    x: Node,
    *,
    weights: Weights,
    filters: int,
    kernel_size: Sequence[int],
    strides: Sequence[int],
    padding: str,
    dilation_rate: Sequence[int],
    activation: Activation,
    recurrent_activation: Activation,
    use_bias: bool,
    data_format: str = "channels_last",
) -> _Recurrence:
    require("data_format", data_format, "channels_last")
    shapes = [(*kernel_size, depth, 4 * filters) for depth in (x.shape[-1], filters)]
    w, u, *bias = expect_with_bias(weights, *shapes, channels=4 * filters, use_bias=use_bias)
    frames = biased(convolved(reshape(x, (-1, *x.shape[2:])), w, padding, strides, dilation_rate), bias)
    zeros = broadcast(constant(0, FLOAT32), (x.shape[0], *frames.shape[1:-1], filters))
    cell = _lstm(lambda h: convolved(h, u, "same"), recurrent_activation, activation)
    return _Recurrence(cell, reshape(frames, (*x.shape[:2], *frames.shape[1:])), [zeros, zeros])


def _skipping(recurrence: _Recurrence, mask: Node, gives_zeros: bool) -> _Recurrence:
    """Makes a cell keep its states at a masked step, and repeat its last output there or give zeros.

    The mask becomes the last channel of the inputs, and the output a further state before the others.
    """
    cell, projected, zeros = recurrence
    flags = reshape(cast(mask, FLOAT32), (*projected.shape[:2], *[1] * (projected.rank - 2)))

    def step(x: Node, output: Node, *states: Node) -> list[Node]:
        given, flag = mv.split(x, -1, [x.shape[-1] - 1, 1])
        new = cell(given, *states)
        pairs = zip((new[0], *new), (zeros[0] if gives_zeros else output, *states), strict=True)
        return [apply(lambda is_real, a, b: select(is_real > 0, a, b), flag, *pair) for pair in pairs]

    return _Recurrence(step, mv.concat([projected, broadcast(flags, (*projected.shape[:-1], 1))], -1), zeros)


def _layer(build: Callable[..., _Recurrence]) -> Converter:
    """The converter that runs a cell over a sequence."""

    @with_settings_of(build)
    def converter(
        x: Any,
        initial_state: Any = None,
        *,
        return_sequences: bool,
        return_state: bool,
        go_backwards: bool,
        mask: Node | None = None,
        zero_output_for_mask: bool = False,
        **settings: Any,
    ) -> list[Node]:
        sequence, states = sequence_and_states(x, initial_state)
        recurrence = build(cast(sequence, FLOAT32), **settings)
        cell, projected, zeros = _skipping(recurrence, mask, zero_output_for_mask) if mask else recurrence
        start = [*(zeros[:1] if mask else ()), *(states or zeros)]
        if go_backwards:  # Keras leaves the outputs in the order in which it computes them
            projected = mv.take(projected, {1: slice(None, None, -1)})
        time_axis = 1 if projected.rank == 3 else 0
        outputs, *states = rnn.scan(cell, mv.move_axis(projected, 1, time_axis), start, time_axis=time_axis)
        y = mv.move_axis(outputs, time_axis, 1) if return_sequences else states[0]
        return [y, *states[-len(zeros) :]] if return_state else [y]

    return converter


def _step(build: Callable[..., _Recurrence]) -> Converter:
    """The converter of a cell that a model calls itself, for one step."""

    @with_settings_of(build)
    def converter(x: Node, states: Any, **settings: Any) -> list[Node]:
        cell, projected, _ = build(mv.unsqueeze(cast(x, FLOAT32), [1]), **settings)
        new = cell(mv.squeeze(projected, [1]), *leaves(states))
        return [new[0], *new]

    return converter


LAYERS: dict[str, Converter] = {
    **{name: _layer(partial(_dense, name)) for name in _GATES},
    **{f"ConvLSTM{n}D": _layer(_convolutional) for n in (1, 2, 3)},
}
CONVERTERS: dict[str, Converter] = {**LAYERS, **{f"{name}Cell": _step(partial(_dense, name)) for name in _GATES}}
