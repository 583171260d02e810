"""Text to speech, with noise and a length that the model computes; and the verdicts on random outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import crosskern
from crosskern.errors import InputError, RejectedInput
from crosskern.importers import load_graph
from tests.debugging.test_debug import diagnose
from tests.importers.test_random import opened
from tests.support.models import normal, run_onnxruntime, save_case
from tests.support.recording import command
from tests.support.sequences import parsed
from tests.support.slow import slow

INPUTS = ("input", "input_lengths", "scales")
QUIET, NOISY = [0, 1, 0], [0.667, 1, 0.8]
DIMS = {"phonemes": (1, 20), "frames": (1, 100)}


def small_voice(path):
    """As in Piper: a table that is padded or cropped to the text, noisy durations, and noisy frames."""
    text = """voice (int64[1, phonemes] input, float[3] scales) => (float[1, 1, samples] sound) {
        noise_scale, length_scale, noise_w = Split<num_outputs=3>(scales)
        shape = Shape(input)  count = Gather(shape, second)  more = Sub(count, five)
        pads = Concat<axis=0>(more, first, more, first)  padded = Pad(relative, pads)
        near = Slice(padded, first, count)  embedded = Gather(table, input)  text = Add(embedded, near)
        square = Mul(count, count)  twice = Add(square, square)  skewed = Sub(twice, count)
        ones = ConstantOfShape<value=float[1] {0.001}>(skewed)  bias = ReduceSum(ones)
        logs = MatMul(text, timing)  ["jitter"] jitter = RandomNormalLike(logs)  scaled = Mul(jitter, noise_w)
        varied = Sum(logs, scaled, bias)  lengths = Exp(varied)  slowed = Mul(lengths, length_scale)
        durations = Ceil(slowed)  total = ReduceSum<keepdims=0>(durations)  ["frames"] frames = Cast<to=7>(total)
        ["times"] times = Range(zero, frames, one)
        ends = CumSum(durations, one)  starts = Sub(ends, durations)  moments = Cast<to=1>(times)
        is_begun = GreaterOrEqual(moments, starts)  is_on = Less(moments, ends)  is_now = And(is_begun, is_on)
        path = Cast<to=1>(is_now)  channels = Transpose<perm=[0, 2, 1]>(text)  means = MatMul(channels, path)
        noise = RandomNormalLike(means)  breath = Mul(noise, noise_scale)  latent = Add(means, breath)
        wave = ConvTranspose<strides=[4]>(latent, filter)  sound = Tanh(wave)
    }"""
    weights = {"relative": (9, 8), "table": (10, 8), "timing": (8, 1), "filter": (8, 1, 4)}
    weights = {name: normal(*shape, seed=n) / 3 for n, (name, shape) in enumerate(weights.items())}
    return parsed(path, text, **weights, first=[0], second=[1], five=[5], zero=0, one=1)


def add_case(model, name, ids, scales, inputs=("input", "scales")):
    given = dict(zip(INPUTS, (np.array([ids]), np.array([len(ids)]), np.float32(scales)), strict=True))
    feeds = {name: given[name] for name in inputs}
    save_case(model.parent / name, feeds.values(), run_onnxruntime(model, feeds))
    return [*feeds.values()]


def write_dims(folder, dims):
    lines = (f'"{name}" = {[*bounds]}\n' for name, bounds in dims.items())
    (folder / "suite.toml").write_text("".join(("[dims]\n", *lines)))


def check_noise(network, inputs):
    """Returns the sound of a first run."""
    (first,), (second,) = network.run(*inputs), network.run(*inputs)
    network.reset()
    assert np.array_equal(network.run(*inputs)[0], first) and np.array_equal(network.run(*inputs)[0], second)
    assert np.isfinite(first).all() and np.abs(first[..., :40] - second[..., :40]).max() > 0
    return first


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    model = small_voice(tmp_path_factory.mktemp("voice") / "model.onnx")
    for name, count, scales in (("short", 2, QUIET), ("long", 20, QUIET), ("noisy", 12, NOISY), ("wrong", 5, QUIET)):
        add_case(model, name, np.arange(count) % 10, scales)
    np.save(wrong := model.parent / "wrong/output_0.npy", np.load(wrong) + np.float32(0.01))
    write_dims(model.parent, DIMS)
    return model.parent


def test_a_voice_passes_without_noise_and_only_noise_is_blamed_on_chance(suite):
    results = {result.case: result for result in crosskern.verify(suite)}
    assert {case: x.exit_status for case, x in results.items()} == {"short": 0, "long": 0, "noisy": 1, "wrong": 1}
    assert "random numbers change the output 'sound'" in results["noisy"].message
    assert not results["wrong"].message


def test_debug_blames_no_kernel_for_noise(suite):
    noisy, quiet = diagnose(suite, cases=["noisy", "long"])
    assert (quiet.verdict, noisy.verdict) == ("agrees", "expected differs")
    assert "change 2 tensor(s), from RandomNormalLike 'jitter' on" in quiet.notes[-1]
    assert "Set the scale of the noise to zero" in noisy.notes[-1]


def test_noise_differs_between_runs_and_a_length_beyond_its_bounds_is_rejected(suite):
    ids = np.arange(12)[None] % 10
    with crosskern.compile(suite / "model.onnx", dims=DIMS) as network:
        check_noise(network, [ids, np.float32(NOISY)])
        with pytest.raises(RejectedInput, match="the dimension 'frames' is not within 1 to 100"):
            network.run(ids, np.float32([0, 50, 0]))


@slow
def test_bench_does_not_compare_noise(suite):
    dims = "--dim=phonemes=1..20", "--dim=frames=1..100"
    text = command("bench", suite / "model.onnx", *dims, "--seconds=0.01")
    assert "the outputs are not checked: random numbers change 'sound'" in text


def test_the_refusal_names_the_layer_to_bound(suite):
    with pytest.raises(InputError, match=r"'times' .Range.: its range must be .* with --dim frames=1\.\.MAX"):
        load_graph(suite / "model.onnx", {"input": (1, 7)})
    with pytest.raises(InputError, match="the dimension 'jitter' needs a layer that gives one integer"):
        opened(suite / "model.onnx", **DIMS, jitter=(1, 9))


def test_record_refuses_random_outputs(suite, tmp_path):
    arguments = "record", suite / "model.onnx", "-o", tmp_path / "suite", "--dim=phonemes=1..20", "--dim=frames=1..100"
    with pytest.raises(InputError, match=r"the output 'sound' is random: .* Set the scale of the noise to zero"):
        command(*arguments, "--bind", "scales=0.667,1,0")
    assert not (tmp_path / "suite/case0").exists()
    assert "arning" not in command(*arguments, "--bind", "scales=0,1,0")


@slow
def test_piper(tmp_path):
    from huggingface_hub import hf_hub_download

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model = shutil.copyfile(hf_hub_download("rhasspy/piper-voices", name), tmp_path / "model.onnx")
    config = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{name}.json")).read_text("utf-8"))
    dims = {"batch_size": (1, 1), "phonemes": (1, 256), "/ReduceMax": (1, 1000)}
    write_dims(tmp_path, dims)
    for n, text in enumerate(("", "heloʊ wɜld.", "ðə kwik braun fɑks dʒʌmps oʊvɚ ðə leizi dɑɡ.")):  # noqa: RUF001
        ids = [1, 0, *(number for sound in text for number in (*config["phoneme_id_map"][sound], 0)), 2]
        inputs = add_case(model, f"case{n}", ids, QUIET, INPUTS)
    assert [result.outcome for result in crosskern.verify(tmp_path)] == ["passed"] * 3

    inputs[2] = np.float32([config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")])
    with crosskern.compile(model, dims=dims) as network:
        sound = check_noise(network, inputs)
    (theirs,) = run_onnxruntime(model, dict(zip(INPUTS, inputs, strict=True)))
    assert 0.7 < sound.size / theirs.size < 1.4 and 0.5 < sound.std() / theirs.std() < 2
