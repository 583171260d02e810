"""Builds an image network from ONNX nodes, and saves it as float ONNX, as ONNX QDQ or as full-integer TFLite.

The quantised files come from the tools that users deploy with: ONNX Runtime's quantiser and TensorFlow's converter.
"""

import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from onnx.helper import get_attribute_value

from tests.support.models import node, save_onnx

CALIBRATION_IMAGES = 4


class Network:
    """The nodes and constants of a network whose input is a square RGB image, named "image"."""

    def __init__(self, size):
        self.size, self.nodes, self.outputs, self.constants, self.channels = size, [], [], {}, {"image": 3}
        self.random = np.random.default_rng(0)

    def add(self, op, *operands, channels=None, **attributes):
        """Adds a node and returns its output. An operand is a tensor's name or a constant: float32, unless int64."""
        name, names = f"{op.lower()}{len(self.nodes)}", []
        for n, x in enumerate(operands):
            if isinstance(x, str):
                names.append(x)
            else:
                names.append(f"{name}.{n}")
                self.constants[names[-1]] = x if getattr(x, "dtype", None) == np.int64 else np.float32(x)
        self.nodes.append(node(op, names, [name], **attributes))
        self.channels[name] = channels or self.channels[operands[0]]
        return name

    def weights(self, shape, gain):
        """Returns weights and a bias."""
        return self.random.normal(0, gain / np.sqrt(np.prod(shape[1:])), shape), self.random.normal(0, 0.1, shape[0])

    def conv(self, x, channels, size=1, stride=1, groups=1, gain=1.4):
        weights = self.weights((channels, self.channels[x] // groups, size, size), gain)
        return self.add(
            "Conv", x, *weights, channels=channels, strides=[stride] * 2, pads=[size // 2] * 4, group=groups
        )

    def concat(self, *parts):
        return self.add("Concat", *parts, channels=sum(self.channels[x] for x in parts), axis=1)

    def halves(self, x):
        half = self.channels[x] // 2
        first = self.add("Split", x, np.int64([half, half]), channels=half, axis=1)
        self.nodes[-1].output.append(second := f"{first}b")
        self.channels[second] = half
        return [first, second]

    def finish(self, *outputs):
        self.outputs = list(outputs)
        return self

    def images(self):
        """Seeded images for calibration, channels last, in the range of the inputs that `bench` gives."""
        return np.random.default_rng(1).random((CALIBRATION_IMAGES, 1, self.size, self.size, 3), np.float32)


@cache
def tensorflow_operators():
    """The ONNX operators of the convolutional networks, for tensors whose channels come last.

    Padding is "SAME", as in networks made with TensorFlow. At a stride of 2, that moves the window by one pixel.
    """
    import tensorflow as tf

    def conv(x, weights, bias, strides, group, **_):
        if group == 1:
            return tf.nn.conv2d(x, weights.transpose(2, 3, 1, 0), strides, "SAME") + bias
        return tf.nn.depthwise_conv2d(x, weights.transpose(2, 3, 0, 1), [1, *strides, 1], "SAME") + bias

    def resize(x, _, scales, **__):
        return tf.image.resize(
            x, [int(n * scale) for n, scale in zip(x.shape[1:3], scales[2:], strict=True)], "nearest"
        )

    return {
        "Add": tf.add,
        "Clip": lambda x, *_: tf.nn.relu6(x),
        "Concat": lambda *parts, axis: tf.concat(parts, -1),
        "Conv": conv,
        "Flatten": lambda x: tf.reshape(x, [1, -1]),
        "Gemm": lambda x, weights, bias, **_: tf.matmul(x, weights.T) + bias,
        "GlobalAveragePool": lambda x: tf.reduce_mean(x, [1, 2], keepdims=True),
        "HardSigmoid": lambda x, alpha: tf.nn.relu6(x + 3) * alpha,
        "HardSwish": lambda x: x * tf.nn.relu6(x + 3) * (1 / 6),  # the converter makes one operator of this
        "MaxPool": lambda x, kernel_shape, strides, **_: tf.nn.max_pool2d(x, kernel_shape, strides, "SAME"),
        "Mul": tf.multiply,
        "Relu": tf.nn.relu,
        "Resize": resize,
        "Sigmoid": tf.sigmoid,
        "Split": lambda x, sizes, axis: tf.split(x, len(sizes), -1),
    }


def run_node(layer, values):
    """Runs a node in TensorFlow, and adds its outputs to `values`."""
    attributes = {attribute.name: get_attribute_value(attribute) for attribute in layer.attribute}
    results = tensorflow_operators()[layer.op_type](*map(values.get, layer.input), **attributes)
    values.update(zip(layer.output, results if isinstance(results, list) else [results], strict=True))


def normalised(net):
    """Scales each convolution's weights so that its outputs have a deviation of about 1, as a batch norm would."""
    values = net.constants | {"image": net.images()[0]}
    for layer in net.nodes:
        run_node(layer, values)
        if layer.op_type == "Conv":
            weights = layer.input[1]
            values[weights] = net.constants[weights] = values[weights] / np.std(values[layer.output[0]])
            run_node(layer, values)
    return net


def save_float(net, folder):
    inputs = {"image": [1, 3, net.size, net.size]}
    return save_onnx(folder / "model.onnx", net.nodes, inputs, net.outputs, net.constants)


def save_qdq(net, folder):
    """Quantises statically, in the way that suits ONNX Runtime on x86.

    With signed activations it would run most layers in float, and without VNNI its products of 8-bit weights saturate.
    """
    from onnxruntime.quantization import QuantType, quantize_static

    settings = {"activation_type": QuantType.QUInt8, "per_channel": True, "reduce_range": True}
    feeds = ({"image": image.transpose(0, 3, 1, 2)} for image in net.images())
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    with tempfile.TemporaryDirectory() as scratch:
        quantize_static(save_float(net, Path(scratch)), folder / "model.onnx", reader, **settings)
    return folder / "model.onnx"


def save_tflite(net, folder):
    """Converts a convolutional network to int8 throughout, including its input and outputs."""
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec([1, net.size, net.size, 3])], autograph=False)
    def forward(image):
        values = net.constants | {"image": image}
        for layer in net.nodes:
            run_node(layer, values)
        return [values[name] for name in net.outputs]

    converter = tf.lite.TFLiteConverter.from_concrete_functions([forward.get_concrete_function()])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image] for image in net.images())
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    (path := folder / "model.tflite").write_bytes(converter.convert())
    return path
