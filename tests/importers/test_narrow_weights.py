"""Each format's way to write narrow weights gives its own runtime's values, and weights as small as its file."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from crosskern.importers import load_graph
from crosskern.lowering import lower
from crosskern.passes import optimise
from crosskern.targets import TARGETS
from tests.support.graphs import Batch
from tests.support.models import node, run_onnxruntime, save_onnx
from tests.support.tflite_models import Op, Tensor, fixed, given, run_reference, serialise

DEPTH, CHANNELS = 256, 192


def onnx_models(b, folder):
    x, shape = b.values((2, DEPTH)), (DEPTH, CHANNELS)
    product, gemm = node("MatMul", ["x", "w"], ["y"]), node("Gemm", ["x", "w"], ["y"], transB=1)
    nibbles, scales = b.random.integers(0, 16, shape), b.values((DEPTH // 32, CHANNELS)) / 64
    zeros = b.random.integers(0, 16, scales.shape).astype(ml_dtypes.uint4)
    forms = {
        "int4": ([(nibbles - 8).astype(ml_dtypes.int4), scales], {"axis": 0, "block_size": 32}, product),
        "uint4": ([nibbles.astype(ml_dtypes.uint4), scales, zeros], {"axis": 0, "block_size": 32}, product),
        "ragged": ([b.values(shape, "int8"), scales[:3] / 16], {"axis": 0, "block_size": 96}, product),
        "transposed": ([b.values(shape[::-1], "int8"), scales[0] / 16], {"axis": 0}, gemm),
    }
    for name, (parts, attributes, layer) in forms.items():
        constants = dict(zip("qsz", parts, strict=False))
        nodes = [node("DequantizeLinear", list(constants), ["w"], **attributes), layer]
        path = save_onnx(folder / f"{name}.onnx", nodes, {"x": x}, ["y"], constants, opset=21)
        yield path, x, run_onnxruntime(path, {"x": x})
    for dtype in (np.float16, ml_dtypes.bfloat16):
        nodes = [node("Cast", ["h"], ["w"], to=onnx.TensorProto.FLOAT), product]
        path = save_onnx(
            folder / f"{dtype.__name__}.onnx", nodes, {"x": x}, ["y"], {"h": b.values(shape).astype(dtype)}
        )
        yield path, x, run_onnxruntime(path, {"x": x})


def tflite_models(b, folder):
    x, shape, scale = b.values((2, DEPTH)), (CHANNELS, DEPTH), np.abs(b.values(CHANNELS)) / 128
    nibbles = b.values(CHANNELS * DEPTH // 2, "uint8")
    forms = {
        "float16": fixed(b.values(shape), "float16"),
        "int8": fixed(b.values(shape, "int8"), "int8", scale=scale),
        "int4": Tensor("int4", shape, data=nibbles, scale=scale),
    }
    for name, stored in forms.items():
        weights, path = Tensor("float32", shape), folder / f"{name}.tflite"
        dense = Op("FULLY_CONNECTED", [given(x), weights, None], [Tensor("float32")])
        path.write_bytes(serialise([Op("DEQUANTIZE", [stored], [weights]), dense], dense.outputs))
        yield path, x, run_reference(path.read_bytes(), [x])[0]


@pytest.mark.parametrize("models", [onnx_models, tflite_models])
def test_they_stay_narrow(models, tmp_path):
    b, target = Batch(), TARGETS["generic"]
    for path, x, expected in models(b, tmp_path):
        graph = load_graph(path, {})
        assert len(lower(optimise(graph), target).weights) < 1.15 * path.stat().st_size, path.name
        b.include(graph, [x], expected, path.name)
    b.check(target)
