"""Real models, against the outputs of their own runtimes."""

import shutil

import numpy as np
import pytest

from crosskern import verify
from tests.support.models import ROOT, crosskern

SUITES = (
    "onnx_mnist",
    "onnx_ultraface_rfb320",
    "onnx_fastestdet",
    "pb_lmnet_group_conv",
    "pb_fsrcnn_x2",
    "pb_kws_ds_cnn",
)


def check(path, target):
    results = verify(path, target.name)
    assert results, [result for result in results if not result.passed]
    return results


@pytest.mark.parametrize("name", SUITES)
def test_corpus(name, corpus, target):
    assert not any(output.incorrect for result in check(corpus / name, target) for output in result.outputs)


def test_examples(target):
    assert len({result.suite for result in check(ROOT / "examples", target)}) >= 2


def test_one_changed_value_fails(corpus, tmp_path):
    (tmp_path / "case").mkdir()
    shutil.copyfile(corpus / "onnx_mnist/model.onnx", tmp_path / "model.onnx")
    shutil.copyfile(corpus / "onnx_mnist/case0/input_0.npy", tmp_path / "case/input_0.npy")
    expected = np.load(corpus / "onnx_mnist/case0/output_0.npy")
    expected[0, 3] += 0.01
    np.save(tmp_path / "case/output_0.npy", expected)
    assert "at [0, 3]:" in crosskern("verify", tmp_path, status=1)
