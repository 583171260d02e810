"""The catalogue's operators on bits, against NumPy and Python's integers."""

import numpy as np

from tests.support.catalogue import check, each, example, uniform

X, Y = uniform(3, 4, low=-99, high=99, dtype=np.int16), np.int16([12, -30, 0, 7])


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.min + 77, limits.max - 5, limits.max, 0, 1, 3], dtype)


def shifted(x, y):
    return x >> np.clip(y, 0, 8 * x.itemsize - 1).astype(x.dtype)


def ones(x):
    return np.uint8([(n % 256**x.itemsize).bit_count() for n in x.tolist()])


TYPES = (np.int8, np.uint8, np.int16, np.uint16, np.int64, np.uint64)
EXAMPLES = [
    *(example(name, X, Y, expected=getattr(np, name)) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")),
    example("bitwise_xor", extremes(np.uint32), np.uint32(2**31 + 9), expected=np.bitwise_xor),
    example("gcd", X, Y, expected=np.gcd, traces=False),
    *(example("invert", extremes(dtype), expected=np.invert) for dtype in (np.int8, np.uint16, np.uint64)),
    *(example("right_shift", extremes(dtype)[:, None], extremes(dtype), expected=shifted) for dtype in TYPES),
    example(
        "right_shift", np.int8([-90, 90, 90]), np.int8([-2, -2, 2]), negMode=1, expected=lambda x, _: x >> [7, 7, 2]
    ),
    *(example("population_count", extremes(dtype), expected=ones) for dtype in TYPES[1:]),
    example(
        "sign_bits_pack",
        np.float16([*uniform(25), 0, -0.0]),
        size=2,
        expected=lambda x: np.packbits([*(x < 0), *[True] * 5]).reshape(2, 2),
    ),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)
