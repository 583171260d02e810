"""Text and speech models on one thread, beside ONNX Runtime. The models come from Hugging Face.

python -m benchmarks.language [PART...]; with every part, it writes its tables into docs/performance.md.
"""

import subprocess
import sys
import tempfile
import time
import wave
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import crosskern
from benchmarks import language_files
from benchmarks.large_models import measure
from benchmarks.pages import fill, table
from crosskern.timing.turns import pinned, take_turns
from tests.support.models import node, normal, save_case, save_onnx

ROOT = Path(__file__).parents[1]
MODELS = ROOT / "out/language"
STATE = {"past.*": "present.*"}
SECONDS = 4  # for each comparison


def peer(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def written(write, *names):
    paths = [MODELS / name for name in names]
    if not all(path.exists() for path in paths):
        MODELS.mkdir(parents=True, exist_ok=True)
        in_child(write, *paths)
    return paths


def tokenizer_of(model):
    from tokenizers import Tokenizer  # only `make bench-language` installs it

    return Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(*sides):
    """Each gives seconds, or several. Returns the medians of alternating turns, after one to warm up."""
    with pinned(1):
        for side in sides:
            side()
        return [np.median(turns, axis=0) for turns in take_turns(sides, SECONDS)]


def row(title, ours, theirs):
    print(cells := [title, f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}"], flush=True)
    return cells


def minilm(rows, facts):
    paths = [hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx") for file in ("model", "model_quantized")]
    for title, path in zip(("float", "quantised"), paths, strict=True):
        ours, theirs = crosskern.compile(path, dims={"batch_size": (1, 1), "sequence_length": (1, 256)}), peer(path)
        for length in 1, 8, 32, 128, 256:
            ids = np.random.default_rng(length).integers(1000, 30000, (1, length))
            feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            sides = lambda: ours.run(*feed.values()), lambda: theirs.run(None, feed)  # noqa: B023
            # Quantised codes flip at the least change, so each side is measured by its distance from the float model.
            exact = peer(paths[0]).run(None, feed)[0]
            a, b = (np.linalg.norm(side()[0] - exact) / np.linalg.norm(exact) for side in sides)
            assert a < 1.1 * b + 1e-5
            times = race(*(lambda side=side: np.median([timed(side) for _ in range(3)]) for side in sides))
            rows.append(row(f"MiniLM, {title}, {length} token{'s' * (length > 1)}", *times))


class Cached:
    """ONNX Runtime with the interface of a network that keeps its cache."""

    def __init__(self, path):
        self._session = peer(path)
        inputs = self._session.get_inputs()
        self._names = [x.name for x in inputs if not x.name.startswith("past.")]
        shapes = {x.name: [0 if n == "past" else n for n in x.shape] for x in inputs if x.name not in self._names}
        self._empty = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}

    def reset(self):
        self._cache = self._empty

    def run(self, *arrays):
        logits, *cache = self._session.run(None, dict(zip(self._names, arrays, strict=True)) | self._cache)
        self._cache = dict(zip(self._empty, cache, strict=True))
        return [logits]


def greedy(network, prompt, count, others, tokens):
    """Returns the seconds for the prompt and for a further token. `others` gives the other inputs for a length."""
    network.reset()
    tokens[:], seconds, ids = [], [], prompt
    for _ in range(count + 1):
        arrays = np.array([ids]), *others(len(prompt) + len(tokens))
        seconds.append(timed(lambda: tokens.append(int(network.run(*arrays)[0][0, -1].argmax()))))  # noqa: B023
        ids = tokens[-1:]
    return seconds[0], np.mean(seconds[1:])


def reading(size):
    """Gives a timer of NumPy's quickest way to read so many bytes once."""
    words = np.ones((size // 4096, 1024), np.float32)
    ways = words.view(np.uint32).max, lambda: words @ words[0]
    return lambda: min(np.median([timed(read) for _ in range(9)]) for read in ways)


def smollm2(rows, facts):
    (path,) = written(language_files.write_smollm2, "smollm2.onnx")
    dims = {"tokens": (1, 128), "past": (0, 1024)}
    with tempfile.TemporaryDirectory() as folder:
        flags = *(f"--dim={name}={low}..{high}" for name, (low, high) in dims.items()), "--state=past.*=present.*"
        _, peak = measure("generate", path, "-o", folder, *flags)
        measure("build", folder)
        library, size = max(x.stat().st_size for x in Path(folder).rglob("*.so")), path.stat().st_size
    tokenizer = tokenizer_of(language_files.SMOLLM2)
    prompt, tokens = tokenizer.encode((ROOT / "docs/architecture.md").read_text()).ids[:128], ([], [])
    networks = crosskern.compile(path, dims=dims, state=STATE), Cached(path)

    def turn(side):
        return lambda: greedy(networks[side], prompt, 64, lambda total: [np.ones((1, total), np.int64)], tokens[side])

    ours, theirs, read = race(turn(0), turn(1), reading(library))
    assert tokens[0] == tokens[1]
    rows += row("SmolLM2, a prompt of 128", ours[0], theirs[0]), row("SmolLM2, a further token", ours[1], theirs[1])
    speed = library / read
    facts["SmolLM2's library, in times its model file"] = f"{library / size:.2f} of {size / 1e6:.0f} MB"
    facts["The peak memory of its `generate`"] = f"{peak / 1e6:.0f} MB"
    facts["A token's reading of that library, as a share of the memory's bandwidth"] = (
        f"{library / ours[1] / speed:.0%} of {speed / 1e9:.0f} GB/s"
    )


def spoken(path):
    """Returns the features of a sentence that eSpeak reads."""
    from transformers import WhisperFeatureExtractor

    text = "The kernel computes the right numbers on every processor, and it does so without any heap."
    subprocess.run(["espeak-ng", "-s", "140", "-w", path, text], check=True)
    with wave.open(str(path)) as file:
        samples, rate = np.frombuffer(file.readframes(-1), np.int16) / 2**15, file.getframerate()
    samples = np.interp(np.arange(0, len(samples), rate / 16000), np.arange(len(samples)), samples)
    return WhisperFeatureExtractor()(samples, sampling_rate=16000, return_tensors="np").input_features


def whisper(rows, facts):
    encoder, decoder = written(language_files.write_whisper, "whisper_encoder.onnx", "whisper_decoder.onnx")
    tokenizer = tokenizer_of(language_files.WHISPER)
    prompt = [tokenizer.token_to_id(f"<|{x}|>") for x in ("startoftranscript", "en", "transcribe", "notimestamps")]
    features, session, tokens = spoken(MODELS / "speech.wav"), peer(encoder), ([], [])
    encoders = crosskern.compile(encoder).run, lambda x: session.run(None, {"features": x})
    decoders = crosskern.compile(decoder, dims={"tokens": (1, 4), "past": (0, 448)}, state=STATE), Cached(decoder)

    def turn(side):
        audio = []
        encoding = timed(lambda: audio.extend(encoders[side](features)))
        first, further = greedy(decoders[side], prompt, 19, lambda _: audio, tokens[side])
        return encoding, further, encoding + first + 19 * further

    ours, theirs = race(lambda: turn(0), lambda: turn(1))
    assert tokens[0] == tokens[1]
    print(tokenizer.decode(tokens[0]))
    titles = "Whisper's encoder", "Whisper's decoder, a token", "Whisper, a sentence of 20 tokens"
    rows += map(row, titles, ours, theirs)


def debugging(rows, facts):
    encoder, _ = written(language_files.write_whisper, "whisper_encoder.onnx", "whisper_decoder.onnx")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        save_case(Path(folder, "case0"), [x := normal(1, 80, 3000)], in_child(encoded, encoder, x))
        Path(folder, "model.onnx").symlink_to(encoder)
        figures = []
        for command in "verify", "debug":
            patch.setenv("CROSSKERN_CACHE", str(Path(folder, f".{command}")))
            figures.append(measure(command, folder))
    (seconds, peak), (debug_seconds, debug_peak) = figures
    facts["`debug` on Whisper's encoder, in times `verify`'s time"] = (
        f"{debug_seconds / seconds:.1f} of {seconds:.0f} s"
    )
    facts["The same for memory"] = f"{debug_peak / peak:.1f} of {peak / 1e6:.0f} MB"


def encoded(encoder, features):
    return peer(encoder).run(None, {"features": features})


def lstm(rows, facts):
    weights, sizes = {"w": normal(1, 256, 32) / 8, "r": normal(1, 256, 64) / 8}, []
    for steps in 100, 100_000:
        with tempfile.TemporaryDirectory() as folder:
            layer = node("LSTM", ["x", "w", "r"], ["y"], hidden_size=64)
            path = save_onnx(Path(folder, "lstm.onnx"), [layer], {"x": (steps, 1, 32)}, ["y"], weights)
            measure("generate", path, "-o", project := Path(folder, "project"))
            sizes.append(sum(x.stat().st_size for x in project.rglob("*.cpp")))
            ours, theirs, x = crosskern.compile(path), peer(path), normal(steps, 1, 32)
        sides = lambda: ours.run(x), lambda: theirs.run(None, {"x": x})  # noqa: B023
        assert np.allclose(*(side() for side in sides), atol=1e-4)
        rows.append(row(f"An LSTM of {steps:,} steps", *race(*(lambda side=side: timed(side) for side in sides))))
    facts["Bytes of C++ for an LSTM of 100 steps, and of 100,000"] = " and ".join(f"{size:,}" for size in sizes)


def in_child(function, *arguments):
    """A child inherits its parent's peak of memory, so whatever is large has a process of its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def results(part):
    part(rows := [], facts := {})
    print(*facts.items(), sep="\n")
    return rows, list(facts.items())


def main():
    parts = {part.__name__: part for part in (minilm, smollm2, whisper, debugging, lstm)}
    found = [in_child(results, parts[name]) for name in sys.argv[1:] or parts]
    rows, facts = ([line for pair in found for line in pair[side]] for side in (0, 1))
    if not sys.argv[1:]:
        speeds = table(["Model", "crosskern, ms", "ONNX Runtime, ms", "Ratio"], rows)
        fill(ROOT / "docs/performance.md", {"language": f"{speeds}\n{table(['Measure', 'Result'], facts)}"})


if __name__ == "__main__":
    main()
