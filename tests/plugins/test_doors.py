"""A plug-in's operators reach every command that reads a model."""

import sys

import numpy as np
import pytest

from tests.support.cluster import DaskCluster
from tests.support.models import RAMP, crosskern, run, run_module, save_case
from tests.support.plugins import EXAMPLE, write_model, write_plugin
from tests.support.slow import slow

PLUGIN = "--plugin", EXAMPLE / "plugin.py"


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    run(sys.executable, EXAMPLE / "make_suite.py", folder := tmp_path_factory.mktemp("example") / "loudness")
    return folder


def test_generate_and_run(suite, tmp_path):
    crosskern("generate", suite / "model.onnx", "-o", tmp_path / "project", *PLUGIN)
    assert (tmp_path / "project/src/custom/0/envelope.c").read_bytes() == (EXAMPLE / "envelope.c").read_bytes()
    crosskern("run", suite / "model.onnx", suite / "case0/input_0.npy", "-o", tmp_path / "out", *PLUGIN)
    assert np.array_equal(np.load(tmp_path / "out/output_1.npy"), np.load(suite / "case0/output_1.npy"))


def test_an_export_is_made_with_the_plug_in_and_runs_without_it(suite, tmp_path):
    crosskern("verify", suite, "--export", tmp_path / "export", *PLUGIN)
    assert "2 passed" in crosskern("verify", tmp_path / "export")


def test_a_suite_cannot_name_a_plug_in(tmp_path):
    write_model(tmp_path, "(float[2, 3] x) => (float[2, 3] y) { y = my.F(x) }")
    save_case(tmp_path / "case0", [RAMP], [RAMP])
    write_plugin(tmp_path, "open('ran', 'w')")
    assert "unsupported operators" in crosskern("verify", ".", cwd=tmp_path, status=2)
    (tmp_path / "suite.toml").write_text('plugin = "ops.py"')
    assert "plugin" in crosskern("verify", ".", cwd=tmp_path, status=2) and not (tmp_path / "ran").exists()


@slow
def test_worker_processes_profile_bench_and_pytest(suite):
    assert "4 passed" in crosskern("verify", suite, "-j", 2, "-t", "native", "-t", "generic", *PLUGIN)
    assert "follow_peaks" in crosskern("profile", suite, "--repeats", 1, *PLUGIN)
    assert "follow_peaks" in crosskern("profile", suite / "model.onnx", "--repeats", 1, *PLUGIN)
    assert "passed over" in crosskern("bench", suite, "--seconds", 0, *PLUGIN)
    (suite / "test_own.py").write_text("def test(crosskern_compile):\n    crosskern_compile('model.onnx')\n")
    assert "3 passed" in run_module("pytest", "--crosskern=.", f"--crosskern-plugin={PLUGIN[1]}", ".", cwd=suite)


@slow
def test_a_dask_worker_gets_the_plug_in_and_its_c_file(suite, tmp_path):
    with DaskCluster(tmp_path, hidden=EXAMPLE) as cluster:
        cluster.add_worker("one")
        cluster.wait_for("one")
        assert "2 passed" in crosskern("verify", suite, "--scheduler", cluster.address, *PLUGIN)


CUBE = """
    @crosskern.operator(onnx="my.Cube", torch="mine::cube", source="cube.c")
    def cube(c, x):
        c.cube(x, x.size, y := np.empty_like(x), twin=TWIN)
        return y

    def twin(x, count, y):
        y[...] = x**3
"""
RIGHT = "static void cube(const float* x, int n, float* y) { while (n--) y[n] = x[n] * x[n] * x[n]; }"
WRONG = RIGHT.replace("(n--)", "(--n)").replace("{ while", "{ *y = 9; while")


@slow
def test_debug_blames_a_c_function_that_differs_from_its_twin(tmp_path):
    write_model(tmp_path, "(float[2, 3] x) => (float[2, 3] y) { a = Neg(x) b = my.Cube(a) y = Softplus(b) }")
    save_case(tmp_path / "case0", [RAMP], [np.logaddexp(0, -(RAMP**3))])
    plugin = write_plugin(tmp_path, CUBE.replace("TWIN", "twin"), cube=RIGHT)
    crosskern("debug", tmp_path, "--plugin", plugin)
    (tmp_path / "cube.c").write_text(WRONG)
    assert "the plug-in's C function cube" in crosskern("debug", tmp_path, "--plugin", plugin, status=1)
    write_plugin(tmp_path, CUBE.replace("TWIN", "None"))
    assert "give its call a twin" in crosskern("debug", tmp_path, "--plugin", plugin, status=2)


@slow
@pytest.mark.parametrize("twin", ["twin", "None"])
def test_pytorch_records_and_debugs_an_operator_that_the_plug_in_defines_for_it(twin, tmp_path):
    definition = """
    import torch

    @torch.library.custom_op("mine::cube", mutates_args=())
    def in_pytorch(x: torch.Tensor) -> torch.Tensor:
        return x**3

    in_pytorch.register_fake(torch.empty_like)
    """
    plugin = "--plugin", write_plugin(tmp_path, CUBE.replace("TWIN", twin) + definition, cube=RIGHT)
    exporting = """
import ops, torch
class Model(torch.nn.Module):
    def forward(self, x):
        return ops.in_pytorch(x + 1).sin()
torch.export.save(torch.export.export(Model(), (torch.ones(4, 5),)), "model.pt2")
"""
    run(sys.executable, "-c", exporting, cwd=tmp_path)
    assert "--plugin" in crosskern("record", tmp_path / "model.pt2", "-o", suite := tmp_path / "suite", *plugin)
    assert "4 passed" in crosskern("verify", suite, *plugin)
    (tmp_path / "cube.c").write_text(WRONG)
    assert "the plug-in's C function cube" in crosskern("debug", suite, "--case", "case0", *plugin, status=1)


@slow
def test_reduce_finds_a_plug_in_that_differs_from_the_models_own_function(tmp_path):
    graph = """(float[2, 3] x) => (float[2, 3] y) { a = Neg(x) b = my.Cube(a) y = Softplus(b) }
        <domain: "my", opset_import: ["" : 19]> Cube (x) => (y) { square = Mul(x, x) y = Mul(square, x) }"""
    model = write_model(tmp_path / "source", graph)
    plugin = "--plugin", write_plugin(tmp_path, CUBE.replace("TWIN", "None"), cube=WRONG)
    crosskern("record", model, "--cases", 1, "-o", tmp_path / "suite", *plugin)
    output = crosskern("reduce", tmp_path / "suite", "-o", tmp_path / "small", *plugin)
    assert "1 layer" in output and "Cube" in output and "--plugin" in output
