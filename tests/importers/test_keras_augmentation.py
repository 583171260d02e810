"""Augmentation and noise layers at inference, against Keras 3 and Keras 2."""

import json

import h5py
import numpy as np
import pytest

from crosskern.errors import InputError
from crosskern.importers import load_graph
from crosskern.importers.keras.augmentation import DISTORTIONS
from crosskern.ir.evaluate import evaluate
from tests.support.keras_models import QUIET, assert_all_match, check, imported, reference, slow_in_keras_2
from tests.support.models import crosskern
from tests.support.slow import slow

pytestmark = QUIET
IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 9, 12, 3)).astype("float32")
ARGUMENTS = {"RandomCrop": (4, 4), "RandomTranslation": (0.2, 0.2), "RandomPosterization": (4,)}
WITHOUT_ARGUMENTS = ("AugMix", "RandAugment", "RandomColorJitter", "RandomFlip", "Solarization")


def distortions(k):
    names = sorted(name for name in DISTORTIONS if hasattr(k, name))
    return [getattr(k, name)(*ARGUMENTS.get(name, () if name in WITHOUT_ARGUMENTS else (0.4,))) for name in names]


def crops(k):
    sizes = ((4, 4), (6, 11), (9, 12), (12, 6), (20, 30))
    yield from (layer(*size) for layer in (k.RandomCrop, k.CenterCrop) for size in sizes)


@slow_in_keras_2
def test_each_layer(keras, tmp_path):
    k, x = keras.layers, keras.Input(IMAGES.shape[1:])
    noise = k.GaussianNoise(1.0), k.GaussianDropout(0.5), k.AlphaDropout(0.5), k.SpatialDropout2D(0.5)
    resizing = [k.Resizing(5, 5, mode, crop_to_aspect_ratio=True) for mode in ("bilinear", "nearest")]
    layers = *distortions(k), *crops(k), *noise, *resizing
    check(keras.Model(x, [layer(x) for layer in layers]), tmp_path, [".keras"], [IMAGES])
    # Keras 3 cannot write most layers with a range of values to an .h5 file.
    others = [layer for layer in layers if keras.__name__ == "tf_keras" or not hasattr(layer, "value_range")]
    check(keras.Model(x, [layer(x) for layer in others]), tmp_path, [".h5"], [IMAGES])


@slow_in_keras_2
def test_integers_become_floats(keras, tmp_path):
    """As they do in `predict`. Called eagerly, some of Keras 3's layers would leave them."""
    k, x, arrays = keras.layers, keras.Input(IMAGES.shape[1:], dtype="uint8"), [np.uint8(IMAGES)]
    model = keras.Model(x, [layer(x) for layer in (*distortions(k), k.CenterCrop(4, 4), k.GaussianNoise(1.0))])
    graph = imported(model, tmp_path / "m.keras", arrays)
    assert_all_match(graph, evaluate(graph, arrays), model.predict_on_batch(arrays[0]))


def test_in_nested_models(keras, tmp_path):
    k, x = keras.layers, keras.Input(IMAGES.shape[1:])

    def chain(kind=keras.Sequential):
        return kind([k.RandomFlip(), k.RandomRotation(0.1), k.CenterCrop(8, 8), k.Rescaling(1 / 255)])

    outer = keras.Sequential([keras.Input(IMAGES.shape[1:]), chain(), k.Conv2D(2, 3)])
    pipelines = [chain(k.Pipeline)(x)] if hasattr(k, "Pipeline") else []
    check(keras.Model(x, [chain()(x), outer(x), *pipelines]), tmp_path, arrays=[IMAGES])


@pytest.mark.parametrize("suffix", [".keras", pytest.param(".h5", marks=slow)])
def test_a_call_for_training_is_refused(keras, suffix, tmp_path):
    k, x = keras.layers, keras.Input(IMAGES.shape[1:])
    for layer in (k.RandomFlip(), k.RandomCrop(4, 4), k.GaussianNoise(1.0), keras.Sequential([k.RandomZoom(0.2)])):
        with pytest.raises(InputError, match="called with training"):
            imported(keras.Model(x, layer(x, training=True)), tmp_path / f"m{suffix}", [IMAGES])
    check(keras.Model(x, k.RandomFlip()(x, training=False)), tmp_path, [suffix], [IMAGES])


def as_written_by(version, model, path):
    """Until 3.15, Keras 3 saved the default of `training` with each call."""
    model.save(str(path))
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][1]["inbound_nodes"][0]["kwargs"]["training"] = True
        file.attrs.update(model_config=json.dumps(config), keras_version=version)
    return path


def test_files_of_earlier_versions_of_keras_3(tmp_path):
    import keras

    x, path = keras.Input(IMAGES.shape[1:], batch_size=2), tmp_path / "m.h5"
    as_written_by("3.15.0", keras.Model(x, keras.layers.RandomRotation(0.3)(x)), path)
    assert np.array_equal(evaluate(load_graph(path, {}), [IMAGES])[0], IMAGES)
    assert np.array_equal(reference(path, [IMAGES]).run(IMAGES)[0], IMAGES)
    largest_square = keras.ops.image.resize(IMAGES[:, :, 1:10], (4, 4))
    for version, expected in {"3.5.0": largest_square, "3.7.0": IMAGES[:, :4, 1:5], "3.8.0": IMAGES}.items():
        graph = load_graph(as_written_by(version, keras.Model(x, keras.layers.RandomCrop(4, 4)(x)), path), {})
        assert_all_match(graph, evaluate(graph, [IMAGES]), [np.asarray(expected)], version)
    with pytest.raises(InputError, match="called with training"):
        load_graph(as_written_by("3.15.0", keras.Model(x, keras.layers.Dropout(0.5)(x)), path), {})


@slow
def test_a_recorded_suite_resizes_integers_as_a_direct_call_does(tmp_path):
    import keras

    model = keras.Sequential(
        [keras.Input((5, 6, 3), 1, "uint8"), keras.layers.Resizing(9, 7), keras.layers.Rescaling(2)]
    )
    model.save(tmp_path / "m.keras")
    crosskern("record", tmp_path / "m.keras", "-o", tmp_path / "suite")
    x, y = (np.load(tmp_path / f"suite/case0/{role}_0.npy") for role in ("input", "output"))
    np.testing.assert_array_equal(y, model(x))
    crosskern("verify", tmp_path / "suite")
