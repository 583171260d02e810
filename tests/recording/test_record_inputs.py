"""The values that recording feeds a model."""

import numpy as np
import pytest
from PIL import Image

from crosskern.errors import InputError
from crosskern.importers import read_model, select
from crosskern.inputs.feed import Values, feeds
from crosskern.inputs.pictures import Preparation, read_picture
from crosskern.inputs.slots import Slot, sample_shapes, slots_of
from tests.support.models import RAMP, doubling_model, node, save_onnx
from tests.support.recording import arrays, command

FLOAT = np.dtype("float32")


def cases(model, pins=None, **values):
    """For each input, its arrays."""
    selection = select(read_model(model), pins or {})
    feed = next(feeds(selection, slots_of(selection, sample_shapes(selection, pins or {})), Values(**values))[0])[0]
    return dict(zip(selection.inputs, zip(*map(feed.case, range(feed.count)), strict=True), strict=True))


def passing(folder, **inputs):
    nodes = [node("Identity", [name], [f"{name}!"]) for name in inputs]
    return save_onnx(folder / "m.onnx", nodes, inputs, [f"{name}!" for name in inputs])


def test_defaults_suit_the_tensor(tmp_path):
    kinds = {"codes": "int8", "attention_mask": "int64", "flags": "bool"}
    inputs = {name: np.zeros((1, 4000), dtype) for name, dtype in kinds.items()}
    made = cases(passing(tmp_path, **inputs, sr=np.zeros((), np.int64), is_training=np.zeros((), bool)))
    assert [np.unique(made[name]).size for name in kinds] == [256, 2, 2]
    assert all(mask[0, 0] == 1 and (np.diff(mask) <= 0).all() for mask in made["attention_mask"])
    assert made["sr"] == (16000,) * 4 and not any(made["is_training"])


def test_indices_cover_their_table_and_floats_their_quantiser(tmp_path):
    nodes = [node("Cast", ["ids"], ["wide"], to=7), node("Gather", ["table", "wide"], ["y"], axis=1)]
    nodes += [node("QuantizeLinear", ["x", "scale", "zero"], ["z"])]
    constants = {"table": np.ones((2, 7), FLOAT), "scale": np.float32(0.5), "zero": np.uint8(10)}
    inputs = {"ids": np.zeros((1, 99), np.int32), "x": (9999,)}
    made = cases(save_onnx(tmp_path / "m.onnx", nodes, inputs, ["y", "z"], constants))
    assert np.unique(made["ids"]).tolist() == [*range(7)]
    assert -5 <= np.min(made["x"]) < -4 and 122 < np.max(made["x"]) <= 122.5


def test_dynamic_axes_are_chosen_and_agree_by_name(tmp_path):
    model = passing(tmp_path, a=("batch", "frames"), state=(2, "batch", 8))
    assert [x[0].shape for x in cases(model).values()] == [(1, 64), (2, 1, 8)]
    assert cases(model, {"a": (3, 5)})["state"][0].shape == (2, 3, 8)


def test_an_unknown_rank_is_taken_from_the_weights(tmp_path):
    nodes, weights = [node("Conv", ["x", "w"], ["y"])], {"w": np.ones((2, 5, 3, 3), FLOAT)}
    assert cases(save_onnx(tmp_path / "m.onnx", nodes, {"x": None}, ["y"], weights))["x"][0].shape == (1, 5, 64, 64)


def test_shapes_and_ranges_give_way_to_the_model(tmp_path):
    nodes = [node("Conv", ["x", "w"], ["h"]), node("Log", ["h"], ["y"])]
    model = save_onnx(tmp_path / "m.onnx", nodes, {"x": ("n", 1, "t")}, ["y"], {"w": np.ones((1, 1, 100), FLOAT)})
    output = command("record", model, "-o", tmp_path / "s")
    assert "chose --input x=1x1x224" in output and "0.1 to 1" in output
    assert np.isfinite(arrays(tmp_path / "s", "output_0")).all()


def recorded_inputs(folder, nodes, *options, constants=None):
    model = save_onnx(folder / "m.onnx", nodes, {"x": (1, 2, 12, 12)}, ["y"], constants)
    command("record", model, "-o", folder / "s", *options)
    return arrays(folder / "s", "input_0")


def test_one_case_has_a_region_of_zeros_and_one_has_outliers(tmp_path):
    noise, patches, letterboxed, spiked = recorded_inputs(tmp_path, [node("Neg", ["x"], ["y"])])
    assert noise.all() and patches.all() and np.abs([noise, patches, letterboxed]).max() <= 1
    assert (~letterboxed.any((0, 1, 2))).sum() == (~letterboxed.any((0, 1, 3))).sum() == 4
    assert sorted(spiked[np.abs(spiked) > 1]) == [-9999.5, 9999.5]


def test_a_stated_range_holds_for_every_case(tmp_path):
    made = recorded_inputs(tmp_path, [node("Neg", ["x"], ["y"])], "--range", "2:3")
    assert np.min(made) >= 2 and np.max(made) <= 3


def test_zeros_and_outliers_give_way_to_a_model_that_cannot_take_them(tmp_path):
    nodes = [node("Exp", ["x"], ["large"]), node("Div", ["large", "x"], ["y"])]
    made = recorded_inputs(tmp_path, nodes)
    assert np.all(made) and np.max(made) == 9.5 and np.isfinite(arrays(tmp_path / "s", "output_0")).all()


def test_zeros_make_no_ties_for_a_layer_that_ranks_values(tmp_path):
    assert np.all(recorded_inputs(tmp_path, [node("ArgMax", ["x"], ["y"], axis=3)]))


def test_a_runtimes_failure_blames_the_inputs(tmp_path):
    nodes, inputs = [node("Gather", ["t", "i"], ["y"])], {"i": np.zeros(2, np.int64)}
    model = save_onnx(tmp_path / "m.onnx", nodes, inputs, ["y"], {"t": RAMP})
    with pytest.raises(InputError, match=r"'i' \[2\]: always 9"):
        command("record", model, "-o", tmp_path / "s", "--range", "9")


def test_ranges_and_special_values(tmp_path):
    model = passing(tmp_path, x=(4, 50), y=(3,), n=np.zeros(99, np.int64))
    made = cases(model, ranges=["y=7", "-3:-2", f"n={2**62}:{2**62 + 1}"], special=["x=nan,-inf,-0,max"])
    assert np.unique(made["y"]) == 7 and np.unique(made["n"]).tolist() == [2**62, 2**62 + 1]
    assert -3 <= np.min(made["x"][::2]) < np.max(made["x"][::2]) <= -2
    for x in made["x"][1::2]:
        assert np.isnan(x).any() and {-np.inf, np.finfo(FLOAT).max} < {*x.flat} and np.signbit(x[x == 0]).all()


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"ranges": ["2:1"]}, "lower first"),
        ({"ranges": ["0:inf"]}, "finite"),
        ({"ranges": ["z=0:1"]}, "no input 'z'"),
        ({"ranges": ["n=0:256"]}, "cannot hold 256"),
        ({"special": ["n=nan"]}, "cannot hold nan"),
        ({"special": ["big"]}, "no value"),
        ({"files": ["absent.npy"]}, "does not exist"),
        ({"preparation": Preparation(channels="bgr")}, "for pictures"),
    ],
)
def test_values_that_cannot_be_used(tmp_path, values, words):
    with pytest.raises(InputError, match=words):
        cases(passing(tmp_path, x=(3,), n=np.zeros(3, np.uint8)), **values)


@pytest.mark.parametrize(("shape", "count"), [((1, 2, 3), 1), ((2, 3), 1), ((5, 1, 2, 3), 5), ((5, 2, 3), 5)])
def test_an_array_is_a_case_or_a_stack_of_them(tmp_path, shape, count):
    np.save(tmp_path / "x.npy", values := np.random.default_rng(0).random(shape))
    made = cases(doubling_model(tmp_path / "m.onnx", (1, 2, 3)), files=[str(tmp_path / "x.npy")])
    assert np.array_equal(made["x"], values.astype(FLOAT).reshape(count, 1, 2, 3))


def test_files_find_their_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = passing(tmp_path, a=(2, 3), b=(2, 3))
    np.savez("named.npz", b=RAMP, a=-RAMP)
    np.savez_compressed("ordered.npz", -RAMP, RAMP)
    np.savez("misnamed.npz", a=RAMP, c=RAMP)
    np.save("a.npy", -RAMP)
    np.save("b.npy", RAMP)
    for files in (["named.npz", "ordered.npz"], ["a.npy", "b.npy"], ["b=b.npy", "b=b.npy", "a=a.npy"]):
        made = cases(model, files=files)
        assert (made["a"] == -RAMP).all() and (made["b"] == RAMP).all()
    for files, words in (("a.npy", "say which input"), ("misnamed.npz", "name its arrays")):
        with pytest.raises(InputError, match=words):
            cases(model, files=[files])


def picture(path, pixels, shape, dtype=FLOAT, codes=(), saving=None, **preparation):
    Image.fromarray(np.asarray(pixels)).save(path, **saving or {})
    return read_picture(path, Slot("x", np.dtype(dtype), shape, *codes), Preparation(**preparation))


PIXELS = np.arange(30, dtype=np.uint8).reshape(2, 5, 3) * 8


def test_layout_channel_order_and_scaling(tmp_path):
    path = tmp_path / "p.png"
    assert np.allclose(picture(path, PIXELS, ("n", "h", "w", 3)), PIXELS[None] / 255)
    assert np.array_equal(picture(path, PIXELS, (2, 5, 3), "int8"), PIXELS.astype(int) - 128)
    assert np.array_equal(picture(path, PIXELS, (2, 5, 3), "int8", (8.0, -3), scale=(0, 255)), PIXELS // 8 - 3.0)
    made = picture(path, PIXELS, (1, 3, 2, 5), channels="bgr", scale=(0, 255), mean=(1, 2, 3), std=(2,))
    assert np.allclose(made[0], ((PIXELS[..., ::-1] - [1, 2, 3]) / 2).transpose(2, 0, 1))


def test_rotation_grey_alpha_and_16_bits(tmp_path):
    path, exif = tmp_path / "p.png", Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    assert np.array_equal(picture(path, PIXELS, (5, 2, 3), "uint8", saving={"exif": exif}), np.rot90(PIXELS, -1))
    assert np.allclose(picture(path, np.uint16([[1, 65535]]), (1, 2, 3)), [[[1 / 65535], [1]]])
    assert np.allclose(picture(path, np.uint8([[[255, 0, 0, 255], [0, 0, 0, 0]]]), (1, 2)), [[0.299, 1]])


def test_resizing(tmp_path):
    path, bands = tmp_path / "p.png", np.uint8([[0] * 4 + [200] * 8 + [0] * 4] * 4)
    assert (picture(path, bands, (4, 4), "uint8", resize="crop") == 200).all()
    assert picture(path, bands, (4, 4), "uint8")[:, 0].max() < 50
    assert picture(path, bands, (12, 16), "uint8", resize="pad")[:, 8].tolist() == [0] * 4 + [200] * 4 + [0] * 4
    with pytest.raises(InputError, match="16 wide and 4 high"):
        picture(path, bands, (4, 4), resize="none")


def test_a_folder_of_pictures(tmp_path):
    model = doubling_model(tmp_path / "m.onnx", (1, 3, "h", "w"))
    for n in (10, 2):
        Image.new("RGB", (n, 4), (255, 0, 0)).save(tmp_path / f"{n}.BMP")
    command("record", model, tmp_path, "-o", tmp_path / "s", "--scale", "-1:1")
    outputs = arrays(tmp_path / "s", "output_0")
    assert [y.shape[3] for y in outputs] == [2, 10] and outputs[1][0, :, 0, 0].tolist() == [2, -2, -2]
