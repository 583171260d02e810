"""Models on which a fixed tolerance gives the wrong verdict, and ONNX Runtime's quantiser."""

import logging

import numpy as np
import onnx

from tests.support.models import node, normal, save_onnx


def long_product(path):
    """Sums of 6,000 terms with weights near 30. Some come out near zero, with the rounding errors of the large ones."""
    return save_onnx(path, [node("MatMul", ["x", "w"], ["y"])], {"x": (8, 6000)}, ["y"], {"w": 30 * normal(6000, 64)})


def small_outputs(path):
    return save_onnx(path, [node("MatMul", ["x", "w"], ["y"])], {"x": (8, 32)}, ["y"], {"w": 1e-6 * normal(32, 64)})


def token_ids(path):
    """2,048 choices among 50 tokens."""
    nodes = [node("MatMul", ["x", "w"], ["scores"]), node("ArgMax", ["scores"], ["y"], axis=1, keepdims=0)]
    return save_onnx(path, nodes, {"x": (2048, 16)}, ["y"], {"w": normal(16, 50)})


def quantise(source, path, cases=None):
    """Statically if there are `cases` to calibrate on, each a list of inputs, and otherwise dynamically."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    names = [given.name for given in onnx.load(source).graph.input]
    feeds = (dict(zip(names, arrays, strict=False)) for arrays in cases or ())
    logging.disable(logging.WARNING)  # its advice to pre-process the model
    try:
        if cases:
            quantization.quantize_static(source, path, Reader())
        else:
            quantization.quantize_dynamic(source, path)
    finally:
        logging.disable(logging.NOTSET)
    return path


def _qdq(name, scale):
    return [
        node("QuantizeLinear", [name, scale, "zero"], [f"{name}_codes"]),
        node("DequantizeLinear", [f"{name}_codes", scale, "zero"], [f"{name}_rounded"]),
    ]


def _tied_model(path, op, shape, w1, w2, **last_attributes):
    """Two quantised layers. Every odd sum of the first is half-way between two codes, so its last bit decides."""
    constants = {"w1": w1, "w2": w2, "tenth": np.float32(0.1), "sum_scale": np.float32(0.02), "zero": np.int8(0)}
    nodes = [
        *_qdq("x", "tenth"),
        *(node("DequantizeLinear", [name, "tenth", "zero"], [f"{name}_rounded"]) for name in ("w1", "w2")),
        node(op, ["x_rounded", "w1_rounded"], ["h"]),
        *_qdq("h", "sum_scale"),
        node(op, ["h_rounded", "w2_rounded"], ["y"], **last_attributes),
    ]
    return save_onnx(path, nodes, {"x": shape}, ["y"], constants)


def tied_layers(path, change=0):
    """Two products with rounding ties between them. `change` is added to one weight of the first."""
    random = np.random.default_rng(0)
    w1, w2 = random.integers(-3, 4, (16, 24), "int8"), random.integers(-90, 90, (24, 10), "int8")
    w1[0, 7] += change
    return _tied_model(path, "MatMul", (6, 16), w1, w2)


def tied_convolutions(path):
    """As `tied_layers`, but the tied codes are padded."""
    random = np.random.default_rng(0)
    w1, w2 = random.integers(-3, 4, (8, 16, 1, 1), "int8"), random.integers(-90, 90, (4, 8, 3, 3), "int8")
    return _tied_model(path, "Conv", (1, 16, 5, 6), w1, w2, pads=[1] * 4)
