import numpy as np

from crosskern.build.cmake import Products, build_project
from crosskern.compiler import compile_graph
from crosskern.emit import Project, write_project
from crosskern.importers import load_graph
from crosskern.network import build
from crosskern.targets import TARGETS
from tests.support.models import node, run, save_onnx

WEIGHTS = np.random.default_rng(0).random((256, 256), np.float32)


def dense(folder):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Softmax", ["h"], ["y"])]
    return load_graph(save_onnx(folder / "model.onnx", nodes, {"x": (1, 256)}, ["y"], {"w": WEIGHTS}), {})


def test_code_is_told_from_weights_on_every_target_and_from_the_cache(tmp_path, target):
    sizes = build(dense(tmp_path), target).sizes
    assert 200 < sizes.code < 30_000 and WEIGHTS.nbytes <= sizes.weights < 1.1 * WEIGHTS.nbytes
    assert sizes.arena >= 256 * 4 and sizes.state == 0
    assert build(dense(tmp_path), target).sizes == sizes


def test_agrees_with_binutils(tmp_path):
    graph, target, products = dense(tmp_path), TARGETS["generic"], Products(tmp_path / "build", "model")
    write_project(Project("model", compile_graph(graph, [target]).files), tmp_path / "project")
    build_project(tmp_path / "project", products, target)
    total = int(run("size", "--totals", products.static_library).splitlines()[-1].split()[3])
    sizes = build(graph, target).sizes
    assert sizes.code + sizes.weights == total


def test_link_time_optimisation_does_not_hide_the_code(tmp_path, monkeypatch):
    plain = build(dense(tmp_path), TARGETS["generic"]).sizes.code
    monkeypatch.setenv("CXXFLAGS", "-flto")
    assert plain / 2 < build(dense(tmp_path), TARGETS["generic"]).sizes.code < plain + 10_000
