"""Random single-operator models against LiteRT's reference kernels. Integer results must be identical."""

import os
import zlib
from dataclasses import replace

import pytest

from crosskern.importers import load_graph
from crosskern.importers.tflite.operators import PLAIN, QUANTISED
from crosskern.ir.evaluate import evaluate
from crosskern.network import build
from tests.support.graphs import Batch, assert_matches
from tests.support.slow import slow_unless_native
from tests.support.tflite_cases import CASES, CODES, Draw
from tests.support.tflite_models import inputs_of, run_reference, serialise

SEEDS = int(os.environ.get("CROSSKERN_SEEDS", 1))
VARIANTS = [(name, kind) for name, (_, kinds) in CASES.items() for kind in kinds]


def draw(name, kind, seed, folder):
    """A graph, its inputs, and what the reference makes of them."""
    op = CASES[name][0](name, Draw([seed, zlib.crc32(f"{name} {kind}".encode())], kind))
    content, arrays = serialise([op]), [tensor.data for tensor in inputs_of([op])]
    (path := folder / f"{name}-{seed}.tflite").write_bytes(content)
    return load_graph(path, {}), arrays, run_reference(content, arrays)[0]


def test_every_operator_has_a_case():
    assert {name for name, kind in VARIANTS if kind in CODES} == set(QUANTISED)
    assert {name for name, kind in VARIANTS if kind == "float32"} == set(PLAIN)


@pytest.mark.parametrize(("name", "kind"), VARIANTS)
def test_the_evaluator(name, kind, tmp_path):
    for seed in range((30 if kind in CODES else 10) * SEEDS):
        graph, arrays, expected = draw(name, kind, seed, tmp_path)
        for actual, wanted in zip(evaluate(graph, arrays), expected, strict=True):
            assert_matches(actual, wanted, f"seed {seed}")


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("kind", [*CODES, "hybrid"])
def test_generated_code(kind, seed, target, tmp_path):
    if kind != "int8":
        slow_unless_native(target)
    batch, states = Batch(), ()
    for name in (name for name, (_, kinds) in CASES.items() if kind in kinds):
        graph, arrays, expected = draw(name, kind, seed, tmp_path)
        batch.include(graph, arrays, expected, name)
        states += graph.states
    with build(replace(batch.graph, states=states), target).start() as runner:
        for n, actual in enumerate(runner.run(*batch.arrays)):
            assert_matches(actual, batch.expected[n], batch.outputs[n].name)
