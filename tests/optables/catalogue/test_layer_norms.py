"""The catalogue's layer, RMS and vector norms, against NumPy and finite differences."""

import ml_dtypes
import numpy as np
import pytest

from crosskern.errors import InputError
from crosskern.optables.outcomes import Unsupported
from tests.support.catalogue import by_differences, check, each, example, row_and_data, uniform
from tests.support.moments import gradients, normalised, statistics

X, Y, DY = (uniform(2, 3, 4, seed=seed) for seed in range(3))
GAMMA, BETA, BIAS, ZERO = (uniform(4, seed=seed) for seed in range(4))
SCALE, OTHER_SCALE = uniform(4, low=0.005, high=0.03), uniform(4, low=20, high=90)
PLANE, OTHER_PLANE = uniform(3, 4), uniform(3, 4, seed=1)
HALF, HALF_Y, HALF_GAMMA = (x.astype(np.float16) for x in (X, Y, GAMMA))
EMPTY, NO_WEIGHTS = np.zeros((2, 0), np.float32), np.zeros(0, np.float32)
TINY = HALF * np.float16(0.002)  # whose variance is less than the epsilon of 16-bit rows


def layer(x, gamma, beta, axes, epsilon, spread=2):
    found = statistics(x, axes, epsilon)
    return [normalised(x, gamma, beta, axes, epsilon), found[0], found[spread]]


def rms(x, gamma, epsilon=1e-6):
    rstd = (np.mean(x**2, tuple(range(-gamma.ndim, 0)), keepdims=True) + epsilon) ** -0.5
    return [x * rstd * gamma, rstd]


def layer_grads(epsilon):
    def expected(dy, x, _, __, gamma):
        axes = tuple(range(-gamma.ndim, 0))
        return gradients(lambda *operands: normalised(*operands, axes, epsilon), dy, x, gamma)

    return expected


def saved(x, axes, epsilon, spread):
    found = statistics(x.astype(float), axes, epsilon)
    return np.float32(found[spread]), np.float32(found[0])


def int8(y):
    return np.clip(np.rint(y), -128, 127).astype(np.int8)


def dynamic(first, second, x, keepdims=False, largest=127, rounded=int8):
    scales = [y if y is None else np.abs(y).max(-1, keepdims=True) / largest for y in (first, second)]
    values = [y if y is None else rounded(y / scale) for y, scale in zip((first, second), scales, strict=True)]
    return [*values, x, *(scale if scale is None or keepdims else scale[..., 0] for scale in scales)]


def static_layer(x1, x2, gamma, beta, bias, scales1, scales2, zero1, zero2):
    y = normalised(x1 + x2 + bias, gamma, beta, -1, 1e-5)
    return int8(y / scales1 + zero1), int8(y / scales2 + zero2), x1 + x2 + bias, None, None


def smoothed_layer(x1, x2, gamma, beta, _, scales1, scales2):
    y = normalised(x1 + x2, gamma, beta, -1, 1e-5)
    return dynamic(y * scales1, y * scales2, None, keepdims=True)


def smoothed_rms(x1, x2, gamma, smooth1, smooth2, beta):
    y = rms(x1 + x2, gamma, 0.1)[0] + beta
    return dynamic(y * smooth1, y * smooth2, x1 + x2)


def multiplied_rms(x1, x2, gamma, scales, _, zero1, zero2, beta):
    y = rms(x1 + x2, gamma)[0] + beta
    return int8(y * scales + zero1), int8(y + zero2), x1 + x2


def e4m3(y):
    return np.clip(y, -448, 448).astype(ml_dtypes.float8_e4m3fn)


def unit(x, axes):
    return x / np.sqrt(np.sum(x**2, axes, keepdims=True))


EXAMPLES = [
    example("layer_norm", X, DY, Y, expected=lambda *v: layer(*v, (0, 1, 2), 1e-12, spread=1)),
    example(
        "layer_norm",
        *(X, GAMMA, BETA),
        begin_norm_axis=1,
        begin_params_axis=-1,
        epsilon=0.5,
        expected=lambda *v: layer(*v, (1, 2), 0.5, spread=1),
    ),
    example(
        "layer_norm_v3",
        *(TINY, GAMMA, BETA),
        begin_norm_axis=-1,
        begin_params_axis=2,
        expected=lambda *v: layer(*v, -1, 1e-5),
    ),
    # Only the length of the second input counts.
    example(
        "layer_norm_v4",
        *(HALF, np.int32([0, -1]), PLANE, OTHER_PLANE),
        epsilon=0.1,
        expected=lambda x, _, gamma, beta: layer(x, gamma, beta, (1, 2), 0.1),
    ),
    example("layer_norm_v4", X, np.int32([4]), None, BETA, expected=lambda x, _, __, b: layer(x, 1, b, -1, 1e-5)),
    example("layer_norm_grad", DY, X / 500, *saved(X / 500, -1, 0, 1), GAMMA, expected=layer_grads(1e-12)),
    example("layer_norm_grad", HALF_Y, TINY, *saved(TINY, -1, 0, 1), GAMMA, expected=layer_grads(1e-5)),
    example("layer_norm_grad_v3", DY, X, *saved(X, (1, 2), 0.2, 2), PLANE, expected=layer_grads(0.2)),
    example(
        "layer_norm_grad_v3",
        *(DY, X, *saved(X, (0, 1, 2), 0.2, 2), Y),
        output_mask=[False, True, False],
        expected=lambda *v: [None, layer_grads(0.2)(*v)[1], None],
    ),
    example(
        "add_layer_norm",
        *(HALF, HALF_Y, GAMMA, BETA, BIAS),
        epsilon=0.1,
        additional_output=True,
        expected=lambda x, y, gamma, beta, bias: [*layer(x + y + bias, gamma, beta, -1, 0.1), x + y + bias],
    ),
    example(
        "add_layer_norm", X, Y, PLANE, OTHER_PLANE, expected=lambda x, y, *w: [*layer(x + y, *w, (1, 2), 1e-5), None]
    ),
    example(
        "add_layer_norm",
        *(EMPTY, EMPTY, NO_WEIGHTS, NO_WEIGHTS),
        expected=lambda x, *_: [x, np.zeros((2, 1)), np.full((2, 1), np.nan), None],
    ),
    example(
        "deep_norm",
        *(X, Y, BETA, GAMMA),
        expected=lambda x, y, beta, gamma: [layer(0.3 * x + y, gamma, beta, -1, 1e-6)[n] for n in (1, 2, 0)],
    ),
    example("rms_norm", TINY, HALF_GAMMA, expected=rms),
    example("rms_norm", X, PLANE, epsilon=0.3, expected=lambda x, gamma: rms(x, gamma, 0.3)),
    example(
        "rms_norm_grad",
        *(DY, X, rms(X, PLANE, 0.3)[1].ravel(), PLANE),
        epsilon=0.3,
        expected=lambda dy, x, _, gamma: gradients(lambda v, w, _: rms(v, w, 0.3)[0], dy, x, gamma)[:2],
    ),
    *(
        example(name, HALF, HALF_Y, HALF_GAMMA, epsilon=0.2, expected=lambda x, y, w: [*rms(x + y, w, 0.2), x + y])
        for name in ("add_rms_norm", "inplace_add_rms_norm")
    ),
    example(
        "add_rms_norm_cast",
        *(HALF, HALF_Y, HALF_GAMMA),
        expected=lambda x, y, gamma: [rms(x + y, gamma)[0], *rms(x + y, gamma), x + y],
    ),
    example(
        "add_layer_norm_quant",
        *(X, Y, GAMMA, BETA, BIAS, SCALE, SCALE[::-1], ZERO, 3 * BIAS),
        quant_mode="static",
        additional_output=True,
        expected=static_layer,
    ),
    example(
        "add_layer_norm_quant",
        *(X, Y, GAMMA, BETA, None, OTHER_SCALE),
        quant_mode="static",
        div_mode=False,
        expected=lambda x, y, gamma, beta, _, s: [int8(normalised(x + y, gamma, beta, -1, 1e-5) * s), *[None] * 4],
    ),
    example(
        "add_layer_norm_quant",
        *(X, Y, GAMMA, BETA),
        expected=lambda x, y, *w: dynamic(normalised(x + y, *w, -1, 1e-5), None, None),
    ),
    example(
        "add_layer_norm_quant",
        *(X, Y, GAMMA, BETA, None, BIAS, ZERO),
        cells={"output_shapes": (*[X.shape] * 3, (2, 3, 1), (2, 3, 1))},
        expected=smoothed_layer,
    ),
    example(
        "add_rms_norm_quant",
        *(HALF, HALF_Y, HALF_GAMMA, SCALE),
        expected=lambda x, y, gamma, scales: [int8(rms(x + y, gamma)[0] / scales), None, x + y],
    ),
    example(
        "add_rms_norm_quant",
        *(X, Y, GAMMA, OTHER_SCALE, None, np.int32([1, -2, 3, 9]), np.int32([5, 0, -7, 2]), BETA),
        div_mode=False,
        expected=multiplied_rms,
    ),
    example(
        "add_rms_norm_quant",
        *(X, Y, GAMMA, SCALE / 9),
        dst_type=36,
        expected=lambda x, y, gamma, scales: [e4m3(rms(x + y, gamma)[0] / scales), None, x + y],
    ),
    example("add_rms_norm_dynamic_quant", X, Y, GAMMA, BIAS, ZERO, BETA, epsilon=0.1, expected=smoothed_rms),
    example(
        "add_rms_norm_dynamic_quant",
        *(np.stack([HALF[0], -HALF_Y[1]]), HALF_Y, HALF_GAMMA),  # with rows of zeros
        expected=lambda x, y, gamma: dynamic(
            rms(x + y, gamma)[0], None, x + y, rounded=lambda v: int8(np.nan_to_num(v))
        ),
    ),
    example(
        "add_rms_norm_dynamic_quant",
        *(X, Y, GAMMA),
        output_mask=[False, True],
        dst_type=36,
        expected=lambda x, y, gamma: dynamic(None, rms(x + y, gamma)[0], x + y, largest=448, rounded=e4m3),
    ),
    example(
        "l2_normalize_grad",
        *(X, unit(X, (1, 2)), DY),
        dim=[-1, 1, 2],
        expected=lambda x, _, dy: by_differences(lambda v: unit(v, (1, 2)), x, dy),
    ),
    example(
        "l2_normalize_grad", X, Y, DY, eps=0.5, expected=lambda x, y, dy: dy * (1 - y**2) / np.maximum(abs(x), 0.5)
    ),
    example("lp_norm_v2", X, expected=np.linalg.norm),
    *(
        example("lp_norm_v2", X.round(), p=p, axes=[-2], expected=lambda x, p=p: np.linalg.norm(x, p, 1).clip(1e-12))
        for p in (0, 1, 2.5, -np.inf, np.inf)
    ),
    example(
        "lp_norm_v2",
        X,
        axes=[2],
        keepdim=True,
        epsilon=2.5,
        expected=lambda x: np.linalg.norm(x, 2, 2, True).clip(2.5),
    ),
    example("lp_norm_v2", EMPTY, p=np.inf, axes=[1], epsilon=0.5, expected=lambda _: np.full(2, 0.5)),
    example("lp_norm_update", X, p=3, epsilon=0.4, expected=lambda x: np.cbrt(x).clip(0.4)),
    example("lp_norm_update", X, p=2**31 - 1, expected=lambda x: x.clip(1e-12)),
    example("lp_norm_update", np.float16([0, -1]), expected=lambda _: np.float16([1e-7, 1e-7])),
    example("mvnv2", X, expected=lambda x: normalised(x, 1, 0, (0, 2), 0)),
    example("mvnv2", X, axes=[-3], eps=0.5, expected=lambda x: (x - x.mean(0)) / (x.std(0) + 0.5)),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


def test_statistics_stay_in_float32(tmp_path):
    _, data = row_and_data(example("add_rms_norm_cast", HALF, HALF_Y, HALF_GAMMA, expected=None), tmp_path)
    assert [y.dtype.name for y in data.expected] == ["float32", "float16", "float32", "float16"]


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (example("rms_norm", X, GAMMA[:1], expected=None), InputError, "must be the end of the input's"),
        (example("layer_norm", X, GAMMA, BETA, expected=None), InputError, "begin_params_axis asks for"),
        (example("lp_norm_v2", X, axes=[3], expected=None), InputError, "do not fit an input of rank 3"),
        (example("add_rms_norm_quant", X, Y, GAMMA, SCALE, axis=1, expected=None), Unsupported, "other than the last"),
        (example("add_rms_norm_dynamic_quant", X, Y, GAMMA, dst_type=34, expected=None), Unsupported, "type 34"),
    ],
)
def test_refusal(case, error, message, tmp_path):
    with pytest.raises(error, match=message):
        row_and_data(case, tmp_path)
