"""Other runtimes as systems under test."""

import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from crosskern import InputError, compile, verify
from crosskern.runtimes.registry import runtimes
from tests.support.lab import eventually
from tests.support.models import RAMP, ROOT, crosskern, doubling_suite, node, run, save_case, save_onnx
from tests.support.slow import slow

EXAMPLES = ROOT / "examples"
needs_qnn = pytest.mark.skipif(not find_spec("onnxruntime_qnn"), reason="onnxruntime-qnn is not installed")

VENDOR = """
import os, time, crosskern

class Vendor(crosskern.Runtime):
    options = {"load": "", "run": ""}

    def __init__(self, request):
        super().__init__(request)
        exec(request.options["load"])

    def run(self, x):
        os.write(1, b"vendor's noise")
        return eval(x.flat[0] < 0 and self.request.options["run"] or "[2 * x]")
"""


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    (folder := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    runtimes.cache_clear()
    yield folder
    runtimes.cache_clear()


@pytest.fixture
def vendor(plugins):
    (plugins / "vendor.py").write_text(VENDOR)
    (info := plugins / "vendor-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vendor\nVersion: 1\n")
    points = ["vendor = vendor:Vendor", "broken = absent:Vendor", "generic = vendor:Vendor"]
    (info / "entry_points.txt").write_text("\n".join(["[crosskern.runners]", *points]))


@pytest.mark.parametrize(
    ("name", "suite", "title"),
    [
        ("onnxruntime", "digits_cnn", "ONNX"),
        ("litert", "digits_int8", "reference"),
        ("tensorflow", "digits_binary", "Tensor"),
    ],
)
def test_each_passes_its_own_format_and_names_another(name, suite, title):
    results = verify(EXAMPLES / suite, name)
    assert results and title in results[0].toolchain and not results[0].emulated
    other = verify(EXAMPLES / ("digits_cnn" if name == "litert" else "digits_int8"), name)
    assert {(r.exit_status, r.stage, f"{name} takes ." in r.message) for r in other} == {(2, "build", True)}


def test_real_models_with_cuts_and_states(corpus):
    stateful = sorted(corpus.glob("tflite_*lstm*"))
    assert stateful and verify(stateful, "litert")
    assert verify(corpus / "pb_kws_ds_cnn", "tensorflow") and verify(corpus / "onnx_ultraface_rfb320", "onnxruntime")


def test_xnnpack_is_not_the_reference(corpus):
    results = verify(corpus / "tflite_mobilenet_v2_uint8", "litert", runner_options={"litert": {"kernels": "xnnpack"}})
    assert results.exit_status == 1 and "XNNPACK" in results[0].toolchain


def test_a_model_that_we_cannot_generate(tmp_path):
    through_strings = [node("Cast", ["x"], ["text"], to=8), node("Cast", ["text"], ["y"], to=1)]
    save_onnx(tmp_path / "model.onnx", through_strings, {"x": ["n", 3]}, ["y"])
    save_case(tmp_path / "case0", [RAMP], [RAMP])
    assert verify(tmp_path, "onnxruntime") and verify(tmp_path).exit_status == 2


def test_run_compile_and_pytest_take_a_runtime(tmp_path):
    suite = doubling_suite(tmp_path / "suite")
    crosskern("run", suite / "model.onnx", suite / "case0/input_0.npy", "-o", tmp_path, "-t", "onnxruntime")
    with compile(suite / "model.onnx", "onnxruntime") as net:
        assert net.run(RAMP)[0].tolist() == np.load(tmp_path / "output_0.npy").tolist() == (2 * RAMP).tolist()
    command = [sys.executable, "-m", "pytest", "--crosskern=suite", "--crosskern-target=onnxruntime"]
    assert "1 passed" in run(*command, cwd=tmp_path)
    assert "cannot be 'x'" in run(
        *command, "--crosskern-runner-option=onnxruntime:optimization=x", cwd=tmp_path, status=1
    )


@slow
@needs_qnn
def test_one_table_has_a_quantised_model_on_every_kind_of_target(tmp_path):
    names = ["x86-avx2", "aarch64-dotprod", "hexagon-hvx", "onnxruntime", "qnn-htp"]
    arguments = ["verify", EXAMPLES / "digits_qdq", *(f"-t{name}" for name in names)]
    crosskern(*arguments)
    output = crosskern(*arguments, "--max-steps", 0, "--json", tmp_path / "r.json", status=1)
    assert any(all(name in line for name in names) for line in output.splitlines())
    results = {r["target"]: r for r in json.loads((tmp_path / "r.json").read_text())["results"] if r["case"] == "more"}
    assert results["x86-avx2"]["outputs"] == results["aarch64-dotprod"]["outputs"] == results["hexagon-hvx"]["outputs"]
    assert results["qnn-htp"]["outputs"][0]["incorrect"] > results["onnxruntime"]["outputs"][0]["incorrect"] == 0


@needs_qnn
def test_the_npu_stack_never_falls_back_to_the_cpu(tmp_path):
    save_onnx(tmp_path / "model.onnx", [node("Det", ["x"], ["y"])], {"x": [2, 2]}, ["y"])
    save_case(tmp_path / "case0", [np.float32([[1, 2], [0, 3]])], [np.float32(3)])
    cpu, npu = verify(tmp_path, ["onnxruntime", "qnn-htp"])
    assert cpu.passed and (npu.exit_status, npu.stage) == (2, "build") and "fallback to CPU" in npu.message
    for options, words in (({"htp_arc": "68"}, "no option"), ({"htp_arch": "999"}, "cannot be '999'")):
        assert words in verify(tmp_path, "qnn-htp", runner_options={"qnn-htp": options})[0].message


def test_the_example_plug_in_installs_and_works(plugins, tmp_path):
    source = shutil.copytree(EXAMPLES / "reference_runtime", tmp_path / "source")
    run(sys.executable, "-m", "pip", "install", "--quiet", "--target", plugins, source)
    arguments = "verify", EXAMPLES / "digits_cnn", "-t", "onnx-reference", "--runner-option"
    assert "2 passed" in crosskern(*arguments, "onnx-reference:verbose=2")
    assert "no option 'verbos'; it has verbose" in crosskern(*arguments, "onnx-reference:verbos=2", status=2)


@pytest.mark.parametrize(
    ("does", "words"),
    [
        ("os.abort()", "vendor crashed (Abort"),
        ("os._exit(0)", "vendor crashed (exit status 0"),
        ("time.sleep(99)", "no answer in 3 s"),
        ("os._exit(3) if os.fork() else time.sleep(99)", "vendor crashed (exit status 3"),
        ("1 / 0", "failed while running: division by zero"),
        ("[]", "did not return 1 array"),
        ("[None]", "did not return 1 array"),
        ("[2.0 * x.astype(float)]", ""),
    ],
)
def test_a_vendors_fault_costs_one_case(vendor, tmp_path, does, words):
    save_case(doubling_suite(tmp_path / "suite") / "case1", [-RAMP], [-2 * RAMP])
    first, second = verify(tmp_path / "suite", "vendor", runner_options={"vendor": {"run": does}}, timeout=3)
    assert (first.outcome, second.outcome) == ("failed", "passed") and words in first.message


def test_what_a_vendor_starts_ends_with_it(vendor, tmp_path):
    does = f"os.system('echo $$ > {tmp_path}/pid; exec sleep 999')"
    assert not verify(doubling_suite(tmp_path / "suite"), "vendor", runner_options={"vendor": {"run": does}}, timeout=2)
    command = Path(f"/proc/{int((tmp_path / 'pid').read_text())}/cmdline")
    eventually(lambda: not command.exists() or not command.read_text())


def test_faults_before_the_run(vendor, tmp_path):
    suite = doubling_suite(tmp_path / "suite")
    for does, status, words in (("os.abort()", 1, "crashed"), ("raise KeyError('Add')", 2, "cannot take")):
        (result,) = verify(suite, "vendor", runner_options={"vendor": {"load": does}})
        assert (result.exit_status, result.stage) == (status, "build") and words in result.message
    assert [(r.exit_status, "cannot import absent" in r.message) for r in verify(suite, "broken")] == [(3, True)]
    assert "generic" not in runtimes()
    with pytest.raises(InputError, match="no runtime of this run"):
        verify(suite, runner_options={"vendor": {"run": ""}})
    assert "NAME:KEY=VALUE" in crosskern("verify", suite, "-t", "vendor", "--runner-option", "run=1", status=2)


def dequantising_suite(folder, steps, settings):
    """Its second output is an index, which has no steps."""
    nodes = [node("DequantizeLinear", ["x", "scale"], ["f"]), node("Transpose", ["f"], ["y"])]
    nodes.append(node("ArgMax", ["f"], ["top"], keepdims=0))
    codes = np.int8([[100, -128], [3, 127]])
    save_onnx(folder / "model.onnx", nodes, {"x": codes}, ["y", "top"], {"scale": np.float32(1e-5)})
    save_case(folder / "case0", [codes], [np.float32((codes.T + np.float64(steps)) * 1e-5), np.int64([0, 1])])
    (folder / "suite.toml").write_text(settings)
    return folder


@pytest.mark.parametrize(("off", "allowed", "passes"), [(0, 0, True), (1, 0, False), (2, 2, True), (2.1, 2, False)])
def test_steps_are_those_of_the_model_and_for_one_target(tmp_path, off, allowed, passes):
    settings = f"[tolerance]\natol = 1\n[tolerance.targets.onnxruntime]\nmax_steps = {allowed}"
    ours, theirs = verify(dequantising_suite(tmp_path, off, settings), ["generic", "onnxruntime"])
    assert ours.passed and theirs.passed == passes
    assert [output.tolerance.max_steps for output in theirs.outputs] == [allowed, None]


def test_steps_need_a_quantised_output(tmp_path):
    (result,) = verify(doubling_suite(tmp_path), max_steps=1)
    assert result.exit_status == 2 and "give these an atol" in result.message
