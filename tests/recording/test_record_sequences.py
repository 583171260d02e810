"""`crosskern record` for models that keep a state."""

import numpy as np
import pytest

from crosskern import InputError, verify
from tests.support.models import node, normal, run_onnxruntime, save_case, save_onnx
from tests.support.recording import arrays, command, contents
from tests.support.sequences import language_model
from tests.support.streams import frames, smoothed, smoother
from tests.support.tflite_cases import CASES, Draw
from tests.support.tflite_models import serialise

TIED = "--state", "s=next"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("frames.npy", frames())
    return smoother(tmp_path / "model.onnx", batch="N")


def steps(results):
    return [result.sequence and result.sequence.steps for result in results]


@pytest.mark.parametrize("x", [frames(), frames()[:, 0]], ids=["with batch", "without"])
def test_a_file_of_frames_is_one_stream(x, model, tmp_path):
    np.save("frames.npy", x)
    assert "a sequence of 60 step(s)" in command("record", model, "frames.npy", *TIED, "-o", "suite")
    (y,) = arrays(tmp_path / "suite", "output_0")
    np.testing.assert_allclose(y, smoothed(frames()), atol=1e-4)
    assert verify("suite", strict=True)


def test_each_stack_is_a_case_and_single_steps_make_one_together(model, tmp_path):
    (tmp_path / "video").mkdir()
    for n, frame in enumerate(frames(11)):
        np.save(f"video/{n}.npy", frame)
    np.save("short.npy", frames(7))
    command("record", model, "frames.npy", "video", "short.npy", *TIED, "-o", "suite")
    assert steps(verify("suite")) == [60, 11, 7]
    np.testing.assert_array_equal(arrays(tmp_path / "suite", "input_0")[1], frames(11))
    command("record", model, "frames.npy", "short.npy", "--steps", 9, "-o", "suite")
    assert steps(verify("suite")) == [9, 7]


def test_each_archive_of_steps_is_a_case(model):
    np.savez("long.npz", *frames(12))
    np.savez("short.npz", *frames(5))
    command("record", model, "x=long.npz", "short.npz", *TIED, "-o", "suite")
    assert steps(verify("suite")) == [12, 5]


def test_a_model_with_a_state_of_its_own_gets_sequences_unless_told(tmp_path):
    name, suite = "UNIDIRECTIONAL_SEQUENCE_LSTM", tmp_path / "suite"
    (model := tmp_path / "model.tflite").write_bytes(serialise([CASES[name][0](name, Draw(0, "int8"))]))
    assert "warning" not in command("record", model, "-o", suite)
    assert steps(results := verify(suite, ["native", "litert"], strict=True)) == [32] * 8 and results
    before = contents(suite)
    command("record", model, "-o", suite)
    assert contents(suite) == before
    output = command("record", model, "-o", suite, "--no-sequence")
    assert "has a state" in output and "Leave --no-sequence out" in output
    assert steps(results := verify(suite)) == [None] * 4 and results


def test_recording_again_leaves_the_users_own_case_what_it_was(model, tmp_path):
    command("record", model, *TIED, "--no-sequence", "--cases", 1, "-o", "suite")
    save_case(tmp_path / "suite/mine", [frames()[0]], [smoothed(frames())[0]])
    command("record", model, "--cases", 2, "-o", "suite")
    assert steps(results := verify("suite")) == [32, 32, None] and results


def test_a_state_that_is_not_tied_is_pointed_out(model):
    for flags in [], ["--sequence"]:
        assert "give --state s=next" in command("record", model, "x=frames.npy", *flags, "-o", f"suite{len(flags)}")


def test_a_state_that_changes_nothing_is_pointed_out(model, tmp_path):
    nodes = [node("Relu", ["x"], ["y"]), node("Add", ["x", "s"], ["next"])]
    save_onnx(model, nodes, {"x": (1, 8), "s": (1, 8)}, ["y", "next"])
    assert "say nothing of the state" in command("record", model, *TIED, "-o", "suite")


def test_a_state_need_not_show_in_the_very_last_step(model):
    save_onnx(
        model, [node("Mul", ["x", "s"], ["y"]), node("Neg", ["x"], ["next"])], {"x": (8,), "s": (8,)}, ["y", "next"]
    )
    np.save("frames.npy", normal(20, 8) * (np.arange(20) < 19)[:, None])
    assert "warning" not in command("record", model, "frames.npy", *TIED, "-o", "suite")


@pytest.mark.parametrize("flags", [[], ["--steps", 20]])
def test_random_numbers_in_the_state_do_not_pass_for_rounding(flags, model):
    nodes = [node("RandomUniformLike", ["x"], ["r"]), node("Add", ["s", "r"], ["next"]), node("Add", ["s", "x"], ["y"])]
    save_onnx(model, nodes, {"x": (1, 8), "s": (1, 8)}, ["y", "next"])
    with pytest.raises(InputError, match="the output 'y' is random"):
        command("record", model, *TIED, *flags, "-o", "suite")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", 61], "has 60 steps, not 61"),
        (["--cases", 2], r"1 sequence\(s\), not 2"),
        (["--steps", 3, "--no-sequence"], "drop one"),
    ],
)
def test_options_that_the_files_cannot_meet(flags, message, model):
    with pytest.raises(InputError, match=message):
        command("record", model, "frames.npy", *TIED, *flags, "-o", "suite")


def test_a_cache_grows_from_a_prompt_until_it_is_full(tmp_path):
    model, suite = language_model(tmp_path / "lm.onnx"), tmp_path / "suite"
    flags = "--dim", "tokens=1..12", "--dim", "past=0..20", "--state", "past.*=present.*", "--cases", 2, "-o", suite
    command("record", model, *flags, "--layers")
    ids, masks = ([*np.load(suite / f"case0/input_{n}.npz").values()] for n in (0, 1))
    assert [x.shape[1] for x in ids] == [12] + [1] * 8 and [x.shape[1] for x in masks] == [*range(12, 21)]
    empty = {f"past.{x}": np.zeros((1, 2, 0, 16), np.float32) for x in "kv"}
    whole = run_onnxruntime(model, {"input_ids": np.hstack(ids), "attention_mask": masks[-1], **empty})[0]
    np.testing.assert_allclose(np.hstack([*np.load(suite / "case0/output_0.npz").values()]), whole, atol=1e-4)
    assert steps(results := verify(suite, ["native", "onnxruntime"], strict=True)) == [9, 20] * 2 and results
    assert "agrees with the reference" in command("debug", suite)
    copies, again = sorted(suite.glob("case0/input_*")), tmp_path / "again"
    command("record", model, *copies, *flags[:6], "-o", again)
    assert (again / "case0/output_0.npz").read_bytes() == (suite / "case0/output_0.npz").read_bytes()
    with pytest.raises(InputError, match="step 9 of case0 makes the state's dimension 'past' 21"):
        command("record", model, *flags, "--steps", 10)


def test_a_chaotic_stream_ends_before_rounding_decides_it(model):
    nodes = [node("MatMul", ["s", "w"], ["a"]), node("Add", ["a", "x"], ["b"]), node("Tanh", ["b"], ["next"])]
    nodes.append(node("Neg", ["next"], ["y"]))
    save_onnx(model, nodes, {"x": (1, 64), "s": (1, 64)}, ["y", "next"], {"w": normal(64, 64)})
    assert "rounding errors grow" in command("record", model, *TIED, "-o", "suite")
    assert (results := verify("suite")) and all(2 < count < 32 for count in steps(results))
    assert "correct code may fail" in command("record", model, *TIED, "--steps", 100, "-o", "suite")


def test_labels_that_rounding_decides_are_pointed_out(model):
    nodes = [node("MatMul", ["s", "w"], ["a"]), node("Add", ["a", "x"], ["b"]), node("Tanh", ["b"], ["next"])]
    nodes.append(node("ArgMax", ["b"], ["y"], axis=1))
    save_onnx(model, nodes, {"x": (1, 64), "s": (1, 64)}, ["y", "next"], {"w": normal(64, 64)})
    output = command("record", model, *TIED, "--steps", 100, "--cases", 1, "-o", "suite")
    assert "rounding alone changes the labels in output 'y'" in output


def quantised(path, decay):
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("Mul", ["s", "decay"], ["b"]),
        node("Add", ["a", "b"], ["c"]),
        node("QuantizeLinear", ["c", "scale", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "scale", "zero"], ["next"]),
        node("MatMul", ["next", "w"], ["y"]),
    ]
    constants = {"w": normal(256, 256) / 16, "decay": np.float32(decay), "scale": np.float32(0.03), "zero": np.int8(0)}
    return save_onnx(path, nodes, {"x": (1, 256), "s": (1, 256)}, ["y", "next"], constants)


def test_flips_in_a_long_stream_raise_no_false_alarm_and_hide_no_wrong_update(model, tmp_path):
    command("record", quantised(model, 0.7317), *TIED, "--steps", 1500, "--cases", 1, "-o", "suite")
    (result,) = verify("suite")
    assert result.passed and result.warnings[0].startswith("loose:")
    quantised(tmp_path / "suite/model.onnx", 0.65)
    command("record", "--accept", "suite")
    assert verify("suite")[0].sequence.first_wrong_step == 1


@pytest.mark.parametrize("name", ["state", "extra"])
def test_a_state_gets_the_batch_of_the_other_inputs(name, tmp_path):
    """The model would broadcast any other."""
    nodes = [node("ReduceMean", ["x"], ["mean"]), node("Add", [name, "mean"], ["next"]), node("Neg", ["next"], ["y"])]
    model = save_onnx(tmp_path / "model.onnx", nodes, {"x": (None, None), name: (2, None, 5)}, ["y", "next"])
    for batch, flags in (1, []), (3, ["--input", "x=3x7"]):
        command("record", model, *flags, "--cases", 1, "-o", suite := tmp_path / f"suite{batch}")
        assert (arrays(suite, "input_0")[0].shape[0], arrays(suite, "input_1")[0].shape) == (batch, (2, batch, 5))
    for batch, flags in (1, []), (3, ["--input", f"{name}=2x3x5"]):
        command("record", model, *flags, "--state", f"{name}=next", "-o", suite := tmp_path / f"tied{batch}")
        assert f"{name} = [2, {batch}, 5]" in (suite / "suite.toml").read_text() and verify(suite)


def test_an_open_batch_beside_another_dynamic_axis(tmp_path):
    nodes = [node("Concat", ["x", "h"], ["y"], axis=1)]
    model = save_onnx(tmp_path / "model.onnx", nodes, {"x": ("batch", "samples"), "h": ("batch", 4)}, ["y"])
    command("record", model, "--dim", "batch=1..8", "-o", tmp_path / "suite")
    assert [len(x) for x in arrays(tmp_path / "suite", "input_0")][:2] == [8, 1] and verify(tmp_path / "suite")
