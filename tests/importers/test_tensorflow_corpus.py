"""Real Keras and TensorFlow models, against the outputs of TensorFlow."""

import pytest

from crosskern import verify

SUITES = ("h5_resnet8", "h5_vww", "pb_hey_snips")


def check(suite, target):
    results = verify(suite, target)
    assert results, [result for result in results if not result.passed]
    assert {output.incorrect for result in results for output in result.outputs} == {0}


@pytest.mark.parametrize("name", SUITES)
def test_natively(name, corpus):
    check(corpus / name, "native")


@pytest.mark.parametrize("target", ["aarch64-neon"], indirect=True)
def test_on_arm(corpus, target):
    check(corpus / "h5_resnet8", target.name)
