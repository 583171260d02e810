"""The operators that ONNX Runtime's quantisers write, against ONNX Runtime itself. Codes must be equal."""

from itertools import product

import ml_dtypes
import numpy as np
import onnx
import pytest

import crosskern
from crosskern.compiler.layer_map import LayerMap
from crosskern.errors import Refusal
from crosskern.importers import load_graph, read_model, select
from crosskern.importers.steps import quantisation_step
from crosskern.ir.evaluate import evaluate
from crosskern.lowering import lower
from crosskern.ops.tables import all_codes
from crosskern.options.switches import DEFAULTS
from crosskern.passes import optimise
from crosskern.runtimes.onnx_products import make_products_unsigned
from crosskern.suites.ties import Ties
from crosskern.verification.pinning import locate
from tests.support.bochs import host_is_x86
from tests.support.models import node, normal, run_onnxruntime, save_case, save_onnx
from tests.support.slow import slow_unless_native

both_types = pytest.mark.parametrize("dtype", [np.uint8, np.int8])
on_x86 = pytest.mark.skipif(not host_is_x86(), reason="on other processors ONNX Runtime rounds these another way")


class Model:
    """Many separate nodes in one model. An operand is a constant, unless it is the name that `fed` gave."""

    def __init__(self, folder, dtype=np.uint8):
        self.path, self.dtype, self.random = folder / "model.onnx", dtype, np.random.default_rng(0)
        self.nodes, self.feeds, self.constants = [], {}, {}

    def codes(self, *shape, dtype=None):
        return self.random.integers(0, 256, shape, np.uint8).view(dtype or self.dtype)

    def weights(self, *shape):
        """Of seven bits, whose products ONNX Runtime sums exactly on every processor."""
        return self.codes(*shape, dtype=np.int8) // 2

    def scale(self, about=0.05, shape=()):
        return np.asarray(about * self.random.uniform(0.5, 2, shape), np.float32)

    def coding(self, about=0.05):
        return self.scale(about), self.codes()

    def fed(self, array):
        self.feeds[name := f"x{len(self.feeds)}"] = array
        return name

    def add(self, op, *operands, count=1, domain="com.microsoft", **attributes):
        def named(x):
            if x is None or isinstance(x, str):
                return x or ""
            self.constants[name := f"c{len(self.constants)}"] = x
            return name

        outputs = [f"y{len(self.nodes)}_{n}" for n in range(count)]
        self.nodes.append(node(op, [*map(named, operands)], outputs, domain=domain, **attributes))
        return outputs[0]

    @property
    def results(self):
        """The tensors that no node reads, each with the node that gives it."""
        read = {x for each in self.nodes for x in each.input}
        return {y: each for each in self.nodes for y in each.output if y and y not in read}

    def save(self):
        save_onnx(self.path, self.nodes, self.feeds, self.results, self.constants)
        (proto := onnx.load(self.path)).opset_import.add(domain="com.microsoft", version=1)
        onnx.save(proto, self.path)
        return self.path

    def check(self, target=None, tolerance=0):
        expected = run_onnxruntime(self.save(), self.feeds)
        if target:
            with crosskern.compile(self.path, target.name) as network:
                results = network.run(*self.feeds.values())
        else:
            results = evaluate(load_graph(self.path, {}), [*self.feeds.values()])
        for owner, actual, wanted in zip(self.results.values(), results, expected, strict=True):
            label = onnx.printer.to_text(owner)
            np.testing.assert_allclose(actual, wanted, tolerance, tolerance, err_msg=label, strict=True)


def add_every_pair(m, op, repeats):
    """Each way to broadcast takes another path. Scales in a simple ratio put many results next to a tie."""
    rows, columns = np.meshgrid(*[all_codes(np.dtype(m.dtype))] * 2)
    pairs = [(rows, columns), (rows[:1], columns[:, :1]), (columns[:, :1], rows[:1])]
    for (a, b), is_simple in product([[*map(m.fed, pair)] for pair in pairs], [False, True] * repeats):
        scale = m.scale(0.1 if op == "QLinearAdd" else 0.2)
        scales = scale * np.float32([0.3, 0.7]) if is_simple else m.scale(shape=2)
        m.add(op, a, scales[0], m.codes(), b, scales[1], m.codes(), scale, m.codes())


@on_x86
@both_types
@pytest.mark.parametrize("op", ["QLinearAdd", "QLinearMul"])
def test_every_pair_of_codes(op, dtype, tmp_path):
    add_every_pair(m := Model(tmp_path, dtype), op, repeats=4)
    m.add(op, "x0", *m.coding(), m.codes(), *m.coding(), m.scale())
    m.add(op, "x0", m.fed(m.scale()), m.fed(m.codes()), "x1", *m.coding(), m.fed(m.scale()), m.codes())
    m.check()


@both_types
def test_functions_of_every_code(dtype, tmp_path):
    m = Model(tmp_path, dtype)
    x = m.fed(all_codes(np.dtype(dtype)))
    for about in (0.01, 0.05, 0.3):
        m.add("QLinearSigmoid", x, *m.coding(about), np.float32(1 / 255), dtype(np.iinfo(dtype).min))
        m.add("QLinearLeakyRelu", x, *m.coding(), *m.coding(), alpha=about)
    # So small a step shows the error of ONNX Runtime's own formula.
    m.add("QLinearSigmoid", x, np.float32(0.02), dtype(np.iinfo(dtype).max), np.float32(3e-3), None)
    m.add("QLinearSigmoid", x, np.float32(0.1), dtype(np.iinfo(dtype).max), np.float32(1e-8), None)
    m.add("QLinearLeakyRelu", x, m.scale(), None, m.scale(), None)
    m.check()


@both_types
def test_concat_and_where(dtype, tmp_path):
    m = Model(tmp_path, dtype)
    x, y, same = m.fed(m.codes(2, 50, 7)), m.fed(m.codes(2, 50, 7)), m.coding()
    for axis in (0, -1):
        m.add("QLinearConcat", *same, x, *m.coding(), y, *same, x, same[0] / 2, same[1], axis=axis)
    m.add("QLinearWhere", m.fed(normal(2, 50, 1) > 0), x, *m.coding(), m.codes(7), *same, *same)
    m.check()


@both_types
def test_softmax(dtype, tmp_path):
    m = Model(tmp_path, dtype)
    x, lowest = m.fed(m.codes(6, 5, 9)), dtype(np.iinfo(dtype).min)
    for opset, axis, steps in product((11, 13), (1, -1), (255, 256, 100.7)):
        m.add("QLinearSoftmax", x, *m.coding(), np.float32(1 / steps), lowest, opset=opset, axis=axis)
    m.add("QLinearSoftmax", x, *m.coding(), np.float32(1 / 256), lowest, opset=11)
    m.add("QLinearSoftmax", m.fed(m.codes(3, 1)), *m.coding(), np.float32(1 / 200), lowest, opset=13)
    m.check()


WINDOWS = [
    {"kernel_shape": [2, 2], "strides": [2, 2]},
    {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 0, 0], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "strides": [1, 2], "auto_pad": "SAME_UPPER"},
    {"kernel_shape": [9, 9]},
]


@both_types
def test_pools(dtype, tmp_path):
    m = Model(tmp_path, dtype)
    x = m.fed(m.codes(2, 9, 9, 9))
    for window, last, counted in product(WINDOWS, (0, 1), (0, 1)):
        m.add(
            "QLinearAveragePool", x, *m.coding(), *m.coding(), **window, channels_last=last, count_include_pad=counted
        )
    for window in WINDOWS:
        m.add("NhwcMaxPool", x, **window)
    for last in (0, 1):
        m.add("QLinearGlobalAveragePool", x, *m.coding(), *m.coding(), channels_last=last)
        m.add(
            "QLinearAveragePool",
            m.fed(m.codes(1, 8, 6)),
            *m.coding(),
            *m.coding(),
            kernel_shape=[3],
            channels_last=last,
        )
    m.check()


def test_reduce_mean_which_onnx_runtime_defines_but_cannot_run(tmp_path):
    m = Model(tmp_path)
    x = m.fed(np.uint8([[10, 20, 33], [0, 255, 255]]))
    m.add("QLinearReduceMean", x, np.float32(0.5), np.uint8(10), np.float32(0.25), np.uint8(3), axes=[1], keepdims=0)
    assert evaluate(load_graph(m.save(), {}), [*m.feeds.values()])[0].tolist() == [25, 255]


@both_types
def test_gemm_and_conv(dtype, tmp_path):
    m = Model(tmp_path, dtype)
    x, image, bias = m.fed(m.codes(12, 12)), m.fed(m.codes(1, 7, 6, 4)), m.codes(12).astype(np.int32) * 50
    for each, flip in product([(), 12], (0, 1)):
        w = m.weights(12, 12), m.scale(0.01, each), np.zeros(each, np.int8)
        m.add("QGemm", x, *m.coding(), *w, bias, *m.coding(0.2), transA=flip, transB=1 - flip, alpha=0.7)
        m.add("QGemm", x, *m.coding(), *w, bias.reshape(12, 1) if flip else None, transB=flip)
        w = m.weights(12, 4 if flip else 7, 3, 2), *w[1:]
        m.add("QLinearConv", image, *m.coding(), *w, *m.coding(0.2), bias, channels_last=flip, pads=[1, 0, 1, 1])
    m.check()


@pytest.mark.parametrize("name", ["int4", "uint4", "int8", "int16", "uint16"])
def test_quantize_and_dequantize(name, tmp_path):
    m, dtype = Model(tmp_path), np.dtype(getattr(ml_dtypes, name, name))
    x = m.fed(normal(4, 6, 5))
    for shape, attributes in [((), {}), (6, {}), (5, {"axis": -1})]:
        coding = m.scale(2.0 ** (2 - ml_dtypes.iinfo(dtype).bits), shape), np.full(shape, 3).astype(dtype)
        m.add("DequantizeLinear", m.add("QuantizeLinear", x, *coding, **attributes), *coding, **attributes)
    m.check()


def test_products_that_give_floats(tmp_path):
    m = Model(tmp_path)
    x, codes = m.fed(normal(2, 5, 24)), m.fed(m.codes(2, 5, 24))
    for each, bias in product([(), 10], [None, normal(10)]):
        w, scale, zero = m.codes(24, 10), m.scale(0.01, each), m.codes(*np.ravel(each).astype(int))
        m.add("DynamicQuantizeMatMul", x, w, scale, zero, bias)
        m.add("DynamicQuantizeMatMul", x, m.weights(24, 10), scale, None, bias)
        m.add("MatMulIntegerToFloat", codes, w, m.fed(m.scale()), scale, m.fed(m.codes()), zero, bias)
    m.add("MatMulIntegerToFloat", codes, m.fed(m.weights(2, 24, 3)), m.scale(), m.scale())
    m.add("DynamicQuantizeMatMul", m.fed(np.zeros((1, 24), np.float32)), m.weights(24, 10), m.scale())
    m.check(tolerance=1e-6)


def test_attention(tmp_path):
    m = Model(tmp_path)
    x, mask, past = m.fed(m.codes(2, 5, 12)), m.fed(np.int32([5, 3])), m.fed(normal(2, 2, 3, 4, 4))
    m.add("QAttention", x, m.weights(12, 36), normal(36), m.scale(0.01), m.scale(0.01, 36), mask, num_heads=3)
    operands = m.codes(12, 36), normal(36), m.fed(m.scale(0.01)), m.scale(0.01), None, m.fed(m.codes()), m.codes()
    m.add("QAttention", x, *operands, past, count=2, num_heads=3, unidirectional=1, scale=0.3)
    m.check(tolerance=2e-5)


@both_types
def test_embed_layer_normalization(dtype, tmp_path):
    m = Model(tmp_path, dtype)
    words, segments = (m.fed(m.random.integers(0, count, (2, 5), np.int32)) for count in (30, 2))
    for kept in ([1, 1, 1, 1, 1], [1, 1, 0, 1, 1]):
        weights = [m.codes(30, 8), m.codes(9, 8), m.codes(2, 8), m.codes(8), m.codes(8)]
        parts = weights, [m.scale() for _ in kept], [m.codes() for _ in kept]
        codes, scales, zeros = ([x if keep else None for x, keep in zip(xs, kept, strict=True)] for xs in parts)
        second, mask = (segments, m.fed(np.int32([[1] * 5, [1, 1, 0, 0, 0]]))) if all(kept) else (None, None)
        m.add("QEmbedLayerNormalization", words, second, *codes, mask, *scales, *zeros, count=2, epsilon=1e-3)
    m.check(tolerance=1e-5)


def test_the_reference_sums_full_bytes_exactly(tmp_path):
    """It makes signed weights unsigned, since their products saturate on an x86 processor without VNNI."""
    m = Model(tmp_path)
    x, zero = m.fed(normal(5, 12)), np.zeros(12, np.int8)
    codes = m.add("QLinearAdd", m.fed(m.codes(5, 12)), *m.coding(), m.codes(12), *m.coding(), *m.coding())
    m.add("QGemm", codes, *m.coding(), m.weights(12, 12), m.scale(0.01, 12), zero)
    m.add("MatMulIntegerToFloat", m.fed(m.codes(5, 12)), m.weights(12, 12), m.scale(), m.scale(0.01, 12))
    m.add("DynamicQuantizeMatMul", x, m.weights(12, 12), m.scale(0.01, 12), zero)
    m.add("QAttention", m.fed(m.codes(1, 5, 4)), m.weights(4, 12), normal(12), m.scale(), m.scale(0.01), num_heads=2)
    add_lstm(m, "bidirectional", is_per_channel=True)
    expected = run_onnxruntime(m.save(), m.feeds)
    make_products_unsigned(proto := onnx.load(m.path))
    signed = {name for name, values in m.constants.items() if values.dtype == np.int8}
    assert {each.op_type for each in proto.graph.node if signed.intersection(each.input)} == {"Cast"}
    onnx.save(proto, m.path)
    for actual, wanted in zip(run_onnxruntime(m.path, m.feeds), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_matmul_bnb4(tmp_path):
    m = Model(tmp_path)
    for kind in (0, 1):
        m.add(
            "MatMulBnb4", m.fed(normal(3, 25)), m.codes(88), m.scale(1, 11), K=25, N=7, block_size=16, quant_type=kind
        )
    m.check(tolerance=2e-6)


def add_lstm(m, direction, is_per_channel, lengths=None, batch=3, **attributes):
    count = 2 if direction == "bidirectional" else 1
    each, floats = (count, 24) if is_per_channel else count, lambda *shape: normal(*shape, seed=m.random)
    x = floats(5, batch, 7)
    x[-1] *= 3
    weights = m.weights(count, 7, 24), m.weights(count, 6, 24), floats(count, 48)
    states = m.fed(floats(count, batch, 6)), m.fed(floats(count, batch, 6)), floats(count, 18)
    codings = [part for _ in "WR" for part in (m.scale(0.01, each), np.zeros(each, np.int8))]
    operands = m.fed(x), *weights, lengths and m.fed(np.int32(lengths)), *states, *codings
    m.add("DynamicQuantizeLSTM", *operands, count=3, direction=direction, hidden_size=6, **attributes)


@pytest.mark.parametrize("lengths", [None, [4, 1, 2], [0, 5, 3]])
def test_dynamic_quantize_lstm(lengths, tmp_path):
    add_lstm(m := Model(tmp_path), "bidirectional", True, lengths)
    add_lstm(m, "reverse", False, lengths, input_forget=1, clip=2.0)
    add_lstm(m, "bidirectional", False, lengths and [max(n, 1) for n in lengths])
    m.nodes[-1].output[0] = ""
    m.check(tolerance=1e-5)


SCALES = [
    *([1, 1, *pair] for pair in ([2, 2], [1.7, 0.6], [1, 3.3], [0.4, 1])),
    *([1, *pair, 1] for pair in ([2, 2], [1.7, 0.6], [3.3, 1], [1, 0.4])),
    [1.5, 2.3],
    [1, 1.5, 2.3],
    [1, 1, 0.7, 1.5, 2.3],
]


@on_x86
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_linear_resize(dtype, tmp_path):
    m = Model(tmp_path)
    for scales, mode in product(SCALES, ["half_pixel", "align_corners", "asymmetric"]):
        x = m.codes(*[2, 7, 9, 8, 5][: len(scales)]).astype(dtype)
        x[..., :4] = 77  # truncation turns the least error in a flat region into a whole step
        m.add(
            "Resize", m.fed(x), None, np.float32(scales), domain="", mode="linear", coordinate_transformation_mode=mode
        )
    m.check()


@on_x86
def test_linear_resize_in_a_qdq_graph(tmp_path):
    m = Model(tmp_path)
    for scales in SCALES[:5]:
        x = m.add("DequantizeLinear", m.fed(m.codes(2, 7, 9, 8)), *(same := m.coding()), domain="")
        m.add(
            "QuantizeLinear", m.add("Resize", x, None, np.float32(scales), domain="", mode="linear"), *same, domain=""
        )
    m.check()


@on_x86
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiased_resize(mode, tmp_path):
    m = Model(tmp_path)
    for scales, excludes in product(SCALES[:9], (0, 1)):
        x = m.fed(m.codes(*[9, 11, 10, 7][: len(scales)]))
        m.add("Resize", x, None, np.float32(scales), domain="", mode=mode, antialias=1, exclude_outside=excludes)
    m.check()


@on_x86
def test_generated_code_rounds_ties_alike(target, tmp_path):
    """Where a pool keeps its scale, the last bit of its float sum decides a quarter of its results."""
    slow_unless_native(target)
    add_every_pair(m := Model(tmp_path), "QLinearAdd", repeats=1)
    x, same = m.fed(m.codes(1, 9, 9, 19)), m.coding()
    for window in WINDOWS[:2]:
        m.add("QLinearAveragePool", x, *same, *same, **window, channels_last=1)
    for scales in ([1, 1, 2, 1.5], [1, 2, 1.5, 1]):
        m.add("Resize", x, None, np.float32(scales), domain="", mode="linear")
    m.add("Resize", x, None, np.float32([1, 0.6, 0.5, 1]), domain="", mode="cubic", antialias=1)
    m.check(target)


def test_products_run_in_the_integer_kernels(target, tmp_path):
    m = Model(tmp_path)
    x, w = m.fed(m.codes(1, 9, 9, 24)), (m.weights(24, 24), m.scale(), np.int8(0))
    m.add("QLinearConv", x, *m.coding(), m.weights(24, 24, 1, 1), *w[1:], *m.coding(), channels_last=1)
    m.add("QGemm", m.fed(m.codes(9, 24)), *m.coding(), *w, None, *m.coding())
    m.add("DynamicQuantizeMatMul", m.fed(normal(9, 24)), *w)
    m.add("MatMulIntegerToFloat", x, w[0], m.scale(), w[1])
    add_lstm(m, "forward", is_per_channel=True)
    names = [step.name for step in lower(optimise(load_graph(m.save(), {})), target).steps]
    assert sum(map(names.count, ("integer_dot", "byte_dot", "byte_sums"))) == 6


def test_a_branch_may_come_before_what_it_reads(tmp_path):
    """The quantiser sorts nodes by their own operands alone."""
    result = onnx.helper.make_tensor_value_info("inner", onnx.TensorProto.FLOAT, [2])
    body = onnx.helper.make_graph([node("Abs", ["late"], ["inner"])], "body", [], [result])
    nodes = [node("If", ["flag"], ["y"], then_branch=body, else_branch=body), node("Add", ["x", "x"], ["late"])]
    save_onnx(tmp_path / "model.onnx", nodes, {"x": [2]}, ["y"], {"flag": True})
    save_case(tmp_path / "case0", [np.float32([-1, 2])], [np.float32([2, 4])])
    assert crosskern.verify(tmp_path, "onnxruntime")
    assert evaluate(load_graph(tmp_path / "model.onnx", {}), [np.float32([-1, 2])])[0].tolist() == [2, 4]


def test_a_flipped_tie_before_a_dynamic_convolution_can_be_put_back(target, tmp_path):
    """That needs the codes to be stored as they are, even under a border of their computed zero point."""
    m = Model(tmp_path)
    codes = m.add("DynamicQuantizeLinear", m.fed(normal(1, 5, 6, 7)), count=3, domain="")
    for pads in ([1, 0, 2, 1], [0, 2, 0, 0]):
        m.add("ConvInteger", codes, m.codes(9, 5, 3, 3), codes[:-1] + "2", m.codes(), domain="", pads=pads)
    m.check()
    layers = LayerMap(select(read_model(m.path)), {}, target, DEFAULTS)
    assert locate({codes: Ties(np.array([17]), np.uint8([[4], [3], [4]]))}, layers, [*m.feeds.values()])


def test_the_steps_of_their_results(tmp_path):
    m = Model(tmp_path)
    gemm = "QGemm", m.fed(m.codes(2, 3)), *m.coding(), m.weights(3, 3), m.scale(), np.int8(0), None
    names = m.add(*gemm), m.add(*gemm, *m.coding()), m.add("DequantizeLinear", "x0", np.float32(0.25))
    assert [quantisation_step(read_model(m.save()), name) for name in names] == [0, 1, 0.25]


def test_what_onnx_runtime_does_not_define_is_refused(tmp_path):
    m = Model(tmp_path)
    x = m.fed(m.codes(1, 2, 3, 3))
    m.add("QLinearAdd", x, m.scale(shape=3), None, x, *m.coding(), *m.coding())
    m.add("Resize", x, None, np.float32([1, 1, 2, 2]), domain="", mode="cubic")
    m.add("MatMulBnb4", m.fed(normal(1, 4)), m.codes(8), m.scale(1, 1), K=4, N=4, block_size=16, quant_type=0, transB=0)
    with pytest.raises(Refusal) as refusal:
        load_graph(m.save(), {})
    assert all(reason in str(refusal.value) for reason in ("needs one scale", "mode='cubic'", "transB=0"))
