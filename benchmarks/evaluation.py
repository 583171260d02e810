"""Times `crosskern evaluate` on 10,000 samples, beside the model's own time and its build.

Run it from the project's root, as `python -m benchmarks.evaluation CORPUS`. It fails if the whole command takes more
than 1.2 times those two, or if its memory grows with the samples' size.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from crosskern.importers import Binder
from crosskern.network import build, one_generated_target
from crosskern.suites.model import select_model
from crosskern.suites.suite import read_suite

SUITES = ("onnx_magika", "tflite_vww_int8", "onnx_mnist")  # about a millisecond; large inputs; tiny
SAMPLES, FEWER, ROUNDS = 10_000, 1_000, 3
MOST_TIME, MOST_GROWTH = 1.2, 16  # as a ratio, and in MB from FEWER samples to SAMPLES
# A child inherits its parent's peak of memory, so a small process starts the one that is measured.
_LAUNCH = (
    "import os, sys; _, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0); "
    "print(usage.ru_maxrss); sys.exit(bool(status))"
)


def measure(cache: Path, *arguments: object) -> tuple[float, float]:
    """The seconds and the peak megabytes of a command."""
    command = [sys.executable, "-c", _LAUNCH, sys.executable, "-m", "crosskern", *map(str, arguments)]
    started = time.perf_counter()
    done = subprocess.run(command, env=os.environ | {"CROSSKERN_CACHE": str(cache)}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started, int(done.stdout.split()[-1]) / 1024


def save_samples(folder: Path, sample: np.ndarray, classes: int, count: int) -> list[object]:
    """Each is the sample with its values rotated. Returns the arguments that name the files."""
    data, labels = folder / f"x{count}.npy", folder / f"y{count}.npy"
    stack = np.lib.format.open_memmap(data, "w+", sample.dtype, (count, *sample.shape))
    for n in range(count):
        stack[n] = np.roll(sample, n)
    stack.flush()
    np.save(labels, np.arange(count) % classes)
    return [data, "--labels", labels, "--json", folder / "report.json"]


def compare(path: Path, folder: Path) -> bool:
    suite = read_suite(path)
    selection = select_model(suite)
    sample = suite.inputs(suite.cases[0], selection.inputs)[0][:1]
    np.save(one := folder / "one.npy", sample)
    with build(Binder(selection).convert([sample]), one_generated_target("native")).start() as runner:
        classes = runner.run(sample)[0].size
        fewer, whole = (save_samples(folder, sample, classes, count) for count in (FEWER, SAMPLES))
        rounds = []
        for n in range(ROUNDS):
            own, cache = float(runner.time(SAMPLES).sum()), folder / f"evaluate{n}"
            run = "run", suite.model, one, "-o", folder / "out"
            built, cold = measure(folder / f"run{n}", *run)[0], measure(cache, "evaluate", suite.model, *whole)[0]
            started, (warm, memory) = measure(cache, *run)[0], measure(cache, "evaluate", suite.model, *whole)
            rounds.append((own, built, cold, cold / (own + built), (warm - started) / own, memory))
    own, built, cold, ratio, running, memory = map(median, zip(*rounds, strict=True))
    less = measure(cache, "evaluate", suite.model, *fewer)[1]
    print(
        f"| {path.name} | {own:.2f} | {built:.2f} | {cold:.2f} | {ratio:.2f} | {running:.2f} "
        f"| {SAMPLES * sample.nbytes / 2**20:.0f} | {less:.0f} | {memory:.0f} |",
        flush=True,
    )
    return ratio <= MOST_TIME and memory - less <= MOST_GROWTH


def main() -> None:
    print("| Model | Own, s | Build, s | evaluate, s | Ratio | Running alone | Data, MB | 1,000, MB | 10,000, MB |")
    print("|---|" + "---:|" * 8)
    missed = []
    for name in sys.argv[2:] or SUITES:
        with tempfile.TemporaryDirectory() as folder:
            if not compare(Path(sys.argv[1], name), Path(folder)):
                missed.append(name)
    if missed:
        sys.exit(f"too slow or too large: {', '.join(missed)}")


if __name__ == "__main__":
    main()
