"""Times `crosskern ops` on tables of many small rows, each from an empty build cache.

Run it from the project's root, as `python -m benchmarks.operator_tables [TARGET=ROWS]...`.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.tables import row, write_table

RUNS = ("torch:cpu=1000", "torch:cpu=10000", "x86-avx2=1000", "x86-avx2=10000")
F = "torch.nn.functional"


def make_row(number: int) -> dict[str, object]:
    """Shapes are random, so that few rows can share code."""
    m, n, k = (random.Random(f"{number} {axis}").randint(2, 40) for axis in "mnk")
    kinds = [
        *((f"torch.{name}", [(m, n)], {}) for name in ("abs", "exp", "tanh", "sigmoid")),
        *((f"torch.{name}", [(m, n), (n,)], {}) for name in ("add", "mul", "maximum", "Tensor.sub_")),
        *((f"torch.{name}", [(m, n)], {"dim": 1}) for name in ("sum", "amax", "softmax", "argmax")),
        ("torch.mm", [(m, k), (k, n)], {}),
        ("torch.cat", [((m, k), (m, n))], {"dim": 1}),
        (f"{F}.gelu", [(m, n)], {}),
        (f"{F}.linear", [(m, k), (n, k), (n,)], {}),
        (f"{F}.layer_norm", [(m, n + 2)], {"normalized_shape": [n + 2]}),
        (f"{F}.conv2d", [(1, 3, m + 1, 8), (n, 3, 3, 3)], {}),
        ("Relu", [(m, n)], {}),
        ("Transpose", [(m, n)], {}),
    ]
    operator, shapes, attributes = kinds[number % len(kinds)]
    return row(f"row{number}", operator, *shapes, attributes=attributes, absolute_precision=1e-4)


def measure(target: str, count: int) -> str:
    """Of the whole command, with one worker and two reports."""
    with tempfile.TemporaryDirectory() as folder:
        table = write_table(Path(folder, "cases.csv"), *map(make_row, range(count)))
        command = [sys.executable, "-m", "crosskern", "ops", table, "-t", target, "-o", "r.csv", "--junit", "r.xml"]
        environment = os.environ | {"CROSSKERN_CACHE": f"{folder}/cache"}
        started, before = time.perf_counter(), sum(os.times()[2:4])
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return f"{time.perf_counter() - started:6.1f} s {sum(os.times()[2:4]) - before:6.1f} s"


def main() -> None:
    print(f"{'target':12} {'rows':>6} {'wall':>8} {'CPU':>8}")
    for run in sys.argv[1:] or RUNS:
        target, _, count = run.partition("=")
        print(f"{target:12} {count:>6} {measure(target, int(count))}", flush=True)


if __name__ == "__main__":
    main()
