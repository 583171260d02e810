"""The life of a recorded suite: making, replaying, damaging and replacing it."""

import json
import shutil
import signal
import sys

import numpy as np
import onnxruntime
import pytest

from crosskern import verify
from crosskern.errors import InputError
from crosskern.recording.settings_edit import with_keys
from crosskern.suites.record_file import RECORD
from crosskern.suites.suite import read_suite
from crosskern.suites.tolerance_file import TOLERANCES
from crosskern.system.validation import read_toml
from tests.support.models import RAMP, crosskern, doubling_model, doubling_suite, node, run, save_case, save_onnx
from tests.support.recording import arrays, command, contents


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    command("record", doubling_model(folder / "model.onnx"), "-o", folder / "suite")
    return folder


@pytest.fixture
def suite(original, tmp_path):
    return shutil.copytree(original, tmp_path, dirs_exist_ok=True) / "suite"


def test_a_model_is_all_that_it_takes_and_replay_needs_no_framework(tmp_path):
    assert "crosskern verify suite" in crosskern(
        "record", doubling_model(tmp_path / "m.onnx"), "-o", "suite", cwd=tmp_path
    )
    (tmp_path / "m.onnx").unlink()
    suite = (tmp_path / "suite").rename(tmp_path / "moved")
    without = "import sys, crosskern; sys.modules['onnxruntime'] = None; assert crosskern.verify('moved')"
    run(sys.executable, "-c", without, cwd=tmp_path)
    assert np.array_equal(arrays(suite, "output_0"), 2 * np.array(arrays(suite, "input_0")))
    record = json.loads((suite / RECORD).read_text())
    assert (record["format_version"], record["seed"]) == (1, 0) and onnxruntime.__version__ in record["runtime"]
    assert record["cases"]["case2"]["input_0.npy"] == run("sha256sum", suite / "case2/input_0.npy").split()[0]


def test_the_seed_decides_every_byte(suite):
    before = contents(suite)
    command("record", suite.parent / "model.onnx", "-o", suite)
    assert contents(suite) == before
    command("record", suite.parent / "model.onnx", "-o", suite, "--seed", 1)
    assert len({x.tobytes() for x in arrays(suite, "input_0")} | {before["case0/input_0.npy"][128:]}) == 5


def flip(path):
    data = path.read_bytes()
    path.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("case1/output_0.npy", flip),  # far within the tolerance
        ("case1/input_0.npy", flip),
        ("case1/output_0.npy", lambda path: path.unlink()),
        ("case2", shutil.rmtree),
        ("model.onnx", lambda path: doubling_model(path, ("n", 3))),
        ("model.onnx", lambda path: path.unlink()),
    ],
)
def test_damage_is_an_error_that_names_it(suite, name, harm):
    harm(suite / name)
    results = verify(suite)
    (bad,) = (result for result in results if result.exit_status)
    assert results.exit_status == 2 and str(suite / name) in bad.message and "record --accept" in bad.message


def test_damage_stays_an_error_in_pytest_and_in_an_export(suite):
    flip(suite / "case1/output_0.npy")
    assert "has changed since it was recorded" in crosskern("verify", suite, "--export", suite.parent / "out", status=2)
    assert verify(suite.parent / "out").exit_status == 2
    output = run(sys.executable, "-m", "pytest", "--crosskern", suite, cwd=suite.parent, status=1)
    assert "has changed since it was recorded" in output and "3 passed" in output


def test_deliberate_changes(suite):
    with (suite / "suite.toml").open("a") as file:
        file.write("[tolerance]\natol = 0.001\n")
    save_case(suite / "mine", [RAMP], [2 * RAMP])
    assert verify(suite)
    flip(suite / "case1/output_0.npy")
    shutil.rmtree(suite / "case2")
    assert "case1/output_0.npy, case2/input_0.npy" in command("record", "--accept", suite)
    assert [(r.case, r.exit_status) for r in verify(suite)] == [(f"case{n}", 0) for n in (0, 1, 3)] + [("mine", 0)]
    assert "case1/output_0.npy" in read_suite(suite).record.accepted


@pytest.mark.parametrize(
    ("old", "new", "words"), [("{", "", "damaged"), ('n": 1', 'n": 3', "upgrade"), ("case0", "..", "damaged")]
)
def test_a_record_that_cannot_be_trusted(suite, old, new, words):
    (suite / RECORD).write_text((suite / RECORD).read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=words):
        read_suite(suite)


def test_recording_again_keeps_what_is_the_users(suite):
    settings = '# mine\nmodel = "model.onnx"\n\n[tolerance]\natol = 0.01  # why\n'
    own = {"suite.toml": settings, "notes.md": "a", "case3/notes.md": "b"}
    for name, text in own.items():
        (suite / name).write_text(text)
    command("record", doubling_model(suite.parent / "next.onnx"), "-o", suite, "--cases", 1)
    assert contents(suite).keys() == {*own, RECORD, TOLERANCES, "next.onnx", "case0/input_0.npy", "case0/output_0.npy"}
    assert (suite / "suite.toml").read_text() == settings.replace("model.onnx", "next.onnx")
    save_case(suite / "case1", [RAMP], [RAMP])
    with pytest.raises(InputError, match="case1 was not recorded"):
        command("record", suite / "next.onnx", "-o", suite)


def test_settings_are_edited_in_place(tmp_path):
    text = (
        'outputs = [\r\n ["a"][0],\r\n]\r\n'.replace('["a"][0]', '"[a]"') + "# c\r\n[tolerance.outputs.b]\r\natol = 1"
    )
    (path := tmp_path / "suite.toml").write_text(text, "utf-16", newline="")
    path.write_bytes(with_keys(path, {"outputs": ['b"\\\n😀'], "model": "m"}))
    assert read_toml(path) == {"model": "m", "outputs": ['b"\\\n😀'], "tolerance": {"outputs": {"b": {"atol": 1}}}}
    assert b"# c\r\n" in path.read_bytes()


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_an_edit_keeps_every_other_byte(tmp_path, end):
    rest = "tolerance.atol=1\n# about skips\n[skip.a]\nx = '''1\n2'''\n[other.b]\n\n[skip.c]  # again\n[skip]\ny={}"
    (path := tmp_path / "suite.toml").write_text(f'# mine\n"model" = "old"  # why\n{rest}', newline=end)
    expected = f'outputs = ["y"]\n# mine\n"model" = "new"  # why\n{rest}'.replace("\n", end)
    assert with_keys(path, {"model": "new", "outputs": ["y"]}) == expected.encode()
    assert with_keys(path, {"model": "old", "outputs": []}) == path.read_bytes()


def test_a_failure_leaves_the_old_suite(suite):
    before = contents(suite)
    for n in range(5):
        np.save(suite.parent / f"{n}.npy", RAMP)
    (suite.parent / "5.png").write_bytes(b"\x89PNG")
    for folder in (suite, suite.parent / "new" / "suite"):
        with pytest.raises(InputError, match=r"5\.png"):
            command("record", suite / "model.onnx", suite.parent, "-o", folder)
    assert contents(suite) == before and not (suite.parent / "new").exists()


@pytest.mark.parametrize(("renames", "cases"), [(0, 4), (1, 2), (4, 2)])
def test_a_killed_recording_leaves_one_whole_suite(suite, renames, cases):
    """It is killed before its commitment, just after it, and half-way through the move."""
    script = f"""
import os, sys
from crosskern.cli import main
left = iter(range({renames}))
def watch(event, details):
    if event == "os.rename" and ".crosskern-" in str(details) and next(left, None) is None:
        os.kill(os.getpid(), 9)
sys.addaudithook(watch)
main()"""
    arguments = "record", suite.parent / "model.onnx", "-o", suite, "--seed", 1, "--cases", 2
    run(sys.executable, "-c", script, *arguments, status=-signal.SIGKILL)
    assert [result.exit_status for result in verify(suite)] == [0] * cases
    assert read_suite(suite).record.seed == (cases == 2)


def test_other_folders_are_never_overwritten(suite, tmp_path):
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers" / "thesis.txt").write_text("x")
    for folder in (doubling_suite(tmp_path / "by-hand"), tmp_path / "papers", tmp_path / "model.onnx"):
        before = contents(tmp_path)
        with pytest.raises(InputError, match="give -o a"):
            command("record", tmp_path / "model.onnx", "-o", folder)
        assert contents(tmp_path) == before


def test_a_model_in_the_folder_stays_the_users(tmp_path, monkeypatch):
    monkeypatch.chdir(doubling_model(tmp_path / "suite" / "m.onnx").parent)
    command("record", "m.onnx", "-o", ".", "--cases", 1)
    with pytest.raises(InputError, match="would overwrite it"):
        command("record", doubling_model(tmp_path / "m.onnx", (1, 3)), "-o", ".")
    command("record", doubling_model(tmp_path / "other.onnx"), "-o", ".", "--cases", 1)
    assert (tmp_path / "suite" / "m.onnx").exists() and verify(".")


def test_external_data_cuts_and_layers(tmp_path):
    nodes = [node("Neg", ["w"], ["v"]), node("Abs", ["x"], ["a"]), node("Mul", ["a", "v"], ["b/ä:0"])]
    nodes += [node("Neg", ["b/ä:0"], ["b_ä_0"]), node("Exp", ["b_ä_0"], ["y"])]
    storage = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    model, suite = (
        save_onnx(tmp_path / "m.onnx", nodes, {"x": ("n", 3)}, ["y"], {"w": RAMP[0]}, **storage),
        tmp_path / "s",
    )
    command("record", model, "-o", suite, "--input", "a=5x3", "--output", "b_ä_0", "--layers", "--cases", 2)
    assert read_toml(suite / "suite.toml") == {"model": "m.onnx", "inputs": ["a"], "outputs": ["b_ä_0"]}
    names = json.loads((suite / "case1/layers/names.json").read_text())
    assert names == {"000_b___0.npy": "b/ä:0", "001_b___0.npy": "b_ä_0"}
    assert np.array_equal(arrays(suite, "layers/000_b___0"), np.array(arrays(suite, "input_0")) * -RAMP[0])
    command("record", model, "-o", suite)  # with the cuts that suite.toml has
    assert read_suite(suite).record.outputs == ("b_ä_0",) and not (suite / "case0/layers").exists() and verify(suite)
    assert arrays(suite, "input_0")[0].shape == (5, 3)
    flip(suite / "w.bin")
    assert "w.bin has changed" in verify(suite)[0].message


def test_a_layer_that_is_no_array_is_left_out(tmp_path):
    nodes = [node("Neg", ["x"], ["a"]), node("Cast", ["a"], ["text"], to=8), node("Cast", ["text"], ["y"], to=1)]
    model = save_onnx(tmp_path / "m.onnx", nodes, {"x": (3,)}, ["y"])
    output = command("record", model, "-o", tmp_path / "s", "--layers")
    assert "no array for 1 layer(s), such as 'text'" in output and "cannot generate code" in output
    assert len(arrays(tmp_path / "s", "layers/001_y")) == 4


def test_warns_of_weak_and_of_infinite_outputs(tmp_path):
    nodes = [node("Add", ["x", "w"], ["logits"]), node("Softmax", ["logits"], ["y"])]
    model = save_onnx(tmp_path / "m.onnx", nodes, {"x": (1, 3)}, ["y"], {"w": np.float32([50, 0, 0])})
    output = command("record", model, "-o", tmp_path / "s")
    assert "4 weak case(s)" in output and "--output y --output logits" in output
    output = command("record", model, "-o", tmp_path / "s", "--output", "logits", "--special", "inf")
    assert "weak case" not in output and "in 2 case(s), first in case1, output 'logits' expects NaN" in output


def test_seeded_cases_are_drawn_again_and_given_ones_only_warned_of(tmp_path):
    """Above 0, the sine of so large a number is all rounding."""
    nodes = [node("Relu", ["x"], ["a"]), node("Mul", ["a", "w"], ["b"]), node("Sin", ["b"], ["c"])]
    nodes += [node("Add", ["c", "x"], ["y"])]
    model = save_onnx(tmp_path / "m.onnx", nodes, {"x": (1,)}, ["y"], {"w": np.float32(2**30)})
    assert "rounding alone" not in command("record", model, "-o", tmp_path / "s", "--cases", 16, "--range", "-1:0.3")
    assert np.max(arrays(tmp_path / "s", "input_0")) < 0
    np.save(tmp_path / "x.npy", np.float32([0.3]))
    assert "rounding alone" in command("record", model, tmp_path / "x.npy", "-o", tmp_path / "s")


@pytest.mark.parametrize("name", ["tflite_kws_int8", "tflite_mnist_lstm_fp32"])
def test_real_models(corpus, tmp_path, name):
    command("record", corpus / name / "model.tflite", "-o", tmp_path, "--layers")
    assert verify(tmp_path)
    last = max((tmp_path / "case3/layers").glob("*.npy"))
    assert np.array_equal(np.load(last), np.load(tmp_path / "case3/output_0.npy"))
