"""A small streaming model, and what it gives, worked out in NumPy."""

import numpy as np

from tests.support.models import node, normal, save_case, save_onnx

WEIGHTS = normal(8, 8) / 4
SETTINGS = 'sequences = true\n[state]\ns = "next"\n'
SPIKE = 23  # the only step of `frames` in which the state reaches 20


def smoother(path, decay=0.9, limit=100.0, batch=1):
    """The output reads only the old state, so a wrong update shows a step later."""
    nodes = [
        node("MatMul", ["x", "w"], ["mixed"], "mix"),
        node("Sub", ["s", "mixed"], ["y"], "read"),
        node("Mul", ["s", "decay"], ["kept"], "forget"),
        node("Add", ["kept", "x"], ["sum"], "remember"),
        node("Min", ["sum", "limit"], ["next"], "cap"),
    ]
    constants = {"w": WEIGHTS, "decay": np.float32(decay), "limit": np.float32(limit)}
    return save_onnx(path, nodes, {"x": (batch, 8), "s": (batch, 8)}, ["y", "next"], constants)


def frames(count=60):
    x = normal(count, 1, 8, seed=1)
    x[SPIKE % count, 0, 3] = 50
    return x


def smoothed(x, decay=0.9):
    state, outputs = np.zeros((1, 8)), []
    for frame in x.astype(np.float64):
        outputs.append(state - frame @ WEIGHTS)
        state = np.minimum(state * np.float32(decay) + frame, 100)
    return np.array(outputs, np.float32)


def stream_suite(folder, **faults):
    """The expected values are those of the model without the faults."""
    smoother(folder / "model.onnx", **faults)
    save_case(folder / "case0", [frames()], [smoothed(frames())])
    (folder / "suite.toml").write_text(SETTINGS)
    return folder
