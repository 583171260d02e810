"""SavedModels, function calls and loops, against TensorFlow."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from crosskern.errors import InputError
from crosskern.importers import load_graph
from crosskern.importers.external import external_data
from crosskern.ir.evaluate import evaluate
from crosskern.suites.suite import find_suites, read_suite
from tests.support.graphs import assert_matches
from tests.support.keras_models import runs

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
W = np.random.default_rng(1).normal(size=(3, 3)).astype("float32")


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def check(graph, arrays, expected):
    for port, actual, wanted in zip(graph.outputs, evaluate(graph, arrays), expected, strict=True):
        assert_matches(actual, np.asarray(wanted), port.name)


def loops(tf, x):
    def step(i, h, seen):
        h = tf.while_loop(lambda j, _: j < i, lambda j, v: (j + 1, tf.tanh(v @ W)), [0, h + rows.read(i)])[1]
        return i + 1, h, seen.write(i, h)

    rows = tf.TensorArray("float32", 4).unstack(x)
    _, last, seen = tf.while_loop(lambda i, *_: i < tf.shape(x)[0], step, [0, x[:1], tf.TensorArray("float32", 4)])
    return [last, seen.stack(), tf.while_loop(lambda i, _: i < 0, lambda i, v: (i + 1, -v), [0, x])[1]]


def test_long_loops_and_those_that_data_stops(tf, tmp_path):
    def function(x):
        doubled = tf.while_loop(lambda v: abs(v[0, 0]) < 900, lambda v: [v * 2], [x])[0]
        row = x[tf.argmax(x[:, 0], output_type="int32") - 4, 1:]
        return [doubled, row, tf.while_loop(lambda i, _: i < 1500, lambda i, v: (i + 1, tf.sin(v)), [0, x])[1]]

    with tf.Graph().as_default() as source, tf.compat.v1.Session() as session:
        expected = session.run(outputs := function(x := tf.compat.v1.placeholder("float32", X.shape)), {x: X})
    (tmp_path / "m.pb").write_bytes(source.as_graph_def().SerializeToString())
    check(graph := load_graph(tmp_path / "m.pb", {}, [y.name for y in outputs]), [X], expected)
    assert len(graph.nodes) < 50


@pytest.mark.parametrize("version", [1, 2])
def test_nested_loops_with_lists(version, tf, tmp_path):
    v1 = tf.compat.v1
    if version == 1:
        v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as source, v1.Session() as session:
            outputs = loops(tf, x := v1.placeholder("float32", X.shape))
            (tmp_path / "m.pb").write_bytes(source.as_graph_def().SerializeToString())
            assert ("Enter" in {op.type for op in source.get_operations()}) == (version == 1)
            expected = session.run(outputs, {x: X})
    finally:
        v1.enable_control_flow_v2()
    check(load_graph(tmp_path / "m.pb", {}, [y.name for y in outputs]), [X], expected)


def test_a_frozen_loop_has_only_the_users_inputs(tf, tmp_path):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    w = tf.Variable(W)

    @tf.function(autograph=False)
    def network(x):
        return tf.while_loop(lambda i, _: i < 3, lambda i, v: (i + 1, tf.tanh(v @ w)), [0, x])[1]

    frozen = convert_variables_to_constants_v2(network.get_concrete_function(tf.TensorSpec(X.shape)))
    (tmp_path / "m.pb").write_bytes(data := frozen.graph.as_graph_def().SerializeToString())
    assert b"unused_control_flow_input" in data
    check(load_graph(tmp_path / "m.pb", {}), [X], [network(X)])


def save(tf, folder, body, **variables):
    module = tf.Module()
    module.variables_ = {name: tf.Variable(value) for name, value in variables.items()}
    module.f = tf.function(lambda b, a: body(b, a, **module.variables_), autograph=False)
    signature = module.f.get_concrete_function(*(tf.TensorSpec((None, 3), name=name) for name in "ba"))
    tf.saved_model.save(module, str(folder), signature)
    return module.f


def test_a_saved_model(tf, tmp_path):
    double = tf.function(lambda v: (v * 2, v + 1), autograph=False)

    def body(b, a, w, **many):
        picked = tf.cond(tf.reduce_sum(a) > 0, lambda: a @ w, lambda: b - tf.gather(w, 1))
        return {"z": picked, "y": double(b)[1] - a, "x": loops(tf, b)[1] + many["v7"] - many["v31"]}

    function = save(tf, tmp_path, body, w=W, **{f"v{n}": float(n) for n in range(40)})
    graph = load_graph(tmp_path, {"a": X.shape, "b": X.shape})
    for a in (abs(X), -abs(X)):
        check(graph, [a, X], [y for _, y in sorted(function(X, a).items())])
    data, _ = external_data(tmp_path / "saved_model.pb")
    data.write_bytes(data.read_bytes()[:8])
    with pytest.raises(InputError, match="missing or damaged"):
        load_graph(tmp_path, {})


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_saved_model_of_tensorflow_1(use_resource, tf, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder("float32", (None, 3))
        w = v1.Variable(W, use_resource=use_resource)
        y = x @ w
        session.run(w.assign(W * 2))
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"x": x}, {"y": y})
    check(load_graph(tmp_path / "m", {}), [X[:1]], [X[:1] @ W * 2])


def test_assigned_variables_are_state(tf, tmp_path):
    @tf.function(autograph=False)
    def exchange(variable, value):
        old = variable + 0
        variable.assign(value)
        return old

    def body(b, a, n, last):
        before = n + 0
        n.assign_add(2.0)
        previous = exchange(last, a[0] * n)
        n.assign_sub(0.5)
        return b * before + previous - last * n

    function = save(tf, tmp_path, body, n=1.0, last=W[0])
    steps = [[X * n, X] for n in (1, 2, 3)]
    for (y,), (a, b) in zip(runs(load_graph(tmp_path, {"a": X.shape, "b": X.shape}), steps), steps, strict=True):
        assert_matches(y, function(b, a).numpy())


def test_refusals_name_their_cause(tf, tmp_path):
    def counts(b, a, n):
        tf.cond(a[0, 0] > 0, lambda: n.assign_add(1.0), lambda: 0.0)
        return a + b + n

    def loops_over_it(b, a, n):
        n.assign(3.0)
        return tf.while_loop(lambda v: v[0, 0] < n, lambda v: [v + 1], [a])[0]

    for cause, body in {
        "AssignAddVariableOp. changes a variable": counts,
        "takes a variable that changes": loops_over_it,
        "EagerPyFunc": lambda b, a, n: tf.py_function(abs, [a], "float32"),
    }.items():
        save(tf, tmp_path, body, n=0.0)
        with pytest.raises(InputError, match=cause):
            load_graph(tmp_path, {})


def test_a_suite_finds_its_saved_model(tmp_path):
    for name in ("a/model/saved_model.pb", "a/model/fingerprint.pb", "a/case0/input_0.npy"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    shutil.copytree(tmp_path / "a/model", tmp_path / "b")
    shutil.copytree(tmp_path / "a/case0", tmp_path / "b/case0")
    models = [read_suite(folder).model.relative_to(tmp_path) for folder in find_suites([tmp_path])]
    assert models == [Path("a/model/saved_model.pb"), Path("b/saved_model.pb")]
