"""The catalogue's histograms, against NumPy."""

import numpy as np
import pytest

from crosskern.errors import InputError
from tests.support.catalogue import check, each, example, row_and_data, uniform
from tests.support.tables import assert_all_pass, row, verdicts

VALUES, WEIGHTS, NONE, SIZE = np.int32([1, 0, 1, 5, 3, 3, 3]), uniform(7), np.float32([]), np.int32([4])
SPLITS, X = np.int64([0, 3, 3, 7]), np.float32([*uniform(30), -1, 0, 1.5, np.nan])


def counts(values, weights=None):
    return np.bincount(values, weights, 4)[:4]


def ragged(splits, values, _, weights):
    parts = (np.split(x, splits[1:-1]) for x in (values, weights if weights.size else np.ones(7)))
    return np.array(list(map(counts, *parts)))


def histogram(bins):
    return lambda x, low, high: np.histogram(x, bins, (*low, *high))[0]


EXAMPLES = [
    example("bincount", VALUES, SIZE, WEIGHTS, expected=lambda x, _, weights: counts(x, weights)),
    example("bincount", VALUES, SIZE, NONE, expected=lambda x, *_: counts(x)),
    example("bincount", VALUES, SIZE, VALUES + 1, expected=lambda x, _, weights: counts(x, weights)),
    *(example("ragged_bin_count", SPLITS, VALUES, SIZE, weights, expected=ragged) for weights in (WEIGHTS, NONE)),
    example("ragged_bin_count", SPLITS, VALUES, SIZE, WEIGHTS, binary_output=True, expected=lambda *x: ragged(*x) != 0),
    *(
        example("ragged_bin_count", splits, values, SIZE, WEIGHTS, expected=lambda *_: np.zeros((3, 4)))
        for splits, values in ((SPLITS, VALUES - 1), (SPLITS.clip(1), VALUES))
    ),
    example("histogram_v2", X, np.float32([-1]), np.float32([1.5]), bins=5, expected=histogram(5)),
    example("histogram_v2", VALUES, np.int32([1]), np.int32([5]), y_dtype=0, bins=3, expected=histogram(3)),
    example("histogram_v2", VALUES, np.int32([2]), np.int32([2]), bins=2, expected=lambda *_: np.int32([2, 3])),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (example("bincount", VALUES - 1, SIZE, NONE, expected=None), "out of"),
        (example("histogram_v2", X, np.float32([1]), np.float32([0]), expected=None), "from 1.0 to 0.0"),
    ],
)
def test_refusal(case, words, tmp_path):
    with pytest.raises(InputError, match=words):
        row_and_data(case, tmp_path)


def test_random_inputs_are_made_valid(tmp_path):
    reversed_ends = row("a", "histogram_v2", (40,), (1,), (1,), input_data_ranges=((-2, 2), (1, 2), (-2, -1)))
    negative = row("b", "bincount", (40,), (1,), (0,), dtypes=("int32",), attributes={"size": 3})
    assert_all_pass(verdicts(tmp_path, reversed_ends, negative))
