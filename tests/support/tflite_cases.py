"""Random single-operator TFLite models. A case makes an `Op` from an operator's name and a `Draw`."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from tests.support.graphs import Batch
from tests.support.tflite_models import Op, Tensor, fixed, given

FLOAT, CODES, ALL = ("float32",), ("int8", "uint8"), ("float32", "int8", "uint8")
SIGNED, HYBRID = ("float32", "int8"), ("hybrid",)


class Draw(Batch):
    """`hybrid` is float32 with int8 weights."""

    def __init__(self, seed, kind):
        super().__init__(seed)
        self.is_hybrid, self.is_code = kind == "hybrid", kind in CODES
        self.dtype = "float32" if self.is_hybrid else kind
        self.lowest = -128 if kind == "int8" else 0
        # Either scales are powers of two, which gives ties, or their ratios are nearly short fractions. Then the
        # precision in which a ratio is worked out decides many results.
        self.is_round, self.is_close = self.pick((True, False), (False, True), (False, False))

    def flag(self):
        return self.pick(False, True)

    def scale(self, low, high, count=None):
        exponent = self.random.uniform(math.log2(low), math.log2(high), count)
        return np.float32(2.0 ** (np.rint(exponent) if self.is_round else exponent))

    def shape(self, rank=None):
        return (*self.between(1, 4, (rank or self.between(2, 4)) - 1), self.pick(1, 4, 5, 8, 19, 32))

    def result(self, scale=None, zero_point=None):
        """Its scale is within a factor of three of `scale`, or is just that if a zero point is given."""
        if not self.is_code:
            return Tensor(self.dtype)
        if zero_point is None:
            if scale and self.is_close:
                scale = np.float32(scale / self.pick(0.625, 0.75, 1.25, 1.5))
            else:
                scale = self.scale(scale / 3, scale * 3) if scale else self.scale(0.004, 0.2)
            zero_point = self.lowest + self.pick(0, 128, *self.between(0, 255, 3))
        return Tensor(self.dtype, (), scale, zero_point)

    def tensor(self, shape=None, like=None, is_input=True):
        data = self.values(self.shape() if shape is None else shape, self.dtype)
        return replace(like or self.result(), shape=data.shape, data=data, is_input=is_input)

    def every_code(self, shape=(256,)):
        codes = (np.arange(256) + self.lowest).reshape(shape)
        return replace(self.tensor(shape), data=codes.astype(self.dtype)) if self.is_code else self.tensor((3, 19))

    def pair(self):
        """Operands that broadcast; often every pair of codes."""
        if self.is_code and self.flag():
            return self.every_code((256, 1)), self.every_code((1, 256))
        shape = self.shape()
        other = self.pick(shape, shape, shape[-1:], (*shape[:-1], 1), ())
        return self.tensor(shape), self.tensor(other, is_input=self.flag())

    def activation(self):
        return {"fusedActivationFunction": self.pick(0, 0, 1, 2, 3)}

    def weights(self, shape, axis=None):
        """Per channel, if there is an axis and the type allows it."""
        if self.dtype == "uint8":
            return fixed(
                self.values(shape, "uint8"), "uint8", scale=self.scale(1e-3, 0.01), zero_point=self.between(90, 160)
            )
        if not (self.is_code or self.is_hybrid):
            return fixed(self.values(shape) / 3, "float32")
        scale = self.scale(1e-3, 0.01, None if axis is None else shape[axis])
        return fixed(self.random.integers(-127, 128, shape), "int8", scale=scale, axis=axis or 0)

    def bias(self, x, w, count):
        if not self.is_code:
            return fixed(self.values(count), "float32")
        return fixed(self.between(-9000, 9000, count), scale=x.scale * w.scale)

    def product(self, x, w, depth):
        """A result that most sums of `depth` products fit into; now and then one that is finer than the sums."""
        gain = 128 * 2 ** (depth.bit_length() // 2) if self.random.random() < 0.9 else 1
        return self.result(self.is_code and x.scale * np.mean(w.scale) * gain)


def same(x):
    return Tensor(x.dtype, (), x.scale, x.zero_point)


def window(d):
    return {"padding": d.pick(0, 1), "strideH": d.between(1, 3), "strideW": d.between(1, 2), **d.activation()}


def conv(name, d):
    size, groups = d.between(1, 3, 2), 1 if d.dtype == "uint8" else d.pick(1, 1, 2)
    x = d.tensor((d.between(1, 2), *d.between(5, 9, 2), groups * d.pick(1, 3, 8, 17)))
    options = {**window(d), "dilationHFactor": d.pick(1, 1, 2), "dilationWFactor": d.pick(1, 1, 2)}
    if name == "CONV_2D":
        count, depth, table = groups * d.pick(4, 5, 19), x.shape[3] // groups, "Conv2D"
        w = d.weights((count, *size, depth), 0 if groups > 1 else d.pick(0, None))
    else:
        options["depthMultiplier"] = d.pick(1, 1, 3)
        count, depth, table = x.shape[3] * options["depthMultiplier"], 1, "DepthwiseConv2D"
        w = d.weights((1, *size, count), 3 if d.is_hybrid else d.pick(3, None))
    return Op(name, [x, w, d.bias(x, w, count)], [d.product(x, w, depth * math.prod(size))], (table, options))


def transpose_conv(name, d):
    size, options, count = d.between(1, 4, 2), window(d), d.pick(1, 5, 8)
    new, strides = d.between(5, 9, 2), (options["strideH"], options["strideW"])
    old = [math.ceil((n - (k - 1) * options["padding"]) / s) for n, k, s in zip(new, size, strides, strict=True)]
    x = d.tensor((d.between(1, 2), *old, d.pick(1, 3, 8)))
    w = d.weights((count, *size, x.shape[3]), 0 if d.is_hybrid else d.pick(0, None))
    operands = [fixed([x.shape[0], *new, count]), w, x, *[d.bias(x, w, count)] * d.flag()]
    return Op(name, operands, [d.product(x, w, x.shape[3])], ("TransposeConv", options))


def fully_connected(name, d):
    x, count = d.tensor((*d.between(1, 3, d.between(1, 2)), d.pick(1, 7, 32, 67))), d.pick(4, 5, 19, 40)
    w = d.weights((count, x.shape[-1]), d.pick(0, None))
    options = {"keepNumDims": d.flag(), "asymmetricQuantizeInputs": d.flag(), **d.activation()}
    operands = [x, w, d.pick(d.bias(x, w, count), None)]
    return Op(name, operands, [d.product(x, w, x.shape[-1])], ("FullyConnected", options))


def batch_matmul(name, d):
    m, k, n = d.pick(1, 6), d.pick(3, 16, 21), d.pick(4, 5, 19)
    options = {"adjX": d.flag(), "adjY": d.flag(), "asymmetricQuantizeInputs": d.flag()}
    first = 1 if d.is_hybrid else 2
    x = d.tensor((first, 3, *((k, m) if options["adjX"] else (m, k))))
    shape = (*d.pick((), (3,), (first, 1), (first, 3)), *((n, k) if options["adjY"] else (k, n)))
    w = d.weights(shape) if d.is_hybrid else d.tensor(shape, is_input=d.flag())
    return Op(name, [x, w], [d.product(x, w, k)], ("BatchMatMul", options))


def lstm(name, d):
    batch, steps, width, size = d.between(1, 3), d.between(1, 3), d.pick(3, 16), d.pick(4, 5, 19)
    coupled, peephole, projected, normalised = (d.random.random(4) < [0.3, 0.3, 0.3, 0.3 * (not d.is_code)]).tolist()
    outputs = d.pick(3, 8) if projected and not (peephole and d.is_code) else size
    options = {"timeMajor": d.flag(), "asymmetricQuantizeInputs": d.flag(), "cellClip": d.pick(0.0, 0.7, 10.0)}
    options |= {"projClip": d.pick(0.0, 0.5), "fusedActivationFunction": 4 if d.is_code else d.pick(4, 4, 1)}
    x = d.tensor((steps, batch, width) if options["timeMajor"] else (batch, steps, width), d.result(0.01))

    def per_gate(make, count=4, wanted=True):
        return [make() if wanted and (gate or not coupled) else None for gate in range(count)]

    def diagonal():
        return fixed(d.values(size, "int16"), "int16", scale=d.scale(1e-5, 4e-5)) if d.is_code else d.weights((size,))

    hidden, bias = d.result(0.008), partial(d.bias, x, Tensor("int8", scale=0.004))
    out = d.result(0.008) if projected or d.flag() else hidden
    cell = Tensor("int16", scale=2.0 ** d.between(-15, -9)) if d.is_code else Tensor("float32")
    operands = [
        x,
        *per_gate(lambda: d.weights((size, width))),
        *per_gate(lambda: d.weights((size, outputs))),
        *per_gate(diagonal, 3, peephole),
        *per_gate(lambda: bias(size)),
        d.weights((outputs, size)) if projected else None,
        bias(outputs) if projected and d.flag() else None,
        replace(out, shape=(batch, outputs), is_variable=True),
        replace(cell, shape=(batch, size), is_variable=True),
        *per_gate(lambda: fixed(d.values(size), "float32"), 4, normalised),
    ]
    inner = [*(Tensor("float32") for _ in range(4)), replace(hidden)] if d.is_code else []
    return Op(name, operands, [out], ("UnidirectionalSequenceLSTM", options), inner)


def pool(name, d):
    x = d.tensor((d.between(1, 2), *d.between(4, 9, 2), d.pick(1, 5, 19)))
    options = {**window(d), "filterHeight": d.between(1, 4), "filterWidth": d.between(1, 4)}
    if d.random.random() < 0.2:
        x = d.tensor((1, d.pick(40, 60), 50, 9))
        options |= {"padding": 1, "filterHeight": x.shape[1], "filterWidth": 50}
    return Op(name, [x], [same(x)], ("Pool2D", options))


def resize(table, name, d):
    x, (corners, centres) = d.tensor(d.shape(4)), d.pick((False, False), (True, False), (False, True))
    options = {"alignCorners": corners, "halfPixelCenters": centres}
    return Op(name, [x, fixed(d.between(1, 17, 2))], [same(x)], (table, options))


def binary(table, name, d):
    a, b = d.pair()
    scale = d.is_code and (max(a.scale, b.scale) if name in ("ADD", "SUB") else a.scale * b.scale * 64)
    return Op(name, [a, b], [d.result(scale)], (table, d.activation()) if table else ())


def compare(name, d):
    return Op(name, list(d.pair()), [Tensor("bool")])


def unary(name, d):
    x = d.every_code()
    options = {
        "GELU": ("Gelu", {"approximate": d.flag()}),
        "LEAKY_RELU": ("LeakyRelu", {"alpha": d.pick(0.1, 0.25, 1.7, -0.3)}),
    }
    fixed_results = {"LOGISTIC": d.result(1 / 256, d.lowest), "TANH": d.result(1 / 128, d.lowest + 128)}
    return Op(name, [x], [fixed_results.get(name, d.result(x.scale))], options.get(name, ()))


def of_positives(name, d):
    x = d.every_code()
    x = replace(x, zero_point=d.lowest) if d.is_code else replace(x, data=np.abs(x.data))
    return Op(name, [x, *[d.tensor(x.shape)] * (name == "POW")], [d.result(0.02)])


def prelu(name, d):
    x, alpha = d.tensor((2, 9, 7, 5)), d.tensor((1, 1, 5), d.result(0.004), False)
    return Op(name, [x, alpha], [d.result(d.is_code and x.scale * d.pick(1, alpha.scale * 64))])


def quantize(name, d):
    source = Draw(d.between(0, 2**30), d.pick("float32", *CODES))
    x = source.every_code()
    out = d.result(x.scale)
    if not source.is_code:
        ties = np.arange(-600, 600, dtype="float32") / 2 * out.scale
        x = given(np.concatenate([ties, np.nextafter(ties, 0), d.values(99)]))
    return Op(name, [x], [out])


def dequantize(name, d):
    x = d.every_code() if d.is_code else fixed(d.values(7), "float16")
    if d.is_code and d.flag():
        x = replace(d.tensor((3, 5, 4)), scale=d.scale(0.01, 1, 5), zero_point=d.between(0, 99, 5), axis=1)
    return Op(name, [x], [Tensor("float32")])


def softmax(name, d):
    x = d.tensor((d.between(1, 30), d.pick(1, 2, 10, 19, 300)))
    if name == "LOG_SOFTMAX":
        return Op(name, [x], [d.result(1 / 16, d.lowest + 255)])
    return Op(name, [x], [d.result(1 / 256, d.lowest)], ("Softmax", {"beta": d.pick(1.0, 1.0, 0.4, 3.0)}))


def l2_normalization(name, d):
    return Op(name, [d.tensor((30, d.pick(1, 2, 19, 128)))], [d.result(1 / 128, d.lowest + 128)], ("L2Norm", {}))


def reduction(name, d):
    x = given(d.values(d.shape(4), "bool")) if name in ("REDUCE_ALL", "REDUCE_ANY") else d.tensor(d.shape(4))
    out = d.pick(same(x), d.result(x.scale)) if name in ("MEAN", "SUM") else same(x)
    axes = d.pick([1, 2], [1, 2], [-1], [0, 2, 2], [0, 1, 2, 3][: 4 - 3 * (name == "REDUCE_PROD")])
    return Op(name, [x, fixed(axes)], [out], ("Reducer", {"keepDims": d.flag()}))


def arg_reduction(table, name, d):
    x, (dtype, number) = d.tensor(), d.pick(("int32", 2), ("int64", 4))
    x.data //= 32 if d.is_code else 1  # so that there are equals
    return Op(name, [x, fixed([d.pick(-1, 0, 1)])], [Tensor(dtype)], (table, {"outputType": number}))


def concatenation(name, d):
    out, axis = d.result(), d.pick(0, 1, -1)
    shapes = [np.where(np.arange(3) == axis % 3, n, (2, 3, 19)) for n in d.between(1, 9, 3)]
    parts = [d.tensor(shape, d.pick(out, d.result(out.scale)) if d.dtype == "uint8" else out) for shape in shapes]
    return Op(name, parts, [out], ("Concatenation", {"axis": axis}))


def embedding_lookup(name, d):
    table = d.weights((9, 5), d.pick(0, None)) if d.is_hybrid else d.tensor((9, 5), is_input=False)
    return Op(name, [given(d.between(0, 8, 6), "int32"), table], [d.result() if d.is_hybrid else same(table)])


def logical(name, d):
    return Op(name, [given(d.values((3, 19), "bool")) for _ in range(1 + (name != "LOGICAL_NOT"))], [Tensor("bool")])


def moving(operands, options=lambda d: (), outputs=1, dtype=None):
    """An operator on a [2, 4, 6, 8] tensor, whose results have its encoding."""

    def case(name, d):
        x = d.tensor((2, 4, 6, 8))
        return Op(name, operands(d, x), [Tensor(dtype) if dtype else same(x) for _ in range(outputs)], options(d))

    return case


def with_constants(*values, **more):
    return moving(lambda d, x: [x, *map(fixed, values)], **more)


def _pads(d):
    return fixed(d.random.integers(0, 2, (4, 2)))


def _twice(d, x):
    return [x, d.tensor(x.shape, x)]


def _masks(d):
    return "StridedSlice", {
        f"{name}Mask": d.between(0, 15) & bits for name, bits in (("begin", 11), ("end", 11), ("shrinkAxis", 4))
    }


def _each(names, case, kinds):
    return dict.fromkeys(names.split(), (case, kinds))


# For each operator: its case, and the types that LiteRT and crosskern both support.
CASES = {
    **_each("CONV_2D DEPTHWISE_CONV_2D", conv, ALL + HYBRID),
    **_each("AVERAGE_POOL_2D MAX_POOL_2D", pool, ALL),
    **_each("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", compare, ALL),
    **_each("RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 LEAKY_RELU HARD_SWISH LOGISTIC TANH GELU", unary, ALL),
    **_each("SOFTMAX LOG_SOFTMAX", softmax, ALL),
    **_each("ABS ELU EXP", unary, SIGNED),
    **_each("CEIL COS FLOOR NEG ROUND SIGN SIN SQUARE ZEROS_LIKE", unary, FLOAT),
    **_each("LOG RSQRT", of_positives, SIGNED),
    **_each("POW SQRT", of_positives, FLOAT),
    **_each("FLOOR_DIV FLOOR_MOD", partial(binary, None), FLOAT),
    **_each("LOGICAL_AND LOGICAL_NOT LOGICAL_OR", logical, FLOAT),
    **_each("MEAN SUM REDUCE_MAX REDUCE_MIN", reduction, ALL),
    **_each("REDUCE_ALL REDUCE_ANY REDUCE_PROD", reduction, FLOAT),
    **_each("MAXIMUM MINIMUM", moving(lambda d, x: [x, d.tensor((6, 1), x)]), ALL),
    **_each("SELECT SELECT_V2", moving(lambda d, x: [given(d.values(x.shape, "bool")), *_twice(d, x)]), ALL),
    "RANK": (with_constants(dtype="int32"), ALL),
    "ADD": (partial(binary, "Add"), ALL),
    "ADD_N": (moving(_twice), FLOAT),
    "ARG_MAX": (partial(arg_reduction, "ArgMax"), ALL),
    "ARG_MIN": (partial(arg_reduction, "ArgMin"), ALL),
    "BATCH_MATMUL": (batch_matmul, SIGNED + HYBRID),
    "BATCH_TO_SPACE_ND": (with_constants([2, 1], [[1, 0], [0, 2]]), ALL),
    "BROADCAST_TO": (with_constants([3, 2, 4, 6, 8]), ALL),
    "CAST": (with_constants(dtype="int32"), ALL),
    "CONCATENATION": (concatenation, ALL),
    "DEPTH_TO_SPACE": (with_constants(options=lambda d: ("DepthToSpace", {"blockSize": 2})), ALL),
    "DEQUANTIZE": (dequantize, ALL),
    "DIV": (partial(binary, "Div"), FLOAT),
    "EMBEDDING_LOOKUP": (embedding_lookup, SIGNED + HYBRID),
    "EXPAND_DIMS": (with_constants(-2), ALL),
    "FILL": (moving(lambda d, x: [fixed([2, 5]), d.tensor((), x)]), SIGNED),
    "FULLY_CONNECTED": (fully_connected, ALL + HYBRID),
    "GATHER": (
        moving(lambda d, x: [x, given(d.between(0, 3, 5), "int32")], lambda d: ("Gather", {"axis": d.pick(1, -1)})),
        ALL,
    ),
    "GATHER_ND": (moving(lambda d, x: [x, given(d.between(0, 1, (3, 2, d.between(1, 4))), "int32")]), ALL),
    "L2_NORMALIZATION": (l2_normalization, ALL),
    "MIRROR_PAD": (moving(lambda d, x: [x, _pads(d)], lambda d: ("MirrorPad", {"mode": d.pick(0, 1)})), ALL),
    "MUL": (partial(binary, "Mul"), ALL),
    "ONE_HOT": (
        moving(
            lambda d, x: [given([[0, 3], [4, -1]], "int32"), fixed(4), d.tensor(()), d.tensor(())],
            lambda d: ("OneHot", {"axis": d.pick(-1, 0, 1)}),
        ),
        FLOAT,
    ),
    "PACK": (moving(_twice, lambda d: ("Pack", {"valuesCount": 2, "axis": d.pick(0, 2, -1)})), ALL),
    "PAD": (moving(lambda d, x: [x, _pads(d)]), ALL),
    "PADV2": (moving(lambda d, x: [x, _pads(d), d.tensor((), x, False)]), ALL),
    "PRELU": (prelu, ALL),
    "QUANTIZE": (quantize, CODES),
    "RANGE": (moving(lambda d, x: [fixed(2), fixed(12), fixed(3)], dtype="int32"), FLOAT),
    "RESHAPE": (
        moving(lambda d, x: [x, *[fixed([3, -1])] * d.flag()], lambda d: ("Reshape", {"newShape": [-1, 16]})),
        ALL,
    ),
    "RESIZE_BILINEAR": (partial(resize, "ResizeBilinear"), ALL),
    "RESIZE_NEAREST_NEIGHBOR": (partial(resize, "ResizeNearestNeighbor"), ALL),
    "REVERSE_V2": (with_constants([2]), ALL),
    "SHAPE": (with_constants(dtype="int32", options=lambda d: ("Shape", {"outType": 2})), ALL),
    "SLICE": (with_constants([0, 1, 2, 3], [1, -1, 2, 5]), ALL),
    "SPACE_TO_BATCH_ND": (with_constants([2, 3], [[1, 1], [0, 3]]), ALL),
    "SPACE_TO_DEPTH": (with_constants(options=lambda d: ("SpaceToDepth", {"blockSize": 2})), ALL),
    "SPLIT": (moving(lambda d, x: [fixed(d.pick(1, -1)), x], lambda d: ("Split", {"numSplits": 2}), 2), ALL),
    "SPLIT_V": (with_constants([1, -1, 2], 2, options=lambda d: ("SplitV", {"numSplits": 3}), outputs=3), ALL),
    "SQUARED_DIFFERENCE": (partial(binary, None), SIGNED),
    "SQUEEZE": (
        moving(lambda d, x: [d.tensor((1, 3, 1), x)], lambda d: ("Squeeze", {"squeezeDims": d.pick([], [-1])})),
        ALL,
    ),
    "STRIDED_SLICE": (with_constants([1, -1, 2, 1], [2, 0, 3, 99], [1, -2, 1, 3], options=_masks), ALL),
    "SUB": (partial(binary, "Sub"), ALL),
    "TILE": (with_constants([1, 2, 1, 3]), ALL),
    "TRANSPOSE": (moving(lambda d, x: [x, fixed(d.random.permutation(4))]), ALL),
    "TRANSPOSE_CONV": (transpose_conv, ALL + HYBRID),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (lstm, SIGNED + HYBRID),
    "UNPACK": (with_constants(options=lambda d: ("Unpack", {"num": 4, "axis": d.pick(1, -3)}), outputs=4), ALL),
}
