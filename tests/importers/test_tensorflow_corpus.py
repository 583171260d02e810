"""Real Keras and TensorFlow models, against the outputs of TensorFlow."""

import shutil

import pytest

from crosskern import verify
from crosskern.distribution.job_archive import JobArchive, unpack
from crosskern.importers import load_graph
from crosskern.suites.suite import read_suite
from crosskern.targets import TARGETS
from crosskern.verification.run_options import RunOptions
from crosskern.verification.subjects.generated import GeneratedJob

SUITES = ("h5_resnet8", "h5_vww", "pb_hey_snips", "pb_kws_gru", "savedmodel_kws")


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


@pytest.mark.parametrize("settings", ["", 'model = "model"'])
def test_a_saved_model_travels_whole(settings, corpus, tmp_path):
    suite = shutil.copytree(corpus / "savedmodel_kws", tmp_path / "here")
    suite.chmod(0o755)
    (suite / "suite.toml").write_text(settings)
    job = GeneratedJob("kws", suite, TARGETS["x86-avx2"], RunOptions(timeout=60))
    job = unpack(job, JobArchive(job).chunks(), tmp_path / "there")
    shutil.rmtree(suite)
    assert load_graph(read_suite(job.folder).model, {}).outputs[0].node.shape == (1, 12)
