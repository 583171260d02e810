"""The catalogue's elementwise operators, against NumPy."""

import math

import ml_dtypes
import numpy as np
import pytest

from crosskern.errors import InputError
from tests.support.catalogue import by_differences, check, each, example, row_and_data, uniform

X, Y, Z, POSITIVE = uniform(3, 4), uniform(4), uniform(3, 1), uniform(3, 4, low=1.1, high=3)
W, HALF, K = uniform(3, 4, seed=1), X.astype(np.float16), np.float32([-0.7])
TIES, SPECIAL = np.float32([-2.5, -1.5, -0.2, 0, 0.5, 1.5, 2.7]), np.float32([np.nan, np.inf, -np.inf, -3])
WHOLE, TOP = np.int32([-7, -2, 0, 3, 9]), np.uint64([2**64 - 1, 2**63, 5])
COMPLEX, E4M3 = np.complex64([3 - 4j, 1j]), ml_dtypes.float8_e4m3fn
BOOLS = np.array([False, False, True, True]), np.array([False, True, False, True])

EXAMPLES = [
    *(example(x, X, expected=getattr(np, x)) for x in ("abs", "cos", "cosh", "expm1", "reciprocal", "square")),
    *(example(x, X, expected=getattr(np, x)) for x in ("sin", "sinc", "sinh")),
    *(example(x, X / 2, expected=getattr(np, x)) for x in ("exp", "log1p", "tan", "tanh")),
    *(example(f"a{x}", X / 2, expected=getattr(np, f"arc{x}")) for x in ("cos", "sin", "sinh", "tan", "tanh")),
    *(example(x, X, expected=np.vectorize(getattr(math, x))) for x in ("erf", "erfc")),
    *(example(x, TIES, expected=getattr(np, x)) for x in ("ceil", "floor", "round", "sign", "trunc")),
    *(example(x, POSITIVE, expected=getattr(np, x)) for x in ("log", "sqrt")),
    example("acosh", POSITIVE, expected=np.arccosh),
    example("rsqrt", POSITIVE, expected=lambda x: x**-0.5),
    example("neg", WHOLE, expected=np.negative),
    example("abs", BOOLS[0], expected=np.abs),
    example("abs", COMPLEX, expected=np.abs, traces=False),
    example("sign", SPECIAL, expected=lambda _: [np.float32([0, 1, -1, -1])]),
    example("round", X * 100, decimals=-1, expected=lambda x: x.round(-1)),
    example("round", WHOLE, expected=np.copy),
    example("exp", HALF, base=3.0, scale=0.5, shift=-1.0, expected=lambda x: 3 ** (x / 2 - 1)),
    example("log", X, base=2.0, scale=-0.5, shift=3.0, expected=lambda x: np.log2(3 - x / 2)),
    example("power", X, power=-1.5, scale=2.0, shift=5.0, expected=lambda x: (2 * x + 5) ** -1.5),
    example("nan_to_num", SPECIAL, nan=1.0, posinf=2.0, neginf=5.0, expected=lambda _: np.float32([1, 2, 5, -3])),
    example("cast", TIES, dst_type=3, expected=lambda x: x.astype(np.int32)),
    example("cast", WHOLE, cells={"output_dtypes": ("uint8",)}, expected=lambda x: x.astype(np.uint8)),
    example("cast", TIES, dst_type=12, expected=lambda x: x != 0),
    example("cast", COMPLEX, dst_type=0, expected=np.real, traces=False),
    example("cast", np.float32([1.1, 464, -465, np.inf]), dst_type=36, expected=lambda x: x.astype(E4M3)),
    example("ada_cast", np.uint16([0, 900, 65535]), expected=lambda x: x / 65535),
    example("ada_cast", np.uint16([7, 65535]), pixel=1, expected=lambda _: np.float16([7, 65504])),
    example("add", X, Y, expected=np.add),
    example("add", HALF, np.float32(1e-4), expected=np.add, tolerance=1e-6),
    example("add", TOP, TOP[::-1], expected=np.add),
    example("add", *BOOLS, expected=np.logical_or),
    example("sub", Z, Y, expected=np.subtract),
    example("sub", *BOOLS, expected=np.logical_xor),
    example("mul", X, Z, expected=np.multiply),
    example("mul", np.uint16([300, 7]), np.uint16([400]), expected=np.multiply),
    example("pow", POSITIVE.astype(np.float16), Y, expected=np.power),
    example("pow", WHOLE, np.int32([3]), expected=np.power),
    example("assign_add", X, W.astype(np.float16), use_locking=True, expected=np.add),
    example("assign_sub", X, W, expected=np.subtract),
    example("adds", HALF, value=0.3, expected=lambda x: x + 0.3),
    example("adds", np.int32([-7, 3, 2**31 - 1]), value=1.5, expected=lambda _: np.int32([-5, 4, 2**31 - 1])),
    example("muls", X, value=-0.3, expected=lambda x: x * -0.3),
    example("muls", WHOLE, value=1.5, expected=lambda x: np.trunc(x * 1.5)),
    example("axpy", HALF, Y.astype(np.float16), alpha=0.3, expected=lambda x, y: x + 0.3 * y),
    example("axpy", WHOLE, WHOLE[::-1], alpha=0.5, expected=lambda x, y: np.trunc(x + y / 2)),
    example("axpy", WHOLE + 2**30, WHOLE, alpha=1.0, expected=np.add),
    example("axpy_v2", X, Y, K, expected=lambda x, y, k: x + k * y),
    example("addcmul", X, Y, Z, K, expected=lambda x, y, z, k: x + k * y * z),
    example("addcmul", WHOLE, WHOLE, WHOLE[::-1], np.int32([3]), expected=lambda x, y, z, k: x + k * y * z),
    example("addcdiv", X, Y, Z, K, expected=lambda x, y, z, k: x + k * y / z),
    example("lerp", X, Y, Z, expected=lambda start, end, weight: start + weight * (end - start)),
    example("masked_scale", HALF, uniform(3, 4, dtype=np.int8), value=2.5, expected=lambda x, mask: x * mask * 2.5),
    example("fused_mul_add_n", X, W, K, expected=lambda x, w, k: x * k + w),
    example("fused_mul_addn_l2loss", X, W, K, expected=lambda x, w, k: (x * k + w, np.array([np.sum(x**2) / 2]))),
    example("add_n", [X, W, POSITIVE], N=3, expected=sum),
    example("add_n", WHOLE, WHOLE, expected=np.add),
    example("eltwise", [X, W, POSITIVE], mode=0, expected=lambda x: np.prod(x, 0)),
    example("eltwise", [X, W], expected=sum),
    example("eltwise", [X, W], N=2, coeff=[0.5, -3.0], expected=lambda x: x[0] / 2 - 3 * x[1]),
    example("eltwise", [X, W, X / 2], mode=2, expected=lambda x: np.max(x, 0)),
    example("bias_add", uniform(2, 4, 4), Y, expected=np.add),
    example("bias_add", uniform(2, 4, 4), Y, data_format="NCHW", expected=lambda x, bias: x + bias[:, None]),
    example("squared_difference", X, Y, expected=lambda x, y: (x - y) ** 2),
    example("squared_difference", COMPLEX, COMPLEX[::-1], expected=lambda x, y: abs(x - y) ** 2, traces=False),
    example("sqrt_grad", POSITIVE, W, expected=lambda y, dy: by_differences(np.sqrt, y**2, dy)),
    example("rsqrt_grad", POSITIVE, W, expected=lambda y, dy: by_differences(lambda x: x**-0.5, y**-2, dy)),
    example("rsqrt_grad", np.int32([3, -2]), np.int32([1, 5]), expected=lambda *_: np.int32([-9, 20])),
    example("rsqrt_grad", np.int8([3, -2]), np.int8([1, 5]), expected=lambda *_: np.int8([-13, 20])),
    example("tanh_grad", X / 3, W, expected=lambda y, dy: by_differences(np.tanh, np.arctanh(y), dy)),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (example("add_n", [X, W], N=3, expected=None), "N is 3, but the row has 2"),
        (example("eltwise", [X, W], coeff=[2.0], expected=None), "1 value.* for 2"),
        (example("log", X, base=0.0, expected=None), "must be positive"),
        (example("cast", X, expected=None), "needs the attribute dst_type"),
        (example("cast", X, cells={"output_dtypes": ("int4",)}, expected=None), "4 bits"),
        (example("bias_add", X, Y, cells={"input_formats": ("FRACTAL_NZ",)}, expected=None), "FRACTAL_NZ"),
    ],
)
def test_refusal(case, words, tmp_path):
    with pytest.raises(InputError, match=words):
        row_and_data(case, tmp_path)
