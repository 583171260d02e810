"""The tests that come with onnx, through compiled C++, many to a binary."""

import tempfile
import warnings
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from crosskern import InputError
from crosskern.importers import Binder, convert, read_model, select
from crosskern.ir.graph import Graph, side_by_side
from crosskern.network import build
from crosskern.sensitivity.chance import spreads
from tests.support.models import ROOT

# Later releases of onnx have dropped these sets, so `make setup` takes them from an earlier one.
PYTORCH_SETS = ROOT / ".venv/onnx-tests"
# The names of the node tests that must pass. `make conformance-list` rewrites it.
PASSING = ROOT / "tests/importers/onnx_passing.txt"
_NODES_IN_A_BUILD = 4000


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list
    outputs: list
    rtol: float = 1e-3
    atol: float = 1e-7


@dataclass(frozen=True)
class Outcome:
    case: Case
    graph: Graph | None  # None if it is refused
    fault: str = ""  # why it is refused, or what is wrong
    actual: tuple = ()


def _value(x):
    if isinstance(x, onnx.TensorProto):
        return onnx.numpy_helper.to_array(x)
    return x if x is None or isinstance(x, list) else np.asarray(x)


@cache
def node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        tests = load_model_tests(kind="node")
        tests = tests if tests[0].model else collect_testcases(None)  # older releases load files
    cases = [
        Case(test.name, test.model, *([*map(_value, side)] for side in test.data_sets[0]), test.rtol, test.atol)
        for test in tests
    ]
    return sorted(cases, key=lambda case: case.name)  # so that like tests share functions


def stored_tests(folder):
    def arrays(test, role):
        return [_value(onnx.load_tensor(path)) for path in sorted(test.glob(f"test_data_set_0/{role}_?.pb"))]

    tests = sorted(Path(folder).glob("test_*"))
    return [Case(t.name, onnx.load(t / "model.onnx"), arrays(t, "input"), arrays(t, "output")) for t in tests]


def _graph(selection, inputs):
    if all(isinstance(x, np.ndarray) for x in inputs):
        return Binder(selection).convert(inputs)
    return convert(selection, {})  # a sequence or an absent optional has no shape to give


def imported(cases):
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            (path := Path(folder, f"{case.name}.onnx")).write_bytes(case.model.SerializeToString())
            try:
                graph = _graph(select(read_model(path)), case.inputs)
            except InputError as error:
                yield Outcome(case, None, str(error))
                continue
            is_random = spreads(graph, case.inputs, {port.name: port.node for port in graph.outputs})
            yield Outcome(case, None, "it expects NumPy's random numbers") if is_random else Outcome(case, graph)


def outcomes(cases, target):
    batch, size = [], 0
    for outcome in imported(cases):
        if not outcome.graph:
            yield outcome
            continue
        batch.append(outcome)
        if (size := size + sum(not node.is_static for node in outcome.graph.nodes)) > _NODES_IN_A_BUILD:
            yield from _run(batch, target)
            batch, size = [], 0
    yield from _run(batch, target) if batch else ()


def _run(batch, target):
    graphs = [outcome.graph for outcome in batch]
    graph = side_by_side(graphs)
    with build(graph, target).start() as runner:
        results = iter(runner.run(*(x for outcome in batch for x in outcome.case.inputs)))
    for outcome in batch:
        actual = tuple(next(results) for _ in outcome.graph.outputs)
        yield replace(outcome, fault=mismatch(outcome.case, actual), actual=actual)


def mismatch(case, actual):
    """By onnx's own judge."""
    try:
        Runner.assert_similar_outputs(case.outputs, actual, case.rtol, case.atol)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


def is_wrong(outcome):
    """The inverse DFT's tests expect the rounding noise of NumPy's float32 FFT, 2e-7, where the value is 0.

    Where they miss that, they count as not passed, and are held to the same tolerance around a float64 FFT.
    """
    case = outcome.case
    if outcome.graph and outcome.fault and case.name.startswith("test_dft_inverse"):
        exact = np.fft.ifft(case.inputs[0].astype(float) @ [1, 1j], axis=1)
        return bool(
            mismatch(replace(case, outputs=[np.stack([exact.real, exact.imag], -1, dtype="f")]), outcome.actual)
        )
    return bool(outcome.graph and outcome.fault)


def write_passing():
    """Lists the node tests that the importer accepts. A wrong result is never allowed, so each of them must pass."""
    names = [outcome.case.name for outcome in imported(node_tests()) if outcome.graph]
    PASSING.write_text("".join(f"{line}\n" for line in (f"onnx {onnx.__version__}", *names)))


def read_passing():
    release, *names = PASSING.read_text().splitlines()
    assert release == f"onnx {onnx.__version__}", f"the list is for {release}; run `make setup` to install that"
    return set(names)


if __name__ == "__main__":
    write_passing()
