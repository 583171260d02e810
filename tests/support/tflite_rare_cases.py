"""Random single-operator TFLite models, for the operators that sort, scatter, recur, detect and transform."""

import struct
from dataclasses import replace

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from tests.support.tflite_cases import ALL, FLOAT, HYBRID, SIGNED, moving, pool, same, with_constants
from tests.support.tflite_models import Op, Tensor, fixed, given, serialise

POST_PROCESS = "TFLite_Detection_PostProcess"
TRANSPOSE_BIAS = "Convolution2DTransposeBias"


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def serialise_custom(op):
    """Its options are a dictionary, or bytes."""
    stored = op.options if isinstance(op.options, bytes) else flexbuffers.Dumps(op.options)
    model = schema.ModelT.InitFromPackedBuf(serialise([replace(op, options=())]))
    model.subgraphs[0].operators[0].customOptions = list(stored)
    return packed(model)


def joined(*graphs):
    """A model from the operators, inputs and outputs of each of its subgraphs."""
    model = schema.ModelT()
    model.version, model.buffers, model.operatorCodes, model.subgraphs = 3, [schema.BufferT()], [], []
    for ops, inputs, outputs in graphs:
        # An extra operator mentions the inputs in their order, also those that nothing uses.
        part = schema.ModelT.InitFromPackedBuf(serialise([Op("ADD_N", inputs, []), *ops], outputs))
        (graph,) = part.subgraphs
        graph.inputs, graph.operators = graph.operators[0].inputs, graph.operators[1:]
        for tensor in graph.tensors:
            tensor.buffer += len(model.buffers) * (tensor.buffer > 0)
        for op in graph.operators:
            op.opcodeIndex += len(model.operatorCodes)
        model.buffers += part.buffers
        model.operatorCodes += part.operatorCodes
        model.subgraphs.append(graph)
    return model


def floats(count=1):
    return [Tensor("float32") for _ in range(count)]


def top_k(name, d):
    x = d.tensor((2, 3, 40))
    x.data[..., 7:11] = x.data.max()
    return Op(name, [x, fixed(d.pick(1, 5, 40))], [same(x), Tensor("int32")])


def gather(name, d):
    x, shared = d.tensor((2, 3, 4, 5)), d.between(1, 2)
    indices = given(d.between(0, 2, (*x.shape[:shared], *d.pick((), (6,)))), "int32")
    options = {"axis": d.between(shared, 3), "batchDims": d.pick(shared, shared - len(indices.shape) or shared)}
    return Op(name, [x, indices], [same(x)], ("Gather", options))


def scatter_nd(name, d):
    shape, depth = (3, 4, 5), d.between(1, 3)
    updates = d.tensor((2, 4, *shape[depth:]))
    return Op(
        name, [d.pick(given, fixed)(d.between(0, 2, (2, 4, depth)), "int32"), updates, fixed(shape)], [same(updates)]
    )


def segments(name, d):
    if name == "SEGMENT_SUM":
        return Op(name, [d.tensor((6, 3)), fixed(np.cumsum([0, *d.between(0, 1, 5)]))], floats())
    return Op(name, [d.tensor((2, 3, 4)), given(d.between(-1, 4, (2, 3)), "int32"), fixed(6)], floats())


def update_slice(name, d):
    x = d.tensor((4, 5, 6))
    update = d.tensor(d.pick((1, 5, 6), (4, 2, 6), (2, 3, 4), (4, 5, 6)), x)
    return Op(name, [x, update, d.pick(given, fixed)(d.between(-1, 4, 3), "int32")], [same(x)])


def reverse_sequence(name, d):
    x, (batch, time) = d.tensor((4, 4, 4)), d.random.permutation(3)[:2]
    options = "ReverseSequence", {"seqDim": time, "batchDim": batch}
    return Op(name, [x, given(d.between(0, 4, 4), "int32")], [same(x)], options)


def diagonal(name, d):
    x = d.tensor((2, d.between(2, 5), 4))
    return Op(name, [x] if name == "MATRIX_DIAG" else [x, d.tensor((2, min(x.shape[1:])), x)], [same(x)])


def bitwise(name, d):
    dtype = d.dtype if d.is_code else d.pick("int16", "uint16", "int32")
    b = d.values(9, dtype) if name == "BITWISE_XOR" else np.array(d.between(-3, 40, 9)).astype(dtype)
    return Op(name, [given(d.values((3, 9), dtype)), given(b)], [Tensor(dtype)])


def atan2(name, d):
    values = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1, -1, *d.values(8)])
    return Op(name, [given(np.ascontiguousarray(x)) for x in np.meshgrid(values, values)], floats())


def conv_3d(name, d):
    size, strides, dilations = d.between(1, 3, 3), d.between(1, 3, 3), d.pick([1, 1, 1], d.between(1, 2, 3))
    is_valid, space = d.pick(0, 1), np.array(d.between(5, 7, 3))
    options = {"padding": is_valid, **d.activation()}
    for axis, stride, dilation in zip("DHW", strides, dilations, strict=True):
        options |= {f"stride{axis}": stride, f"dilation{axis}Factor": dilation}
    w = d.weights((*size, 3, 4))
    if name == "CONV_3D":
        return Op(name, [d.tensor((2, *space, 3)), w, d.weights((4,))], floats(), ("Conv3D", options))
    x = d.tensor((2, *-(-(space - is_valid * (np.array(size) - 1) * dilations) // strides), 4))
    return Op(name, [fixed([2, *space, 3]), w, x, *[d.weights((3,))] * d.flag()], floats(), ("Conv3D", options))


def local_response(name, d):
    options = {"radius": d.pick(0, 2, 30), "bias": 1.5, "alpha": 0.3, "beta": d.pick(0.5, 0.75)}
    return Op(name, [d.tensor((1, 3, 2, 9))], floats(), ("LocalResponseNormalization", options))


def _state(*shape):
    return Tensor("float32", shape, is_variable=True)


def _sequence(d, **options):
    """An input for a batch of 2, and the options."""
    options |= {"asymmetricQuantizeInputs": d.flag(), "fusedActivationFunction": d.pick(1, 4)}
    return d.tensor((3, 2, 16) if options.get("timeMajor") else (2, 3, 16)), options


def rnn(name, d):
    def way():
        return [d.weights((5, 16)), d.weights((5, 5)), fixed(d.values(5), "float32"), _state(2, 5)]

    if name == "RNN":
        return Op(name, [d.tensor((2, 16)), *way()], floats(), ("RNN", _sequence(d)[1]))
    x, options = _sequence(d, timeMajor=d.flag())
    if name.startswith("UNI"):
        return Op(name, [x, *way()], floats(), ("SequenceRNN", options))
    options["mergeOutputs"] = merge = d.flag()
    return Op(name, [x, *way(), *way(), None, None, None], floats(2 - merge), ("BidirectionalSequenceRNN", options))


def bidirectional_lstm(name, d):
    def way():
        weights = [d.weights((5, depth)) for depth in (16, 5) for _ in range(4)]
        return [*weights, *[None] * 3, *(fixed(d.values(5), "float32") for _ in range(4)), None, None]

    x, options = _sequence(d, timeMajor=d.flag(), mergeOutputs=d.flag(), cellClip=d.pick(0.0, 0.7))
    options["mergeOutputs"] &= options["timeMajor"]
    operands = [x, *way(), *way(), *(_state(2, 5) for _ in range(4)), *[None] * 9]
    return Op(name, operands, floats(2 - options["mergeOutputs"]), ("BidirectionalSequenceLSTM", options))


def svdf(name, d):
    rank, x = d.between(1, 2), d.tensor((2, 16))
    features, times, state, y = d.weights((6, 16)), d.weights((6, 3)), _state(2, 18), Tensor("float32")
    options = {"rank": rank, "asymmetricQuantizeInputs": d.flag(), "fusedActivationFunction": 1}
    if d.is_code:
        times = fixed(d.between(-3000, 3000, (6, 3)), "int16", scale=d.scale(1e-4, 1e-3))
        state = replace(state, dtype="int16", scale=x.scale * features.scale * d.scale(1, 4))
        y = d.result(state.scale * times.scale * 2**19)
    return Op(name, [x, features, times, d.bias(state, times, 6 // rank), state], [y], ("SVDF", options))


def suppression(name, d):
    boxes = np.float32(d.random.uniform(0, 1, (30, 4)))
    boxes[: d.flag(), 2] = boxes[0, 0]
    sigma = [fixed(d.pick(0, 0.5), "float32")] * name.endswith("5")
    settings = [fixed(d.pick(1, 8)), fixed(d.pick(0.1, 0.5), "float32"), fixed(d.pick(0, 1.2, 9), "float32"), *sigma]
    return Op(name, [given(boxes), d.tensor((30,)), *settings], [Tensor("int32"), *floats(len(sigma)), Tensor("int32")])


def transpose_bias(name, d):
    strides, is_same, count = d.between(1, 3, 2), d.flag(), d.pick(1, 5)
    size, old = [s + d.between(0, 2) for s in strides], [s * d.between(2, 3) for s in strides]
    new = [(n - 1) * s + (s if is_same else k) for n, k, s in zip(old, size, strides, strict=True)]
    x = d.tensor((1, *old, d.pick(3, 8)))
    w = d.weights((count, *size, x.shape[3]))
    options = struct.pack("<3i", 1 if is_same else 2, *strides[::-1])
    return Op(TRANSPOSE_BIAS, [x, w, d.bias(x, w, count)], [Tensor("float32", (1, *new, count))], options)


def post_process(name, d):
    """LiteRT's fast form leaves the places after the last box unwritten, so there it gets enough boxes."""
    is_regular, anchors = d.flag(), np.hstack([d.random.uniform(0, 1, (60, 2)), d.random.uniform(0.2, 0.6, (60, 2))])
    offsets, scores = d.tensor((1, 60, d.pick(4, 6))), d.tensor((1, 60, d.pick(3, 4)))
    if d.is_code:
        offsets, scores = replace(offsets, scale=0.02), replace(scores, scale=1 / 64, zero_point=128)
        scores.data[...] &= 0xF0  # for ties
    stored = fixed(anchors * 200, "uint8", scale=0.005) if d.is_code else fixed(anchors, "float32")
    options = {"max_detections": 7, "max_classes_per_detection": 1 if is_regular else d.pick(1, 2, 3), "num_classes": 3}
    options |= {"use_regular_nms": is_regular}
    options |= {"nms_score_threshold": d.pick(0.25, 1.75, 9.0) * is_regular, "nms_iou_threshold": d.pick(0.2, 0.4)}
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0, "detections_per_class": d.pick(2, 100)}
    return Op(POST_PROCESS, [offsets, scores, stored], floats(4), options)


def div(name, d):
    """Where a quotient is zero or far below one step, LiteRT shifts by more than 31 bits. None here is so small."""
    a, b = d.every_code((256, 1)), d.every_code((1, 256))
    b.data[b.data == b.zero_point] ^= 1
    gain = d.pick(4, 32, 512)
    a.data[abs(a.data.astype(int) - a.zero_point) < 384 / gain] = 127 if a.zero_point < 0 else -128
    y = d.result(a.scale / b.scale / gain)
    return Op(name, [a, b], [y], ("Div", d.activation()))


def sqrt(name, d):
    x = d.every_code()
    x.data = np.maximum(x.data, x.zero_point)
    return Op(name, [x], [d.result(np.sqrt(x.scale) / 10)])


def product(name, d):
    x, (axes, count) = d.tensor((2, 30, 3)), d.pick(([0], 2), ([-1], 3), ([2, 0], 6))
    return Op(name, [x, fixed(axes)], [d.result((x.scale * 60) ** count / 50)], ("Reducer", {"keepDims": d.flag()}))


CASES = {
    **dict.fromkeys(("BITWISE_XOR", "RIGHT_SHIFT"), (bitwise, ALL)),
    **dict.fromkeys(("CONV_3D", "CONV_3D_TRANSPOSE"), (conv_3d, FLOAT)),
    **dict.fromkeys(("MATRIX_DIAG", "MATRIX_SET_DIAG"), (diagonal, ALL)),
    **dict.fromkeys(("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"), (suppression, FLOAT)),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"), (rnn, FLOAT + HYBRID)),
    **{f"UNSORTED_SEGMENT_{name}": (segments, FLOAT) for name in ("MAX", "MIN", "PROD", "SUM")},
    f"CUSTOM {TRANSPOSE_BIAS}": (transpose_bias, FLOAT),
    f"CUSTOM {POST_PROCESS}": (post_process, ("float32", "uint8")),
    "ATAN2": (atan2, FLOAT),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (bidirectional_lstm, FLOAT + HYBRID),
    "BIDIRECTIONAL_SEQUENCE_RNN": (rnn, FLOAT),
    "BROADCAST_ARGS": (moving(lambda d, x: [fixed([3, 1, 5]), fixed([4, 1])], dtype="int32"), FLOAT),
    "CUMSUM": (with_constants(-2, options=lambda d: ("Cumsum", {"exclusive": d.flag(), "reverse": d.flag()})), FLOAT),
    "DIV": (div, ("int8",)),
    "REDUCE_PROD": (product, ("int8",)),
    "SQRT": (sqrt, ("int8",)),
    "DYNAMIC_UPDATE_SLICE": (update_slice, SIGNED),
    "GATHER": (gather, SIGNED),
    "L2_POOL_2D": (pool, FLOAT),
    "LOCAL_RESPONSE_NORMALIZATION": (local_response, FLOAT),
    "REVERSE_SEQUENCE": (reverse_sequence, ("float32", "uint8")),
    "SCATTER_ND": (scatter_nd, ALL),
    "SEGMENT_SUM": (segments, FLOAT),
    "SVDF": (svdf, SIGNED + HYBRID),
    "TOPK_V2": (top_k, ALL),
}
