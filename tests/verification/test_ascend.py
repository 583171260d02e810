"""The commands on ascend-910b, whose kernels run on the CPU here."""

import json

import numpy as np
import pytest

from crosskern.build.host import resolve_targets
from crosskern.targets import ASCEND
from tests.support.models import crosskern, doubling_suite, node, normal, save_case, save_onnx
from tests.support.slow import slow

needs_compiler = pytest.mark.usefixtures("ascend_compiler")
ON_ASCEND = "-t", ASCEND.name


@needs_compiler
def test_verify_says_that_the_kernels_ran_on_the_cpu(tmp_path):
    x, w, suite, report = normal(2, 3), normal(3, 4, seed=1), tmp_path / "dense", tmp_path / "report.json"
    save_onnx(suite / "model.onnx", [node("MatMul", ["x", "w"], ["y"], "dense")], {"x": x.shape}, ["y"], {"w": w})
    save_case(suite / "case0", [x], [x @ w])
    output = crosskern("verify", suite, *ON_ASCEND, "--require-offload", "100", "--json", report, "-v")
    assert "ascend-910b (kernels on the CPU)" in output
    assert "100% of 24 multiply-accumulates run on ascend" in output
    (result,) = json.loads(report.read_text())["results"]
    assert result["emulated"]
    assert result["toolchain"].endswith("kernels lowered to the CPU")
    save_case(suite / "case0", [x], [x @ w + np.float32(0.01)])
    crosskern("verify", suite, *ON_ASCEND, status=1)


@needs_compiler
@pytest.mark.parametrize("command", ["bench", "profile"])
def test_kernels_on_the_cpu_are_not_timed(command, tmp_path):
    suite = doubling_suite(tmp_path)
    assert "their time says nothing" in crosskern(command, suite / "model.onnx", *ON_ASCEND, status=2)


@pytest.mark.parametrize("flags", [("--export", "out"), ("--board", "ssh://nobody@127.0.0.1:1")], ids=lambda x: x[0])
def test_its_runner_stays_on_this_machine(flags, tmp_path):
    output = crosskern("verify", doubling_suite(tmp_path / "suite"), *ON_ASCEND, *flags, status=2, cwd=tmp_path)
    assert "on the machine that has the device" in output


@needs_compiler
def test_cann_without_its_compiler_is_not_taken_for_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    assert "ascend-910b needs hivmc; run CANN's set_env.sh" in crosskern("doctor", *ON_ASCEND, status=3)


def test_only_its_name_chooses_it():
    assert ASCEND not in resolve_targets(["all", "native"], to_run=False)


@needs_compiler
@pytest.mark.parametrize(
    "name",
    [
        "onnx_mnist",
        *(pytest.param(f"tflite_{x}", marks=slow) for x in ("ad01_int8", "resnet8_fp32", "kws_int8", "vww_int8")),
    ],
)
def test_real_networks_run_in_kernels(name, corpus):
    crosskern("verify", corpus / name, *ON_ASCEND, "--require-offload", "95")
