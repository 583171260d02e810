"""Translates ONNX's RNN, GRU and LSTM, and ONNX Runtime's quantised LSTM, into the shared cells."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import Converter, choice, require
from crosskern.importers.onnx.quantised import dynamic_product
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops import functions as fn
from crosskern.ops import recurrent as rnn
from crosskern.ops.basic import apply, broadcast, cast, constant, counting
from crosskern.ops.checks import reject_outside
from crosskern.ops.movement import concat, gather, matrix_transpose, pick_elements, split, stack, transpose
from crosskern.ops.reductions import along, reduce

# Each with the defaults of the alpha and beta that it takes, or None where runtimes agree on no default.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float | None, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (None, None)),
    "elu": (fn.elu, (1.0,)),
    "hardsigmoid": (fn.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (fn.leaky_relu, (0.01,)),
    "relu": (fn.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * call("tanh", x * beta), (None, None)),
    "sigmoid": (fn.sigmoid, ()),
    "softplus": (fn.softplus, ()),
    "softsign": (fn.softsign, ()),
    "tanh": (partial(call, "tanh"), ()),
    "thresholdedrelu": (lambda x, alpha: select(x > alpha, x, 0), (None,)),
}
# The number of gates, and the default activations of one direction.
_OPERATORS = {"RNN": (1, ["Tanh"]), "GRU": (3, ["Sigmoid", "Tanh"]), "LSTM": (4, ["Sigmoid", "Tanh", "Tanh"])}


def _row(x: Node, position: int) -> Node:
    return gather(x, constant(position), 0)


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[rnn.Activation]:
    """Binds each activation to the next alpha and the next beta, if it has such a parameter."""
    supplies = iter(alphas), iter(betas)

    def bound(name: str) -> rnn.Activation:
        function, defaults = choice("activations", name.lower(), _ACTIVATIONS)
        parameters = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        if None in parameters:
            raise NotSupported(f"its activation {name} lacks a value in activation_alpha or activation_beta")
        return partial(apply, lambda x: function(x, *parameters))

    functions = [bound(name) for name in names]
    if any(value for supply in supplies for value in supply):
        raise NotSupported("activation_alpha or activation_beta has more values than its activations take")
    return functions


def _after_clip(activation: rnn.Activation, limit: float | None) -> rnn.Activation:
    return lambda x: activation(rnn.clipped(x, limit))


def _quantised(weights: Node, scale: Node, zero_point: Node, *biases: Node) -> rnn.Linear:
    """As `rnn.dense`, for weights that are codes. It quantises all the rows that it is given with one scale."""

    def product(x: Node) -> Node:
        return dynamic_product(x, weights, scale, zero_point)

    return (lambda x: apply("add", product(x), apply("add", *biases))) if biases else product


def _ragged_scan(
    linear: rnn.Linear, cell: rnn.Cell, x: Node, states: Sequence[Node], reverse: bool, lengths: Node, has_y: bool
) -> list[Node]:
    """Runs a quantised LSTM over sequences of several lengths, which affect each other through their shared scales.

    As in ONNX Runtime, they all start together in either direction, the inputs' scale covers the steps up to the end
    of the longest, and a sequence that has ended counts with an output of zero, or with its last one if there is no Y.
    """
    times, ends = along(counting(x.shape[0], lengths.dtype), 0, 3), along(lengths, 1, 3)

    def in_order(rows: Node) -> Node:
        places = apply(lambda t, end: select(t < end, end - 1 - t, t), times, ends, shape=rows.shape)
        return pick_elements(rows, places, 0) if reverse else rows

    def step(row: Node, h: Node, c: Node) -> Sequence[Node]:
        sums, flag = split(row, -1, [row.shape[-1] - 1, 1])
        return cell(sums, apply("multiply", h, flag), c)

    x = apply(lambda t, end, value: select(t < end, value, 0), times, reduce("max", lengths, [0]), in_order(x))
    counts = apply(lambda t, end: t <= end if has_y else (t <= end) | (end > 0), times, ends)
    rows = concat([rnn.project_inputs(linear, x), cast(counts, x.dtype)], 2)
    outputs, *last = rnn.scan(step, rows, states, lengths=lengths)
    return [in_order(outputs), *last]


def _recurrent(
    op: str,
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    initial_h: Node | None = None,
    initial_c: Node | None = None,
    peepholes: Node | None = None,
    *coding: Node,
    has_first_output: bool,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Node]:
    """`coding` has the scale and zero point of W and then of R, if these are codes, which are stored transposed."""
    if coding:
        w, r = matrix_transpose(w), matrix_transpose(r)
    gates, usual = _OPERATORS[op]
    given = [initial_h, initial_c] if op == "LSTM" else [initial_h]
    reversals = choice("direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    require("layout", layout, 0, 1)
    order = (1, 0, 2) if layout else (0, 1, 2)
    x = transpose(x, order)
    (steps, batch, depth), hidden, count = x.shape, hidden_size or r.shape[-1], len(reversals)
    width = gates * hidden
    bias = bias or constant(np.zeros((count, 2 * width), x.dtype))
    initial = [transpose(s, order) if s else broadcast(constant(0, x.dtype), (count, batch, hidden)) for s in given]
    shapes = {
        "W": (w, (count, width, depth)),
        "R": (r, (count, width, hidden)),
        "B": (bias, (count, 2 * width)),
        "sequence_lens": (lengths, (batch,)),
        "P": (peepholes, (count, 3 * hidden)),
        **{f"initial_{name}": (state, (count, batch, hidden)) for name, state in zip("hc", initial, strict=False)},
    }
    for role, (operand, shape) in shapes.items():
        if operand and operand.shape != shape:
            raise InputError(f"its {role} must be {list(shape)}, not {list(operand.shape)}")
    if lengths:
        reject_outside(lengths, 0, steps, "a sequence length")
    functions = _activations(activations or usual * count, activation_alpha, activation_beta)
    if len(functions) not in (len(usual) * count, 2 if op == "RNN" else None):  # RNN's default lists two
        raise NotSupported(f"it needs {len(usual) * count} activations, not {len(functions)}")
    results = []
    for n, reverse in enumerate(reversals):
        input_weights, weights = matrix_transpose(_row(w, n)), matrix_transpose(_row(r, n))
        input_bias, recurrent_bias = split(_row(bias, n), 0, [width, width])
        own = functions[n * len(usual) : (n + 1) * len(usual)]
        f, *g = (_after_clip(activation, clip) for activation in own[:2])
        if coding:
            w_scale, w_zero, r_scale, r_zero = (_row(values, n) for values in coding)
            linear = _quantised(input_weights, w_scale, w_zero, input_bias, recurrent_bias)
            recurrent = _quantised(weights, r_scale, r_zero)
        else:
            linear, recurrent = rnn.dense(input_weights, input_bias, recurrent_bias), rnn.dense(weights)
        if op == "RNN":
            cell = rnn.rnn_cell(recurrent, f)
        elif op == "GRU":
            linear = rnn.dense(input_weights, input_bias)
            cell = rnn.gru_cell(
                weights,
                recurrent_bias,
                "zrn",
                reset_after=bool(linear_before_reset),
                gate_activation=f,
                candidate_activation=g[0],
            )
        else:
            cell = rnn.lstm_cell(
                recurrent,
                "io_c" if input_forget else "iofc",
                gate_activation=f,
                candidate_activation=g[0],
                output_activation=own[2],
                peepholes=rnn.split_gates(_row(peepholes, n), "iof") if peepholes else None,
            )
        first = [_row(state, n) for state in initial]
        if coding and lengths:
            results.append(_ragged_scan(linear, cell, x, first, reverse, lengths, has_first_output))
        else:
            results.append(rnn.scan(cell, rnn.project_inputs(linear, x), first, reverse=reverse, lengths=lengths))
    outputs, *states = zip(*results, strict=True)
    y = transpose(stack(outputs, 1), (2, 0, 1, 3) if layout else range(4))
    return [y, *(stack(state, layout) for state in states)]


CONVERTERS: dict[str, Converter] = {op: partial(_recurrent, op) for op in _OPERATORS}
CONVERTERS["com.microsoft.DynamicQuantizeLSTM"] = CONVERTERS["LSTM"]
