"""The random operators of PyTorch, TensorFlow and TFLite."""

import math

import numpy as np
import pytest

from crosskern.errors import RejectedInput
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from crosskern.passes import optimise
from tests.importers.test_tensorflow import check, tf  # noqa: F401
from tests.support.distributions import assert_drawn_from, assert_shares, assert_unrelated, normal_cdf
from tests.support.slow import slow
from tests.support.tflite_models import Op, Tensor, fixed, given, serialise

COUNT = 20000
SHARES = np.float32([0.5, 0, 0.3, 0.2])


def assert_alike(ours, theirs, label):
    """Two samples of one distribution, by the test of Kolmogorov and Smirnov. Rounding may move a point mass."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), label
    ours, theirs = (np.sort(x.astype(float).round(3), axis=None) for x in (ours, theirs))
    marks = np.concatenate([ours, theirs])
    gaps = np.searchsorted(ours, marks, "right") - np.searchsorted(theirs, marks, "right")
    assert np.abs(gaps).max() < 2.5 * math.sqrt(2 * ours.size), label


@pytest.mark.parametrize("decomposed", [False, pytest.param(True, marks=slow)])
def test_pytorch(decomposed, tmp_path):
    import torch
    from torch.nn import functional

    from tests.support.torch_models import Function, eager, export

    def draws(x, weights):
        rows = weights.expand(COUNT, 4)
        return {
            "rand": torch.rand(COUNT, dtype=torch.float64),
            "rand_like": torch.rand_like(x, dtype=torch.float16),
            "uniform_": x.clone().uniform_(-2, 3),
            "randn": torch.randn(COUNT),
            "randn_like": torch.randn_like(x),
            "normal": torch.normal(x, 2.0),
            "normal of tensors": torch.normal(x, x * 8),
            "normal of numbers": torch.normal(1.0, 3.0, (COUNT,)),
            "normal_": x.clone().normal_(1, 0.1),
            "randint": torch.randint(-3, 4, (COUNT,)),
            "wide randint": torch.randint(2**40, (COUNT,)),
            "randint_like": torch.randint_like(x, 5),
            "randperm": torch.randperm(COUNT)[:1000],
            "bernoulli": torch.bernoulli(x),
            "bernoulli_": x.clone().bernoulli_(),
            "bernoulli_ of a tensor": x.long().bernoulli_(1 - x),
            "exponential_": x.clone().exponential_(3),
            "geometric_": x.clone().geometric_(0.3),
            "cauchy_": x.clone().cauchy_(1, 2),
            "log_normal_": x.clone().log_normal_(),
            "multinomial": torch.multinomial(weights, COUNT, True),
            "one class": torch.multinomial(rows, 1),
            "second class": torch.multinomial(rows, 3)[:, 1],
            "no class twice": torch.multinomial(rows, 3).sum(1),
            "gumbel_softmax": functional.gumbel_softmax(rows)[:, 0],
        }

    torch.manual_seed(0)
    inputs, model = [torch.full((COUNT,), 0.25), torch.tensor(SHARES * 3)], Function(lambda *x: [*draws(*x).values()])
    graph = optimise(load_graph(export(model, inputs, tmp_path / "m.pt2", decomposed), {}))
    arrays = [x.numpy() for x in inputs]
    for label, ours, theirs in zip(draws(*inputs), evaluate(graph, arrays), eager(model, inputs), strict=True):
        assert_alike(ours, theirs, label)
    for weights, reason in ((SHARES - 0.1, "is negative"), (SHARES * 0, "no finite, positive sum")):
        with pytest.raises(RejectedInput, match=reason):
            evaluate(graph, [arrays[0], weights])


def test_tensorflow(tf, tmp_path):  # noqa: F811
    with tf.Graph().as_default() as source:
        tf.compat.v1.set_random_seed(1)
        logits = tf.constant([[*np.log(SHARES[::2]), np.inf, np.nan, np.log(0.2)]], tf.float32)
        outputs = [
            tf.random.uniform([COUNT], -1, 1),
            tf.random.uniform([COUNT], seed=4, dtype=tf.float64),
            tf.random.normal([COUNT], 1, 2),
            tf.random.uniform([COUNT], -2, 3, tf.int32),
            tf.random.categorical(logits, COUNT, tf.int32),
            tf.nn.dropout(tf.ones([COUNT]), 0.25),
        ]
        with tf.compat.v1.Session() as session:
            theirs = session.run(outputs)
    (tmp_path / "m.pb").write_bytes(source.as_graph_def().SerializeToString())
    ours = evaluate(optimise(load_graph(tmp_path / "m.pb", {}, [y.name for y in outputs])), [])
    for y, *samples in zip(outputs, ours, theirs, strict=True):
        assert_alike(*samples, y.name)
    assert_unrelated(*ours)


def test_stateless_operators_give_the_values_of_tensorflow(tf, tmp_path):  # noqa: F811
    def with_carry(key):
        counter = np.array([2**64 - 2, 2**32 - 1], np.uint64)
        return tf.raw_ops.StatelessRandomUniformV2(shape=[30], key=key, counter=counter, alg=1)

    def with_algorithm(seed):
        return tf.raw_ops.StatelessRandomUniformV2(
            shape=[5], **tf.raw_ops.StatelessRandomGetKeyCounterAlg(seed=seed)._asdict()
        )

    layers = [(with_carry, np.array([2**63 + 7], np.uint64))]
    for seed in (np.int32([-1, 2]), np.int64([2**40 + 3, -5])):
        layers += [
            (lambda seed: tf.random.stateless_uniform([3, 7], seed), seed),
            (lambda seed: tf.random.stateless_normal([5, 9], seed), seed),
            (lambda seed: tf.random.stateless_uniform([33], seed, -(2**31), 2**30, tf.int32), seed),
            (lambda seed: tf.raw_ops.StatelessRandomUniform(shape=[6], seed=seed), seed),
            (lambda seed: tf.raw_ops.StatelessRandomNormal(shape=[6], seed=seed), seed),
            (with_algorithm, seed),
        ]
    check(tf, tmp_path, layers)


def test_tflite(tmp_path):
    a, b, c, z = (Tensor("float32", (COUNT,)) for _ in range(4))
    classes, shape = Tensor("int32", (1, COUNT)), fixed([COUNT])
    logits, seeds = given(np.log(SHARES[None] + 1e-30)), ("Random", {"seed": 1, "seed2": 2})
    ops = [
        *(Op("RANDOM_UNIFORM", [shape], [y], options) for y, options in ((a, ()), (b, seeds), (c, seeds))),
        Op("RANDOM_STANDARD_NORMAL", [shape], [z], ("Random", {})),
        Op("MULTINOMIAL", [logits, fixed(COUNT)], [classes], seeds),
    ]
    (tmp_path / "m.tflite").write_bytes(serialise(ops, [a, b, c, z, classes]))
    a, b, c, z, classes = evaluate(optimise(load_graph(tmp_path / "m.tflite", {})), [logits.data])
    assert_drawn_from(a, lambda x: x)
    assert_drawn_from(z, normal_cdf)
    assert_shares(classes, SHARES)
    assert_unrelated(a, b, z)
    assert np.array_equal(b, c)
