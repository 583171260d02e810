"""TFLite's recurrent operators other than the plain sequence LSTM. Each gives its results, and then its new states."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import Converter, choice, require
from crosskern.importers.tflite.codes import factor
from crosskern.importers.tflite.encoding import Encoding, Encodings
from crosskern.importers.tflite.lstm import SQUASHES, float_linear, sequence_lstm
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, INT8, INT16, INT32
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops import quantised
from crosskern.ops import recurrent as rnn
from crosskern.ops.basic import apply, cast, constant, known, reshape
from crosskern.ops.functions import clip
from crosskern.ops.reductions import reduce
from crosskern.ops.rescale import rescale


def _transposed(w: Node) -> Node:
    return constant(known(w, "weights").T)


def _linear(x: Node, w: Node, own: Encoding, is_asymmetric: bool, bias: Node | None = None) -> rnn.Linear:
    require("the type of its input", x.dtype.name, "float32")
    return float_linear(_transposed(w), lambda: np.array([own.scale]), is_asymmetric, bias)


def _sequence_rnn(
    x: Node,
    w: Node,
    r: Node,
    bias: Node,
    state: Node,
    *,
    ins: Encodings,
    fused_activation_function: str,
    time_major: bool,
    asymmetric_quantize_inputs: bool,
    reverse: bool = False,
) -> tuple[Node, Node]:
    squash, time = choice("fused_activation_function", fused_activation_function, SQUASHES), 0 if time_major else 1
    if state.shape[0] != x.shape[1 - time]:
        raise InputError(f"its state is for a batch of {state.shape[0]}, not {x.shape[1 - time]}")
    projected = rnn.project_inputs(_linear(x, w, ins[1], asymmetric_quantize_inputs, bias), x)
    cell = rnn.rnn_cell(_linear(state, r, ins[2], asymmetric_quantize_inputs), partial(apply, squash))
    y, state = rnn.scan(cell, projected, [state], time_axis=time, reverse=reverse)
    return y, state


def _rnn(
    x: Node, *rest: Node, ins: Encodings, fused_activation_function: str, asymmetric_quantize_inputs: bool
) -> tuple[Node, Node]:
    _, state = _sequence_rnn(
        mv.unsqueeze(x, [0]),
        *rest,
        ins=ins,
        fused_activation_function=fused_activation_function,
        time_major=True,
        asymmetric_quantize_inputs=asymmetric_quantize_inputs,
    )
    return state, state


def _both_ways(
    one_way: Any, ways: Sequence[Sequence[int]], operands: Sequence[Any], ins: Encodings, merge: bool, **options: Any
) -> list[Node]:
    """`ways` has the positions of each direction's operands."""
    require("the type of its input", operands[0].dtype.name, "float32")
    if any(x and x.size for x in operands[ways[1][-1] + 1 :]):
        raise NotSupported("an auxiliary input is not supported")
    results, states = [], []
    for positions, reverse in zip(ways, (False, True), strict=True):
        own = [operands[n] for n in positions]
        y, *last = one_way(operands[0], *own, ins=[ins[n] for n in (0, *positions)], reverse=reverse, **options)
        results.append(y)
        states += last
    return [*([mv.concat(results, -1)] if merge else results), *states]


def _bidirectional_rnn(
    *operands: Node | None,
    ins: Encodings,
    fused_activation_function: str,
    time_major: bool,
    merge_outputs: bool,
    asymmetric_quantize_inputs: bool,
) -> list[Node]:
    require("the type of its weights", ins[1].dtype.name, "float32")  # with int8, LiteRT is no reference: it may crash
    one_way = partial(
        _sequence_rnn,
        fused_activation_function=fused_activation_function,
        asymmetric_quantize_inputs=asymmetric_quantize_inputs,
    )
    return _both_ways(one_way, (range(1, 5), range(5, 9)), operands, ins, merge_outputs, time_major=time_major)


def _bidirectional_lstm(
    *operands: Node | None,
    ins: Encodings,
    out: Encoding,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    merge_outputs: bool,
    asymmetric_quantize_inputs: bool,
) -> list[Node]:
    if merge_outputs and not time_major and any(x and x.shape[0] > 1 for x in operands[:1]):
        raise InputError("merge_outputs takes a batch of 1 unless time_major is set: LiteRT mixes up the states")
    one_way = partial(
        sequence_lstm,
        out=out,
        fused_activation_function=fused_activation_function,
        cell_clip=cell_clip,
        proj_clip=proj_clip,
        asymmetric_quantize_inputs=asymmetric_quantize_inputs,
    )
    ways = (*range(1, 18), 35, 36), (*range(18, 35), 37, 38)
    return _both_ways(one_way, ways, operands, ins, merge_outputs, time_major=time_major)


def _svdf(
    x: Node,
    features: Node,
    times: Node,
    bias: Node | None,
    state: Node,
    *,
    ins: Encodings,
    out: Encoding,
    rank: int,
    fused_activation_function: str,
    asymmetric_quantize_inputs: bool,
) -> tuple[Node, Node]:
    """Each filter weighs the last values of one feature, which the state keeps. `rank` filters add up to a unit."""
    if x.dtype == INT8:
        require("fused_activation_function", fused_activation_function, "RELU")  # which LiteRT does not apply
        require("the types of its time weights and state", (times.dtype.name, state.dtype.name), ("int16", "int16"))
        gain = factor(ins[0].ratio(ins[4], ins[1].scale))
        sums = quantised.matmul(x, ins[0].zero_point, _transposed(features))
        news = apply(lambda total: expr.narrow(clip(rescale(total, *gain), -(2**15), 2**15 - 1), INT16), sums)
        weights = cast(times, INT32)
    else:
        news = _linear(x, features, ins[1], asymmetric_quantize_inputs)(x)
        weights = apply("multiply", cast(times, FLOAT32), float(ins[2].scale)) if ins[2].is_8_bit else times
    older = mv.take(reshape(state, (x.shape[0], *times.shape)), {2: slice(1, None)})
    memory = mv.concat([older, mv.unsqueeze(news, [2])], 2)
    terms = reshape(apply("multiply", cast(memory, weights.dtype), weights), (x.shape[0], -1, rank * times.shape[1]))
    totals = apply("add", reduce("add", terms, [2], keep=False), bias or 0)
    if x.dtype == INT8:
        result = apply(lambda t: out.code(rescale(t, *factor(ins[4].ratio(out, ins[2].scale)))), totals)
    else:
        result = apply(choice("fused_activation_function", fused_activation_function, SQUASHES), totals)
    return result, reshape(memory, state.shape)


CONVERTERS: dict[str, Converter] = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": _bidirectional_lstm,
    "BIDIRECTIONAL_SEQUENCE_RNN": _bidirectional_rnn,
    "RNN": _rnn,
    "SVDF": _svdf,
    "UNIDIRECTIONAL_SEQUENCE_RNN": _sequence_rnn,
}
