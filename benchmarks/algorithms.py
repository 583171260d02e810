"""Sorts, scatters, Fourier transforms, suppression and forests on one thread, beside ONNX Runtime.

python -m benchmarks.algorithms [PART...]; with every part, it writes its table into docs/performance.md.
"""

import math
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import crosskern
from benchmarks.forests import forest
from benchmarks.language import ROOT, peer
from benchmarks.pages import fill, table
from crosskern.timing.turns import take_turns, time_turn
from tests.support.models import node, normal, save_onnx

RANDOM = np.random.default_rng(0)
SECONDS = 2  # for each comparison


def one_node(path, op, inputs, constants, outputs=("y",), **attributes):
    return save_onnx(path, [node(op, [*inputs, *constants], outputs, **attributes)], inputs, outputs, constants), inputs


def top(k, count, path, scale):
    count *= scale
    title = f"TopK: {k:,} of {count:,}" if k else f"Sort: {count:,} values"
    return title, *one_node(path, "TopK", {"x": normal(1, count)}, {"k": [k or count]}, ("y", "places"))


def scatter(rows, width, count, reduction, path, scale):
    rows, count = rows * scale, count * scale
    places = RANDOM.permutation(rows)[:count] if reduction == "none" else RANDOM.integers(0, rows, count)
    inputs = {"x": normal(rows, width), "places": places[:, None], "new": normal(count, width, seed=1)}
    title = f"ScatterND, {'replacing' if reduction == 'none' else 'adding'}: {count:,} into {rows:,} rows of {width}"
    return title, *one_node(path, "ScatterND", inputs, {}, reduction=reduction)


def stft(length, path, scale):
    constants = {"step": 160, "window": np.hanning(length).astype("f4"), "length": length}
    title = f"STFT: {scale} s at 16 kHz, frames of {length}"
    return title, *one_node(path, "STFT", {"x": normal(1, 16000 * scale, 1) / length}, constants)


def suppression(classes, least, path, scale):
    """Boxes crowd round objects, and few scores are high, as in a detector."""
    count = 8400 * scale
    objects = np.hstack([RANDOM.uniform(0, 640, (100, 2)), RANDOM.uniform(20, 120, (100, 2))])
    boxes = RANDOM.choice(objects, count) + RANDOM.normal(0, 6, (count, 4))
    inputs = {"boxes": boxes[None].astype("f4"), "scores": RANDOM.random((1, classes, count), "f4") ** (4 * classes)}
    constants = {"most": [300], "overlap": np.float32([0.5]), "least": np.float32([least])}
    title = f"NonMaxSuppression: {count:,} boxes, {classes} class{'es' if classes > 1 else ''}"
    return title, *one_node(path, "NonMaxSuppression", inputs, constants, center_point_box=1)


def trees(rows, grows, path, scale):
    """What grows is the number of rows, or that of the nodes."""
    depth, rows = (8, rows * scale) if grows == "rows" else (8 + math.ceil(math.log2(scale)), rows)
    model, inputs = forest(500, depth, rows)
    onnx.save(model, path)
    return f"Forest: 500 trees of depth {depth}, {rows:,} row{'s' if rows > 1 else ''}", path, inputs


PARTS = {
    "top": [partial(top, 5, 30_000), partial(top, 300, 8400)],
    "sort": [partial(top, 0, 10_000)],
    "scatter": [partial(scatter, 4096, 64, 1000, "none"), partial(scatter, 10_000, 1, 10_000, "add")],
    "stft": [partial(stft, 512), partial(stft, 400)],
    "suppression": [partial(suppression, 80, 0.25), partial(suppression, 1, 0.01)],
    "forest": [partial(trees, 1, "nodes"), partial(trees, 100, "rows")],
}


class Peer:
    def __init__(self, path, names):
        self._session, self._names = peer(path), names

    def run(self, *arrays):
        return self._session.run(None, dict(zip(self._names, arrays, strict=True)))


def measure(title, path, inputs):
    sides, arrays = (crosskern.compile(path), Peer(path, [*inputs])), [*inputs.values()]
    for actual, expected in zip(*(side.run(*arrays) for side in sides), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)
    ours, theirs = map(np.median, take_turns([partial(time_turn, side, arrays, 1) for side in sides], SECONDS))
    print(row := [title, f"{ours * 1e6:,.0f}", f"{theirs * 1e6:,.0f}", f"{theirs / ours:.2f}"], flush=True)
    return row


def main(names):
    with tempfile.TemporaryDirectory() as folder:
        cases = [(case, scale) for name in names or PARTS for case in PARTS[name] for scale in (1, 10)]
        rows = [measure(*case(Path(folder, f"{n}.onnx"), scale)) for n, (case, scale) in enumerate(cases)]
    if not names:
        header = ["Operator", "crosskern, µs", "ONNX Runtime, µs", "Ratio"]
        fill(ROOT / "docs/performance.md", {"algorithms": table(header, rows)})


if __name__ == "__main__":
    main(sys.argv[1:])
