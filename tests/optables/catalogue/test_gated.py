"""The catalogue's gated units against NumPy's formulas, and their gradients against finite differences."""

import math

import ml_dtypes
import numpy as np
import pytest

from tests.support.activations import gelu, sigmoid, swish, tanh_gelu
from tests.support.catalogue import by_differences, check, each, example, uniform
from tests.support.tables import row, verdicts

X, WIDE = uniform(4, 6, low=-3, high=3), uniform(3, 320).astype(np.float16)
SCALE, OFFSET, WEIGHT = uniform(6, low=20, high=90), uniform(6, low=-9, high=9), uniform(3, 1)
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def gated(x, left, right, axis=-1):
    first, second = np.split(x, 2, axis)
    return left(first) * right(second)


def swiglu(x, axis=-1):
    return gated(x, swish, np.positive, axis)


def clamped_swiglu(x):
    return gated(x, lambda gate: swish(np.minimum(gate, 1)), lambda linear: np.clip(linear, -1, 1))


def in_blocks(y, dtype, size, is_rounded, rows):
    """The quantised values and the scales of the first rows, block by block."""
    quantised, scales = np.zeros(y.shape, dtype), np.zeros((len(y), math.ceil(y.shape[1] / size)))
    for n, block in np.ndindex(rows, scales.shape[1]):
        part = np.s_[n, block * size : (block + 1) * size]
        scale = max(abs(y[part]).max(), 1e-4) / float(ml_dtypes.finfo(dtype).max)
        scales[n, block] = 2.0 ** math.ceil(math.log2(scale)) if is_rounded else scale
        quantised[part] = y[part] / scales[n, block]
    return quantised, scales


def microscaled(x, weight, _):
    quantised, scales = in_blocks(clamped_swiglu(x) * weight, E5M2, 32, True, 2)
    return quantised, np.pad(scales, ((0, 0), (0, 1))).reshape(3, 3, 2), None


def dynamic(y, largest):
    scale = abs(y).max(-1) / largest
    return y / scale[:, None], scale


def in_float4(x):
    blocks = swiglu(x).reshape(3, 5, 32)
    scales = 2 ** np.floor(np.log2(abs(blocks).max(-1).astype(ml_dtypes.bfloat16).astype(float)) - 2)
    y = (blocks / scales[..., None]).astype(ml_dtypes.float4_e2m1fn).reshape(3, 160)
    return y, np.pad(scales, ((0, 0), (0, 1)), constant_values=2.0**-127).reshape(3, 3, 2), None


EXAMPLES = [
    example("glu", X, dim=0, expected=lambda x: gated(x, np.positive, sigmoid, 0)),
    example("ge_glu_v2", X, expected=lambda x: (gated(x, np.positive, tanh_gelu), tanh_gelu(x[:, 3:]))),
    example(
        "ge_glu_v2",
        X,
        dim=0,
        approximate=0,
        activate_left=True,
        expected=lambda x: (gated(x, gelu, np.positive, 0), gelu(x[:2])),
    ),
    example(
        "ge_glu_grad_v2",
        *(uniform(4, 3), X, tanh_gelu(X[:, 3:])),
        expected=lambda dy, x, _: by_differences(lambda x: gated(x, np.positive, tanh_gelu), x, dy),
    ),
    example(
        "ge_glu_grad_v2",
        *(uniform(2, 6), X, gelu(X[:2]).astype(np.float32)),
        dim=0,
        approximate=0,
        activate_left=True,
        expected=lambda dy, x, _: by_differences(lambda x: gated(x, gelu, np.positive, 0), x, dy),
    ),
    example("swi_glu", X.astype(np.float16), expected=swiglu),
    example("swi_glu", X, dim=-2, expected=lambda x: swiglu(x, 0)),
    example("swi_glu_grad", uniform(4, 3), X, expected=lambda dy, x: by_differences(swiglu, x, dy)),
    example("swiglu_group", X, expected=swiglu),
    example(
        "swiglu_group",
        *(X.reshape(2, 2, 6), uniform(4, 1), np.int64([1, 2])),
        clamp_limit=1.0,
        expected=lambda x, weight, _: clamped_swiglu(x) * (weight * np.c_[[1, 1, 1, 0]]).reshape(2, 2, 1),
    ),
    example(
        "swiglu_group_quant",
        WIDE,
        output_origin=True,
        expected=lambda x: (*in_blocks(swiglu(x), E4M3, 128, False, 3), swiglu(x)),
    ),
    example(
        "swiglu_group_quant",
        *(WIDE, WEIGHT, np.int64([0, 2])),
        dst_type=35,
        quant_mode=1,
        round_scale=True,
        clamp_limit=1.0,
        expected=microscaled,
    ),
    example("swiglu_group_quant", WIDE, dst_type=40, quant_mode=1, round_scale=True, expected=in_float4),
    example(
        "gelu_quant",
        *(X, SCALE, OFFSET),
        quant_mode="static",
        expected=lambda x, scale, offset: (np.rint(gelu(x) * scale + offset).clip(-128, 127), None),
    ),
    example(
        "gelu_quant",
        *(X, SCALE),
        approximate="tanh",
        expected=lambda x, scale: (np.rint((found := dynamic(tanh_gelu(x) * scale, 127))[0]), found[1]),
    ),
    example("gelu_quant", np.zeros((1, 2), np.float16), expected=lambda x: (x, x[:, 0])),
    example(
        "gelu_quant",
        X,
        dst_type=36,
        expected=lambda x: ((found := dynamic(gelu(x), 448))[0].astype(E4M3), found[1]),
    ),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


def test_drawn_groups_cover_every_row(tmp_path):
    cells = row("a", "swiglu_group", (9, 2), None, (2,), dtypes=("fp32", None, "int64"))
    verdicts(tmp_path, cells, prepare=tmp_path, format="npy")
    (expected,) = (tmp_path / "a").glob("golden_*")
    assert np.load(expected).all()


@pytest.mark.parametrize(
    ("cells", "status", "words"),
    [
        (row("a", "swi_glu", (2, 3)), "GOLDEN_FAILURE", "extent of 3 is odd"),
        (row("a", "swiglu_group_quant", (2, 256), attributes={"quant_mode": 3}), "UNSUPPORTED", "quant_mode = 3"),
    ],
)
def test_a_row_without_a_reference_is_refused(tmp_path, cells, status, words):
    (found,) = verdicts(tmp_path, cells).values()
    assert found.status == status and words in found.result.message
