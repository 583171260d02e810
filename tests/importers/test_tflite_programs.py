"""TFLite models with subgraphs, complex numbers and sparse constants, against LiteRT's reference kernels."""

import os
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from crosskern.errors import InputError
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from crosskern.network import build, one_target
from tests.support.graphs import Batch, assert_matches
from tests.support.slow import slow, slow_unless_native
from tests.support.tflite_cases import Draw
from tests.support.tflite_models import Op, Tensor, fixed, given, inputs_of, run_reference, serialise
from tests.support.tflite_rare_cases import (
    bidirectional_lstm,
    floats,
    joined,
    packed,
    post_process,
    rnn,
    serialise_custom,
)


def load(content, folder):
    (folder / "model.tflite").write_bytes(content)
    return load_graph(folder / "model.tflite", {})


def matrix():
    return Tensor("float32", (4, 3))


def unary(name):
    x, y = matrix(), matrix()
    return [Op(name, [x], [y])], [x], [y]


def loop(function="TANH", limit=None, body=2):
    """Writes a function of each row into the next."""

    def state():
        return [Tensor("int32", (1,)), Tensor("int32", (1,)), matrix()]

    main, tested, before, after, more = state(), state(), state(), state(), Tensor("bool", (1,))
    x, row, new, here, there = (
        matrix(),
        *(Tensor("float32", (1, 3)) for _ in range(2)),
        *(Tensor("int32", (2,)) for _ in range(2)),
    )
    step = [
        Op("CONCATENATION", [before[0], fixed([0])], [here], ("Concatenation", {})),
        Op("SLICE", [before[2], here, fixed([1, 3])], [row]),
        Op(function, [row], [new]),
        Op("ADD", [before[0], fixed([1])], [after[0]], ("Add", {})),
        Op("CONCATENATION", [after[0], fixed([0])], [there], ("Concatenation", {})),
        Op("DYNAMIC_UPDATE_SLICE", [before[2], new, there], [after[2]]),
    ]
    run = Op(
        "WHILE",
        [fixed([0]), limit or fixed([3]), x],
        main,
        ("While", {"condSubgraphIndex": 1, "bodySubgraphIndex": body}),
    )
    return joined(
        ([run], [x, *[limit] * bool(limit)], main[2:]),
        ([Op("LESS", tested[:2], [more])], tested, [more]),
        (step, before, [after[0], before[1], after[2]]),
    )


def branch(threshold):
    x, y, top, truth = matrix(), matrix(), Tensor("float32"), Tensor("bool")
    ops = [
        Op("REDUCE_MAX", [x, fixed([0, 1])], [top], ("Reducer", {})),
        Op("LESS", [top, fixed(threshold, "float32")], [truth]),
        Op(
            "IF",
            [truth if threshold else fixed(False, "bool"), x],
            [y],
            ("If", {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2}),
        ),
    ]
    return joined((ops, [x], [y]), unary("SIN"), unary("ABS"))


def composite():
    model = joined(unary("STABLEHLO_COMPOSITE"), unary("COS"))
    (op,) = model.subgraphs[0].operators
    op.builtinOptions2Type, op.builtinOptions2 = (
        schema.BuiltinOptions2.StableHLOCompositeOptions,
        schema.StableHLOCompositeOptionsT(),
    )
    vars(op.builtinOptions2).update(name="a.b", decompositionSubgraphIndex=1, compositeAttributes=[0, 0, 1])
    return model


def spectrum(lengths):
    x, wide, flat, parts = Tensor("float32", (2, 3, 10)), Tensor("complex64"), Tensor("complex64"), floats(3)
    ops = [Op("RFFT2D", [x, fixed(lengths)], [wide]), Op("RESHAPE", [wide, fixed([-1, 2])], [flat])]
    ops += [Op(name, [flat], [y]) for name, y in zip(("REAL", "IMAG", "COMPLEX_ABS"), parts, strict=True)]
    return joined((ops, [x], parts))


def sparse(block):
    """Three blocks of a matrix that is four blocks high and three wide."""
    shape, values = (4 * block[0], 3 * block[1]), np.arange(1, 3 * block[0] * block[1] + 1)
    stored, dense, x, y = replace(fixed(values, "float32"), shape=shape), *(Tensor("float32", shape) for _ in range(3))
    model = joined(([Op("DENSIFY", [stored], [dense]), Op("ADD", [x, dense], [y], ("Add", {}))], [x], [y]))
    columns = schema.DimensionMetadataT(schema.DimensionType.SPARSE_CSR)
    columns.arraySegmentsType, columns.arraySegments = (
        schema.SparseIndexVector.Uint8Vector,
        schema.Uint8VectorT([0, 2, 2, 3, 3]),
    )
    columns.arrayIndicesType, columns.arrayIndices = (
        schema.SparseIndexVector.Int32Vector,
        schema.Int32VectorT([0, 2, 1]),
    )
    blocked = [axis for axis in range(2) if block[axis] > 1]
    levels = [
        schema.DimensionMetadataT(denseSize=4),
        columns,
        *(schema.DimensionMetadataT(denseSize=block[a]) for a in blocked),
    ]
    (tensor,) = (tensor for tensor in model.subgraphs[0].tensors if tensor.buffer)
    tensor.sparsity = schema.SparsityParametersT(list(range(len(levels))), blocked, levels)
    return model


MODELS = {
    "loop": loop,
    "then": lambda: branch(9),
    "else": lambda: branch(-9),
    "constant branch": lambda: branch(0),
    "composite": composite,
    "padded spectrum": lambda: spectrum([4, 16]),
    "cropped spectrum": lambda: spectrum([1, 8]),
    **{f"sparse {block}": lambda block=block: sparse(block) for block in ((1, 1), (1, 4), (2, 3))},
}


def check(contents, target, folder):
    batch = Batch()
    for label, content in contents.items():
        graph = load(content, folder)
        arrays = [batch.values(port.node.shape) for port in graph.inputs]
        batch.include(graph, arrays, run_reference(content, arrays)[0], label)
    batch.check(target)


def test_generated_code(target, tmp_path):
    slow_unless_native(target)
    check({label: packed(make()) for label, make in MODELS.items()}, target, tmp_path)


@slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("target", ["x86-avx2"], indirect=True)
def test_what_the_converter_makes_of_recurrent_layers_and_spectrograms(target, tmp_path):
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    k, x = keras.layers, keras.Input((50, 40), batch_size=1)
    y = k.Bidirectional(k.LSTM(8, return_sequences=True))(k.GRU(32, return_sequences=True)(x))
    bands = tf.signal.linear_to_mel_weight_matrix(64, 257, 16000, 125.0, 7500.0)
    mel = tf.function(lambda wave: tf.math.log(tf.abs(tf.signal.stft(wave, 400, 160, 512)) @ bands + 0.001))
    converters = {
        "recurrent": tf.lite.TFLiteConverter.from_keras_model(keras.Model(x, y)),
        "mel": tf.lite.TFLiteConverter.from_concrete_functions(
            [mel.get_concrete_function(tf.TensorSpec([15600]))], mel
        ),
    }
    check({label: converter.convert() for label, converter in converters.items()}, target, tmp_path)


def test_a_quotient_of_codes_is_within_a_step_even_where_litert_shifts_too_far(tmp_path):
    codes = np.arange(-128, 128, dtype=np.int8)
    a, b = given(codes[:, None], scale=0.1), given(codes[None, codes != 0], scale=0.05)
    (actual,) = evaluate(
        load(serialise([Op("DIV", [a, b], [Tensor("int8", (), 4.0)], ("Div", {}))]), tmp_path), [a.data, b.data]
    )
    assert abs(actual - a.data / 2 / b.data).max() < 0.76


def test_places_after_the_last_detection_are_zero(tmp_path):
    op = post_process("", Draw(0, "float32"))
    op.options |= {
        "use_regular_nms": False,
        "nms_score_threshold": float(np.sort(op.inputs[1].data[..., -3:], None)[-1]),
    }
    *lists, count = evaluate(load(serialise_custom(op), tmp_path), [x.data for x in inputs_of([op])])
    assert count.tolist() == [1]
    assert [x[0, 1:].any() for x in lists] == [False] * 3


def test_a_loop_whose_trips_are_an_input(tmp_path):
    graph = load(content := packed(loop(limit=Tensor("int32", (1,)))), tmp_path)
    with build(graph, one_target("native")).start() as runner:
        for trips in (0, 1, 3):
            arrays = [Batch().values((4, 3)), np.int32([trips])]
            assert_matches(*runner.run(*arrays), *run_reference(content, arrays)[0])
        with pytest.raises(InputError, match="a slice does not fit an axis of 4"):
            runner.run(arrays[0], np.int32([2**30]))


def _assigning_loop():
    handle, y = Tensor("resource"), matrix()
    find = Op("VAR_HANDLE", [], [handle], ("VarHandle", {"container": "", "sharedName": "v"}))
    assign = [find, Op("ASSIGN_VARIABLE", [handle, fixed(np.ones((4, 3)), "float32")], [])]
    ops = [Op("CALL_ONCE", [], [], ("CallOnce", {"initSubgraphIndex": 1})), find, Op("READ_VARIABLE", [handle], [y])]
    return packed(joined((ops, [], [y]), *[(assign, [], [handle])] * 2))


def _with_options(op, **changes):
    op.options[1].update(changes)
    return serialise([op])


REFUSALS = {
    "UNIQUE: '.*' in '": lambda: packed(loop("UNIQUE")),
    "WHILE of a missing or recursive subgraph": lambda: packed(loop(body=0)),
    "loops or branches assign variables": _assigning_loop,
    "LiteRT mixes up the states": lambda: _with_options(
        bidirectional_lstm("BIDIRECTIONAL_SEQUENCE_LSTM", Draw(0, "float32")), timeMajor=False, mergeOutputs=True
    ),
    "its weights='int8'": lambda: serialise([rnn("BIDIRECTIONAL_SEQUENCE_RNN", Draw(0, "hybrid"))]),
    "CAST on complex64 tensors": lambda: serialise([Op("CAST", [given(np.float32([1]))], [Tensor("complex64")])]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(REFUSALS[message](), tmp_path)


@pytest.mark.parametrize("model", ["loop", "composite", "sparse (2, 3)", "detector"])
def test_damage_gives_nothing_but_an_input_error(model, tmp_path):
    sound = serialise_custom(post_process("", Draw(0, "uint8"))) if model == "detector" else packed(MODELS[model]())
    random = np.random.default_rng(0)
    for _ in range(50 * int(os.environ.get("CROSSKERN_SEEDS", 1))):
        damaged = np.frombuffer(sound, np.uint8).copy()
        damaged[random.integers(8, damaged.size, 2)] = random.choice([0, 1, 2, 9, 127, 255], 2)
        with suppress(InputError):
            load(damaged.tobytes(), tmp_path)
