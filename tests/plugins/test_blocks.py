"""Each building block, on tensors, against NumPy itself on arrays."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from crosskern.errors import InputError
from crosskern.importers.custom.blocks import FUNCTIONS
from crosskern.importers.custom.scalars import UFUNCS
from crosskern.importers.custom.tensors import nodes, tensors
from crosskern.ir.evaluate import evaluate_from
from crosskern.ops.basic import placeholder
from tests.support.models import ROOT, normal

X = normal(2, 3, 4)
N = np.random.default_rng(0).integers(-3, 3, (2, 3, 4), dtype=np.int32)


def composed(function, *arrays):
    inputs = [placeholder(x.shape, x.dtype) for x in arrays]
    result = nodes(function(*tensors(inputs)))
    return evaluate_from(dict(zip(inputs, arrays, strict=True)), result if isinstance(result, list) else [result])


def assert_as_numpy(function, *arrays):
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    for actual, wanted in zip(
        composed(function, *arrays), expected if isinstance(expected, list) else [expected], strict=True
    ):
        wanted = np.asarray(wanted, np.float32 if wanted.dtype.kind == "f" else None)
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("name", sorted(set(UFUNCS) - {"erf", "left_shift", "right_shift"}))
def test_a_ufunc_has_the_values_and_the_types_of_numpy(name):
    function, odd = getattr(np, name), N[::-1] | 1
    pairs = [(N, odd), (N.astype(np.int8), odd.astype(np.int64))]
    for pair in pairs if name.startswith(("bitwise", "invert")) else [*pairs[: function.nin], (X, X[:, :1]), (X, odd)]:
        assert_as_numpy(function, *pair[: function.nin])


COMPOSITIONS = [
    "x / (1 + np.exp(-x * np.sqrt(2 / np.pi)))",
    "[2 - x, 2 ** x, x ** 3, abs(x) ** 0.5, n ** 2, n / 2, n * 0.5, x * np.arange(4.0), x * x.shape[1]]",
    "[np.ones_like(x) // 0.125, x % 0.3, n // 2, n % -2, (x > 0) & (n < 1), (x > 0) * x, (x > 0) + n]",
    "[n << 3, n >> 1, n.astype(np.int64) >> 2, n.astype(np.int8) >> 1, n.astype(np.uint32) >> 3]",
    "[np.where(x > 0, x, 0.1 * x), np.where(n, 1, x), np.where(x > 0, 1.0, -1.0), np.where(n > 0, n, 7)]",
    "[np.clip(x, -0.5, 0.5), x.clip(None, 0), np.clip(n, -0.5, x), x.clip(min=0), x.round(), np.round(n)]",
    "[x.sum(), np.sum(x, (0, -1), keepdims=True), n.sum(1), (n > 0).sum(0), n.prod(0), x.mean(-1), n.mean(1)]",
    "[x.max(1), np.min(n, axis=0), n.argmax(-1), x.argmin(), np.argmax(x, keepdims=True), x.cumsum(1), np.cumsum(n)]",
    "[np.sort(x), np.sort(n, axis=0), np.argsort(n, axis=1, stable=True), np.sort(x, axis=None)]",
    "[x @ x[0].T, np.ones((5, 3)) @ x, np.einsum('bij,bkj->ik', x, n), x[0, 0] @ x[1, 1]]",
    "[x.reshape(4, -1), x.reshape((24,)), np.reshape(x, -1), x.T, x.transpose(1, 0, 2), x.swapaxes(0, -1)]",
    "[np.expand_dims(x, (0, -1)), x[:1].squeeze(), np.squeeze(x[:1, :1], 1), np.broadcast_to(x[:, :1], (5, 2, 3, 4))]",
    "[x[1], x[-1, 1:], x[..., ::-2], x[:, None, 2, 1:3], x[None, ..., 0, None], x[:, [2, 0]], x[..., n[0]]]",
    "[np.concatenate([x, n], -1), np.stack([x, x * 2], 1), *np.split(x, 2, axis=2), *np.split(x, [1], 1), *x]",
    "[np.pad(x, 1), np.pad(x, (1, 2), 'edge'), np.pad(x, ((0, 0), (2, 1), (0, 3)), 'reflect')]",
    "[np.pad(x, 1, 'symmetric'), np.pad(x, 2, 'wrap'), np.pad(n, 1, constant_values=5)]",
    "[np.take(x, n[0], 1), x.take([7, -1]), np.asarray([1.5, 2, 3], like=x)[n]]",
    "[np.take_along_axis(x, n[:1, :, :2], -1), np.take_along_axis(x[:, :1], n, 2), np.take_along_axis(x, n[:, :2], 1)]",
    "[sliding_window_view(x, 3, -1), sliding_window_view(x, (2, 2), (1, 2))[:, ::2].max((-1, -2))]",
    "[np.zeros_like(x), np.ones_like(x, np.int8, shape=(3,)), np.full_like(n, 4), np.astype(x * 3, np.int32)]",
    "[x[:, : n.max() - 1], x[..., : n.min()], x[: n.max() + 5].sum(0), x[1, 2, 3]]",
    "[x[:, n.max() :], x[..., 1 : n.max() + 1], x[..., n.min() :: 2], x[..., n.max() : -1], x[..., 3 : n.max()]]",
    "[(u := n.astype(np.uint8)) * np.int32(3), u + np.int64(300), np.where(n, u, np.int16(-1)), u >> 7, u << 7]",
    "[(x > 0) * (n > 0), (x > 0) + (n > 0), x // 0, x // np.inf, x * np.int64(2), n * np.float32(0.5)]",
    "[x.flatten(), x.T.ravel(), x.copy(), np.concatenate([x, n[0]], None), np.argsort(n, kind='stable')]",
]


@pytest.mark.parametrize("text", COMPOSITIONS)
def test_a_composition_is_what_numpy_computes(text):
    assert_as_numpy(eval(f"lambda x, n: {text}", {"np": np, "sliding_window_view": sliding_window_view}), X, N)


def test_a_float64_tensor_stays_one():
    (y,) = composed(lambda x, n: x * 0.1 + n, wide := X.astype(np.float64), N)
    np.testing.assert_array_equal(y, wide * 0.1 + N, strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("np.linalg.inv(x)", "inv is not among the building blocks"),
        ("np.arctan2(x, x)", "arctan2 is not among"),
        ("x.std()", "std is not among"),
        ("np.add.reduce(x)", "add with reduce is not among"),
        ("x.sum(dtype=np.float64)", "sum does not take these arguments"),
        ("x.round(2)", "round does not take these arguments"),
        ("np.pad(x, 1, 'mean')", "pad with the mode 'mean' is not among"),
        ("x[0, :, [1, 2]]", "an array beside other arrays or numbers"),
        ("x[x > 0]", "indices must be integers"),
        ("x[5]", "do not fit an axis of 2"),
        ("n << n", "shifted only by a number"),
        ("x.__iadd__(1)", "cannot be changed in place"),
        ("x.__setitem__(0, 1)", "cannot be changed in place"),
        ("x if x.max() > 0 else -x", "must be constant, but depends on the model's input"),
        ("np.empty_like(x) + 1", "before a C function has filled it"),
    ],
)
def test_what_is_no_block_is_refused_by_name(text, message):
    with pytest.raises(InputError, match=message):
        composed(eval(f"lambda x, n: {text}", {"np": np}), X, N)


def test_the_manual_lists_every_block():
    page = (ROOT / "docs/custom-operators.md").read_text()
    assert [name for name in (*UFUNCS, *(f.__name__ for f in FUNCTIONS)) if f"`{name}`" not in page] == []
