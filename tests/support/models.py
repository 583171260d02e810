"""ONNX models and suites for tests, and the command line."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support.forks import Forks

ROOT = Path(__file__).parents[2]
_FORKS = {module: Forks(module) for module in ("crosskern", "pytest")}
node = helper.make_node


def missing(reason):
    """Of something that `make setup` provides."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def save_onnx(path, nodes, inputs, outputs, constants=None, opset=19, **options):
    """`inputs` has, by name, an array or the shape of a float32 tensor."""

    def declare(name, given):
        if isinstance(given, np.ndarray):
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(given.dtype), given.shape)
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, given)

    graph = helper.make_graph(
        nodes,
        "test",
        [declare(*item) for item in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # ext4 waits for the disk when a file is overwritten
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), path, **options)
    return path


def run_onnxruntime(path, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1  # a quantised LSTM finds a scale for each thread's share of the batch
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options).run(None, feeds)


def save_case(folder, inputs, outputs):
    folder.mkdir(parents=True, exist_ok=True)
    for role, arrays in (("input", inputs), ("output", outputs)):
        for n, array in enumerate(arrays):
            np.save(folder / f"{role}_{n}.npy", array)


def normal(*shape, dtype=np.float32, seed=0):
    """Values from the standard normal distribution. `seed` may be a generator to draw from."""
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


RAMP = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)


def doubling_model(path, shape=(2, 3)):
    return save_onnx(path, [node("Add", ["x", "x"], ["y"], "double")], {"x": shape}, ["y"])


def doubling_suite(folder, settings=None, error=0.0, shape=(2, 3)):
    doubling_model(folder / "model.onnx", shape)
    save_case(folder / "case0", [RAMP], [2 * RAMP + np.float32(error)])
    if settings is not None:
        (folder / "suite.toml").write_text(settings)
    return folder


def run(*command, status=0, **options):
    """The output, both streams together, of a command that must end with this status."""
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False, **options
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def run_module(module, *arguments, status=0, cwd=None, **options):
    """Runs `python -m` as a fork. Any further option of `subprocess.run`, such as `env`, gets a new interpreter."""
    if not options and (done := _FORKS[module].run(arguments, cwd)):
        assert done[0] == status, done[1]
        return done[1]
    return run(sys.executable, "-m", module, *arguments, status=status, cwd=cwd, **options)


def crosskern(*arguments, **options):
    output = run_module("crosskern", *arguments, **options)
    assert "Traceback" not in output
    return output
