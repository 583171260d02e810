"""QONNX's quantisers, against values worked out by hand and against standard operators in ONNX Runtime."""

from itertools import product

import numpy as np
import onnx
import pytest

from crosskern import InputError
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from crosskern.lowering import lower
from crosskern.options.switches import Options
from crosskern.passes import optimise
from crosskern.runners.base import tensor_infos
from crosskern.runtimes.base import RuntimeRequest
from crosskern.runtimes.host import load_runtime
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.targets import TARGETS
from tests.support.graphs import Batch
from tests.support.models import normal, save_onnx
from tests.support.recording import command
from tests.support.slow import SLOW_TESTS, slow_unless_native

GENERAL = "qonnx.custom_op.general"
TIES = [5.5, 2.5, 1.6, 1.1, 1, -1, -1.1, -1.6, -2.5, -5.5]
ROUNDED = {
    "ROUND": [6, 2, 2, 1, 1, -1, -1, -2, -2, -6],
    "half_even": [6, 2, 2, 1, 1, -1, -1, -2, -2, -6],
    "CEIL": [6, 3, 2, 2, 1, -1, -1, -1, -2, -5],
    "FLOOR": [5, 2, 1, 1, 1, -1, -2, -2, -3, -6],
    "UP": [6, 3, 2, 2, 1, -1, -2, -2, -3, -6],
    "DOWN": [5, 2, 1, 1, 1, -1, -1, -1, -2, -5],
    "ROUND_TO_ZERO": [5, 2, 1, 1, 1, -1, -1, -1, -2, -5],
    "HALF_UP": [6, 3, 2, 1, 1, -1, -1, -2, -3, -6],
    "HALF_DOWN": [5, 2, 2, 1, 1, -1, -1, -2, -2, -5],
    "DPU": [6, 2, 2, 1, 1, -1, -1, -2, -2, -5],
}


class Model:
    def __init__(self, domain=GENERAL):
        self.domain, self.nodes, self.constants, self.inputs = domain, [], {}, {}

    def input(self, values):
        self.inputs[name := f"x{len(self.inputs)}"] = np.asarray(values, np.float32)
        return name

    def add(self, op, *operands, **attributes):
        names = [x if isinstance(x, str) else f"c{len(self.nodes)}_{n}" for n, x in enumerate(operands)]
        self.constants |= {name: np.float32(x) for name, x in zip(names, operands, strict=True) if name is not x}
        domain = "" if onnx.defs.has(op) else self.domain
        self.nodes.append(onnx.helper.make_node(op, names, [f"y{len(self.nodes)}"], domain=domain, **attributes))
        return self.nodes[-1].output[0]

    def save(self, folder, outputs, opset=9):
        """Like Brevitas's first exports, it imports no opset for the quantisers."""
        return save_onnx(folder / "model.onnx", self.nodes, self.inputs, outputs, self.constants, opset)

    def run(self, folder, outputs):
        """The graph, and ONNX Runtime's outputs."""
        graph = load_graph(path := self.save(folder, outputs), {})
        request = RuntimeRequest(model=path, inputs=tensor_infos(graph.inputs), outputs=tuple(outputs), options={})
        return graph, load_runtime(RuntimeTarget("onnxruntime"), request).run(*self.inputs.values())


@pytest.mark.parametrize("domain", [GENERAL, "finn.custom_op.general", "onnx.brevitas"])
def test_values_worked_out_by_hand(domain, tmp_path):
    m = Model(domain)
    ties, x = m.input(TIES), m.input([-9, -1, -0.2, 0, 0.8, 9])
    floats = m.input([0.2, 0.3, 1.25, 1.75, -2.6, 5.5, 7.5])
    expected = {m.add("Quant", ties, 1, 0, 8, signed=1, narrow=0, rounding_mode=k): y for k, y in ROUNDED.items()}
    expected |= {
        m.add("Quant", x, 0.5, 0, 2, signed=1, narrow=0): [-1, -1, 0, 0, 0.5, 0.5],
        m.add("Quant", x, 0.5, 0, 2, signed=1, narrow=1): [-0.5, -0.5, 0, 0, 0.5, 0.5],
        m.add("IntQuant", x, 0.5, 1, 2, signed=0, narrow=0): [-0.5, -0.5, 0, 0, 1, 1],
        m.add("IntQuant", x, 0.5, 0, 2, signed=0, narrow=1): [0, 0, 0, 0, 1, 1],
        m.add("Quant", ties, 1, 1, 4, signed=1, narrow=0): [5, 3, 2, 1, 1, -1, -1, -2, -3, -5],
        m.add("Quant", x, 0.5, 0, 1, signed=1, narrow=0): [-0.5, -0.5, -0.5, 0.5, 0.5, 0.5],
        m.add("BipolarQuant", x, 3): [-3, -3, -3, 3, 3, 3],
        m.add("Trunc", x, 0.25, 0, 8, 6, rounding_mode="FLOOR"): [-2.25, -0.25, -0.25, 0, 0, 2.25],
        m.add("Trunc", x, 0.25, 0, 8, 1, 4, rounding_mode="FLOOR", signed=1, narrow=0): [-8, -1, -1, 0, 0, 7],
        m.add("FloatQuant", floats, 1, 2, 1, 1, 6, saturation=1): [0, 0.5, 1, 2, -3, 6, 6],
        m.add("FloatQuant", floats, 1, 2, 1, 1, 4, saturation=0, has_inf=1): [0, 0.5, 1, 2, -3, np.inf, np.inf],
        m.add("FloatQuant", floats, 1, 2, 1, 1, 9, saturation=0, has_nan=1): [0, 0.5, 1, 2, -3, 6, np.nan],
    }
    graph, theirs = m.run(tmp_path, list(expected))
    for outputs in (theirs, evaluate(graph, list(m.inputs.values()))):
        for actual, (name, values) in zip(outputs, expected.items(), strict=True):
            np.testing.assert_array_equal(actual, values, name)


def settings():
    """Each operator in many settings, on values that lie on and beside the boundaries between its levels."""
    m, outputs = Model(), []
    scales = np.float32([[0.1], [0.37], [2**-3]])
    halves = np.arange(-40, 41, dtype=np.float32) / 2 * scales
    x = m.input(np.hstack([halves, np.nextafter(halves, 9), np.nextafter(halves, -9), normal(3, 20) * 1e4]) + 1e-30)
    widths = [1, 2, 3, 8, 9, 32, [[2], [4], [8]]]
    zeros = [0, 1, 0.25, [[0], [3], [1]], -200]
    random = np.random.default_rng(0)
    for mode, bits in product(ROUNDED, widths):
        scale, zero = [scales, 0.37, m.input(scales)][random.integers(3)], zeros[random.integers(len(zeros))]
        flags = {"signed": int(random.integers(2)), "narrow": int(random.integers(2)), "rounding_mode": mode}
        outputs.append(m.add("Quant", x, scale, zero, bits, **flags))
        if bits == 3:
            outputs.append(m.add("Trunc", x, scales, zero, 8, 6, rounding_mode=mode))
            outputs.append(m.add("Trunc", x, scales, zero, 8, scales * 4, bits, **flags))
            outputs.append(m.add("FloatQuant", x, scale, 4, bits, 7, 448, rounding_mode=mode))
    return m, [*outputs, m.add("BipolarQuant", x, scales)]


def network(weight_bits, bits, is_signed=False):
    """Its scales are powers of two, so that floats hold every sum and no level may differ."""
    m, random = Model(), np.random.default_rng(bits)

    def weights(*shape):
        scale = random.choice([2.0, 4.0], (shape[0], *[1] * (len(shape) - 1))) / 2 ** (weight_bits + 4)
        w = normal(*shape, seed=random) / 8
        if weight_bits == 1:
            return m.add("BipolarQuant", w, scale)
        return m.add("Quant", w, scale, 0, weight_bits, signed=1, narrow=1)

    def activation(y):
        if bits == 1:
            return m.add("BipolarQuant", y, 1)
        return m.add("Quant", y, 2.0 ** (2 - bits), 0, bits, signed=int(is_signed), narrow=int(is_signed))

    def normalised(y, *shape):
        return m.add("Add", m.add("Mul", y, random.choice([-1, 1, 2], shape)), random.integers(-9, 9, shape) / 16)

    y = m.add("Conv", activation(m.input(normal(2, 12, 6, 6))), weights(20, 12, 3, 3), pads=[1] * 4)
    y = m.add("MaxPool", activation(normalised(y, 20, 1, 1)), kernel_shape=[2, 2], strides=[2, 2])
    y = m.add("MatMul", m.add("Flatten", y), m.add("Transpose", weights(24, 180)))
    return m, [m.add("Gemm", activation(normalised(y, 24)), weights(10, 24), np.ones(10), transB=1)]


NETWORKS = [(1, 2, True), (1, 1), (1, 2), (8, 8, True), (2, 3), (4, 4)]


def test_settings_give_the_bits_of_standard_operators(tmp_path):
    m, outputs = settings()
    graph, expected = m.run(tmp_path, outputs)
    batch = Batch()
    batch.include(optimise(graph), list(m.inputs.values()), expected, "settings")
    batch.check(None, 0, 0)


def test_generated_code(target, tmp_path):
    slow_unless_native(target)
    batch, (many, outputs) = Batch(), settings()
    for m, names in [(many, outputs[::12]), *(network(*bits) for bits in NETWORKS[:: 1 if SLOW_TESTS else 3])]:
        graph, expected = m.run(tmp_path, names)
        feeds = [m.inputs[port.name] for port in graph.inputs]
        batch.include(graph, feeds, expected, str(len(batch.outputs)))
    batch.check(target, 0, 0)


@pytest.mark.parametrize("bits", NETWORKS)
def test_layers_run_on_the_narrowest_kernel(bits, tmp_path):
    m, outputs = network(*bits)
    graph = load_graph(m.save(tmp_path, outputs), {})

    def kernels(**switches):
        steps = lower(optimise(graph, Options(**switches)), TARGETS["aarch64-dotprod"], Options(winograd=False)).steps
        return [step.name for step in steps if step.name.endswith(("dot", "binary"))]

    assert kernels() == ["binary" if bits[0] == 1 else "integer_dot"] * 3
    assert kernels(hard_quantize=False, fuse_qdq=False) == ["dot"] * 3


def test_record_says_how_it_ran_the_quantisers(tmp_path):
    """Many of the averages lie exactly between two levels of the Trunc, which no rounding error can change."""
    m = Model()
    y = m.add("Quant", m.input(normal(1, 8, 8, 8)), 0.1, 0, 4, signed=1, narrow=0)
    y = m.add("AveragePool", y, kernel_shape=[2, 2])
    y = m.add("Trunc", y, 0.025, 0, 6, 0.1, 4, signed=1, narrow=0, rounding_mode="ROUND")
    output = command("record", m.save(tmp_path, [y]), "-o", tmp_path / "suite")
    assert "warning" not in output
    assert "with QONNX's quantisers spelt out in standard operators" in " ".join(output.split())


@pytest.mark.parametrize(
    ("op", "parameters", "attributes", "message"),
    [
        (
            "Quant",
            (1, 0, 4),
            {"rounding_mode": "STOCHASTIC_ROUND"},
            "'STOCHASTIC_ROUND' is not supported",
        ),
        ("Quant", (1, 0, 2.5), {}, "its bit width is not a whole number"),
        ("FloatQuant", (1, 4, 3, 7, 448), {"saturation": 0}, "neither an infinity nor a NaN"),
        ("MultiThreshold", ([[0, 1]],), {}, "qonnx.custom_op.general.MultiThreshold"),
    ],
)
def test_refusals(op, parameters, attributes, message, tmp_path):
    m = Model()
    path = m.save(tmp_path, [m.add(op, m.input(TIES), *parameters, **attributes)])
    with pytest.raises(InputError, match=message):
        load_graph(path, {})
