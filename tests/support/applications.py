"""Networks of keras.applications, with seeded weights that behave like trained ones."""

import json

import numpy as np


def images(count, size, seed):
    """Pixels from 0 to 255. Each image has its own colour, contrast and grain, which survive global pooling."""
    random, batch = np.random.default_rng(seed), []
    for _ in range(count):
        grain = random.integers(2, size // 3)
        cells = random.standard_normal((size // grain + 1, size // grain + 1, 3)).repeat(grain, 0).repeat(grain, 1)
        noise = random.normal(0, 10, (size, size, 3))
        batch.append(random.uniform(70, 180, 3) + random.uniform(25, 60) * cells[:size, :size] + noise)
    return np.float32(np.clip(batch, 0, 255))


def seeded(name, size, count=6):
    """Its outputs are the logits and their softmax. The batch norms have the statistics of `count` images."""
    import keras

    keras.utils.set_random_seed(0)
    net = getattr(keras.applications, name)(weights=None, input_shape=(size, size, 3))
    head = next(layer for layer in reversed(net.layers) if layer.weights)
    for layer in net.layers[net.layers.index(head) :]:
        layer.activation = keras.activations.linear
    random, samples = np.random.default_rng(0), images(count, size, 0)
    summands = {id(x) for layer in net.layers if isinstance(layer, keras.layers.Add) for x in layer.input}
    summands |= {id(layer.input) for layer in net.layers if "drop" in layer.name and id(layer.output) in summands}
    norms = [layer for layer in net.layers if isinstance(layer, keras.layers.BatchNormalization)]
    for layer in net.layers:
        for w in layer.weights if not isinstance(layer, keras.layers.Normalization) else ():
            if w.name == "kernel":
                fan_in = np.prod(w.shape[: 2 if isinstance(layer, keras.layers.DepthwiseConv2D) else -1])
                w.assign(random.standard_normal(w.shape, np.float32) * np.sqrt(2 / fan_in))
            elif w.name == "gamma" or "layer_scale" in layer.name:
                # Training leaves residual branches weak. At full strength each block would magnify rounding errors.
                is_branch = id(layer.output) in summands or "layer_scale" in layer.name
                w.assign(random.uniform(0.7, 1.3, w.shape) * (0.3 if is_branch else 1))
            elif w.name in ("beta", "bias"):
                w.assign(random.normal(0.5 * (layer in norms and id(layer.output) not in summands), 0.1, w.shape))
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    for layer in norms:
        layer.momentum = 0.0
    net(samples, training=True)
    for layer in norms:  # a channel that happens to be flat in these images must not get a huge gain
        variance = layer.moving_variance.numpy()
        layer.moving_variance.assign(np.maximum(variance, variance.mean() / 10))
    spread = net(samples).numpy().std()
    head.set_weights([w * 2 / spread for w in head.get_weights()])
    return keras.Model(net.input, [net.output, keras.layers.Softmax()(net.output)])


def in_float64(model):
    import keras

    wide = keras.Model.from_config(json.loads(json.dumps(model.get_config()).replace('"float32"', '"float64"')))
    wide.set_weights(model.get_weights())
    return wide


def converted(model, kind):
    """As a TFLite file: in `float32`, `dynamic` range, or `int8`."""
    import tensorflow as tf

    shape, converter = model.input.shape[1:], tf.lite.TFLiteConverter.from_keras_model(model)
    if kind != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if kind == "int8":
        converter.representative_dataset = lambda: ([x[None]] for x in images(3, shape[0], 0))
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    return converter.convert()
