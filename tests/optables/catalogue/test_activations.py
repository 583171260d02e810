"""The catalogue's activations against NumPy's formulas, and their gradients against finite differences."""

import math

import numpy as np
import pytest

from tests.support.activations import gelu, sigmoid, softmax, swish, tanh_gelu
from tests.support.catalogue import by_differences, check, each, example, uniform
from tests.support.tables import row, verdicts

X, DY = uniform(2, 3, 4, low=-3, high=3), uniform(2, 3, 4, seed=1)
HALF, BYTES = X.astype(np.float16), uniform(2, 16)
PACKED = np.packbits(BYTES > 0, axis=-1, bitorder="little")
ELU = {"alpha": 0.7, "scale": 1.3, "input_scale": 0.6}


def elu(x, alpha=1, scale=1, input_scale=1):
    return scale * np.where(x > 0, x, alpha * np.expm1(input_scale * x))


def softplus(x):
    return np.logaddexp(0, x)


def mish(x):
    return x * np.tanh(softplus(x))


def gradient(operator, function, *inputs, **attributes):
    """The gradient of a function at X, for the upstream gradient DY."""
    expected = by_differences(function, X.astype(float), DY)
    return example(operator, *(inputs or (DY, X)), expected=lambda *_: expected, **attributes)


EXAMPLES = [
    example("elu", X, expected=elu),
    example("elu", HALF, expected=lambda x: elu(x, **ELU), **ELU),
    example("fast_gelu", HALF, expected=lambda x: swish(x, 1.702)),
    example("fast_gelu", X, expected=lambda x: swish(x, 1.702)),
    example("gelu", X, expected=tanh_gelu),
    example("gelu_v2", X, expected=gelu),
    example("gelu_v2", X, approximate="tanh", expected=tanh_gelu),
    example("hard_sigmoid", 2 * X, expected=lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    example("hard_sigmoid", X, alpha=0.4, beta=0.2, expected=lambda x: np.clip(0.4 * x + 0.2, 0, 1)),
    example("leaky_relu", X, expected=lambda x: np.maximum(x, 0)),
    example("leaky_relu", X, negative_slope=1.5, expected=lambda x: np.minimum(x, 1.5 * x)),
    example("log_sigmoid", X, expected=lambda x: np.log(sigmoid(x))),
    example("mish", X, expected=mish),
    example("prelu", uniform(2, 3, 3), uniform(3), expected=lambda x, w: np.where(x > 0, x, x * w[:, None])),
    example("prelu", X, uniform(1, 1), expected=lambda x, w: np.where(x > 0, x, x * w)),
    example("relu", np.int8([-128, 0, 127]), expected=lambda _: np.int8([0, 0, 127])),
    example("relu_v2", np.float32([-1, 0, 2]), expected=lambda _: (np.r_[0, 0, 2], np.r_[False, False, True])),
    example(
        "relu_v2",
        BYTES,
        cells={"output_shapes": ((2, 16), (2, 2)), "output_dtypes": ("float32", "uint8")},
        expected=lambda x: (np.maximum(x, 0), PACKED),
    ),
    example("selu", X, expected=lambda x: elu(x, 1.6732632423543772, 1.0507009873554805)),
    example("sigmoid", X, expected=sigmoid),
    example("softplus", 10 * X, expected=softplus),
    example("softsign", X, expected=lambda x: x / (1 + abs(x))),
    example("swish", X, scale=-0.5, expected=lambda x: swish(x, -0.5)),
    example("threshold_v2", np.int32([1, 2, 3]), np.int32([2]), np.int32([-7]), expected=lambda *_: np.r_[-7, -7, 3]),
    example("threshold_v2", X, DY, expected=lambda x, threshold: x * (x > threshold)),
    example("softmax_v2", X, expected=softmax),
    example("softmax_v2", X, axes=[-1, 0], expected=lambda x: softmax(x, (0, 2))),
    example("softmax_v2", HALF, axes=[1], half_to_float=True, expected=lambda x: softmax(x, 1)),
    example("log_softmax_v2", X, axes=[1], expected=lambda x: np.log(softmax(x, 1))),
    example("log_softmax_v2", X, axes=[0, 1], expected=lambda x: np.log(softmax(x, (0, 1)))),
    gradient("elu_grad", elu, DY, elu(X)),
    gradient("elu_grad_v2", lambda x: elu(x, **ELU), **ELU),
    gradient("elu_grad_v2", lambda x: elu(x, **ELU), DY, elu(X, **ELU), is_result=True, **ELU),
    gradient("fast_gelu_grad", lambda x: swish(x, 1.702)),
    gradient("gelu_grad", tanh_gelu, DY, X, np.zeros_like(X)),
    gradient("gelu_grad_v2", gelu),
    gradient("gelu_grad_v2", tanh_gelu, approximate="tanh"),
    example("gelu_grad_v2", np.float32([2, 3]), np.float32([-math.inf, math.inf]), expected=lambda *_: np.r_[0, 3]),
    gradient("hardtanh_grad", lambda x: np.clip(x, -0.5, 2), X, DY, min_val=-0.5, max_val=2.0),
    example("hardtanh_grad", np.float32([-1, 0, 1]), np.float32([2, 3, 4]), expected=lambda *_: np.r_[0, 3, 0]),
    gradient("leaky_relu_grad", lambda x: np.maximum(x, x / 4), negative_slope=0.25),
    gradient("log_sigmoid_grad", lambda x: np.log(sigmoid(x))),
    gradient("log_softmax_grad", lambda x: np.log(softmax(x, 1)), DY, np.log(softmax(X, 1)), axis=[1]),
    gradient("mish_grad", mish),
    example("mish_grad", DY, X, np.zeros_like(X), expected=lambda dy, x, _: dy * swish(x)),
    gradient("relu_grad", lambda x: np.maximum(x, 0)),
    example("relu_grad", np.int32([4, 5, 6]), np.int32([-1, 0, 1]), expected=lambda *_: np.r_[0, 0, 6]),
    gradient("relu_grad_v2", lambda x: np.maximum(x, 0), DY, X > 0),
    example("relu_grad_v2", uniform(2, 16, seed=1), PACKED, expected=lambda dy, _: dy * (BYTES > 0)),
    gradient("sigmoid_grad", sigmoid, sigmoid(X), DY),
    gradient("silu_grad", swish),
    gradient("softmax_grad", softmax, softmax(X), DY),
    gradient("softmax_grad", lambda x: softmax(x, (0, 1)), softmax(X, (0, 1)), DY, axes=[0, 1]),
    gradient("softmax_grad_ext", lambda x: 3 * softmax(x, 1), DY, softmax(X, 1), np.float32([3])),
    gradient("swish_grad", lambda x: swish(x, 0.6), DY, X, swish(X, 0.6), scale=0.6),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize(
    ("cells", "status", "words"),
    [
        (row("a", "softmax_v2", (2, 3), attributes={"axes": [2]}), "GOLDEN_FAILURE", "does not have the axes [2]"),
        (row("a", "prelu", (1, 3, 3, 3), (3,), tensor_formats=("NHWC", "ND")), "UNSUPPORTED", "channels last"),
        (
            row("a", "relu_grad_v2", (1, 16, 2, 8), (1, 1, 2, 8, 2), dtypes=("fp16", "uint8")),
            "UNSUPPORTED",
            "one bit for each",
        ),
    ],
)
def test_a_row_without_a_reference_is_refused(tmp_path, cells, status, words):
    (found,) = verdicts(tmp_path, cells).values()
    assert found.status == status and words in found.result.message
