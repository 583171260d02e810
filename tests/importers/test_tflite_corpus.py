"""Real TFLite models, against the outputs of LiteRT's reference kernels."""

import pytest

from crosskern import verify
from tests.support.slow import slow_unless_native

SUITES = (
    "ad01_int8",
    "blazeface_fp16",
    "deeplabv3_uint8",
    "dtln_int8",
    "kws_hybrid",
    "kws_int8",
    "micro_speech_int8",
    "mnist_lstm_fp32",
    "mobilenet_v2_uint8",
    "resnet8_fp32",
    "resnet8_int8",
    "vww_int8",
)
EVERYWHERE = ("kws_int8", "micro_speech_int8")
ON_HVX = (*EVERYWHERE, "resnet8_int8", "vww_int8")  # test_offload.py builds these anyway


@pytest.mark.parametrize("name", SUITES)
def test_no_value_is_incorrect(name, corpus, target):
    """DeepLab gets none of its suite's allowance, so its labels are also identical across the targets."""
    if name not in (ON_HVX if target.has_hvx else EVERYWHERE):
        slow_unless_native(target)
    results = verify(corpus / f"tflite_{name}", target.name)
    assert results, [result for result in results if not result.passed]
    assert {output.incorrect for result in results for output in result.outputs} == {0}
