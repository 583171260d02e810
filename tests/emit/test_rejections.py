"""What each door does with inputs that fail one of the generated code's checks."""

import json

import numpy as np
import pytest

import crosskern as package
from crosskern.ir.graph import Graph, Port, State
from crosskern.network import build, one_target
from crosskern.ops.basic import apply, constant, placeholder
from crosskern.ops.checks import collecting_checks
from crosskern.ops.movement import gather
from crosskern.options.switches import Options
from tests.support.models import crosskern, node, run, save_case, save_onnx

TABLE = np.arange(400, dtype="float32").reshape(100, 4)
LAYER = 'tokens "%s" */ \\ ??/'
REASON = f"Gather {LAYER!r}: an index is not within -100 to 99"
PROGRAM = r"""
#include <stdio.h>
#include "net.h"

static _Alignas(NET_ALIGNMENT) char arena[NET_ARENA_SIZE];

int main(void) {
  const int64_t tokens[][2] = {{1, 50256}, {INT64_MIN, 1}, {INT64_MAX, 1}, {-101, 1}, {-100, 99}};
  float rows[2][4];
  crosskern_context context = {.size = sizeof context, .arena = arena};
  for (int i = 0; i < 5; ++i) {
    const int status = net_run((const void *[]){tokens[i]}, (void *[]){rows}, &context);
    printf("%d %s\n", status, net_error(status));
  }
  printf("%g %g\n", rows[0][0], rows[1][3]);
  return 0;
}
"""


@pytest.fixture
def model(tmp_path):
    nodes = [node("Gather", ["table", "tokens"], ["rows"], LAYER)]
    return save_onnx(tmp_path / "suite/model.onnx", nodes, {"tokens": np.int64([0, 0])}, ["rows"], {"table": TABLE})


def test_a_c_program_learns_the_layer_and_stays_within_its_memory(model, tmp_path):
    crosskern("generate", model, "-o", out := tmp_path / "out", "--name", "net", "-t", "generic")
    (out / "main.c").write_text(PROGRAM)
    (out / "app").mkdir()
    (out / "app/CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(app C CXX)\n"
        "add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)\n"
        "add_link_options(-fsanitize=address,undefined)\n"
        "add_subdirectory(.. net)\nadd_executable(app ../main.c)\ntarget_link_libraries(app net)\n"
    )
    run("cmake", "-S", out / "app", "-B", out / "build")
    run("cmake", "--build", out / "build", "--target", "app")
    assert run(out / "build/app").splitlines() == [*[f"256 {REASON}"] * 4, "0 no error", "0 399"]
    assert json.loads((out / "manifest.json").read_text())["checks"] == [REASON]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_rejected_run_leaves_the_state_alone(threads, target):
    """Enough rows for threads to divide the steps. The state's update does not depend on the indices."""
    tokens, count = placeholder((40000,), np.dtype("int32")), placeholder((), TABLE.dtype)
    with collecting_checks() as checks:
        rows = apply("add", gather(constant(TABLE), tokens, 0), count)
    state = State(count, apply("add", count, 1), np.zeros((), TABLE.dtype))
    graph = Graph((Port("tokens", tokens),), (Port("rows", rows),), (state,), tuple(checks))
    good = np.arange(tokens.size, dtype="int32") % 100
    with build(graph, target, Options(threads=threads)).start() as runner:
        for runs, place in enumerate((0, 23456, -1)):
            bad = good.copy()
            bad[place] = 50256
            with pytest.raises(package.InputError, match="an index is not within -100 to 99"):
                runner.run(bad)
            np.testing.assert_array_equal(runner.run(good)[0], TABLE[good] + runs)


def test_python_raises_and_goes_on(model):
    with package.compile(model) as network:
        with pytest.raises(package.InputError) as raised:
            network.run(np.int64([1, 100]))
        assert str(raised.value) == REASON
        np.testing.assert_array_equal(network.run(np.int64([1, -1]))[0], TABLE[[1, -1]])


def test_commands(model, tmp_path):
    """The expected values are those that clamping the index would give."""
    suite, tokens = model.parent, model.parent / "bad/input_0.npy"
    save_case(suite / "bad", [np.int64([1, 50256])], [TABLE[[1, 99]]])
    save_case(suite / "good", [np.int64([1, 99])], [TABLE[[1, 99]]])
    assert REASON in crosskern("run", model, tokens, "-o", tmp_path / "outputs", status=2)
    assert not list(tmp_path.glob("outputs/*.npy"))
    crosskern("generate", model, "-o", tmp_path / "out", "--name", "net", "-t", "native")
    crosskern("build", tmp_path / "out")
    for options in ([], ["--library", tmp_path / "out/build" / one_target("native").name / "libnet.so"]):
        crosskern("verify", suite, *options, "--json", tmp_path / "results.json", status=1)
        bad, good = json.loads((tmp_path / "results.json").read_text())["results"]
        assert (bad["outcome"], good["outcome"]) == ("failed", "passed")
        assert REASON in bad["message"]
    assert "an index is not within" in crosskern("debug", suite, "--case", "bad", "--against", "numpy", status=1)
    assert "seeded" in crosskern("profile", model)
