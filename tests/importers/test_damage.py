"""Damaged models of every format are imported or refused by name: no crash, no hang and no other exception."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support.models import ROOT, node, save_onnx
from tests.support.slow import SLOW_TESTS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
W = np.ones((2, 1, 3, 3), np.float32)


def onnx_model(path):
    nodes = [
        node("Conv", ["x", "w"], ["a"], pads=[1, 1, 1, 1], strides=[1, 2]),
        node("MaxPool", ["a"], ["b"], kernel_shape=[2, 2]),
        node("Resize", ["b", "", "scales"], ["c"], mode="linear"),
        node("Reshape", ["c", "shape"], ["d"]),
        node("Softmax", ["d"], ["y"]),
    ]
    constants = {"w": W, "scales": np.float32([1, 1, 2, 2]), "shape": [1, -1]}
    save_onnx(path, nodes, {"x": (1, 1, 6, 6)}, ["y"], constants)


def keras_model(path):
    import keras

    layers = keras.layers
    parts = [layers.Conv2D(2, 3), layers.MaxPool2D(), layers.Reshape([2, 4]), layers.GRU(2), layers.Dense(2)]
    keras.Sequential([keras.Input([6, 6, 1]), *parts]).save(str(path))


def _program(is_frozen=False):
    import tensorflow as tf

    module = tf.Module()
    module.w = (tf.constant if is_frozen else tf.Variable)(W.transpose(2, 3, 1, 0))

    @tf.function(input_signature=[tf.TensorSpec([1, 6, 6, 1])], autograph=False)
    def call(x):
        y = tf.nn.max_pool2d(tf.nn.conv2d(x, module.w, 1, "SAME"), 2, 2, "VALID") + tf.zeros([1, 3, 3, 2])
        return tf.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, tf.tanh(v)), [0, tf.reshape(y, [1, -1])])[1]

    return tf, module, call.get_concrete_function()


def saved_model(path):
    tf, module, function = _program()
    tf.saved_model.save(module, str(path), function)


def graph_def(path):
    path.write_bytes(_program(is_frozen=True)[2].graph.as_graph_def().SerializeToString())


def tflite_model(path):
    tf, module, function = _program()
    path.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([function], module).convert())


def torch_model(path):
    import torch

    from tests.support.torch_models import export

    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 2))
    export(model.eval(), [torch.ones(1, 1, 6, 6)], path)


def tosa_model(path):
    from tests.importers.test_tosa import convolution
    from tests.support.tosa_graphs import save_tosa

    save_tosa(path, *convolution()[1:])


WRITERS = {
    "m.onnx": onnx_model,
    "m.tflite": tflite_model,
    "m.pb": graph_def,
    "saved": saved_model,
    "m.h5": keras_model,
    "m.keras": keras_model,
    "m.pt2": torch_model,
    "m.tosa": tosa_model,
}


@pytest.mark.parametrize("name", WRITERS)
def test_damage(name, tmp_path):
    WRITERS[name](tmp_path / name)
    count = 1000 if SLOW_TESTS else 40
    command = [sys.executable, "-m", "tests.support.damage", tmp_path / name, str(count)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout)["refused"] > count / 10
