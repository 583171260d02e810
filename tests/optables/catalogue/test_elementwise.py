"""The catalogue's elementwise operators, against NumPy."""

import numpy as np

from tests.support.catalogue import check, each, example, uniform

X, Y = uniform(3, 4), uniform(4)
EXAMPLES = [
    example("axpy", X.astype(np.float16), Y.astype(np.float16), alpha=0.3, expected=lambda x, y: x + 0.3 * y),
    example("mod", np.int32([-7, 7]), np.int32([3, -3]), expected=lambda *_: np.int32([-1, 1])),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)
