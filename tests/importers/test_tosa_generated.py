"""The importer on tests from Arm's generator, against Arm's reference model."""

import json
from dataclasses import replace

import numpy as np
import pytest

from crosskern.importers import convert, read_model, select
from crosskern.importers.tosa import CONVERTERS, InvalidGraph
from tests.support.graphs import Batch
from tests.support.slow import SLOW_TESTS, slow
from tests.support.tosa_generator import generate
from tests.support.tosa_graphs import _arms_tools, run_reference  # noqa: F401

# Most of the generator's time goes on listing the windows that it could try.
FEW_WINDOWS = [] if SLOW_TESTS else ["--conv-kernel", "3,2", "2,1,2", "--max-conv-dilation=1", "--max-pooling-kernel=2"]
PLAIN_DATA = ["--no-special-tests", "--fp-values-range=-2.0,2.0"]  # which one tolerance suits


def load(folder):
    test = json.loads((folder / "desc.json").read_text())
    model = read_model(folder / test["tosa_file"])
    arrays = {name: np.load(folder / file) for name, file in zip(test["ifm_name"], test["ifm_file"], strict=True)}
    return model, convert(select(model, outputs=test["ofm_name"]), {}), [arrays[name] for name in model.inputs]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Loops are left out: theirs take the trip count as an input."""
    root, count = tmp_path_factory.mktemp("tosa"), 5 if SLOW_TESTS else 2
    folders = generate(root, count, operators="(?!while_loop).*", extents=[2, 7], arguments=FEW_WINDOWS + PLAIN_DATA)
    return [(folder, *load(folder), run_reference(folder)) for folder in folders]


def batch_of(samples):
    batch = Batch()
    for folder, _, graph, arrays, expected in samples:
        inputs = tuple(replace(port, name=f"{folder.name} {port.name}") for port in graph.inputs)
        batch.include(replace(graph, inputs=inputs), arrays, expected, folder.name)
    return batch


def test_every_operator_agrees_with_the_reference_model(samples):
    covered = {layer.op for _, model, *_ in samples for layer in model.layers}
    assert set(CONVERTERS) - covered <= {"VARIABLE_READ", "VARIABLE_WRITE", "WHILE_LOOP", "FFT2D", "RFFT2D"}
    batch_of(samples).check(None)


@slow
def test_generated_code_agrees_with_the_reference_model(samples, target):
    batch_of(samples).check(target)


def test_every_negative_test_is_refused_as_invalid(tmp_path):
    operators = ".*" if SLOW_TESTS else "add|avg_pool2d|c(lamp|oncat|ond_if_binary|onv2d)|fft2d|res.*|slice|while_loop"
    folders = generate(tmp_path, 24 if SLOW_TESTS else 12, "negative", operators, extents=[2, 7], arguments=FEW_WINDOWS)
    assert len(folders) > 100
    for folder in folders:
        with pytest.raises(InvalidGraph, match="is not valid TOSA"):
            read_model(folder / "test.tosa")
