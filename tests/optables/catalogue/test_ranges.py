"""The catalogue's ranges and repetitions, against NumPy."""

import numpy as np
import pytest

from crosskern.errors import InputError
from tests.support.catalogue import check, each, example, row_and_data, uniform

X, INDICES, VALUES = uniform(3, 1), np.int32([[0, 2], [-1, 3]]), (np.int32(3), np.float32([5]), np.float32([-2]))
HOT = np.float32([[[5, -2, -2], [-2, -2, 5]], [[-2, -2, -2], [-2, -2, -2]]])

EXAMPLES = [
    example("range", *np.float32([1, 2, 0.25]), expected=np.arange),
    example("range", *np.float16([1, 2, 0.25]), is_closed=True, expected=lambda *_: np.linspace(1, 2, 5)),
    example("range", *np.float32([1, 2.2, 0.25]), is_closed=True, expected=lambda *_: np.linspace(1, 2, 5)),
    example("range", *np.int32([9, 0, -3]), expected=np.arange),
    example("range", np.int32(1), np.int32(3), np.float16(0.5), expected=np.arange),
    example("range", *np.int64([9, 0, -3]), is_closed=True, expected=lambda *_: np.int64([9, 6, 3, 0])),
    example("lin_space", np.float32(2), np.float32(-1), np.int32(7), expected=np.linspace),
    example("lin_space", *np.int32([-4, 5, 5]), expected=lambda *_: np.int32([-4, -1, 0, 2, 5]), traces=False),
    example("eye", num_rows=3, expected=lambda: np.eye(3)),
    example("eye", num_rows=2, num_columns=3, batch_shape=[2], dtype=3, expected=lambda: np.int32([np.eye(2, 3)] * 2)),
    example("one_hot", INDICES, *VALUES, expected=lambda *_: HOT),
    example("one_hot", INDICES, *VALUES, axis=1, expected=lambda *_: HOT.transpose(0, 2, 1)),
    example("ones_like", INDICES, expected=np.ones_like),
    *(
        example("expand", X, np.int32(shape), expected=lambda x, _: np.broadcast_to(x, (2, 3, 4)))
        for shape in ([2, 3, 4], [2, 1, 4], [2, -1, 4])
    ),
    *(example("tile", X, np.int64(multiples), expected=np.tile) for multiples in ([2, 3], [2], [2, 1, 2])),
    example("diag_part", uniform(2, 3, 2, 3), expected=lambda x: np.einsum("ijij->ij", x)),
    example("get_shape", [X, uniform(2, 0, 5)], expected=lambda _: np.int32([3, 1, 2, 0, 5])),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (example("range", *np.int32([0, 5, -1]), expected=None), "do not lead from 0 to 5"),
        (example("diag_part", X, expected=None), "two equal halves"),
        (example("get_shape", [np.zeros(128, np.int64)], expected=None), "describe another tensor"),
    ],
)
def test_refusal(case, words, tmp_path):
    with pytest.raises(InputError, match=words):
        row_and_data(case, tmp_path)
