"""Open dimensions and tied states, through the C interface and through `crosskern.compile`."""

import json

import numpy as np
import pytest

import crosskern
from crosskern.importers import convert, read_model, select
from crosskern.network import build, one_target
from crosskern.options.sizing import Sizing
from tests.support import models
from tests.support.graphs import assert_matches
from tests.support.models import RAMP, ROOT, doubling_model, run
from tests.support.sequences import DEPTH, DIMS, GROUPS, STATE, language_model, logits, parsed

FLAGS = "--dim", "tokens=1..12", "--dim", "past=0..40", "--state", "past.*=present.*"
IDS = np.random.default_rng(0).integers(0, 50, 41)

# It checks what a token changes in the state, and that sizes out of bounds are refused before anything is read.
PROGRAM = """
#include <stdio.h>
#include <string.h>
#include "lm.h"
_Alignas(64) static char arena[LM_ARENA_SIZE], state[LM_STATE_SIZE], before[LM_STATE_SIZE];
static int64_t ids[12], mask[52];
static float logits[12 * 50];
int main(void) {
  const crosskern_context context = {sizeof context, arena, state, 0, 0};
  const void *inputs[] = {ids, mask};
  void *outputs[] = {logits};
  for (int i = 0; i < 52; ++i) mask[i] = 1;
  if (lm_reset(&context) || lm_run(inputs, outputs, &context) < CROSSKERN_ERROR_CHECK) return 1;
  int64_t runs[][2] = {{7, 7}, {0, 7}, {13, 20}, {-1, 6}, {1LL << 32 | 1, 8}, {1, 9}, {1, 8}};
  for (int n = 0; n < 7; ++n) {
    memcpy(before, state, sizeof state);
    const int status = lm_run_dims(inputs, outputs, runs[n], &context);
    int changed = 0;
    for (size_t i = 0; i < sizeof state; i += 4) changed += memcmp(before + i, state + i, 4) != 0;
    printf("%d %s\\n", changed, status ? lm_error(status) : "ok");
  }
}
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("lm") / "lm.onnx")


@pytest.fixture(scope="module")
def project(model):
    models.crosskern("generate", model, "-o", folder := model.parent / "project", *FLAGS)
    return folder


@pytest.fixture(scope="module")
def example(project):
    run("cmake", "-S", ROOT / "examples/text", "-B", folder := project.parent / "build", f"-DMODEL={project}")
    run("cmake", "--build", folder, "--target", "generate")
    return folder


def test_a_token_writes_only_its_slot_and_a_bad_size_nothing(project, example, tmp_path):
    (tmp_path / "main.c").write_text(PROGRAM)
    run("cc", "-I", project / "include", tmp_path / "main.c", *example.rglob("liblm.a"), "-lm", "-o", tmp_path / "main")
    slot, outside = 2 * GROUPS * DEPTH, "0 the dimension 'tokens' is not within 1 to 12"
    *lines, mismatch, token = run(tmp_path / "main").splitlines()
    assert lines == [f"{7 * slot + 1} ok", *[outside] * 4] and token == f"{slot + 1} ok"
    assert mismatch == "0 an input's extent must be tokens+past, but is not"


def test_the_example_generates_the_reference_tokens(model, example, tmp_path):
    ids = IDS[:15].tolist()  # more than one run takes
    for _ in range(9):
        ids.append(int(logits(model, ids)[0, -1].argmax()))
    (tmp_path / "words").write_bytes(b"".join(b"<%d>\0" % n for n in range(50)))
    assert run(example / "generate", tmp_path / "words", 9, *ids[:15]) == "".join(f"<{n}>" for n in ids) + "\n"


def test_attention_and_the_norm_are_one_step_each(project):
    (plan,) = json.loads((project / "manifest.json").read_text())["targets"].values()
    kernels = [step["kernel"] for step in plan["steps"] if step["dtype"] == "float32"]
    assert kernels.count("attention") == kernels.count("rows") == 1 and "reduce" not in kernels


def test_a_full_cache_is_refused_and_a_reset_empties_it(model):
    def feed(start, stop):
        return network.run(IDS[None, start:stop], np.ones((1, stop), np.int64))[0]

    with crosskern.compile(model, dims=DIMS, state=STATE) as network:
        expected = logits(model, IDS)
        for start in range(0, 36, 12):
            assert_matches(feed(start, start + 12), expected[:, start : start + 12])
        with pytest.raises(crosskern.InputError, match="the state is full: its dimension 'past' would be above 40"):
            feed(36, 41)
        with pytest.raises(crosskern.InputError, match="an index is not within"):
            network.run(np.array([[50]]), np.ones((1, 37), np.int64))
        assert_matches(feed(36, 40), expected[:, 36:40])
        network.reset()
        assert_matches(feed(0, 1), expected[:, :1])


def test_a_state_of_a_fixed_shape_starts_at_zeros(tmp_path):
    text = "net (float[2, 3] x, float[2, 3] h) => (float[2, 3] y, float[2, 3] next) { next = Add(x, h) y = Neg(h) }"
    with crosskern.compile(parsed(tmp_path / "m.onnx", text), state={"h": "next"}) as network:
        assert np.array_equal([network.run(RAMP)[0] for _ in range(3)], [-n * RAMP for n in range(3)])


def test_an_update_that_data_makes_too_long_stays_in_bounds(tmp_path, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-fsanitize=address")
    monkeypatch.setenv("CMAKE_BUILD_TYPE", "Debug")
    text = """net (float[40] x, float[P] p) => (float[1] y, float[?] next) {
        sizes = Abs(x) is_kept = Greater(x, nothing) kept = Compress(x, is_kept)
        next = Concat<axis=0>(p, sizes, kept) y = ReduceSum(next)
    }"""
    selection = select(
        read_model(parsed(tmp_path / "m.onnx", text, nothing=0.0)), sizing=Sizing({"P": (0, 48)}, {"p": "next"})
    )
    with build(convert(selection, {}), one_target("native")).start() as runner:
        assert runner.run(-np.ones(40))[0] == 40
        with pytest.raises(crosskern.InputError, match="the state is full"):
            runner.run(-np.ones(40))


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"dims": {"m": (1, 4)}}, "has no dimension 'm'; it has 'n'"),
        ({"dims": {"n": (4, 1)}}, "give the least first"),
        ({"dims": {"n": 4}}, "give its least and its most"),
        ({"inputs": {"x": ("N", 3)}}, "the dimension 'N', which has no bounds"),
        ({"dims": {"n": (1, 4)}, "state": {"z": "y"}}, "has no input 'z' to keep as state"),
        ({"dims": {"n": (1, 4)}, "state": {"x": "y"}}, "every output is a state"),
    ],
)
def test_bad_options(keywords, words, tmp_path):
    with pytest.raises(crosskern.InputError, match=words):
        crosskern.compile(doubling_model(tmp_path / "m.onnx", ["n", 3]), **keywords)
