"""The catalogue's quotients and remainders, against NumPy and values worked out from the specifications."""

import numpy as np
import pytest

from crosskern.errors import InputError
from tests.support.catalogue import check, each, example, row_and_data, uniform
from tests.support.tables import assert_all_pass, row, verdicts

X, Y, LOWEST = uniform(3, 4, low=-9, high=9), uniform(4), -(2**31)
A, B = np.int32([-7, 7, -7, 7, LOWEST]), np.int32([3, -3, -3, 3, -1])
ZERO = np.int32([5, -5, 4]), np.int32([0, 0, 3])
FLOORED, TRUNCATED = np.int32([-3, -3, 2, 2, LOWEST]), np.int32([-2, -2, 2, 2, LOWEST])

EXAMPLES = [
    *(example(name, X, Y, expected=np.divide) for name in ("div", "real_div")),
    *(example(name, A, B, expected=lambda *_: FLOORED) for name in ("div", "floor_div")),
    *(example(name, A, B, expected=lambda *_: TRUNCATED) for name in ("real_div", "truncate_div")),
    *(example(name, X, Y, expected=np.fmod) for name in ("mod", "truncate_mod")),
    *(example(name, A, B, expected=lambda *_: np.int32([-1, 1, -1, 1, 0])) for name in ("mod", "truncate_mod")),
    *(example(name, *ZERO, expected=lambda *_: np.int32([-1, -1, 1])) for name in ("truncate_mod", "floor_mod")),
    example("div", np.uint16([65535, 9]), np.uint16([2]), expected=np.floor_divide),
    example("real_div", A[:4], B[:4], cells={"output_dtypes": ("float32",)}, expected=np.divide),
    example("floor_div", X, Y, expected=np.floor_divide),
    example("floor_mod", X, Y, expected=np.mod),
    example("floor_mod", A, B, expected=lambda *_: np.int32([2, -2, -1, 1, 0])),
    example("truncate_div", X, Y, expected=lambda x, y: np.trunc(x / y)),
    example("truncate_div", *ZERO, expected=lambda *_: np.int32([-1, -1, 1])),
    example("truncate_div", *map(np.int64, ZERO), expected=lambda *_: np.int64([2**32 - 1, -1, 1])),
    example("truncate_div", np.uint8([5, 200]), np.uint8([0, 3]), expected=lambda *_: np.uint8([255, 66])),
    example("div_no_nan", X, np.float32([0, 2, -0.0, -3]), expected=lambda x, y: np.where(y == 0, 0, x / y)),
    example("div_no_nan", np.int8([-7, 5]), np.int8([2, 0]), expected=lambda *_: np.int8([-3, 0])),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize("name", ["div", "floor_div", "mod", "real_div"])
def test_an_integer_over_zero_has_no_reference(name, tmp_path):
    with pytest.raises(InputError, match="ZeroDivision"):
        row_and_data(example(name, *ZERO, expected=None), tmp_path)


def test_random_integers_are_not_divided_by_zero(tmp_path):
    rows = (row(name, name, (40,), (40,), dtypes=("int32",)) for name in ("div", "floor_div", "mod", "real_div"))
    assert_all_pass(verdicts(tmp_path, *rows))
