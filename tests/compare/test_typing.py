"""Settings and paths as people type them."""

import os
import shutil

import pytest

from crosskern import InputError, verify
from crosskern.boards.inventory import read_inventory
from tests.support.models import crosskern, doubling_model, doubling_suite


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("threads = 1\r\n[tolerance]\r\natol =\u00a01", "line 3, column 7); the character there is NO-BREAK SPACE"),
        ("model = \u201cmodel.onnx\u201d", "LEFT DOUBLE QUOTATION MARK"),
        ("threads\uff1d1", "FULLWIDTH EQUALS SIGN"),
        ("threads = 1\rwinograd = true", "a lone carriage return"),
        ("threads =\n", "Invalid value"),
    ],
)
def test_a_character_that_looks_like_another_is_named(text, words, tmp_path):
    (doubling_suite(tmp_path) / "suite.toml").write_bytes(text.encode())
    (result,) = verify(tmp_path)
    assert result.exit_status == 2 and words in result.message


@pytest.mark.parametrize(
    "typed", ["..\\nets\\mode\u0300le.onnx", "../NETS/Mode\u0300le.onnx", "../nets/mod\xe8le.onnx"]
)
def test_a_models_path_that_works_only_on_windows_or_macos(typed, tmp_path):
    doubling_model(tmp_path / "nets/mode\u0300le.onnx")
    (result,) = verify(doubling_suite(tmp_path / "suite", f"model = '{typed}'"))
    assert result.exit_status == 2 and "nets/mode\\u0300le.onnx' in its slashes, its case or" in result.message


@pytest.mark.parametrize("ending", [".npy.npy", ".npz", ".npy.npz", " (1).npy", " - Copy.npy"])
def test_a_case_whose_files_are_all_misnamed_is_not_passed_over(ending, tmp_path):
    (case := doubling_suite(tmp_path) / "case1").mkdir()
    for path in list((tmp_path / "case0").iterdir()):
        for folder in (case, path.parent):  # beside the right ones they do no harm
            shutil.copyfile(path, folder / f"{path.stem}{ending}")
    good, bad = verify(tmp_path)
    assert good.passed and bad.exit_status == 2 and f"has input_0{ending}; number them" in bad.message


def test_a_name_that_toml_cannot_hold(tmp_path):
    model = doubling_model(tmp_path / "m.onnx").rename(tmp_path / os.fsdecode(b"mod\xe8le.onnx"))
    assert "is not UTF-8" in crosskern("record", model, "-o", tmp_path / "suite", status=2)


def test_a_launcher_from_a_web_page(tmp_path):
    (path := tmp_path / "boards.toml").write_text('[b]\nhost = "b"\ntargets = ["generic"]\nlauncher = "nice\\u00a0-5"')
    with pytest.raises(InputError, match="takes for no space"):
        read_inventory(path)


@pytest.mark.parametrize(("name", "status"), [("кэш (1) 'a' $b #c [d]", 0), ("a;b", 3)])
def test_the_name_of_the_cache(name, status, tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSKERN_CACHE", str(tmp_path / name))
    (result,) = verify(doubling_suite(tmp_path / "suite"))
    assert result.exit_status == status and ("a path with ; in it" in result.message) == bool(status)


def test_a_pinned_shape_past_the_limit_is_refused_before_it_is_filled(tmp_path):
    model = doubling_model(tmp_path / "m.onnx", ["n", 3])
    printed = crosskern("record", model, "-o", tmp_path / "suite", "--input", f"x={2**40}x3", status=2)
    assert "more than 2147483647 elements" in printed
