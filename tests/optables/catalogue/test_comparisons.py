"""The catalogue's comparisons, logic and selection, against NumPy."""

import numpy as np

from tests.support.catalogue import check, each, example, uniform

X, Y = np.float32([[-1, 0, 2, np.nan], [3, -0.0, 1, 5]]), np.float32([-1, 1, 1, 5])
TOP = np.uint64([2**64 - 1, 2**63, 5, 7]), np.uint64([1, 2**63 + 1, 2**63, 7])
SPECIAL = np.float16([np.nan, np.inf, -np.inf, -3, -0.0, 0])
BOOLS = np.array([[False], [True]]), np.array([False, True])
NEAR = np.float32([1, 1, 10, 12, np.nan, np.inf]), np.float32([1.25, 2, 12, 10, np.nan, np.inf])
SQUARES = np.array([True, False, True]), uniform(3, 3), uniform(3, 3, seed=1)
ORDERING = ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal", "maximum", "minimum")
TESTS = ("is_finite", "is_inf", "is_nan", "is_neg_inf", "is_pos_inf")

EXAMPLES = [
    *(example(name, *pair, expected=getattr(np, name)) for name in ORDERING for pair in ((X, Y), TOP)),
    *(example(name, SPECIAL, expected=getattr(np, name.replace("_", ""))) for name in TESTS),
    *(example(name, *BOOLS, expected=getattr(np, name)) for name in ("logical_and", "logical_or")),
    example("logical_not", BOOLS[0], expected=np.logical_not),
    example("signbit", SPECIAL, expected=np.signbit, traces=False),
    example("is_close", *NEAR, expected=np.isclose),
    example(
        "is_close", *NEAR, rtol=0.17, atol=0.1, equal_nan=True, expected=lambda *x: np.isclose(*x, 0.17, 0.1, True)
    ),
    example("data_compare", *NEAR, expected=lambda *_: np.float32(4)),
    example("data_compare", *NEAR, rtol=0.17, atol=0.1, expected=lambda *_: np.float32(2)),
    *(
        example("tensor_equal", Y, other, expected=lambda x, y: np.array([np.array_equal(x, y)]))
        for other in (Y, abs(Y), Y[None])
    ),
    example(
        "adjacent_difference", np.int8([[4, 4, 5], [5, 4, 4]]), expected=lambda _: np.int32([[0, 0, 1], [0, 1, 0]])
    ),
    example("adjacent_difference", TOP[0], y_dtype=9, expected=lambda _: np.int64([0, 1, 1, 1])),
    example("adjacent_difference", uniform(2, 0), expected=np.zeros_like),
    example("select", *SQUARES, expected=lambda condition, x, y: np.where(condition[:, None], x, y)),
    example("select_v2", *SQUARES, expected=np.where),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)
