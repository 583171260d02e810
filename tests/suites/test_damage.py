"""Seeded damage to what our own readers take. Each is read or refused, and raises nothing else."""

import gzip
import random
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from crosskern import EnvironmentFailure, InputError
from crosskern.arrays import read_archive, read_array
from crosskern.optables.table import read_table
from crosskern.suites.suite import read_suite
from crosskern.suites.tarball import TarballCase
from tests.suites.test_tarballs import GOOD, tar
from tests.support.damage import damaged
from tests.support.models import RAMP, ROOT, doubling_suite
from tests.support.slow import SLOW_TESTS

pytestmark = pytest.mark.filterwarnings("ignore")  # NumPy's and Python's, about the damaged text
COUNT = 5000 if SLOW_TESTS else 300
SETTINGS = b"""model = "model.onnx"
outputs = ["y"]
[tolerance]
rtol = 1e-3
method = "close"
[tolerance.targets.generic.outputs.y]
atol = 2
[matrix]
threads = [1, 2]
[expected_failure.all]
reason = "why"
cases = ["case[0-9]"]
when = { fuse_qdq = false }
"""


def survives(path, whole, read, pack=bytes):
    """Returns what was read of the copies that were not refused."""
    path.write_bytes(pack(whole))
    read(path)
    results = []
    for seed in range(COUNT):
        path.write_bytes(pack(damaged(whole, random.Random(seed))))
        with suppress(InputError):
            results.append(read(path))
    assert len(results) < COUNT
    return results


def test_settings(tmp_path):
    survives(doubling_suite(tmp_path) / "suite.toml", SETTINGS, lambda _: read_suite(tmp_path).model)


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 5000, "a = " + "{a = " * 5000, "threads = " + "9" * 5000, 'model = "a\\u0000.onnx"'],
    ids=["lists", "tables", "digits", "null"],
)
def test_outlandish_settings(text, tmp_path):
    with pytest.raises(InputError, match=r"suite\.toml"):
        read_suite(doubling_suite(tmp_path, text))


def test_case_tables(tmp_path):
    lines = (ROOT / "examples/operators/cases.csv").read_bytes().splitlines(keepends=True)
    survives(tmp_path / "cases.csv", b"".join(lines[:6]), read_table)


def test_arrays(tmp_path):
    np.save(path := tmp_path / "a.npy", RAMP)
    survives(path, path.read_bytes(), read_array)
    np.savez_compressed(path := tmp_path / "a.npz", RAMP)
    survives(path, path.read_bytes(), read_archive)


def test_an_archive_that_would_fill_the_disk_is_not_unpacked(tmp_path, monkeypatch):
    np.savez_compressed(path := tmp_path / "a.npz", np.zeros(2**20, np.uint8))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2**20))
    with pytest.raises(EnvironmentFailure, match="has less room"):
        read_archive(path)
    monkeypatch.setattr("crosskern.arrays.MAX_UNPACKED", 2**20)
    with pytest.raises(InputError, match="unpacks to more than"):
        read_archive(path)


def test_tarballs(tmp_path):
    def read(path):
        return TarballCase(path).read("output", ["y"], False)[0]

    results = survives(tmp_path / "set.tar.gz", gzip.compress(tar(GOOD), mtime=0), read)
    assert all(np.array_equal(result, 2 * RAMP) for result in results)  # gzip's checksum is heeded
    survives(tmp_path / "set.tar.gz", tar(GOOD)[:3072], read, gzip.compress)
