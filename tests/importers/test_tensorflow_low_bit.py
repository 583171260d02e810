"""Networks with Blueoil's quantisers, against TensorFlow running the same function bodies."""

import itertools

import numpy as np
import pytest

from crosskern import InputError
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from crosskern.ir.expr import walk
from crosskern.lowering import lower
from crosskern.network import build
from crosskern.options.switches import Options
from crosskern.passes import optimise
from tests.support.graphs import Batch, assert_matches
from tests.support.slow import slow_unless_native


def quantisers(tf, newer):
    """For weights, weights by channel, and activations. The older ones round ties to even and keep a zero weight."""
    from tensorflow.python.framework.function import Defun

    sign = (lambda w: tf.cast(w >= 0, tf.float32) * 2 - 1) if newer else tf.sign
    rounded = (lambda x: tf.floor(x + 0.5)) if newer else tf.round

    def activation(x, bits, top):
        steps = 2.0 ** tf.cast(bits, tf.float32) - 1
        return rounded(tf.clip_by_value(x, 0.0, top) / top * steps) / steps * top

    def define(older_name, newer_name, body, *types):
        return Defun(*types, func_name=newer_name if newer else older_name, shape_func=lambda op: [op.inputs[0].shape])(
            body
        )

    return (
        define(
            "QTZ_binary_mean_scaling",
            "BinaryMeanScalingQuantizer",
            lambda w: sign(w) * tf.reduce_mean(abs(w)),
            tf.float32,
        ),
        define(
            "QTZ_binary_channel_wise_mean_scaling",
            "BinaryChannelWiseMeanScalingQuantizer",
            lambda w: sign(w) * tf.reduce_mean(abs(w), [0, 1, 2]),
            tf.float32,
        ),
        define(
            "QTZ_linear_mid_tread_half", "LinearMidTreadHalfQuantizer", activation, tf.float32, tf.int32, tf.float32
        ),
    )


def freeze(path, x, network):
    """The imported graph, and TensorFlow's outputs."""
    import tensorflow as tf

    with tf.Graph().as_default() as source:
        given = tf.compat.v1.placeholder("float32", x.shape)
        outputs = network(tf, given)
        with tf.compat.v1.Session() as session:
            expected = session.run(outputs, {given: x})
    path.write_bytes(source.as_graph_def().SerializeToString())
    return load_graph(path, {}, [y.name for y in outputs]), expected


def beyond_blueoils_limits(tf, x):
    b = Batch(1)
    whole, by_channel, quantise = quantisers(tf, newer=True)

    def conv(x, size, outputs, weights=whole, **geometry):
        w = weights(b.values((*size, x.shape[-1], outputs)))
        return (
            tf.nn.conv2d(x, w, **{"strides": 1, "padding": "SAME"} | geometry)
            / (w.shape.num_elements() / outputs) ** 0.5
        )

    def norm(x):
        scale, channels = b.values(x.shape[-1]), x.shape[-1]
        scale[:3] = 0, -1, 0
        shift = np.float32([0.93, 0.93, -0.93, *b.values(channels - 3) + 0.5])
        return tf.compat.v1.nn.fused_batch_norm(
            x, scale, shift, b.values(channels) / 9, np.ones(channels, "f"), is_training=False
        )[0]

    first = quantise(x, 2, 1.7)
    shared = conv(first, (3, 3), 20, by_channel)  # has two consumers
    second = quantise(tf.nn.leaky_relu(norm(shared)), 2, 1.7)
    left, right = tf.split(tf.nn.max_pool2d(second, 3, 1, "SAME"), [7, 13], 3)
    moved = tf.nn.depth_to_space(tf.nn.space_to_depth(tf.concat([right, first, left], 3), 2), 2)
    third = quantise(norm(conv(moved, (5, 2), 9, strides=2)), 2, 2.0)
    dilated = conv(third, (3, 3), 33, dilations=2, padding=[[0, 0], [1, 3], [2, 0], [0, 0]])
    wider = conv(quantise(norm(dilated), 4, 3.0), (1, 1), 5)
    return [shared, second, third, dilated, wider, conv(quantise(x, 1, 1.0), (2, 2), 4)]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    x = Batch().values((2, 10, 12, 5)) + 0.5
    return x, *freeze(tmp_path_factory.mktemp("low_bit") / "m.pb", x, beyond_blueoils_limits)


@pytest.mark.parametrize("switches", list(itertools.product([True, False], repeat=2)), ids=str)
def test_every_combination_of_switches(network, switches, target):
    x, graph, expected = network
    options = Options(*switches)
    names = [step.name for step in lower(optimise(graph, options), target).steps]
    kernels = "binary", "byte_dot" if target.has_hvx else "byte_sums" if target.byte_kernel else "integer_dot", "dot"
    assert [names.count(name) for name in kernels] == ([4, 1, 0] if switches[0] else [0, 0, 5])
    if not all(switches):
        slow_unless_native(target)
    with build(graph, target, options).start() as runner:
        for actual, wanted in zip(runner.run(x), expected, strict=True):
            assert_matches(actual, wanted)


def test_thresholds_leave_no_float_arithmetic_before_a_quantiser(network):
    def rounding_nodes(**switches):
        nodes = optimise(network[1], Options(**switches)).nodes
        return sum(any(e.op == "floor" for e in walk(node.kind.body)) for node in nodes if hasattr(node.kind, "body"))

    assert (rounding_nodes(), rounding_nodes(threshold_skipping=False)) == (3, 5)  # two inputs and the 4-bit one stay


@pytest.mark.parametrize("newer", [False, True])
def test_ties_and_zero_weights_follow_the_body(newer, tmp_path):
    def network(tf, x):
        whole, _, quantise = quantisers(tf, newer)
        codes = quantise(x, 2, 3.0)
        return [codes, tf.nn.conv2d(codes, whole(np.float32([0, -3, 3]).reshape(1, 1, 3, 1)), 1, "SAME")]

    x = np.float32([0.5, 1.5, 2.5]).reshape(1, 1, 1, 3)
    graph, expected = freeze(tmp_path / "m.pb", x, network)
    by_hand = [[1, 2, 3], [4]] if newer else [[0, 2, 2], [0]]
    for results in (evaluate(optimise(graph), [x]), expected):
        assert [y.ravel().tolist() for y in results] == by_hand


def test_a_familiar_name_on_another_body_is_not_trusted(tmp_path):
    def network(tf, x):
        from tensorflow.python.framework.function import Defun

        odd = Defun(tf.float32, tf.int32, tf.float32, func_name="QTZ_linear_mid_tread_half")
        return [odd(lambda x, bits, top: tf.round(x * 3) / top)(x, 2, 2.0)]

    x = np.linspace(-5, 5, 50, dtype=np.float32)
    graph, (expected,) = freeze(tmp_path / "m.pb", x, network)
    assert_matches(evaluate(optimise(graph), [x])[0], expected)
    from tensorflow.core.framework.graph_pb2 import GraphDef

    stripped = GraphDef.FromString((tmp_path / "m.pb").read_bytes())
    stripped.ClearField("library")
    (tmp_path / "m.pb").write_bytes(stripped.SerializeToString())
    with pytest.raises(InputError, match="unsupported operators:\n  QTZ_linear_mid_tread_half"):
        load_graph(tmp_path / "m.pb", {})
