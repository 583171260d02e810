"""The operators of detection, audio and recurrent networks, against LiteRT."""

import os
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from crosskern.errors import InputError
from crosskern.importers import load_graph
from crosskern.importers.tflite.operators import GENERAL, UNQUANTISED
from crosskern.ir.evaluate import evaluate, evaluate_from
from crosskern.network import build
from tests.support.graphs import Batch, assert_matches
from tests.support.models import crosskern
from tests.support.slow import slow_unless_native
from tests.support.tflite_cases import Draw, given
from tests.support.tflite_models import Op, Tensor, inputs_of, serialise
from tests.support.tflite_rare_cases import CASES, TRANSPOSE_BIAS, serialise_custom

SEEDS = int(os.environ.get("CROSSKERN_SEEDS", 1))
VARIANTS = [(name, kind) for name, (_, kinds) in CASES.items() for kind in kinds]


# This reference kernel leaves out the last channel of its window, unlike the default kernel and TensorFlow.
RESOLVERS = {"LOCAL_RESPONSE_NORMALIZATION": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES}
RESOLVERS[f"CUSTOM {TRANSPOSE_BIAS}"] = OpResolverType.AUTO  # only XNNPACK has it


def reference(name, content, arrays):
    """Two runs in a row."""
    resolver = RESOLVERS.get(name, OpResolverType.BUILTIN_REF)
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    for _ in range(2):
        for port, array in zip(interpreter.get_input_details(), arrays, strict=True):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        yield [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


def draw(name, kind, seed, folder):
    op = CASES[name][0](name, Draw([seed, zlib.crc32(f"{name} {kind}".encode())], kind))
    content = serialise_custom(op) if name.startswith("CUSTOM") else serialise([op])
    (folder / "model.tflite").write_bytes(content)
    arrays = [tensor.data for tensor in inputs_of([op])]
    return load_graph(folder / "model.tflite", {}), arrays, list(reference(name, content, arrays))


def test_every_operator_has_a_case():
    tested_apart = {"DENSIFY", "WHERE", "MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"}
    assert {*GENERAL, *UNQUANTISED} - set(CASES) == tested_apart


def test_where(tmp_path):
    mask = np.random.default_rng(0).random((3, 5)) < 0.4
    (tmp_path / "m.tflite").write_bytes(content := serialise([Op("WHERE", [given(mask)], [Tensor("int64")])]))
    assert_matches(*evaluate(load_graph(tmp_path / "m.tflite", {}), [mask]), *next(reference("", content, [mask])))


@pytest.mark.parametrize(("name", "kind"), VARIANTS)
def test_the_evaluator(name, kind, tmp_path):
    for seed in range(3 * SEEDS):
        graph, arrays, runs = draw(name, kind, seed, tmp_path)
        feeds = {port.node: array for port, array in zip(graph.inputs, arrays, strict=True)}
        states = [state.initial for state in graph.states]
        for expected in runs:
            results = evaluate_from(
                feeds | dict(zip([s.node for s in graph.states], states, strict=True)), graph.results
            )
            for actual, wanted in zip(results[: len(graph.outputs)], expected, strict=True):
                assert_matches(actual, wanted, f"seed {seed}")
            states = results[len(graph.outputs) :]


def test_generated_code(target, tmp_path):
    slow_unless_native(target)
    batch, states, later = Batch(), (), []
    for name, kind in dict(VARIANTS).items():
        graph, arrays, (first, second) = draw(name, kind, 0, tmp_path)
        batch.include(graph, arrays, first, name)
        states, later = states + graph.states, later + second
    with build(replace(batch.graph, states=states), target).start() as runner:
        for expected in (batch.expected.values(), later):
            for port, actual, wanted in zip(batch.outputs, runner.run(*batch.arrays), expected, strict=True):
                assert_matches(actual, wanted, port.name)


def test_mediapipes_transposed_convolution(tmp_path):
    name, model = f"CUSTOM {TRANSPOSE_BIAS}", tmp_path / "model.tflite"
    draw(name, "float32", 0, tmp_path)
    record = "record", model, "-o", tmp_path / "suite"
    mend = "--runner-option", "litert:kernels=xnnpack"
    assert " ".join(mend) in crosskern(*record, status=2)
    crosskern(*record, *mend)
    assert "none:" not in crosskern("bench", tmp_path / "suite", "--seconds", 0)

    op = CASES[name][0](name, Draw(0, "float32"))
    model.write_bytes(serialise_custom(replace(op, options=struct.pack("<3i", 1, 7, 7))))
    with pytest.raises(InputError, match="strides divide"):
        load_graph(model, {})


def test_litert_refuses_without_a_traceback(tmp_path):
    op = CASES[f"CUSTOM {TRANSPOSE_BIAS}"][0]("", Draw(0, "float32"))
    (tmp_path / "model.tflite").write_bytes(serialise_custom(replace(op, name="Frobnicate")))
    assert "Frobnicate" in crosskern("record", tmp_path / "model.tflite", "-o", tmp_path / "suite", status=2)
