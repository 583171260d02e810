"""`debug` on a quantised model, in a suite that was recorded from the float model."""

import shutil

import numpy as np
import pytest

from tests.evaluation.test_noise import SAMPLES, residual_network
from tests.support.coarse import quantised_by_onnxruntime
from tests.support.models import crosskern
from tests.support.slow import slow

ADVICE = "crosskern evaluate MODEL DATA --against FLOAT_MODEL"


@pytest.mark.parametrize("form", ["QDQ", pytest.param("dynamic", marks=slow)])
def test_no_kernel_is_blamed_for_quantisation(form, tmp_path):
    def debugged(*flags, status=1):
        return " ".join(crosskern("debug", suite, *flags, status=status).split())

    source, suite = residual_network(tmp_path / "float.onnx"), tmp_path / "suite"
    np.save(tmp_path / "x.npy", SAMPLES[0])
    crosskern("record", source, tmp_path / "x.npy", "--layers", "-o", suite)
    for path in suite.glob("crosskern-*"):
        path.unlink()
    quantised_by_onnxruntime(source, next(suite.glob("*.onnx")), [{"x": x} for x in SAMPLES], form)
    for said in (default := debugged()), debugged("--against", "files", status=2):
        assert "seem to be the float model's" in said and said.count(ADVICE) == 1
        assert "wrong kernel" not in said.lower()
    assert "compared with ONNX Runtime" in default and "expected values differ from the reference" in default
    assert ADVICE in debugged("--against", source, status=2)
    shutil.rmtree(suite / "case0/layers")
    assert ADVICE in debugged()
