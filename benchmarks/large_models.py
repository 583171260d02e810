"""The time and peak memory of `generate` and `build`, for models of 100 MB in several forms."""

import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

from benchmarks.pages import fill, table

FORMS = {
    "ONNX, one matrix": ".onnx",
    "ONNX, one matrix, external data": ".onnx",
    "ONNX, convolutions with batch norm": ".onnx",
    "Keras, ResNet50": ".keras",
    "TFLite, ResNet50": ".tflite",
    "PyTorch, transformer encoder": ".pt2",
}


def write(form, path):
    if path.suffix == ".onnx":
        write_onnx(form, path)
    elif path.suffix == ".pt2":
        import torch

        from tests.support.torch_models import encoder, export

        export(encoder(512, 8, 8), [torch.ones(1, 64, 512)], path)
    else:
        from tests.support.applications import converted, seeded

        model = seeded("ResNet50", 224, 2)
        model.save(path) if path.suffix == ".keras" else path.write_bytes(converted(model, "float32"))


def write_onnx(form, path):
    import numpy as np

    from tests.support.models import node, save_onnx

    random = np.random.default_rng(0)
    if "one matrix" in form:
        nodes, shape = [node("Gemm", ["x0", "w"], ["y"], transB=1)], [1, 5001]
        constants = {"w": random.random((5001, 5001), np.float32)}
    else:
        nodes, shape, constants = [], [1, 240, 14, 14], {}
        for n in range(49):
            constants[f"w{n}"] = random.random((240, 240, 3, 3), np.float32)
            constants[f"s{n}"] = random.random(240, np.float32)
            nodes += [
                node("Conv", [f"x{n}", f"w{n}"], [f"c{n}"], pads=[1] * 4),
                node("BatchNormalization", [f"c{n}", *[f"s{n}"] * 4], [f"b{n}"]),
                node("Relu", [f"b{n}"], [f"x{n + 1}"]),
            ]
    save_onnx(path, nodes, {"x0": shape}, nodes[-1].output, constants, save_as_external_data="external" in form)


def measure(*arguments):
    """Seconds, and the bytes of the largest process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "crosskern", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"crosskern {arguments[0]} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def main():
    rows = []
    for form, suffix in FORMS.items():
        with tempfile.TemporaryDirectory() as folder:
            model, project = Path(folder, f"model{suffix}"), Path(folder, "project")
            # A child inherits its parent's peak, so this process stays small.
            writer = get_context("spawn").Process(target=write, args=(form, model))
            writer.start()
            writer.join()
            size = sum(path.stat().st_size for path in model.parent.iterdir())
            seconds, peaks = zip(measure("generate", model, "-o", project), measure("build", project), strict=True)
            rows.append([form, f"{size / 1e6:.0f}", f"{sum(seconds):.1f}", f"{max(peaks) / size:.1f}"])
    print(text := table(["Model", "MB", "Seconds", "Peak memory, in times its size"], rows))
    fill(Path(__file__).parents[1] / "docs/performance.md", {"large": text})


if __name__ == "__main__":
    main()
