"""Files as people save them give the verdict of clean ones, and excuse no wrong output."""

import shutil

import numpy as np
import onnx
import pytest

from crosskern import verify
from crosskern.importers.model import Declared
from crosskern.suites.fitting import fit
from tests.support.models import RAMP, ROOT, crosskern, doubling_model, save_case
from tests.support.slow import slow

X = RAMP[np.newaxis]
TENTHS = RAMP.astype(float) + 0.1


def make_suite(folder, x, y, stated=(1, 2, 3), taken=(1, 2, 3)):
    model = onnx.load(path := doubling_model(folder / "model.onnx", taken))
    if stated:
        model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, stated))
    onnx.save(model, path)
    save_case(folder / "case0", [x], [y])
    return folder


@pytest.mark.parametrize("form", [lambda a: a.astype(">f8"), lambda a: a[0], lambda a: np.asfortranarray(a[0], float)])
@pytest.mark.parametrize(("has_clean_input", "stated"), [(True, ("n", 2, 3)), (False, None)])
def test_what_changes_no_value_passes_a_strict_run(form, has_clean_input, stated, tmp_path):
    make_suite(tmp_path, X if has_clean_input else form(X), form(2 * X), stated, ("n", 2, 3))
    assert verify(tmp_path, strict=True)


def test_rounding_is_announced(tmp_path):
    suite = make_suite(tmp_path / "suite", TENTHS, 2 * TENTHS)
    (result,) = verify(suite, method="exact")
    assert result.passed and [text.split(" was")[0] for text in result.warnings] == [
        "rounded: the input 'x'",
        "rounded: the expected output 'y'",
    ]
    assert "6 of its 6 values" in result.warnings[0] and verify(suite, strict=True).exit_status == 1
    assert "rounded" in crosskern("run", suite / "model.onnx", suite / "case0/input_0.npy", "-o", tmp_path / "out")
    assert np.load(tmp_path / "out/output_0.npy").tolist() == [(2 * np.float32(TENTHS)).tolist()]


@slow
def test_the_other_commands_announce_it_too(tmp_path):
    suite = make_suite(tmp_path / "suite", TENTHS, 2 * TENTHS)
    assert (
        crosskern("record", suite / "model.onnx", suite / "case0/input_0.npy", "-o", tmp_path / "recorded").count(
            "rounded"
        )
        == 1
    )
    crosskern("verify", suite, "--export", tmp_path / "export")
    for command in (["verify", tmp_path / "export"], ["debug", suite], ["profile", suite]):
        assert "rounded" in crosskern(*command)


@pytest.mark.parametrize(
    ("x", "y", "stated"),
    [
        (X, 2 * RAMP, None),  # only the code says that there is a batch
        (X, 2 * X.astype(float), None),
        (RAMP, 2 * RAMP, (2, 3)),  # the file says that there is none
        (RAMP, 2 * RAMP.reshape(3, 2), (1, 2, 3)),
        (RAMP, 2 * RAMP.ravel(), (1, 2, 3)),
        (X, 2 * X[np.newaxis], (1, 2, 3)),
        (X, 2 * X.astype(np.float16), (1, 2, 3)),
        (X, 2 * X.astype(int), (1, 2, 3)),
        (TENTHS, 2 * TENTHS + 0.001, (1, 2, 3)),
    ],
)
def test_wrong_outputs_still_fail(x, y, stated, tmp_path):
    assert verify(make_suite(tmp_path, x, y, stated)).exit_status == 1


def test_code_that_gives_float32_for_a_stated_float64_is_not_excused():
    inputs = fit(["x"], {"x": Declared(X.dtype, None)}, [TENTHS])
    assert inputs.expected("y", TENTHS, RAMP, Declared(TENTHS.dtype, None))[0] is TENTHS


@pytest.mark.parametrize(
    ("x", "y", "taken", "words"),
    [
        (TENTHS * 1e300, 2 * X, (1, 2, 3), "cannot hold the -2.9e+300"),
        (np.full_like(X, np.inf), np.full(X.shape, 1e300), (1, 2, 3), "cannot hold"),
        (RAMP, 2 * X, ("steps", "rows", 3), "could mean [1, 2, 3] or [2, 1, 3]"),
        (RAMP, 2 * X, (4, 2, 3), "does not fit"),
    ],
)
def test_refusals(x, y, taken, words, tmp_path):
    (result,) = verify(make_suite(tmp_path, x, y, taken=taken))
    assert result.exit_status == 2 and words in result.message


@pytest.mark.parametrize("example", ["digits_cnn", "digits_mlp"])
def test_a_suite_with_every_habit_at_once(example, tmp_path):
    source, suite = ROOT / "examples" / example, tmp_path / "моя модель (第2版)"
    case = next(path for path in sorted(source.iterdir()) if path.is_dir() and len(np.load(path / "input_0.npy")) == 1)
    (suite / "case 1").mkdir(parents=True)
    for path in case.iterdir():
        with (suite / "case 1" / path.name.upper()).open("wb") as file:
            np.save(file, np.asfortranarray(np.load(path)[0], ">f8"))
        (suite / "case 1" / f"._{path.name}").write_bytes(b"\0\5\x16\7")
    model = next(source.glob("model.*"))
    shutil.copyfile(model, suite / model.name.upper())
    (suite / f"._{model.name}").write_bytes(b"\0\5\x16\7")
    settings = "".join(path.read_text() for path in source.glob("suite.toml"))
    (suite / "SUITE.TOML").write_text(settings, "utf-8-sig", newline="\r\n")
    assert verify(suite, strict=True)
