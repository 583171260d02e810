"""A NaN reaches only the outputs that its value has a part in, so no kernel multiplies by zeros of its own making."""

from functools import partial

import numpy as np
import pytest

from crosskern.importers import load_graph
from tests.support.graphs import Batch
from tests.support.models import node, normal, run_onnxruntime, save_onnx
from tests.support.tflite_models import Op, Tensor, fixed, given, run_reference, serialise

_IMAGE = (1, 6, 7, 9)
_draw = partial(normal, seed=np.random.default_rng(0))


def _with_a_nan(shape):
    values = _draw(*shape)
    values[tuple(extent // 2 for extent in shape)] = np.nan
    return values


# The operator, the shape of its first operand, its other operands, and its attributes.
_LAYERS = [
    ("ConvTranspose", _IMAGE, [_draw(6, 5, 3, 3), _draw(5)], {"strides": [2, 2], "pads": [1, 1, 0, 0]}),
    ("ConvTranspose", _IMAGE, [_draw(6, 5, 4, 5)], {"strides": [2, 3], "output_padding": [1, 2]}),
    ("ConvTranspose", _IMAGE, [_draw(6, 2, 1, 2)], {"strides": [2, 3], "group": 3}),
    ("ConvTranspose", _IMAGE, [_draw(6, 1, 3, 3)], {"strides": [1, 2], "dilations": [2, 2], "group": 6}),
    ("ConvTranspose", (2, 3, 11), [_draw(3, 4, 5)], {"strides": [4], "dilations": [6]}),
    ("ConvTranspose", (1, 2, 3, 4, 5), [_draw(2, 3, 3, 2, 3)], {"strides": [2, 3, 2], "dilations": [3, 2, 1]}),
    ("Conv", _IMAGE, [_draw(4, 3, 3, 3)], {"dilations": [2, 3], "group": 2, "pads": [2, 3, 2, 3]}),
    ("Conv", (1, 3, 12, 12), [_draw(9, 3, 3, 3)], {"strides": [2, 2]}),
    ("Conv", _IMAGE, [_draw(12, 1, 1, 3)], {"strides": [1, 2], "group": 6}),
    ("MatMul", (5, 13), [_draw(13, 11)], {}),
    ("AveragePool", _IMAGE, [], {"kernel_shape": [3, 2], "strides": [2, 2], "dilations": [1, 2], "ceil_mode": 1}),
    ("Col2Im", (1, 12, 12), [np.int64([5, 5]), np.int64([3, 2])], {}),
    ("CumSum", _IMAGE, [np.int64(3)], {}),
    ("Trilu", (2, 5, 5), [np.int64(1)], {}),
    ("ScatterElements", (3, 4), [np.int64([[1, 0, 1, 2]]), _draw(1, 4)], {"reduction": "add"}),
    ("GridSample", _IMAGE, [_draw(1, 8, 8, 2)], {}),
]


def test_onnx_layers(target, tmp_path):
    b = Batch()
    for op, shape, constants, attributes in _LAYERS:
        named, x = {f"c{n}": values for n, values in enumerate(constants)}, _with_a_nan(shape)
        path = save_onnx(tmp_path / "m.onnx", [node(op, ["x", *named], ["y"], **attributes)], {"x": x}, ["y"], named)
        b.include(load_graph(path, {}), [x], run_onnxruntime(path, {"x": x}), f"{op} {attributes}")
    b.check(target)


@pytest.mark.parametrize("size", [1, 3])
def test_tflite_transposed_convolution(size, tmp_path):
    x, options = _with_a_nan((1, 4, 5, 3)), ("TransposeConv", {"strideH": 2, "strideW": 2})
    operands = [fixed([1, 8, 10, 2]), fixed(_draw(2, size, size, 3), "float32"), given(x), fixed([3, 4], "float32")]
    content = serialise([Op("TRANSPOSE_CONV", operands, [Tensor("float32")], options)])
    (path := tmp_path / "m.tflite").write_bytes(content)
    b = Batch()
    b.include(load_graph(path, {}), [x], run_reference(content, [x])[0], "")
    b.check(None)
