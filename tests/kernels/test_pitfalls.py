"""Mistakes that are easy to make in a compiler of networks, as ONNX models. Every value is worked out by hand."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest

from crosskern.build.host import launcher
from crosskern.compiler import compile_graph
from crosskern.errors import TooLarge
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from crosskern.network import build, build_project
from tests.support.graphs import assert_matches
from tests.support.models import node, save_onnx

NAN, INF = math.nan, math.inf
FLOAT, UINT8, INT32 = 1, 2, 6  # as Cast names them
LOW, HIGH = -(2**31), 2**31 - 1
NAMES = ["a.b", "a_b", "1234", "int", "x:0", "*/ #error", 'q"\\', "line\nbreak\\", "??/", "输入\u202e", "{{ 7*7 }}"]
f32 = np.float32


@dataclass
class Model:
    """An operand is the name of a tensor, or an array, which becomes a constant."""

    nodes: list = field(default_factory=list)
    feeds: dict = field(default_factory=dict)
    constants: dict = field(default_factory=dict)
    expected: dict = field(default_factory=dict)

    def feed(self, array, name=None):
        name = name or f"x{len(self.feeds)}"
        self.feeds[name] = np.asarray(array)
        return name

    def constant(self, array):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(array)
        return name

    def op(self, kind, *operands, label="", **attributes):
        name = f"{label} {kind} {len(self.nodes)}"
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        self.nodes.append(node(kind, inputs, [name], name, **attributes))
        return name

    def expect(self, expected, label, kind, *operands, **attributes):
        self.expected[self.op(kind, *operands, label=label, **attributes)] = np.asarray(expected)

    def graph(self, path, **options):
        return load_graph(save_onnx(path, self.nodes, self.feeds, self.expected, self.constants, **options), {})

    def check(self, results, **otherwise):
        """Exactly, with the sign of each zero. `otherwise` has other values for the outputs of a label."""
        for (name, expected), actual in zip(self.expected.items(), results, strict=True):
            wanted = otherwise.get(name.split()[0], expected)
            assert_matches(actual, wanted, name, rtol=0, atol=0)
            assert np.array_equal(np.signbit(actual[wanted == 0]), np.signbit(wanted[wanted == 0])), name


def planes(rows):
    """The same picture in five channels, which is more than some vectors hold and less than others."""
    return np.tile(f32(rows), (1, 5, 1, 1))


def summing(size):
    """Weights that add up a window in each channel."""
    return f32(np.eye(5)[:, :, None, None] * np.ones((size, size)))


def expect_sums(m, sums, label, picture, size, **window):
    """Dense and depthwise, in floats and in bytes: each has a kernel of its own, and only bytes reach HVX."""
    for dtype, conv, result in ((f32, "Conv", f32), (np.uint8, "ConvInteger", np.int32)):
        x = m.feed(dtype(planes(picture)))
        m.expect(result(planes(sums)), label, conv, x, dtype(summing(size)), **window)
        m.expect(result(planes(sums)), label, conv, x, np.ones((5, 1, size, size), dtype), group=5, **window)


def same_padding(m):
    ramp = np.arange(16).reshape(4, 4)
    for size, stride, rule, sums, maxima in (
        (3, 2, "SAME_UPPER", [[45, 39], [66, 50]], [[10, 11], [14, 15]]),
        (3, 2, "SAME_LOWER", [[10, 24], [51, 90]], [[5, 7], [13, 15]]),
        (
            *(2, 1, "SAME_UPPER"),
            [[10, 14, 18, 10], [26, 30, 34, 18], [42, 46, 50, 26], [25, 27, 29, 15]],
            [[5, 6, 7, 7], [9, 10, 11, 11], [13, 14, 15, 15], [13, 14, 15, 15]],
        ),
        (2, 1, "SAME_LOWER", [[0, 1, 3, 5], [4, 10, 14, 18], [12, 26, 30, 34], [20, 42, 46, 50]], ramp),
    ):
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "auto_pad": rule}
        expect_sums(m, sums, rule, ramp, size, **window)
        for dtype in (f32, np.int8):  # below zero, so that padding with zeros would show
            m.expect(dtype(planes(maxima) - 16), rule, "MaxPool", m.feed(dtype(planes(ramp - 16))), **window)


def ceil_mode(m):
    """The windows hold cell 0, then 1 and 2, up to 15 and 16. A tenth would start in the padding."""
    ramp = 1 + np.arange(17 * 17).reshape(17, 17)
    x, window = m.feed(planes(ramp)), {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    centres, shares = np.array([0, *np.arange(1.5, 16, 2)]), [0.5, *[1] * 8]
    means = 1 + 17 * centres[:, None] + centres
    m.expect(planes(ramp[::2, ::2]), "ceil", "MaxPool", x, **window)
    m.expect(np.int8(planes(ramp[::2, ::2] // 3)), "ceil", "MaxPool", m.feed(np.int8(planes(ramp // 3))), **window)
    m.expect(planes(means), "ceil", "AveragePool", x, **window)
    m.expect(planes(means * np.outer(shares, shares)), "ceil", "AveragePool", x, count_include_pad=1, **window)


def attributes_together(m):
    """Along each axis the windows hold the cells (0, 3), (2, 5), (1, 4, 7) and (3, 6)."""
    sums, counts = [3, 7, 12, 9], [2, 2, 3, 2]
    ramp, window = np.arange(64).reshape(8, 8), {"strides": [2, 2], "dilations": [3, 3], "pads": [3] * 4}
    expect_sums(m, 8 * np.outer(sums, counts) + np.outer(counts, sums), "together", ramp, 3, **window)


def bias_of_a_square_product(m):
    x, w = m.feed(f32([[1, 2], [3, 4]])), f32([[1, 0], [1, 1]])
    for bias, result in (
        ([10, 20], [[13, 22], [17, 24]]),
        ([[10], [20]], [[13, 12], [27, 24]]),
        ([10], [[13, 12], [17, 14]]),
        (30, [[33, 32], [37, 34]]),
    ):
        for given in (m.constant, m.feed):
            m.expect(f32(result), "bias", "Gemm", x, w, given(f32(bias)))


def rank_0_and_empty(m):
    values = f32([[1, 2, 3], [4, 5, 6]])
    x = m.feed(values)
    m.expect(f32(21), "scalar", "ReduceSum", x, keepdims=0)
    for given in (m.constant, m.feed):
        m.expect(np.uint8([[2, 4, 6], [8, 10, 12]]), "scalar", "QuantizeLinear", x, given(f32(0.5)))
        m.expect(f32(6), "scalar", "Mul", m.feed(f32(2)), given(f32(3)))
        m.expect(values, "empty", "Concat", given(np.zeros((0, 3), f32)), x, axis=0)


def text_that_is_not_c(m):
    m.expect(
        f32(2 ** np.arange(11)), "*/\n#error", "Concat", *(m.feed(f32([2**n]), x) for n, x in enumerate(NAMES)), axis=0
    )
    odd, always, x = f32([INF, -INF, NAN, -0.0, 1e-45]), m.feed([True] * 5), m.feed(f32([7] * 5))
    m.expect(odd, "weights", "Where", always, odd, x)
    for value in odd:
        m.expect(np.full(5, value), "literal", "Where", always, value, x)


def body_and_tail_round_alike(m):
    """ONNX rounds once. TFLite's rounding twice is in test_quantised.py."""
    one, zero = f32(1), np.int8(0)
    x = m.feed(np.int8([[1], [5], [9], [2], [6]]))
    for channels in (4, 5, 19):
        codes, w = np.int8(np.repeat([[0], [1], [2], [0], [2]], channels, 1)), np.ones((1, channels), np.int8)
        m.expect(codes, "quarter", "QLinearMatMul", x, one, zero, w, one, zero, f32(4), zero)


def nothing_is_fused(m):
    """The square is 1 + 2^-11 + 2^-24. Rounded, it makes the sum 0.5; fused, the sum is more, and its code is 1."""
    near_one = f32([1 + 2**-12] * 19)
    for given in (m.constant, m.feed):
        tie = m.op("Add", m.op("Mul", m.feed(near_one), given(near_one)), given(f32(-0.5 - 2**-11)))
        m.expect(np.uint8([0] * 19), "tie", "QuantizeLinear", tie, f32(1))


def quantising_rounds_to_even(m):
    x = m.feed(f32([0.5, -0.5, 0.7, -0.7, 1.5, -1.5, 2.5, -2.5, -0.7, 1.5, 2.5]))
    m.expect(np.int8([0, 0, 1, -1, 2, -2, 2, -2, -1, 2, 2]), "even", "QuantizeLinear", x, f32(1), np.int8(0))


def casts_and_division(m):
    for given in (m.constant, m.feed):  # constants are folded when generating
        x = given(f32([-1, 256, 3e9, INF, NAN] * 3))
        m.expect(np.uint8([0, 255, 255, 255, 0] * 3), "saturated", "Cast", x, to=UINT8)
        m.expect(np.int32([-1, 256, HIGH, HIGH, 0] * 3), "saturated", "Cast", x, to=INT32)
        pair = given(np.int32([LOW, 7, -7] * 3)), given(np.int32([-1, 0, 2] * 3))
        m.expect(np.int32([LOW, 0, -3] * 3), "undefined in C", "Div", *pair)
        for fmod, last in ((0, 1), (1, -1)):
            m.expect(np.int32([0, 0, last] * 3), "undefined in C", "Mod", *pair, fmod=fmod)
    for divisor, quotients in ((-1, [LOW, -7]), (0, [0, 0])):
        m.expect(np.int32(quotients), "undefined in C", "Div", m.feed(np.int32([LOW, 7])), np.int32(divisor))


def bytes_are_signed(m):
    x = m.feed(np.int8([-128, -1, 127] * 3))
    m.expect(f32([-128, -1, 127] * 3), "signed", "Cast", x, to=FLOAT)
    m.expect(np.int32([-128, -1, 127] * 3), "signed", "Cast", x, to=INT32)
    m.expect(np.int8([-2, -1, 127] * 3), "signed", "Max", x, np.int8(-2))


def nan_in_each_position(m):
    nans = f32(np.where(np.eye(9), NAN, 1))
    x, zeros = m.feed(nans), m.feed(np.zeros(9, f32))
    m.expect(nans, "NaN", "Relu", x)
    m.expect(nans / 2, "NaN", "Clip", x, f32(-1), f32(0.5))
    for operands in ((x, zeros), (zeros, x), (x, f32(-1))):
        m.expect(nans, "NaN", "Max", *operands)
    for kind, bounds, value in (("Relu", (), 1), ("Clip", (f32(-1), f32(0.5)), 0.5)):  # in a kernel's registers
        biased = m.op("Add", m.op("MatMul", m.feed(np.zeros((9, 2), f32)), np.ones((2, 9), f32)), x)
        m.expect(nans * f32(value), "NaN", kind, biased, *bounds)
    windows = m.feed(nans.reshape(1, 9, 3, 3))
    m.expect(np.full((1, 9, 1, 1), NAN, f32), "NaN", "MaxPool", windows, kernel_shape=[3, 3])
    for axis in (0, 1):
        m.expect(f32([NAN] * 9), "NaN", "ReduceMax", x, np.int64([axis]), keepdims=0)


def ieee_arithmetic(m):
    # 1e-40 is stored as 71362 * 2^-149.
    product = f32([71362 * 2.0**-149 * float(f32(1e38))] * 8)
    m.expect(product, "subnormal", "Mul", m.feed(f32([1e-40] * 8)), m.feed(f32([1e38] * 8)))
    k, d = f32(np.mgrid[1:60, 1:60])
    for given in (m.constant, m.feed):
        m.expect(k, "exact", "Floor", m.op("Div", m.op("Mul", m.feed(k), given(d[0])), given(d[0])))


def many_scales(m):
    one, zero = f32(1), np.uint8(0)
    for channels in (257, 1001):
        counts = np.arange(1, channels + 1)
        scales, zeros = f32(counts), np.zeros(channels, np.int8)
        threes = np.full((2, channels), 3, np.int8)
        m.expect(f32([3 * counts] * 2), "scales", "DequantizeLinear", m.feed(threes), scales, zeros)
        m.expect(threes, "scales", "QuantizeLinear", m.feed(f32([3 * counts] * 2)), scales, zeros)
        x, w = m.feed(np.full((1, 1, 1), 2, np.uint8)), np.ones((channels, 1, 1), np.int8)
        codes = np.uint8(2 * (1 + counts % 127)).reshape(1, -1, 1)
        m.expect(codes, "scales", "QLinearConv", x, one, zero, w, f32(1 + counts % 127), zeros, one, zero)


def three_channels_at_a_guard_page(m):
    """The runner puts the end of every input against a page that faults."""
    pixels = np.arange(27).reshape(1, 3, 3, 3)
    sums = np.tile(pixels.sum(3), (1, 5, 1, 1))
    for dtype, conv, result in ((f32, "Conv", f32), (np.uint8, "ConvInteger", np.int32)):
        x = m.op("Transpose", m.feed(dtype(pixels)), perm=[0, 3, 1, 2])
        m.expect(result(sums), "guard", conv, x, np.ones((5, 3, 1, 1), dtype))
        m.expect(dtype([24, 25, 26]).reshape(1, 3, 1, 1), "guard", "MaxPool", x, kernel_shape=[3, 3])


def no_16_bit_saturation(m):
    x = m.feed(np.full((1, 16), 255, np.uint8))
    for given, columns in ((m.constant, 1), (m.constant, 19), (m.feed, 19)):
        w = given(np.full((16, columns), 127, np.int8))
        m.expect(np.int32([[518160] * columns]), "wide", "MatMulInteger", x, w)


SMALL_CASES = (
    *(same_padding, ceil_mode, attributes_together, bias_of_a_square_product, rank_0_and_empty, text_that_is_not_c),
    *(body_and_tail_round_alike, nothing_is_fused, quantising_rounds_to_even, casts_and_division, bytes_are_signed),
    *(nan_in_each_position, ieee_arithmetic, many_scales, three_channels_at_a_guard_page, no_16_bit_saturation),
)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    m = Model()
    for case in SMALL_CASES:
        case(m)
    return m, m.graph(tmp_path_factory.mktemp("pitfalls") / "small.onnx")


def test_small_cases_in_the_evaluator(small):
    m, graph = small
    m.check(evaluate(graph, list(m.feeds.values())))


def test_small_cases(small, target):
    m, graph = small
    built = build(graph, target)
    flushed = {"subnormal": f32([0] * 8)} if target.name in ("armv7-neon", "cortex-m55") else {}  # as documented
    with built.start() as runner:
        m.check(runner.run(*m.feeds.values()), **flushed)
    program = built.products.runner.read_bytes()
    assert all(name.encode() + b"\0" in program for name in NAMES)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """16 MiB of weights, within the model and beside it, and an intermediate tensor of that size."""
    m, n, folder = Model(), np.arange(2048), tmp_path_factory.mktemp("pitfalls")
    m.expect(f32([n + 1]), "weights", "MatMul", m.feed(np.ones((1, 2048), f32)), f32(n[:, None] <= n))
    square = m.op("MatMul", m.feed(f32(n[:, None])), m.feed(f32([n % 3])))
    m.expect(f32(2 * n), "intermediate", "ReduceMax", square, np.int64([1]), keepdims=0)
    beside = {"save_as_external_data": True, "location": "weights.bin"}
    return m, m.graph(folder / "within.onnx"), m.graph(folder / "beside.onnx", **beside)


def test_large_tensors_are_neither_source_text_nor_on_the_stack(large, target, monkeypatch):
    m, within, beside = large
    project = compile_graph(beside, [target])
    assert project.files == compile_graph(within, [target]).files
    assert sum(len(data) for path, data in project.files.items() if not path.endswith(".bin")) < 120_000
    if target.is_microcontroller:
        with pytest.raises(TooLarge, match=r"at least 16,\d+,\d+ bytes of flash, but cortex-m\d+ has 4,194,304"):
            build_project(beside, project)
        return
    built = build_project(beside, project)
    assert built.sizes.arena >= 16 * 2**20
    limit = ("-s", str(256 * 1024)) if launcher(target) else ("prlimit", f"--stack={256 * 1024}")
    limit = limit if target.platform.is_linux else ()  # a WebAssembly program's stack is fixed when it is linked
    monkeypatch.setattr("crosskern.build.host.launcher", lambda *given: (*launcher(*given), *limit))
    with built.start() as runner:
        m.check(runner.run(*m.feeds.values()))
