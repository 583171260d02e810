"""The generator, and ONNX's random operators. Every seed is fixed, so no test can fail by chance."""

import ctypes
import math
from dataclasses import replace

import numpy as np
import pytest

from crosskern.errors import RejectedInput
from crosskern.importers import convert, load_graph, read_model, select
from crosskern.ir.dtypes import INT32
from crosskern.ir.evaluate import evaluate, static_value
from crosskern.network import build
from crosskern.ops.basic import apply, constant
from crosskern.ops.random import philox
from crosskern.options.sizing import Sizing
from crosskern.options.switches import Options
from crosskern.passes import optimise
from tests.support.distributions import assert_drawn_from, assert_shares, assert_unrelated, normal_cdf
from tests.support.graphs import assert_matches
from tests.support.sequences import parsed
from tests.support.slow import is_native, slow_unless_native

# The counter, the key and the result, from the known answers that Random123 publishes for philox4x32 with 10 rounds.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


@pytest.mark.parametrize("line", KNOWN_ANSWERS)
def test_philox(line):
    words = np.array([int(word, 16) for word in line.split()], np.uint32).view(INT32)
    results = [apply(lambda *x, n=n: philox(x[:4], x[4:])[n], *map(constant, words[:6])) for n in range(4)]
    assert [*map(static_value, results)] == words[6:].tolist()


def opened(path, **dims):
    return convert(select(read_model(path), sizing=Sizing(dims)), {})


def seeded(graph, seed):
    (state,) = graph.states
    return replace(graph, states=(replace(state, initial=np.uint64(seed)),))


def drawn(folder, text, *inputs, **constants):
    """After the passes, which must neither merge draws nor freeze them."""
    return evaluate(optimise(load_graph(parsed(folder / "m.onnx", text, **constants), {})), inputs)


@pytest.mark.parametrize("dtype", [1, 11, 10])
def test_uniform_and_normal(dtype, tmp_path):
    text = f"""net () => (float[?] a, float[?] b, float[?] c, float[?] d) {{
        a = RandomUniform<shape=[200, 250], dtype={dtype}>()  b = RandomUniformLike<low=-3.0, high=5.0>(a)
        c = RandomNormal<shape=[50000], dtype={dtype}>()  d = RandomNormalLike<mean=2.0, scale=0.5>(c)
    }}"""
    a, b, c, d = drawn(tmp_path, text)
    assert {x.dtype.name for x in (a, b, c, d)} == {{1: "float32", 11: "float64", 10: "float16"}[dtype]}
    assert 0 <= a.min() < a.max() < 1 and -3 <= b.min() < b.max() < 5
    assert_drawn_from(a, lambda x: x)
    assert_drawn_from(b, lambda x: (x + 3) / 8)
    assert_drawn_from(c, normal_cdf)
    assert_drawn_from(d, lambda x: normal_cdf((x - 2) * 2))
    assert 3.7 < np.abs(c).max() < 5.5
    assert_unrelated(a, b, c, d, np.roll(a, 1), np.roll(a, 1, 0), np.roll(c, 1))


def test_bernoulli_multinomial_and_dropout(tmp_path):
    text = """net (float[20000, 4] p, bool training) => (bool[?] heads, int32[?] classes, float[?] y, bool[?] kept) {
        heads = Bernoulli<dtype=9>(p)  classes = Multinomial<sample_size=20000>(logits)
        y, kept = Dropout(p, ratio, training)
    }"""
    p, shares = (
        np.tile(np.float32([0, 0.1, 0.6, 1]), (20000, 1)),
        np.array([[0, 0.2, 0, 0.8, 0], [0.1, 0.2, 0.3, 0, 0.4]]),
    )
    with np.errstate(divide="ignore"):
        constants = {"logits": np.log(shares) + 200, "ratio": 0.25}
    heads, classes, y, kept = drawn(tmp_path, text, p, np.array(True), **constants)
    for column, chance in zip(heads.T, p[0], strict=True):
        assert_shares(column, [1 - chance, chance])
    for row, expected in zip(classes, shares, strict=True):
        assert_shares(row, expected)
    assert_shares(kept, [0.25, 0.75])
    assert_matches(y, p * kept / np.float32(0.75))
    *_, y, kept = drawn(tmp_path, text, p, np.array(False), **constants)
    assert kept.all() and np.array_equal(y, p)
    with pytest.raises(RejectedInput, match="its ratio is not"):
        drawn(tmp_path, text, p, np.array(True), **constants | {"ratio": 1.0})


def test_layers_differ_unless_they_have_the_same_seed(tmp_path):
    seeds = {"a": "", "b": "", "c": ", seed=1.0", "d": ", seed=1.0", "e": ", seed=2.0"}
    layers = " ".join(f"{name} = RandomUniform<shape=[5000]{seed}>()" for name, seed in seeds.items())
    path = parsed(tmp_path / "m.onnx", f"net () => ({', '.join(f'float[?] {name}' for name in seeds)}) {{ {layers} }}")
    graph = optimise(load_graph(path, {}))
    a, b, c, d, e = evaluate(graph, [])
    assert np.array_equal(c, d)
    assert_unrelated(a, b, c, e, *evaluate(seeded(graph, 1), [])[:3], *evaluate(seeded(graph, 2**32), [])[:3])
    assert np.array_equal(evaluate(load_graph(path, {}, ["b"]), [])[0], b)  # a cut changes no layer's numbers


@pytest.mark.parametrize("seed", ["", ", seed=3.0"])
@pytest.mark.parametrize("is_unrolled", [False, True])
def test_every_trip_of_nested_loops_draws_anew(is_unrolled, seed, tmp_path):
    update = "Concat<axis=0>(w, w)" if is_unrolled else "Identity(w)"
    text = f"""net (float[1] x) => (float[?] y, float[?, ?, ?] all) {{
        y, all = Loop(three, yes, x) <body = outer
            (int64 i, bool on, float[?] v) => (bool on, float[?] u, float[?] rows) {{
            u, rows = Loop(three, yes, v) <body = inner
                (int64 j, bool go, float[?] w) => (bool go, float[?] z, float[?] row) {{
                z = {update}  row = RandomNormal<shape=[2000]{seed}>()
            }}>
        }}>
    }}"""
    _, rows = drawn(tmp_path, text, np.ones(1, "f"), three=3, yes=True)
    assert_unrelated(*rows.reshape(9, 2000))


def test_a_model_that_reads_no_random_number_has_no_state(tmp_path):
    text = """net (float[3] x) => (int64[1] n, float[3] y) {
        noise = RandomNormalLike(x)  n = Shape(noise)  y = Dropout(x, ratio, no)
    }"""
    assert not load_graph(parsed(tmp_path / "m.onnx", text, ratio=0.5, no=False), {}).states


@pytest.fixture
def mixed(tmp_path):
    text = """net (float[N, 19] x) => (float[?] u, float[?] z, int32[?] classes, float[?] thinned, float[?] sum) {
        u = RandomUniformLike(x)  z = RandomNormalLike(x)  classes = Multinomial<sample_size=3>(x)
        thinned = Dropout(x, ratio, yes)
        sum = Loop(three, yes, x) <body = step (int64 i, bool on, float[?, 19] v) => (bool on, float[?, 19] next) {
            step = RandomUniformLike(x)  next = Add(v, step)
        }>
    }"""
    return opened(parsed(tmp_path / "m.onnx", text, ratio=0.5, yes=True, three=3), N=(1, 300))


def test_the_stream_is_the_same_on_every_target(mixed, target):
    slow_unless_native(target)
    built = build(mixed, target, Options(threads=3))
    with built.start() as runner:
        for rows in (1, 300):
            x = np.linspace(-1, 1, 19 * rows, dtype="f").reshape(rows, 19)
            runner.reset()
            first, second, expected = runner.run(x), runner.run(x), evaluate(mixed, [x])
            assert np.array_equal(first[0], expected[0])
            for actual, wanted in zip(first, expected, strict=True):
                assert_matches(actual, wanted, rtol=1e-5, atol=1e-5)
    assert_unrelated(*first[:2], *second[:2])
    assert math.isclose((first[4] - x).var(), 3 / 12, rel_tol=0.1)  # three equal steps would give 9 / 12
    if is_native(target):
        check_seeding(built, x)


def check_seeding(built, x):
    library = ctypes.CDLL(str(built.products.shared_library))
    seed = library[f"{built.products.name}_seed"]
    assert seed(None, ctypes.c_uint64(1)) == 1  # CROSSKERN_ERROR_CONTEXT
    with built.load() as network:
        for number in (2**63 + 5, 0):
            network.seed(number)
            assert np.array_equal(network.run(x)[0], evaluate(seeded(built.graph, number), [x])[0])
