"""The importer and the evaluator against Keras 3 and, where tf-keras is installed, Keras 2."""

import json
import re
import zipfile

import h5py
import numpy as np
import pytest

from crosskern.arrays import TensorInfo
from crosskern.errors import InputError
from crosskern.importers import load_graph, read_model
from crosskern.ir.evaluate import evaluate
from crosskern.runtimes.base import RuntimeRequest
from crosskern.runtimes.host import load_runtime
from crosskern.runtimes.registry import reference_for
from tests.support.graphs import assert_matches
from tests.support.keras_models import QUIET, check

pytestmark = QUIET


def test_layers_over_space(keras, tmp_path):
    k, inputs = keras.layers, [keras.Input(shape) for shape in ((9, 4), (7, 8, 4), (4, 5, 4, 2))]
    outputs = []
    for n, x in enumerate(inputs, 1):
        for name, *arguments, options in [
            ("Conv{}D", 3, 2, {"strides": 2, "padding": "same", "activation": "relu"}),
            ("Conv{}D", 3, 2, {"dilation_rate": 2, "use_bias": False}),
            ("Conv{}DTranspose", 2, 3, {"strides": 2, "padding": "same"}),
            ("Conv{}DTranspose", 2, 2, {"strides": 3}),
            ("Conv{}DTranspose", 2, 3, {"strides": 2, "padding": "same", "output_padding": 1}),
            ("MaxPooling{}D", 3, {"strides": 2, "padding": "same"}),
            ("AveragePooling{}D", 3, {"strides": 2, "padding": "same"}),
            ("GlobalAveragePooling{}D", {"data_format": "channels_first"}),
            ("GlobalMaxPooling{}D", {"keepdims": True, "data_format": "channels_first"}),
            ("ZeroPadding{}D", (1, 2) if n == 1 else [(1, 2), (0, 1), (3, 0)][:n], {}),
            ("Cropping{}D", (1, 0) if n == 1 else [(1, 2), (0, 1), (1, 0)][:n], {}),
            ("UpSampling{}D", 2, {}),
            *[("DepthwiseConv{}D", 3, {"depth_multiplier": 2, "padding": "same", "strides": 2})] * (n < 3),
            *[("SeparableConv{}D", 3, 2, {"depth_multiplier": 2, "activation": "tanh"})] * (n < 3),
        ]:
            outputs.append(getattr(k, name.format(n))(*arguments, **options)(x))
    line, image, _ = inputs
    outputs += [k.Conv1D(2, 3, padding="causal", dilation_rate=2)(line), k.Conv2D(6, 2, groups=2)(image)]
    outputs += [k.UpSampling2D((2, 3), interpolation="bilinear")(image), k.Flatten("channels_first")(image)]
    outputs += [k.Resizing(5, 11, interpolation=mode)(image) for mode in ("nearest", "bilinear")]
    check(keras.Model(inputs, outputs), tmp_path, [".h5" if keras.__name__ == "tf_keras" else ".keras"])


def test_other_layers(keras, tmp_path):
    k, x, v = keras.layers, keras.Input((4, 4)), keras.Input((4,))
    names = "elu exponential gelu hard_sigmoid mish relu selu sigmoid softmax softplus softsign swish tanh"
    if keras.__name__ == "keras":
        names += " hard_silu hard_tanh leaky_relu log_sigmoid log_softmax relu6"
    layers = [
        *map(k.Activation, names.split()),
        *(k.ReLU(2.0, 0.1, 0.5), k.ReLU(6.0), k.LeakyReLU(0.1), k.ELU(0.5), k.PReLU(shared_axes=[1]), k.Softmax(1)),
        *(k.BatchNormalization(axis=1, scale=False), k.BatchNormalization(center=False), k.GroupNormalization(2)),
        *(k.LayerNormalization(axis=[1, 2]), k.LayerNormalization(axis=1, scale=False), k.Dropout(0.5)),
        *(k.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1], axis=1, invert=True), k.Rescaling(0.5, -1)),
        *(k.Permute((2, 1)), k.Reshape((-1, 2)), k.Dense(3, k.LeakyReLU(0.4)), k.TimeDistributed(k.Dense(2))),
    ]
    merges = k.Add(), k.Average(), k.Maximum(), k.Minimum(), k.Multiply(), k.Subtract()
    outputs = [*(layer(x) for layer in layers), *(merge([x, v]) for merge in merges), k.RepeatVector(3)(v)]
    outputs += [k.Concatenate(1)([x, x * 2.0]), (3.0 - x) / 7.0 + x, k.Embedding(7, 2)(v + 3.0)]
    check(keras.Model([x, v], outputs), tmp_path)


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_integers_into_layers(keras, dtype, tmp_path):
    k, x = keras.layers, keras.Input((5, 6, 2), dtype=dtype)
    layers = [
        *(k.GlobalAveragePooling2D(), k.GlobalMaxPooling2D(), k.TimeDistributed(k.GlobalAveragePooling1D())),
        *(k.LeakyReLU(0.3), k.ReLU(negative_slope=0.3), k.ReLU(2.5), k.Activation("relu"), k.BatchNormalization()),
        *(k.Resizing(15, 10), k.Resizing(3, 4, interpolation="nearest"), k.UpSampling2D(interpolation="bilinear")),
        keras.Sequential([keras.Input((5, 6, 2)), k.AveragePooling2D(2)]),
    ]
    outputs = [*(layer(x) for layer in layers), k.Average()([x, k.ReLU(7.0)(x)])]
    if keras.__name__ == "keras":
        names = "hard_sigmoid hard_silu leaky_relu sigmoid softsign tanh"
        outputs += [*(k.Activation(name)(x) for name in names.split()), k.Softmax(None)(x)]
        outputs.append(k.GRU(2)(k.Reshape((5, 12))(k.ReLU(2.0)(x))))
    model = keras.Model(x, outputs)
    model.save(str(path := tmp_path / "m.h5"))
    array = np.random.default_rng(0).integers(-120, 120, (2, 5, 6, 2)).astype(dtype)
    graph = load_graph(path, {read_model(path).inputs[0]: array.shape})
    for port, actual, wanted in zip(graph.outputs, evaluate(graph, [array]), model(array), strict=True):
        assert_matches(actual, np.asarray(wanted), port.name)


def test_a_nested_model_casts_to_the_type_of_its_input(keras, tmp_path):
    whole, x = keras.Input((3,), dtype="int32"), keras.Input((3,))
    check(keras.Model(x, keras.Model(whole, keras.layers.Rescaling(0.5)(whole))(x)), tmp_path)


def test_a_softmax_without_an_axis(keras, tmp_path):
    x = keras.Input((3, 4))
    check(keras.Model(x, keras.layers.Softmax(None)(x)), tmp_path, [".h5"])


def test_sequences(keras, tmp_path):
    k, x, h = keras.layers, keras.Input((3, 4)), keras.Input((2,))
    outputs = [
        k.SimpleRNN(2, go_backwards=True, return_sequences=True)(x),
        k.GRU(2, reset_after=False, recurrent_activation="hard_sigmoid")(x, initial_state=h),
        k.GRU(2, activation="softmax", recurrent_activation="softmax", reset_after=False, use_bias=False)(x),
        k.MultiHeadAttention(2, 3, output_shape=(2, 3))(x, x),
        *k.LSTM(2, return_state=True)(x, initial_state=[h, h * 2.0]),
        k.Bidirectional(k.GRU(2, return_sequences=True))(x),
        *k.Bidirectional(k.LSTM(2, use_bias=False, return_state=True), "ave")(x),
        k.MultiHeadAttention(2, 3, value_dim=5)(x, x * 0.5, use_causal_mask=True),
        *k.MultiHeadAttention(2, 2, use_bias=False)(x, x, key=x + 1.0, return_attention_scores=True),
    ]
    check(keras.Model([x, h], outputs), tmp_path)


def test_nested_shared_and_frozen_layers(keras, tmp_path):
    k, x, inner = keras.layers, keras.Input((3,), name="x"), keras.Input((3,))
    shared = k.Dense(3, name="shared")
    chain = keras.Sequential([k.Dense(3, trainable=False), k.BatchNormalization(), k.Dense(3)], name="chain")
    pair = keras.Model(inner, [chain(inner), k.Dense(3)(inner)], name="pair")
    a, b = pair(shared(shared(x)))
    model = keras.Model(x, [*pair(k.Subtract()([a, b])), a])
    arrays = check(model, tmp_path)
    names, path = ("shared#1", "pair:1", "pair#1"), tmp_path / "m.h5"
    request = RuntimeRequest(model=path, inputs=(TensorInfo("x", arrays[0].dtype, (2, 3)),), outputs=names, options={})
    expected = load_runtime(reference_for(path), request).run(*arrays)
    for actual, wanted in zip(evaluate(load_graph(path, {"x": (2, 3)}, names), arrays), expected, strict=True):
        assert_matches(actual, wanted)


def test_a_layer_that_models_share(keras, tmp_path):
    k, x, inner = keras.layers, keras.Input((3,)), keras.Input((3,))
    shared = k.Dense(3)
    model = keras.Model(x, keras.Model(inner, k.Dense(3)(shared(inner)))(shared(x)))
    if keras.__name__ == "keras":
        check(model, tmp_path)
        return
    # Keras 2 names no weights in its archives, and writes one model's calls over the other's in HDF5.
    for suffix, cause in {".keras": "a layer that models share", ".h5": "damaged"}.items():
        with pytest.raises(InputError, match=cause):
            check(model, tmp_path, [suffix])


def test_sequential_has_a_batch_of_one(keras, tmp_path):
    check(keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(2)]), tmp_path)
    assert load_graph(tmp_path / "m.keras", {}).outputs[0].node.shape == (1, 2)


def test_refusals_name_their_cause(keras, tmp_path):
    class Dense(keras.layers.Dense):
        pass

    k, x, path = keras.layers, keras.Input((3, 4), batch_size=1), tmp_path / "m.keras"
    for y, cause in [
        (Dense(2)(x), "Dense .a custom object"),
        (k.Dense(2, dtype="float64")(x), "dtype='float64'"),
        (k.Dropout(0.5)(x, training=True), "training=True"),
        (k.MultiHeadAttention(1, 2)(x, x, attention_mask=x[:, :, 1:] > 0), "its attention_mask is not"),
        (k.Lambda(lambda v: v + 1, name="mine")(x), "Lambda: 'mine'"),
    ]:
        keras.Model(x, y).save(str(path))
        with pytest.raises(InputError, match=cause):
            load_graph(path, {})
    with pytest.raises(InputError, match="Lambda, and code that comes with a model is never run"):
        load_runtime(reference_for(path), RuntimeRequest(model=path, inputs=(), outputs=(), options={}))


@pytest.mark.parametrize("name", ["LeakyReLU", "Softmax", "Dropout", "GlobalMaxPooling2D", "LayerNormalization"])
def test_a_custom_layer_with_a_built_ins_name(name, keras, tmp_path):
    custom = type(name, (keras.layers.Layer,), {"call": lambda self, v: v + 1})
    keras.Model(x := keras.Input((3, 4, 2)), custom()(x)).save(str(path := tmp_path / "m.h5"))
    with pytest.raises(InputError, match=f"{name}.*a custom"):
        load_graph(path, {})


def test_keras_is_given_an_upper_case_extension(keras, tmp_path):
    keras.Model(x := keras.Input((2,)), keras.layers.ReLU()(x)).save(str(path := tmp_path / "m.keras"))
    path, given = path.rename(tmp_path / "M.KERAS"), np.float32([[-1, 2]])
    inputs, outputs = (TensorInfo(read_model(path).inputs[0], given.dtype, given.shape),), read_model(path).outputs
    runtime = load_runtime(reference_for(path), RuntimeRequest(model=path, inputs=inputs, outputs=outputs, options={}))
    assert runtime.run(given)[0].tolist() == [[0, 2]]


def test_files_that_hold_no_model(tmp_path):
    with h5py.File(tmp_path / "weights.h5", "w") as file:
        file["w"] = np.ones(3)
    (tmp_path / "short.h5").write_bytes((tmp_path / "weights.h5").read_bytes()[:200])
    with zipfile.ZipFile(tmp_path / "odd.keras", "w") as archive:
        archive.writestr("config.json", json.dumps({"class_name": "Functional", "config": {}}))
        archive.writestr("metadata.json", json.dumps({"keras_version": "3.0.0"}))
        archive.write(tmp_path / "weights.h5", "model.weights.h5")
    for name, cause in {"weights.h5": "only weights", "short.h5": "truncated", "odd.keras": "valid Keras"}.items():
        with pytest.raises(InputError, match=cause):
            read_model(tmp_path / name)


def test_the_layers_of_keras_applications(tmp_path):
    import keras
    from keras.src.applications import convnext, inception_resnet_v2

    x = keras.Input((2, 3))
    y = convnext.StochasticDepth(0.5)(convnext.LayerScale(1e-6, 3)(x))
    check(keras.Model(x, inception_resnet_v2.CustomScaleLayer(0.17)([x, y])), tmp_path, [".keras"])
    with pytest.raises(InputError, match="LayerScale: "):  # this format does not say whose class it is
        check(keras.Model(x, y), tmp_path, [".h5"])


@pytest.mark.parametrize("layer", ["LSTM", "GRU"])
def test_the_gates_activation_is_not_guessed(keras, layer, tmp_path):
    inputs = keras.Input((3, 2), batch_size=1)
    keras.Model(inputs, getattr(keras.layers, layer)(2)(inputs)).save(path := tmp_path / "m.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = re.sub('"recurrent_activation": "\\w+", ', "", file.attrs["model_config"])
    with pytest.raises(InputError, match="lacks the setting recurrent_activation"):
        load_graph(path, {})
