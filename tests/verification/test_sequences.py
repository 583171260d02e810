"""Cases that are sequences of steps, wherever they run."""

import json
import tracemalloc

import numpy as np
import pytest

from crosskern import verify
from crosskern.reports.json import read_report
from tests.reports.test_html import in_browser
from tests.support.cluster import DaskCluster
from tests.support.models import crosskern, doubling_suite, node, normal, save_case, save_onnx
from tests.support.recording import command
from tests.support.slow import slow
from tests.support.streams import SETTINGS, SPIKE, frames, smoothed, stream_suite

FAULTY = {"limit": 20}  # which only the spike reaches


def first_wrong(results):
    return [result.sequence.first_wrong_step for result in results]


@pytest.mark.parametrize("target", ["native", "onnxruntime", "cortex-m4"])
def test_the_state_is_kept_and_the_first_wrong_step_is_named(target, tmp_path):
    suites = [stream_suite(tmp_path / "right"), stream_suite(tmp_path / "wrong", **FAULTY)]
    right, wrong = verify(suites, target, strict=True)
    assert (right.outcome, right.sequence.steps, right.sequence.wrong_steps) == ("passed", 60, 0)
    assert (wrong.outcome, wrong.sequence.first_wrong_step) == ("failed", SPIKE + 1)
    assert [mismatch.index for mismatch in wrong.outputs[0].worst] == [(0, 3)]


def test_each_sequence_starts_from_a_reset_beside_single_runs(tmp_path):
    suite, x = stream_suite(tmp_path), frames()[:1]
    save_case(suite / "case1", [frames()[::-1]], [smoothed(frames()[::-1])])
    save_case(suite / "single", [x[0]], [smoothed(x)[0]])
    (suite / "suite.toml").write_text(SETTINGS.replace("true", '["case*"]'))
    results = verify(suite, strict=True)
    assert results and [result.sequence and result.sequence.steps for result in results] == [60, 60, None]
    assert "has 2 sequences of 60 steps" in command("verify", suite, "-v")


@pytest.mark.parametrize(
    ("error", "trend"),
    [
        (lambda n: 1e-3 * 1.1**n, "grows"),
        (lambda n: 1e-3 * n, "grows"),
        (lambda n: 0.5 * (n >= 20), "steady"),
        (lambda n: 0.5 * (n == 20), "fades"),
        (lambda n: 0.5 * (n == 59), "unknown"),
        (lambda n: np.where(n < 40, 0.5, np.inf), "grows"),
        (lambda n: np.where(n < 5, 50.0**n, np.inf), "grows"),
        (lambda n: np.where(n < 5, 0, np.inf), "steady"),
    ],
)
def test_it_says_whether_the_error_grows(error, trend, tmp_path):
    suite, errors = stream_suite(tmp_path), error(np.arange(60))
    np.save(suite / "case0/output_0.npy", (smoothed(frames()) + errors[:, None, None]).astype(np.float32))
    (result,) = verify(suite, atol=0.04, rtol=0)
    assert result.sequence.trend == trend
    np.testing.assert_allclose(result.sequence.errors[0], errors, rtol=0.01, atol=2e-5)


def test_every_report_has_the_step(tmp_path):
    suite = stream_suite(tmp_path / "suite", **FAULTY)
    reports = [word for kind in ("json", "junit", "html") for word in (f"--{kind}", tmp_path / f"r.{kind}")]
    said = "step 24 of the sequence is the first that is wrong (36 of 60 are), and the error does not grow"
    assert said in crosskern("verify", suite, *reports, status=1)
    assert json.loads((tmp_path / "r.json").read_text())["results"][0]["sequence"]["first_wrong_step"] == 24
    assert first_wrong(read_report(tmp_path / "r.json").results) == [24]
    assert 'name="case0.first_wrong_step" value="24"' in (tmp_path / "r.junit").read_text()
    page, _ = in_browser(tmp_path, "r.html")
    assert "first wrong: step 24" in page.text and "polyline" in page.tags


def test_on_a_board_from_an_export_and_on_a_cluster(lab, tmp_path):
    suites = [stream_suite(tmp_path / "suites/right"), stream_suite(tmp_path / "suites/wrong", **FAULTY)]
    lab.enter("b", lab.board(), ["generic"])
    assert first_wrong(verify(suites, board="b")) == [None, SPIKE + 1]
    command("verify", *suites, "-t", "generic", "--export", tmp_path / "export")
    assert first_wrong(verify(tmp_path / "export", board="b")) == [None, SPIKE + 1]
    with DaskCluster(tmp_path / "cluster", tmp_path / "suites") as cluster:
        cluster.add_worker("one")
        cluster.wait_for("one")
        assert first_wrong(verify(suites, "generic", scheduler=cluster.address)) == [None, SPIKE + 1]


def test_a_suite_that_never_uses_the_state_is_weak_also_for_a_library_and_an_export(tmp_path):
    suite = stream_suite(tmp_path / "suite", decay=-50)
    command("generate", suite / "model.onnx", "--state", "s=next", "-o", tmp_path / "project")
    command("build", tmp_path / "project")
    (library,) = tmp_path.glob("project/build/*/*.so")
    assert first_wrong(verify(suite, library=library)) == [2]
    save_case(suite / "case0", [frames()[:2]], [smoothed(frames()[:2])])  # which the wrong update gets right
    command("verify", suite, "--export", tmp_path / "export")
    for path, options in (suite, {}), (suite, {"library": library}), (tmp_path / "export", {}):
        (result,) = verify(path, strict=True, **options)
        assert result.outcome == "failed" and ["has a state" in warning for warning in result.warnings] == [True]


@pytest.mark.parametrize("cleared", [8, 7])
def test_a_reset_is_tried_even_if_there_is_one_sequence(cleared, tmp_path):
    suite, x = doubling_suite(tmp_path / "suite", "sequences = true", shape=(8,)), normal(5, 8)
    save_case(suite / "case0", [x], [x.cumsum(0)])
    (adapter := tmp_path / "adapter.c").write_text(f"""
        static float sum[8];
        int crosskern_reset(void) {{ for (int n = 0; n < {cleared}; n++) sum[n] = 0; return 0; }}
        int crosskern_run(const void* const* x, void* const* y) {{
          for (int n = 0; n < 8; n++) ((float*)y[0])[n] = sum[n] += ((const float*)x[0])[n];
          return 0;
        }}
    """)
    (result,) = verify(suite, adapter=adapter)
    assert result.passed if cleared == 8 else result.exit_status == 1 and "after a reset its step 0" in result.message


def test_a_sequence_that_a_constant_would_pass_is_weak(tmp_path):
    suite = stream_suite(tmp_path)
    save_case(suite / "case0", [0 * frames()], [0 * frames()])
    assert "all zeros would pass" in verify(suite)[0].warnings[0]


def test_the_default_tolerance_is_scaled_to_the_whole_sequence(tmp_path):
    suite = doubling_suite(tmp_path, "sequences = true")
    x = normal(3, 2, 3) * np.float32([1e-2, 1e-9, 1e-2])[:, None, None]
    save_case(suite / "case0", [x], [2 * x + np.float32(1e-8)])
    assert verify(suite)
    save_case(suite / "case0", [x], [2 * x + np.float32(9e-5)])
    assert not verify(suite)


def test_a_rejection_names_its_step(tmp_path):
    nodes, table = [node("Gather", ["table", "i"], ["y"])], normal(4, 3)
    save_onnx(tmp_path / "model.onnx", nodes, {"i": np.zeros(1, np.int64)}, ["y"], {"table": table})
    save_case(tmp_path / "case", [np.array([[0], [1], [9], [2]])], [table[[[0], [1], [3], [2]]]])
    (tmp_path / "suite.toml").write_text("sequences = true")
    (result,) = verify(tmp_path)
    assert (result.outcome, result.sequence.first_wrong_step) == ("failed", 2) and "in step 2 " in result.message


def test_the_dearest_step_counts_against_the_budget_of_instructions(tmp_path):
    suite = stream_suite(tmp_path)
    (spent,) = verify(suite, "cortex-m4", max_instructions=10**6)[0].budget
    assert 64 < spent.value < 60 * 64 and not verify(suite, "cortex-m4", max_instructions=spent.value - 1)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("output_0", smoothed(frames())[:-1], "input_0.npy has 60 step(s) and output_0.npy has 59"),
        ("input_0", np.float32(1), "holds no steps"),
        ("input_0", frames()[:0], "holds no steps"),
    ],
)
def test_files_that_are_no_sequence(name, array, message, tmp_path):
    np.save(stream_suite(tmp_path) / f"case0/{name}.npy", array)
    (result,) = verify(tmp_path)
    assert result.exit_status == 2 and message in result.message


def test_steps_in_any_layout_or_in_an_archive(tmp_path):
    suite = stream_suite(tmp_path)
    np.save(suite / "case0/input_0.npy", np.asfortranarray(frames()[:, 0].astype(">f4")))
    (suite / "case0/output_0.npy").unlink()
    np.savez_compressed(suite / "case0/output_0.npz", *smoothed(frames()))
    assert verify(suite)
    (suite / "case0/output_0.npz").write_bytes(b"PK")
    assert "is damaged" in verify(suite)[0].message


def test_memory_does_not_grow_with_the_steps(tmp_path):
    suite, peaks = doubling_suite(tmp_path, "sequences = true", shape=(1, 1 << 14)), []
    for steps in (80, 80, 800):
        save_case(suite / "case0", [x := normal(steps, 1, 1 << 14)], [2 * x])
        tracemalloc.start()
        (result,) = verify(suite)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert result.passed and len(result.sequence.errors[0]) <= 256
    assert peaks[2] < peaks[1] + x.nbytes / 5


STREAMS = {
    "onnx_silero_vad": ["--state", "state=stateN", "--input", "input=1x576"],
    "onnx_dtln1": ["--state", "input_3=tf_op_layer_stack_2", "--range", "0:8"],
    "tflite_dtln_int8": [],
}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, "native") for name in STREAMS),
        *(pytest.param(name, "aarch64-neon", marks=slow) for name in STREAMS),
        pytest.param("tflite_dtln_int8", "cortex-m55", marks=slow),
    ],
)
def test_real_streams(name, target, corpus, tmp_path):
    (model,) = (corpus / name).glob("model.*")
    command("record", model, "-o", tmp_path, "--steps", 500, "--cases", 1, *STREAMS[name])
    (result,) = verify(tmp_path, target, strict=True)
    assert result.passed and result.sequence.steps == 500
