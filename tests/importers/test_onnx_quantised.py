"""Models from onnxruntime.quantization, against onnx's own reference evaluator."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import crosskern
from crosskern.importers import load_graph
from crosskern.lowering import lower
from crosskern.options.switches import Options
from crosskern.passes import optimise
from tests.support.graphs import Batch
from tests.support.models import node, save_onnx

SHAPE = (4, 3, 12, 12)
# The format, the activations' type, and whether weights have a scale per channel.
KINDS = {
    "qdq-int8": ("QDQ", "QInt8", True),
    "qdq-uint8": ("QDQ", "QUInt8", False),
    "operators": ("QOperator", "QUInt8", True),
    "dynamic": None,
}


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    """Its kind and path, an input, and the reference output."""
    from onnxruntime import quantization

    b, folder = Batch(), tmp_path_factory.mktemp("quantised")
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["c1"], pads=[1] * 4),
        node("Relu", ["c1"], ["r1"]),
        node("Conv", ["r1", "w2"], ["c2"], pads=[1] * 4, group=10),
        node("Conv", ["c2", "w3", "b1"], ["c3"]),
        node("Add", ["c3", "r1"], ["sum"]),
        node("MaxPool", ["sum"], ["pool"], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("Flatten", ["pool"], ["flat"]),
        node("MatMul", ["flat", "w4"], ["y"]),
    ]
    shapes = {"w1": (10, 3, 3, 3), "b1": (10,), "w2": (10, 1, 3, 3), "w3": (10, 10, 1, 1), "w4": (360, 50)}
    x, path = b.values(SHAPE), folder / "model.onnx"
    source = save_onnx(
        folder / "float.onnx", nodes, {"x": x}, ["y"], {name: b.values(s) / 4 for name, s in shapes.items()}
    )
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(source)), source)
    if not KINDS[request.param]:
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    else:
        form, activations, per_channel = KINDS[request.param]

        class Samples(quantization.CalibrationDataReader):
            feeds = iter([{"x": x}])

            def get_next(self):
                return next(self.feeds, None)

        quantization.quantize_static(
            source,
            path,
            Samples(),
            quant_format=quantization.QuantFormat[form],
            activation_type=quantization.QuantType[activations],
            per_channel=per_channel,
            # The other operators of that format are ONNX Runtime's own, not ONNX's.
            op_types_to_quantize=["Conv", "MatMul"] if form == "QOperator" else None,
        )
    (expected,) = ReferenceEvaluator(str(path)).run(None, {"x": x})
    return request.param, path, x, expected


@pytest.mark.parametrize("fuse_qdq", [True, False])
def test_matches_the_reference(model, fuse_qdq, target):
    _, path, x, expected = model
    with crosskern.compile(path, target.name, fuse_qdq=fuse_qdq) as net:
        np.testing.assert_allclose(net.run(x)[0], expected, 1e-5, 1e-5)


def test_runs_in_the_integer_kernels_unless_switched_off(model, target):
    kind, path, *_ = model

    def kernels(**options):
        names = [step.name for step in lower(optimise(load_graph(path, {}), Options(**options)), target).steps]
        return sum(map(names.count, ("integer_dot", "byte_dot", "byte_sums"))), names.count("dot") + names.count(
            "coded_dot"
        )

    assert kernels() == (3, 0)
    assert kernels(fuse_qdq=False) == ((0, 3) if kind.startswith("qdq") else (3, 0))
