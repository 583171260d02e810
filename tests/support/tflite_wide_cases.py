"""Random single-operator TFLite models with int16 activations. Most are the 8-bit cases, given a wider `Draw`."""

import math
from dataclasses import replace

import numpy as np

from crosskern.importers.tflite import wide
from tests.support import tflite_cases, tflite_rare_cases
from tests.support.tflite_cases import Draw, binary, conv, fully_connected, transpose_conv
from tests.support.tflite_models import Op, Tensor, fixed, given

LOW, HIGH = -(2**15), 2**15 - 1
INT32, INT64 = 2, 4  # in the schema


class WideDraw(Draw):
    """Takes scales as they would be for 8 bits, where a case states them."""

    def __init__(self, seed):
        super().__init__(seed, "int8")
        self.dtype = "int16"

    def values(self, shape, dtype="float32"):
        """A fifth of the codes are at the ends of their range or around zero."""
        values = super().values(shape, dtype)
        if dtype != "int16":
            return values
        edges = self.random.choice(np.int16([LOW, LOW + 1, -1, 0, 1, HIGH]), values.shape)
        return np.where(self.random.random(values.shape) < 0.2, edges, values)

    def result(self, scale=None, zero_point=None):
        narrow = super().result(scale, zero_point)
        return Tensor("int16", (), narrow.scale if scale else narrow.scale / 256)

    def every_code(self, shape=(2**16,)):
        return given(np.arange(LOW, HIGH + 1).reshape(shape), "int16", scale=self.result().scale)

    def pair(self):
        if self.flag():
            return self.tensor((256, 1)), self.tensor((1, 256))
        shape = self.shape()
        return self.tensor(shape), self.tensor(self.pick(shape, shape, shape[-1:], ()), is_input=self.flag())

    def bias(self, x, w, count):
        return fixed(self.between(-(2**21), 2**21, count), "int64", scale=x.scale * w.scale)


def layer(case):
    """Its sums have 64 bits, or 32. LiteRT's depthwise kernel has only the first."""

    def widened(name, d):
        op = case(name, d)
        if name != "DEPTHWISE_CONV_2D":
            sums = d.pick(INT64, INT32)
            op.options[1]["quantizedBiasType"] = d.pick(sums, 0)  # older files leave it to the bias
            for x in op.inputs:
                if x and x.dtype == "int64" and sums == INT32:
                    x.dtype, x.data = "int32", x.data.astype("int32")
        return op

    return widened


def deep(name, d, depth, sums=INT64):
    """A layer with long sums, some of which have nothing but extreme products of one sign."""
    groups, count = d.pick(1, 2) if name == "CONV_2D" else 1, 6
    if name in ("BATCH_MATMUL", "FULLY_CONNECTED"):
        x, shape = d.tensor((2, 3, depth)), (count, depth)
    elif name == "DEPTHWISE_CONV_2D":
        x, shape = d.tensor((2, 3, depth // 2, count)), (1, 2, depth // 2, count)
    else:
        x, shape = d.tensor((2, 3, 4, groups * (depth // 6))), (count, 2, 3, depth // 6)
    axis = 3 if name == "DEPTHWISE_CONV_2D" else 0
    w = d.tensor(shape, is_input=d.flag()) if name == "BATCH_MATMUL" else d.weights(shape, axis)
    ends, channels = np.iinfo(w.dtype), np.moveaxis(w.data, axis, 0)
    x.data[0], channels[0], channels[1] = LOW, ends.min, ends.max
    y = d.result(x.scale * np.max(w.scale) * depth * ends.max)
    if name == "BATCH_MATMUL":
        return Op(name, [x, w], [y], ("BatchMatMul", {"adjY": True}))
    bias = d.bias(x, w, count)
    if sums == INT32:
        bias = fixed(bias.data, scale=bias.scale)
    options = {} if name == "DEPTHWISE_CONV_2D" else {"quantizedBiasType": sums}
    options |= {} if name == "FULLY_CONNECTED" else {"strideH": 1, "strideW": 1, "padding": 1}
    table = name.title().replace("_", "")
    if name == "TRANSPOSE_CONV":
        return Op(name, [fixed([2, 4, 6, count]), w, x, bias], [y], (table, options))
    return Op(name, [x, w, bias], [y], (table, options))


def uneven(name, d, exponents):
    """A convolution whose channels have factors between two powers of two, and biases that make up for small ones."""
    x, count = d.tensor((1, 9, 9, 3)), 19
    factors = d.scale(*(2.0**e for e in exponents), count)
    y, w = d.result(), d.weights((count, 2, 2, 3), 0)
    w.scale = np.float32(factors * y.scale / x.scale)
    w.data[factors > 2**-6] //= 64
    bias = fixed(d.between(-20000, 20000, count) / factors.astype(float), "int64", scale=x.scale * w.scale)
    return Op(name, [x, w, bias], [y], ("Conv2D", {"strideH": 1, "strideW": 1}))


def add(name, d):
    """LiteRT has a kernel for powers of two, which the option allows. That of ADD does not broadcast."""
    op = binary(name.title(), name, d)
    op.options[1]["potScaleInt16"] = may_shift = d.flag()
    if may_shift and d.is_round:
        a, b = d.tensor((99, 3)), d.tensor((99, 3) if name == "ADD" else (3,))
        op.inputs, op.outputs[0].scale = [a, b], max(a.scale, b.scale)
    return op


def mul(name, d):
    a, b = d.pair()
    return Op(name, [a, b], [d.result(a.scale * b.scale * 2**14)], ("Mul", d.activation()))


def div(name, d):
    """Where a quotient is zero or far below one step, LiteRT shifts by more than 31 bits. None here is so small."""
    a, b, gain = d.tensor((200, 200)), d.tensor(d.pick((200, 200), (200,))), d.pick(4, 64, 4096)
    b.data[b.data == 0] = 3
    a.data[abs(a.data.astype(int)) < 100_000 / gain] = LOW
    return Op(name, [a, b], [d.result(a.scale / b.scale / gain)], ("Div", d.activation()))


def compare(name, d):
    a, b = d.pair()
    return Op(name, [a, d.pick(b, replace(b, scale=a.scale))], [Tensor("bool")])


def curve(name, d):
    x = d.every_code()
    x.scale *= d.pick(1, 1, 2, 1 / 64)
    if name == "GELU":  # at a few scales in a hundred, an entry of LiteRT's table hangs on a rounding error of libm's
        x.scale = d.pick(2**-12, 1e-4, 3e-4)
    reach = x.scale * HIGH
    if name in ("RSQRT", "SQRT"):
        x.data = np.maximum(x.data, 0)
    top = {"EXP": math.exp(min(reach, 8)), "GELU": reach, "LOG": 8, "RSQRT": 8 / reach**0.5, "SQRT": reach**0.5}
    y = Tensor("int16", (), top[name] / HIGH * d.pick(0.5, 1, 1.3) if name in top else 2**-15)
    return Op(name, [x], [y], ("Gelu", {"approximate": d.flag()}) if name == "GELU" else ())


def softmax(name, d):
    x = d.tensor((300, d.pick(1, 2, 10, 19, 300)))
    return Op(name, [x], [Tensor("int16", (), 2**-15)], ("Softmax", {"beta": d.pick(1.0, 1.0, 0.4, 3.0)}))


def prelu(name, d):
    x, alpha = (
        d.tensor((2, 19, 17, 5)),
        fixed(d.values((1, 1, 5), "int8"), "int8", scale=0.004, zero_point=d.pick(0, 9)),
    )
    return Op(name, [x, alpha], [d.result(x.scale)])


def quantize(name, d):
    x = d.every_code()
    narrow = Draw(d.between(0, 2**30), d.pick("int8", "uint8"))
    code, y = replace(narrow.every_code(), scale=narrow.result(x.scale * 256).scale), d.result(x.scale)
    ties = np.float32(d.between(-70000, 70000, 999)) / 2 * y.scale
    floats = given(np.concatenate([ties, np.nextafter(ties, 0)]))
    source, result = d.pick((x, y), (code, y), (floats, y), (x, Tensor("int8", (), code.scale, d.between(-99, 99))))
    return Op(name, [source], [result])


def dequantize(name, d):
    return Op(name, [d.every_code()], [Tensor("float32")])


def batch_matmul(name, d):
    op = tflite_cases.batch_matmul(name, d)
    op.outputs[0].scale *= 256
    return op


def product(name, d):
    x, (axes, count) = d.tensor((2, 30, 3)), d.pick(([0], 2), ([-1], 3), ([2, 0], 6))
    y = d.result((x.scale * 30000) ** count / 20000)
    return Op(name, [x, fixed(axes)], [y], ("Reducer", {"keepDims": d.flag()}))


def squared_difference(name, d):
    a, b = d.pair()
    return Op(
        name,
        [a, b],
        [replace(d.result(max(a.scale, b.scale) ** 2 * 2**15), shape=np.broadcast_shapes(a.shape, b.shape))],
    )


def lstm(name, d):
    batch, steps, width, size = d.between(1, 3), d.between(2, 5), d.pick(3, 16, 1100), d.pick(4, 19)
    options = {"timeMajor": d.flag(), "cellClip": d.pick(0.0, 0.7, 10.0), "fusedActivationFunction": 4}
    x = d.tensor((steps, batch, width) if options["timeMajor"] else (batch, steps, width), d.result(2e-4 / width**0.5))
    y, cell = replace(d.result(2**-15), shape=(*x.shape[:2], size)), Tensor("int16", scale=2.0 ** d.between(-15, -9))
    weights = [d.weights((size, depth)) for depth in (width, size) for _ in range(4)]
    states = [replace(state, shape=(batch, size), is_variable=True) for state in (y, cell)]
    operands = [x, *weights, *[None] * 3, *(d.bias(x, w, size) for w in weights[:4]), None, None, *states, *[None] * 4]
    return Op(name, operands, [y], ("UnidirectionalSequenceLSTM", options))


# Only TFLite Micro has int16 kernels for these.
MICRO = {"SQUARED_DIFFERENCE": squared_difference, "UNIDIRECTIONAL_SEQUENCE_LSTM": lstm}
# LiteRT has no int16 kernels for these, and what they do is beyond doubt.
WITHOUT_KERNELS = ("ARG_MAX", "ARG_MIN", "DEPTH_TO_SPACE", "SCATTER_ND", "SPACE_TO_DEPTH")
_NARROW = {**tflite_rare_cases.CASES, **tflite_cases.CASES}
CASES = {name: _NARROW[name][0] for name in wide.CONVERTERS if name not in MICRO} | {
    **dict.fromkeys(("ADD", "SUB"), add),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), layer(conv)),
    **dict.fromkeys(("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL"), compare),
    **dict.fromkeys(("EXP", "GELU", "LOG", "LOGISTIC", "RSQRT", "SQRT", "TANH"), curve),
    "BATCH_MATMUL": batch_matmul,
    "DEQUANTIZE": dequantize,
    "DIV": div,
    "FULLY_CONNECTED": layer(fully_connected),
    "MUL": mul,
    "PRELU": prelu,
    "QUANTIZE": quantize,
    "REDUCE_PROD": product,
    "SOFTMAX": softmax,
    "TRANSPOSE_CONV": layer(transpose_conv),
}
