"""The ranking of layers for TFLite's kinds of quantisation and for PT2E, also against a model of another format."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.evaluation.test_noise import mean_snr, ranked
from tests.support.coarse import TfliteScales
from tests.support.models import normal
from tests.support.slow import slow

PICTURES = np.abs(normal(6, 1, 8, 8, 3))


@pytest.fixture(scope="module")
def keras_files(tmp_path_factory):
    """Gives a Keras model's file, or one that TFLite's converter makes of it."""
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    folder, layers = tmp_path_factory.mktemp("keras"), keras.layers
    x = keras.Input((8, 8, 3), batch_size=1, name="picture")
    norm = layers.BatchNormalization(beta_initializer="uniform", gamma_initializer=keras.initializers.Constant(2))
    y = layers.ReLU(name="relu")(norm(layers.Conv2D(32, 3, padding="same")(x)))
    y = layers.SeparableConv2D(32, 3, padding="same", activation="swish", name="separable")(y) + y
    y = layers.Dense(40, bias_initializer="uniform", name="dense")(
        layers.Flatten()(layers.AveragePooling2D(4, name="pool")(y))
    )
    (model := keras.Model(x, y)).save(folder / "model.keras")
    model.export(folder / "saved", verbose=False)

    def converted(kind):
        if (path := folder / kind).exists() or (path := path.with_suffix(".tflite")).exists():
            return path
        converter, sets = tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved")), tf.lite.OpsSet
        converter.optimizations = [] if kind == "float" else [tf.lite.Optimize.DEFAULT]
        if kind in ("int8", "uint8", "16x8"):
            converter.representative_dataset = lambda: ([x] for x in PICTURES)
        if kind in ("int8", "uint8"):
            converter.inference_input_type = converter.inference_output_type = getattr(tf, kind)
        if kind == "16x8":
            converter.target_spec.supported_ops = [sets.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8]
        if kind == "fp16":
            converter.target_spec.supported_types = [tf.float16]
        path.write_bytes(converter.convert())
        return path

    return converted


KINDS = {"int8": (20, 50), "uint8": (20, 50), "16x8": (40, 65), "hybrid": (35, 60), "fp16": (65, 90)}


@pytest.mark.parametrize("kind", [x if x == "int8" else pytest.param(x, marks=slow) for x in KINDS])
@pytest.mark.parametrize("source", ["float", "model.keras", "saved"])
def test_tflite_against_what_it_came_from(kind, source, keras_files):
    noise = ranked(keras_files(kind), keras_files(source), PICTURES)
    assert noise.float_only == ()
    assert {(x.operator, bool(x.measured_with)) for x in noise.unmatched} <= {("LOGISTIC", True)}
    assert {"CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "FULLY_CONNECTED"} <= {x.operator for x in noise.layers}
    assert KINDS[kind][0] < min(x.own_snr for x in noise.layers) < KINDS[kind][1]


def test_total_noise_is_that_of_litert(keras_files):
    def tensors(path, picture):
        options = {
            "experimental_op_resolver_type": OpResolverType.BUILTIN_REF,
            "experimental_preserve_all_tensors": True,
        }
        (interpreter := Interpreter(str(path), **options)).allocate_tensors()
        (port,) = interpreter.get_input_details()
        scale, zero = port["quantization"]
        interpreter.set_tensor(port["index"], np.int8(np.rint(picture / scale) + zero) if scale else picture)
        interpreter.invoke()
        found = (
            (x["name"], interpreter.get_tensor(x["index"]), *x["quantization"])
            for x in interpreter.get_tensor_details()
            if x["name"]
        )
        return {name: (np.float64(values) - zero) * (scale or 1) for name, values, scale, zero in found}

    ours, theirs = ([tensors(keras_files(kind), x) for x in PICTURES] for kind in ("int8", "float"))
    layers = ranked(keras_files("int8"), keras_files("float"), PICTURES).layers
    assert len(layers) == 9
    for layer in layers:
        expected = mean_snr([x[layer.tensor] for x in ours], [x[layer.float_layer] for x in theirs])
        assert layer.total_snr == pytest.approx(expected, abs=0.01)


def test_a_scale_is_blamed_for_the_layers_that_count_on_it(keras_files, tmp_path):
    scales = TfliteScales(keras_files("int8"))
    conv, add = scales.layers[0], scales.layers[-2]
    for n, (content, name, reader, remark) in enumerate(
        [
            (scales.output_alone(conv, 16), conv, "DEPTHWISE_CONV_2D", "16 times the one that its bias"),
            (scales.output_alone(add, 16), add, "AVERAGE_POOL_2D", "codes whose scale is 16 times its own"),
            (scales.output(add, 16), add, "AVERAGE_POOL_2D", "keeps the scale of its input"),
        ]
    ):
        (path := tmp_path / f"{n}.tflite").write_bytes(content)
        layers = ranked(path, keras_files("model.keras"), PICTURES).layers
        (later,) = (layer for layer in layers if layer.operator == reader)
        assert layers[0].name == later.cause == name
        assert remark in later.remark


def test_pt2e_against_the_program_and_against_channels_last(tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("torch.ao.quantization.fx._decomposed")  # it registers the operators

    from tests.support.torch_models import Function, export

    functional, decomposed = torch.nn.functional, torch.ops.quantized_decomposed
    weights = [
        torch.tensor(normal(*shape, seed=len(shape) + shape[1]) / 5) for shape in [(8, 3, 3, 3), (8, 8, 1, 1), (4, 512)]
    ]

    def rounded(x, scale, low=-128, high=127):
        codes = decomposed.quantize_per_tensor(x, scale, 0, low, high, torch.int8)
        return decomposed.dequantize_per_tensor(codes, scale, 0, low, high, torch.int8)

    def network(x, rounded=lambda x, *_: x):
        w = [rounded(x, 0.006) for x in weights]
        x = rounded(functional.conv2d(rounded(x, 0.03), w[0], padding=1).relu(), 0.04)
        x = rounded(functional.conv2d(x, w[1]), 0.03, -8, 7)
        return rounded(functional.linear(x.flatten(1), w[2]), 0.1)

    x, planes = torch.tensor(PICTURES[0]), PICTURES.transpose(0, 1, 4, 2, 3)
    model = export(Function(lambda x: network(x, rounded)), [x.permute(0, 3, 1, 2).contiguous()], tmp_path / "q.pt2")
    same = export(Function(network), [x.permute(0, 3, 1, 2).contiguous()], tmp_path / "same.pt2")
    last = export(Function(lambda x: network(x.permute(0, 3, 1, 2))), [x], tmp_path / "last.pt2")
    for original in same, last:
        noise = ranked(model, original, planes)
        assert (noise.unmatched, noise.float_only, len(noise.layers)) == ((), (), 4)
        assert (noise.layers[0].name, noise.layers[0].clipped > 0.2) == ("conv2d_1", True)
        assert noise.layers[1].own_snr > 20
