"""Recurrent layers with their states and masks, against Keras 3 and Keras 2."""

import numpy as np
import pytest

from crosskern import compile as compile_model
from crosskern.errors import InputError
from crosskern.importers import load_graph, read_model
from tests.support.graphs import assert_matches
from tests.support.keras_models import (
    BOTH_FORMATS,
    QUIET,
    assert_all_match,
    called,
    check,
    imported,
    reference,
    runs,
    seeded,
    slow_in_keras_2,
)
from tests.support.models import crosskern
from tests.support.slow import slow

pytestmark = QUIET


def flat(results):
    return [y for x in results for y in flat(x)] if isinstance(results, list | tuple) else [results]


def check_steps(model, folder, suffixes=BOTH_FORMATS):
    """Runs three steps from a fresh state. The model is saved after them, so a file must not bring that state along."""
    arrays = seeded(model)
    steps = [[x * factor for x in arrays] for factor in (1, -0.5, 0.3)]
    expected = [called(model, step) for step in steps]
    for suffix in suffixes:
        graph = imported(model, folder / f"m{suffix}", arrays)
        for number, (results, wanted) in enumerate(zip(runs(graph, steps), expected, strict=True)):
            assert_all_match(graph, results, wanted, f"{suffix}, step {number}")


def test_stateful_layers(keras, tmp_path):
    k, (x, h, film) = keras.layers, (keras.Input(shape, batch_size=2) for shape in ((3, 4), (2,), (2, 5, 4, 1)))
    on = {"stateful": True}
    outputs = [
        k.SimpleRNN(2, go_backwards=True, **on)(x),
        k.GRU(2, **on)(k.LSTM(3, return_sequences=True, **on)(x)),
        k.LSTM(2, return_state=True, **on)(x),
        k.LSTM(2, **on)(x, initial_state=[h, h * 2.0]),
        k.RNN(k.GRUCell(2), **on)(x),
        k.Bidirectional(k.LSTM(2, return_sequences=True, **on))(x),
        k.Bidirectional(k.GRU(2, return_state=True, **on), None)(x, initial_state=[h, h * 0.5]),
        k.ConvLSTM2D(2, (3, 2), strides=2, **on)(film),
    ]
    if keras.__name__ == "tf_keras":  # Keras 3 cannot keep the nested states of several cells
        outputs.append(k.RNN([k.LSTMCell(3), k.GRUCell(2)], **on)(x))
    check_steps(keras.Model([x, h, film], flat(outputs)), tmp_path)


@slow_in_keras_2
def test_shared_and_nested_stateful_layers(keras, tmp_path):
    """Each call continues from the one that Keras makes before it, which need not be the one written before it."""
    k, x = keras.layers, keras.Input((3, 2), batch_size=2)
    in_turn, side_by_side = (k.GRU(2, stateful=True, return_sequences=True) for _ in range(2))
    inner = keras.Sequential([keras.Input((3, 2), batch_size=2), k.LSTM(2, stateful=True, return_sequences=True)])
    first, second, third = side_by_side(x), side_by_side(x * 2.0), side_by_side(x - 1.0)
    outputs = [in_turn(in_turn(x)), first, k.Dense(2)(second), third, inner(x) + inner(x * 0.5)]
    check_steps(keras.Model(x, outputs), tmp_path)
    # Fewer outputs leave that order as it is.
    path, wanted, steps = tmp_path / "m.keras", [f"{side_by_side.name}#2"], [[np.ones((2, 3, 2), "float32")]] * 2
    graph, runtime = load_graph(path, {}, wanted), reference(path, steps[0], wanted)
    for results, step in zip(runs(graph, steps), steps, strict=True):
        assert_all_match(graph, results, runtime.run(*step))


def test_a_stateful_layer_that_models_share(tmp_path):
    import keras

    x, inner = (keras.Input((3, 2), batch_size=2) for _ in range(2))
    shared = keras.layers.GRU(2, stateful=True, return_sequences=True)
    check_steps(keras.Model(x, keras.Model(inner, shared(inner))(shared(x))), tmp_path, [".keras"])


@slow_in_keras_2
def test_cells_and_convolutions(keras, tmp_path):
    k, (x, h, film) = keras.layers, map(keras.Input, ((3, 4), (2,), (2, 5, 4, 1)))
    cells = [k.GRUCell(3, use_bias=False), k.SimpleRNNCell(3), k.GRUCell(3), k.LSTMCell(2)]
    frame = keras.Sequential([keras.Input((5, 4, 1)), k.Conv2D(2, 2), k.BatchNormalization(), k.Flatten(), k.Dense(2)])
    outputs = [
        k.RNN(cells, return_sequences=True, return_state=True, go_backwards=True)(x),
        k.Bidirectional(k.RNN(k.LSTMCell(2)))(x),
        k.Bidirectional(k.GRU(2), backward_layer=k.GRU(2, use_bias=False, go_backwards=True))(x),
        k.LSTMCell(2)(x[:, 0], [h, h + 1.0]),
        k.GRUCell(2)(x[:, 0], [h]),
        k.ConvLSTM2D(2, 3, padding="same", return_sequences=True, return_state=True, activation="relu")(film),
        k.ConvLSTM1D(2, 2, dilation_rate=2, go_backwards=True, use_bias=False)(film[:, :, :, 0]),
        k.TimeDistributed(frame)(film),
    ]
    check(keras.Model([x, h, film], flat(outputs)), tmp_path)


WORDS = np.int32([[3, 1, 0, 2, 0], [0, 0, 2, 1, 3]])


@slow_in_keras_2
def test_masks(keras, tmp_path):
    k, words, x, h = keras.layers, keras.Input((5,), dtype="int32"), keras.Input((5, 2)), keras.Input((2,))
    a, b = k.Embedding(4, 2, mask_zero=True)(words), k.Masking(-1.0)(x)
    kept = k.LayerNormalization()(k.TimeDistributed(k.Dense(3))(k.BatchNormalization()(k.Dropout(0.1)(a))))
    inner = keras.Sequential([keras.Input((5, 2)), k.Dense(2), k.GRU(2, return_sequences=True)])
    embedding = keras.Sequential([keras.Input((5,), dtype="int32"), k.Embedding(4, 2, mask_zero=True)])
    sequences = (
        k.Add()([a, b]),
        k.Concatenate()([a, x]),
        k.Average()([x, b]),
        k.Conv1D(2, 1)(a),
        a * 2.0,
        kept,
        inner(b),
    )
    outputs = [
        *(b, k.GlobalAveragePooling1D()(embedding(words)), k.GlobalMaxPooling1D()(a)),
        [k.SimpleRNN(1)(y) for y in sequences],
        k.LSTM(2, return_sequences=True, return_state=True)(a, initial_state=[h, h]),
        k.GRU(2, go_backwards=True)(k.Bidirectional(k.GRU(2, return_sequences=True))(b)),
        k.RNN([k.GRUCell(2), k.SimpleRNNCell(2)], return_sequences=True, go_backwards=True)(a),
    ]
    model = keras.Model([words, x, h], flat(outputs))
    _, values, start = seeded(model)
    values[:, 1], values[0, 4], values[1, 3, 0] = -1, -1, -1
    check(model, tmp_path, arrays=[WORDS, values, start])


@slow_in_keras_2
def test_a_mask_in_a_sequential_model_with_state(keras, tmp_path):
    k = keras.layers
    layers = k.Masking(), k.GRU(2, return_sequences=True, stateful=True), k.Bidirectional(k.LSTM(2))
    model = keras.Sequential([keras.Input((5, 1), batch_size=2), *layers])
    seeded(model)
    steps = [[np.float32(words[..., None])] for words in (WORDS, WORDS[::-1])]
    graph = imported(model, tmp_path / "m.keras", steps[0])
    for results, step in zip(runs(graph, steps), steps, strict=True):
        assert_all_match(graph, results, called(model, step))


def test_refusals(keras, tmp_path):
    k, x, film = keras.layers, keras.Input((3, 4), batch_size=1), keras.Input((1, 3, 4), batch_size=1)
    masked = k.Masking()(x)
    for source, y, cause in [
        (x, k.MultiHeadAttention(1, 2)(masked, masked), "its mask is not supported"),
        (x, k.Multiply()([masked, x]), "its mask is not supported"),
        (film, k.TimeDistributed(k.GRU(2, stateful=True))(film), "stateful=True"),
    ]:
        with pytest.raises(InputError, match=cause):
            imported(keras.Model(source, y), tmp_path / "m.keras", [np.zeros(source.shape)])


def test_attention_and_products(keras, tmp_path):
    k, x, y = keras.layers, keras.Input((3, 4)), keras.Input((5, 4))
    outputs = [
        k.Attention()([x, y]),
        k.Attention(use_scale=True, score_mode="concat")([x, y, y * 0.5], return_attention_scores=True),
        k.AdditiveAttention()([x, x], use_causal_mask=True),
        *(k.Dot(-1)([x, y]), k.Dot((1, 2), normalize=True)([x[:, 0], y]), k.Dot(1)([x[:, 0], y[:, 0]])),
        *(k.EinsumDense("abc,cde->abde", (3, 2, 5), "relu", "d")(x), k.UnitNormalization()(x)),
        [k.RMSNormalization()(x)] if keras.__name__ == "keras" else [],
    ]
    check(keras.Model([x, y], flat(outputs)), tmp_path)


def streaming(keras):
    k = keras.layers
    layers = k.LSTM(3, stateful=True, return_sequences=True), k.GRU(2, stateful=True), k.Dense(2)
    return keras.Sequential([keras.Input((3, 2), batch_size=2), *layers])


@slow
def test_a_saved_model_keeps_its_state(keras, tmp_path):
    model = streaming(keras)
    steps = [[x * factor] for x in seeded(model) for factor in (1, -0.5, 0.3)]
    model.export(str(path := tmp_path / "exported"))
    graph, runtime = load_graph(path, {read_model(path).inputs[0]: (2, 3, 2)}), reference(path, steps[0])
    for results, step in zip(runs(graph, steps), steps, strict=True):
        assert_all_match(graph, results, expected := called(model, step))
        assert_all_match(graph, runtime.run(*step), expected)


@slow
def test_generated_code_keeps_the_state_until_a_reset(tmp_path):
    import keras

    k, x = keras.layers, keras.Input((None, 4), batch_size=2, name="x")
    film = k.ConvLSTM1D(2, 2, stateful=True)(x[..., None] * 0.5)
    model = keras.Model(x, [k.Bidirectional(k.GRU(2, stateful=True))(k.Masking()(x)), film[:, ::-1]])
    steps = [np.float32(np.random.default_rng(n).normal(size=(2, n, 4))) for n in (3, 1, 2)]
    steps[0][1, 1] = 0
    model.save(path := tmp_path / "m.keras")
    expected = [called(model, [step]) for step in steps]
    with compile_model(path, inputs={"x": (2, "T", 4)}, dims={"T": (1, 3)}) as network:
        for _ in range(2):
            for step, wanted in zip(steps, expected, strict=True):
                for actual, y in zip(network.run(step), wanted, strict=True):
                    assert_matches(actual, y)
            network.reset()


@slow
@pytest.mark.parametrize("name", ["m.h5", "m.keras", "exported"])
def test_each_case_starts_from_a_reset(keras, name, tmp_path):
    (x,) = seeded(model := streaming(keras))
    (model.save if "." in name else model.export)(str(tmp_path / name))
    expected = called(model, [x])[0]
    np.save(tmp_path / "a.npy", x), np.save(tmp_path / "b.npy", x)
    crosskern("record", tmp_path / name, tmp_path / "a.npy", tmp_path / "b.npy", "-o", suite := tmp_path / "suite")
    recorded = list(suite.glob("*/output_0.npy"))
    assert len(recorded) == 2
    for path in recorded:
        assert_matches(np.load(path), expected)
    crosskern("verify", suite, "-t", "native", "-t", "tensorflow")
