"""The catalogue's quantisers, against their formulas in NumPy and the rounding of ml_dtypes."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2
from scipy.special import expit

from crosskern.errors import InputError
from crosskern.optables.hooks import Hooks
from crosskern.optables.reference import make_inputs, with_expected
from tests.support.catalogue import check, each, example, row_and_data, uniform

X, SMOOTH = uniform(2, 3, 4, dtype=np.float16), uniform(3, 4, dtype=np.float16)
TIES = np.float32([-300, -2.5, -0.5, 0.5, 1.5, 2.7, 300])
HUGE = np.float32([0.001, -0.3, 17, 464, 470, -60000, 1e6, np.inf, np.nan])
ONE = np.float32([1])


def int8(x):
    return np.clip(np.rint(x), -128, 127)


def symmetric(x, most=127, axis=-1, cast=np.rint):
    scale = abs(x).max(axis, keepdims=True) / most
    return [cast(x / scale), scale.reshape(1) if axis is None else scale.squeeze(axis)]


def asymmetric(x, least=-128, most=127):
    scale = np.ptp(x, -1) / (most - least)
    offset = most - x.max(-1) / scale
    return [np.rint(x / scale[..., None] + offset[..., None]), scale, offset]


def to(dtype):
    return lambda x: x.astype(dtype).astype(float)


def scattered(var, scales, indices, updates, smooth=1):
    var, scales = var.copy(), scales.copy()
    for n, place in enumerate(indices):
        batch, start = place if indices.ndim == 2 else (n, place)
        for row, values in enumerate(updates[n], start):
            var[batch, row], scales[batch, row, ..., 0] = symmetric(values * smooth) if values.any() else (0, 0)
    return var, scales


def scattered_v2(x, indices, var, scales, offsets):
    var, scales, offsets = var[:, :, 0].copy(), scales.copy(), offsets.copy()
    for batch in (0, 2):
        y, scale, offset = asymmetric(x[batch], -8, 7)
        at = batch, indices[batch]
        var[at], scales[at], offsets[at] = y[0], scale[0], -offset[0]
    return var, scales[None], offsets[None]


def silu(x):
    return x * expit(x)


def grouped_swiglu(x, weight_scale, activation_scale, bias, smooth, _, __):
    y, scale = np.zeros((5, 4)), np.zeros(5)
    for row, group in enumerate([0, 2, 2, 2]):
        values = (x[row] + bias[group]) * weight_scale[group] * activation_scale[row]
        y[row], scale[row] = symmetric(silu(values[4:]) * values[:4] * smooth[group])
    return y, scale


def clamped_swiglu(gate, linear):
    gate = np.minimum(gate, 0.5)
    return gate * expit(1.3 * gate) * (np.clip(linear, -0.5, 0.5) + 0.2)


def swiglu(x, formula, cast=np.rint, most=127, **attributes):
    def expected(x):
        return symmetric(formula(x), most, cast=cast)

    return example("dequant_swiglu_quant", x, quant_mode="dynamic", expected=expected, **attributes)


CLAMPED = {"clamp_limit": 0.5, "glu_alpha": 1.3, "glu_bias": 0.2, "activate_left": True}
SUMS, BY_GROUP = uniform(5, 8, low=-9, high=9, dtype=np.int32), uniform(3, 8)
CACHE, CACHE_SCALES = uniform(3, 4, 2, 4, low=-8, high=8, dtype=np.int8), uniform(3, 4, 2, 1)
UPDATES = uniform(2, 2, 2, 4, dtype=np.float16) * np.float16([1, 0])[:, None, None]
EXAMPLES = [
    example("ascend_quant", TIES, scale=1.0, offset=0.0, expected=int8),
    example(
        "ascend_quant",
        X,
        scale=3.0,
        offset=-1.0,
        sqrt_mode=True,
        round_mode="Floor",
        dst_type=29,
        expected=lambda x: np.clip(np.floor(x * 9 - 1), -8, 7),
    ),
    example(
        "ascend_quant_v2",
        *(X, np.float16([30, -7, 90]), np.float16([1, 0.5, -4])),
        axis=-2,
        round_mode="trunc",
        expected=lambda x, scale, offset: int8(np.trunc(x * scale[:, None] + offset[:, None])),
    ),
    example("ascend_quant_v2", HUGE, ONE, dst_type=36, expected=lambda x, _: x.astype(float8_e4m3fn)),
    example("ascend_quant_v2", HUGE, -ONE, sqrt_mode=True, dst_type=35, expected=lambda x, _: x.astype(float8_e5m2)),
    example(
        "quantize",
        *(X, np.float32([0.1, 0.003, -0.5]), np.int32([3, 200, 1])),
        dtype="torch.quint8",
        expected=lambda x, scale, zero: np.clip(np.rint(x / scale[:, None] + zero[:, None]), 0, 255),
    ),
    example(
        "quantize",
        np.float32([3e9, -np.inf, np.nan, 2.5]),
        ONE,
        cells={"output_dtypes": ("int32",)},
        expected=lambda *_: np.array([2**31 - 1, -(2**31), 0, 2]),
    ),
    example(
        "quant_max",
        *(HUGE[:-2].astype(bfloat16), 2 * ONE),
        expected=lambda x, _: [np.clip(2 * x, -57344, 57344).astype(float8_e5m2), x[-1:]],
    ),
    example("dynamic_quant", X, SMOOTH[0], expected=lambda x, smooth: symmetric(x * smooth)),
    example("dynamic_quant", X, dst_type=36, expected=lambda x: symmetric(x, 448, cast=to(float8_e4m3fn))),
    example(
        "dynamic_quant",
        *(X, SMOOTH, np.int32([2, 2, 6])),
        cells={"output_dtypes": ("int4", "float32")},
        expected=lambda x, smooth, _: symmetric(x * smooth[[[0, 0, 2], [2, 2, 2]]], 7),
    ),
    example("dynamic_quant_v2", X, expected=asymmetric),
    example(
        "dynamic_quant_v2",
        *(X, SMOOTH[:, 0]),
        quant_mode="perchannel",
        is_symmetrical=True,
        expected=lambda x, smooth: [*symmetric(x * smooth[:, None], axis=-2), None],
    ),
    example(
        "dynamic_quant_v2",
        X,
        quant_mode="pertensor",
        is_symmetrical=True,
        expected=lambda x: [*symmetric(x, axis=None), None],
    ),
    example("dynamic_quant_update_scatter", CACHE, CACHE_SCALES, np.int32([2, 0]), UPDATES, axis=1, expected=scattered),
    example(
        "dynamic_quant_update_scatter",
        *(CACHE, CACHE_SCALES, np.int64([[2, 1], [0, 2]]), UPDATES, SMOOTH[0]),
        axis=-3,
        expected=scattered,
    ),
    example(
        "dynamic_quant_update_scatter_v2",
        *(SMOOTH[:, None], np.int32([3, -1, 0]), CACHE[:, :, :1], uniform(3, 4), uniform(3, 4, seed=1)),
        cells={"output_shapes": ((3, 4, 4), (1, 3, 4), (1, 3, 4))},
        expected=scattered_v2,
    ),
    example(
        "dequant_swiglu_quant",
        *(SUMS, BY_GROUP, uniform(5), SUMS[:3], uniform(3, 4), None, np.int64([1, 0, 3])),
        quant_mode="dynamic",
        expected=grouped_swiglu,
    ),
    example(
        "dequant_swiglu_quant",
        *(SUMS, BY_GROUP[0], None, BY_GROUP[1].astype(bfloat16), ONE / 2, 3 * ONE),
        activate_left=True,
        expected=lambda x, scale, _, bias, *__: [
            int8(silu((x * scale + bias)[:, :4]) * (x * scale + bias)[:, 4:] * 2 + 3),
            np.zeros(5),
        ],
    ),
    swiglu(X, lambda x: silu(x[1:]) * x[:1], to(float4_e2m1fn), 6, activate_dim=-3, dst_type=40),
    swiglu(BY_GROUP, lambda x: clamped_swiglu(x[:, ::2], x[:, 1::2]), swiglu_mode=1, **CLAMPED),
    swiglu(BY_GROUP, lambda x: clamped_swiglu(x[:, :4], x[:, 4:]), swiglu_mode=2, **CLAMPED),
    swiglu(BY_GROUP, lambda x: np.minimum(silu(x[:, :4]), 0.5) * x[:, 4:].clip(-0.5, 0.5), swiglu_mode=3, **CLAMPED),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize("seed", range(4))
@each([x for x in EXAMPLES if any(a is not None and a.dtype.kind == "i" and a.ndim < 3 for a in x.inputs[2:])])
def test_indices_from_the_default_range_are_made_valid(case, seed, tmp_path):
    row, given = row_and_data(case, tmp_path)
    drawn = with_expected(row, Hooks(), make_inputs(row, Hooks(), seed))
    assert drawn.expected[0].shape == given.expected[0].shape and drawn.expected[0].any()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (example("dynamic_quant", X, SMOOTH, np.int32([3, 2, 6]), expected=None), "must rise"),
        (
            example(
                "dynamic_quant_update_scatter", CACHE, CACHE_SCALES, np.int32([3, 0]), UPDATES, axis=1, expected=None
            ),
            "outside var",
        ),
    ],
)
def test_indices_out_of_range_are_refused(case, message, tmp_path):
    with pytest.raises(InputError, match=message):
        row_and_data(case, tmp_path)
