"""Times `crosskern verify` on suites of many cases, here and over SSH to an OpenSSH server on loopback.

Run it from the project's root, as `python -m benchmarks.many_cases`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from crosskern.network import one_target
from tests.support.lab import Lab

SUITE = Path(__file__).parents[1] / "examples/digits_cnn"
COUNTS = (1, 1_000, 3_000, 10_000)


def make_suite(folder: Path, count: int) -> Path:
    folder.mkdir()
    shutil.copy(SUITE / "model.onnx", folder)
    for number in range(count):
        shutil.copytree(SUITE / "one", folder / f"case{number}")
    return folder


def measure(lab: Lab, *arguments: object) -> str:
    """Of the whole command, with both reports."""
    command = [sys.executable, "-m", "crosskern", "verify", "--junit", "r.xml", "--json", "r.json"]
    environment = os.environ | {"HOME": str(lab.folder)}
    started = time.perf_counter()
    process = subprocess.Popen(
        [*command, *map(str, arguments)],
        cwd=lab.folder,
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("verify failed")
    return f"{time.perf_counter() - started:5.1f} s {usage.ru_maxrss / 1024:4.0f} MB"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, closing(Lab(Path(folder) / "lab")) as lab:
        lab.enter("board", lab.board(), [one_target("native").name])
        measure(lab, SUITE, "--board", "board")  # builds and uploads
        print(f"{'cases':>6}  {'here':15}  over SSH")
        for count in COUNTS:
            suite = make_suite(Path(folder) / str(count), count)
            print(f"{count:6}  {measure(lab, suite)}  {measure(lab, suite, '--board', 'board')}")


if __name__ == "__main__":
    main()
