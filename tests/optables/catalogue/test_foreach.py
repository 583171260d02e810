"""The catalogue's operators on lists of tensors, against NumPy on each tensor."""

import math

import numpy as np

from tests.support.activations import sigmoid
from tests.support.catalogue import check, each, example, uniform

X, Y = ([uniform(2, 3, seed=n), uniform(4, seed=n)] for n in (0, 1))
FRACTIONS = [uniform(2, 3, low=0.1, high=0.9), uniform(4, low=0.1, high=0.9)]
SCALAR, SCALARS = np.float32([0.6]), np.float32([0.6, -1.5])
SIGNED = ("abs", "cos", "cosh", "exp", "expm1", "sign", "sin", "sinh", "tan", "tanh")
UNARY = {name: getattr(np, name) for name in SIGNED} | {"atan": np.arctan, "neg": np.negative, "sigmoid": sigmoid}
UNARY |= {"erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc)}
OF_FRACTIONS = {name: getattr(np, name) for name in ("log", "log10", "log1p", "log2", "reciprocal", "sqrt")}
OF_FRACTIONS |= {"acos": np.arccos, "asin": np.arcsin}
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power}
BINARY |= {"maximum": np.maximum, "minimum": np.minimum}
TERNARY = {"addcmul": lambda x, y, z, s: x + s * y * z, "addcdiv": lambda x, y, z, s: x + s * y / z}


def on_each(name, function, *inputs):
    """An input that is no list has one number for all of the tensors, or one for each."""

    def expected(*values):
        return list(map(function, *(x if isinstance(x, tuple) else np.resize(x, 2) for x in values)))

    return example(f"foreach_{name}", *inputs, expected=expected)


def norm(given, meant):
    return on_each("norm", lambda x, _: np.linalg.norm(x.ravel(), meant), X, np.float32([given]))


def unscaled(grads, found):
    return example(
        "foreach_non_finite_check_and_unscale",
        *(grads, np.float32([0]), SCALAR),
        expected=lambda grads, _, scale: ([x * scale for x in grads], np.array([found])),
    )


EXAMPLES = [
    *(on_each(name, function, X) for name, function in UNARY.items()),
    *(on_each(name, function, FRACTIONS) for name, function in OF_FRACTIONS.items()),
    *(on_each(f"{name}_scalar", function, FRACTIONS, SCALAR) for name, function in BINARY.items()),
    *(on_each(f"{name}_scalar_list", function, FRACTIONS, SCALARS) for name, function in BINARY.items()),
    *(on_each(f"{name}_list", function, FRACTIONS, Y) for name, function in BINARY.items()),
    on_each("sub_list", lambda x, y, alpha: x - alpha * y, X, Y, SCALAR),
    on_each("mul_scalar", np.multiply, [np.int32([2**24 + 1, -3]), np.int32([])], np.int32([3])),
    *(
        on_each(
            "pow_scalar", lambda x, n: np.trunc(x ** float(n)), [np.int32([1, -1, 2]), np.int32([-3])], np.int32([n])
        )
        for n in (-3, -2, 3)
    ),
    on_each("add_scalar", np.add, [x.astype(np.float16) for x in X], SCALAR),
    *(
        on_each(f"{name}_{form}", function, X, Y, FRACTIONS, factor)
        for name, function in TERNARY.items()
        for form, factor in {"scalar": SCALAR, "scalar_list": SCALARS, "list": SCALARS}.items()
    ),
    on_each("lerp_scalar", lambda x, y, weight: x + weight * (y - x), X, Y, SCALAR),
    on_each("lerp_list", lambda x, y, weight: x + weight * (y - x), X, Y, FRACTIONS),
    on_each("pow_scalar_and_tensor", np.power, SCALAR, X),
    *(norm(given, meant) for given, meant in {1: 1, 2: 2, 3: 2, math.inf: math.inf}.items()),
    unscaled([x.astype(np.float16) for x in X], 0),
    unscaled([X[0], np.float32([1, math.nan])], 1),
]


@each(EXAMPLES)
def test_example(case, tmp_path):
    check(case, tmp_path)
