"""Any number of threads gives the same bits, from the default pool or from the caller's."""

import json
import math

import numpy as np
import pytest

import crosskern
from crosskern.compiler import compile_graph
from crosskern.emit import project
from crosskern.lowering import bands, lower, threads, winograd
from crosskern.network import build, one_target
from crosskern.options.switches import Options
from crosskern.passes import optimise
from crosskern.targets import TARGETS
from tests.kernels.cases import FAMILIES, dense_window, integer_dense_window
from tests.support import models
from tests.support.graphs import Batch
from tests.support.models import node, run, run_onnxruntime, save_case, save_onnx
from tests.support.slow import is_native, slow_unless_native

PROGRAM = r"""
#include <stdio.h>
#include <string.h>
#include "net.h"

static void backwards(void *calls, size_t count, void (*task)(void *, size_t), void *argument) {
  ++*(int *)calls;
  while (count--) task(argument, count);
}

int main(void) {
  static _Alignas(NET_ALIGNMENT) char arena[NET_ARENA_SIZE];
  static float x[NET_INPUT_0_SIZE / 4], y[2][NET_OUTPUT_0_SIZE / 4];
  const void *inputs[] = {x};
  void *outputs[] = {y[0], y[1]};
  int calls = 0;
  crosskern_context plain = {.size = sizeof plain, .arena = arena}, own = plain;
  own.parallel_for = backwards;
  own.pool = &calls;
  for (size_t i = 0; i < NET_INPUT_0_SIZE / 4; ++i) x[i] = (float)(i % 7);
  for (int i = 0; i < 3; ++i) if (net_run(inputs, outputs, &plain)) return 1;
  if (net_run(inputs, outputs + 1, &own)) return 2;
  printf("%d %d %d\n", calls > 0, !memcmp(y[0], y[1], sizeof y[0]), y[0][0] != 0);
}
"""


@pytest.fixture
def suite(tmp_path):
    b, nodes = Batch(), [node("Conv", ["x", "v"], ["t"], pads=[1] * 4), node("Conv", ["t", "w"], ["y"])]
    weights, x = {"v": b.values((32, 32, 3, 3)) / 17, "w": b.values((32, 32, 1, 1)) / 6}, b.values((1, 32, 48, 48))
    model = save_onnx(tmp_path / "suite/model.onnx", nodes, {"x": x}, ["y"], weights)
    save_case(model.parent / "case0", [x], run_onnxruntime(model, {"x": x}))
    return model.parent


def test_every_kind_of_step_gives_the_same_bits(target, monkeypatch):
    if target.name != "armv7-neon":
        slow_unless_native(target)
    b, counts = Batch(list(target.name.encode())), (2, 7) if is_native(target) else (3,)
    for module, name, value in (threads, "MIN_CYCLES", 1), (bands, "MIN_CYCLES", 1), (project, "_POOL_CYCLES", 0):
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(winograd, "_WORTHWHILE", math.inf)
    for family in [*FAMILIES.values(), dense_window, integer_dense_window]:
        b.output(family(b), family.__name__)
    expected = b.run(target)
    for count in counts:
        manifest = json.loads(compile_graph(b.graph, [target], Options(threads=count)).files["manifest.json"])
        parts = [step["parts"] for step in manifest["targets"][target.name]["steps"]]
        assert max(parts) == 1 if target.has_hvx else np.median(parts) > 1
        with build(b.graph, target, Options(threads=count)).start() as runner:
            for port, actual, wanted in zip(b.outputs, runner.run(*b.arrays), expected, strict=True):
                np.testing.assert_array_equal(actual.view(np.uint8), wanted.view(np.uint8), port.name)


@pytest.mark.parametrize("name", ["x86-avx2", "x86-avx512"])
def test_the_bands_of_threads_do_not_change_how_winograd_sums(name, monkeypatch):
    monkeypatch.setattr(bands, "MIN_CYCLES", 1)
    monkeypatch.setattr(winograd, "_WORTHWHILE", math.inf)
    b = Batch()
    for _ in range(40):
        b.output(dense_window(b), "y")

    def methods(count):
        steps = lower(optimise(b.graph), TARGETS[name], Options(threads=count)).steps
        products = (step.nests[1].kernel for step in steps if step.name == "winograd")
        return [(kernel.name, "Paired" in kernel.parameters) for kernel in products]

    assert len(set(methods(1))) > 1 and methods(1) == methods(2) == methods(7)


@pytest.mark.parametrize(
    ("count", "settings", "has_pool"), [(3, [], True), (3, ["-DCROSSKERN_POOL=OFF"], False), (1, [], False)]
)
def test_a_c_program_with_its_own_parallel_for(count, settings, has_pool, suite, tmp_path):
    models.crosskern("generate", suite / "model.onnx", "-o", tmp_path / "net", "--name", "net", "--threads", count)
    run("cmake", "-S", tmp_path / "net", "-B", tmp_path / "build", "-DCROSSKERN_WERROR=ON", *settings)
    run("cmake", "--build", tmp_path / "build", "--target", "net")
    (tmp_path / "main.c").write_text(PROGRAM)
    run("cc", "-Inet/include", "main.c", "build/libnet.a", "-lm", "-pthread", cwd=tmp_path)
    assert run(tmp_path / "a.out").split() == [str(int(count > 1)), "1", "1"]
    assert ("pthread" in run("nm", tmp_path / "build/libnet.a")) == has_pool


def test_the_pool_has_no_race(suite, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-Werror -fsanitize=thread")
    monkeypatch.setenv("TSAN_OPTIONS", "halt_on_error=1")
    assert crosskern.verify(suite, one_target("native").name, threads=3)


def test_the_switches_reach_suites_and_commands(suite):
    (suite / "suite.toml").write_text('winograd = false\n[matrix]\nthreads = [1, 2]\noptimize = ["size"]')
    assert [(result.variant, result.outcome) for result in crosskern.verify(suite)] == [
        ("optimize-size+threads-1", "passed"),
        ("optimize-size+threads-2", "passed"),
    ]
    assert "2 threads" in models.crosskern("bench", suite, "--threads", 2, "--seconds", 0)
    assert "from 1 to 64" in models.crosskern("verify", suite, "--threads", 0, status=2)
    with pytest.raises(crosskern.InputError, match="choose speed or size"):
        crosskern.compile(suite / "model.onnx", optimize="fast")
