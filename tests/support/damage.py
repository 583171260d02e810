"""Seeded damage to files, and a process with caps on memory and time in which to read them.

`python -m tests.support.damage MODEL COUNT [SEED]` imports so many damaged copies, and stops at the first that is
neither imported nor refused.
"""

import faulthandler
import io
import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

_WORDS = (b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"\0\0\1\0", b"\1\0\0\0")
_VALUES = (None, -1, 0, 1, 2**31, 2**70, 0.5, True, "", "x", [], [0], [[]], {})


def damaged(data, rng):
    """A byte or a word is changed, or a part is lost or repeated."""
    at, length = rng.randrange(len(data)), rng.choice([1, 2, 8, 64])
    return rng.choice(
        [
            *[data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]] * 4,
            *[data[:at] + bytes([rng.choice(b'\0\1\2\x7f\x80\xff09"[,')]) + data[at + 1 :]] * 3,
            *[data[: at & ~3] + rng.choice(_WORDS) + data[(at & ~3) + 4 :]] * 2,
            data[:at],
            data[:at] + data[at + length :],
            data[: at + length] + data[at:],
        ]
    )


def _damaged_json(data, rng):
    """It still parses."""
    places, root = [], [json.loads(data)]
    containers = [root]
    for container in containers:
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            containers += [container[key]] * isinstance(container[key], dict | list)
    container, key = rng.choice(places)
    container[key] = rng.choice(_VALUES)
    return json.dumps(root[0]).encode()


def damaged_file(data, rng):
    """Mostly, an archive is packed again around the damage, or its checksums would hide what lies behind them."""
    if not data.startswith(b"PK\3\4") or rng.random() < 0.2:
        return damaged(data, rng)
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        (victim,) = rng.choices(old.namelist(), [member.file_size for member in old.infolist()])
        for name in old.namelist():
            harm = _damaged_json if name.endswith(".json") else damaged
            new.writestr(name, harm(old.read(name), rng) if name == victim else old.read(name))
    return buffer.getvalue()


def cap(seconds=30):
    """Past a gigabyte more, allocations fail. Past so many seconds of the processor's time, the process ends."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGESIZE")
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
        faulthandler.enable()
        faulthandler.register(signal.SIGPROF, chain=True)
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _main(model, count, seed="0"):
    from crosskern.errors import InputError
    from crosskern.importers import load_graph

    outcomes, model = Counter(), Path(model)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path((shutil.copytree if model.is_dir() else shutil.copyfile)(model, Path(folder, model.name)))
        files = {path: path.read_bytes() for path in sorted(copy.rglob("*")) or [copy] if path.is_file()}
        load_graph(copy, {})
        for n in range(int(seed), int(seed) + int(count)):
            rng = random.Random(n)
            (path,) = rng.choices(list(files), [len(data) ** 0.5 for data in files.values()])
            path.write_bytes(damaged_file(files[path], rng))
            print(f"seed {n}", file=sys.stderr, end="\r", flush=True)
            cap()
            try:
                load_graph(copy, {})
                outcomes["imported"] += 1
            except InputError as error:
                assert folder in str(error), error
                outcomes["refused"] += 1
            path.write_bytes(files[path])
    print(json.dumps(outcomes))


if __name__ == "__main__":
    _main(*sys.argv[1:])
