"""The catalogue's dropout and seeded operators, against NumPy and TensorFlow's generator."""

import numpy as np
import pytest

from crosskern.errors import InputError
from tests.support.catalogue import check, each, example, row_and_data, uniform

X, MASK, SEED = uniform(3, 7), uniform(16, low=0, high=256, dtype=np.uint8), np.int64([-(2**40) - 5])
FLAGS = np.unpackbits(MASK, bitorder="little")[:21].reshape(3, 7)


def words(count, seed, lower, upper):
    import tensorflow as tf

    key, counter = (np.int64(x).view(np.uint64) for x in (seed, [lower, upper]))
    return tf.raw_ops.StatelessRandomUniformFullIntV2(shape=[count], key=key, counter=counter, alg=1, dtype=tf.uint32)


def fractions(*stream):
    return (words(*stream).numpy() + 0.5) / 2**32


def packed(flags):
    return np.packbits(np.pad(flags, (0, -len(flags) % 128)), bitorder="little")


def generated(shape, prob, seed, _, offset):
    return packed(fractions(shape.prod(), seed, *offset) < prob)


def dropped(width):
    """So few elements that each thread takes one vector."""

    def expected(x, _, p, seed, offset):
        flags = np.concatenate([fractions(width, seed, offset[1] // 4, n) for n in range(x.size // width)]) <= 1 - p
        return x * flags.reshape(x.shape) / (1 - p), packed(flags)

    return expected


def normal(shape, offset):
    """A kernel of TensorFlow's moves on by 256 counters for each value that it has drawn."""
    import tensorflow as tf

    draw = tf.function(lambda n: tf.raw_ops.RandomStandardNormal(shape=n, dtype=tf.float32, seed=7, seed2=11))
    draw(tf.constant([1, *offset // 256], tf.int64))
    return draw(tf.constant(shape)).numpy(), offset + 256 * shape.prod()


EXAMPLES = [
    example("drop_out_do_mask", X, MASK, np.float32([0.75]), expected=lambda x, _, p: x * FLAGS / p),
    example("drop_out_do_mask", X, MASK, np.float32([1]), expected=lambda x, *_: x),
    example("drop_out_do_mask", X, MASK, np.float32([0]), expected=lambda x, *_: x * 0),
    example("drop_out_do_mask_v3_d", X, FLAGS * 3, keep_prob=0.8, expected=lambda x, _: x * FLAGS / 0.8),
    example("bernoulli_mask", MASK, output_shape=[3, 7], cells={"output_dtypes": ("int8",)}, expected=lambda _: FLAGS),
    example(
        "stateless_drop_out_gen_mask",
        *(np.int32([9, 15]), np.float32([0.3]), SEED, np.int64([1]), np.int64([-9, 2**32 - 1])),
        expected=generated,
        traces=False,
    ),
    *(
        example(
            "drop_out_v3", x, None, np.float32([0.4]), SEED, np.int64([0, 12]), expected=dropped(width), traces=False
        )
        for x, width in ((X, 1), (X[:2], 2), (uniform(4, 6), 4), (uniform(4, 6, dtype=np.float16), 8))
    ),
    example(
        "random_standard_normal_v2",
        *(np.int64([3, 5]), np.int64([512])),
        dtype=0,
        seed=7,
        seed2=11,
        expected=normal,
        traces=False,
    ),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize(("count", "width", "start"), [(160_001, 1, 1), (320_002, 2, 4), (640_004, 4, 4)])
def test_a_thread_goes_on_with_its_stream(count, width, start, tmp_path):
    inputs = np.ones(count, np.float32), None, np.float32([0.5]), SEED, np.int64([0, 0])
    y = row_and_data(example("drop_out_v3", *inputs, expected=None), tmp_path)[1].expected[0]
    second_turn = [fractions(8, SEED, 0, thread)[start : start + width] <= 0.5 for thread in range(20)]
    np.testing.assert_array_equal(y[78 * 2048 * width :][: 20 * width], np.ravel(second_turn) * 2)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (example("drop_out_do_mask", X, MASK[:2], np.float32([0.5]), expected=None), "16 flags, too few"),
        (example("random_standard_normal_v2", np.int32([2]), np.int64([0]), expected=None), "without a seed"),
    ],
)
def test_refusal(case, words, tmp_path):
    with pytest.raises(InputError, match=words):
        row_and_data(case, tmp_path)
