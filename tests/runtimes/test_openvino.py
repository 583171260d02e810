"""OpenVINO as a system under test."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest

from crosskern import compile, verify
from crosskern.errors import InputError
from crosskern.importers import read_model
from tests.support.models import RAMP, ROOT, crosskern, doubling_suite, node, run, save_case, save_onnx

pytestmark = pytest.mark.skipif(not find_spec("openvino"), reason="openvino is not installed")
INT8 = ROOT / "examples/digits_int8"


def test_it_computes_in_float32_on_any_number_of_threads():
    for options in {}, {"threads": 2}:
        results = verify(ROOT / "examples/digits_cnn", "openvino", runner_options={"openvino": options})
        assert results and results[0].toolchain.startswith("OpenVINO 20")


def test_a_tflite_model_is_a_few_steps_from_the_reference_kernels():
    assert verify(INT8, "openvino", max_steps=3)


def test_an_onnx_model_is_pinned_and_cut(tmp_path):
    nodes = [node("Det", ["unused"], ["x"]), node("Neg", ["x"], ["negated"]), node("Relu", ["negated"], ["y"])]
    nodes.append(node("NonZero", ["y"], ["places"]))
    save_onnx(tmp_path / "model.onnx", nodes, {"unused": ["n", 3, 2, 2]}, ["places"])
    (tmp_path / "suite.toml").write_text('inputs = ["x"]\noutputs = ["places", "negated"]')
    for n, x in enumerate((RAMP, -RAMP, RAMP[:1])):
        save_case(tmp_path / f"case{n}", [x], [np.array(np.nonzero(x < 0)), -x])
    assert verify(tmp_path, "openvino")


def test_what_it_cannot_do_is_refused(tmp_path):
    model = read_model(INT8 / "model.tflite")
    inner = next(layer for layer in model.layers if model.inputs[0] in layer.inputs).outputs[0]
    with pytest.raises(InputError, match="cannot cut a TFLite model"):
        compile(model.path, "openvino", outputs=[inner])
    save_onnx(tmp_path / "model.onnx", [node("Unheard", ["x"], ["y"])], {"x": [2, 3]}, ["y"])
    save_case(tmp_path / "case0", [RAMP], [RAMP])
    (result,) = verify(tmp_path, "openvino")
    assert result.exit_status == 2 and "Unheard" in result.message and "Exception from" not in result.message


def test_its_telemetry_is_never_imported(tmp_path, monkeypatch):
    """A stand-in for the telemetry package leaves a mark when it is imported, and sends nothing."""
    (site := tmp_path / "site").mkdir()
    (site / "openvino_telemetry.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w').close()\nraise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(site))
    crosskern("verify", doubling_suite(tmp_path / "suite"), "-t", "openvino")
    assert not (tmp_path / "mark").exists()
    run(sys.executable, "-c", "import openvino")
    assert (tmp_path / "mark").exists()
