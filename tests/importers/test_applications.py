"""Networks of keras.applications, against Keras and against LiteRT's reference kernels."""

from functools import lru_cache

import numpy as np
import pytest

import crosskern
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from tests.support.applications import converted, images, in_float64, seeded
from tests.support.graphs import assert_matches
from tests.support.slow import slow
from tests.support.tflite_models import run_reference

pytestmark = [
    slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning"),
]

# The smallest input that each takes.
FAMILIES = {
    **dict.fromkeys(("ConvNeXtTiny", "DenseNet121", "EfficientNetV2B0", "MobileNet", "MobileNetV2"), 32),
    **dict.fromkeys(("MobileNetV3Large", "NASNetMobile", "ResNet50V2", "VGG16"), 32),
    **dict.fromkeys(("InceptionResNetV2", "InceptionV3", "Xception"), 75),
}
network = lru_cache(1)(seeded)


def prepared(name, size, kind, folder):
    """A model file, two images, and what its own runtime makes of each."""
    model, pixels = network(name, size, 6 if size > 100 else 16), images(2, size, 1)[:, None]
    if kind == "keras":
        model.save(path := folder / "model.keras")
        # On small pictures Keras' own float32 is off by up to 4e-4, which is more than the tolerance.
        reference = model if size > 100 else in_float64(model)
        return path, pixels, [[np.float32(y) for y in reference(x)] for x in pixels]
    (path := folder / "model.tflite").write_bytes(content := converted(model, kind))
    if kind == "int8":
        (port,) = load_graph(path, {}).inputs
        pixels = np.int8(np.clip(np.rint(pixels / port.scale) + port.zero_point, -128, 127))
    return path, pixels, run_reference(content, *([x] for x in pixels))


@pytest.mark.parametrize("target", ["x86-avx2"], indirect=True)
@pytest.mark.parametrize("kind", ["keras", "float32", "int8"])
@pytest.mark.parametrize("name", ["MobileNetV3Small", "EfficientNetB0", "ResNet50"])
def test_generated_code_at_full_size(name, kind, target, tmp_path):
    path, pixels, expected = prepared(name, 224, kind, tmp_path)
    ports = load_graph(path, {}).outputs
    real = [
        [(np.float32(y) - p.zero_point) * (p.scale or 1) for p, y in zip(ports, ys, strict=True)] for ys in expected
    ]
    (first, shares), (second, _) = (sorted(ys, key=np.min) for ys in real)
    assert (first - second).std() > 0.2, "the logits must depend on the image"
    assert 0.01 < shares.max() < 0.9, "the softmax must be neither flat nor saturated"
    with crosskern.compile(path, target.name) as net:
        for x, wanted in zip(pixels, expected, strict=True):
            for actual, y in zip(net.run(x), wanted, strict=True):
                assert_matches(actual, y)


@pytest.mark.parametrize(("name", "kind"), [*((name, "keras") for name in FAMILIES), ("NASNetMobile", "int8")])
def test_the_other_families_in_the_evaluator(name, kind, tmp_path):
    path, pixels, expected = prepared(name, FAMILIES[name], kind, tmp_path)
    assert np.subtract(*expected, dtype=float).std() > 0.1, "the logits must depend on the image"
    for actual, wanted in zip(evaluate(load_graph(path, {}), [pixels[0]]), expected[0], strict=True):
        assert_matches(actual, wanted)
