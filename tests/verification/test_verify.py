import os
import shutil

import numpy as np
import onnx
import pytest

from crosskern import InputError, Results, verify
from crosskern.arrays import read_array
from tests.support.compilers import before_each_run, wrap_compiler
from tests.support.models import RAMP, ROOT, crosskern, doubling_model, doubling_suite, node, save_case, save_onnx


def test_the_results_are_true_only_if_all_pass(tmp_path):
    assert verify(doubling_suite(tmp_path / "good"))
    assert not verify(doubling_suite(tmp_path / "bad", error=0.01))
    assert not Results()


@pytest.mark.parametrize("jobs", [1, 2])
def test_one_suite_never_stops_the_others(tmp_path, jobs):
    (doubling_suite(tmp_path / "a") / "model.onnx").write_bytes(b"junk")
    doubling_suite(tmp_path / "b", error=1)
    doubling_suite(tmp_path / "deeper/c")
    results = verify(tmp_path, jobs=jobs)
    assert [(r.suite, r.outcome) for r in results] == [("a", "error"), ("b", "failed"), ("c", "passed")]
    assert results.exit_status == 1


def test_dynamic_dimensions_come_from_each_case(tmp_path):
    doubling_suite(tmp_path, shape=["n", 3])
    save_case(tmp_path / "case10", [RAMP[:1]], [2 * RAMP[:1]])
    save_case(tmp_path / "case2", [RAMP.T], [2 * RAMP.T])
    assert [(r.case, r.exit_status) for r in verify(tmp_path)] == [("case0", 0), ("case2", 2), ("case10", 0)]


def test_onnx_test_data_and_a_model_kept_elsewhere(tmp_path):
    doubling_model(tmp_path / "models/net.onnx")
    case = tmp_path / "suite/test_data_set_0"
    case.mkdir(parents=True)
    (case.parent / "suite.toml").write_bytes(b'\xef\xbb\xbfmodel = "../models/net.onnx"\r\n')
    onnx.save_tensor(onnx.numpy_helper.from_array(RAMP), case / "input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(2 * RAMP), case / "output_0.pb")
    (case / "._input_0.pb").write_bytes(b"litter")
    assert [(r.suite, r.passed) for r in verify(tmp_path)] == [("suite", True)]


def test_a_suite_that_has_gone_is_not_passed_over(tmp_path):
    doubling_suite(tmp_path / "here")
    (tmp_path / "gone").symlink_to("nowhere")
    assert [(r.suite, r.exit_status) for r in verify(tmp_path)] == [("gone", 2), ("here", 0)]


def test_a_full_list_of_inputs_orders_the_files(tmp_path):
    save_onnx(tmp_path / "m.onnx", [node("Sub", ["a", "b"], ["y"])], {"a": RAMP, "b": RAMP}, ["y"])
    save_case(tmp_path / "case", [RAMP, 3 * RAMP], [2 * RAMP])
    (tmp_path / "suite.toml").write_text('inputs = ["b", "a"]')
    assert verify(tmp_path)


def edit_input(suite, change):
    (path := suite / "case0/input_0.npy").write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("rows", [2, 20_000])
def test_every_version_of_npy_small_and_mapped(version, rows, tmp_path):
    array = np.asfortranarray(np.arange(3 * rows).reshape(rows, 3), ">f4")
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array(file, array, version)
    assert np.array_equal(read := read_array(tmp_path / "a.npy"), array) and read.dtype == np.float32


def test_npy_flags_are_honoured(tmp_path):
    save_case(doubling_suite(tmp_path) / "case0", [np.asfortranarray(RAMP)], [(2 * RAMP).astype(">f4")])
    assert verify(tmp_path)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda s: shutil.rmtree(s / "case0"), "has no cases"),
        (shutil.rmtree, "does not exist"),
        (lambda s: (s / "case1").symlink_to("gone"), "a link to nothing"),
        (lambda s: (s / "scale_0.25").symlink_to("gone"), "a link to nothing"),
        (lambda s: (s / "suite.toml").symlink_to("gone"), "a link to nothing"),
        (lambda s: (s / "SUITE.TOML").symlink_to("gone"), "a link to nothing"),
        (lambda s: [(s / name).touch() for name in ("suite.toml", "Suite.toml")], "Suite.toml and suite.toml; keep"),
        (lambda s: (s / "suite.toml.txt").touch(), "rename it to suite.toml"),
        (lambda s: (s / "case0/input_0.npy").rename(s / "case0/input0.npy"), "has input0.npy; number them"),
        (lambda s: (s / "model.onnx").unlink(), "holds no model"),
        (lambda s: doubling_model(s / "other.onnx"), "choose one with `model`"),
        (lambda s: (s / "case0/output_0.npy").unlink(), "has 1 output(s) (y), but got 0"),
        (lambda s: np.save(s / "case0/input_1.npy", RAMP), "has 1 input(s) (x), but got 2"),
        (lambda s: np.save(s / "case0/output_2.npy", RAMP), "number them from output_0 up"),
        (lambda s: np.save(s / "case0/input_0.npy", RAMP[0]), "has shape [2, 3], so [3] does not fit"),
        (lambda s: os.truncate(s / "case0/output_0.npy", 140), "truncated"),
        (lambda s: os.truncate(s / "case0/output_0.npy", 40), "truncated or damaged header"),
        (lambda s: os.truncate(s / "case0/output_0.npy", 0), "is empty"),
        (lambda s: edit_input(s, lambda data: data.replace(b"\n", b"\r\n")), "copied as text"),
        (lambda s: edit_input(s, lambda data: data * 2), "holds several arrays"),
        (lambda s: edit_input(s, lambda data: data * 1000), "holds several arrays"),
        (lambda s: edit_input(s, lambda data: b"PK\3\4" + data), "not with savez"),
        (lambda s: np.save(s / "case0/input_0.npy", np.array([{}]), allow_pickle=True), "Python objects"),
        (lambda s: (s / "case0/input_0.npy").write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
    ],
)
def test_bad_suites(damage, words, tmp_path):
    damage(suite := doubling_suite(tmp_path / "suite"))
    (result,) = verify(suite)
    assert (result.exit_status, result.log) == (2, "") and words in result.message


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ('output = ["y"]', "unknown key 'output'; did you mean 'outputs'?"),
        ("[tolerance]\nfoo = 1", "unknown key 'tolerance.foo'; the keys there are rtol"),
        ("[tolerance.outputs.y]\nrtoll = 1", "did you mean 'rtol'?"),
        ("[tolerance.outputs.z]\nrtol = 1", "the outputs are ['y']"),
        ("[tolerance.targets.arm]\nrtol = 1", "the targets installed here are generic"),
        ("[tolerance]\natol = nan", "tolerance.atol = nan"),
        ("[tolerance]\natol = true", "tolerance.atol = True"),
        ("[tolerance]\nmax_incorrect_percent = 101", "give a number from 0 to 100"),
        ("model = ", "not valid TOML"),
    ],
)
def test_bad_settings(settings, words, tmp_path):
    (result,) = verify(doubling_suite(tmp_path, settings))
    assert result.exit_status == 2 and "suite.toml" in result.message and words in result.message


@pytest.mark.parametrize("arguments", [{"targets": "z80"}, {"targets": []}, {"rtol": -1}, {"jobs": 0}, {"timeout": 0}])
def test_bad_arguments_raise(arguments, tmp_path):
    with pytest.raises(InputError):
        verify(doubling_suite(tmp_path), **arguments)


def test_the_most_specific_tolerance_wins(tmp_path):
    def atol(settings, **flags):
        return verify(doubling_suite(tmp_path, settings), "generic", **flags)[0].outputs[0].tolerance.atol

    settings = "[tolerance]\natol = 1\n[tolerance.targets.armv7-neon]\natol = 9\n"
    assert atol(settings) == 1
    assert atol(settings := settings + "[tolerance.targets.generic]\natol = 2\n") == 2
    assert atol(settings := settings + "[tolerance.outputs.0]\natol = 3\n") == 3
    assert atol(settings, atol=4) == 4


def test_a_tolerance_for_floats_does_not_loosen_integers(tmp_path):
    nodes = [node("Relu", ["x"], ["y"]), node("ArgMax", ["x"], ["label"], axis=1, keepdims=0)]
    save_onnx(tmp_path / "m.onnx", nodes, {"x": RAMP}, ["y", "label"])
    save_case(tmp_path / "case", [RAMP], [RAMP.clip(0), np.int64([2, 1])])
    assert not verify(tmp_path, atol=5)
    (tmp_path / "suite.toml").write_text("[tolerance.outputs.label]\natol = 1")
    assert verify(tmp_path)


@pytest.mark.parametrize(
    ("edit", "stage", "words"),
    [
        (before_each_run("__builtin_trap();"), "run", "crashed"),
        (before_each_run("for (volatile int forever = 1; forever;) {}"), "run", "no answer in 0.5 s"),
        ("s/tiles<6,/tiles<7,/", "run", "Segmentation fault"),  # one element too far
        ("s/tiles<6,/tiles<5,/", "compare", ""),  # one too few: the poison shows
        (before_each_run("not C++;"), "build", "did not compile"),
    ],
)
def test_faults_in_generated_code_fail_every_case(edit, stage, words, tmp_path, monkeypatch):
    wrap_compiler(tmp_path, monkeypatch, edit)
    save_case(doubling_suite(tmp_path) / "zeros", [0 * RAMP], [0 * RAMP])
    results = verify(tmp_path, timeout=0.5)
    assert [(r.exit_status, r.stage, words in r.message) for r in results] == [(1, stage, True)] * 2


@pytest.mark.parametrize(
    ("compiler", "words"),
    [("/no/such/c++", "unset CXX"), ("false", "does not work"), ("c++ -labsent", "does not work")],
)
def test_a_broken_toolchain_is_not_the_codes_fault(compiler, words, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    (result,) = verify(doubling_suite(tmp_path))
    assert (result.exit_status, result.outcome) == (3, "error") and words in result.message


@pytest.mark.parametrize("target", ["hexagon-hvx"], indirect=True)
def test_offload_is_reported_and_can_be_required(tmp_path, target):
    suites = ROOT / "examples/digits_int8", ROOT / "examples/digits_mlp"
    output = crosskern("verify", "-v", *suites, "-t", target.name, "--require-offload", 90, status=1)
    assert "digits_int8 on hexagon-hvx: 100% of" in output and "digits_mlp on hexagon-hvx: 0% of" in output
    assert "not on it (" in output and "below the required 90%" in output and "2 passed, 2 failed" in output
    crosskern("verify", *suites, "-t", target.name, "--export", tmp_path)
    assert [result.passed for result in verify(tmp_path, require_offload=90)] == [True, True, False, False]
    assert "add -t hexagon-hvx" in crosskern("verify", *suites, "--require-offload", 90, status=2)
