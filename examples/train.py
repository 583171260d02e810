"""Trains the example models on scikit-learn's handwritten digits, and writes their suites.

Run it with `make examples`, or name the examples to make. Expected outputs come from each format's own runtime.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx import helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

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
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    write_cases("digits_cnn", TEST_X.reshape(-1, 1, 8, 8), lambda x: session.run(None, {"image": x}))


def freeze(name: str, graph: tf.Graph, x: tf.Tensor, logits: tf.Tensor) -> None:
    """Writes a GraphDef's suite, which checks the logits too: most probabilities lie below the tolerance."""
    with graph.as_default():
        outputs = [logits, tf.nn.softmax(logits, name="probabilities")]
    (HERE / name / "model.pb").write_bytes(graph.as_graph_def().SerializeToString(deterministic=True))
    (HERE / name / "suite.toml").write_text(f'outputs = ["{outputs[0].name}", "{outputs[1].name}"]\n')
    with tf.compat.v1.Session(graph=graph) as session:
        write_cases(name, TEST_X.reshape(-1, *x.shape[1:]), lambda values: session.run(outputs, {x: values}))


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


EXAMPLES = {"digits_cnn": cnn, "digits_mlp": mlp, "digits_int8": int8}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(EXAMPLES):
        sys.exit(f"there is no example {', '.join(sorted(unknown))}; choose from {', '.join(EXAMPLES)}")
    tf.config.experimental.enable_op_determinism()
    for name in sys.argv[1:] or EXAMPLES:
        tf.keras.utils.set_random_seed(0)
        EXAMPLES[name]()
