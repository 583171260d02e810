"""Writes a suite whose model has both operators of plugin.py: `python make_suite.py FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import onnx

MODEL = """
<ir_version: 10, opset_import: ["" : 19, "com.example" : 1]>
loudness (float[2, 64] x) => (float[2, 64] levels, int32[2] peaks) {
    centred = Tanh(x)
    shaped = com.example.Snake <alpha = 0.5> (centred)
    levels, peaks = com.example.Envelope <decay = 0.875> (shaped)
}
"""


def expected(x):
    """The network as it was designed, in float64. The plug-in has no part in this, so it is checked too."""
    centred = np.tanh(x.astype(np.float64))
    sizes = np.abs(centred + 1 - np.cos(centred))
    ages = np.arange(64)[:, None] - np.arange(64)
    levels = np.where(ages >= 0, sizes[:, None, :] * 0.875**ages, 0).max(axis=2)
    return levels.astype(np.float32), (levels == sizes).sum(axis=1, dtype=np.int32)


folder = Path(sys.argv[1])
for seed in range(2):
    case = folder / f"case{seed}"
    case.mkdir(parents=True, exist_ok=True)
    x = np.random.default_rng(seed).standard_normal((2, 64), np.float32)
    np.save(case / "input_0.npy", x)
    for n, y in enumerate(expected(x)):
        np.save(case / f"output_{n}.npy", y)
onnx.save(onnx.parser.parse_model(MODEL), folder / "model.onnx")
