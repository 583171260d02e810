"""UNIDIRECTIONAL_SEQUENCE_LSTM. Floats and dynamic-range weights use the shared cell, and codes have exact ones here.

The gates' weights lie side by side, so a step has one matrix product, and the inputs of all steps share another.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import Converter, choice, require
from crosskern.importers.tflite import curves, hybrid
from crosskern.importers.tflite.codes import factor
from crosskern.importers.tflite.encoding import ACTIVATIONS, Encoding, Encodings
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT8, INT16, INT32, Array
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Node
from crosskern.ops import fixed_point as fx
from crosskern.ops import functions as fn
from crosskern.ops import movement as mv
from crosskern.ops import quantised, wide_products
from crosskern.ops import recurrent as rnn
from crosskern.ops.basic import apply, cast, constant, known, reshape
from crosskern.ops.rescale import fixed_point, rescale, rescale_wide, rounding_shift

# Positions of operands. Those that are per gate are the input gate's, which the other gates' follow.
_FROM_INPUT, _FROM_OUTPUT, _BIAS, _PROJECTION, _PROJECTION_BIAS, _OUTPUT, _CELL, _NORM = 1, 5, 12, 16, 17, 18, 19, 20
_INPUT_GATE, _FORGET_GATE, _CELL_GATE, _OUTPUT_GATE = range(4)
_PEEPHOLES = {_INPUT_GATE: 9, _FORGET_GATE: 10, _OUTPUT_GATE: 11}
_LETTERS = "ifco"

SQUASHES: dict[str, Callable[[Expr], Expr]] = {
    **{name: partial(fn.clip, low=low, high=high) for name, (low, high) in ACTIVATIONS.items()},
    "TANH": partial(expr.call, "tanh"),
}


@dataclass(frozen=True)
class _Operands:
    nodes: dict[int, Node]  # those that are present
    encodings: Encodings

    @property
    def gates(self) -> range:
        """Without weights of its own, the input gate is one less the forget gate."""
        return range(_INPUT_GATE if _FROM_INPUT in self.nodes else _FORGET_GATE, 4)

    def per_gate(self, first: int) -> list[int]:
        return [first + gate for gate in self.gates]

    def joined(self, positions: Sequence[int]) -> Node:
        """Matrices or vectors side by side, outputs last."""
        return constant(np.concatenate([known(self.nodes[n], "weights") for n in positions]).T)

    def scales(self, positions: Sequence[int]) -> Array:
        """For each column of `joined`."""
        return np.concatenate([np.full(self.nodes[n].shape[0], self.encodings[n].scale) for n in positions])

    def split(self, sums: Node) -> dict[int, Node]:
        size = sums.shape[-1] // len(self.gates)
        return dict(zip(self.gates, mv.split(sums, -1, [size] * len(self.gates)), strict=True))


def float_linear(w: Node, scales: Callable[[], Array], is_asymmetric: bool, bias: Node | None = None) -> rnn.Linear:
    """Returns `x @ w + bias` as a function of float32 rows. Only int8 (dynamic-range) weights have `scales`."""
    require("the type of weights for float32 data", w.dtype.name, "float32", "int8")
    if w.dtype == FLOAT32:
        return rnn.dense(w, bias)
    product = partial(hybrid.matmul, w=w, scales=scales(), is_asymmetric=is_asymmetric)
    return (lambda x: apply("add", product(x), bias)) if bias else product


def _within(x: Expr, limit: float) -> Expr:
    return fn.clip(x, -limit, limit) if limit > 0 else x


def _float_cell(
    given: _Operands, activation: str, cell_clip: float, proj_clip: float, is_asymmetric: bool
) -> tuple[rnn.Linear, rnn.Cell]:
    """Returns the input projection and the cell."""
    nodes, squash = given.nodes, partial(apply, choice("fused_activation_function", activation, SQUASHES))

    def product(positions: Sequence[int], bias: Node | None = None) -> rnn.Linear:
        return float_linear(given.joined(positions), lambda: given.scales(positions), is_asymmetric, bias)

    def peephole(position: int) -> Node:
        scale = float(given.encodings[position].scale) if nodes[position].dtype == INT8 else 1.0
        return apply("multiply", cast(nodes[position], FLOAT32), scale)

    norms = {}
    if _NORM + _FORGET_GATE in nodes:
        norms = {_LETTERS[n]: rnn.LayerNorm(nodes[_NORM + n], nodes[_BIAS + n], 1e-8) for n in given.gates}
    linear = product(given.per_gate(_FROM_INPUT), None if norms else given.joined(given.per_gate(_BIAS)))
    return linear, rnn.lstm_cell(
        product(given.per_gate(_FROM_OUTPUT)),
        _LETTERS[given.gates.start :],
        candidate_activation=squash,
        output_activation=squash,
        peepholes={_LETTERS[n]: peephole(position) for n, position in _PEEPHOLES.items() if position in nodes},
        layer_norms=norms,
        cell_clip=cell_clip if cell_clip > 0 else None,
        projection=product([_PROJECTION], nodes.get(_PROJECTION_BIAS)) if _PROJECTION in nodes else None,
        projection_clip=proj_clip if proj_clip > 0 else None,
    )


def _saturated(x: Expr) -> Expr:
    return fn.clip(x, -(2**15), 2**15 - 1)


def _integer_cell(
    given: _Operands, hidden: Encoding, out: Encoding, cell_clip: float, proj_clip: float
) -> tuple[rnn.Linear, rnn.Cell]:
    """Returns the input projection and the cell for int8, with LiteRT's exact arithmetic.

    Gates are 16-bit Q3 before their activation and Q0 after it. The cell's scale is a power of two.
    """
    nodes, encodings = given.nodes, given.encodings
    if _NORM + _FORGET_GATE in nodes:
        raise NotSupported("layer normalisation is not supported in int8")
    exponent = round(float(np.log2(encodings[_CELL].scale)))
    require("the type of its cell state", nodes[_CELL].dtype.name, "int16")
    require("the base-2 logarithm of its cell state's scale", exponent, *range(-15, -8))
    cell_limit = int(min(float(cell_clip / encodings[_CELL].scale), 2**15 - 1))

    def product(
        positions: Sequence[int], own: Encoding, zero: int, unit: float, bias: Node | None
    ) -> Callable[[Node], Node]:
        w = given.joined(positions)
        require("the type of weights for int8 data", w.dtype.name, "int8")
        factors = [constant(part) for part in fixed_point(given.scales(positions) * own.scale / np.float32(unit))]

        def scaled(x: Node) -> Node:
            sums = quantised.matmul(x, zero, w)
            return apply(rescale, apply("add", sums, bias) if bias else sums, *factors)

        return scaled

    source, state = encodings[0], encodings[_OUTPUT]
    feed = product(given.per_gate(_FROM_INPUT), source, source.zero_point, 2**-12, given.joined(given.per_gate(_BIAS)))
    recur = product(given.per_gate(_FROM_OUTPUT), state, state.zero_point, 2**-12, None)
    hidden_zero = -hidden.zero_point if _PROJECTION in nodes else hidden.zero_point  # as LiteRT has it
    to_hidden = factor(np.float32(2**-30 / float(hidden.scale)))

    def gate(n: int, sums: dict[int, Node], cell: Node) -> Node:
        total = sums[n]
        if (position := _PEEPHOLES.get(n, -1)) in nodes:
            gain = factor(float(encodings[position].scale) * 2.0 ** (exponent + 12))
            total = apply(
                lambda t, c, w: _saturated(t + rescale(c * w, *gain)), total, cell, cast(nodes[position], INT32)
            )
        return apply(lambda t: (fx.tanh if n == _CELL_GATE else fx.logistic)(t, 3, 16), total)

    def remember(forget: Expr, cell: Expr, admit: Expr, news: Expr) -> Expr:
        total = rounding_shift(forget * cell, 15) + rounding_shift(admit * news, 30 + exponent)
        return _within(total, cell_limit) if cell_limit > 0 else _saturated(total)

    def reveal(share: Expr, cell: Expr) -> Expr:
        value = rescale(share * fx.tanh(cell, 15 + exponent, 16), *to_hidden)
        return expr.narrow(fn.clip(value + hidden_zero, -128, 127), INT8)

    if _PROJECTION in nodes:
        project = product([_PROJECTION], hidden, hidden_zero, float(state.scale), nodes.get(_PROJECTION_BIAS))
        output_limit = int(min(float(proj_clip / out.scale), 127))

    def step(fed: Node, output: Node, stored: Node) -> tuple[Node, Node]:
        sums, cell = given.split(apply(lambda a, b: _saturated(a + b), fed, recur(output))), cast(stored, INT32)
        forget = gate(_FORGET_GATE, sums, cell)
        admit = gate(_INPUT_GATE, sums, cell) if _INPUT_GATE in sums else apply("subtract", 2**15 - 1, forget)
        cell = apply(remember, forget, cell, admit, gate(_CELL_GATE, sums, cell))
        output = apply(reveal, gate(_OUTPUT_GATE, sums, cell), cell)
        if _PROJECTION in nodes:
            output = apply(lambda v: _within(state.code(v), output_limit), project(output))
        return output, apply(lambda c: expr.narrow(c, INT16), cell)

    return lambda x: apply(_saturated, feed(x)), step


def _wide_cell(given: _Operands, cell_clip: float) -> tuple[rnn.Linear, rnn.Cell]:
    """Returns the input projection and the cell for int16, with TFLite Micro's arithmetic. LiteRT has none."""
    nodes, encodings = given.nodes, given.encodings
    if nodes.keys() != {*range(_FROM_INPUT, _FROM_OUTPUT + 4), *range(_BIAS, _BIAS + 4), _OUTPUT, _CELL}:
        raise NotSupported("coupled gates, peepholes, projections and layer normalisation are not supported in int16")
    exponent = encodings[_CELL].exponent or 0
    require("the base-2 logarithm of its cell state's scale", exponent, *range(-15, -8))
    unit = float(encodings[_CELL].scale)
    cell_limit = int(min(cell_clip / unit, 2**15 - 1))

    def product(first: int, own: Encoding, bias: Array) -> rnn.Linear:
        w, scales = given.joined(given.per_gate(first)), given.scales(given.per_gate(first)) * own.scale
        require("the type of weights for int16 data", w.dtype.name, "int8")
        factors = scales.astype(FLOAT64) * 2**12
        return lambda x: apply(_saturated, rescale_wide(wide_products.matmul(x, w), factors, bias))

    def times(a: Expr, b: Expr, real: float) -> Expr:
        return _saturated(rescale(expr.cast(a, INT32) * expr.cast(b, INT32), *factor(real)))

    def remember(forget: Expr, cell: Expr, admit: Expr, news: Expr) -> Expr:
        total = _saturated(times(forget, cell, 2**-15) + times(admit, news, 2**-30 / unit))
        return expr.narrow(fn.clip(total, -cell_limit, cell_limit) if cell_clip > 0 else total, INT16)

    recur, to_output = product(_FROM_OUTPUT, encodings[_OUTPUT], np.array(0)), 2**-30 / float(encodings[_OUTPUT].scale)

    def step(fed: Node, output: Node, cell: Node) -> tuple[Node, Node]:
        sums = given.split(apply(lambda a, b: _saturated(a + b), fed, recur(output)))
        admit, forget, news, share = (curves.sigmoid(n == _CELL_GATE, sums[n], 3, 0) for n in given.gates)
        cell = apply(remember, forget, cell, admit, news)
        squashed = curves.sigmoid(True, cell, 3 << max(exponent + 12, 0), max(-12 - exponent, 0))
        return apply(lambda a, b: expr.narrow(times(a, b, to_output), INT16), squashed, share), cell

    return product(_FROM_INPUT, encodings[0], known(given.joined(given.per_gate(_BIAS)), "bias")), step


def sequence_lstm(
    x: Node,
    *rest: Node | None,
    ins: Encodings,
    out: Encoding,
    intermediates: Encodings = (),
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    asymmetric_quantize_inputs: bool,
    diagonal_recurrent_tensors: bool = False,
    reverse: bool = False,
) -> tuple[Node, Node, Node]:
    """The outputs of all steps, and the two states after the last."""
    require("diagonal_recurrent_tensors", diagonal_recurrent_tensors, False)
    require("the type of its input", x.dtype.name, "float32", "int8", "int16")
    given = _Operands({n: node for n, node in enumerate(rest, 1) if node}, ins)
    if x.dtype != FLOAT32:
        require("fused_activation_function", fused_activation_function, "TANH")
    if x.dtype == INT16:
        feed, step = _wide_cell(given, cell_clip)
    elif x.dtype == INT8:
        require("the number of its intermediate tensors", len(intermediates), 5)
        feed, step = _integer_cell(given, intermediates[4], out, cell_clip, proj_clip)
    else:
        feed, step = _float_cell(given, fused_activation_function, cell_clip, proj_clip, asymmetric_quantize_inputs)
    time = 0 if time_major else 1
    batch, (first_output, first_cell) = x.shape[1 - time], (given.nodes[n] for n in (_OUTPUT, _CELL))
    size = given.nodes[_BIAS + _FORGET_GATE].size
    if first_cell.size != batch * size:
        raise InputError(f"its state is for a batch of {first_cell.size // size}, not {batch}")
    output, cell = reshape(first_output, (batch, -1)), reshape(first_cell, (batch, -1))
    projected = rnn.project_inputs(feed, x)
    y, output, cell = rnn.scan(step, projected, [output, cell], time_axis=time, reverse=reverse)
    return y, reshape(output, first_output.shape), reshape(cell, first_cell.shape)


CONVERTERS: dict[str, Converter] = {"UNIDIRECTIONAL_SEQUENCE_LSTM": sequence_lstm}
