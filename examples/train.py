"""Trains the example models on scikit-learn's handwritten digits, and writes their suites.

Run it with `make examples`, or name the examples to make. Expected outputs come from each format's own runtime.
"""

import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_static
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tensorflow.python.framework.function import Defun

HERE = Path(__file__).parent
DIGITS = load_digits()
TRAIN_X, TEST_X, TRAIN_Y, TEST_Y = train_test_split(
    (DIGITS.images / 16).astype(np.float32)[..., None], DIGITS.target, test_size=0.2, random_state=0
)
layers = tf.keras.layers


def train(name: str, *stack: tf.keras.layers.Layer, epochs: int = 40) -> tf.keras.Model:
    model = tf.keras.Sequential([layers.Input((8, 8, 1)), *stack])
    model.compile("adam", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(TRAIN_X, TRAIN_Y, epochs=epochs, verbose=0)
    (HERE / name).mkdir(exist_ok=True)
    return model


def write_cases(
    name: str, images: np.ndarray, run: Callable[[np.ndarray], Sequence[np.ndarray]], batch: int = 7
) -> None:
    for case, x in (("one", images[:1]), ("more", images[1 : 1 + batch])):
        (folder := HERE / name / case).mkdir(exist_ok=True)
        np.save(folder / "input_0.npy", x)
        for n, y in enumerate(run(x)):
            np.save(folder / f"output_{n}.npy", y)
    guesses = [run(x[None])[0].argmax() for x in images]
    print(f"{name}: {np.mean(guesses == TEST_Y):.1%} of {len(TEST_Y)} held-out digits")


def reference_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def cnn() -> None:
    """A convolutional network in ONNX, channels first, with a dynamic batch."""
    model = train(
        "digits_cnn",
        layers.Conv2D(12, 3, padding="same", use_bias=False),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.DepthwiseConv2D(3, padding="same", activation="relu"),
        layers.MaxPool2D(),
        layers.Permute((3, 1, 2)),
        layers.Flatten(),
        layers.Dense(10),
    )
    names = "kernel", "scale", "shift", "mean", "variance", "taps", "tap_bias", "dense", "dense_bias"
    weights = dict(zip(names, model.get_weights(), strict=True))
    weights |= {"kernel": weights["kernel"].transpose(3, 2, 0, 1), "taps": weights["taps"].transpose(2, 3, 0, 1)}

    def layer(op: str, inputs: str, name: str, **attributes: object) -> onnx.NodeProto:
        return helper.make_node(op, inputs.split(), [name], name, **attributes)

    def tensor(name: str, *shape: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])

    nodes = [
        layer("Conv", "image kernel", "conv", pads=[1] * 4),
        layer("BatchNormalization", "conv scale shift mean variance", "norm", epsilon=1e-3),
        layer("Relu", "norm", "relu"),
        layer("Conv", "relu taps tap_bias", "depthwise", pads=[1] * 4, group=12),
        layer("Relu", "depthwise", "features"),
        layer("MaxPool", "features", "pool", kernel_shape=[2, 2], strides=[2, 2]),
        layer("Flatten", "pool", "flat"),
        layer("Gemm", "flat dense dense_bias", "logits"),
        layer("Softmax", "logits", "probabilities"),
    ]
    stored = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    outputs = [tensor("logits", 10), tensor("probabilities", 10)]
    graph = helper.make_graph(nodes, "digits", [tensor("image", 1, 8, 8)], outputs, stored)
    path = HERE / "digits_cnn/model.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    session = reference_session(path)
    write_cases("digits_cnn", TEST_X.reshape(-1, 1, 8, 8), lambda x: session.run(None, {"image": x}))


def qdq() -> None:
    """digits_cnn, quantised to uint8 after training, in the QDQ form that NPU stacks take."""
    (folder := HERE / "digits_qdq").mkdir(exist_ok=True)
    feeds = ({"image": x.reshape(1, 1, 8, 8)} for x in TRAIN_X[:200])
    samples = SimpleNamespace(get_next=lambda: next(feeds, None))
    options = onnxruntime.SessionOptions()
    with tempfile.TemporaryDirectory() as scratch:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # folds the batch norm
        options.optimized_model_filepath = folded = f"{scratch}/folded.onnx"
        onnxruntime.InferenceSession(HERE / "digits_cnn/model.onnx", options)
        quantize_static(folded, folder / "model.onnx", samples, activation_type=QuantType.QUInt8)
    session = reference_session(folder / "model.onnx")
    write_cases("digits_qdq", TEST_X.reshape(-1, 1, 8, 8), lambda x: session.run(None, {"image": x}), batch=100)


def freeze(name: str, graph: tf.Graph, x: tf.Tensor, logits: tf.Tensor) -> None:
    """Writes a GraphDef's suite, which checks the logits too: most probabilities lie below the tolerance."""
    with graph.as_default():
        outputs = [logits, tf.nn.softmax(logits, name="probabilities")]
    (HERE / name / "model.pb").write_bytes(graph.as_graph_def().SerializeToString(deterministic=True))
    (HERE / name / "suite.toml").write_text(f'outputs = ["{outputs[0].name}", "{outputs[1].name}"]\n')
    with tf.compat.v1.Session(graph=graph) as session:
        write_cases(
            name, TEST_X.reshape(-1, *x.shape[1:]), lambda values: session.run(outputs, {x: values}), x.shape[0] or 7
        )


def mlp() -> None:
    """Two dense layers as a frozen GraphDef."""
    w1, b1, w2, b2 = train("digits_mlp", layers.Flatten(), layers.Dense(30, "tanh"), layers.Dense(10)).get_weights()
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (None, 64), "pixels")
        hidden = tf.tanh(tf.nn.bias_add(x @ w1, b1))
        logits = tf.nn.bias_add(hidden @ w2, b2, name="logits")
    freeze("digits_mlp", graph, x, logits)


def int8() -> None:
    """A residual network in TFLite, quantised to int8 after training, with a dynamic batch."""
    features = layers.Input((8, 8, 16))
    mixed = layers.Conv2D(16, 1)(layers.DepthwiseConv2D(3, padding="same", activation="relu6")(features))
    model = train(
        "digits_int8",
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        tf.keras.Model(features, layers.Add()([features, mixed])),
        layers.AveragePooling2D(2),
        layers.Flatten(),
        layers.Dense(10),
    )
    image = layers.Input((8, 8, 1), name="image")
    converter = tf.lite.TFLiteConverter.from_keras_model(tf.keras.Model(image, layers.Softmax()(model(image))))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x[None]] for x in TRAIN_X[:200])
    converter.inference_input_type = converter.inference_output_type = tf.int8
    content = converter.convert()
    (HERE / "digits_int8/model.tflite").write_bytes(content)

    def run(codes: np.ndarray) -> list[np.ndarray]:
        interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
        (given,), (wanted,) = interpreter.get_input_details(), interpreter.get_output_details()
        interpreter.resize_tensor_input(given["index"], codes.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(given["index"], codes)
        interpreter.invoke()
        return [interpreter.get_tensor(wanted["index"])]

    scale, zero_point = Interpreter(model_content=content).get_input_details()[0]["quantization"]
    write_cases("digits_int8", np.rint(TEST_X / scale + zero_point).astype(np.int8), run)


def binarised(w: tf.Tensor) -> tf.Tensor:
    return tf.sign(w) * tf.reduce_mean(tf.abs(w))


def quantised(x: tf.Tensor, bits: tf.Tensor, top: tf.Tensor) -> tf.Tensor:
    steps = 2.0 ** tf.cast(bits, tf.float32) - 1
    return tf.round(tf.clip_by_value(x, 0.0, top) / top * steps) / steps * top


class BinaryConv(layers.Layer):
    """2-bit activations by 1-bit weights. Gradients pass straight through both roundings."""

    def __init__(self, filters: int) -> None:
        super().__init__()
        self.filters = filters

    def build(self, shape: Sequence[int]) -> None:
        self.kernel = self.add_weight((3, 3, shape[-1], self.filters))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x, w = tf.clip_by_value(x, 0, 2), tf.convert_to_tensor(self.kernel)
        return tf.nn.conv2d(
            x + tf.stop_gradient(quantised(x, 2, 2.0) - x), w + tf.stop_gradient(binarised(w) - w), 1, "SAME"
        )


def binary() -> None:
    """Two convolutions with 1-bit weights, trained as such, frozen with the quantiser nodes that Blueoil writes."""
    norm = partial(layers.BatchNormalization, momentum=0.9)
    stack = layers.Conv2D(16, 3, padding="same", use_bias=False), norm(), BinaryConv(32), norm(), layers.MaxPool2D()
    model = train("digits_binary", *stack, BinaryConv(24), norm(), layers.ReLU(), layers.Flatten(), layers.Dense(10))
    weights = iter(model.get_weights())
    same_shape = {"shape_func": lambda op: [op.inputs[0].shape]}
    binarise = Defun(tf.float32, func_name="QTZ_binary_mean_scaling", **same_shape)(binarised)
    quantise = Defun(tf.float32, tf.int32, tf.float32, func_name="QTZ_linear_mid_tread_half", **same_shape)(quantised)

    def block(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        sums = tf.nn.conv2d(x, kernel, 1, "SAME")
        return tf.compat.v1.nn.fused_batch_norm(sums, *islice(weights, 4), epsilon=1e-3, is_training=False)[0]

    with tf.Graph().as_default() as graph:
        image = tf.compat.v1.placeholder(tf.float32, (1, 8, 8, 1), "image")
        x = quantise(block(image, next(weights)), 2, 2.0)
        x = tf.nn.max_pool2d(quantise(block(x, binarise(next(weights))), 2, 2.0), 2, 2, "VALID")
        x = tf.reshape(tf.nn.relu(block(x, binarise(next(weights)))), (1, -1))
        logits = tf.nn.bias_add(x @ next(weights), next(weights), name="logits")
    freeze("digits_binary", graph, image, logits)


EXAMPLES = {"digits_cnn": cnn, "digits_qdq": qdq, "digits_mlp": mlp, "digits_int8": int8, "digits_binary": binary}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(EXAMPLES):
        sys.exit(f"there is no example {', '.join(sorted(unknown))}; choose from {', '.join(EXAMPLES)}")
    tf.config.experimental.enable_op_determinism()
    for name in sys.argv[1:] or EXAMPLES:
        tf.keras.utils.set_random_seed(0)
        EXAMPLES[name]()
