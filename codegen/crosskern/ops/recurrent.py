"""The RNN, GRU and LSTM cells of all formats, and the loop that runs a cell over a sequence.

An importer multiplies the inputs of all steps by their weights at once with `project_inputs`, builds a cell from the
recurrent weights, and gives both to `scan`. Weights are `[inputs, gates * units]`, with the gates side by side in the
format's own order, which a string of one letter for each gate describes.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ir.sizes import highest, is_open
from crosskern.ops import functions as fn
from crosskern.ops.basic import apply, broadcast, known, reshape
from crosskern.ops.control import Trip, loop
from crosskern.ops.linear import matmul
from crosskern.ops.movement import split, squeeze, take, transpose
from crosskern.ops.reductions import standardise

Activation: TypeAlias = Callable[[Node], Node]
# Multiplies rows by weights. It is a function so that a format can supply quantised weights.
Linear: TypeAlias = Callable[[Node], Node]
# Takes one step's projected input and then the states, and returns the next states. The first state is the output.
Cell: TypeAlias = Callable[..., Sequence[Node]]

_SIGMOID: Activation = partial(apply, fn.sigmoid)
_TANH: Activation = partial(apply, "tanh")


class LayerNorm(NamedTuple):
    scale: Node
    bias: Node
    epsilon: float


def dense(weights: Node, *biases: Node | None) -> Linear:
    """Returns `x @ weights + biases`, as a function of `x`. The biases are summed first, so they cost one addition."""
    if not (present := [bias for bias in biases if bias]):
        return lambda x: matmul(x, weights)
    total = reduce(partial(apply, "add"), present)
    return lambda x: apply("add", matmul(x, weights), total)


def project_inputs(linear: Linear, x: Node) -> Node:
    """Applies `linear` to the rows of all steps in one matrix product."""
    if is_open(*x.shape[1:]):  # joining those axes would take a copy
        return linear(x)
    rows = linear(reshape(x, (-1, x.shape[-1])))
    return reshape(rows, (*x.shape[:-1], rows.shape[-1]))


def split_gates(x: Node, order: str) -> dict[str, Node]:
    """Splits the last axis evenly, and names each part by its letter in `order`."""
    return dict(zip(order, split(x, -1, [x.shape[-1] // len(order)] * len(order)), strict=True))


def rnn_cell(recurrent: Linear, activation: Activation) -> Cell:
    """Builds a plain (Elman) RNN cell."""
    return lambda x, h: [activation(apply("add", recurrent(h), x))]


def gru_cell(
    weights: Node,
    bias: Node | None,
    order: str,
    *,
    reset_after: bool,
    gate_activation: Activation = _SIGMOID,
    candidate_activation: Activation = _TANH,
) -> Cell:
    """Builds a GRU cell from its recurrent weights and bias.

    `order` is "zrn" or "rzn", for the update gate, the reset gate and the candidate. With `reset_after`, the reset gate
    scales the candidate's product and bias. Without it, the gate scales the state that enters that product.
    """
    sizes = [2 * weights.shape[0], weights.shape[0]]
    whole = dense(weights, bias)
    for_gates, for_candidate = map(dense, split(weights, -1, sizes), split(bias, -1, sizes) if bias else (None, None))

    def step(x: Node, h: Node) -> list[Node]:
        given = split_gates(x, order)
        products = split_gates(whole(h), order) if reset_after else split_gates(for_gates(h), order[:2])
        update, reset = (gate_activation(apply("add", products[gate], given[gate])) for gate in "zr")
        if reset_after:
            from_state = apply("multiply", reset, products["n"])
        else:
            from_state = for_candidate(apply("multiply", reset, h))
        candidate = candidate_activation(apply("add", from_state, given["n"]))
        return [apply(lambda z, new, old: (1 - z) * new + z * old, update, candidate, h)]

    return step


def lstm_cell(
    recurrent: Linear,
    order: str,
    *,
    gate_activation: Activation = _SIGMOID,
    candidate_activation: Activation = _TANH,
    output_activation: Activation = _TANH,
    peepholes: Mapping[str, Node] | None = None,
    layer_norms: Mapping[str, LayerNorm] | None = None,
    cell_clip: float | None = None,
    projection: Linear | None = None,
    projection_clip: float | None = None,
) -> Cell:
    """Builds an LSTM cell, whose states are the output and the cell state.

    The letters of `order` are i, f and o for the input, forget and output gates, c for the candidate, and _ for columns
    that are not used. If i or f is absent, the two are coupled: the absent gate is one minus the other.
    `peepholes` and `layer_norms` have an entry for each letter that they apply to.
    """

    def activated(gate: str, sums: Mapping[str, Node], c: Node) -> Node:
        total = sums[gate]
        if peepholes and gate in peepholes:
            total = apply(lambda t, c, w: t + c * w, total, c, peepholes[gate])
        if layer_norms:
            scale, bias, epsilon = layer_norms[gate]
            total = apply(lambda t, w, b: t * w + b, standardise(total, [-1], epsilon), scale, bias)
        return candidate_activation(total) if gate == "c" else gate_activation(total)

    def step(x: Node, h: Node, c: Node) -> list[Node]:
        sums = split_gates(apply("add", recurrent(h), x), order)
        gates = {gate: activated(gate, sums, c) for gate in "ifc" if gate in sums}
        input_gate = gates.get("i") or apply("subtract", 1, gates["f"])
        forget_gate = gates.get("f") or apply("subtract", 1, gates["i"])
        c = clipped(apply(lambda f, old, i, new: f * old + i * new, forget_gate, c, input_gate, gates["c"]), cell_clip)
        h = apply("multiply", activated("o", sums, c), output_activation(c))
        return [clipped(projection(h), projection_clip) if projection else h, c]

    return step


def clipped(x: Node, limit: float | None) -> Node:
    """Clips to plus or minus `limit`, if there is one."""
    return x if limit is None else apply(fn.clip, x, -limit, limit)


def scan(
    cell: Cell,
    x: Node,
    states: Sequence[Node],
    *,
    time_axis: int = 0,
    reverse: bool = False,
    lengths: Node | None = None,
) -> list[Node]:
    """Runs a cell over projected inputs. Returns the outputs in the order of `x`, and then the last states.

    `lengths` has the number of steps of each sequence in the batch. Beyond it, the outputs are zero and the states stay
    as they are. A sequence with no steps ends with states of zero, as in ONNX Runtime.
    """
    steps = x.shape[time_axis]

    def step(trip: int, states: Sequence[Node]) -> Trip:
        t = steps - 1 - trip if reverse else trip
        row = squeeze(take(x, {time_axis: slice(t, t + 1)}), [time_axis])
        states = _where_running(lengths, t, cell(row, *states), states)
        return Trip(states, _where_running(lengths, t, states[:1], [0]))

    batch = x.shape[1 - time_axis : 2 - time_axis] if x.rank == 3 else ()
    states = [broadcast(state, (*batch, state.shape[-1])) for state in states]
    states, (outputs,), *_ = loop(step, states, steps)
    outputs = take(outputs, {0: slice(None, None, -1)}) if reverse else outputs
    order = (1, 0, 2) if time_axis else range(outputs.rank)
    return [transpose(outputs, order), *_where_running(lengths, 0, states, [0] * len(states))]


def _where_running(lengths: Node | None, t: int, values: Sequence[Node], others: Sequence[Node | float]) -> list[Node]:
    """Selects `values` for the sequences that have a step `t`, and `others` for the rest."""
    if not lengths or (lengths.is_static and (known(lengths, "sequence lengths") > highest(t)).all()):
        return list(values)
    is_running = apply("less", t, reshape(lengths, (-1, 1)))
    return [apply(select, is_running, value, other) for value, other in zip(values, others, strict=True)]
