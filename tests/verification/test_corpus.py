"""Real models, against the outputs of their own runtimes."""

import shutil

import numpy as np
import pytest

from crosskern import verify
from tests.support.models import ROOT, crosskern
from tests.support.slow import slow_unless_native

SUITES = (
    "onnx_mnist",
    "onnx_ultraface_rfb320",
    "onnx_fastestdet",
    "pb_lmnet_group_conv",
    "pb_lmnet_toy_tarball",
    "pb_fsrcnn_x2",
    "pb_kws_ds_cnn",
)


def check(path, target, **switches):
    results = verify(path, target.name, **switches)
    assert results, [result for result in results if not result.passed]
    assert not [output.patterns for result in results for output in result.outputs if output.patterns]
    return results


@pytest.mark.parametrize("name", SUITES)
def test_corpus(name, corpus, target):
    if name != "onnx_mnist":
        slow_unless_native(target)
    assert not any(output.incorrect for result in check(corpus / name, target) for output in result.outputs)


@pytest.mark.parametrize("name", ["basic_pitch", "dtln1", "magika", "nnsplit_bilstm", "silero_vad"])
def test_sequence_models(name, corpus):
    assert verify(corpus / f"onnx_{name}")


@pytest.mark.parametrize("hard_quantize", [True, False])
@pytest.mark.parametrize("threshold_skipping", [True, False])
@pytest.mark.parametrize("name", ["pb_lmnet_w1a2", "pb_lmnet_w1a2_maxpool"])
def test_low_bit_networks(name, hard_quantize, threshold_skipping, corpus, target):
    if not (hard_quantize and threshold_skipping) or name.endswith("maxpool") or target.has_byte_dot:
        slow_unless_native(target)
    check(corpus / name, target, hard_quantize=hard_quantize, threshold_skipping=threshold_skipping)


def test_examples(target):
    assert len({result.suite for result in check(ROOT / "examples", target)}) >= 4


def test_one_changed_value_fails(corpus, tmp_path):
    (tmp_path / "case").mkdir()
    shutil.copyfile(corpus / "onnx_mnist/model.onnx", tmp_path / "model.onnx")
    shutil.copyfile(corpus / "onnx_mnist/case0/input_0.npy", tmp_path / "case/input_0.npy")
    expected = np.load(corpus / "onnx_mnist/case0/output_0.npy")
    expected[0, 3] += 0.01
    np.save(tmp_path / "case/output_0.npy", expected)
    assert "at [0, 3]:" in crosskern("verify", tmp_path, status=1)
