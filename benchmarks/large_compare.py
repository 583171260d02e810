"""Times the comparison of two mapped files of 1 GB beside numpy.isclose, and measures its memory.

Run it as `python benchmarks/large_compare.py [MEGABYTES]`. numpy.isclose needs about four times that much memory.
"""

import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

from crosskern.compare.overrides import overrides
from crosskern.compare.standalone import compare_nested

SHAPE = (256, 16)  # of a row
ROUNDS = 3


def write(folder: Path, megabytes: int) -> tuple[Path, Path]:
    """The actual values differ in their last bits, as those of a correct build do."""
    paths, random = (folder / "actual.npy", folder / "expected.npy"), np.random.default_rng(0)
    actual, expected = (np.lib.format.open_memmap(p, "w+", np.float32, (megabytes, 64, *SHAPE)) for p in paths)
    for n in range(megabytes):
        expected[n] = random.standard_normal(expected.shape[1:], np.float32)
        actual[n] = expected[n] * (1 + 1e-6 * random.random(expected.shape[1:], np.float32))
    return paths


def seconds(work: Callable[[], object]) -> float:
    """Of the processor, which other programs disturb less than they do the clock."""
    started = time.process_time()
    work()
    return time.process_time() - started


def measure(title: str, actual: Path, expected: Path) -> None:
    def ours() -> object:
        return compare_nested(actual, expected, overrides(), None)

    def theirs() -> object:
        return np.isclose(np.load(actual, mmap_mode="r"), np.load(expected, mmap_mode="r"), 1e-4, 1e-4).mean()

    ratio = np.median([seconds(ours) / seconds(theirs) for _ in range(ROUNDS)])
    tracemalloc.start()
    ours()
    print(f"{title:16} {ratio:25.2f} {tracemalloc.get_traced_memory()[1] / 1e6:6.1f} MB")
    tracemalloc.stop()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        actual, expected = write(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 1024)
        print(f"{'':16} crosskern / numpy.isclose    memory")
        measure("right", actual, expected)
        values = np.load(actual, mmap_mode="r+")
        values[:, :, 7] += 1
        measure("one wrong slice", actual, expected)


if __name__ == "__main__":
    main()
