"""Saves Keras models, and compares the importer and the evaluator with Keras itself."""

import numpy as np
import pytest

from crosskern.arrays import TensorInfo
from crosskern.importers import load_graph, read_model
from crosskern.ir.evaluate import evaluate, evaluate_from
from crosskern.runtimes.base import RuntimeRequest
from crosskern.runtimes.host import load_runtime
from crosskern.runtimes.registry import reference_for
from tests.support.graphs import assert_matches
from tests.support.slow import slow

BOTH_FORMATS = (".keras", ".h5")
QUIET = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
# Keras 2 takes seconds to build a model with many layers.
slow_in_keras_2 = pytest.mark.parametrize("keras", ["keras", pytest.param("tf_keras", marks=slow)], indirect=True)


def seeded(model):
    """Vectors are positive, as variances must be, and no two are alike."""
    rng = np.random.default_rng(0)
    model.set_weights(
        [rng.uniform(0.2, 1, w.shape) if w.ndim < 2 else rng.normal(0, 0.4, w.shape) for w in model.get_weights()]
    )
    types = [getattr(x.dtype, "name", x.dtype) for x in model.inputs]
    values = [rng.uniform(-3, 3, (2, *x.shape[1:])) for x in model.inputs]
    return [
        x.astype(dtype if "float" in dtype else "int64").astype(dtype) for x, dtype in zip(values, types, strict=True)
    ]


def called(model, arrays):
    results = model(arrays if len(arrays) > 1 else arrays[0], training=False)
    return list(map(np.asarray, results if isinstance(results, list | tuple) else [results]))


def imported(model, path, arrays):
    model.save(str(path))
    return load_graph(path, {name: x.shape for name, x in zip(read_model(path).inputs, arrays, strict=True)})


def assert_all_match(graph, results, expected, label=""):
    for port, actual, wanted in zip(graph.outputs, results, expected, strict=True):
        assert_matches(np.asarray(actual), wanted, f"{port.name} {label}")


def check(model, folder, suffixes=BOTH_FORMATS, arrays=None):
    drawn = seeded(model)
    expected = called(model, arrays := arrays or drawn)
    for suffix in suffixes:
        graph = imported(model, folder / f"m{suffix}", arrays)
        assert_all_match(graph, evaluate(graph, arrays), expected, suffix)
    return arrays


def runs(graph, steps):
    """Yields the outputs for each list of inputs in turn, with the state kept between them."""
    state = {x.node: x.initial for x in graph.states}
    for arrays in steps:
        given = {port.node: array for port, array in zip(graph.inputs, arrays, strict=True)}
        values = evaluate_from(given | state, graph.results)
        state = dict(zip(state, values[len(graph.outputs) :], strict=True))
        yield values[: len(graph.outputs)]


def reference(path, arrays, outputs=()):
    """The model in the runtime that `-t tensorflow` uses."""
    model = read_model(path)
    inputs = tuple(TensorInfo(name, x.dtype, x.shape) for name, x in zip(model.inputs, arrays, strict=True))
    request = RuntimeRequest(model=model.path, inputs=inputs, outputs=tuple(outputs or model.outputs), options={})
    return load_runtime(reference_for(model.path), request)
