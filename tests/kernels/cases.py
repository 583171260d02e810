"""Seeded random layers, for the kernels and the loop generator."""

from dataclasses import replace
from functools import partial

import numpy as np

from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, INT8, INT32, INT64
from crosskern.ops import functions as fn
from crosskern.ops import linear, quantised, reductions, resize
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, cast, constant, reshape
from crosskern.ops.rescale import fixed_point, requantise
from crosskern.ops.tables import lookup

CHANNELS = (1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 19, 24, 33)


def window(b):
    rank = b.pick(1, 2, 2, 2, 2, 3)
    size = [b.pick(1, 2, 3, 3, 5, *[9] * (rank == 1)) if rank < 3 else b.between(1, 2) for _ in range(rank)]
    chosen = linear.window(size, [b.pick(1, 1, 2, 3) for _ in size], [b.pick(1, 1, 1, 2, 3) for _ in size])
    pads = [tuple(b.between(0, min(n - 1, 3), 2)) for n in size]
    return (
        chosen,
        pads,
        [span + b.between(0, 30 // rank**2 + 8 * (axis == rank - 1)) for axis, span in enumerate(chosen.span)],
    )


def image(b, space, channels):
    """Dense, planar, or a strided or reversed part of something larger."""
    shape = (b.pick(1, 1, 2), *space, channels)
    match b.between(0, 5):
        case 0:
            return mv.channels_last(b.input((shape[0], channels, *space)))
        case 1:
            return mv.take(b.input((*shape[:-1], 2 * channels)), {-1: slice(1, None, 2)})
        case 2:
            return mv.take(b.input(shape), {-2: slice(None, None, -1)})
    return b.input(shape)


def weights(b, shape):
    return b.input(shape) if b.between(0, 4) == 0 else b.constant(shape)


def epilogue(b, y):
    per_channel = b.constant(y.shape[-1:])
    match b.between(0, 7):
        case 0:
            return apply(fn.relu, apply("add", y, per_channel))
        case 1:
            return apply(fn.hard_swish, apply("add", apply("multiply", y, per_channel), b.constant(y.shape[-1:])))
        case 2:
            return apply(fn.sigmoid, apply("add", y, b.input(y.shape)))
        case 3:
            return apply(fn.leaky_relu, y, b.input((*y.shape[:-1], 1)))
        case 4:
            return mv.concat([b.input((*y.shape[:-1], 3)), y], -1)
        case 5:
            return mv.pad(apply(fn.relu6, y), [tuple(b.between(0, 1, 2)) for _ in y.shape], 7)
        case 6:
            return mv.stack([y, b.input(y.shape)], -1)
    return y


def conv(b):
    chosen, pads, space = window(b)
    groups = b.pick(1, 1, 1, 2, 3)
    depth, outputs = b.pick(*CHANNELS[: 13 // groups]), b.pick(*CHANNELS) * groups
    x, w = image(b, space, depth * groups), weights(b, (*chosen.size, depth, outputs))
    return epilogue(b, linear.conv(x, w, chosen, pads, groups))


def depthwise(b):
    chosen, pads, space = window(b)
    channels = b.pick(*CHANNELS[1:])
    w = weights(b, (*chosen.size, 1, channels * b.pick(1, 1, 1, 2)))
    return epilogue(b, linear.conv(image(b, space, channels), w, chosen, pads, channels))


def pool(b):
    chosen, pads, space = window(b)
    x = image(b, space, b.pick(*CHANNELS))
    return epilogue(b, linear.pool("max", x, chosen, pads) if b.between(0, 1) else linear.average_pool(x, chosen, pads))


def matmul(b):
    m, k, n = b.pick(1, 1, 2, 5, 7, 13, 30), b.pick(*CHANNELS, 70), b.pick(*CHANNELS, 70, 130)
    left, right = b.pick(((), ()), ((), ()), ((3,), ()), ((2, 1), (3,)), ((2,), (2,)), ((), (2,)))
    x = mv.matrix_transpose(b.input((*left, k, m))) if b.between(0, 3) == 0 else b.input((*left, m, k))
    w = mv.matrix_transpose(weights(b, (*right, n, k))) if b.between(0, 2) == 0 else weights(b, (*right, k, n))
    return epilogue(b, linear.matmul(x, w))


def _step(b, x):
    axis = b.between(0, x.rank - 1)
    extent = x.shape[axis]
    match b.between(0, 12):
        case 0:
            return mv.transpose(x, b.random.permutation(x.rank))
        case 1:
            return reshape(x, b.random.permutation(x.shape).tolist())
        case 2:
            return mv.take(x, {axis: slice(b.between(0, extent - 1), None, b.pick(1, 2, 3, -1, -2))})
        case 3:
            return mv.concat([x, apply("negate", x), x][: b.between(2, 3)], axis)
        case 4:
            widths = [tuple(b.between(0, 2, 2)) if b.between(0, 1) else (0, 0) for _ in x.shape]
            return mv.pad(x, widths, -1.5, b.pick("constant", "constant", "reflect", "edge"))
        case 5:
            return reductions.reduce(b.pick("add", "max", "min", "mean"), x, {axis, b.between(0, x.rank - 1)})
        case 6:
            return reductions.softmax(x, [axis], log=b.pick(False, True))
        case 7:
            return mv.gather(x, b.pick(b.feed, constant)(b.between(-extent, extent - 1, 5), INT64), axis)
        case 8:
            other = b.input([b.pick(1, n) for n in x.shape])
            return apply(b.pick("add", "subtract", "multiply", "max", "min"), x, other)
        case 9:
            return apply(b.pick("tanh", "erf", "abs", "sin", fn.gelu, fn.softplus, fn.elu, fn.softsign), x)
        case 10:
            return resize.linear(x, axis, np.linspace(0, extent - 1, extent + 3))
        case 11:
            return mv.repeat(x, axis, 2)
    return apply(lambda v, c: expr.select(c, v, -v), x, b.input(x.shape[-1:], "bool"))


def loops(b):
    """A chain of views, copies, reductions and elementwise operators."""
    rank = b.between(1, 4)
    x = b.input([b.pick(1, 2, 3, 4, 6, 8, 9, 17, *[40, 600][: 3 - rank]) for _ in range(rank)])
    for _ in range(b.between(1, 5)):
        x = _step(b, x)
    return x


def integers(b):
    """Every type through the operators that wrap, divide and convert."""
    types = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
    dtype, shape = b.pick(*types), (3, b.pick(*CHANNELS))
    x, y = b.input(shape, dtype), b.input(shape[-1:], dtype)
    match b.between(0, 4):
        case 0:
            return cast(x, np.dtype(b.pick(*types, "bool", "float32", "float64")))
        case 1:
            return reductions.reduce(b.pick("add", "multiply", "max", "min"), x, [b.between(0, 1)])
        case 2:
            return linear.matmul(x, b.constant(shape[::-1], dtype))
        case 3:
            return reductions.arg_reduce(b.pick("max", "min"), x, b.between(0, 1), keep=False)
    ops = (
        "add",
        "subtract",
        "multiply",
        "divide",
        "max",
        "min",
        "less",
        "equal",
        "bit_xor",
        fn.floor_mod,
        fn.floor_divide,
    )
    return apply(b.pick(*ops), x, y)


def _codes(b, shape, dtype):
    """Random, or all at one end of their range, where 16-bit sums would saturate."""
    if b.between(0, 5):
        return b.values(shape, dtype)
    return np.full(shape, b.pick(np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def _integer_weights(b, shape):
    """Signed bytes, or unsigned ones less a zero point."""
    return constant(
        _codes(b, shape, "int8") if b.between(0, 2) else _codes(b, shape, "uint8") - np.int16(b.between(0, 255))
    )


def _requantised(b, sums, depth):
    return _codes_of(b, sums, depth, np.dtype(b.pick("int8", "uint8"))) if b.between(0, 3) else sums


def _codes_of(b, sums, depth, dtype):
    channels = sums.shape[-1:]
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    factor = fixed_point(b.random.uniform(0.2, 5, b.pick((), channels)) / b.pick(200, 200, 1, 1e7) / depth**0.5)
    biased, zero_point = apply("add", sums, cast(b.constant(channels, "int16"), INT32)), b.between(low, high)
    return requantise(
        biased,
        factor,
        zero_point,
        (b.pick(low, zero_point), b.pick(high, b.between(zero_point, high))),
        dtype,
        255 * 255 * depth + 2**15,
    )


def _integer_image(b, space, channels):
    dtype = b.pick("int8", "uint8")
    if b.between(0, 3):
        return b.feed(_codes(b, (b.pick(1, 1, 2), *space, channels), dtype))
    return mv.channels_last(b.input((1, channels, *space), dtype))


def integer_conv(b):
    chosen, pads, space = window(b)
    groups = b.pick(1, 1, 1, 2)
    depth, outputs = b.pick(*CHANNELS), b.pick(*CHANNELS) * groups
    x, w = _integer_image(b, space, depth * groups), _integer_weights(b, (*chosen.size, depth, outputs))
    return _requantised(b, quantised.conv(x, b.between(0, 127), w, chosen, pads, groups), w.size // outputs)


def integer_depthwise(b):
    chosen, pads, space = window(b)
    channels = b.pick(*CHANNELS[1:])
    x, w = _integer_image(b, space, channels), _integer_weights(b, (*chosen.size, 1, channels * b.pick(1, 1, 2)))
    return _requantised(b, quantised.conv(x, b.between(0, 127), w, chosen, pads, channels), w.size // w.shape[-1])


def integer_matmul(b):
    m, k, n = b.pick(1, 2, 5, 13), b.pick(*CHANNELS, 70, 257), b.pick(*CHANNELS[1:], 257)
    x = b.feed(_codes(b, (*b.pick((), (2,)), m, k), b.pick("int8", "uint8")))
    zero_point = b.input((), x.dtype.name) if b.between(0, 1) else b.between(0, 127)
    w = _integer_weights(b, (*b.pick((), (), (2,)), k, n))
    if not b.between(0, 5):  # as in attention
        w = b.feed(_codes(b, w.shape, b.pick("int8", "uint8")))
        w = quantised.centred(w, b.between(0, 127)) if b.between(0, 1) else w
    return _requantised(b, quantised.matmul(x, zero_point, w), k)


def integer_pool(b):
    chosen, pads, space = window(b)
    x = _integer_image(b, space, b.pick(*CHANNELS))
    return linear.pool("max", x, chosen, pads) if b.between(0, 1) else linear.pool("add", cast(x, INT32), chosen, pads)


def _table(b, x):
    return lookup(x, b.values(256, b.pick(x.dtype.name, "int8", "uint8")))


def integer_chain(b):
    """Codes that layers, tables, sums and moves all read, some of them through each other."""
    side, channels = b.between(2, 9), b.pick(3, 8, 16, 19, 40, 70)

    def layer(x):
        size, groups = b.pick(1, 3), b.pick(1, 1, x.shape[-1])
        w = _integer_weights(b, (size, size, x.shape[-1] // groups, channels if groups == 1 else groups))
        sums = quantised.conv(x, 3, w, linear.window([size] * 2), [(size // 2, size // 2)] * 2, groups)
        return _codes_of(b, sums, w.size // w.shape[-1], x.dtype)

    def through_floats(x):
        steps = apply(fn.sigmoid, quantised.dequantize(x, constant(0.05, FLOAT32), constant(7, x.dtype)))
        return quantised.quantize(steps, 1 / 200, int(np.iinfo(x.dtype).min), x.dtype)

    def product(x):
        other = b.pick(x, lookup(x, b.values(256, x.dtype.name)), b.input(x.shape[-1:], x.dtype.name))
        return _codes_of(b, apply("multiply", cast(x, INT32), cast(other, INT32)), 1, x.dtype)

    steps = (
        layer,
        partial(_table, b),
        through_floats,
        product,
        lambda x: mv.concat([x, layer(x), b.constant(x.shape, x.dtype.name)][: b.between(2, 3)], -1),
        lambda x: linear.pool("max", x, linear.window([2, 2]), [(0, 1)] * 2),
        lambda x: resize.nearest(x, 2, np.array(b.between(0, side - 1, side))),
        lambda x: mv.take(x, {-1: slice(x.shape[-1] // 2, None)}),
    )
    x = b.input((1, side, side, channels), b.pick("int8", "uint8"))
    for _ in range(b.between(2, 4)):
        x = b.pick(*steps)(x)
        if not b.between(0, 5):
            b.output(x, "a link of a chain")
    return layer(x)


def binary(b):
    chosen, pads, space = window(b)
    groups = b.pick(1, 1, 1, 2)
    depth, outputs = b.pick(*CHANNELS[1:], 64, 130), b.pick(*CHANNELS, 64, 70) * groups
    shape, size = (b.pick(1, 2), *space, depth * groups), (*chosen.size, depth, outputs)
    is_extreme = b.between(0, 4) == 0  # the most that a byte must hold
    codes = np.full(shape, 3) if is_extreme else b.between(0, 3, shape)
    signs = np.ones(size) if is_extreme else b.random.choice([-1, 1], size)
    sums = linear.conv(b.feed(codes, "uint8"), constant(signs, INT8), chosen, pads, groups, INT32)
    return replace(sums, kind=replace(sums.kind, span=(0, 3)))


def _dense_window(b):
    """One that Winograd's method takes, with the extents of its data."""
    size = b.pick((3, 3), (3, 3), (3, 3), (5, 5), (2, 2), (1, 3), (4, 1), (5, 3), (3,), (5,), (7,), (6, 1), (1, 3, 3))
    space = [n + b.between(0, 40 // len(size) ** 2 + 4) for n in size]
    return linear.window(size), [tuple(b.between(0, n - 1, 2)) for n in size], space


def dense_window(b):
    chosen, pads, space = _dense_window(b)
    depth, outputs = b.pick(*CHANNELS[6:]), b.pick(*CHANNELS[6:], 70)
    w = constant(b.values((*chosen.size, depth, outputs)) / np.float32(np.sqrt(depth)))
    return epilogue(b, linear.conv(image(b, space, depth), w, chosen, pads))


def integer_dense_window(b):
    chosen, pads, space = _dense_window(b)
    depth, outputs = b.pick(*CHANNELS[6:]), b.pick(*CHANNELS[6:], 70)
    x, w = _integer_image(b, space, depth), _integer_weights(b, (*chosen.size, depth, outputs))
    return _requantised(b, quantised.conv(x, b.between(0, 127), w, chosen, pads), w.size // outputs)


def few_outputs(b):
    size, depth = b.pick((1, 1), (3, 3), (1, 9), (7,)), b.pick(16, 19, 33)
    x, w = b.input((1, *(n + b.between(4, 20) for n in size), depth)), b.constant((*size, depth, b.pick(1, 1, 2)))
    return epilogue(b, linear.conv(x, w, linear.window(size), [(0, 0)] * len(size)))


def transposes(b):
    x = mv.matrix_transpose(b.input((b.pick(1, 3), *b.between(4, 21, 2)), b.pick("float32", "int8", "uint16", "bool")))
    return epilogue(b, x) if x.dtype.kind == "f" else x


KERNELS = {
    conv: "dot",
    depthwise: "depthwise",
    pool: "pool",
    matmul: "dot",
    integer_conv: "integer_dot",
    integer_depthwise: "depthwise",
    integer_matmul: "integer_dot",
    integer_pool: "pool",
    binary: "binary",
}
HVX_KERNELS = KERNELS | {
    integer_conv: "byte_dot",
    integer_depthwise: "byte_depthwise",
    integer_matmul: "byte_dot",
    integer_pool: "byte_pool",
}
FAMILIES = {family.__name__: family for family in (*KERNELS, few_outputs, transposes, loops, integers, integer_chain)}
