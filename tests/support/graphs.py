"""Small graphs with their inputs, built many to a binary."""

import numpy as np

from crosskern.errors import TooLarge
from crosskern.ir.evaluate import evaluate
from crosskern.ir.graph import Graph, Port, ancestry
from crosskern.network import build
from crosskern.ops.basic import constant, placeholder
from crosskern.options.switches import DEFAULTS


class Batch:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.inputs, self.arrays, self.outputs, self.expected = [], [], [], {}
        self.checks = []

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def between(self, low, high, count=None):
        return self.random.integers(low, high + 1, count).tolist()

    def values(self, shape, dtype="float32"):
        if np.dtype(dtype).kind == "f":
            return self.random.standard_normal(shape).astype(dtype)
        if dtype == "bool":
            return np.asarray(self.random.random(shape) < 0.5)
        return np.asarray(self.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))

    def feed(self, array, dtype=None):
        array = np.asarray(array, dtype)
        self.inputs.append(Port(f"x{len(self.inputs)}", placeholder(array.shape, array.dtype)))
        self.arrays.append(array)
        return self.inputs[-1].node

    def input(self, shape, dtype="float32"):
        return self.feed(self.values(shape, dtype))

    def constant(self, shape, dtype="float32"):
        return constant(self.values(shape, dtype))

    def output(self, node, label, expected=None):
        """Without `expected`, the NumPy evaluator is the oracle."""
        if expected is not None:
            self.expected[len(self.outputs)] = np.asarray(expected)
        self.outputs.append(Port(f"{len(self.outputs)}: {label}", node))

    def include(self, graph, arrays, expected, label):
        self.inputs += graph.inputs
        self.arrays += arrays
        self.checks += graph.checks
        for port, values in zip(graph.outputs, expected, strict=True):
            self.output(port.node, f"{label} {port.name}", values)

    @property
    def graph(self):
        return Graph(tuple(self.inputs), tuple(self.outputs), checks=tuple(self.checks))

    def run(self, target, options=DEFAULTS):
        try:
            built = build(self.graph, target, options)
        except TooLarge:
            if not (middle := len(self.outputs) // 2):
                raise
            halves = self._only(self.outputs[:middle]), self._only(self.outputs[middle:])
            return [array for half in halves for array in half.run(target, options)]
        with built.start() as runner:
            return runner.run(*self.arrays)

    def _only(self, outputs):
        part, needed = Batch(), set(ancestry(port.node for port in outputs))
        pairs = [(port, array) for port, array in zip(self.inputs, self.arrays, strict=True) if port.node in needed]
        part.outputs, part.inputs, part.arrays = outputs, [port for port, _ in pairs], [array for _, array in pairs]
        return part

    def check(self, target, rtol=1e-4, atol=1e-4, options=DEFAULTS):
        """Every value must be right. With no target, it is the evaluator that is checked."""
        evaluated = evaluate(self.graph, self.arrays)
        for n, actual in enumerate(self.run(target, options) if target else evaluated):
            expected = self.expected.get(n, evaluated[n]) if target else self.expected[n]
            assert_matches(actual, expected, self.outputs[n].name, rtol, atol)


def assert_matches(actual, expected, label="", rtol=1e-4, atol=1e-4):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=label)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=label)
