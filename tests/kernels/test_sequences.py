"""Open dimensions, loops, branches and caches in generated code, against ONNX Runtime."""

import numpy as np
import pytest

import crosskern
from crosskern.fuzzing.kinds import KINDS
from crosskern.importers import convert, read_model, select
from crosskern.ir.evaluate import evaluate
from crosskern.ir.graph import side_by_side
from crosskern.network import build, one_target
from crosskern.options.sizing import Sizing
from crosskern.options.switches import Options
from tests.support.graphs import assert_matches
from tests.support.models import normal, run_onnxruntime
from tests.support.sequences import DIMS, STATE, language_model, logits, looping_case, looping_model, parsed
from tests.support.slow import SLOW_TESTS


def graph_of(path, dims, state=None):
    return convert(select(read_model(path), sizing=Sizing(dims, state)), {})


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


def test_a_cache_and_a_loop_on_every_target(target, tmp_path):
    model, looping = language_model(tmp_path / "lm.onnx"), looping_model(tmp_path / "loop.onnx")
    graph = side_by_side([graph_of(model, DIMS, STATE), graph_of(looping, {"N": (1, 9)})])
    ids = np.random.default_rng(0).integers(0, 50, 40)
    expected, start = logits(model, ids), 0
    with build(graph, target).start() as runner:
        for count, rows, trips in (11, 9, 3), (1, 1, 0), (2, 4, 1), (12, 7, 70), (3, 2, 2), (1, 5, 4):
            inputs, outputs = looping_case(looping, rows, trips)
            results = runner.run(ids[None, start : start + count], np.ones((1, start + count), np.int64), *inputs)
            for actual, wanted in zip(results, [expected[:, start : (start := start + count)], *outputs], strict=True):
                assert_matches(actual, wanted, f"up to token {start}")


def test_random_sequences_under_sanitisers_and_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-Werror -fsanitize=address,undefined -fno-sanitize-recover=all")
    monkeypatch.setenv("CMAKE_BUILD_TYPE", "Debug")
    drawn = [KINDS["sequence"].make(1, n) for n in range(16 if SLOW_TESTS else 4)]
    graphs, expected = [], []
    for model in drawn:
        (path := tmp_path / "m.onnx").write_bytes(model.content)
        graphs.append(graph_of(path, model.sizing.dims))
        expected += run_onnxruntime(path, {f"x{n}": x for n, x in enumerate(model.inputs)})
    with build(side_by_side(graphs), one_target("native"), Options(threads=3)).start() as runner:
        for actual, wanted in zip(runner.run(*(x for model in drawn for x in model.inputs)), expected, strict=True):
            assert_matches(actual, wanted)


@pytest.mark.parametrize("most", [1, 19])
def test_every_size_down_to_nothing(most, tmp_path):
    text = """net (float[N, 17] x) => (float[?] sum, float[?] gram, float[?] read,
        float[?] soft, float[?] joined, int64[?] places) {
        sum = ReduceSum(x, first) t = Transpose(x) gram = MatMul(t, x) soft = Softmax(t)
        scores = MatMul(gram, t) weights = Softmax(scores) read = MatMul(weights, x)
        turned = Slice(x, last, far, first, last) joined = Concat<axis=0>(x, sum, turned)
        r = Relu(x) places = NonZero(r)
    }"""
    path = parsed(tmp_path / "m.onnx", text.replace("[?]", "[?, ?]"), first=[0], last=[-1], far=[-99])
    with build(graph_of(path, {"N": (0, most)}), one_target("native")).start() as runner:
        for rows in range(most + 1):
            x = normal(rows, 17, seed=rows) / 2
            total, read = x.sum(0, keepdims=True), softmax(x.T @ x @ x.T) @ x
            expected = (
                total,
                x.T @ x,
                read,
                softmax(x.T),
                np.concatenate([x, total, x[::-1]]),
                np.array(np.nonzero(x > 0)),
            )
            for actual, wanted in zip(runner.run(x), expected, strict=True):
                assert_matches(actual, wanted, f"{rows} rows")


def test_loops_that_carry_narrow_types_and_swap_them(tmp_path):
    text = """net (float16[8] h, int8[4, 8] a, int8[4, 8] b)
        => (float16[8] h2, int8[4, 8] a2, int8[4, 8] b2, float16[5, 8] rows) {
        h2, a2, b2, rows = Loop(five, yes, h, a, b) <body = step
            (int64 i, bool on, float16[8] v, int8[4, 8] p, int8[4, 8] q)
            => (bool again, float16[8] next, int8[4, 8] p2, int8[4, 8] q2, float16[8] row) {
            again = Identity(on) next = Mul(v, v) row = Identity(v) p2 = Identity(q)
            sums = MatMulInteger(p, w) small = Mod(sums, hundred) q2 = Cast<to=3>(small)
        }>
    }"""
    a, b, w = (np.random.default_rng(n).integers(-60, 60, (rows, 8), np.int8) for n, rows in enumerate((4, 4, 8)))
    path = parsed(tmp_path / "m.onnx", text, five=5, yes=True, w=w, hundred=np.int32(100))
    feeds = {"h": np.linspace(0.7, 1.3, 8).astype(np.float16), "a": a, "b": b}
    with crosskern.compile(path) as network:
        for actual, wanted in zip(network.run(*feeds.values()), run_onnxruntime(path, feeds), strict=True):
            assert_matches(actual, wanted, rtol=0, atol=0)


def test_suppression_gives_only_what_it_keeps(tmp_path):
    text = """net (float[2, N, 4] boxes, float[2, 3, N] scores) => (int64[?, 3] picked) {
        picked = NonMaxSuppression(boxes, scores, most, overlap, least)
    }"""
    path = parsed(tmp_path / "m.onnx", text, most=[6], overlap=[0.3], least=[0.5])
    with crosskern.compile(path, dims={"N": (1, 60)}) as network:
        for count in (1, 5, 33, 60):
            feeds = {"boxes": normal(2, count, 4, seed=count), "scores": normal(2, 3, count, seed=count + 1)}
            assert_matches(*network.run(*feeds.values()), *run_onnxruntime(path, feeds))


def test_resizing_and_scattering_at_every_size(tmp_path):
    text = """net (float[N, 2, H, W] x) => (float[?,?,?,?] a, float[?,?,?,?] b, float[?,?,?,?] c, float[?,?,?,?] d) {
        a = Resize<mode="nearest">(x,, twice) b = Resize<mode="linear">(x,, uneven) c = Resize<mode="cubic">(x,, twice)
        is_kept = Greater(x, nothing) found = NonZero(is_kept) places = Transpose(found)
        flat = Reshape(x, all) is_flat_kept = Reshape(is_kept, all) kept = Compress(flat, is_flat_kept) new = Sin(kept)
        d = ScatterND(x, places, new)
    }"""
    path = parsed(tmp_path / "m.onnx", text, twice=[1.0, 1, 2, 3], uneven=[1.0, 1, 0.5, 1.5], nothing=0.0, all=[-1])
    graph = graph_of(path, {"N": (1, 2), "H": (2, 7), "W": (2, 6)})
    for shape in (1, 2, 2, 2), (2, 2, 5, 3), (1, 2, 7, 6):
        for actual, wanted in zip(evaluate(graph, [x := normal(*shape)]), run_onnxruntime(path, {"x": x}), strict=True):
            assert_matches(actual, wanted)
    with pytest.raises(crosskern.InputError, match=r"'b' \(Resize\): it depends on whether"):
        graph_of(path, {"N": (1, 2), "H": (2, 7), "W": (1, 6)})
