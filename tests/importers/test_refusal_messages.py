"""A refusal lists all that is in the way at once, stays short, and gives advice that works when it is followed."""

import pickle
import re
import shlex

import numpy as np
import onnx
import pytest
from onnx import helper

import crosskern
from crosskern.errors import Cause, Refusal
from crosskern.importers import Binder, load_graph, read_model, select
from crosskern.importers.onnx import CONVERTERS as ONNX_CONVERTERS
from crosskern.system.validation import tomllib
from tests.support.models import node, save_onnx
from tests.support.tflite_models import Op, Tensor, given, serialise


def refused(path, inputs=None, outputs=()):
    with pytest.raises(Refusal) as caught:
        load_graph(path, inputs or {}, outputs)
    return caught.value


def advice(error, lead):
    """What follows `lead` in the message, with the lines that continue it."""
    return re.search(rf"{lead}(.*(\n    .*)*)", str(error))[1].strip()


def follow(path, lead, error=None):
    """Converts the model with the options that follow `lead` in its refusal, split as a shell would."""
    words = shlex.split(advice(error or refused(path), lead).replace("\\\n", ""))
    values = {flag: [y for x, y in zip(words[::2], words[1::2], strict=True) if x == flag] for flag in words[::2]}
    pins = (value.rpartition("=") for value in values.get("--input", ()))
    inputs = {name: tuple(map(int, re.findall(r"\d+", shape))) for name, _, shape in pins}
    return load_graph(path, inputs, values.get("--output", ()))


def shapes(ports):
    return {port.name: port.node.shape for port in ports}


def subgraph(nodes, result):
    return helper.make_graph(nodes, "body", [], [helper.make_empty_tensor_value_info(result)])


@pytest.fixture
def speech(tmp_path, monkeypatch):
    """Like a text-to-speech model, it has dynamic inputs, noise, and a length that depends on data."""
    monkeypatch.delitem(ONNX_CONVERTERS, "RandomNormalLike")
    nodes = [
        node("Add", ["text", "mask"], ["encoded"]),
        node("RandomNormalLike", ["encoded"], ["noise"], "draw"),
        node("Relu", ["noise"], ["y"]),
        node("Tile", ["noise", "noise"], ["frames"], "lengths"),
    ]
    inputs = {"text": ["batch", 3, "phonemes"], "mask": ["batch", 1, "phonemes"]}
    return save_onnx(tmp_path / "m.onnx", nodes, inputs, ["y", "frames"])


def test_reasons_of_every_kind_are_in_the_first_message(speech):
    assert str(refused(speech)).splitlines() == [
        f"{speech} has unsupported operators:",
        "  RandomNormalLike: 'draw' (1 layer)",
        "It also has layers that cannot be converted:",
        "  node 'lengths' (Tile): its repeats must be constant, but depends on the model's input",
        "It also has inputs that need a shape:",
        "  the shape of input 'text' is [batch, 3, phonemes], which is dynamic",
        "  the shape of input 'mask' is [batch, 1, phonemes], which is dynamic",
        "Pin them, for example with --input text=1x3x64 --input mask=1x1x64",
        "One build can also serve every size within bounds, as with --dim phonemes=1..256.",
        "Cut them off, or replace them in the model.",
        "  To keep what comes before them:",
        "    --input text=1x3x64 --input mask=1x1x64 --output encoded",
    ]
    assert shapes(follow(speech, "before them:").outputs) == {"encoded": (1, 3, 64)}


def test_a_refusal_survives_pickling_with_its_causes(speech):
    error = pickle.loads(pickle.dumps(refused(speech)))
    assert error.causes == {Cause("RandomNormalLike", "operator"), Cause("Tile", "not constant")}
    assert type(error) is Refusal and str(error) == str(refused(speech))
    assert not refused(speech, outputs=["encoded"]).causes


def test_advice_in_the_syntax_of_python_and_of_a_suite(speech):
    error = refused(speech, outputs=["y"])
    error.reword("python")
    keywords = eval(f"dict({advice(error, 'after them:')})")
    assert shapes(load_graph(speech, **keywords).outputs) == {"y": (1, 3, 64)}
    error.reword("suite")
    assert tomllib.loads(advice(error, "before them:")) == {"inputs": ["text", "mask"], "outputs": ["encoded"]}
    assert "by adding a case" in str(error) and "--" not in str(error).replace(str(speech), "")


def test_a_cut_input_gets_an_example_of_its_own_rank_or_none(speech, tmp_path):
    assert "--input noise=1x3x64" in str(refused(speech, {"noise": None}, ["y"]))
    assert shapes(follow(speech, "after them:", refused(speech, {"text": (2, 3, 5)}, ["y"])).inputs) == {
        "noise": (2, 3, 5)
    }
    nodes = [node("Frobnicate", ["x"], ["a"]), node("Relu", ["a"], ["y"])]
    message = str(refused(save_onnx(tmp_path / "custom.onnx", nodes, {"x": [2]}, ["y"]), {"a": None}))
    assert "--input a=SHAPE\n" in message and not re.search(r"\dx\d", message)


def test_a_cut_input_has_the_type_that_the_cut_layer_gives(tmp_path, monkeypatch):
    monkeypatch.delitem(ONNX_CONVERTERS, "Multinomial")
    nodes = [node("Multinomial", ["x"], ["drawn"], sample_size=4), node("Gather", ["table", "drawn"], ["y"])]
    path = save_onnx(tmp_path / "m.onnx", nodes, {"x": [2, 5]}, ["y"], {"table": np.ones(5, np.float32)})
    (port,) = follow(path, "after them:").inputs
    assert (port.name, port.node.dtype, port.node.shape) == ("drawn", np.int32, (2, 4))


def test_example_shapes_suit_the_layers_and_the_pins_so_far(tmp_path):
    nodes = [node("MaxPool", ["sound"], ["y"], kernel_shape=[400]), node("Add", ["a", "b"], ["z"])]
    inputs = {"sound": ["batch", 1, "samples"], "a": ["batch", "width"], "b": ["batch", "width"]}
    path = save_onnx(tmp_path / "m.onnx", nodes, inputs, ["y", "z"])
    assert shapes(follow(path, "example with").inputs) == {"sound": (1, 1, 512), "a": (1, 512), "b": (1, 512)}
    assert "--input sound=7x1x512 --input b=7x9" in str(refused(path, {"a": (7, 9)}))


def test_example_shapes_add_up_a_cache_and_its_new_token(tmp_path):
    nodes = [node("Concat", ["past", "new"], ["all"], axis=1), node("Mul", ["all", "mask"], ["y"])]
    inputs = {"past": ["batch", "past_length"], "new": ["batch", 1], "mask": ["batch", "past_length + 1"]}
    assert shapes(follow(save_onnx(tmp_path / "m.onnx", nodes, inputs, ["y"]), "example with").outputs) == {
        "y": (1, 65)
    }


def test_an_example_that_does_not_convert_says_so(tmp_path):
    nodes, constants = [node("Add", ["x", "w"], ["y"], "add")], {"w": np.ones((1, 77), np.float32)}
    nodes.append(node("Reshape", ["x", "rows"], ["z"]))
    path = save_onnx(
        tmp_path / "m.onnx", nodes, {"x": [1, "width"]}, ["y", "z"], constants | {"rows": np.int64([7, 11])}
    )
    error = refused(path)
    assert "No sizes that were tried suit the model" in str(error) and "node 'add' (Add)" in str(error)
    assert not error.causes


def test_settings_behind_an_unsupported_operator_and_in_subgraphs(tmp_path):
    branches = {
        "then_branch": subgraph([node("Relu", ["a"], ["t"], "leaky", slope=2)], "t"),
        "else_branch": subgraph([node("Twiddle", ["a"], ["e"], "inner")], "e"),
    }
    nodes = [
        node("Frobnicate", ["x"], ["a"]),
        node("Gelu", ["a"], ["b"], "first", approximate="fast"),
        node("Gelu", ["b"], ["c"], "second", approximate="fast"),
        node("GridSample", ["c", "c"], ["d"], "sample", mode="sinc", padding_mode="wrap"),
        node("If", ["flag"], ["y"], "choose", **branches),
    ]
    message = str(refused(save_onnx(tmp_path / "m.onnx", nodes, {"x": [2], "flag": np.array(True)}, ["d", "y"])))
    assert "\n  Twiddle: 'inner' in 'choose' (1 layer)\n" in message
    assert "node 'first' (Gelu): approximate='fast' is not supported, only 'none', 'tanh' (2 layers)\n" in message
    assert "mode='sinc' is not supported" in message and "padding_mode='wrap' is not supported" in message
    assert "node 'choose' (If): node 'leaky' (Relu): its attribute 'slope' is not supported\n" in message


def test_guessed_operands_bring_no_false_reasons(tmp_path):
    """BitShift refuses floats, and Reshape a shape that is not constant, but nothing says that these are."""
    nodes = [
        node("Frobnicate", ["x"], ["a"]),
        node("BitShift", ["a", "a"], ["y"], direction="LEFT"),
        node("Frobnicate", ["w"], ["shape"]),
        node("Reshape", ["x", "shape"], ["z"]),
    ]
    path = save_onnx(tmp_path / "m.onnx", nodes, {"x": [2, 2]}, ["y", "z"], {"w": np.int64([4])})
    model = onnx.load(path)
    model.graph.value_info.append(helper.make_tensor_value_info("shape", onnx.TensorProto.INT64, [1]))
    onnx.save(model, path)
    assert refused(path).causes == {Cause("Frobnicate", "operator")}


def test_every_input_to_bind_is_named_and_a_binder_leaves_them_out(tmp_path):
    nodes = [node("Reshape", ["x", "a"], ["y"]), node("Expand", ["x", "b"], ["z"]), node("Frobnicate", ["x"], ["w"])]
    arrays = {"x": np.ones((2, 2), np.float32), "a": np.int64([4]), "b": np.int64([3, 2, 2])}
    path = save_onnx(tmp_path / "m.onnx", nodes, arrays, ["y", "z", "w"])
    assert re.findall(r"--bind \S+", str(refused(path))) == ["--bind a=VALUE", "--bind b=VALUE"]
    with pytest.raises(Refusal) as caught:
        Binder(select(read_model(path))).convert(list(arrays.values()))
    assert caught.value.causes == {Cause("Frobnicate", "operator")}


def test_the_message_of_a_huge_model_is_short(tmp_path):
    kinds = [*(f"Custom{n % 100:03}" for n in range(1000)), *["Relu"] * 200]
    nodes = [
        node(kind, [f"t{n}"], [f"t{n + 1}"], f"/start{'/block' * 100}/{n}", **{f"{'a' * 900}{n}": 1})
        for n, kind in enumerate(kinds)
    ]
    lines = str(refused(save_onnx(tmp_path / "m.onnx", nodes, {"t0": [2]}, [f"t{len(nodes)}"]))).splitlines()
    assert len(lines) < 40 and max(map(len, lines)) < 400
    assert re.fullmatch(r"  Custom000: '/start/\S+\.\.\.\S+/0', '\S+/100', \.\.\. \(10 layers\)", lines[1])
    assert "  and 70 more operators" in lines and "  Relu: 197 more, for other reasons" in lines


def test_many_dynamic_inputs_share_a_line_and_are_all_pinned(tmp_path):
    inputs = {f"past_key_values.{n}.key": ["batch", 4, "past"] for n in range(60)}
    path = save_onnx(tmp_path / "m.onnx", [node("Sum", list(inputs), ["y"])], inputs, ["y"])
    lines = str(refused(path)).splitlines()
    assert "'past_key_values.0.key' and 59 more is [batch, 4, past]" in lines[0] and max(map(len, lines[1:])) < 120
    assert shapes(follow(path, "example with").inputs) == dict.fromkeys(inputs, (1, 4, 64))


def test_an_input_that_is_no_tensor_hides_nothing_and_can_be_cut_off(tmp_path):
    nodes = [node("Tokenise", ["words"], ["a"]), node("Relu", ["a"], ["y"])]
    model = onnx.load(path := save_onnx(tmp_path / "m.onnx", nodes, {}, ["y"]))
    model.graph.input.append(helper.make_tensor_sequence_value_info("words", onnx.TensorProto.FLOAT, [2]))
    model.graph.value_info.append(helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, [2]))
    onnx.save(model, path)
    assert "\n  Tokenise: " in str(refused(path)) and "the input 'words' is not a tensor" in str(refused(path))
    assert shapes(follow(path, "after them:").inputs) == {"a": (2,)}


def test_a_suite_and_python_get_their_own_advice(speech):
    with pytest.raises(Refusal, match=re.escape("inputs={'text': (1, 3, 64), 'mask': (1, 1, 64)}")):
        crosskern.compile(speech)
    (speech.parent / "suite.toml").write_text('[expected_refusal]\nmessage = "unsupported operators"\n')
    (result,) = crosskern.verify(speech.parent)
    assert result.passed and 'outputs = ["encoded"]' in result.message


def test_tflite_types_and_options_behind_an_unsupported_operator(tmp_path):
    x, a, b, y = given(np.ones((1, 4), np.float32)), *(Tensor("float32", (1, 4), name=name) for name in "aby")
    ops = [
        Op("HASHTABLE_SIZE", [x], [a]),
        Op("CONCATENATION", [a], [b], ("Concatenation", {"fusedActivationFunction": 1})),
        Op("ABS", [b], [y]),
    ]
    (path := tmp_path / "m.tflite").write_bytes(serialise(ops))
    assert refused(path).causes == {Cause("HASHTABLE_SIZE", "operator"), Cause("CONCATENATION", "setting")}
    assert shapes(follow(path, "after them:").inputs) == {"b": (1, 4)}


def test_tensorflow_functions_and_loops(tmp_path):
    import tensorflow as tf

    @tf.function
    def program(x):
        looped = tf.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, tf.math.lgamma(v)), [0, tf.math.digamma(x)])[1]
        return tf.raw_ops.Cast(x=tf.math.digamma(looped), DstT=tf.int32, Truncate=True)

    tf.saved_model.save(tf.Module(), tmp_path, program.get_concrete_function(tf.TensorSpec([2, None], name="x")))
    error = refused(tmp_path)
    assert error.causes == {Cause("Digamma", "operator"), Cause("Lgamma", "operator"), Cause("Cast", "setting")}
    assert re.search(r"Digamma: .* \(2 layers\)", str(error)) and "[2, ?], which is dynamic" in str(error)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_keras_layers_settings_and_wrapped_layers(tmp_path):
    import keras

    x = keras.Input((6, 4), batch_size=2)
    y = keras.layers.Dense(5, lora_rank=2)(keras.layers.AutoContrast()(x))
    y = keras.layers.TimeDistributed(keras.layers.SpectralNormalization(keras.layers.Dense(5)), name="each")(y)
    keras.Model(x, keras.layers.Dense(2)(y)).save(path := tmp_path / "m.keras")
    message = str(refused(path))
    assert "\n  AutoContrast: " in message and "its setting lora_rank=2 is not supported" in message
    assert "node 'each' (TimeDistributed): SpectralNormalization is not supported" in message
    assert shapes(follow(path, "after them:").inputs) == {"each": (2, 6, 5)}


def test_an_example_shape_never_reaches_the_graph(tmp_path):
    """`t2` shares the dimension T with the input `a`, which is cut off and so gets only an example."""
    nodes = [node("Relu", ["a"], ["t1"]), node("Frobnicate", ["b"], ["t2"]), node("Neg", ["t1"], ["y1"])]
    nodes.append(node("Neg", ["t2"], ["y2"]))
    model = onnx.load(path := save_onnx(tmp_path / "m.onnx", nodes, {"a": (1, "T"), "b": (3,)}, ["y1", "y2"]))
    model.graph.value_info.append(helper.make_tensor_value_info("t2", onnx.TensorProto.FLOAT, (1, "T")))
    onnx.save(model, path)
    assert re.search(r"(?s)dynamic.*t2", str(refused(path, {"t1": (1, 5), "t2": None})))
