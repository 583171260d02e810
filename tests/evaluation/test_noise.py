"""`evaluate --against` on small ONNX models that ONNX Runtime has quantised, and on the corpus."""

import json
import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from crosskern import InputError
from crosskern.evaluation.noise.ranking import rank_layers
from crosskern.importers import read_model, select
from tests.support.coarse import OnnxScales, TfliteScales, quantised_by_onnxruntime
from tests.support.models import crosskern, normal, run_onnxruntime, save_onnx

SAMPLES = normal(6, 1, 3, 8, 8)
CONVS = ["first", "left", "<right>", "last"]


def residual_network(path, seed=0, head=(), **changed):
    """Two of its convolutions have the same input and shape, so only their values tell them apart."""
    shapes = {"w0": (8, 3, 3, 3), "w1": (8, 8, 3, 3), "w2": (8, 8, 3, 3), "w3": (8, 8, 1, 1), "w4": (8, 5)}
    constants = {name: normal(*shape, seed=seed + n) / 5 for n, (name, shape) in enumerate(shapes.items())}
    constants |= {f"b{n}": normal(8, seed=seed + 9 + n) / 4 for n in range(4)} | changed
    nodes = [
        make_node("Conv", ["x", "w0", "b0"], ["a"], "first", pads=[1] * 4),
        make_node("Relu", ["a"], ["b"], "relu"),
        make_node("Conv", ["b", "w1", "b1"], ["c"], "left", pads=[1] * 4),
        make_node("Conv", ["b", "w2", "b2"], ["d"], "<right>", pads=[1] * 4),
        make_node("Add", ["c", "d"], ["e"], "add"),
        make_node("MaxPool", ["e"], ["f"], "pool", kernel_shape=[2, 2], strides=[2, 2]),
        make_node("Conv", ["f", "w3", "b3"], ["g"], "last"),
        make_node("GlobalAveragePool", ["g"], ["h"], "mean"),
        make_node("Flatten", ["h"], ["i"], "flatten"),
        make_node("MatMul", ["i", "w4"], ["y"], "dense"),
        *head,
    ]
    save_onnx(path, nodes, {"x": (1, 3, 8, 8)}, nodes[-1].output, constants)
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(path)), path)
    return path


def ranked(model, original, samples=SAMPLES, **options):
    return rank_layers(
        *(select(read_model(x)) for x in (model, original)), len(samples), lambda n: [samples[n]], **options
    )


def by_name(noise):
    return {layer.name.removesuffix("_quant"): layer for layer in noise.layers}


def mean_snr(actual, expected):
    return np.mean([10 * np.log10(np.sum(y**2) / np.sum((x - y) ** 2)) for x, y in zip(actual, expected, strict=True)])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noise")
    source, feeds = residual_network(folder / "float.onnx"), [{"x": x} for x in SAMPLES]
    forms = ("QDQ", "QOperator", "dynamic")
    return {"float": source} | {x: quantised_by_onnxruntime(source, folder / f"{x}.onnx", feeds, x) for x in forms}


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_every_layer_is_matched(form, models):
    noise = ranked(models[form], models["float"])
    layers = by_name(noise)
    assert (noise.unmatched, noise.float_only) == ((), ())
    assert [layers[name].float_layer for name in CONVS[1:]] == CONVS[1:]
    assert layers["first"].float_layer == ("first" if form == "dynamic" else "relu")
    assert all(30 < layers[name].own_snr < 55 and not layers[name].clipped for name in CONVS)
    assert layers["pool"].own_snr > 100


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("fault", "factor"), [("output", 16), ("output", 1 / 16), ("output", 1000), ("weights", 16)])
def test_a_spoilt_layer_ranks_first_and_no_other_is_blamed(form, fault, factor, models, tmp_path):
    scales, sound = OnnxScales(models[form]), by_name(ranked(models[form], models["float"]))
    for name in scales.layers:
        (path := tmp_path / f"{scales.layers.index(name)}.onnx").write_bytes(getattr(scales, fault)(name, factor))
        first, *others = (noise := ranked(path, models["float"], propagates=False)).layers
        assert (first.name, noise.unmatched) == (name, ())
        assert (first.clipped > 0.1) == (factor < 1) or fault == "weights"
        assert all(x.own_snr > min(sound[x.name.removesuffix("_quant")].own_snr - 6, 30) for x in others if not x.cause)
        after = next(x for x in others if x.position > first.position and x.inherited_snr < first.own_snr + 10)
        assert after.inherited_snr < sound[after.name.removesuffix("_quant")].inherited_snr


def test_figures_are_those_of_onnxruntimes_tensors(models, tmp_path):
    def part(model, start, end, inputs):
        """Runs a model from one tensor to another."""
        proto = onnx.shape_inference.infer_shapes(onnx.load(model))
        onnx.save(onnx.utils.Extractor(proto).extract_model([start], [end]), tmp_path / "part.onnx")
        return [run_onnxruntime(tmp_path / "part.onnx", {start: x})[0] for x in inputs]

    (model := tmp_path / "clipping.onnx").write_bytes(OnnxScales(models["QDQ"]).output("last", 0.5))
    original, stored = (
        models["float"],
        {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(model).graph.initializer},
    )
    before, after = "f_DequantizeLinear_Output", "g_DequantizeLinear_Output"
    expected = part(original, "x", "g", SAMPLES)
    rounded = part(model, "f", before, part(original, "x", "f", SAMPLES))
    own = np.subtract(part(model, before, after, rounded), part(original, "f", "g", rounded))
    steps = np.array(expected) / stored["g_scale"] + stored["g_zero_point"]
    layer = by_name(ranked(model, original))["last"]
    assert layer.own_snr == pytest.approx(mean_snr(expected + own, expected), abs=0.05)
    assert layer.total_snr == pytest.approx(mean_snr(part(model, "x", after, SAMPLES), expected), abs=0.05)
    inherited = part(original, "f", "g", part(model, "x", before, SAMPLES))
    assert layer.inherited_snr == pytest.approx(mean_snr(inherited, expected), abs=0.05)
    outputs = part(original, "g", "y", expected + own), part(original, "x", "y", SAMPLES)
    assert layer.output_snr == pytest.approx(mean_snr(*outputs), abs=0.05)
    assert layer.clipped == pytest.approx(np.mean((steps < -129) | (steps > 128))) != 0
    assert layer.range_used == pytest.approx(np.ptp(steps) / 255, rel=1e-4)


def test_layers_without_a_counterpart_are_named(models, tmp_path):
    longer = residual_network(tmp_path / "longer.onnx", head=[make_node("Softmax", ["y"], ["p"], "softmax")])
    assert ranked(models["QDQ"], longer).float_only == ("softmax",)
    noise = ranked(quantised_by_onnxruntime(longer, tmp_path / "q.onnx", [{"x": x} for x in SAMPLES]), models["float"])
    assert [(x.name, x.measured_with) for x in noise.unmatched] == [("softmax", None)]


def test_equalised_layers_are_measured_together(models, tmp_path):
    gains = np.float32([8, 0.1, 5, 0.2, 3, 6, 0.15, 4])
    old = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(models["float"]).graph.initializer}
    new = {"w3": old["w3"] * gains[:, None, None, None], "b3": old["b3"] * gains, "w4": old["w4"] / gains[:, None]}
    noise = ranked(residual_network(tmp_path / "equalised.onnx", **new), models["float"])
    assert [(x.name, x.measured_with) for x in noise.unmatched] == [("last", "last"), ("mean", "last")]
    assert by_name(noise)["last"].includes == ("dense", "mean")
    assert noise.layers[0].own_snr > 100


def test_another_network_is_refused(models, tmp_path):
    with pytest.raises(InputError, match="not the same network: only 0 of the 5 layers with weights"):
        ranked(models["QDQ"], residual_network(tmp_path / "retrained.onnx", seed=50))
    wider = save_onnx(tmp_path / "wider.onnx", [make_node("Relu", ["x"], ["y"])], {"x": (1, 3, 9, 9)}, ["y"])
    with pytest.raises(InputError, match=r"input 'x' has the shape \[1, 3, 9, 9\]"):
        ranked(models["QDQ"], wider)


def test_only_so_many_samples_are_read_and_they_are_spread(models):
    asked = []
    selections = (select(read_model(models[x])) for x in ("QDQ", "float"))
    noise = rank_layers(*selections, 31 * 10**8 + 1, lambda n: asked.append(n) or [SAMPLES[n % 6]], propagates=False)
    assert ({*asked}, noise.runs, noise.available) == ({n * 10**8 for n in range(32)}, 32, 31 * 10**8 + 1)


def test_the_command_reports_the_ranking(models, tmp_path):
    (model := tmp_path / "coarse.onnx").write_bytes(OnnxScales(models["QDQ"]).output("<right>", 16))
    np.save(data := tmp_path / "x.npy", SAMPLES)
    files = "--json", tmp_path / "r.json", "--html", tmp_path / "r.html"
    said = " ".join(
        crosskern("evaluate", model, data, "--against", models["float"], "-t", "onnxruntime", *files).split()
    )
    assert re.search(r"The most noise comes from '<right>' \(Conv\). Its values span 6.[23]% of its codes", said)
    layers, page = json.loads(files[1].read_text())["noise"]["layers"], files[3].read_text()
    assert f"<right> Conv {layers[0]['own_snr']:.1f} {layers[0]['inherited_snr']:.1f}" in said
    bars = {
        title: float(height) for height, title in re.findall(r'<rect [^>]*height="([\d.]+)"[^>]*><title>(.*?):', page)
    }
    assert (len(bars), max(bars, key=bars.get)) == (len(layers), "1. &lt;right&gt;")
    assert "<right>" not in page
    assert "swap the two" in crosskern("evaluate", models["float"], data, "--against", model, "-t", "onnxruntime")
    other = residual_network(tmp_path / "retrained.onnx", seed=50)
    assert "not the same network" in " ".join(crosskern("evaluate", model, data, "--against", other, status=2).split())


@pytest.mark.skipif(not os.environ.get("CROSSKERN_CORPUS"), reason="CROSSKERN_CORPUS is not set")
@pytest.mark.parametrize("fault", ["output", "output_alone", "weights"])
def test_a_coarse_scale_in_a_real_model(fault, tmp_path):
    """`make noise` tries every layer, and more models."""
    corpus = Path(os.environ["CROSSKERN_CORPUS"])
    scales = TfliteScales(corpus / "tflite_resnet8_int8/model.tflite")
    samples = [np.load(path) for path in corpus.glob("tflite_resnet8_int8/*/input_0.npy")]
    for n, name in enumerate(scales.weighted[::4] if fault == "weights" else scales.layers[3::4]):
        (path := tmp_path / f"{n}.tflite").write_bytes(getattr(scales, fault)(name, 16))
        assert ranked(path, corpus / "h5_resnet8/model.h5", samples, propagates=False).layers[0].name == name
