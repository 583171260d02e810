"""templates/dlk/npy.h against NumPy, on damaged files and under the sanitisers."""

import random

import numpy as np
import pytest

from tests.support.damage import damaged
from tests.support.models import RAMP, ROOT, run

PROGRAM = """
#include "npy.h"
int main(int count, char** paths) {
  for (int i = 1; i < count; ++i) {
    npy::Array array;
    if (npy::read(paths[i], array)) printf("refused");
    else for (float value : array.values) printf("%.9g ", value);
    puts("");
  }
}
"""


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_are_refused_or_read_as_numpy_reads_them(tmp_path):
    (tmp_path / "read.cpp").write_text(PROGRAM)
    flags = "-std=c++17", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"
    run("c++", *flags, f"-I{ROOT}/templates/dlk", "read.cpp", "-o", "read", cwd=tmp_path)
    paths = [tmp_path / f"{seed}.npy" for seed in range(1000)]
    for seed, path in enumerate(paths):
        np.save(path, np.asfortranarray(RAMP, ">f8") if seed % 2 else RAMP)
        path.write_bytes(damaged(path.read_bytes(), random.Random(seed)))
    lines, compared = run(tmp_path / "read", *paths, env={"ASAN_OPTIONS": "detect_leaks=0"}).splitlines(), 0
    for path, line in zip(paths, lines, strict=True):
        if line == "refused":
            continue
        try:
            expected = np.load(path).astype(np.float32).ravel()
        except Exception:  # it also checks the header's padding
            continue
        np.testing.assert_array_equal(np.array(line.split(), np.float32), expected, path.name)
        compared += 1
    assert compared > 100 and lines.count("refused") > 100
