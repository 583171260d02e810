"""Slicing and arithmetic between layers, against Keras 3 and Keras 2."""

import json

import h5py
import numpy as np
import pytest

from crosskern.errors import InputError
from crosskern.importers import load_graph, read_model
from crosskern.importers.keras import CONVERTERS
from crosskern.importers.tensorflow import CONVERTERS as TENSORFLOW
from crosskern.ir.evaluate import evaluate
from tests.support.keras_models import BOTH_FORMATS, QUIET, assert_all_match, called, check, imported, reference, seeded

pytestmark = QUIET
ROW = np.float32([1, -2, 3, 0.5, 4, -1])
KERNEL = np.float32(np.arange(24).reshape(2, 2, 3, 2) / 24)


def operands(keras):
    """Two sequences, an image, and small integers of two types."""
    shapes = {"x": (4, 6), "y": (4, 6), "image": (4, 6, 3)}
    floats = [keras.Input(shape, name=name) for name, shape in shapes.items()]
    return [*floats, keras.Input((4, 6), dtype="int32", name="whole"), keras.Input((4, 6), dtype="uint8", name="small")]


def subscripts_and_operators(x, y, whole, small):
    yield from (x[0], x[:, -1], x[:, 1:3, ::2], x[:, ::-1], x[:, None, -3:, 5:0:-2], x[:, :9, -2], x[:, 1][:, None])
    yield from (x + 1, 2 - x, x * ROW, 1.0 / x, x / 4, -x, abs(x), x**2, 2.0**x, x % 1.5, x // 0.7, x @ ROW[:, None])
    yield from (x < y, x >= 1, (x > 0) & (y <= 0), (x > 0) | ~(y > 0), (x > 0) ^ (y > 0))
    yield from (
        whole + 1,
        whole * whole,
        whole / 2,
        whole // 2,
        whole % 3,
        whole > 0,
        small / 255,
        small + 7,
        small * 3,
    )


def test_an_ellipsis(keras, tmp_path):
    """Keras 2 cannot write one to an archive."""
    x = keras.Input((4, 6))
    check(
        keras.Model(x, [x[..., 0], x[..., None, 1:], x[0, ..., None]]),
        tmp_path,
        [".h5"] if keras.__name__ == "tf_keras" else BOTH_FORMATS,
    )


def keras_3_operations(o, x, y, image, whole, small):
    unit, positive = o.tanh(x), o.abs(x) + 1.0
    unary = """abs arcsinh arctan ceil celu copy cos cosh deg2rad elu erf erfc exp exp2 expm1 fabs floor gelu glu
        hard_sigmoid hard_silu hard_tanh isfinite isinf isnan leaky_relu log_sigmoid log_softmax logical_not negative
        rad2deg ravel reciprocal relu relu6 round selu sigmoid sign silu sin sinh softmax softplus softsign square
        stop_gradient tanh_shrink trunc tril triu flip sort argsort cumsum diff ones_like zeros_like transpose normalize
        rms_normalization count_nonzero convert_to_tensor array"""
    yield from (getattr(o, name)(x) for name in unary.split())
    yield from (getattr(o, name)(unit * 0.9) for name in ("arccos", "arcsin", "arctanh", "tan"))
    yield from (getattr(o, name)(positive) for name in ("arccosh", "log", "log10", "log1p", "log2", "rsqrt", "sqrt"))
    binary = """add append arctan2 divide divide_no_nan equal floor_divide fmod logaddexp logical_and logical_or
        logical_xor maximum minimum mod multiply not_equal outer subtract true_divide"""
    yield from (getattr(o, name)(x, y) for name in binary.split())
    for name in [
        "all",
        "amax",
        "amin",
        "any",
        "argmax",
        "argmin",
        "logsumexp",
        "max",
        "mean",
        "min",
        "norm",
        "prod",
        "std",
        "sum",
        "var",
    ]:
        yield from (getattr(o, name)(x, axis=1), getattr(o, name)(x, axis=-1, keepdims=True))
    yield from (o.mean(x), o.argmax(x, keepdims=True), o.sum(x, (0, 2)), o.max(x, 1, initial=1.0), o.average(x, 1))
    yield from (o.norm(x, 1, -1), o.norm(x, 3, 1), o.norm(x, np.inf, 1), o.norm(x, axis=(1, 2)), o.normalize(x, 1, 1))
    yield from (*o.moments(x, [1]), *o.top_k(x, 2), o.cumprod(x, 2), o.cumsum(x > 0, 1), o.diff(x, 2, 1), o.sort(x, 1))
    yield from (o.clip(x, -1, 2.0), o.round(x, 1), o.power(positive, y), o.nan_to_num(o.log(x) / o.relu(y), 2.0, 3.0))
    yield from (o.gelu(x, False), o.elu(x, 0.5), o.celu(x, 2.0), o.leaky_relu(x, 0.1), o.softmax(x, 1))
    yield from (o.where(x > 0, x, 0), o.where(whole, 1, 0.5), o.full_like(x, 2), o.zeros_like(x, "int32"))
    yield from (o.matmul(x, o.swapaxes(y, 1, 2)), o.dot(x, ROW), o.dot(x, o.moveaxis(y, -1, 1)))
    yield from (o.einsum("bij,bkj->bik", x, y), o.tensordot(x, y, [[1, 2], [1, 2]]), o.tensordot(x, ROW, 1))
    yield from (
        o.concatenate([x, whole], 1),
        o.stack([x, y], -1),
        o.hstack([x, y]),
        o.vstack([x, y]),
        o.append(x, y, 2),
    )
    yield from (*o.split(x, 2, 1), *o.split(x, [1, 4], -1), *o.unstack(x, axis=1), o.squeeze(x[:, :1], 1))
    yield from (o.reshape(x, (-1, 3, 8)), o.expand_dims(x, -1), o.broadcast_to(x[0], (3, 4, 6)), o.tile(x, (2, 1)))
    yield from (o.repeat(x, 2, -1), o.repeat(x, [1, 0, 2, 1], 1), o.roll(x, 2, 1), o.roll(x, (1, -2), (1, 2)))
    yield from (o.flip(x, 1), o.transpose(x, (0, 2, 1)), o.slice(x, (0, 1, 2), (2, 2, 3)), o.triu(x, 1))
    yield from (o.pad(x, ((0, 0), (1, 2), (0, 1)), mode) for mode in ("constant", "reflect", "symmetric"))
    yield from (o.pad(x, ((0, 0), (1, 0), (0, 0)), constant_values=2.0), o.take(x, [3, -1], 1), o.take(ROW, whole))
    yield from (o.take_along_axis(x, whole[:, :1], 1), o.one_hot(whole, 3), o.one_hot(small, 2, 1, "int32"))
    yield from (o.max_pool(image, 2), o.average_pool(x, 3, 1, "same"), o.image.rgb_to_grayscale(image))
    yield from (o.image.resize(image, (3, 9)), o.image.resize(image, (5, 5), "nearest", crop_to_aspect_ratio=True))
    yield from (o.image.extract_patches(image, 2), o.image.extract_patches(image, (3, 2), (2, 1), padding="same"))
    yield from (o.depth_to_space(o.tile(image, 4), 2), o.space_to_depth(image, 2))
    yield from (o.conv(image, KERNEL, 2, "same"), o.depthwise_conv(image, KERNEL, dilation_rate=2))
    yield from (o.layer_normalization(x, ROW, ROW), o.layer_normalization(x, axis=[1, 2], epsilon=0.1))
    yield from (o.dot_product_attention(image, image * 0.5, -image, is_causal=mode) for mode in (False, True))
    # The rules of promotion.
    wide = o.cast(whole, "int64")
    yield from (small * 0.5, small + whole, small + o.cast(whole, "int8"), whole * x, wide + 1, wide / 2, wide * x)
    yield from (x * np.float64(ROW), (x > 0) * 2, (x > 0) * y, small > 300, small % 7, o.sqrt(small), o.cast(x, "bool"))
    yield from (o.sum(small, 1), o.sum(x > 0), o.mean(whole, 1), o.max(small), o.clip(whole, 0, 1), o.cast(x, "int32"))
    yield from (o.bitwise_and(whole, 2), o.bitwise_or(whole, small), o.bitwise_xor(whole, whole + 1), o.floor(whole))


def keras_2_calls(tf, x, y, image, whole, small):
    m, nn, unit, positive, shape = tf.math, tf.nn, tf.tanh(x), tf.abs(x) + 1, tf.shape(x)
    unary = """asinh atan ceil cos cosh erf erfc exp expm1 floor is_finite is_inf is_nan l2_normalize log_sigmoid
        negative reciprocal rint round sigmoid sign sin sinh softplus square cumsum argmax"""
    yield from (getattr(m, name)(x) for name in unary.split())
    yield from (
        getattr(nn, name)(x)
        for name in ["elu", "gelu", "leaky_relu", "log_softmax", "relu", "relu6", "selu", "silu", "softsign"]
    )
    others = "argsort identity norm ones_like rank size sort stop_gradient transpose zeros_like convert_to_tensor"
    yield from (getattr(tf, name)(x) for name in others.split())
    yield from (getattr(m, name)(unit * 0.9) for name in ("acos", "asin", "atanh", "tan"))
    yield from (getattr(m, name)(positive) for name in ("acosh", "log", "log1p", "rsqrt", "sqrt"))
    binary = """add atan2 divide divide_no_nan equal floordiv floormod greater greater_equal less less_equal maximum
        minimum not_equal squared_difference"""
    yield from (getattr(m, name)(x, y) for name in binary.split())
    for name in ["logsumexp", "max", "mean", "min", "prod", "std", "sum", "variance"]:
        yield from (getattr(m, f"reduce_{name}")(x, axis) for axis in (None, (1, 2)))
    yield from (m.reduce_all(x > -2, 1), m.reduce_any(x > 2, -1, True), m.reduce_mean(whole, 1), *nn.moments(x, [1]))
    yield from (m.argmin(x, -1, tf.int32), *m.top_k(x, 2), tf.sort(x, 1, "DESCENDING"), m.cumprod(x, 1, True, True))
    yield from (tf.norm(x, 1, -1), tf.norm(x, axis=[1, 2], keepdims=True), m.l2_normalize(x, -1), nn.softmax(x, 1))
    yield from (tf.clip_by_value(x, 0, 1), nn.gelu(x, True), m.add_n([x, y, x]), m.scalar_mul(2.0, x), tf.realdiv(x, y))
    yield from (tf.where(x > 0, x, 0), tf.where(x > 0, 1.0, -1.0), tf.cast(small, tf.float32), nn.bias_add(x, ROW))
    yield from (tf.matmul(x, y, transpose_b=True), tf.tensordot(x, ROW, 1), tf.linalg.matrix_transpose(x))
    yield from (tf.concat([x, y], -1), tf.concat([x, tf.ones((2, 1, 6))], 1), tf.stack([x], 1), tf.stack([x, y], -1))
    yield from (*tf.split(x, 2, 1), *tf.split(x, [1, -1], 2), *tf.unstack(x, axis=1), tf.squeeze(x[:, :1], 1))
    yield from (tf.expand_dims(x, -1), tf.tile(x, (1, 2, 1)), tf.repeat(x, 2, 1), tf.roll(x, 1, 2), tf.reverse(x, [1]))
    yield from (tf.transpose(x, (0, 2, 1)), tf.slice(x, [0, 1, 2], [-1, 2, 3]), tf.linalg.band_part(x, 1, 2))
    yield from (tf.pad(x, [[0, 0], [1, 2], [0, 1]], mode) for mode in ("CONSTANT", "reflect"))
    yield from (tf.strided_slice(x, [0, 3], [2, 0], [1, -1]), tf.gather(x, [3, 0], axis=1), tf.gather(ROW, abs(whole)))
    yield from (tf.gather(x, abs(whole)[:, 0], batch_dims=1), tf.gather_nd(x, [[1, 2], [0, 3]]), tf.one_hot(whole, 3))
    yield from (tf.one_hot(small, 2, 5, -1, 1), tf.sequence_mask(whole, 3), tf.image.resize(image, (3, 9)))
    yield from (tf.image.resize(small[:, :, :, None], (2, 7), method) for method in ("bilinear", "nearest"))
    for name in ("flip_left_right", "flip_up_down", "per_image_standardization", "rgb_to_grayscale"):
        yield getattr(tf.image, name)(image)
    yield tf.image.extract_patches(image, [1, 2, 3, 1], [1, 2, 1, 1], [1, 1, 1, 1], "SAME")
    yield from (nn.depth_to_space(tf.tile(image, [1, 1, 1, 4]), 2), nn.space_to_depth(image, 2))
    yield from (tf.bitwise.bitwise_and(whole, 2), tf.bitwise.bitwise_or(whole, 2), tf.bitwise.bitwise_xor(whole, 2))
    w, old = KERNEL, tf.compat.v1
    yield from (nn.conv2d(image, w, 2, "SAME"), nn.depthwise_conv2d(image, w, [1] * 4, "VALID", dilations=[2, 2]))
    yield from (pool(image, 3, 2, "SAME") for pool in (nn.avg_pool, nn.avg_pool2d, nn.max_pool2d, old.nn.max_pool))
    yield from (old.image.resize_bilinear(image, (7, 7), True), old.image.resize_nearest_neighbor(image, (7, 7)))
    yield from (tf.image.central_crop(image, 0.5), tf.image.crop_to_bounding_box(image, 1, 2, 2, 3), nn.lrn(image, 1))
    yield from (tf.image.convert_image_dtype(small, tf.float32), tf.image.grayscale_to_rgb(image[:, :, :, :1]))
    yield from (
        x[x > 0],
        tf.where(x > 0),
        tf.boolean_mask(x, [True, False, True, True], axis=1),
        m.count_nonzero(whole, 1),
    )
    yield tf.ensure_shape(x, (None, 4, 6))
    # Shapes that follow from those of other tensors.
    yield from (tf.reshape(x, (shape[0], -1)), x[:, : shape[1] // 2], x[:, shape[1] - 1], tf.range(shape[2]))
    yield from (tf.zeros((shape[0], 3)), tf.ones(shape, tf.int32), tf.fill(shape[:2], 0.5), tf.broadcast_to(ROW, shape))
    yield from (
        tf.tile(x[:1], [shape[0], 1, 1]),
        tf.image.resize(image, tf.shape(image)[1:3] * 2),
        x[:, whole[0, 0, 0]],
    )


def operators_in(path):
    return {layer.op for layer in read_model(path).layers}


def test_the_operations_of_keras_3(tmp_path):
    import keras

    x, y, _, whole, small = inputs = operands(keras)
    outputs = [*keras_3_operations(keras.ops, *inputs), *subscripts_and_operators(x, y, whole, small)]
    check(keras.Model(inputs, outputs), tmp_path)
    assert {name for name in CONVERTERS if name.startswith("ops.")} - operators_in(tmp_path / "m.h5") == {
        "ops.Amax",
        "ops.Amin",
    }  # of earlier versions


def test_the_functions_of_keras_2(tmp_path):
    import tensorflow as tf

    keras = pytest.importorskip("tf_keras")
    x, y, _, whole, small = inputs = operands(keras)
    outputs = [
        *keras_2_calls(tf, *inputs),
        keras.backend.batch_flatten(x),
        *subscripts_and_operators(x, y, whole, small),
    ]
    check(keras.Model(inputs, outputs), tmp_path)
    untried = {name for name in CONVERTERS if name.startswith("tf.")} - operators_in(tmp_path / "m.h5")
    assert untried == {"tf.math.divide"}  # of earlier versions


def test_the_reference_loads_operations(keras, tmp_path):
    """Keras 3 cannot load its own operations from an .h5 file, least of all those with the name of a layer."""
    x = keras.Input((4, 6))
    model = keras.Model(x, keras.layers.Add()([keras.layers.Dense(3)(x + 1.0), x[..., None, ::2][..., 0, :] * 2.0]))
    arrays = seeded(model)
    graph = imported(model, path := tmp_path / "m.h5", arrays)
    assert_all_match(graph, reference(path, arrays).run(*arrays), called(model, arrays))


def test_functions_of_the_libraries_as_activations(tmp_path):
    import keras
    import tensorflow as tf

    x, functions = keras.Input((4,)), (tf.nn.relu, tf.nn.softmax, tf.nn.gelu, tf.nn.leaky_relu, keras.ops.silu)
    arrays = check(model := keras.Model(x, [keras.layers.Dense(3, f)(x) for f in functions]), tmp_path)
    graph = load_graph(path := tmp_path / "m.keras", {})
    assert_all_match(graph, reference(path, arrays).run(*arrays), called(model, arrays))
    for stranger in (keras.ops.gelu, tf.io.read_file):  # the first is approximate, unlike the activation "gelu"
        model.layers[1].activation = stranger
        with pytest.raises(InputError, match="whose code is never run"):
            imported(model, path, arrays)
        with pytest.raises(InputError, match="a function, and code"):
            reference(path, arrays)


def test_category_encoding(keras, tmp_path):
    k, x = keras.layers, keras.Input((3,), dtype="int32")
    outputs = [k.CategoryEncoding(4, mode)(x) for mode in ("multi_hot", "count")]
    outputs += [k.CategoryEncoding(4, "one_hot")(y) for y in (x[:, :1], x[:, 1])]
    check(keras.Model(x, outputs), tmp_path, arrays=[np.int32([[1, 3, 1], [0, 2, 3]])])


def test_the_nodes_that_tensorflow_saved_until_2_3(tmp_path):
    import tensorflow as tf

    keras = pytest.importorskip("tf_keras")
    from tf_keras.src.engine.base_layer import TensorFlowOpLayer

    def layer(function, *tensors):
        """Wraps the last node that the function makes, as those versions did."""
        with tf.Graph().as_default():
            given = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in tensors]
            op = tf.nest.flatten(function(*given))[0].op
            constants = {n: tf.get_static_value(x) for n, x in enumerate(op.inputs) if x.op.type == "Const"}
        return TensorFlowOpLayer(op.node_def.SerializeToString(), op.name, constants)(list(tensors))

    x, y, image, *_ = operands(keras)
    outputs = [
        layer(lambda x: 2.0 - x, x),
        layer(lambda x: x[:, None, 1:, -1], x),
        layer(lambda x, y: tf.concat([x, y], 1), x, y),
        layer(lambda x: tf.reduce_mean(x, [1], True), x),
        layer(lambda x: tf.cast(x, tf.int32), x),
        layer(lambda x: tf.nn.leaky_relu(x, 0.3), x),
        layer(lambda x: tf.nn.max_pool(x, 2, 2, "SAME"), image),
        *layer(lambda x: tf.split(x, 2, 2), x),
    ]
    arrays = check(model := keras.Model([x, y, image], outputs), tmp_path, [".h5"])
    graph = imported(model, path := tmp_path / "m.h5", arrays)
    assert_all_match(graph, evaluate(graph, arrays), reference(path, arrays).run(*arrays))
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][3]["config"]["node_def"]["op"] = op = "EagerPyFunc"
        file.attrs["model_config"] = json.dumps(config)
    assert op not in TENSORFLOW
    with pytest.raises(InputError, match=f"its operator {op} is not supported"):
        load_graph(path, {})
    with pytest.raises(InputError, match=f"that runs {op}, and code"):
        reference(path, arrays)
