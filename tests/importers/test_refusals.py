"""Bad models get an error that names the cause and the mend."""

import numpy as np
import pytest

from crosskern import InputError
from crosskern.importers import load_graph
from tests.support.models import ROOT, doubling_model, node, save_onnx

GRAPHDEF = ROOT / "examples/digits_mlp/model.pb"


def refusal(path, inputs=None, outputs=()):
    with pytest.raises(InputError) as caught:
        load_graph(path, inputs or {}, outputs)
    assert str(path) in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m.onnx", None, "No such file"),
        ("m.onnx", b"", "is empty"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        ("m.onnx", b"<!DOCTYPE html>", "web page"),
        ("m.pb", b"not a model at all", "damaged"),
        ("m.xyz", b"not a model at all", "known format"),
    ],
)
def test_files_that_are_no_model(name, content, words, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert words in refusal(tmp_path / name)


def test_mislabelled_models(tmp_path):
    assert "rename it to end in .onnx" in refusal(doubling_model(tmp_path / "a.onnx").rename(tmp_path / "a.pb"))
    (tmp_path / "b.onnx").write_bytes(GRAPHDEF.read_bytes())
    assert "rename it to end in .pb" in refusal(tmp_path / "b.onnx")


def test_every_truncation_of_an_onnx_model(tmp_path):
    path = doubling_model(tmp_path / "m.onnx")
    whole = path.read_bytes()
    for length in range(1, len(whole)):
        path.write_bytes(whole[:length])
        assert "truncated" in refusal(path)


@pytest.mark.parametrize("model", [GRAPHDEF, ROOT / "examples/digits_cnn/model.onnx"])
def test_damage_never_escapes_as_another_error(model, tmp_path):
    random, whole, path = np.random.default_rng(0), model.read_bytes(), tmp_path / model.name
    names = [i for i in range(len(whole) - 3) if whole[i : i + 3].isalpha()]  # the structure lies around them
    refused = 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[(random.choice(names) + random.integers(-12, 12)) % len(whole)] = random.integers(256)
        path.write_bytes(damaged)
        try:
            load_graph(path, {})
        except InputError:
            refused += 1
    assert refused > 100


def test_a_refusal_gives_the_cuts_that_work(tmp_path):
    nodes = [
        node("Relu", ["x"], ["a b"]),
        node("Neg", ["x"], ["skip"]),
        node("Frobnicate", ["a b", "w"], ["c"]),
        node("Frobnicate", ["c"], ["d", "unused"]),
        node("Add", ["d", "skip"], ["y"]),
        node("Abs", ["x"], ["z"]),
    ]
    path = save_onnx(tmp_path / "m.onnx", nodes, {"x": [3]}, ["y", "z"], {"w": np.float32(1)})
    assert refusal(path).splitlines()[-3:-1] == [
        "  To keep what comes before them: --output 'a b' --output skip --output z",
        "  To keep what comes after them: --input d=SHAPE",
    ]
    load_graph(path, {}, ["a b", "skip", "z"])
    load_graph(path, {"d": [3]})
    assert "after them" not in refusal(path, outputs=["d"])
    assert "before them" not in refusal(path, {"a b": [3]}, ["d"])


def test_all_unsupported_operators_are_named_at_once(tmp_path):
    nodes = [
        node("Relu", ["x"], ["a"]),
        node("Frobnicate", ["a"], ["b"], "first"),
        node("Relu", ["b"], ["c"], "second", domain="com.example"),
        node("Frobnicate", ["c"], ["y"], "third"),
    ]
    path = save_onnx(tmp_path / "m.onnx", nodes, {"x": [2]}, ["y"])
    assert "\n  Frobnicate: 'first', 'third' (2 layers)\n  com.example.Relu: 'second' (1 layer)\n" in refusal(path)
    assert load_graph(path, {}, ["a"]).outputs[0].node.shape == (2,)


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (node("Relu", ["x"], ["y"], "n", slope=2), "node 'n' (Relu): its attribute 'slope' is not supported"),
        (node("Gelu", ["x"], ["y"], approximate="fast"), "approximate='fast' is not supported"),
        (node("Reshape", ["x", "x"], ["y"]), "its shape must be constant"),
        (node("Add", ["x", "three"], ["y"]), "[1, 2, 4, 4] and [3] do not broadcast"),
        (node("Gather", ["x", "indices"], ["y"]), "do not fit an axis of 1"),
        (node("Cast", ["x"], ["y"], to=8), "strings are not supported"),
        (node("BitCast", ["x"], ["y"], to=10), "the bits of float32 cannot be read as float16"),
        (node("SequenceConstruct", ["x"], ["y"]), "sequences only within a model"),
        (node("Tile", ["x", "x"], ["y"]), "must be constant"),
        (node("Relu", ["x"], ["z", "y"]), "output 1 of a Relu, is not available"),
        (node("MaxPool", ["x"], ["y"], kernel_shape=[5, 5]), "larger than its padded input"),
        (node("MaxPool", ["x"], ["y"]), "is not valid"),
        (node("Add", ["x", "lost"], ["y"]), "nothing produces the tensor 'lost'"),
        (node("Add", ["x", "y"], ["y"]), "is not available"),
        (
            node(
                "AveragePool",
                ["x"],
                ["y"],
                kernel_shape=[2, 2],
                strides=[2, 2],
                dilations=[2, 2],
                ceil_mode=1,
                count_include_pad=1,
            ),
            "disagree",
        ),
    ],
)
def test_layers_that_cannot_be_converted(layer, words, tmp_path):
    constants = {"three": np.ones(3, np.float32), "indices": np.int64([0, 5])}
    assert words in refusal(save_onnx(tmp_path / "m.onnx", [layer], {"x": [1, 2, 4, 4]}, ["y"], constants))


def test_an_operator_whose_meaning_changed(tmp_path):
    path = save_onnx(tmp_path / "m.onnx", [node("Upsample", ["x"], ["y"])], {"x": [2]}, ["y"], opset=6)
    assert "Upsample before opset 7" in refusal(path)


def test_pins(tmp_path):
    path = doubling_model(tmp_path / "m.onnx", ["batch", 3])
    assert "[batch, 3], which is dynamic; pin it, for example with --input x=1x3" in refusal(path)
    assert "[5, 4] does not fit" in refusal(path, {"x": (5, 4)})
    assert "has no tensor 'xx'; did you mean 'x'?" in refusal(path, {"xx": (5, 3)})
    assert load_graph(path, {"x": (5, 3)}).outputs[0].node.shape == (5, 3)
